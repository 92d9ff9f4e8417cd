-- Merges records of controls into the store, where the latest stamp wins, and removes some that
-- have ended. docs/redis-format.md describes the keys and the records.
--
-- KEYS: controls, index, ends, lifted, restorer.
-- ARGV: the time; the lowest position to give a record; the cap; 1 if a new control past the cap is
--   refused; how many ended controls to remove at most; the instance that is restoring, or ''; and
--   then a name and a record for each control.
-- Returns FULL, BUSY, or how many records were news, and then how many controls were removed.

local FULL, BUSY = -1, -2
local DAY = 86400000
-- While one instance restores, the others wait, and then have nothing left to send.
local RESTORER_LIFETIME = '2000'

local controls, index, ends, lifted, restorer = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5]
local now, lowest, cap = ARGV[1] + 0, ARGV[2] + 0, ARGV[3] + 0
local is_capped, most_removed, instance = ARGV[4] == '1', ARGV[5], ARGV[6]
local call = redis.call

local function digits(number)
  return string.format('%.0f', number)
end

-- A record of 0.2 has no stamp. Its position stands in, and loses to a copy that has it as a stamp.
local function parse(text, position)
  local fields = cjson.decode(text)
  local stamp, kept_until = tonumber(fields[8]), tonumber(fields[9])
  return {
    text = text,
    ends = fields[3],
    stamp = stamp or (position or 0) - 0.5,
    kept_until = kept_until or math.max(fields[3], now + DAY),
  }
end

-- Takes names out of `ends` or `lifted`, and forgets each that is not in the other of the two.
local function release(set, names)
  for _, name in ipairs(names) do
    call('ZREM', set, name)
    if not call('ZSCORE', set == ends and lifted or ends, name) then
      call('ZREM', controls, call('HGET', index, name) or '')
      call('HDEL', index, name)
    end
  end
  return #names
end

if instance ~= '' then
  if (call('GET', restorer) or instance) ~= instance then
    return { BUSY, 0 }
  end
  call('SET', restorer, instance, 'PX', RESTORER_LIFETIME)
end

-- Positions follow the clock, so they still rise after Redis has lost its data.
local newest = call('ZREVRANGE', controls, '0', '0', 'WITHSCORES')[2] or 0
local position = math.max(newest + 1, lowest, now * 1000)
local lifetime, news = call('PTTL', controls), 0

for place = 7, #ARGV, 2 do
  local name, record = ARGV[place], parse(ARGV[place + 1])
  local stored_text = call('HGET', index, name)
  local stored_position = stored_text and call('ZSCORE', controls, stored_text)
  local stored = stored_text and parse(stored_text, stored_position)
  local is_added = record.ends > now and not (stored and stored.ends > now)
  if is_capped and is_added and call('ZCOUNT', ends, digits(now + 1), '+inf') >= cap then
    return { FULL, 0 }
  end

  -- The winner gets a new position even if it is the stored one, so that the sender reads it.
  local winner = stored and stored.stamp >= record.stamp and stored or record
  if winner == record or (winner.text == record.text and not stored_position) then
    news = news + 1
  end
  if stored then
    call('ZREM', controls, stored.text)
  end
  call('ZADD', controls, digits(position), winner.text)
  call('HSET', index, name, winner.text)
  if winner.ends > 0 then
    call('ZADD', ends, digits(winner.ends), name)
  else
    call('ZREM', ends, name)
  end
  if winner.kept_until > winner.ends then
    call('ZADD', lifted, digits(winner.kept_until), name)
  elseif stored then
    call('ZREM', lifted, name)
  end
  -- The keys outlive their controls, so that instances can empty them bit by bit.
  position, lifetime = position + 1, math.max(lifetime, winner.kept_until - now + DAY)
end

local removed = 0
for _, set in ipairs({ ends, lifted }) do
  local ended = call('ZRANGEBYSCORE', set, '-inf', digits(now), 'LIMIT', '0', most_removed)
  removed = removed + release(set, ended)
end
local surplus = call('ZCARD', lifted) - cap
if surplus > 0 then
  release(lifted, call('ZRANGE', lifted, '0', digits(surplus - 1)))
end
if #ARGV > 6 then
  for _, key in ipairs({ controls, index, ends, lifted }) do
    call('PEXPIRE', key, digits(lifetime))
  end
end
return { news, removed }
