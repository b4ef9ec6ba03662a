-- The start of each key's value, up to the byte ARGV[1]. Nothing for a key that holds no string.
local heads = {}
for i, key in ipairs(KEYS) do
  local head = redis.pcall('GETRANGE', key, '0', ARGV[1])
  heads[i] = type(head) == 'string' and head or ''
end
return heads
