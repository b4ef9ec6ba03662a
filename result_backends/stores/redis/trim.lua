-- Removes those of the members ARGV that are stale from the index KEYS[1], and returns how many.
-- The keys of their records follow the index's, in the same order.

-- include value.lua
-- include record.lua
-- include members.lua

local function is_stale(member, key)
  local record = parse(value_of('GETRANGE', key, '0', $HEAD_BYTES))
  if record and not record.fields and sub(member, 1, 1) ~= 's' then
    -- Its fields are not in the value, so only its created_at can be checked.
    return not string.find(member, '\255' .. sub(record.value, 2, 9), 1, true)
  end
  return not members_of(key, record)[member]
end

local removed = 0
for i, member in ipairs(ARGV) do
  if is_stale(member, KEYS[i + 1]) then
    removed = removed + redis.call('ZREM', KEYS[1], member)
  end
end
return removed
