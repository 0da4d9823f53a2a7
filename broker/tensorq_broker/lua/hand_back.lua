-- hand_back: give up a worker's entries, by making their leases look long over.
-- KEYS: the stream.
-- ARGV: worker, the idle time to set, then the entry ids to keep.
-- Returns how many were handed back.
-- They go to a consumer of their own, so that nothing this worker still sends can touch them.
local stream, worker, idle_ms = KEYS[1], ARGV[1], ARGV[2]

allow_over_maxmemory(stream)
local owned = owned_by(stream, worker, '-', '+')
for i = 3, #ARGV do owned[ARGV[i]] = nil end

local count = 0
for entry in pairs(owned) do
  call('XCLAIM', stream, GROUP, 'handed-back', '0', entry, 'IDLE', idle_ms, 'RETRYCOUNT', '0', 'JUSTID')
  count = count + 1
end
if #ARGV == 2 then call('XGROUP', 'DELCONSUMER', stream, GROUP, worker) end
return count
