//! One caller under every rule: to look at, and to reset.

use std::time::Duration;

use super::{Control, Effect, Operator, in_force::InForce, published};
use crate::model::{Check, Error, Key, Rule};

/// How one caller stands under one rule.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Standing {
    /// The rule, with its own count.
    pub rule: Rule,
    /// How much is in use.
    pub used: u64,
    /// The most that can be spent at once, with any override.
    pub limit: u64,
    /// How long until the whole limit is available again.
    pub reset_after: Duration,
    /// How long a lockout or block has to run. Zero for none.
    pub locked_for: Duration,
    /// The bans that cover the caller, and its override under this rule.
    pub controls: Vec<Control>,
}

impl Operator {
    /// How `key` stands under each of the [rules](Self::rules), whether or not it has used them.
    ///
    /// Instances note a caller's plan and anchor as they serve it. Until one has, a rule comes once
    /// for each of its plans, and with the calendar's window.
    pub async fn show(&self, key: impl Into<Key>) -> Result<Vec<Standing>, Error> {
        let (key, now) = (key.into(), self.board().now().await?);
        let checks = self.checks_of(&key, None).await?;
        let mut controls = self.controls().await?;
        controls.retain(|control| match control.effect {
            Effect::Ban => only(control).bans(&key, || now),
            Effect::Override { .. } => control.target.key().as_ref() == Some(&key),
        });
        let mut standings = Vec::new();
        for mut check in checks {
            let (rule, mut controls) = (check.rule.clone(), controls.clone());
            controls.retain(|control| match &control.effect {
                Effect::Ban => true,
                Effect::Override { rule: name, .. } => name == rule.name(),
            });
            controls.iter().for_each(|control| only(control).apply_override(&mut check, || now));
            let outcome = self.board().look(check, now).await?;
            standings.push(Standing {
                rule,
                used: outcome.used(),
                limit: outcome.limit(),
                reset_after: outcome.reset_after(),
                locked_for: Duration::from_millis(outcome.locked_ms),
                controls,
            });
        }
        Ok(standings)
    }

    /// Forgets the usage, lockout and block of `key`, under the rule of that name or under all.
    /// Bans and overrides stay.
    pub async fn reset(
        &self,
        key: impl Into<Key>,
        rule: Option<&str>,
        reason: &str,
    ) -> Result<(), Error> {
        self.check_texts(reason)?;
        let key = key.into();
        let checks = self.checks_of(&key, rule).await?;
        if checks.is_empty() {
            let fault = "no running instance has published a rule; turn operator controls on, and check the prefix";
            return Err(Error::invalid(fault));
        }
        for check in checks {
            self.limiter.reset_all([check]).await?;
        }
        let change = format!("reset {key} under {}", rule.unwrap_or("every rule"));
        self.write_log(self.board().now().await?, &change, reason).await
    }

    async fn checks_of(&self, key: &Key, name: Option<&str>) -> Result<Vec<Check>, Error> {
        let (rules, mut checks) = (self.rules_named(name).await?, Vec::new());
        for quotas in rules.chunk_by(|one, other| one.counter() == other.counter()) {
            match published::noted_check(self.board(), &quotas[0], key).await? {
                Some(noted) if quotas.len() > 1 => checks.push(noted),
                // The rule's one quota may be newer than the note.
                Some(noted) => checks.push(Check { rule: quotas[0].clone(), ..noted }),
                None => checks.extend(quotas.iter().map(|rule| Check::new(rule, key))),
            }
        }
        Ok(checks)
    }
}

fn only(control: &Control) -> InForce {
    let mut in_force = InForce::default();
    in_force.set(control);
    in_force
}
