-- Runs one batch, in order. Times are in milliseconds since the Unix epoch. Numbers come and go as
-- little-endian doubles, which are quick to read and the same on every server.
--
-- KEYS: for each step, for each rule of its operation: the counter's key, and then the lockout's
--   key if the rule has a lockout. An adjustment can have one more, for its note.
-- ARGV[1]: the time to use, or -1 for Redis's own; the latest time that the client has seen; the
--   times from and up to which the client's windows are right; how long a key outlives its use; and
--   then the operations. Each is an action, its number of rules, each rule's fields in the
--   order below, and what adjust.lua reads. See `Action` and `Limit` in the Rust.
-- ARGV[2]: two bytes for each step: the number of its operation, and how many callers ask as one.
-- ARGV[3] and on: on a Cluster, the keys can stand here instead.
-- Reply: a list. Its first item has the time, and then for each step and rule the usage, as the
--   algorithm reports it, and what lockout.lua adds. For a charge or a peek that is the usage from
--   before, on which the client works out each caller's outcome; for other actions it is the usage
--   afterwards. A step that failed has FAILED instead, and its error's text is the next item of the
--   list. If the windows are wrong, the reply has the time alone, and nothing was touched.
--
-- An algorithm's file returns a function of a rule, which makes the rule's functions. They work on
-- one key at a time, and remember what was read last. It returns the first two, which every charge
-- needs, and a function that adds the others to the rule when they are needed.
--   read(key)             returns the usage in whole units
--   spend(key, amount)    makes the usage `amount` more than was read, sets the key's expiry, and
--                         returns what `report` does when nothing is missing
--   report(key, missing)  returns up to four numbers; a denied caller lacks `missing` units
--   refund(key)           takes `rule.cost` off the charge that `rule.charge` describes
--   repay(key, amount)    spends as of the time of `rule.charge`; without it, `spend` does
--   lifetime(key)         returns how long the key must live
-- An algorithm whose report is its usage alone may return a fourth function, which saves a command
-- where all of an operation's rules have one. See fixed_window.lua.
--   charge_in_advance     charges this rule and those before it, reports, and says if all fit
--   cancel                takes that back, and sets `rule.used`

-- A longer step back is taken as a clock being put right, not as time to sit out.
local MAX_STEP_BACK = 60000
local FAILED = -1

local keys, packed, read_packed = ARGV[3] and ARGV or KEYS, ARGV[1], struct.unpack
local time, latest, from, to, grace, position = read_packed('<ddddd', packed)
if time < 0 then
  local clock = redis.call('TIME')
  time = clock[1] * 1000 + (clock[2] - clock[2] % 1000) / 1000
end
local now = time
if latest > time and latest - time <= MAX_STEP_BACK then
  now = latest
end
if now < from or now >= to then
  return { struct.pack('<d', time) }
end

local operations, numbers = {}, { time }
while position <= #packed do
  local action, rule_count
  action, rule_count, position = read_packed('<sB', packed, position)
  -- An operation is the list of its rules. It is plain if it charges, and each rule is enforced,
  -- costs something and has no lockout.
  local operation = { false, action = action, width = 0, is_plain = true, charge = false }
  local is_plain, charge, has_charge = action == 'charge', nil, true
  for index = 1, rule_count do
    local algorithm, slot, shadow, lockout, capacity, ceiling, count, period, cost, window, ends,
      after = read_packed('<ssBdddddddd', packed, position)
    position = after
    -- Sixteen fields, since a table grows in powers of two and is made anew for every call.
    local rule = {
      capacity = capacity, ceiling = ceiling, count = count, period = period, cost = cost,
      window = window, window_end = ends, now = now, grace = grace + now - time,
      -- What is stamped later than this was stored before a clock was put right.
      horizon = now + (period > MAX_STEP_BACK and period or MAX_STEP_BACK),
      slot = slot, is_shadow = shadow == 1, used = 0, read = false, spend = false, complete = false,
    }
    rule.read, rule.spend, rule.complete, charge =
      import(algorithm)(rule, index, charge, keys, numbers)
    has_charge = has_charge and charge
    if lockout >= 0 then
      rule.lock = import('lockout')(rule, lockout)
    end
    operation[index] = rule
    operation.width = operation.width + (rule.lock and 2 or 1)
    is_plain = is_plain and cost > 0 and not (rule.lock or rule.is_shadow)
  end
  operation.is_plain, operation.charge = is_plain, is_plain and has_charge
  if action ~= 'charge' and action ~= 'peek' then
    position = import('adjust').read_arguments(operation, packed, position)
  end
  operations[#operations + 1] = operation
end

local steps, reply = { string.byte(ARGV[2], 1, -1) }, { '' }
-- The step that is running: its place in `steps`, its first key, and how many numbers precede it.
local next_step, next_key, length_before = 1, ARGV[3] and 3 or 1, 1

-- Nearly every step is a plain charge that fits, which this loop finishes by itself. All others go
-- to steps.lua. A denial or an error leaves nothing spent.
local function run_steps()
  local first_key, length = next_key, length_before
  for place = next_step, #steps, 2 do
    local operation, callers = operations[steps[place]], steps[place + 1]
    local width, charge = operation.width, operation.charge
    next_step, next_key, length_before = place, first_key, length
    if charge and charge(first_key - 1, callers, length) then
      length = length + width
    elseif charge then
      import('steps').cancel(operation, keys, first_key)
      length = import('steps').finish(operation, keys, first_key, callers, numbers, length)
    elseif operation.is_plain then
      local fits = true
      for index = 1, width do
        local rule = operation[index]
        rule.used = rule.read(keys[first_key + index - 1])
        fits = fits and rule.used + callers * rule.cost <= rule.ceiling
      end
      for index = 1, fits and width or 0 do
        local rule = operation[index]
        local first, second, third, fourth =
          rule.spend(keys[first_key + index - 1], callers * rule.cost)
        numbers[length + 1], numbers[length + 2], numbers[length + 3], numbers[length + 4] =
          first, second, third, fourth
        length = length + (fourth and 4 or third and 3 or second and 2 or 1)
      end
      if not fits then
        length = import('steps').finish(operation, keys, first_key, callers, numbers, length)
      end
    else
      length = import('steps').run(operation, keys, first_key, callers, numbers, length)
    end
    first_key = first_key + width
  end
  return length
end

-- An error, such as a key of a foreign type, fails its own step and no other.
local is_done, result = pcall(run_steps)
while not is_done do
  local operation = operations[steps[next_step]]
  import('steps').cancel(operation, keys, next_key)
  reply[#reply + 1] = type(result) == 'table' and result.err or tostring(result)
  next_step, next_key, length_before = next_step + 2, next_key + operation.width, length_before + 1
  numbers[length_before] = FAILED
  is_done, result = pcall(run_steps)
end

reply[1] = struct.pack('<' .. string.rep('d', result), (table.unpack or unpack)(numbers, 1, result))
return reply
