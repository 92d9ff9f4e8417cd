-- The commonest batch, as a script of its own: decisions that each charge one fixed window, all
-- with the same numbers. It stores and answers just what driver.lua would, with nothing to set up
-- and with one command for most allowed keys.
--
-- KEYS: a counter for each decision.
-- ARGV: the time, or '' for Redis's own; the times from and up to which the window numbers in KEYS
--   are right; the time at which the keys expire; the capacity; the cost; and then for each key,
--   what its callers want together, where that is more than one cost.
-- Stored and reply: as fixed_window.lua and driver.lua.

-- So many of a batch's counters have their expiry set even if they are not new, in case it is lost.
local RENEWED = 4

local call, try, keys, arguments = redis.call, redis.pcall, KEYS, ARGV

local time = tonumber(arguments[1])
if not time then
  local clock = call('TIME')
  time = clock[1] * 1000 + (clock[2] - clock[2] % 1000) / 1000
end
if time < arguments[2] + 0 or time >= arguments[3] + 0 then
  return { time }
end

-- Redis formats a number anew for every command, and slowly, so amounts go as the text they are.
local lifetime = string.format('%d', arguments[4] - time)
local capacity, cost_text = arguments[5] + 0, arguments[6]
local cost = cost_text + 0

local reply = { time, 0 }
for index = 1, #keys do
  local key, wanted = keys[index], arguments[6 + index]
  local total = try('INCRBY', key, wanted or cost_text)
  if type(total) == 'number' then
    local used = total - (wanted or cost)
    if total > capacity then
      local granted = math.max(0, math.floor((capacity - used) / cost))
      call('SET', key, used + granted * cost, 'PX', lifetime)
    elseif used == 0 or index <= RENEWED then
      call('PEXPIRE', key, lifetime)
    end
    reply[index + 1] = used
  else
    reply[index + 1] = total.err
  end
end
return reply
