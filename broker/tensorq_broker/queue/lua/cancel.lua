-- cancel: queued -> cancelled.
-- KEYS: the normal stream, the low stream, the model hash, stats, then for each request its record
--       and its inbox (the record again, if there is none to wake).
-- ARGV: the default result_ttl_ms, then for each request: id, entry id and priority. The last two
--       are '' unless the caller found the entry in a stream, where it may have no record yet.
-- Returns for each request 1 if it is now cancelled, or 0 if it was started, or is unknown.
local streams, model, stats = {normal = KEYS[1], low = KEYS[2]}, KEYS[3], KEYS[4]
local default_ttl = call('HGET', model, 'result_ttl_ms') or ARGV[1]

allow_over_maxmemory(streams.normal)
local now = integer(now_ms())

local function cancel(record, inbox, id, found_entry, found_priority)
  local state, entry, priority, ttl =
    unpack(call('HMGET', record, 'state', 'entry', 'priority', 'result_ttl_ms'))
  priority, ttl = priority or 'normal', ttl or default_ttl
  if found_entry ~= '' then
    if not state then
      if #call('XRANGE', streams[found_priority], found_entry, found_entry) == 0 then return 0 end
      state, entry, priority = 'queued', found_entry, found_priority
    elseif entry ~= found_entry or priority ~= found_priority then
      remove_entries(streams[found_priority], {found_entry}) -- Its id is taken: it would never run.
      return 0
    end
  end
  if state ~= 'queued' then return state == 'cancelled' and 1 or 0 end

  call('HSET', record, 'state', 'cancelled', 'entry', entry, 'settled_at', now)
  call('PEXPIRE', record, ttl)
  remove_entries(streams[priority], {entry})
  call('HINCRBY', stats, 'cancelled', 1)
  if inbox ~= record then wake(inbox, tonumber(ttl), 'ids', id) end
  return 1
end

local replies = {}
for i = 1, (#KEYS - 4) / 2 do
  local record, inbox = KEYS[2 * i + 3], KEYS[2 * i + 4]
  replies[i] = cancel(record, inbox, ARGV[3 * i - 1], ARGV[3 * i], ARGV[3 * i + 1])
end
return replies
