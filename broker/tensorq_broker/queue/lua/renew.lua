-- renew: restart the leases of entries that a worker holds and still owns.
-- KEYS: the stream.
-- ARGV: worker, then the entry ids.
-- Returns how many were renewed.
local stream, worker, entries = KEYS[1], ARGV[1], arguments(1, #ARGV - 1)

local kept = without(entries, not_owned(entries, stream, worker, '-', '+'))
renew_leases(stream, worker, kept)
return #kept
