-- Reads the values that packing.py lays out. A record's head is all that precedes its payload.
-- scripts.py fills in the names that start with a dollar sign.

local sub, byte = string.sub, string.byte
local NIL = '\192' -- in msgpack

-- Returns the big-endian number in the 8 bytes from `at`. It is exact up to 2^53.
local function int64(text, at)
  local a, b, c, d, e, f, g, h = byte(text, at, at + 7)
  return ((((((a * 256 + b) * 256 + c) * 256 + d) * 256 + e) * 256 + f) * 256 + g) * 256 + h
end

-- Returns the big-endian number in `size` bytes from `at`. Missing bytes count as 0.
local function number(text, at, size)
  local value = 0
  for i = at, at + size - 1 do
    value = value * 256 + (byte(text, i) or 0)
  end
  return value
end

-- Returns the parts of a value's head, or nil if the value is not a record.
-- `fields` is a msgpack array or empty. It is nil for a task of an older format.
local function parse(value)
  if #value < 53 or byte(value) ~= 1 then
    return nil
  end
  local a, b, c, d = byte(value, 50, 53)
  local state_end = 53 + a * 256 + b
  local name_end = state_end + c * 256 + d
  if name_end > #value then
    return nil
  end
  local state, is_task = sub(value, 54, state_end), byte(value, 54) ~= 32
  local has_block = is_task or state == $DELETED -- no other of the library's own records has one
  local marker = has_block and sub(value, name_end + 1, name_end + 4)
  local fields, head_end = not has_block and '' or nil, name_end
  if marker == 'rb3 ' or marker == 'rb3j' then
    local high, low = byte(value, name_end + 5, name_end + 6)
    head_end = name_end + 6 + (low and high * 256 + low or 0)
    fields = head_end == name_end + 6 and '' or sub(value, name_end + 7, head_end)
  end
  return {
    value = value,
    state = state,
    name = name_end == state_end and '' or sub(value, state_end + 1, name_end),
    is_task = is_task,
    has_block = has_block,
    has_journal = marker == 'rb3j',
    head_end = head_end,
    fields = fields,
    items = false,
  }
end

-- Reads the header of the msgpack item at `at`. Returns where its body starts, the body's length
-- in bytes, and how many items follow as its parts. Returns nil for an extension type or damage.
local function item_header(data, at)
  local kind = byte(data, at) or 193
  if kind < 128 or kind >= 224 or kind == 192 or kind == 194 or kind == 195 then
    return at + 1, 0, 0 -- a small integer, nil or a boolean
  elseif kind < 160 then
    return at + 1, 0, kind < 144 and 2 * (kind - 128) or kind - 144 -- a short map or array
  elseif kind < 192 then
    return at + 1, kind - 160, 0 -- a short string
  elseif kind >= 202 and kind <= 211 then
    return at + 1, byte('\4\8\1\2\4\8\1\2\4\8', kind - 201), 0 -- a number
  elseif kind >= 220 then
    local size = kind % 2 == 0 and 2 or 4 -- an array or a map
    return at + 1 + size, 0, number(data, at + 1, size) * (kind < 222 and 1 or 2)
  elseif kind >= 217 or (kind >= 196 and kind <= 198) then
    local size = byte('\1\2\4', kind - (kind < 217 and 195 or 216)) -- a string or bytes
    return at + 1 + size, number(data, at + 1, size), 0
  end
end

-- Returns the items of a msgpack array, still packed, with the array's header as item 0.
-- A damaged array has no items.
local function items_of(array)
  local at, _, count = item_header(array, 1)
  if not at then
    return {}
  end
  local items = {[0] = sub(array, 1, at - 1)}
  for i = 1, count do
    local start, kind = at, byte(array, at) or 193
    if kind == 192 then -- most are nil
      items[i], at = NIL, at + 1
    elseif kind < 128 or kind == 194 then -- or a small number, or false
      items[i], at = sub(array, at, at), at + 1
    else
      local left = 1
      while left > 0 do
        local body, size, parts = item_header(array, at)
        if not body or body + size > #array + 1 then
          return {}
        end
        at, left = body + size, left - 1 + parts
      end
      items[i] = sub(array, start, at - 1)
    end
  end
  return items
end

-- Returns a record's optional fields, still packed. It splits them only once.
local function fields_of(record)
  record.items = record.items or items_of(record.fields or '')
  return record.items
end

-- Returns a record's run as RunInfo.to_bytes lays it out, or nil.
local function run_of(record)
  local item = fields_of(record)[$RUN]
  return item and #item == 43 and sub(item, 3) or nil
end

local function is_ready(record)
  local state = record.state
  return state == 'SUCCESS' or state == 'FAILURE' or state == 'REVOKED'
end
