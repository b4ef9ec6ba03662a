-- Sets a key's lifetime, where 0 is for ever.
local function set_lifetime(key, milliseconds)
  if milliseconds == '0' then
    redis.call('PERSIST', key)
  else
    redis.call('PEXPIRE', key, milliseconds)
  end
end
