-- Writes members of one sorted set, trims it and renews its lifetime.
--
-- KEYS: the set.
-- ARGV: ZADD or ZINCRBY, how many members to keep, the lifetime in milliseconds, then a score and a
-- member for each entry.

local set, command = KEYS[1], ARGV[1]
for index = 4, #ARGV, 2 do
  redis.call(command, set, ARGV[index], ARGV[index + 1])
end
redis.call('ZREMRANGEBYRANK', set, '0', string.format('%d', -ARGV[2] - 1))
return redis.call('PEXPIRE', set, ARGV[3])
