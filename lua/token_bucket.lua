-- A steady refill up to the burst. The level is how many tokens are missing: `whole` ones, and a
-- `part` in 1/period of a token, so that no refill is ever rounded.
--
-- Rule: count, period; for a refund cost, and the charge's time and level as at, whole and part.
-- Stored: "<time>:<whole>:<part>:<count>". If the rule's count differs from the stored one, the
--   bucket has refilled at the faster of the two.
-- Reply: the time, whole, part, and that faster count.

local MAX_LIFETIME = 4e12

local max, min, format = math.max, math.min, string.format
local stored = import('stored')
local bucket = {}

local function subtract(whole, part, less_whole, less_part, period)
  whole, part = whole - less_whole, part - less_part
  if part < 0 then
    whole, part = whole - 1, part + period
  end
  if whole < 0 then
    return 0, 0
  end
  return whole, part
end

local function refill(whole, part, elapsed, count, period)
  local earned_whole, earned_part = stored.multiply_divide(max(0, elapsed), count, period)
  return subtract(whole, part, earned_whole, earned_part, period)
end

function bucket.read(key, rule)
  local at, whole, part, count = stored.read(key, '^(%d+):(%d+):(%d+):(%d+)$')
  if not at or at > rule.horizon then
    at, whole, part, count = rule.now, 0, 0, rule.count
  else
    count = max(count, rule.count)
    whole, part = refill(whole, part, rule.now - at, count, rule.period)
    at = max(at, rule.now)
  end
  local used = part > 0 and whole + 1 or whole
  return { used = used, at = at, whole = whole, part = part, count = count }
end

local function lifetime(rule, at, whole)
  local filling = math.ceil((whole + 1) * rule.period / max(rule.count, 1))
  return at - rule.now + min(filling, MAX_LIFETIME) + rule.grace
end

function bucket.lifetime(_, rule, state)
  return lifetime(rule, state.at, state.whole)
end

local function write(key, rule, at, whole, part)
  local value = format('%d:%d:%d:%d', at, whole, part, rule.count)
  redis.call('SET', key, value, 'PX', format('%d', lifetime(rule, at, whole)))
end

function bucket.spend(key, rule, state, amount)
  write(key, rule, state.at, state.whole + amount, state.part)
end

function bucket.report(_, _, state)
  return state.at, state.whole, state.part, state.count
end

-- The level now, had nothing been spent since the charge that is being refunded.
function bucket.left_of_charge(rule, state)
  return refill(rule.whole, rule.part, state.at - rule.at, state.count, rule.period)
end

-- What the refill has already made good is not given a second time.
function bucket.refund(key, rule, state)
  local whole, part = bucket.left_of_charge(rule, state)
  if whole >= rule.cost then
    whole, part = rule.cost, 0
  end
  if whole > 0 or part > 0 then
    write(key, rule, state.at, subtract(state.whole, state.part, whole, part, rule.period))
  end
end

return bucket
