-- start: queued -> running, or running -> running after a worker was lost. Counts the attempt.
-- KEYS: the stream, then each request's record.
-- ARGV: worker, priority, the first and last entry id, version, max_attempts, the number of this
--       attempt, JSON of when entries expire, then each request's entry id.
-- Returns Redis's time, then for each request that may not run, its entry id and the reason:
-- 'not_owned', 'taken' (the id belongs to another entry), 'expired' or 'spent' (out of attempts).
-- A repeated call finds that this worker has made that attempt, and does not count it again.
local stream = KEYS[1]
local worker, priority, first, last, version, max_attempts, attempt = unpack(ARGV, 1, 7)
local expiries, entries = cjson.decode(ARGV[8]), arguments(8, #KEYS - 1)

allow_over_maxmemory(stream)
local owns = ownership(entries, stream, worker, first, last)
local now = now_ms()
-- A request that comes from a pack may have spent its attempts there.
local is_past_the_last = tonumber(attempt) > tonumber(max_attempts)
local started_at = integer(now)

-- For a record that is not simply this entry's and queued. Returns a refusal, or else the attempt
-- to write: none, if this call is a repeat.
local function judge(record, entry, state, its_entry)
  if not state then return nil, attempt end
  if SETTLED[state] or its_entry ~= entry then return 'taken' end
  local its_priority, its_worker, before =
    unpack(call('HMGET', record, 'priority', 'worker', 'attempts'))
  if (its_priority or 'normal') ~= priority then return 'taken' end
  if its_worker == worker and before == attempt then return nil, nil end
  if tonumber(before) >= tonumber(max_attempts) then return 'spent' end
  return nil, integer(before + 1)
end

local replies, refused = {now}, {}
for i = 1, #entries do
  local record, entry = KEYS[i + 1], entries[i]
  local found = call('HMGET', record, 'state', 'entry')
  local is_queued, refusal, attempts = found[1] == 'queued' and found[2] == entry, nil, attempt
  if not owns(entry, is_queued) then
    refusal = 'not_owned'
  elseif not is_queued then
    refusal, attempts = judge(record, entry, found[1], found[2])
  end
  if not refusal and attempts == attempt and is_past_the_last then refusal = 'spent' end
  if not refusal and attempts and expiries[entry] and now >= expiries[entry] then
    refusal = 'expired'
  end
  if refusal then
    refused[entry], replies[#replies + 1] = true, {entry, refusal}
  elseif attempts then
    call('HSET', record, 'state', 'running', 'worker', worker, 'version', version,
      'attempts', attempts, 'started_at', started_at)
    if not found[1] then call('HSET', record, 'entry', entry, 'priority', priority) end
  else
    call('HSET', record, 'version', version) -- A canary may have declined it since.
  end
end
-- A lease that ran out before the start must not let another worker take a running request.
if call('XPENDING', stream, GROUP, 'IDLE', '50', first, last, '1', worker)[1] then
  renew_leases(stream, worker, without(entries, refused))
end
return replies
