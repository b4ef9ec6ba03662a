-- A journal is a hash with these fields:
--   stamp: the first_token of its record;  first, last: the numbers of its entries;
--   <number>: a token and the entry's data;  t<token>: that number;
--   s<key in hex>: a step's data;  has_steps: 1 once it has had one.

-- Adds an entry to a journal, unless its token is there. With no `seq`, the entry goes last.
local function add_entry(journal, first_token, entry, limit, seq)
  local token = sub(entry, 1, 8)
  local known = redis.call('HMGET', journal, 'stamp', 'first', 'last', 't' .. token)
  local first, last = seq or 1, 0
  if known[1] == first_token then
    first, last = tonumber(known[2]), tonumber(known[3])
    if known[4] or (seq and seq <= last) then
      return
    end
  elseif known[1] then
    redis.call('UNLINK', journal)
  end
  seq = seq or last + 1
  -- Drop a few entries at a time, in case the limit has been lowered by much.
  for _ = first, math.min(seq - tonumber(limit), first + 99) do
    local old = redis.call('HGET', journal, first)
    if old then
      redis.call('HDEL', journal, first, 't' .. sub(old, 1, 8))
    end
    first = first + 1
  end
  redis.call('HSET', journal, 'stamp', first_token, 'first', first, 'last', seq,
    seq, entry, 't' .. token, seq)
end

-- Flags a stored task as having a journal, so that later writes know to extend the journal's life.
local function flag_journal(key, record)
  if record.is_task and record.fields and not record.has_journal then
    redis.call('SETRANGE', key, string.format('%d', 56 + #record.state + #record.name), 'j')
  end
end
