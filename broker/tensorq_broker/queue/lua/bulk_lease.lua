-- bulk_lease: take, renew or give up a chunk's lease, unless another holds it.
-- KEYS: the lease.
-- ARGV: the holder, and for how many seconds; 0 gives the lease up.
-- Returns 1, or 0 if another holds it.
local lease = KEYS[1]
local holder, seconds = unpack(ARGV)

if (call('GET', lease) or holder) ~= holder then
  return 0
end
if seconds == '0' then
  call('DEL', lease)
else
  call('SET', lease, holder, 'EX', seconds)
end
return 1
