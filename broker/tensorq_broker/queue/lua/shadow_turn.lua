-- shadow_turn: take the turn to run a shadow, or give it back.
-- KEYS: the normal stream, the workers hash, the model hash.
-- ARGV: worker, then the shadow's files, or '' to give the turn back.
-- Returns 'taken', 'busy' (another worker has the turn), 'off' (a worker died in its turn with these
-- files) or 'given'.
local stream, workers, model = KEYS[1], KEYS[2], KEYS[3]
local worker, files = ARGV[1], ARGV[2]

allow_over_maxmemory(stream)
local holder, its_files = string.match(call('HGET', model, 'shadow-turn') or '', '(%S+) (%S+)')
if files == '' then
  if holder == worker then call('HDEL', model, 'shadow-turn') end
  return 'given'
end

if holder and holder ~= worker then
  local report = call('HGET', workers, holder)
  report = report and cjson.decode(report)
  if not report or now_ms() - report.seen_at > report.lease_ms then
    call('HSET', model, 'shadow-off:' .. its_files, holder)
    call('HDEL', model, 'shadow-turn')
    holder = nil
  end
end
if call('HEXISTS', model, 'shadow-off:' .. files) == 1 then return 'off' end
if holder and holder ~= worker then return 'busy' end
call('HSET', model, 'shadow-turn', worker .. ' ' .. files)
return 'taken'
