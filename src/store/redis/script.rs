//! The two scripts: the files of `lua/` joined at compile time, and a short cut for fixed windows.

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

const DRIVER: &str = join! {
    "fixed-window" => "fixed_window.lua",
    "sliding-log" => "sliding_log.lua",
    "sliding-window" => "sliding_window.lua",
    "token-bucket" => "token_bucket.lua",
    "leaky-bucket" => "leaky_bucket.lua",
    "concurrency" => "concurrency.lua",
    "lockout" => "lockout.lua",
    "stored" => "stored.lua",
};

/// Runs any batch.
pub(super) static GENERAL: LazyLock<Script> = LazyLock::new(|| Script::new(DRIVER));
pub(super) static FIXED_WINDOW_ONLY: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("../../../lua/fixed_window_only.lua")));

pub(super) struct Script {
    pub(super) source: &'static str,
    pub(super) sha1: String,
}

impl Script {
    fn new(source: &'static str) -> Self {
        Self { source, sha1: redis::Script::new(source).get_hash().to_owned() }
    }
}
