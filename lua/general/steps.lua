-- Every step but a plain charge that fits: denials, peeks, lockouts, shadow rules and adjustments.
--
-- Each function takes the step's operation, the batch's keys, and the index of the step's first
-- key. Those that add to the reply's `numbers` return its new length.

-- In the reply, in place of the numbers of a shadow rule that could not be read.
local UNREADABLE = -2

local call = redis.call
local steps = {}

-- Gives each rule the functions that a plain charge does not need, and the offset of its keys.
local function complete(operation)
  if not operation[1].offset then
    local offset = 0
    for _, rule in ipairs(operation) do
      rule.complete()
      rule.offset, offset = offset, offset + (rule.lock and 2 or 1)
    end
  end
end

-- Returns the new length of `numbers`.
local function append(numbers, length, ...)
  numbers[length + 1], numbers[length + 2], numbers[length + 3], numbers[length + 4] = ...
  return length + select('#', ...)
end

local function read(rule, keys, at)
  if rule.lock then
    rule.is_locked = rule.lock.read(keys[at + 1])
  end
  rule.used = rule.read(keys[at])
end

-- How many of `callers` the rule has room for, given what it read last.
local function fitting(rule, callers)
  local room = rule.ceiling - rule.used
  if room < rule.cost or rule.is_locked then
    return 0
  end
  return room >= callers * rule.cost and callers or math.floor(room / rule.cost)
end

local function spend(rule, keys, at, amount)
  rule.spend(keys[at], amount)
  if rule.lock and rule.used + amount >= rule.capacity then
    rule.lock.start(keys[at + 1], rule.now)
  end
end

-- Leaves the usage as it was read, and mends an expiry that has been lost.
local function spend_nothing(rule, key)
  if call('PTTL', key) == -1 then
    call('PEXPIRE', key, digits[rule.lifetime(key)])
  end
end

-- How many units must expire before the next of `callers` fits, or 0 if there is none or it never
-- will. A cost of 0 is denied only by debt, which `amount` does not show.
local function missing(rule, callers, amount)
  local cost = rule.cost
  if callers == 0 or cost > rule.ceiling or (cost > 0 and amount == callers * cost) then
    return 0
  end
  return math.max(0, rule.used + amount + cost - rule.ceiling)
end

-- Given that every rule has been read: if the step is a charge, charges as many of `callers` as
-- every enforced rule has room for. Then reports what was read.
function steps.finish(operation, keys, first_key, callers, numbers, length)
  complete(operation)
  local is_charge = operation.action == 'charge'
  local granted = is_charge and callers or 0
  for _, rule in ipairs(operation) do
    granted = rule.is_shadow and granted or fitting(rule, granted)
  end

  for _, rule in ipairs(operation) do
    local at = first_key + rule.offset
    if rule.is_unreadable then
      numbers[length + 1], length = UNREADABLE, length + 1
    else
      local amount = fitting(rule, granted) * rule.cost
      if amount > 0 then
        spend(rule, keys, at, amount)
      elseif is_charge then
        spend_nothing(rule, keys[at])
      end
      length = append(numbers, length, rule.report(keys[at], missing(rule, callers, amount)))
      if rule.lock then
        length = append(numbers, length, rule.lock.report())
      end
    end
  end
  return length
end

function steps.run(operation, keys, first_key, callers, numbers, length)
  complete(operation)
  local action = operation.action
  if action ~= 'charge' and action ~= 'peek' then
    import('adjust').run(operation, keys, first_key)
    callers = 0
  end
  for _, rule in ipairs(operation) do
    if rule.is_shadow then
      rule.is_unreadable = not pcall(read, rule, keys, first_key + rule.offset)
    else
      read(rule, keys, first_key + rule.offset)
    end
  end
  return steps.finish(operation, keys, first_key, callers, numbers, length)
end

-- Takes back whatever the step has charged in advance.
function steps.cancel(operation, keys, first_key)
  complete(operation)
  for _, rule in ipairs(operation) do
    if rule.cancel then
      rule.cancel(keys[first_key + rule.offset], first_key - 1)
    end
  end
end

return steps
