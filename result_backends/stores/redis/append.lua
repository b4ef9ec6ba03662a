-- Adds entries to the journal KEYS[2] of the record KEYS[1]. Returns 1, or 0 if that is refused.
-- ARGV: what goes in front of a key to make its channel; the journal's limit; the id of the run
-- that the record must have, or nothing; the first_token that it must have, or nothing if it must
-- not be ready. Each entry then has two arguments: its number or nothing, and its token and data.

-- include record.lua
-- include journal.lua
-- include lifetime.lua

local function takes_entries(record)
  if ARGV[4] ~= '' then
    return sub(record.value, 34, 41) == ARGV[4]
  end
  local is_closed = record.state == $DELETED or is_ready(record)
  return not is_closed and (ARGV[3] == '' or sub(run_of(record) or '', 1, 8) == ARGV[3])
end

local record = parse(redis.call('GETRANGE', KEYS[1], '0', $HEAD_BYTES))
if not record then
  return 0
elseif not takes_entries(record) then
  -- An earlier attempt may have landed and lost its reply.
  return redis.call('HEXISTS', KEYS[2], 't' .. sub(ARGV[6], 1, 8))
end
flag_journal(KEYS[1], record)
for i = 5, #ARGV, 2 do
  add_entry(KEYS[2], sub(record.value, 34, 41), ARGV[i + 1], ARGV[2], tonumber(ARGV[i]))
end
local left = redis.call('PTTL', KEYS[1])
set_lifetime(KEYS[2], left < 0 and '0' or string.format('%d', left + 1))
redis.pcall('PUBLISH', ARGV[1] .. KEYS[1], '')
return 1
