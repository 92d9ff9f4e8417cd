-- Reads an instance's next page of controls, unless Redis has lost something that it has read.
--
-- The canary is a number that the instance raises in the same call as it reads a record. So a Redis
-- that has gone back to before that record has a lower one, or none. Eviction takes whole keys, so
-- it shows on a sample: the controls that have gone unchanged the longest.
--
-- KEYS: controls, index, ends, lifted, the canary.
-- ARGV: the first position to read; the size of a page; the canary's value, or 0; its lifetime;
--   1 to renew it and look at the sample even if nothing is new; the sample: a name that must be
--   in `ends` and one that must be in `lifted`, each '' for none; and the canary's next value.
-- Returns the state, the canary's value, and each record followed by its position.

local INTACT, RECORDS_LOST, INDEXES_LOST = 0, 1, 2

local controls, index, canary = KEYS[1], KEYS[2], KEYS[5]
local expected, is_thorough = ARGV[3] + 0, ARGV[5] == '1'
local call = redis.call

if (call('GET', canary) or 0) + 0 < expected then
  return { RECORDS_LOST, 0, {} }
end
local page = call('ZRANGEBYSCORE', controls, ARGV[1], '+inf', 'WITHSCORES', 'LIMIT', '0', ARGV[2])
if #page == 0 and not is_thorough then
  return { INTACT, expected, page }
end

for place, set in ipairs({ KEYS[3], KEYS[4] }) do
  local name = ARGV[5 + place]
  if name ~= '' then
    local record = call('HGET', index, name)
    if record and not call('ZSCORE', controls, record) then
      return { RECORDS_LOST, 0, {} }
    end
    -- The sample itself may have just been changed. Its new record is then on the page.
    local is_new = record and call('ZSCORE', controls, record) + 0 >= ARGV[1] + 0
    if not record or not (is_new or call('ZSCORE', set, name)) then
      return { INDEXES_LOST, expected, {} }
    end
  end
end

-- A Redis that is full or read-only still gives its controls.
local written = redis.pcall('SET', canary, ARGV[8], 'PX', ARGV[4])
return { INTACT, written.err and expected or ARGV[8] + 0, page }
