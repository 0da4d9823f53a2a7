-- submit: (nothing) -> queued.
-- KEYS: the normal stream, the low stream, then the records of up to 1,000 requests.
-- ARGV: max_backlog, then for each request: id, inputs, and its terms, or '' if they are those of
--       the one before. Terms are JSON of {priority, digest, fields, record_fields}.
-- Returns, comma-separated, each request's entry id, or why not: 'backlog', 'memory' or 'taken'.
-- A repeat finds the record, and returns the same entry id.
local streams = {normal = KEYS[1], low = KEYS[2]}
local max_backlog = tonumber(ARGV[1])

local any_exists = call('EXISTS', unpack(KEYS, 3)) > 0
local backlogs = {}

local function submit(record, id, inputs, terms)
  -- An id with no digest was made up by the SDK, so it cannot stand twice in one call.
  if any_exists or terms.digest ~= '' then
    local existing = call('HMGET', record, 'entry', 'digest')
    if existing[1] then return (existing[2] or '') == terms.digest and existing[1] or 'taken' end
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
  call('HSET', record, 'state', 'queued', 'entry', entry, unpack(terms.record_fields))
  return entry
end

local replies, terms = {}, nil
for i = 1, #KEYS - 2 do
  if ARGV[3 * i + 1] ~= '' then terms = cjson.decode(ARGV[3 * i + 1]) end
  replies[i] = submit(KEYS[i + 2], ARGV[3 * i - 1], ARGV[3 * i], terms)
end
return table.concat(replies, ',')
