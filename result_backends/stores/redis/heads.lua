-- Returns the start of each value, up to the byte ARGV[1]. It is empty for a key with no string.

-- include value.lua

local heads = {}
for i, key in ipairs(KEYS) do
  heads[i] = value_of('GETRANGE', key, '0', ARGV[1])
end
return heads
