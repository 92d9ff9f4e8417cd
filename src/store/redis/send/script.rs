//! The script: the files of `lua/`, joined.

use std::sync::LazyLock;

use crate::{algorithm, model::Algorithm};

const DIGITS: &str = include_str!("../../../../lua/general/digits.lua");
const SHARED_MODULES: [(&str, &str); 4] = [
    ("adjust", include_str!("../../../../lua/general/adjust.lua")),
    ("steps", include_str!("../../../../lua/general/steps.lua")),
    ("stored", include_str!("../../../../lua/general/stored.lua")),
    ("lockout", include_str!("../../../../lua/general/lockout.lua")),
];
const DRIVER: &str = include_str!("../../../../lua/general/driver.lua");

pub(crate) struct Script {
    pub(crate) source: String,
    pub(crate) sha1: String,
}

pub(crate) static SCRIPT: LazyLock<Script> = LazyLock::new(|| {
    let algorithms =
        Algorithm::ALL.iter().map(|each| (each.word(), algorithm::script(*each).source));
    let modules: String = algorithms
        .chain(SHARED_MODULES)
        .map(|(name, source)| format!("if name == '{name}' then\n{source}end\n"))
        .collect();
    // Redis runs a script afresh for each call. `import` runs a file on its first use, so that a
    // call pays only for the files that its batch needs.
    let source = format!(
        "local digits = (function()\n{DIGITS}end)()
local loaded, import = {{}}
local function load_module(name)\n{modules}end
function import(name)
  loaded[name] = loaded[name] or load_module(name)
  return loaded[name]
end
{DRIVER}"
    );
    Script { sha1: redis::Script::new(&source).get_hash().to_owned(), source }
});
