-- look: read records, and find those whose request was lost.
-- KEYS: the normal stream, the low stream, the model hash, then the records.
-- ARGV: one character for each record: '1' to check that an unsettled one still has its entry.
-- Returns the workers' result_ttl_ms (or ''), then each record's fields: none if it is unknown.
-- An unsettled record with no entry will never settle, and so never expire. It is deleted.
local streams, model = {normal = KEYS[1], low = KEYS[2]}, KEYS[3]
local checks = ARGV[1]

local function is_lost(record)
  local state, entry, priority = unpack(call('HMGET', record, 'state', 'entry', 'priority'))
  if not state or SETTLED[state] then return false end
  return #call('XRANGE', streams[priority or 'normal'], entry, entry) == 0
end

local replies = {call('HGET', model, 'result_ttl_ms') or ''}
for i = 1, #KEYS - 3 do
  local record = KEYS[i + 3]
  if string.sub(checks, i, i) == '1' and is_lost(record) then call('DEL', record) end
  replies[i + 1] = call('HGETALL', record)
end
return replies
