-- renew: restart the leases of entries that a worker holds and still owns.
-- KEYS: the stream.
-- ARGV: worker, then the entry ids.
-- Returns how many were renewed.
local stream, worker = KEYS[1], ARGV[1]

local owned = owned_by(stream, worker, '-', '+')
local kept = {}
for i = 2, #ARGV do
  if owned[ARGV[i]] then kept[#kept + 1] = ARGV[i] end
end
renew_leases(stream, worker, kept)
return #kept
