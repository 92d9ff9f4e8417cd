-- Denies a caller until a set time, whatever its usage.
--
-- `length` is that of a lockout, and 0 if the rule can only be blocked.
-- Rule: for a refund, period and charge.at.
-- Stored: "<end of a block>:<end of a lockout>". They stand apart as a refund lifts only a lockout.
-- Reply: both, as they were read, after the algorithm's own numbers.

local call, stored = redis.call, import('stored')

return function(rule, length)
  local lock, now = {}, rule.now
  local blocked_until, locked_until, read_blocked, read_locked

  local function write(key)
    local value = string.format('%d:%d', blocked_until, locked_until)
    local lifetime = math.max(blocked_until, locked_until, now) - now + rule.grace
    call('SET', key, value, 'PX', digits[lifetime])
  end

  -- Returns whether the caller is denied now.
  function lock.read(key)
    blocked_until, locked_until = stored.read(key, '^(%d+):(%d+)$')
    if not blocked_until then
      blocked_until, locked_until = 0, 0
    elseif call('PTTL', key) == -1 then
      write(key)
    end
    read_blocked, read_locked = blocked_until, locked_until
    return blocked_until > now or locked_until > now
  end

  function lock.report()
    return read_blocked, read_locked
  end

  -- Makes the block and the lockout last at least until these times.
  function lock.extend(key, block_end, lockout_end)
    if block_end > math.max(blocked_until, now) or lockout_end > math.max(locked_until, now) then
      blocked_until = math.max(blocked_until, block_end)
      locked_until = math.max(locked_until, lockout_end)
      write(key)
    end
  end

  -- Starts a lockout as of the time `at`, unless one is running.
  function lock.start(key, at)
    if length > 0 and locked_until <= now then
      lock.extend(key, 0, at + length)
    end
  end

  -- Lifts a lockout that began within a period of the refunded charge.
  function lock.lift(key)
    local began = locked_until - length
    if locked_until > now and began < rule.charge.at + rule.period then
      locked_until = 0
      write(key)
    end
  end

  return lock
end
