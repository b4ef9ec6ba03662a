-- Adds a step to the journal KEYS[2] of the record KEYS[1]. Returns 1, or 0 if the record refuses it
-- or has one in that field.
-- ARGV: the first_token that the record must have; the id of the run that it must have, or nothing;
-- the step's field; its data; and the state that the record must have, or nothing.

-- include record.lua
-- include journal.lua
-- include lifetime.lua

local record = parse(redis.call('GETRANGE', KEYS[1], '0', $HEAD_BYTES))
if not record or sub(record.value, 34, 41) ~= ARGV[1] then
  return 0
elseif ARGV[5] ~= '' and record.state ~= ARGV[5] then
  return 0
elseif ARGV[2] ~= '' and sub(run_of(record) or '', 1, 8) ~= ARGV[2] then
  return 0
end
flag_journal(KEYS[1], record)
local known = redis.call('HMGET', KEYS[2], 'stamp', ARGV[3])
if known[1] ~= ARGV[1] then
  if known[1] then
    redis.call('UNLINK', KEYS[2])
  end
  redis.call('HSET', KEYS[2], 'stamp', ARGV[1], 'first', '1', 'last', '0')
elseif known[2] then
  return 0
end
redis.call('HSET', KEYS[2], 'has_steps', '1', ARGV[3], ARGV[4])
local left = redis.call('PTTL', KEYS[1])
set_lifetime(KEYS[2], left < 0 and '0' or string.format('%d', left + 1))
return 1
