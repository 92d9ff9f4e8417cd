-- Sets or lifts one ban or override. docs/redis-format.md describes the keys.
--
-- KEYS: controls, index, ends, lifted.
-- ARGV: the time, the control's name, its record, its end (0 to lift it), the cap, the least time
-- for which a lifted control is remembered, and 1 if a record that exists must not be replaced.
-- Returns -1 if the cap is reached, 1 if the control was in force before or its record is not
-- replaced, and otherwise 0.

local controls, index, ends, lifted = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local name, record = ARGV[2], ARGV[3]
local now, new_end, cap, memory = ARGV[1] + 0, ARGV[4] + 0, ARGV[5] + 0, ARGV[6] + 0
local call = redis.call

-- The most ended controls that one change removes. It adds one at most, so this keeps up.
local MAX_SWEEP = 20

local function digits(number)
  return string.format('%.0f', number)
end

local function forget(old_name)
  local old_record = call('HGET', index, old_name)
  if old_record then
    call('ZREM', controls, old_record)
    call('HDEL', index, old_name)
  end
  call('ZREM', ends, old_name)
  call('ZREM', lifted, old_name)
end

local function score(set, member)
  return (call('ZSCORE', set, member) or 0) + 0
end

-- Takes names out of `ends` or `lifted`, and forgets each that is not in the other of the two.
local function release(set, names)
  for _, old_name in ipairs(names) do
    call('ZREM', set, old_name)
    if score(set == ends and lifted or ends, old_name) == 0 then
      forget(old_name)
    end
  end
end

if ARGV[7] == '1' and score(controls, call('HGET', index, name) or '') > 0 then
  return 1
end

local old_end = score(ends, name)
local was_in_force = old_end > now
if new_end > 0 and not was_in_force and call('ZCOUNT', ends, digits(now + 1), '+inf') >= cap then
  return -1
end

-- Numbers follow the clock, so they still rise after Redis has lost its data.
local newest = call('ZREVRANGE', controls, '0', '0', 'WITHSCORES')[2] or 0
local number = math.max(newest + 1, now * 1000)
local lifetime = call('PTTL', controls)

for _, set in ipairs({ ends, lifted }) do
  release(set, call('ZRANGEBYSCORE', set, '-inf', digits(now), 'LIMIT', '0', digits(MAX_SWEEP)))
end
if call('ZCARD', lifted) >= cap then
  release(lifted, call('ZRANGE', lifted, '0', '0'))
end

-- An instance that is cut off must still find the record that replaced the one it holds.
local held_until = math.max(old_end, score(lifted, name))
local kept_until = math.max(new_end, held_until, now + memory)
forget(name)
call('ZADD', controls, digits(number), record)
call('HSET', index, name, record)
if new_end > 0 then
  call('ZADD', ends, digits(new_end), name)
end
if new_end == 0 or new_end < held_until then
  call('ZADD', lifted, digits(kept_until), name)
end
for _, key in ipairs(KEYS) do
  call('PEXPIRE', key, digits(math.max(lifetime, kept_until - now)))
end
return was_in_force and 1 or 0
