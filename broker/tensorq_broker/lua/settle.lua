-- settle: queued or running -> done or failed. Writes the record, removes the entry and wakes the
-- client, for entries that this worker owns, and never over a settled record.
-- KEYS: the stream, stats, the dead stream, each request's record, then the inboxes.
-- ARGV: worker, priority, the first and last arrival, version, batch_rows, started_at, JSON of the
--       groups, JSON of counters to add, then each request's entry id, then each one's value.
-- A group is the next `count` requests. They share `ttl`, `inbox` (a place in KEYS, or
-- 0) and `kind`: 'outputs' or 'outputs_json', or the error code of which the value is the message.
-- Where a group has `ids` and `sizes`, its outputs ride along with the wake-up.
-- Returns the places, from 0, of the requests that this call did not settle.
-- A repeat owns nothing, and so writes nothing.
local stream, stats, dead = KEYS[1], KEYS[2], KEYS[3]
local worker, priority, first, last, version, batch_rows, started_at = unpack(ARGV, 1, 7)
local groups, counters = cjson.decode(ARGV[8]), cjson.decode(ARGV[9])
local count = (#ARGV - 9) / 2

local MAX_DEAD = '1000'
local OUTPUTS = {outputs = true, outputs_json = true}

allow_over_maxmemory(stream)
local owned = owned_by(stream, worker, first, last)
local now = integer(now_ms())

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
end

-- Only a started request has outputs, and `start` saw to it that the record is this entry's.
local function succeed(record, _, kind, outputs)
  if call('HGET', record, 'state') ~= 'running' then return false end
  call('HSET', record, 'state', 'done', 'batch_rows', batch_rows, 'settled_at', now, kind, outputs)
  return true
end

local function id_of(record)
  return string.match(record, '}:request:(.*)')
end

-- A request can fail unstarted: with no record yet, or with an id that is another entry's.
local function fail(record, entry, code, message)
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

local removed, unsettled, at = {}, {}, 0

local function tell(group, is_whole)
  local inbox, ttl = KEYS[group.inbox], tonumber(group.ttl)
  if is_whole and group.sizes then
    local outputs = table.concat(ARGV, '', 10 + count + at, 9 + count + at + group.count)
    return wake(inbox, ttl, 'ids', group.ids, 'sizes', group.sizes, 'outputs', outputs,
      'worker', worker, 'version', version, 'batch_rows', batch_rows, 'started_at', started_at,
      'settled_at', now)
  end
  local ids = {}
  for i = at + 1, at + group.count do
    -- The sender of a duplicate also hears of the first request's outcome, if that is in.
    local is_news = owned[ARGV[9 + i]] and SETTLED[call('HGET', KEYS[3 + i], 'state')]
    if is_news then ids[#ids + 1] = id_of(KEYS[3 + i]) end
  end
  if #ids > 0 then wake(inbox, ttl, 'ids', table.concat(ids, ',')) end
end

local function settle(group)
  local kind, ttl, settled = group.kind, group.ttl, 0
  local write = OUTPUTS[kind] and succeed or fail
  for i = at + 1, at + group.count do
    local record, entry = KEYS[3 + i], ARGV[9 + i]
    if owned[entry] then removed[#removed + 1] = entry end
    if owned[entry] and write(record, entry, kind, ARGV[9 + count + i]) then
      call('PEXPIRE', record, ttl)
      settled = settled + 1
    else
      unsettled[#unsettled + 1] = i - 1
    end
  end
  if group.inbox > 0 then tell(group, settled == group.count) end
  for _, name in ipairs(OUTPUTS[kind] and {'done'} or {'failed', kind}) do
    counters[name] = (counters[name] or 0) + settled
  end
  at = at + group.count
end

for _, group in ipairs(groups) do settle(group) end
remove_entries(stream, removed)
if #removed > 0 then
  for name, amount in pairs(counters) do call('HINCRBY', stats, name, integer(amount)) end
end
return unsettled
