-- Removes stale members from the index KEYS[1], whose records' keys start with ARGV[1].
-- It looks at a few from the place ARGV[2], a share of the whole, and goes on while it finds some.
-- Each value's oldest members are next to each other, so one find leads to many.
local sub = string.sub
local at = math.floor(redis.call('ZCARD', KEYS[1]) * tonumber(ARGV[2]))
local size, removed, most = 16, 0, tonumber(ARGV[3])

local function is_stale(member)
  local value_end = string.find(member, '\255', 1, true)
  local head = redis.pcall('GETRANGE', ARGV[1] .. sub(member, value_end + 9), '0', '499')
  if type(head) ~= 'string' or #head < 53 then
    return true
  end
  local state = sub(head, 54, 53 + string.byte(head, 50) * 256 + string.byte(head, 51))
  return sub(head, 2, 9) ~= sub(member, value_end + 1, value_end + 8)
    or (sub(member, 1, 1) == 's' and sub(member, 2, value_end - 1) ~= state)
end

-- Downwards, towards the older ones.
repeat
  local from, stale = math.max(0, at - size + 1), {}
  for _, member in ipairs(redis.call('ZRANGE', KEYS[1], from, at)) do
    if is_stale(member) then
      stale[#stale + 1] = member
    end
  end
  if #stale > 0 then
    removed = removed + redis.call('ZREM', KEYS[1], unpack(stale))
  end
  local worth_it = #stale * 8 >= size
  at, size = from - 1, math.min(size * 4, 256)
until not worth_it or at < 0 or removed >= most
return removed
