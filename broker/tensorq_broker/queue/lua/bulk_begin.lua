-- bulk_begin: any state, or none -> running. Whatever the job's hash held is replaced.
-- KEYS: the job's hash.
-- ARGV: its fields and their values.
local job = KEYS[1]

call('DEL', job)
call('HSET', job, 'state', 'running', 'seen_at', integer(now_ms()))
for at = 1, #ARGV, 2 do
  call('HSET', job, ARGV[at], ARGV[at + 1])
end
