-- heartbeat: record that a worker is alive, and remove workers that were silent for their lease.
-- KEYS: the normal stream, the workers hash, the model hash.
-- ARGV: the worker's name, its lease_ms, and a JSON object to which `seen_at` is added.
-- Returns Redis's time, and whether the model hash exists.
local stream, workers, model = KEYS[1], KEYS[2], KEYS[3]
local name, lease_ms, report = ARGV[1], tonumber(ARGV[2]), ARGV[3]

allow_over_maxmemory(stream)
local now = now_ms()
for other, json in pairs(as_table(call('HGETALL', workers))) do
  local worker = cjson.decode(json)
  if now - worker.seen_at > worker.lease_ms then call('HDEL', workers, other) end
end
call('HSET', workers, name, '{"seen_at": ' .. integer(now) .. ', ' .. string.sub(report, 2))
if call('PTTL', workers) < lease_ms then call('PEXPIRE', workers, integer(2 * lease_ms)) end
return {call('TIME'), call('EXISTS', model)}
