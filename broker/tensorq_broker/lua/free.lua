-- free: delete settled records that their only reader has read, and the wake-ups it has seen.
-- KEYS: the reader's inbox, then up to 1,000 records.
-- ARGV: the id of the last wake-up that it has read.
local inbox, read_up_to = KEYS[1], ARGV[1]

if #KEYS > 1 then call('DEL', unpack(KEYS, 2)) end
call('XTRIM', inbox, 'MINID', read_up_to)
return 0
