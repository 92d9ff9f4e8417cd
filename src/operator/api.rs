use std::time::Duration;

use super::{
    Control, Effect, Finding, LogEntry, Reach, Standing, Target, Top,
    catalog::Catalog,
    doctor,
    lookup::{self, Located},
    reach, standing,
};
use crate::{
    controls::{
        control::or_every_rule,
        data::OperatorData,
        log::{self, NewEntry},
        record::{self, Record},
        top,
    },
    limiter::RateLimiter,
    model::{Error, Key, Rule, span_ms},
};

/// Reads and changes what every instance with the same Redis and prefix does.
///
/// A change is in force on this limiter when its call returns, and on the others within two
/// seconds. Each change takes a `reason` of up to 200 bytes, for the [log](Self::log), and lasts for
/// a `span` of 366 days at most. It is an error to set a control while 200,000 are in force.
///
/// Every method returns an error if Redis fails, and those that only read need no more than read
/// access. One that takes a rule's name returns an error if no running instance has that rule,
/// unless it lifts a control.
#[derive(Clone, Debug)]
pub struct Operator {
    pub(super) limiter: RateLimiter,
    pub(super) actor: String,
    scope: Scope,
}

/// Under which registered keys a caller's name is meant.
#[derive(Clone, Debug)]
enum Scope {
    /// There must be no doubt.
    Unsaid,
    Key(String),
    AnyKey,
}

impl Operator {
    pub(super) fn new(limiter: RateLimiter) -> Self {
        Self { limiter, actor: "application".to_owned(), scope: Scope::Unsaid }
    }

    /// Names who makes the changes, in up to 200 bytes. The default is `application`.
    #[must_use]
    pub fn acting_as(self, actor: impl Into<String>) -> Self {
        Self { actor: actor.into(), ..self }
    }

    /// Confines each caller that is named from now on to where it is the value of the key that a rules
    /// file's application has registered as `name`. Then user 42 is not organisation 42.
    ///
    /// Without it, banning, exempting, resetting or unlocking a text or a number is an error if the
    /// rules concerned have two such keys.
    #[must_use]
    pub fn by_key(self, name: impl AsRef<str>) -> Self {
        Self { scope: Scope::Key(name.as_ref().trim().to_lowercase()), ..self }
    }

    /// Takes each caller that is named from now on under whichever key has that value. That includes the
    /// keys that have no name, such as a handler's.
    #[must_use]
    pub fn by_any_key(self) -> Self {
        Self { scope: Scope::AnyKey, ..self }
    }

    /// The rules of running instances, by name. A name comes once for each quota that it has.
    ///
    /// A rule that is in no layer or rules file is listed for an hour after its last use. An instance
    /// that has stopped counts as running for 30 seconds.
    pub async fn rules(&self) -> Result<Vec<Rule>, Error> {
        Ok(self.catalog(None).await?.0.rules())
    }

    /// What `target` is to each rule, or to the one that is named. Use it to find out whether a
    /// change would do anything: the methods that make one store it either way.
    pub async fn reach(
        &self,
        target: impl Into<Target>,
        rule: Option<&str>,
    ) -> Result<Vec<Reach>, Error> {
        Ok(reach::of(&self.catalog(rule).await?.0, &self.target(target)?))
    }

    /// The top callers of each rule, across instances, over the `last` 15 minutes at most. The span
    /// reaches back to the start of a minute, and the counts are about two seconds behind.
    pub async fn top(&self, last: Duration) -> Result<Vec<Top>, Error> {
        let (catalog, now) = self.catalog(None).await?;
        top::read(self.store(), catalog.rules(), last, now).await
    }

    /// How `key` stands under the rule of that name, or under each of the [rules](Self::rules),
    /// whether or not it has used them. The locked-out and the busy keys that it is a part of follow
    /// it under their rules.
    ///
    /// Instances publish a caller's plan and anchor as they serve it. Until one has, a rule comes once
    /// for each of its plans, with the calendar's window, and as [a guess](Standing::is_guess).
    pub async fn show(
        &self,
        key: impl Into<Key>,
        rule: Option<&str>,
    ) -> Result<Vec<Standing>, Error> {
        let (catalog, now) = self.catalog(rule).await?;
        let located =
            lookup::of_caller(self.store(), &catalog, &self.target(key.into())?, now).await?;
        let records = self.in_force(now).await?;
        standing::look(self.store(), &located, &records, now).await.into_iter().collect()
    }

    /// The callers that have a lockout, under the rule of that name or under any. One that is exempt, or
    /// whose rule is paused, has no [denial](Standing::denial) for now. It knows of the
    /// 10,000 lockouts that end last, among those that instances have seen.
    pub async fn lockouts(&self, rule: Option<&str>) -> Result<Vec<Standing>, Error> {
        let (catalog, now) = self.catalog(rule).await?;
        let located = lookup::of_lockouts(self.store(), &catalog, now).await?;
        let located: Vec<Located> =
            self.locked_out(located, now).await?.into_iter().map(|(it, _)| it).collect();
        standing::look(self.store(), &located, &self.in_force(now).await?, now)
            .await
            .into_iter()
            .collect()
    }

    /// The controls in force, oldest first.
    pub async fn controls(&self) -> Result<Vec<Control>, Error> {
        let records = self.in_force(self.store().now().await?).await?;
        Ok(records.into_iter().map(|record| record.control).collect())
    }

    /// The last 1,000 changes, oldest first.
    pub async fn log(&self) -> Result<Vec<LogEntry>, Error> {
        log::read(self.store()).await
    }

    /// What the server is, how far away it is, and whether its ACL, eviction policy, sharding,
    /// clock or persistence would make limits wrong. A server that cannot be reached is a finding,
    /// not an error.
    pub async fn doctor(&self) -> Vec<Finding> {
        doctor::examine_all(self).await
    }

    /// Refuses every request whose key is `target`, or has it as a part. Usage is left alone, and a
    /// shadow rule still refuses nothing. Gives whether it replaced a ban on the same target.
    pub async fn ban(
        &self,
        target: impl Into<Target>,
        span: Duration,
        reason: &str,
    ) -> Result<bool, Error> {
        let (target, span) = (self.target(target)?, Some(span_ms("ban", span)?));
        for twin in target.key().as_ref().map_or(&[][..], Key::twins) {
            self.change(self.target(twin.clone())?, Effect::Ban, span, reason).await?;
        }
        self.change(target, Effect::Ban, span, reason).await
    }

    /// Lifts the ban on exactly this target, and gives whether there was one.
    pub async fn unban(&self, target: impl Into<Target>, reason: &str) -> Result<bool, Error> {
        self.change(self.target(target)?, Effect::Ban, None, reason).await
    }

    /// Gives `key` another `count` under the rule of that name. Its usage is kept. A bucket's burst
    /// follows the count, unless the rule sets a burst of its own. The override lapses if the rule
    /// gets another period.
    ///
    /// Gives whether it replaced an override. It is an error if the count does not suit the rule, or is
    /// too low for what its requests cost.
    pub async fn set_override(
        &self,
        key: impl Into<Key>,
        rule: &str,
        count: u64,
        span: Duration,
        reason: &str,
    ) -> Result<bool, Error> {
        let effect = Effect::Override { rule: rule.to_owned(), count };
        self.change(key.into().into(), effect, Some(span_ms("override", span)?), reason).await
    }

    /// As [`set_override`](Self::set_override), but adds `count` to that of whatever plan `key` has.
    pub async fn set_extra_override(
        &self,
        key: impl Into<Key>,
        rule: &str,
        count: u64,
        span: Duration,
        reason: &str,
    ) -> Result<bool, Error> {
        let effect = Effect::Extra { rule: rule.to_owned(), count };
        self.change(key.into().into(), effect, Some(span_ms("override", span)?), reason).await
    }

    /// Removes an override of either kind, and gives whether there was one.
    pub async fn remove_override(
        &self,
        key: impl Into<Key>,
        rule: &str,
        reason: &str,
    ) -> Result<bool, Error> {
        let effect = Effect::Override { rule: rule.to_owned(), count: 0 };
        self.change(key.into().into(), effect, None, reason).await
    }

    /// Makes the rule of that name deny nobody, not even for lack of a key. It goes on counting, on
    /// the same counters, and starts no lockouts. Bans hold. Gives whether it replaced a pause.
    pub async fn pause(&self, rule: &str, span: Duration, reason: &str) -> Result<bool, Error> {
        let effect = Effect::Pause { rule: rule.to_owned() };
        self.change(Key::everyone().into(), effect, Some(span_ms("pause", span)?), reason).await
    }

    /// Ends a pause, and gives whether there was one.
    pub async fn resume(&self, rule: &str, reason: &str) -> Result<bool, Error> {
        self.change(Key::everyone().into(), Effect::Pause { rule: rule.to_owned() }, None, reason)
            .await
    }

    /// Makes the rule of that name, or every rule, neither count nor deny the keys that are `target` or
    /// have it as a part. A ban still holds. Gives whether it replaced an exemption.
    pub async fn exempt(
        &self,
        target: impl Into<Target>,
        rule: Option<&str>,
        span: Duration,
        reason: &str,
    ) -> Result<bool, Error> {
        let effect = Effect::Exemption { rule: rule.map(str::to_owned) };
        self.change(self.target(target)?, effect, Some(span_ms("exemption", span)?), reason).await
    }

    /// Removes the exemption of exactly this target and rule, and gives whether there was one.
    pub async fn remove_exemption(
        &self,
        target: impl Into<Target>,
        rule: Option<&str>,
        reason: &str,
    ) -> Result<bool, Error> {
        self.change(
            self.target(target)?,
            Effect::Exemption { rule: rule.map(str::to_owned) },
            None,
            reason,
        )
        .await
    }

    /// Forgets the usage, lockout and block of all that [`show`](Self::show) finds, and logs what that
    /// was. Controls stay. Gives whether there was anything to forget.
    pub async fn reset(
        &self,
        key: impl Into<Key>,
        rule: Option<&str>,
        reason: &str,
    ) -> Result<bool, Error> {
        log::check_texts(&self.actor, reason)?;
        let (target, (catalog, now)) = (self.target(key.into())?, self.catalog(rule).await?);
        self.refuse_ambiguous(&catalog, &target)?;
        let located = lookup::of_caller(self.store(), &catalog, &target, now).await?;
        if catalog.rules().is_empty() {
            let fault = "no running instance has published a rule; turn operator controls on, and check the prefix";
            return Err(Error::invalid(fault));
        }
        // A key that cannot be read is reset all the same.
        let before = standing::look(self.store(), &located, &[], now).await;
        let was_in_use = before.iter().any(|it| !it.as_ref().is_ok_and(|it| !it.is_in_use()));
        let erased: Vec<Standing> =
            before.into_iter().flatten().filter(Standing::is_in_use).collect();
        let what = format!("reset {} under {}", target.in_words(), or_every_rule(rule));
        self.erase(&located, &erased, &what, reason, now).await.map(|()| was_in_use)
    }

    /// As [`reset`](Self::reset), but only where the caller is locked out. Gives how it stood there.
    pub async fn unlock(
        &self,
        key: impl Into<Key>,
        rule: Option<&str>,
        reason: &str,
    ) -> Result<Vec<Standing>, Error> {
        let (target, (catalog, now)) = (self.target(key.into())?, self.catalog(rule).await?);
        self.refuse_ambiguous(&catalog, &target)?;
        let located = lookup::of_caller(self.store(), &catalog, &target, now).await?;
        self.unlock_among(
            located,
            &format!("unlock {} under {}", target.in_words(), or_every_rule(rule)),
            reason,
            now,
        )
        .await
    }

    /// Unlocks all the [`lockouts`](Self::lockouts) of one rule, and gives them.
    pub async fn unlock_all(&self, rule: &str, reason: &str) -> Result<Vec<Standing>, Error> {
        let (catalog, now) = self.catalog(Some(rule)).await?;
        let located = lookup::of_lockouts(self.store(), &catalog, now).await?;
        self.unlock_among(located, &format!("unlock everyone under {rule}"), reason, now).await
    }

    pub(super) fn store(&self) -> &dyn OperatorData {
        self.limiter.operator_data()
    }

    pub(super) fn target(&self, target: impl Into<Target>) -> Result<Target, Error> {
        match &self.scope {
            Scope::Key(name) => target.into().by_key(Some(name)),
            Scope::Unsaid | Scope::AnyKey => Ok(target.into()),
        }
    }

    pub(super) fn refuse_ambiguous(&self, catalog: &Catalog, target: &Target) -> Result<(), Error> {
        match self.scope {
            Scope::Unsaid => reach::refuse_ambiguous(catalog, target),
            Scope::Key(_) | Scope::AnyKey => Ok(()),
        }
    }

    /// The rules, or those of one name, and the store's time.
    pub(super) async fn catalog(&self, name: Option<&str>) -> Result<(Catalog, u64), Error> {
        // This instance's own rules and callers show at once, and not after its next pause.
        if let Some(controls) = self.limiter.controls() {
            controls.catch_up().await?;
            controls.publish().await?;
        }
        let now = self.store().now().await?;
        Ok((Catalog::read(self.store(), now).await?.named(name)?, now))
    }

    async fn in_force(&self, now: u64) -> Result<Vec<Record>, Error> {
        let records = record::read_all(self.store()).await?;
        Ok(records.into_iter().filter(|record| record.ends() > now).collect())
    }

    pub(super) async fn write_log(
        &self,
        now: u64,
        what: &str,
        reason: &str,
        before: &str,
    ) -> Result<(), Error> {
        log::write(self.store(), now, NewEntry { actor: &self.actor, what, reason, before }).await
    }
}
