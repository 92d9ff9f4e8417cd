//! For whoever is on call: see who is being limited, ban, override or reset them, or pause a rule.
//!
//! Instances take part once [`operator_controls`](crate::RateLimiterBuilder::operator_controls) is
//! on. The `rate-limit` command is built on this module, and the
//! [runbook](crate::manual::on_call) goes through it by situation.
//!
//! ```
//! use std::time::Duration;
//! use tower_redis_rate_limit::{Key, Quota, RateLimiter};
//!
//! # #[tokio::main] async fn main() -> Result<(), tower_redis_rate_limit::Error> {
//! let limiter = RateLimiter::builder().operator_controls(true).connect("memory://").await?;
//! let operator = limiter.operator().acting_as("support desk");
//!
//! operator.ban(Key::from("mallory"), Duration::from_secs(3_600), "scraping").await?;
//! assert!(!limiter.check(Quota::per_second(5), "mallory").await?.is_allowed());
//! # Ok(()) }
//! ```

mod api;
mod catalog;
mod control;
mod doctor;
mod fields;
mod in_force;
mod instance;
mod log;
mod lookup;
mod published;
mod reach;
mod record;
mod standing;
mod target;
mod top;

pub use self::{
    api::Operator,
    control::{Control, Effect},
    doctor::{Finding, Severity},
    log::LogEntry,
    reach::{Reach, Relation},
    standing::Standing,
    target::Target,
    top::Top,
};
use crate::limiter::{RateLimiter, RateLimiterBuilder};

impl RateLimiterBuilder {
    /// Whether this instance obeys operators' controls, and publishes its rules and its busiest
    /// callers for an [`Operator`]. The default is `false`.
    ///
    /// That runs in the background, and adds no Redis call to a request. It needs
    /// [more of Redis's commands](crate::manual::on_call).
    pub fn operator_controls(self, is_on: bool) -> Self {
        self.with_controls(is_on.then_some(instance::start))
    }
}

impl RateLimiter {
    /// The operator's side of this limiter's store. It works whether or not this limiter itself has
    /// [`operator_controls`](RateLimiterBuilder::operator_controls) on.
    pub fn operator(&self) -> Operator {
        Operator::new(self.clone())
    }
}
