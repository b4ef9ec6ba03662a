-- Enters tasks in the workflow's sorted set KEYS[1], which workflows.py describes.
-- ARGV: the score below which members are removed; the set's least lifetime in milliseconds, or 0
-- for ever; and then a score and an id for each task.

-- include lifetime.lua
local left = redis.call('PTTL', KEYS[1])
redis.call('ZADD', KEYS[1], 'GT', (table.unpack or unpack)(ARGV, 3))
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', ARGV[1])
if left ~= -1 and (ARGV[2] == '0' or left < tonumber(ARGV[2])) then
  set_lifetime(KEYS[1], ARGV[2])
end
return 1
