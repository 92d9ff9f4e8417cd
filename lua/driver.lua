-- Runs one batch of decisions, in order.
--
-- KEYS: for each decision, for each of its rules: the counter's key, then the lockout's key if the
--   rule has a `lockout`.
-- ARGV[1]: a JSON object. Times are in milliseconds since the Unix epoch.
--   time      the time to use; Redis's own if absent
--   floor     the latest time that the client has seen
--   from, to  the times for which the window numbers in KEYS are right
--   grace     how long a key outlives its use
--   tasks     a list of {action, rules}; the other files say which fields of a rule they read
--   runs      triples of a task's number, how many callers ask as one, and how many such decisions
--             follow each other in KEYS
-- Reply: the time, then for each decision either an error's text or, for `charge` and `peek`, each
--   rule's usage from before the decision; 0 for other actions. From that usage the client works
--   out each caller's remainder and retry time. If the time is outside `from` and `to`, the reply
--   is the time alone and nothing was touched.
--
-- An algorithm is a table of functions of (key, rule, ...):
--   read                    returns the state, whose `used` is the usage in whole units
--   spend(state, amount)    adds to the usage and sets the key's expiry
--   lifetime(state)         how long the key must live
--   report(state, missing)  returns its part of the reply; a denied caller lacks `missing` units
--   refund(state)           takes `rule.cost` off the charge made at `rule.at`

-- A longer step back is taken as a clock being put right, not as time to sit out.
local MAX_STEP_BACK = 60000
-- Debt stops here, which keeps every sum exact.
local MAX_USAGE = 2e12

local plan = cjson.decode(ARGV[1])
local time = plan.time
if not time then
  local clock = redis.call('TIME')
  time = clock[1] * 1000 + math.floor(clock[2] / 1000)
end
local now = plan.floor - time <= MAX_STEP_BACK and math.max(time, plan.floor) or time
if now < plan.from or now >= plan.to then
  return { time }
end

local reply, length = { time }, 1

-- Adds one to four values to the reply.
local function push(first, second, third, fourth)
  reply[length + 1], length = first, length + 1
  if second then
    reply[length + 1], length = second, length + 1
  end
  if third then
    reply[length + 1], length = third, length + 1
  end
  if fourth then
    reply[length + 1], length = fourth, length + 1
  end
end

local function spend(key, rule, state, amount)
  rule.module.spend(key, rule, state, amount)
  if rule.lockout and state.used + amount >= rule.capacity then
    import('lockout').start(state.lockout, rule)
  end
end

-- The state of the rule whose keys start at KEYS[at].
local function read(at, rule)
  local state = rule.module.read(KEYS[at], rule)
  if rule.lockout then
    state.lockout = import('lockout').read(KEYS[at + 1], rule)
  end
  return state
end

-- How many of `callers` the rule has room for.
local function fitting(rule, state, callers)
  local room = rule.capacity - state.used
  if room < rule.cost or (state.lockout and state.lockout.ends > now) then
    return 0
  end
  return room >= callers * rule.cost and callers or math.floor(room / rule.cost)
end

-- Every rule is read before any is written, so a denial or an error spends nothing.
local function decide(task, first, callers)
  local rules, granted = task.rules, task.action == 'charge' and callers or 0
  for index = 1, #rules do
    local rule = rules[index]
    if rule.shadow then
      local is_read, state = pcall(read, first + rule.offset, rule)
      rule.state = is_read and state
    else
      rule.state = read(first + rule.offset, rule)
      granted = fitting(rule, rule.state, granted)
    end
  end
  for index = 1, #rules do
    local rule = rules[index]
    local key, state = KEYS[first + rule.offset], rule.state
    if state then
      local amount = (rule.shadow and fitting(rule, state, granted) or granted) * rule.cost
      if amount > 0 then
        spend(key, rule, state, amount)
      elseif task.action == 'charge' and redis.call('PTTL', key) == -1 then
        redis.call('PEXPIRE', key, rule.module.lifetime(key, rule, state))
      end
      local is_short = amount < callers * rule.cost or rule.cost == 0
      local missing = state.used + amount + rule.cost - rule.capacity
      missing = is_short and rule.cost <= rule.capacity and math.max(missing, 0) or 0
      push(rule.module.report(key, rule, state, missing))
      if state.lockout then
        push(state.lockout.ends)
      end
    else
      push(false)
    end
  end
end

local function adjust(task, at)
  local action, rule, key = task.action, task.rules[1], KEYS[at]
  if action == 'reset' then
    redis.call('UNLINK', key, KEYS[at + task.width - 1])
  elseif action == 'block' then
    local lockout = import('lockout')
    lockout.block(lockout.read(KEYS[at + 1], rule), rule)
  else
    local state = read(at, rule)
    if action == 'refund' then
      rule.module.refund(key, rule, state)
      if state.lockout then
        import('lockout').lift(state.lockout, rule)
      end
    elseif state.used < MAX_USAGE then
      spend(key, rule, state, math.min(rule.cost, MAX_USAGE - state.used))
    end
  end
  push(0)
end

for _, task in ipairs(plan.tasks) do
  task.width = 0
  for _, rule in ipairs(task.rules) do
    rule.module, rule.offset = import(rule.algorithm), task.width
    rule.now, rule.grace = now, plan.grace + now - time
    -- What is stamped later than this was stored before a clock was put right.
    rule.horizon = now + math.max(MAX_STEP_BACK, rule.period)
    task.width = task.width + (rule.lockout and 2 or 1)
  end
  task.run = (task.action == 'charge' or task.action == 'peek') and decide or adjust
end

local at, runs = 1, plan.runs
for index = 1, #runs, 3 do
  local task, callers = plan.tasks[runs[index]], runs[index + 1]
  local run, width = task.run, task.width
  for _ = 1, runs[index + 2] do
    local start = length
    local is_done, failure = pcall(run, task, at, callers)
    if not is_done then
      for stale = start + 1, length do
        reply[stale] = nil
      end
      length = start
      push(type(failure) == 'table' and failure.err or tostring(failure))
    end
    at = at + width
  end
end
return reply
