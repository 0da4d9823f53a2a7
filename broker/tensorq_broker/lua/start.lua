-- start: queued -> running, or running -> running after a worker was lost. Counts the attempt.
-- KEYS: the stream, then each request's record.
-- ARGV: worker, priority, the first and last arrival, token, version, max_attempts, then for each
--       request: its entry id, and when it expires ('' for never).
-- Returns Redis's time, then for each request 'started', or why not: 'not_owned', 'taken' (the id
-- belongs to another entry), 'expired' or 'spent' (out of attempts).
-- A repeat brings the same token, and counts nothing.
local stream = KEYS[1]
local worker, priority, first, last, token, version = unpack(ARGV, 1, 6)
local max_attempts = tonumber(ARGV[7])

allow_over_maxmemory(stream)
local owned = owned_by(stream, worker, first, last)
local now = now_ms()
local started_at = integer(now)
local aging = {}

local function start(record, entry, expires_at)
  if not owned[entry] then return 'not_owned' end
  local state, its_entry, its_priority, attempts, its_token =
    unpack(call('HMGET', record, 'state', 'entry', 'priority', 'attempts', 'token'))
  if state and (SETTLED[state] or its_entry ~= entry or (its_priority or 'normal') ~= priority) then
    return 'taken'
  end

  if its_token ~= token then
    if attempts and tonumber(attempts) >= max_attempts then return 'spent' end
    if expires_at ~= '' and now >= tonumber(expires_at) then return 'expired' end
    call('HSET', record, 'state', 'running', 'worker', worker, 'version', version,
      'attempts', attempts and integer(attempts + 1) or '1', 'started_at', started_at, 'token', token)
    if not state then
      call('HSET', record, 'entry', entry)
      if priority == 'low' then call('HSET', record, 'priority', 'low') end
    end
  end
  -- A lease that ran out before the start must not let another worker take a running request.
  if owned[entry] > 50 then aging[#aging + 1] = entry end
  return 'started'
end

local replies = {now}
for i = 1, #KEYS - 1 do
  replies[i + 1] = start(KEYS[i + 1], ARGV[2 * i + 6], ARGV[2 * i + 7])
end
renew_leases(stream, worker, aging)
return replies
