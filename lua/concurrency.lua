-- At most the count in flight. A holder renews its slot by spending on it again.
--
-- Rule: period, and `slot`, the name of the caller's slot.
-- Stored: a sorted set of slot names, each scored by the time at which it lapses.
-- Reply: the number of live slots.

local slots = {}

function slots.read(key, rule)
  return { used = redis.call('ZCOUNT', key, rule.now + 1, '+inf') }
end

function slots.lifetime(_, rule)
  return rule.period + rule.grace
end

function slots.spend(key, rule)
  redis.call('ZADD', key, rule.now + rule.period, rule.slot)
  import('stored').trim(key, rule.now)
  redis.call('PEXPIRE', key, slots.lifetime(key, rule))
end

function slots.report(_, _, state)
  return state.used
end

function slots.refund(key, rule)
  redis.call('ZREM', key, rule.slot)
end

return slots
