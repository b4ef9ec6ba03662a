-- Adds member ARGV[1] with payload ARGV[2] to the hash KEYS[1], and restarts its lifetime of
-- ARGV[3] milliseconds (0 for ever). Returns the number of members.
redis.call('HSETNX', KEYS[1], ARGV[1], ARGV[2])
if ARGV[3] ~= '0' then
  redis.call('PEXPIRE', KEYS[1], ARGV[3])
end
return redis.call('HLEN', KEYS[1])
