-- Applies changes, and returns a letter for each:
--   y: it was accepted;
--   w: it was accepted, and has kept a root_id that it did not give;
--   n: it was refused;
--   j: it must be sent again with the term `journal`, since the record has one, or may have had;
--   f: it must be sent again with that and `fields`, since the value is of an older format.
--
-- KEYS: the records' keys, and then any that the terms name.
-- ARGV: what goes in front of a key to make its channel; the number of records; and for each,
--   the packed record;
--   its lifetime in milliseconds, or 0;
--   its guard: 0 or 1 for each of `create`, `verbatim` and whether there is an `only`; the states
--   of `never` between bytes of 255; and those of `only` between bytes of 254.
-- Any terms follow, each as the number of its record, a name and a value:
--   before, if_token, if_run, deletes: as in Change;
--   entry, limit: the token and data of an entry for the journal, and how many that keeps;
--   header, fields: the optional fields of a value of an older format that has this header;
--   journal, obsolete: the places in KEYS of the journal, and of a key to remove;
--   apart: the caller sees to those two keys itself;
--   index: the place in KEYS of the index. It serves all records, and is given for record 0.

local function put(key, value, lifetime, ...)
  local stored
  if lifetime == '0' then
    stored = redis.call('SET', key, value, ...)
  else
    stored = redis.call('SET', key, value, 'PX', lifetime, ...)
  end
  if stored then
    -- A user who may not publish may still write. Waiters poll too.
    redis.pcall('PUBLISH', ARGV[1] .. key, '')
  end
  return stored
end

-- The commonest call, one new id, needs none of the rest.
if #ARGV == 5 and string.byte(ARGV[5]) == 49 and put(KEYS[1], ARGV[3], ARGV[4], 'NX') then
  return 'y'
end

-- include record.lua
-- include change.lua

local count, terms_of, NO_TERMS = tonumber(ARGV[2]), {}, {}
for at = 3 * count + 3, #ARGV, 3 do
  local i = tonumber(ARGV[at])
  terms_of[i] = terms_of[i] or {}
  terms_of[i][ARGV[at + 1]] = ARGV[at + 2]
end
local index = terms_of[0] and KEYS[tonumber(terms_of[0].index)]
local index_left = index and redis.call('PTTL', index)

-- This and update_journal hold their own helpers, so that other writes need not create them.
local function update_index(key, old, new, lifetime)
  -- include members.lua
  -- include lifetime.lua
  local members, additions = members_of(key, new), {}
  for member in pairs(members) do
    additions[#additions + 1] = '0'
    additions[#additions + 1] = member
  end
  -- Add first. An index that is empty for a moment is deleted, and comes back with no lifetime.
  if #additions > 0 then
    redis.call('ZADD', index, (table.unpack or unpack)(additions))
    -- The index outlives its records, and not by much.
    if index_left ~= -1 and (lifetime == '0' or index_left < tonumber(lifetime)) then
      index_left = lifetime == '0' and -1 or math.floor(tonumber(lifetime) * 1.1) + 1
      set_lifetime(index, string.format('%d', math.max(index_left, 0)))
    end
  end
  for member in pairs(members_of(key, old)) do
    if not members[member] then
      redis.call('ZREM', index, member)
    end
  end
  if #additions == 0 then
    index_left = redis.call('PTTL', index) -- it may have gone with its last member
  end
end

-- Adds any entry, and makes the journal end with its record. After a delete there is no `new`.
local function update_journal(key, new, lifetime, terms)
  -- include journal.lua
  -- include lifetime.lua
  if terms.apart then
    return new and flag_journal(key, new)
  end
  local journal, first_token = KEYS[tonumber(terms.journal)], new and sub(new.value, 34, 41)
  if terms.entry and new then
    add_entry(journal, first_token, terms.entry, terms.limit)
  elseif not new or redis.call('HGET', journal, 'stamp') ~= first_token then
    return redis.call('UNLINK', journal)
  end
  set_lifetime(journal, lifetime)
  flag_journal(key, new)
end

local function apply(key, value, lifetime, guard, terms)
  local old, outcome = parse(redis.call('GETRANGE', key, '0', $HEAD_BYTES)), 'y'
  if old then
    local new = parse(value)
    if not may_replace(old, new, guard, terms) then
      return 'n'
    end
    if not old.fields and terms.header == sub(old.value, 1, 53) then
      old.fields, old.items = terms.fields, false
    end
    if not old.fields then
      return 'f'
    elseif old.has_journal and not (terms.journal or terms.apart) then
      return 'j'
    end
    if byte(guard, 2) ~= 49 then
      local has_root = old.is_task and (fields_of(old)[$ROOT_ID] or NIL) ~= NIL
      outcome = has_root and (fields_of(new)[$ROOT_ID] or NIL) == NIL and 'w' or 'y'
      value = merged(new, old)
    end
  elseif byte(guard) ~= 49 then
    return 'n'
  elseif terms.deletes and not (terms.journal or terms.apart) then
    return 'j' -- a record that was evicted may have left one
  end

  if terms.deletes then
    local stored, problem = pcall(put, key, value, lifetime)
    if not stored then
      -- A server that is full takes a delete, and then lets the script go on writing. Any other
      -- problem comes up again, with the record as it was.
      if string.find(problem.err or problem, 'OOM ') then
        redis.call('DEL', key)
      end
      put(key, value, lifetime)
    end
  else
    put(key, value, lifetime)
  end
  local new = (index or terms.journal or terms.apart) and not terms.deletes and parse(value)
  if terms.journal or terms.apart then
    update_journal(key, new, lifetime, terms)
  end
  if terms.obsolete then
    redis.call('UNLINK', KEYS[tonumber(terms.obsolete)])
  end
  if index then
    update_index(key, old, new, lifetime)
  end
  return outcome
end

local outcomes = {}
for i = 1, count do
  local at = 3 * i
  outcomes[i] = apply(KEYS[i], ARGV[at], ARGV[at + 1], ARGV[at + 2], terms_of[i] or NO_TERMS)
end
return table.concat(outcomes)
