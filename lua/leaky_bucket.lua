-- Requests leave evenly spaced. The level is the queue ahead of a request, which the client turns
-- into its delay. The capacity is the burst, plus the one request that need not wait.
--
-- Rule, stored value and reply: those of token_bucket.lua, whose arithmetic this shares.

local bucket = import('token-bucket')

return {
  read = bucket.read,
  lifetime = bucket.lifetime,
  spend = bucket.spend,
  report = bucket.report,

  -- Only the last place in the queue is given back. Shortening the queue for any other would hand
  -- out a time that a later request already has.
  refund = function(key, rule, state)
    local whole, part = bucket.left_of_charge(rule, state)
    if whole == state.whole and part == state.part then
      bucket.refund(key, rule, state)
    end
  end,
}
