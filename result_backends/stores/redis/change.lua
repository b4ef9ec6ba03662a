-- Does what Change.apply does, on records from record.lua.

-- include past.lua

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
  local past = byte(guard, 2) ~= 49 and past_of(old) or ''
  local is_unchanged = not terms.if_token or sub(old.value, 42, 49) == terms.if_token
  if past ~= '' and is_in_past(new, past) then
    return false
  elseif old.state == $DELETED then
    return byte(guard) == 49 and is_unchanged
  end
  return (byte(guard, 3) ~= 49 or string.find(guard, '\254' .. old.state .. '\254', 4, true))
    and (not terms.before or int64(old.value, 18) < int64(terms.before, 1))
    and is_unchanged
    and (not terms.if_run or (stored and sub(stored, 1, 8) == terms.if_run))
end

-- Returns the fields of `new`, with what it keeps of `old`. Of a tombstone that is only the past.
local function merged_fields(new, old, is_moved_on)
  local kept, run = fields_of(old), run_of(old)
  local past = past_of(new)
    .. (is_ready(old) and token_mark(old) or '')
    .. (run and displaced(run_of(new), run) or '')
    .. past_of(old)
  local fields, changed = new.fields == '' and items_of($NO_FIELDS) or fields_of(new), false
  local function set(i, item)
    changed = changed or fields[i] ~= item
    fields[i] = item
  end
  if past ~= '' then
    past = sub(past, 1, $LONGEST_PAST)
    set($PAST, '\218' .. bytes(#past, 2) .. past)
  end
  if old.state ~= $DELETED then
    local keeps_run = run and byte(run, 41) == 0 -- only a claim's own writes carry it on
    for _, i in ipairs({$KEPT}) do
      if fields[i] == NIL and kept[i] ~= NIL and (i ~= $RUN or keeps_run) then
        set(i, kept[i] or NIL)
      end
    end
    set($FIRST_MADE_AT, kept[$FIRST_MADE_AT] or NIL)
    if is_moved_on and fields[$MADE_AT] == NIL then
      set($MADE_AT, '\207' .. sub(new.value, 18, 25))
    end
  end
  return changed and fields[0] .. table.concat(fields) or new.fields
end

-- Returns the value of `new`, with what it keeps of `old`.
local function merged(new, old)
  local value, stored = new.value, old.value
  local updated = int64(stored, 18)
  local is_moved_on = int64(value, 18) <= updated
  local rest -- from the token on
  local has_fields = old.fields ~= '' or new.fields ~= '' or is_moved_on or is_ready(old)
  if has_fields or (new.name == '' and old.name ~= '') then
    local name = new.name == '' and old.name or new.name
    local fields = new.has_block and merged_fields(new, old, is_moved_on)
    rest = sub(value, 42, 51) .. bytes(#name, 2) .. new.state .. name
      .. (fields and 'rb3 ' .. bytes(#fields, 2) .. fields or '')
      .. sub(value, new.head_end + 1)
  else
    rest = sub(value, 42)
  end
  if old.state == $DELETED then
    return sub(value, 1, 41) .. rest
  end
  return sub(stored, 1, 9) -- the version and created_at
    .. sub(int64(stored, 10) == 0 and value or stored, 10, 17) -- started_at
    .. (is_moved_on and bytes(updated + 1, 8) or sub(value, 18, 25))
    .. sub(value, 26, 33) -- expires_at
    .. sub(stored, 34, 41) -- first_token
    .. rest
end
