-- start: queued -> running, or running -> running after a worker was lost. Counts the attempt.
-- KEYS: the stream, then each request's record.
-- ARGV: worker, priority, the first and last arrival, version, max_attempts, the attempt that the
--       worker takes this to be, JSON of when entries expire, then each request's entry id.
-- Returns Redis's time, then the place (from 0) and verdict of each request that may not run:
-- 'not_owned', 'taken' (the id belongs to another entry), 'expired' or 'spent' (out of attempts).
-- A repeat finds this worker's name on that attempt, and counts nothing.
local stream = KEYS[1]
local worker, priority, first, last, version, max_attempts, attempt = unpack(ARGV, 1, 7)
local expiries = cjson.decode(ARGV[8])

allow_over_maxmemory(stream)
local owned = owned_by(stream, worker, first, last)
local now = now_ms()
local started_at = integer(now)

local function refusal(record, entry)
  if not owned[entry] then return 'not_owned' end
  local found = call('HMGET', record, 'state', 'entry')
  local state, attempts = found[1], '1'
  if state and (SETTLED[state] or found[2] ~= entry) then return 'taken' end
  if state == 'running' then
    local its_priority, its_worker, before =
      unpack(call('HMGET', record, 'priority', 'worker', 'attempts'))
    if (its_priority or 'normal') ~= priority then return 'taken' end
    if its_worker == worker and before == attempt then return nil end
    if tonumber(before) >= tonumber(max_attempts) then return 'spent' end
    attempts = integer(before + 1)
  end
  if expiries[entry] and now >= expiries[entry] then return 'expired' end

  call('HSET', record, 'state', 'running', 'worker', worker, 'version', version,
    'attempts', attempts, 'started_at', started_at)
  if not state then call('HSET', record, 'entry', entry, 'priority', priority) end
end

local replies, aging = {now}, {}
for i = 1, #KEYS - 1 do
  local entry = ARGV[i + 8]
  local verdict = refusal(KEYS[i + 1], entry)
  if verdict then
    replies[#replies + 1] = {i - 1, verdict}
  elseif owned[entry] > 50 then
    aging[#aging + 1] = entry
  end
end
-- A lease that ran out before the start must not let another worker take a running request.
renew_leases(stream, worker, aging)
return replies
