-- Denies a caller until a set time, whatever its usage.
--
-- Rule: `lockout`, its length or 0 for none; `span` for a block; period and at for a refund.
-- Stored: "<end of a block>:<end of a lockout>". They stand apart as a refund lifts only a lockout.
-- Reply: the later of the two, after the rule's own part.

local lockout = {}

local function write(state, rule, blocked, locked)
  local lifetime = math.max(blocked, locked, rule.now) - rule.now + rule.grace
  redis.call('SET', state.key, string.format('%d:%d', blocked, locked), 'PX', lifetime)
end

function lockout.read(key, rule)
  local blocked, locked = import('stored').read(key, '^(%d+):(%d+)$')
  local state = { key = key, blocked = blocked or 0, locked = locked or 0 }
  state.ends = math.max(state.blocked, state.locked)
  if blocked and redis.call('PTTL', key) == -1 then
    write(state, rule, blocked, locked)
  end
  return state
end

function lockout.start(state, rule)
  if rule.lockout > 0 and state.locked <= rule.now then
    write(state, rule, state.blocked, rule.now + rule.lockout)
  end
end

function lockout.block(state, rule)
  write(state, rule, math.max(state.blocked, rule.now + rule.span), state.locked)
end

-- Lifts a lockout that began within a period of the refunded charge.
function lockout.lift(state, rule)
  if state.locked > rule.now and rule.at + rule.period > state.locked - rule.lockout then
    write(state, rule, state.blocked, 0)
  end
end

return lockout
