-- Does what _model/past.py does, on records from record.lua.

local function hex(text)
  return string.format(string.rep('%02x', #text), byte(text, 1, -1))
end

local function past_of(record)
  local item = record.fields ~= '' and fields_of(record)[$PAST]
  local body = item and item ~= NIL and item_header(item, 1)
  return body and sub(item, body) or ''
end

local function token_mark(record)
  return 't' .. hex(sub(record.value, 42, 49))
end

-- Returns the digits that follow a key in a past, or nothing if it has no such whole mark.
local function digits_after(key, length, past)
  local _, key_end = string.find(past, key, 1, true)
  return key_end and key_end + length <= #past and sub(past, key_end + 1, key_end + length) or ''
end

local function is_in_past(new, past)
  local run = run_of(new)
  return string.find(past, token_mark(new), 1, true)
    or (run and digits_after('r' .. hex(sub(run, 1, 8)), 16, past) >= hex(sub(run, 21, 28)))
    or (run and digits_after('s' .. hex(sub(run, 9, 16)), 8, past) > hex(sub(run, 17, 20)))
end

local function displaced(run, stored)
  if not run or sub(run, 1, 8) == sub(stored, 1, 8) then
    return ''
  elseif sub(run, 9, 16) == sub(stored, 9, 16) and number(run, 17, 4) > number(stored, 17, 4) then
    return ''
  end
  return 'r' .. hex(sub(stored, 1, 8) .. sub(stored, 21, 28)) .. 's' .. hex(sub(stored, 9, 20))
end
