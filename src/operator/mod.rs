//! For whoever is on call: see who is being limited, and ban, override or reset them.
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

mod control;
mod doctor;
mod instance;
mod log;
mod published;
mod standing;
mod target;
mod top;

use std::time::Duration;

pub use self::{
    control::{Control, Effect},
    doctor::{Finding, Severity},
    log::LogEntry,
    standing::Standing,
    target::Target,
    top::Top,
};
use crate::{
    limiter::{RateLimiter, RateLimiterBuilder},
    model::{Error, Key, Rule, span_ms},
    store::operator_data::OperatorData,
};

/// Reads and changes what every instance with the same Redis and prefix does.
///
/// A change is in force on this limiter when its call returns, and on the others within two
/// seconds. Each change takes a `reason` of up to 200 bytes, for the [log](Self::log). Every method
/// returns an error if Redis fails, and those that only read need no more than read access.
#[derive(Clone, Debug)]
pub struct Operator {
    limiter: RateLimiter,
    actor: String,
}

impl RateLimiterBuilder {
    /// Whether this instance obeys bans and overrides, and publishes its rules and its busiest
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
        Operator { limiter: self.clone(), actor: "application".to_owned() }
    }
}

impl Operator {
    /// Names who makes the changes, in up to 200 bytes. The default is `application`.
    #[must_use]
    pub fn acting_as(self, actor: impl Into<String>) -> Self {
        Self { actor: actor.into(), ..self }
    }

    /// The rules of running instances, by name. A name comes once for each quota that it has.
    ///
    /// A rule that is in no layer or rules file is listed for an hour after its last use. Any other
    /// stays for 30 seconds after the last instance has dropped it.
    pub async fn rules(&self) -> Result<Vec<Rule>, Error> {
        // This instance's own rules and callers show at once, and not after its next pause.
        if let Some(controls) = self.limiter.controls() {
            controls.publish().await?;
        }
        published::rules(self.operator_data()).await
    }

    /// Refuses every request whose key is `target`, or has it as a part, for `span`: 366 days at
    /// most. Usage is left alone, and a shadow rule still refuses nothing.
    ///
    /// Gives whether it replaced a ban on the same target. It is an error if 200,000 bans and
    /// overrides are in force.
    pub async fn ban(
        &self,
        target: impl Into<Target>,
        span: Duration,
        reason: &str,
    ) -> Result<bool, Error> {
        let span_ms = span_ms("ban", span)?;
        self.change(target.into(), Effect::Ban, Some(span_ms), reason).await
    }

    /// Lifts the ban on exactly this target, and gives whether there was one.
    pub async fn unban(&self, target: impl Into<Target>, reason: &str) -> Result<bool, Error> {
        self.change(target.into(), Effect::Ban, None, reason).await
    }

    /// Gives `key` another `count` under the rule of that name, for `span`. Its usage is kept. A
    /// bucket's burst follows the count, unless the rule sets a burst of its own.
    ///
    /// Gives whether it replaced an override. It is an error if no running instance has the rule, or
    /// the count does not suit it.
    pub async fn set_override(
        &self,
        key: impl Into<Key>,
        rule: &str,
        count: u64,
        span: Duration,
        reason: &str,
    ) -> Result<bool, Error> {
        let span_ms = span_ms("override", span)?;
        for known in self.rules_named(Some(rule)).await? {
            known.overridden(count)?;
        }
        let effect = Effect::Override { rule: rule.to_owned(), count };
        self.change(key.into().into(), effect, Some(span_ms), reason).await
    }

    /// Removes an override, and gives whether there was one.
    pub async fn remove_override(
        &self,
        key: impl Into<Key>,
        rule: &str,
        reason: &str,
    ) -> Result<bool, Error> {
        let effect = Effect::Override { rule: rule.to_owned(), count: 0 };
        self.change(key.into().into(), effect, None, reason).await
    }

    /// All rules, or those of one name. A name that no instance has is an error.
    async fn rules_named(&self, name: Option<&str>) -> Result<Vec<Rule>, Error> {
        let (named, others): (Vec<_>, Vec<_>) = (self.rules().await?.into_iter())
            .partition(|rule| name.is_none_or(|name| rule.name() == name));
        let Some(name) = name.filter(|_| named.is_empty()) else { return Ok(named) };
        let mut known: Vec<&str> = others.iter().map(Rule::name).collect();
        known.dedup();
        known.truncate(20);
        Err(Error::invalid(format_args!(
            "no running instance has a rule named {name:?}; those with operator controls on have {known:?}"
        )))
    }

    fn operator_data(&self) -> &dyn OperatorData {
        self.limiter.operator_data()
    }
}
