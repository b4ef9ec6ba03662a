-- Does what Change.apply does, on records from record.lua.

-- Returns a number as `size` big-endian bytes.
local function bytes(value, size)
  local text = ''
  for _ = 1, size do
    text = string.char(value % 256) .. text
    value = (value - value % 256) / 256
  end
  return text
end

local function may_replace(old, new, guard, terms)
  if string.find(guard, '\255' .. old.state .. '\255', 4, true) then
    local gives_way = old.state == 'FAILURE' and fields_of(old)[$PROVISIONAL] == '\195'
    local is_outcome = new.state == 'SUCCESS' or new.state == 'FAILURE'
    if not (gives_way and is_outcome and fields_of(new)[$PROVISIONAL] ~= '\195') then
      return false
    end
  end
  local stored = old.fields ~= '' and run_of(old)
  local run = stored and byte(guard, 2) ~= 49 and run_of(new)
  if run then -- this is RunInfo.comes_too_late
    if sub(run, 1, 8) == sub(stored, 1, 8) then
      -- `seq` is taken in halves, since Lua's numbers cannot hold all 64 bits.
      local ahead = number(run, 21, 4) - number(stored, 21, 4)
      if ahead < 0 or (ahead == 0 and number(run, 25, 4) <= number(stored, 25, 4)) then
        return false
      end
    elseif sub(run, 9, 16) == sub(stored, 9, 16) and number(run, 17, 4) < number(stored, 17, 4) then
      return false
    end
  end
  return (byte(guard, 3) ~= 49 or string.find(guard, '\254' .. old.state .. '\254', 4, true))
    and (not terms.before or int64(old.value, 18) < int64(terms.before, 1))
    and (not terms.if_token or sub(old.value, 42, 49) == terms.if_token)
    and (not terms.if_run or (stored and sub(stored, 1, 8) == terms.if_run))
end

-- Returns the fields of `new`, with those that it keeps of `old`.
local function merged_fields(new, old)
  local kept, run = fields_of(old), run_of(old)
  local keeps_run = run and byte(run, 41) == 0 -- only a claim's own writes carry it on
  local fields, changed = new.fields == '' and items_of($NO_FIELDS) or fields_of(new), false
  for _, i in ipairs({$KEPT}) do
    if fields[i] == NIL and (kept[i] or NIL) ~= NIL and (i ~= $RUN or keeps_run) then
      fields[i], changed = kept[i], true
    end
  end
  return changed and fields[0] .. table.concat(fields) or new.fields
end

-- Returns the value of `new`, with what it keeps of `old`.
local function merged(new, old)
  local value, stored = new.value, old.value
  local rest -- from the token on
  if old.fields ~= '' or (new.name == '' and old.name ~= '') then
    local name = new.name == '' and old.name or new.name
    local fields = new.is_task and merged_fields(new, old)
    rest = sub(value, 42, 51) .. bytes(#name, 2) .. new.state .. name
      .. (fields and 'rb3 ' .. bytes(#fields, 2) .. fields or '')
      .. sub(value, new.head_end + 1)
  else
    rest = sub(value, 42)
  end
  local updated = int64(stored, 18)
  return sub(stored, 1, 9) -- the version and created_at
    .. sub(int64(stored, 10) == 0 and value or stored, 10, 17) -- started_at
    .. (int64(value, 18) > updated and sub(value, 18, 25) or bytes(updated + 1, 8))
    .. sub(value, 26, 33) -- expires_at
    .. sub(stored, 34, 41) -- first_token
    .. rest
end
