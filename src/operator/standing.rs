//! One caller under every rule: to look at, and to reset.

use std::time::{Duration, SystemTime};

use super::{Control, Effect, Operator, control::time_at, instance::in_force::InForce, published};
use crate::model::{Check, Denial, Error, Key, Rule, Wait};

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
    /// When the whole limit is available again, if nothing more is spent.
    pub resets_at: SystemTime,
    /// Why the rule would deny a request that costs 1, if it would.
    pub denial: Option<Denial>,
    /// How long until it would not. `None` if it has room, or if waiting cannot help.
    pub retry_after: Option<Duration>,
    /// The bans that cover the caller, and its override under this rule.
    pub controls: Vec<Control>,
}

impl Operator {
    /// How `key` stands under the rule of that name, or under each of the [rules](Self::rules),
    /// whether or not it has used them.
    ///
    /// Instances note a caller's plan and anchor as they serve it. Until one has, a rule comes once
    /// for each of its plans, and with the calendar's window.
    pub async fn show(
        &self,
        key: impl Into<Key>,
        rule: Option<&str>,
    ) -> Result<Vec<Standing>, Error> {
        let (key, now) = (key.into(), self.operator_data().now().await?);
        let checks = self.checks_of(&key, rule).await?;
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
            let outcome = self.operator_data().look(check, now).await?;
            let bans = controls.iter().filter(|it| it.effect == Effect::Ban && !rule.is_shadow());
            let banned_ms = bans.map(|ban| ban.ends_ms().saturating_sub(now)).max();
            let retry_after = outcome.retry_after().max(banned_ms.map(Duration::from_millis));
            standings.push(Standing {
                rule,
                used: outcome.used(),
                limit: outcome.limit(),
                resets_at: time_at(now + outcome.reset_ms),
                denial: banned_ms.map(|_| Denial::Banned).or(outcome.denial()),
                retry_after: retry_after.filter(|_| outcome.wait != Wait::Forever),
                controls,
            });
        }
        Ok(standings)
    }

    /// Forgets the usage, lockout and block of `key`, under the rule of that name or under all.
    /// Bans and overrides stay. Gives whether there was anything to forget.
    pub async fn reset(
        &self,
        key: impl Into<Key>,
        rule: Option<&str>,
        reason: &str,
    ) -> Result<bool, Error> {
        self.check_texts(reason)?;
        let key = key.into();
        let checks = self.checks_of(&key, rule).await?;
        if checks.is_empty() {
            let fault = "no running instance has published a rule; turn operator controls on, and check the prefix";
            return Err(Error::invalid(fault));
        }
        let (now, mut was_in_use) = (self.operator_data().now().await?, false);
        for check in checks {
            // A key that cannot be read is reset all the same.
            let before = self.operator_data().look(check.clone(), now).await;
            was_in_use |= !before.is_ok_and(|it| it.used() == 0 && it.locked_ms == 0);
            self.limiter.reset_all([check]).await?;
        }
        let change = format!("reset {key} under {}", rule.unwrap_or("every rule"));
        self.write_log(now, &change, reason).await.map(|()| was_in_use)
    }

    async fn checks_of(&self, key: &Key, name: Option<&str>) -> Result<Vec<Check>, Error> {
        let (rules, mut checks) = (self.rules_named(name).await?, Vec::new());
        for quotas in rules.chunk_by(|one, other| one.counter() == other.counter()) {
            match published::noted_check(self.operator_data(), &quotas[0], key).await? {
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
