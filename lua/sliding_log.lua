-- At most the count in any span of one period.
--
-- Rule: period, and cost and at for a refund.
-- Stored: a sorted set with an entry for each millisecond that had admissions. The score is that
--   time, and the member is "<start>:<units>", where `start` is the running total before the entry.
--   The usage is thus a difference of two entries, however long the log is.
-- Reply: the usage, the time of the newest live entry or 0, and the time of the entry whose expiry
--   makes room for a denied caller or 0.

-- A refund renumbers the entries after its own, up to this many. Past that it takes the oldest
-- units instead, from at most MAX_DROPPED entries, which frees as much now and nothing sooner.
local MAX_RENUMBERED = 128
local MAX_DROPPED = 1024

local call, stored = redis.call, import('stored')
local log = {}

-- The entry at `index` of a reply with scores.
local function entry(found, index)
  if found[index] then
    local start, units = stored.parse(found[index], '^(%d+):(%d+)$')
    local at = tonumber(found[index + 1])
    return { member = found[index], at = at, start = start, finish = start + units }
  end
  return nil
end

local function ranked(key, rank)
  return entry(call('ZRANGE', key, rank, rank, 'WITHSCORES'), 1)
end

local function add(key, at, start, finish)
  if finish > start then
    call('ZADD', key, at, string.format('%d:%d', start, finish - start))
  end
end

function log.read(key, rule)
  local newest = ranked(key, '-1')
  if not newest or newest.at <= rule.now - rule.period or newest.at > rule.horizon then
    return { used = 0, at = rule.now, is_obsolete = newest ~= nil }
  end
  local at = math.max(rule.now, newest.at)
  local since = at - rule.period + 1
  local oldest = entry(call('ZRANGEBYSCORE', key, since, '+inf', 'WITHSCORES', 'LIMIT', 0, 1), 1)
  return { used = newest.finish - oldest.start, at = at, newest = newest, oldest = oldest }
end

function log.lifetime(_, rule, state)
  return state.at + rule.period - rule.now + rule.grace
end

function log.spend(key, rule, state, amount)
  local newest = state.newest
  if not newest then
    if state.is_obsolete then
      call('UNLINK', key)
    end
    add(key, state.at, 0, amount)
  elseif newest.at == state.at then
    add(key, state.at, newest.start, newest.finish + amount)
    call('ZREM', key, newest.member)
  else
    add(key, state.at, newest.finish, newest.finish + amount)
    stored.trim(key, state.at - rule.period)
  end
  call('PEXPIRE', key, log.lifetime(key, rule, state))
end

-- The ranks of the oldest live entry and of the one that holds the `units`-th oldest unit, found
-- by bisection among the `most` oldest entries.
local function search(key, rule, state, units, most)
  local position = (state.oldest and state.oldest.start or 0) + units
  local first = call('ZCOUNT', key, '-inf', state.at - rule.period)
  local low, high = first, math.min(first + most, call('ZCARD', key)) - 1
  while low < high do
    local middle = math.floor((low + high) / 2)
    if ranked(key, middle).finish < position then
      low = middle + 1
    else
      high = middle
    end
  end
  return first, low
end

function log.report(key, rule, state, missing)
  local frees, oldest = 0, state.oldest
  if missing > 0 and oldest and oldest.start + missing <= oldest.finish then
    frees = oldest.at
  elseif missing > 0 then
    local _, rank = search(key, rule, state, missing, missing)
    frees = ranked(key, rank).at
  end
  return state.used, state.newest and state.newest.at or 0, frees
end

function log.refund(key, rule, state)
  if state.used == 0 or rule.at <= state.at - rule.period then
    return
  end
  local most = MAX_RENUMBERED + 2
  local found = call('ZRANGEBYSCORE', key, rule.at, '+inf', 'WITHSCORES', 'LIMIT', 0, most)
  local own = entry(found, 1)
  if own and own.at == rule.at and own.finish - own.start >= rule.cost and #found < 2 * most then
    call('ZREMRANGEBYRANK', key, -#found / 2, -1)
    add(key, own.at, own.start, own.finish - rule.cost)
    for index = 3, #found, 2 do
      local later = entry(found, index)
      add(key, later.at, later.start - rule.cost, later.finish - rule.cost)
    end
  else
    local first, rank = search(key, rule, state, rule.cost, math.min(rule.cost, MAX_DROPPED))
    local last = ranked(key, rank)
    call('ZREMRANGEBYRANK', key, first, rank)
    add(key, last.at, state.oldest.start + rule.cost, last.finish)
  end
  call('PEXPIRE', key, log.lifetime(key, rule, state))
end

return log
