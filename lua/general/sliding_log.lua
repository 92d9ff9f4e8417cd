-- At most the count in any span of one period.
--
-- Rule: period; and for a refund or a late debit, cost and charge.at.
-- Stored: a sorted set with an entry for each millisecond that had admissions. The score is that
--   time, and the member is "<start>:<units>", where `start` is the running total before the entry.
--   The usage is thus a difference of two entries, however long the log is.
-- Reply: the usage; the time of the newest live entry; and the time of the entry whose expiry makes
--   room for a denied caller, or else of the oldest. Both times are 0 for an empty log.

-- A refund renumbers the entries after its own, up to this many. Past that it removes the oldest
-- units instead, from at most MAX_DROPPED entries. The caller gets the same room back at once, and
-- later room comes no sooner than it would have. A late debit renumbers as many, and past that it
-- joins the newest entry.
local MAX_RENUMBERED = 128
local MAX_DROPPED = 1024

-- Redis frees an expired key on its one thread, which takes over 10 ms for the longest log. So a
-- log with more entries than this outlives its use, by 10 to 20 ms for each. A caller who comes
-- back then has it unlinked on another thread, and logs that fill together do not expire together.
local LONG_LOG = 1024

local call, stored = redis.call, import('stored')

-- The entry at `index` of a reply with scores.
local function entry(found, index)
  if found[index] then
    local start, units = stored.parse(found[index], '^(%d+):(%d+)$')
    local at = tonumber(found[index + 1])
    return { member = found[index], at = at, start = start, finish = start + units }
  end
  return nil
end

local function entry_at_rank(key, rank)
  return entry(call('ZRANGE', key, digits[rank], digits[rank], 'WITHSCORES'), 1)
end

-- Up to `most` entries from time `since` on, as a reply with scores.
local function entries_since(key, since, most)
  return call('ZRANGEBYSCORE', key, digits[since], '+inf', 'WITHSCORES', 'LIMIT', '0', digits[most])
end

local function add(key, at, start, finish)
  if finish > start then
    call('ZADD', key, digits[at], string.format('%d:%d', start, finish - start))
  end
end

return function(rule)
  local now, period = rule.now, rule.period
  -- `at` is the time under which a charge is stored. A log is obsolete if no entry of it is live.
  local used, at, newest, oldest, is_obsolete

  function rule.read(key)
    newest = entry_at_rank(key, -1)
    is_obsolete = newest and (newest.at <= now - period or newest.at > rule.horizon)
    if not newest or is_obsolete then
      used, at, newest, oldest = 0, now, nil, nil
    else
      at = math.max(now, newest.at)
      oldest = entry(entries_since(key, at - period + 1, 1), 1)
      used = newest.finish - oldest.start
    end
    return used
  end

  function rule.lifetime(key)
    -- The running total is at least the number of entries, which saves short logs a command.
    local entries = newest and newest.finish > LONG_LOG and call('ZCARD', key) or 0
    local extra = 0
    if entries > LONG_LOG then
      extra = entries * (10 + tonumber(string.sub(redis.sha1hex(key), 1, 4), 16) % 11)
    end
    return at + period - now + rule.grace + extra
  end

  -- The ranks of the oldest live entry and of the one that holds the `units`-th oldest unit, found
  -- by bisection among the `most` oldest entries.
  local function search(key, units, most)
    local total = (oldest and oldest.start or 0) + units
    local first = call('ZCOUNT', key, '-inf', digits[at - period])
    local low, high = first, math.min(first + most, call('ZCARD', key)) - 1
    while low < high do
      local middle = math.floor((low + high) / 2)
      if entry_at_rank(key, middle).finish < total then
        low = middle + 1
      else
        high = middle
      end
    end
    return first, low
  end

  function rule.report(key, missing)
    local frees = oldest and oldest.at or 0
    if missing > (oldest and oldest.finish - oldest.start or 0) then
      local _, rank = search(key, missing, missing)
      frees = entry_at_rank(key, rank).at
    end
    return used, newest and newest.at or 0, frees
  end

  function rule.spend(key, amount)
    if is_obsolete then
      call('UNLINK', key)
      -- A migrating Cluster node takes no new key. Its own error would have the client try again
      -- elsewhere, though other rules may have been charged by now.
      if not pcall(add, key, at, 0, amount) then
        error('ERR the sliding log cannot start anew while its hash slot migrates', 0)
      end
    elseif not newest then
      add(key, at, 0, amount)
    elseif newest.at == at then
      add(key, at, newest.start, newest.finish + amount)
      call('ZREM', key, newest.member)
    else
      add(key, at, newest.finish, newest.finish + amount)
      stored.trim(key, at - period)
    end
    call('PEXPIRE', key, digits[rule.lifetime(key)])
  end

  -- Adds `change` units at the time of the charge, and renumbers the entries after it.
  -- `found` has the entries from that time on.
  local function renumber(key, found, change)
    local charged_at, first = rule.charge.at, entry(found, 1)
    call('ZREMRANGEBYRANK', key, digits[-#found / 2], '-1')
    if first.at > charged_at then
      add(key, charged_at, first.start, first.start + change)
    end
    for index = 1, #found, 2 do
      local moved = entry(found, index)
      local start = moved.at == charged_at and moved.start or moved.start + change
      add(key, moved.at, start, moved.finish + change)
    end
  end

  function rule.repay(key, amount)
    local charged_at = math.min(rule.charge.at, at)
    if charged_at <= at - period then
      return
    elseif not newest or newest.at <= charged_at then
      at = charged_at
      rule.spend(key, amount)
      return
    end
    local found = entries_since(key, charged_at, MAX_RENUMBERED + 2)
    if #found / 2 <= MAX_RENUMBERED + 1 then
      renumber(key, found, amount)
      call('PEXPIRE', key, digits[rule.lifetime(key)])
    else
      at = newest.at
      rule.spend(key, amount)
    end
  end

  function rule.refund(key)
    local cost, charged_at = rule.cost, rule.charge.at
    if used == 0 or charged_at <= at - period then
      return
    end
    local found = entries_since(key, charged_at, MAX_RENUMBERED + 2)
    local own = entry(found, 1)
    local holds_charge = own and own.at == charged_at and own.finish - own.start >= cost
    if holds_charge and #found / 2 <= MAX_RENUMBERED + 1 then
      renumber(key, found, -cost)
    else
      local first, rank = search(key, cost, math.min(cost, MAX_DROPPED))
      local last = entry_at_rank(key, rank)
      call('ZREMRANGEBYRANK', key, digits[first], digits[rank])
      add(key, last.at, oldest.start + cost, last.finish)
    end
    call('PEXPIRE', key, digits[rule.lifetime(key)])
  end
end
