-- Writes members of one sorted set, trims it and renews its lifetime.
--
-- KEYS: the set.
-- ARGV: 'add', 'raise' or 'set'; how many members to keep; the lifetime in milliseconds; and then a
--   score and a member for each of up to 1,000 entries.

local set, mode, unpack = KEYS[1], ARGV[1], table.unpack or unpack

if mode == 'add' then
  for index = 4, #ARGV, 2 do
    redis.call('ZINCRBY', set, ARGV[index], ARGV[index + 1])
  end
elseif mode == 'raise' then
  redis.call('ZADD', set, 'GT', unpack(ARGV, 4))
else
  redis.call('ZADD', set, unpack(ARGV, 4))
end
redis.call('ZREMRANGEBYRANK', set, '0', string.format('%d', -ARGV[2] - 1))
return redis.call('PEXPIRE', set, ARGV[3])
