-- Adds entries to the journal KEYS[2] of the record KEYS[1]. Returns 1, or 0 if that is refused.
-- ARGV: what goes in front of a key to make its channel; the journal's limit; a fence, or nothing;
-- the first_token that the record must have, or nothing for one that must not be ready. Each entry
-- then has three arguments: its number or nothing, its token and its data.

-- include note.lua

local function is_ready(state)
  return state == 'SUCCESS' or state == 'FAILURE' or state == 'REVOKED'
end

local sub = string.sub
local head = redis.call('GETRANGE', KEYS[1], '0', '499')
if #head < 53 or string.byte(head) ~= 1 then
  return 0
end
local stamp, high, low = sub(head, 34, 41), string.byte(head, 50, 51)
local open = ARGV[4] == '' and not is_ready(sub(head, 54, 53 + high * 256 + low))
if not (open or ARGV[4] == stamp) or (ARGV[3] ~= '' and ARGV[3] ~= sub(head, 42, 46)) then
  -- An earlier attempt may have landed and lost its reply.
  return redis.call('HEXISTS', KEYS[2], 't' .. ARGV[6])
end
for i = 5, #ARGV, 3 do
  note(KEYS[2], stamp, ARGV[i + 1], ARGV[i + 2], ARGV[2], tonumber(ARGV[i]))
end
local left = redis.call('PTTL', KEYS[1])
end_in(KEYS[2], left < 0 and '0' or string.format('%d', left + 1))
redis.pcall('PUBLISH', ARGV[1] .. KEYS[1], '')
return 1
