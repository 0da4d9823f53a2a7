-- submit: (nothing) -> queued.
-- KEYS: the normal stream, the low stream, then the records of up to 1,000 requests.
-- ARGV: max_backlog, the length of a record's key without its id, then for each run of requests:
--       their terms, their number, and each one's inputs.
--       Terms are JSON of {priority, digest, sorted_digest, fields, record_fields}.
-- Returns, comma-separated, each request's entry id, or why not: 'backlog', 'memory' or 'taken'.
-- A repeat finds the record, and returns the same entry id.
local streams = {normal = KEYS[1], low = KEYS[2]}
local max_backlog, id_at = tonumber(ARGV[1]), ARGV[2] + 1

local any_exists = call('EXISTS', unpack(KEYS, 3)) > 0
local replies, sub, try = {}, string.sub, redis.pcall

local function submit_run(terms, count, inputs_at)
  local stream, digest = streams[terms.priority], terms.digest
  local fields, record_fields = terms.fields, terms.record_fields
  local room, before = max_backlog - call('XLEN', stream), #replies
  -- An id with no digest was made up by the SDK, so it cannot stand twice in one call.
  local may_exist = any_exists or digest ~= ''
  for i = 1, count do
    local record = KEYS[2 + before + i]
    local existing = may_exist and call('HMGET', record, 'entry', 'digest', 'sorted_digest')
    local reply = 'backlog'
    if existing and existing[1] then
      local is_same = (existing[2] or '') == digest
        or (existing[3] or existing[2]) == terms.sorted_digest
      reply = is_same and existing[1] or 'taken'
    elseif room > 0 then
      local inputs = ARGV[inputs_at + i]
      reply = try('XADD', stream, '*', 'id', sub(record, id_at), 'inputs', inputs, unpack(fields))
      if reply.err then
        reply = string.find(reply.err, 'OOM') and 'memory' or error(reply)
      else
        room = room - 1
        call('HSET', record, 'state', 'queued', 'entry', reply, unpack(record_fields))
      end
    end
    replies[before + i] = reply
  end
end

local at = 3
while at < #ARGV do
  local count = tonumber(ARGV[at + 1])
  submit_run(cjson.decode(ARGV[at]), count, at + 1)
  at = at + 2 + count
end
return table.concat(replies, ',')
