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

local function as_table(flat)
  local fields = {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

-- The entries that `consumer` owns between two ids, each with its idle time. XACK and XCLAIM do not
-- check the owner, so every script that acts for a worker asks this first.
local function owned_by(stream, consumer, first, last)
  local owned = {}
  local pending = call('XPENDING', stream, GROUP, first, last, '1000000', consumer)
  for i = 1, #pending do owned[pending[i][1]] = pending[i][3] end
  return owned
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

