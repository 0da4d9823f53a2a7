-- Stands before every script. Scripts touch only the keys in KEYS: on a cluster, an undeclared key
-- makes a script fail halfway while its slot moves.
local call, KEYS, ARGV, unpack = redis.call, KEYS, ARGV, unpack -- Locals are faster.
local GROUP = 'workers'
local SETTLED = {done = true, failed = true, cancelled = true}

local function integer(number)
  return string.format('%.0f', number)
end

local function now_ms()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- Redis lets a script that has begun writing finish even over maxmemory, and XACK counts as a write.
local function allow_over_maxmemory(stream)
  call('XACK', stream, GROUP, '0-0')
end

-- unpack() fails at 8,000 values, so long lists go in slices.
local function in_slices(items, action)
  for first = 1, #items, 1000 do
    action(unpack(items, first, math.min(first + 999, #items)))
  end
end

local function arguments(after, count)
  local items = {}
  for i = 1, count do items[i] = ARGV[after + i] end
  return items
end

local function as_table(flat)
  local fields = {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

-- Of `entries`, all between two ids, the set that `consumer` does not own; and the longest idle time
-- of any there that it does. XACK and XCLAIM check no owner, so a worker's scripts ask this first.
local function not_owned(entries, stream, consumer, first, last)
  local pending = call('XPENDING', stream, GROUP, first, last, '1000000', consumer)
  local found, idle_ms, lost = 0, 0, {}
  for i = 1, #pending do
    local each = pending[i]
    if each[1] == entries[found + 1] then found = found + 1 end
    if each[3] > idle_ms then idle_ms = each[3] end
  end
  if found < #entries then -- Some are lost, or they are not in the stream's order.
    for _, entry in ipairs(entries) do lost[entry] = true end
    for _, each in ipairs(pending) do lost[each[1]] = nil end
  end
  return lost, idle_ms
end

local function without(entries, dropped)
  if not next(dropped) then return entries end
  local kept = {}
  for _, entry in ipairs(entries) do
    if not dropped[entry] then kept[#kept + 1] = entry end
  end
  return kept
end

local function renew_leases(stream, consumer, entries)
  in_slices(entries, function(...)
    local command = {'XCLAIM', stream, GROUP, consumer, '0', ...}
    command[#command + 1] = 'JUSTID'
    call(unpack(command))
  end)
end

local function remove_entries(stream, entries)
  in_slices(entries, function(...)
    call('XACK', stream, GROUP, ...)
    call('XDEL', stream, ...)
  end)
end

-- An inbox lives as long as the records it tells of, but ten minutes at most.
local function wake(inbox, ttl_ms, ...)
  call('XADD', inbox, 'MAXLEN', '~', '1000', '*', ...)
  ttl_ms = math.min(ttl_ms, 600000)
  if call('PTTL', inbox) < ttl_ms then call('PEXPIRE', inbox, integer(ttl_ms)) end
end

