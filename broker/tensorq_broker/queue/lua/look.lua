-- look: read records, and find those whose request was lost.
-- KEYS: the normal stream, the low stream, the model hash, then the records.
-- ARGV: one character for each record: '1' to check that an unsettled one still has its entry.
-- Returns the workers' result_ttl_ms (or ''), then each record's fields: none if it is unknown.
-- An unsettled record with no entry will never settle, and so never expire. It is deleted.
local streams, model = {normal = KEYS[1], low = KEYS[2]}, KEYS[3]
local checks = ARGV[1]

local function forget_if_lost(record)
  local state, entry, priority = unpack(call('HMGET', record, 'state', 'entry', 'priority'))
  if not state or SETTLED[state] then return end
  local stream = streams[priority or 'normal']
  if #call('XRANGE', stream, entry, entry) == 0 then
    call('XACK', stream, GROUP, entry) -- Whoever held it must not settle this id's next life.
    call('DEL', record)
  end
end

local replies = {call('HGET', model, 'result_ttl_ms') or ''}
for i = 1, #KEYS - 3 do
  local record = KEYS[i + 3]
  if string.sub(checks, i, i) == '1' then forget_if_lost(record) end
  replies[i + 1] = call('HGETALL', record)
end
return replies
