-- replay: dead -> queued, under a new id, since the old one has its outcome for good.
-- KEYS: the normal stream, the low stream, the dead stream, the new record.
-- ARGV: the dead letter's entry id, the new request id.
-- Returns 1, or 0 if the letter is gone. A repeat finds the new record, and returns 1.
local streams, dead, record = {normal = KEYS[1], low = KEYS[2]}, KEYS[3], KEYS[4]
local letter_id, id = ARGV[1], ARGV[2]

local DROPPED = {id = true, entry = true, priority = true, attempts = true, message = true,
  expires_in_ms = true, reply = true}

if call('EXISTS', record) == 1 then return 1 end
local letter = call('XRANGE', dead, letter_id, letter_id)[1]
if not letter then return 0 end

local fields = as_table(letter[2])
local priority = fields.priority or 'normal'
local command = {'XADD', streams[priority], '*', 'id', id}
for name, value in pairs(fields) do
  if not DROPPED[name] then
    command[#command + 1] = name
    command[#command + 1] = value
  end
end
call('HSET', record, 'state', 'queued', 'entry', call(unpack(command)), 'priority', priority)
if fields.payload then call('HSET', record, 'payload', fields.payload) end
if fields.notify then call('HSET', record, 'notify', fields.notify) end
call('XDEL', dead, letter_id)
return 1
