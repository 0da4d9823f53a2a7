-- status: one consistent reading of a model. Writes nothing, and returns no payload.
-- KEYS: the normal stream, the low stream, the workers hash, stats, the dead stream.
-- Returns Redis's time, the workers, stats, the number of dead letters, then for each stream: its
-- length, how many of its entries workers hold, and the id of the oldest that none holds (or '').
local workers, stats, dead = KEYS[3], KEYS[4], KEYS[5]

local function read(stream)
  local length = call('XLEN', stream)
  if length == 0 then return {0, 0, ''} end

  local held, delivered, oldest = 0, '0-0', nil
  local fields = call('XINFO', 'GROUPS', stream)
  for _, group in ipairs(fields) do
    group = as_table(group)
    if group.name == GROUP then
      local handed_back = call('XPENDING', stream, GROUP, '-', '+', 100000, 'handed-back')
      held, delivered = group.pending - #handed_back, group['last-delivered-id']
      oldest = handed_back[1]
    end
  end
  oldest = oldest or call('XRANGE', stream, '(' .. delivered, '+', 'COUNT', 1)[1]
  return {length, math.min(held, length), oldest and oldest[1] or ''}
end

return {now_ms(), call('HGETALL', workers), call('HGETALL', stats), call('XLEN', dead),
  read(KEYS[1]), read(KEYS[2])}
