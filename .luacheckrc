-- Redis runs Lua 5.1. `import` loads another file of lua/; see src/store/redis/script.rs.
std = "lua51"
read_globals = { "redis", "cjson", "KEYS", "ARGV", "import" }
max_line_length = 100
