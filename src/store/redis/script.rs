//! The files of `lua/`, joined into one script at compile time.

use std::sync::LazyLock;

/// Each file but the driver becomes a function that `import` runs on first use, so that a call
/// pays only for the algorithms in its batch.
macro_rules! join {
    ($($name:literal => $file:literal,)*) => {
        concat!(
            "local modules, loaded = {}, {}\n",
            "local function import(name)\n",
            "  loaded[name] = loaded[name] or modules[name]()\n",
            "  return loaded[name]\n",
            "end\n",
            $("modules['", $name, "'] = function()\n", include_str!(concat!("../../../lua/", $file)), "end\n",)*
            include_str!("../../../lua/driver.lua"),
        )
    };
}

pub(super) const SOURCE: &str = join! {
    "fixed-window" => "fixed_window.lua",
    "sliding-log" => "sliding_log.lua",
    "sliding-window" => "sliding_window.lua",
    "token-bucket" => "token_bucket.lua",
    "leaky-bucket" => "leaky_bucket.lua",
    "concurrency" => "concurrency.lua",
    "lockout" => "lockout.lua",
    "stored" => "stored.lua",
};

pub(super) static SHA1: LazyLock<String> =
    LazyLock::new(|| redis::Script::new(SOURCE).get_hash().to_owned());
