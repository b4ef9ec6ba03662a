-- Gives replicas something to confirm, and leaves KEYS[1] as it was. Since Redis 7.2, WAIT returns
-- at once on a connection that has changed nothing, such as that of a retry whose write is there.
local left = redis.call('PTTL', KEYS[1])
if left == -2 then
  redis.pcall('SET', KEYS[1], '')
  redis.call('DEL', KEYS[1])
elseif left == -1 then
  redis.call('PEXPIRE', KEYS[1], 1000)
  redis.call('PERSIST', KEYS[1])
else
  redis.call('PEXPIRE', KEYS[1], string.format('%d', left))
end
