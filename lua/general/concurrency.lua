-- At most the count in flight. A holder renews its slot by spending on it again.
--
-- Rule: period, and `slot`, the name of the caller's slot.
-- Stored: a sorted set of slot names, each scored by the time at which it lapses.
-- Reply: the number of live slots.

local call, stored = redis.call, import('stored')

return function(rule)
  local taken

  function rule.read(key)
    taken = call('ZCOUNT', key, digits[rule.now + 1], '+inf')
    return taken
  end

  function rule.lifetime()
    return rule.period + rule.grace
  end

  function rule.spend(key)
    call('ZADD', key, digits[rule.now + rule.period], rule.slot)
    stored.trim(key, rule.now)
    call('PEXPIRE', key, digits[rule.lifetime()])
  end

  function rule.report()
    return taken
  end

  function rule.refund(key)
    call('ZREM', key, rule.slot)
  end
end
