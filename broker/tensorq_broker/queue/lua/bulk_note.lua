-- bulk_note: a process that runs a job says that it is alive, and may set one field.
-- KEYS: the job's hash.
-- ARGV: the retry that the process is running, then perhaps a field and its value.
-- Returns 1, or 0 if the job has ended or has begun another retry. A chunk that is done is still
-- noted after the job was cancelled.
local job = KEYS[1]
local retry, field, value = unpack(ARGV)

local state, present_retry = unpack(call('HMGET', job, 'state', 'retry'))
if not state or (present_retry or '0') ~= retry then
  return 0
end
if field and (state == 'running' or field ~= 'message') then
  call('HSET', job, field, value)
end
call('HSET', job, 'seen_at', integer(now_ms()))
return state == 'running' and 1 or 0
