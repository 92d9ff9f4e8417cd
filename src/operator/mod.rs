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
mod changing;
mod doctor;
mod erasing;
mod lookup;
mod reach;
mod standing;

pub use self::{
    api::Operator,
    doctor::{Finding, Severity},
    reach::Reach,
    standing::Standing,
};
pub use crate::controls::{
    control::{Control, Effect},
    log::LogEntry,
    relation::Relation,
    target::Target,
    top::Top,
};
use crate::limiter::RateLimiter;

impl RateLimiter {
    /// The operator's side of this limiter's store. It works whether or not this limiter itself has
    /// [`operator_controls`](crate::RateLimiterBuilder::operator_controls) on.
    pub fn operator(&self) -> Operator {
        Operator::new(self.clone())
    }
}
