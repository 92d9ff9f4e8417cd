-- At most the count in each window.
--
-- Rule: ceiling, cost, and `window_end`, the end of the window that the key names. That is 0 if
--   each caller has a window of its own, as with a billing date.
-- Stored: the usage, as an integer, in a key that ends in the window's number, or in "@<its end>".
-- Reply: the usage.
--
-- Most charges fit. So one command adds the units and reads the usage, and they are taken off again
-- if they do not fit. Nobody sees that, since a script runs alone.

-- So many of a rule's keys in a batch have their expiry set even if they are not new, in case it
-- has been lost. Doing that for all of them would double the commands.
local MAX_RENEWED = 4

return function(rule, index, charge_earlier_rules, keys, numbers)
  local call, cost, ceiling = redis.call, rule.cost, rule.ceiling
  local renewals_left = MAX_RENEWED
  -- What was read last. For a charge in advance, also its amount and the step that it was made for.
  local used, added, added_for

  local function lifetime(key)
    local ends = rule.window_end
    if ends == 0 then
      -- The end has 13 digits until the year 2286, and looking there first saves a search.
      ends = (string.match(key, '^@(%d+)$', -14) or string.match(key, '@(%d+)$')) + 0
    end
    return ends - rule.now + rule.grace
  end

  local function charge_in_advance(before_first_key, callers, length)
    local fit = not charge_earlier_rules or charge_earlier_rules(before_first_key, callers, length)
    local wanted = callers * cost
    local key = keys[before_first_key + index]
    local total = call('INCRBY', key, digits[wanted])
    used, added, added_for = total - wanted, wanted, before_first_key
    numbers[length + index] = used
    if total == wanted or renewals_left > 0 then
      renewals_left = renewals_left - 1
      call('PEXPIRE', key, digits[lifetime(key)])
    end
    return fit and total <= ceiling
  end

  local function read(key)
    used = import('stored').read(key, '^(%d+)$') or 0
    return used
  end

  local function spend(key, amount)
    call('SET', key, digits[used + amount], 'PX', digits[lifetime(key)])
    return used
  end

  local function complete()
    function rule.report()
      return used
    end

    rule.lifetime = lifetime

    function rule.cancel(key, before_first_key)
      if added_for == before_first_key then
        added_for, rule.used = nil, used
        if used == 0 then
          call('UNLINK', key)
        else
          call('DECRBY', key, digits[added])
        end
      end
    end

    -- The key is that of the charge's own window, which may have ended.
    function rule.repay(key, amount)
      if lifetime(key) > rule.grace then
        spend(key, amount)
      end
    end

    -- The key is that of the charge's own window, so a later window gains nothing.
    function rule.refund(key)
      if used > 0 then
        call('DECRBY', key, digits[math.min(rule.cost, used)])
      end
    end
  end

  return read, spend, complete, charge_in_advance
end
