-- bulk_end: running -> done, failed or cancelled. A job that has ended keeps its state.
-- KEYS: the job's hash.
-- ARGV: the new state, the message, and for how many seconds to keep the hash.
local job = KEYS[1]
local state, message, keep_seconds = unpack(ARGV)

if call('HGET', job, 'state') == 'running' then
  call('HSET', job, 'state', state, 'message', message)
  call('EXPIRE', job, keep_seconds)
end
