-- The current window's usage, plus the previous window's in the share that the last period covers.
--
-- Rule: period, and cost and at for a refund.
-- Stored: "<window number>:<its usage>:<the usage of the window before>".
-- Reply: the window number, its usage, and the usage of the window before.

local stored = import('stored')
local window = {}

function window.read(key, rule)
  local period = rule.period
  local number, current, previous = stored.read(key, '^(%d+):(%d+):(%d+)$')
  local present = math.floor(rule.now / period)
  if not number or number < present - 1 or number * period > rule.horizon then
    number, current, previous = present, 0, 0
  elseif number < present then
    number, current, previous = present, 0, current
  end
  local covered = math.min(period, (number + 1) * period - rule.now)
  local share, remainder = stored.multiply_divide(covered, previous, period)
  local used = current + share + (remainder > 0 and 1 or 0)
  return { used = used, number = number, current = current, previous = previous }
end

function window.lifetime(_, rule, state)
  return (state.number + 2) * rule.period - rule.now + rule.grace
end

local function write(key, rule, state, current, previous)
  local value = string.format('%d:%d:%d', state.number, current, previous)
  redis.call('SET', key, value, 'PX', string.format('%d', window.lifetime(key, rule, state)))
end

function window.spend(key, rule, state, amount)
  write(key, rule, state, state.current + amount, state.previous)
end

function window.report(_, _, state)
  return state.number, state.current, state.previous
end

function window.refund(key, rule, state)
  local age = state.number - math.floor(rule.at / rule.period)
  if age == 0 then
    write(key, rule, state, math.max(0, state.current - rule.cost), state.previous)
  elseif age == 1 then
    write(key, rule, state, state.current, math.max(0, state.previous - rule.cost))
  end
end

return window
