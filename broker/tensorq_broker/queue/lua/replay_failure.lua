-- replay_failure: queue a failed request's kept inputs again, under a new id.
-- KEYS: the stream, the new record.
-- ARGV: the new id, the priority, then the entry's other fields and values.
-- A repeat finds the new record, and adds nothing.
local stream, record, id, priority = KEYS[1], KEYS[2], ARGV[1], ARGV[2]

if call('EXISTS', record) == 1 then return end
local entry = call('XADD', stream, '*', 'id', id, unpack(ARGV, 3))
call('HSET', record, 'state', 'queued', 'entry', entry, 'priority', priority)
local notify = as_table({unpack(ARGV, 3)}).notify
if notify then call('HSET', record, 'notify', notify) end
