-- peek: a page of a stream's entries, without their payloads. Writes nothing.
-- KEYS: the stream.
-- ARGV: the id to start after, and the last id to include.
-- Returns for each entry its id, its fields with `inputs` and `inputs_json` emptied, and their size.
local stream, after, last = KEYS[1], ARGV[1], ARGV[2]

local page, total = {}, 0
while #page < 200 and total < 2 ^ 22 do
  local entry = call('XRANGE', stream, '(' .. after, last, 'COUNT', 1)[1]
  if not entry then break end
  local fields, size = entry[2], 0
  for i = 1, #fields, 2 do
    if fields[i] == 'inputs' or fields[i] == 'inputs_json' then
      size, fields[i + 1] = #fields[i + 1], ''
    end
  end
  after, total = entry[1], total + size
  page[#page + 1] = {entry[1], fields, size}
end
return page
