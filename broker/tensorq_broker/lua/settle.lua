-- settle: queued or running -> done or failed. Writes the record, removes the entry and wakes the
-- client, for entries that this worker owns, and never over a settled record.
-- KEYS: the stream, stats, the dead stream, each request's record, then the inboxes.
-- ARGV: worker, priority, the first and last arrival, version, batch_rows, the records' key prefix,
--       JSON of counters to add, then for each request: entry id, its inbox's place among the
--       inboxes (0 for none), result_ttl_ms, and either 'outputs' or 'outputs_json' with the
--       outputs, or an error code with its message.
-- Returns the places, from 0, of the requests that this call did not settle.
-- A repeat owns nothing, and so writes nothing.
local stream, stats, dead = KEYS[1], KEYS[2], KEYS[3]
local worker, priority, first, last, version, batch_rows, prefix, counters = unpack(ARGV, 1, 8)
local count = (#ARGV - 8) / 5

local MAX_DEAD = '1000'
local RIDER_BYTES, WAKE_UP_BYTES = 8192, 131072

allow_over_maxmemory(stream)
local owned = owned_by(stream, worker, first, last)
local now = integer(now_ms())
local removed, unsettled, wake_ups, done, failures = {}, {}, {}, 0, {}

local function bury(entry, id, attempts, message)
  local found = call('XRANGE', stream, entry, entry)[1]
  if not found then return end
  local fields = as_table(found[2])
  local command = {'XADD', dead, 'MAXLEN', MAX_DEAD, '*', 'id', id, 'entry', entry,
    'priority', priority, 'attempts', attempts, 'message', message}
  for _, name in ipairs({'id', 'entry', 'priority', 'attempts', 'message'}) do fields[name] = nil end
  for name, value in pairs(fields) do
    if #command < 2000 or string.sub(name, 1, 6) == 'inputs' then -- unpack() has a limit.
      command[#command + 1] = name
      command[#command + 1] = value
    end
  end
  call(unpack(command))
end

-- Small outputs of one start ride along, which saves their client a round trip.
local function tell(inbox, id, ttl, outputs, started_at)
  local wake_up = wake_ups[inbox]
  if not wake_up then
    wake_up = {ids = {}, sizes = {}, outputs = {}, bytes = 0, ttl = 0}
    wake_ups[inbox] = wake_up
  end
  local rides = outputs and #outputs <= RIDER_BYTES and wake_up.bytes < WAKE_UP_BYTES
    and started_at == (wake_up.started_at or started_at)
  if rides then wake_up.started_at, wake_up.bytes = started_at, wake_up.bytes + #outputs end
  local place = #wake_up.ids + 1
  wake_up.ids[place] = id
  wake_up.outputs[place] = rides and outputs or ''
  wake_up.sizes[place] = rides and #outputs or 0
  wake_up.ttl = math.max(wake_up.ttl, tonumber(ttl))
end

local function settle(record, entry, inbox, ttl, kind, value)
  if not owned[entry] then return false end
  local id = string.sub(record, #prefix + 1)
  local state, its_entry, its_priority, attempts, started_at =
    unpack(call('HMGET', record, 'state', 'entry', 'priority', 'attempts', 'started_at'))
  removed[#removed + 1] = entry

  if state and (SETTLED[state] or its_entry ~= entry or (its_priority or 'normal') ~= priority) then
    if its_entry == entry and (its_priority or 'normal') ~= priority then
      -- Not a duplicate: the two streams gave out one entry id, and both used it as their id.
      bury(entry, id, '0', 'the other priority has a request with this id; send an id of your own')
    elseif inbox and SETTLED[state] then
      tell(inbox, id, ttl)
    end
    return false
  end

  if kind == 'outputs' or kind == 'outputs_json' then
    call('HSET', record, 'state', 'done', 'batch_rows', batch_rows, 'settled_at', now, kind, value)
    done = done + 1
  else
    call('HSET', record, 'state', 'failed', 'settled_at', now, 'error', kind, 'message', value)
    if not attempts then call('HSET', record, 'worker', worker, 'attempts', '0') end
    if kind == 'worker_lost' then bury(entry, id, attempts or '0', value) end
    failures[kind] = (failures[kind] or 0) + 1
  end
  if not state then call('HSET', record, 'entry', entry, 'priority', priority) end
  call('PEXPIRE', record, ttl)
  if inbox then tell(inbox, id, ttl, kind == 'outputs' and attempts == '1' and value, started_at) end
  return true
end

for i = 1, count do
  local entry, place, ttl, kind, value = unpack(ARGV, 5 * i + 4, 5 * i + 8)
  local inbox = place ~= '0' and KEYS[3 + count + place]
  if not settle(KEYS[i + 3], entry, inbox, ttl, kind, value) then
    unsettled[#unsettled + 1] = i - 1
  end
end
remove_entries(stream, removed)

for inbox, wake_up in pairs(wake_ups) do
  local ids = table.concat(wake_up.ids, ',')
  if wake_up.started_at then
    wake(inbox, wake_up.ttl, 'ids', ids, 'sizes', table.concat(wake_up.sizes, ','),
      'outputs', table.concat(wake_up.outputs), 'worker', worker, 'version', version,
      'batch_rows', batch_rows, 'started_at', wake_up.started_at, 'settled_at', now)
  else
    wake(inbox, wake_up.ttl, 'ids', ids)
  end
end

if #unsettled < count then
  if done > 0 then call('HINCRBY', stats, 'done', done) end
  for code, failed in pairs(failures) do
    call('HINCRBY', stats, 'failed', failed)
    call('HINCRBY', stats, code, failed)
  end
  for name, amount in pairs(cjson.decode(counters)) do call('HINCRBY', stats, name, integer(amount)) end
end
return unsettled
