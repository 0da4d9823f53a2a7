-- submit: (nothing) -> queued.
-- KEYS: the normal stream, the low stream, then each request's record.
-- ARGV: max_backlog, then for each request: id, inputs, and JSON of {priority, digest,
--       result_ttl_ms, fields}.
-- Returns for each request its entry id, or why not: 'backlog', 'memory' or 'taken'.
-- A repeat finds the record, and returns the same entry id.
local streams = {normal = KEYS[1], low = KEYS[2]}
local max_backlog = tonumber(ARGV[1])

local backlogs, decoded = {}, {}

local function submit(record, id, inputs, terms)
  local existing = call('HMGET', record, 'entry', 'digest')
  if existing[1] then
    return (existing[2] or '') == terms.digest and existing[1] or 'taken'
  end

  local stream = streams[terms.priority]
  local backlog = backlogs[stream] or call('XLEN', stream)
  if backlog >= max_backlog then return 'backlog' end

  local entry = redis.pcall('XADD', stream, '*', 'id', id, 'inputs', inputs, unpack(terms.fields))
  if type(entry) == 'table' then
    if string.find(entry.err, 'OOM') then return 'memory' end
    error(entry)
  end
  backlogs[stream] = backlog + 1

  call('HSET', record, 'state', 'queued', 'entry', entry)
  if terms.priority == 'low' then call('HSET', record, 'priority', 'low') end
  if terms.digest ~= '' then call('HSET', record, 'digest', terms.digest) end
  if terms.result_ttl_ms ~= '' then call('HSET', record, 'result_ttl_ms', terms.result_ttl_ms) end
  return entry
end

local replies = {}
for i = 1, #KEYS - 2 do
  local id, inputs, terms = ARGV[3 * i - 1], ARGV[3 * i], ARGV[3 * i + 1]
  decoded[terms] = decoded[terms] or cjson.decode(terms)
  replies[i] = submit(KEYS[i + 2], id, inputs, decoded[terms])
end
return replies
