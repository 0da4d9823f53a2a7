-- settle: queued or running -> done or failed. Writes the record, removes the entry and wakes the
-- client, for entries that this worker owns, and never over a settled record.
-- KEYS: the stream, stats, the dead stream, each request's record, then the inboxes.
-- ARGV: worker, priority, the first and last entry id, version, batch_rows, started_at, JSON of
--       counters to add, the most bytes of dead letters, the number of requests, each one's entry
--       id, each one's value, then for each group: count, kind, ttl, ids and sizes.
-- A group is the next `count` requests. Their kind is 'outputs' or 'outputs_json', or the error code
-- of which the value is the message. With `ids` they wake the next inbox, and with `sizes` too their
-- outputs ride along.
-- Returns the entries that this call did not settle.
-- A repeat owns nothing, and so writes nothing.
local stream, stats, dead = KEYS[1], KEYS[2], KEYS[3]
local worker, priority, first, last, version, batch_rows, started_at = unpack(ARGV, 1, 7)
local counters, max_dead_bytes = cjson.decode(ARGV[8]), tonumber(ARGV[9])
local entries = arguments(10, tonumber(ARGV[10]))
local values_at = 10 + #entries

local MAX_DEAD = '1000'
local OUTPUTS = {outputs = true, outputs_json = true}

allow_over_maxmemory(stream)
local owns = ownership(entries, stream, worker, first, last)
local left = {} -- The entries that stay in the stream.
local now = integer(now_ms())

-- Drops the oldest dead letters while they take too many bytes, but never the newest.
local function trim_dead()
  for keep = call('XLEN', dead) - 1, 1, -1 do
    local usage = redis.pcall('MEMORY', 'USAGE', dead, 'SAMPLES', '0')
    if type(usage) ~= 'number' or usage <= max_dead_bytes then return end
    call('XTRIM', dead, 'MAXLEN', keep)
  end
end

local function bury(entry, id, attempts, message)
  local found = call('XRANGE', stream, entry, entry)[1]
  if not found then return end
  local command = {'XADD', dead, 'MAXLEN', MAX_DEAD, '*', 'id', id, 'entry', entry,
    'priority', priority, 'attempts', attempts, 'message', message}
  local own = as_table({unpack(command, 6)})
  for name, value in pairs(as_table(found[2])) do
    -- unpack() has a limit, which no number of x- fields may reach.
    if not own[name] and (#command < 2000 or string.sub(name, 1, 2) ~= 'x-') and #command < 4000 then
      command[#command + 1] = name
      command[#command + 1] = value
    end
  end
  call(unpack(command))
  trim_dead()
end

-- If Redis has lost the request's start, its entry is left, to be reclaimed.
local function succeed(record, entry, kind, outputs)
  local is_running =
    call('HGET', record, 'state') == 'running' and call('HGET', record, 'entry') == entry
  if not (is_running and owns(entry, is_running)) then
    left[entry] = true
    return false
  end
  call('HSET', record, 'state', 'done', 'batch_rows', batch_rows, 'settled_at', now, kind, outputs)
  return true
end

local function id_of(record)
  return string.match(record, '}:request:(.*)')
end

-- A request can fail unstarted: with no record yet, or with an id that is another entry's.
local function fail(record, entry, code, message)
  if not owns(entry) then
    left[entry] = true
    return false
  end
  local state, its_entry, its_priority, attempts =
    unpack(call('HMGET', record, 'state', 'entry', 'priority', 'attempts'))
  if its_entry == entry and (its_priority or 'normal') ~= priority then
    -- No duplicate: the two streams gave out one entry id, and both requests took it for their id.
    bury(entry, id_of(record), '0', 'the other priority has a request with this id; send your own')
    return false
  end
  if state and (SETTLED[state] or its_entry ~= entry) then return false end

  call('HSET', record, 'state', 'failed', 'entry', entry, 'priority', priority, 'settled_at', now,
    'error', code, 'message', message)
  if not attempts then call('HSET', record, 'worker', worker, 'attempts', '0') end
  if code == 'worker_lost' then bury(entry, id_of(record), attempts or '0', message) end
  return true
end

local unsettled, at, inbox_at = {}, 0, 3 + #entries

local function tell(count, ttl, all_ids, sizes)
  inbox_at = inbox_at + 1
  if sizes ~= '' then
    local outputs = table.concat(ARGV, '', values_at + at + 1, values_at + at + count)
    return wake(KEYS[inbox_at], ttl, 'ids', all_ids, 'sizes', sizes, 'outputs', outputs,
      'worker', worker, 'version', version, 'batch_rows', batch_rows, 'started_at', started_at,
      'settled_at', now)
  end
  local ids = {}
  for i = at + 1, at + count do
    -- The sender of a duplicate also hears of the first request's outcome, if that is in.
    local is_news = not left[entries[i]] and SETTLED[call('HGET', KEYS[3 + i], 'state')]
    if is_news then ids[#ids + 1] = id_of(KEYS[3 + i]) end
  end
  if #ids > 0 then wake(KEYS[inbox_at], ttl, 'ids', table.concat(ids, ',')) end
end

for group_at = values_at + #entries + 1, #ARGV, 5 do
  local count, kind, ttl, ids, sizes = unpack(ARGV, group_at, group_at + 4)
  local write, settled = OUTPUTS[kind] and succeed or fail, 0
  local expires_at = integer(now + ttl) -- Cheaper for Redis than a time to live.
  count = tonumber(count)
  for i = at + 1, at + count do
    local record, entry = KEYS[3 + i], entries[i]
    if write(record, entry, kind, ARGV[values_at + i]) then
      call('PEXPIREAT', record, expires_at)
      settled = settled + 1
    else
      unsettled[#unsettled + 1] = entry
    end
  end
  if ids ~= '' then tell(count, tonumber(ttl), ids, settled == count and sizes or '') end
  for _, name in ipairs(OUTPUTS[kind] and {'done'} or {'failed', kind}) do
    counters[name] = (counters[name] or 0) + settled
  end
  at = at + count
end

local answered = without(entries, left)
remove_entries(stream, answered)
if #answered > 0 then
  for name, amount in pairs(counters) do call('HINCRBY', stats, name, integer(amount)) end
end
return unsettled
