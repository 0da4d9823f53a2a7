-- undo_start: take back the attempt of a request that a worker gives up between two steps, as it
-- stops cleanly. The record stays `running`, and the entry is then handed back.
-- KEYS: the stream, the record.
-- ARGV: worker, entry id, the number of the attempt.
-- A repeat finds a lower number of attempts, and changes nothing.
local stream, record = KEYS[1], KEYS[2]
local worker, entry, attempt = ARGV[1], ARGV[2], ARGV[3]

allow_over_maxmemory(stream)
if not_owned({entry}, stream, worker, entry, entry)[entry] then return end
local state, its_entry, its_worker, attempts =
  unpack(call('HMGET', record, 'state', 'entry', 'worker', 'attempts'))
if state == 'running' and its_entry == entry and its_worker == worker and attempts == attempt then
  call('HINCRBY', record, 'attempts', -1)
end
