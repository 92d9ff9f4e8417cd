-- Redis runs Lua 5.1, and some compatible servers 5.4. `import` loads another file of
-- lua/general/, and `digits` is what digits.lua returns; see src/store/redis/send/script.rs.
std = "lua51"
read_globals = { "redis", "cjson", "struct", "table.unpack", "KEYS", "ARGV", "import", "digits" }
max_line_length = 100
