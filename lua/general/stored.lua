-- What the algorithms share: reading stored values, trimming, and exact arithmetic.

-- The most expired entries that one decision removes. It adds one at most, so trimming keeps up.
local MAX_TRIM = 100

local call, match = redis.call, string.match
local stored = {}

function stored.refuse()
  error('WRONGTYPE the key holds a value that is not a rate limit', 0)
end

-- The up to four numbers that `pattern` captures from `text`.
function stored.parse(text, pattern)
  local first, second, third, fourth = match(text, pattern)
  if not first then
    stored.refuse()
  end
  return first + 0, second and second + 0, third and third + 0, fourth and fourth + 0
end

-- The same from the string at `key`, or nothing if there is no such key.
function stored.read(key, pattern)
  local text = call('GET', key)
  if text then
    return stored.parse(text, pattern)
  end
  return nil
end

-- Removes some of a sorted set's entries with a score up to `latest`.
function stored.trim(key, latest)
  local expired = call('ZCOUNT', key, '-inf', digits[latest])
  if expired > 0 then
    call('ZREMRANGEBYRANK', key, '0', digits[math.min(expired, MAX_TRIM) - 1])
  end
end

-- The quotient and remainder of a * b / divisor, for b up to 2^41 and a divisor up to 2^35.
-- A product past the integers of a double is divided ten bits of `a` at a time.
function stored.multiply_divide(a, b, divisor)
  -- Lua 5.4 would multiply two integers as such, and wrap around.
  local high, rest = 0, (a + 0.0) * b
  if rest >= 2 ^ 52 then
    local low = a % 1024
    high, rest = stored.multiply_divide((a - low) / 1024, b, divisor)
    rest = rest * 1024 + low * b
  end
  local remainder = rest % divisor
  return high * 1024 + (rest - remainder) / divisor, remainder
end

return stored
