-- 1,000 callers in turn. The last line is: requests, microseconds, p99 in microseconds, failures.

local requests, sent = {}, 0

function init()
  for caller = 1, 1000 do
    requests[caller] = wrk.format('GET', '/?' .. caller)
  end
end

function request()
  sent = sent % 1000 + 1
  return requests[sent]
end

function done(summary, latency)
  local errors = summary.errors
  local failures = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  print(string.format('%d %d %d %d', summary.requests, summary.duration, latency:percentile(99), failures))
end
