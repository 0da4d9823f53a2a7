-- forget: delete what requests for a mistyped model's name have left behind.
-- KEYS: the normal stream, the low stream, the model hash, stats.
-- Nothing is deleted if a worker has ever served the model, or if a request is waiting for one.
local streams, model, stats = {KEYS[1], KEYS[2]}, KEYS[3], KEYS[4]

if call('EXISTS', model) == 0 and call('XLEN', streams[1]) + call('XLEN', streams[2]) == 0 then
  call('DEL', streams[1], streams[2], stats)
end
