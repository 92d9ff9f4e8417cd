-- At most the count in each window.
--
-- Rule: cost, and `window_end`, the end of the window that the key names. That is 0 if each caller
--   has a window of its own, as with a billing date.
-- Stored: the usage, as an integer, in a key that ends in the window's number, or in "@<its end>".
-- Reply: the usage.

local call, stored = redis.call, import('stored')

return function(rule)
  local used

  function rule.read(key)
    used = stored.read(key, '^(%d+)$') or 0
    return used
  end

  function rule.report()
    return used
  end

  function rule.lifetime(key)
    local ends = rule.window_end > 0 and rule.window_end or string.match(key, '@(%d+)$') + 0
    return ends - rule.now + rule.grace
  end

  function rule.spend(key, amount)
    call('SET', key, digits[used + amount], 'PX', digits[rule.lifetime(key)])
  end

  -- The key is that of the charge's own window, which may have ended.
  function rule.repay(key, amount)
    if rule.lifetime(key) > rule.grace then
      rule.spend(key, amount)
    end
  end

  -- The key is that of the charge's own window, so a later window gains nothing.
  function rule.refund(key)
    if used > 0 then
      call('DECRBY', key, digits[math.min(rule.cost, used)])
    end
  end
end
