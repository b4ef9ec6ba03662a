-- Returns the bytes of a packed string, or nil for anything else.
local function bytes_of(item)
  local body, size = item_header(item or NIL, 1)
  return body and size > 0 and sub(item, body) or nil
end

-- Returns a record's members of the index, as a set. index.py describes them.
local function members_of(key, record)
  local members = {}
  if not (record and record.is_task) then
    return members
  end
  local place = sub(record.value, 2, 9) .. sub(key, string.find(key, 'rb:task:', 1, true) + 8)
  local function add(kind, text)
    if text then
      members[kind .. text .. '\255' .. place] = true
    end
  end
  local fields = fields_of(record)
  add('s', record.state)
  add('n', record.name ~= '' and record.name)
  add('w', bytes_of(fields[$WORKER]))
  add('q', bytes_of(fields[$QUEUE]))
  add('e', record.state == 'FAILURE' and (bytes_of(fields[$ERROR_TYPE]) or ''))
  for _, tag in ipairs(items_of(fields[$TAGS] or '')) do
    add('t', bytes_of(tag))
  end
  return members
end
