-- `digits[n]` is the whole number n as text. Every number goes to a command this way, since some
-- servers would write 100000000 as `1e+8`. A batch repeats its numbers, so each is formatted once.

return setmetatable({}, {
  __index = function(known, number)
    local text = string.format('%d', number)
    known[number] = text
    return text
  end,
})
