-- At most the count in each aligned window.
--
-- Rule: capacity, cost, and `ends`, the end of the window that the key names.
-- Stored: the usage, as an integer, in a key that ends in the window's number.
-- Reply: the usage.

local call = redis.call
local window = {}

function window.read(key)
  return { used = import('stored').read(key, '^(%d+)$') or 0 }
end

function window.lifetime(_, rule)
  return rule.ends - rule.now + rule.grace
end

function window.spend(key, rule, state, amount)
  call('SET', key, state.used + amount, 'PX', window.lifetime(key, rule))
end

function window.report(_, _, state)
  return state.used
end

-- The key is that of the charge's own window, so a later window gains nothing.
function window.refund(key, rule, state)
  if state.used > 0 then
    call('DECRBY', key, math.min(rule.cost, state.used))
  end
end

return window
