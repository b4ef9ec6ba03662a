-- Does what Change.apply does, on records from record.lua.

-- Compares big-endian numbers of one length. Lua's own `<` on strings follows the locale.
local function is_less(a, b)
  for i = 1, #a do
    if byte(a, i) ~= byte(b, i) then
      return byte(a, i) < byte(b, i)
    end
  end
  return false
end

local function plus_one(bytes)
  local last, rest = byte(bytes, -1), sub(bytes, 1, -2)
  if last == 255 then
    return (rest == '' and '' or plus_one(rest)) .. '\0'
  end
  return rest .. string.char(last + 1)
end

local function two_bytes(size)
  return string.char(math.floor(size / 256), size % 256)
end

local function comes_too_late(run, stored)
  if sub(run, 1, 8) == sub(stored, 1, 8) then
    return not is_less(sub(stored, 21, 28), sub(run, 21, 28))
  end
  return sub(run, 9, 16) == sub(stored, 9, 16) and is_less(sub(run, 17, 20), sub(stored, 17, 20))
end

local function gives_way(old, new)
  return old.state == 'FAILURE'
    and fields_of(old)[PROVISIONAL] == TRUE
    and (new.state == 'SUCCESS' or new.state == 'FAILURE')
    and fields_of(new)[PROVISIONAL] ~= TRUE
end

local function may_replace(old, new, guard, terms)
  if string.find(guard, '\255' .. old.state .. '\255', 4, true) and not gives_way(old, new) then
    return false
  end
  if byte(guard, 2) ~= 49 and old.fields ~= '' and new.fields ~= '' then
    local run, stored = run_of(new), run_of(old)
    if run and stored and comes_too_late(run, stored) then
      return false
    end
  end
  return (byte(guard, 3) ~= 49 or string.find(guard, '\254' .. old.state .. '\254', 4, true))
    and (not terms.before or is_less(sub(old.value, 18, 25), terms.before))
    and (not terms.if_token or sub(old.value, 42, 49) == terms.if_token)
    and (not terms.if_run or is_of_run(old, terms.if_run))
end

-- Returns the fields of `new`, with those that it keeps of `old`.
local function merged_fields(new, old)
  if old.fields == '' then
    return new.fields
  end
  local kept, run = fields_of(old), run_of(old)
  local keeps_run = run and byte(run, 41) == 0 -- only a claim's own writes carry it on
  local fields = new.fields == '' and items_of(NO_FIELDS) or fields_of(new)
  local result = new.fields
  for _, i in ipairs(KEPT) do
    if fields[i] == NIL and (kept[i] or NIL) ~= NIL and (i ~= RUN or keeps_run) then
      fields[i], result = kept[i], nil
    end
  end
  return result or fields[0] .. table.concat(fields)
end

-- Returns the value of `new`, with what it keeps of `old`.
local function merged(new, old)
  local value, stored = new.value, old.value
  local started, updated = sub(stored, 10, 17), sub(value, 18, 25)
  local name = new.name == '' and old.name or new.name
  local fields = new.is_task and merged_fields(new, old)
  return sub(stored, 1, 9) -- the version and created_at
    .. (started == '\0\0\0\0\0\0\0\0' and sub(value, 10, 17) or started)
    .. (is_less(sub(stored, 18, 25), updated) and updated or plus_one(sub(stored, 18, 25)))
    .. sub(value, 26, 33) -- expires_at
    .. sub(stored, 34, 41) -- first_token
    .. sub(value, 42, 51) -- token, and the length of the state
    .. two_bytes(#name)
    .. new.state
    .. name
    .. (fields and 'rb3 ' .. two_bytes(#fields) .. fields or '')
    .. sub(value, new.head_end + 1)
end
