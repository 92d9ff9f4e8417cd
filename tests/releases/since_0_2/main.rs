//! What 0.2 added still works side by side with today's crate: calendar counters, operator
//! controls, rules files and the command.
//!
//! `scripts/test-releases` builds this against both crates. Their types are distinct, so
//! `instance.rs` is compiled once for each crate, and the tests of an order once for each order.

#![allow(clippy::duplicate_mod)]

mod command;
mod convergence;
#[allow(dead_code)]
#[path = "../../integration/support/proxy.rs"]
mod proxy;
mod rules_files;
#[allow(dead_code)]
#[path = "../../integration/support/server.rs"]
mod server;
mod values;

#[path = "."]
mod old {
    use released as the_crate;
    pub(crate) mod instance;
}

#[path = "."]
mod new {
    use tower_redis_rate_limit as the_crate;
    pub(crate) mod instance;
}

#[path = "."]
mod old_first {
    use crate::{new::instance as second, old::instance as first};
    mod calendar;
    mod controls;
}

#[path = "."]
mod new_first {
    use crate::{new::instance as first, old::instance as second};
    mod calendar;
    mod controls;
}

/// Where `scripts/test-releases` has unpacked the release.
const RELEASE_FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../released");
