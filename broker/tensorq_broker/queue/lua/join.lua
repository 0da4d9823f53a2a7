-- join: make sure that both streams and their group exist, and publish what is served.
-- KEYS: the normal stream, the low stream, the model hash.
-- ARGV: format, result_ttl_ms, then other fields of the hash, each with its value.
-- Returns the format that the hash holds. If that is another, nothing is written.
local streams, model = {KEYS[1], KEYS[2]}, KEYS[3]
local format, result_ttl_ms = ARGV[1], ARGV[2]

local stored = call('HGET', model, 'format') or format
if stored ~= format then return stored end

allow_over_maxmemory(streams[1])
for _, stream in ipairs(streams) do
  -- From 0, so that requests sent before any worker existed are served.
  local reply = redis.pcall('XGROUP', 'CREATE', stream, GROUP, '0', 'MKSTREAM')
  if type(reply) == 'table' and reply.err and not string.find(reply.err, 'BUSYGROUP') then
    error(reply)
  end
end
call('HSET', model, 'format', format, 'result_ttl_ms', result_ttl_ms, unpack(ARGV, 3))
return format
