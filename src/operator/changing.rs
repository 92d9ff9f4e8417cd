//! How an [`Operator`] sets or lifts a control.

use std::time::Duration;

use super::{
    Control, Effect, Operator, Target,
    lookup::{self, Located},
};
use crate::{
    controls::{
        control::time_at,
        log,
        record::{self, Record},
        relation,
    },
    model::{Error, Quota, Rule},
};

impl Operator {
    /// Sets a control, or with no span lifts it. Gives whether one of its name was in force before.
    pub(super) async fn change(
        &self,
        target: Target,
        effect: Effect,
        span_ms: Option<u64>,
        reason: &str,
    ) -> Result<bool, Error> {
        log::check_texts(&self.actor, reason)?;
        let is_for_addresses = matches!(effect, Effect::Ban | Effect::Exemption { .. });
        let target = if is_for_addresses { target.widened() } else { target };
        let periods =
            if span_ms.is_some() { self.periods_for(&target, &effect).await? } else { Vec::new() };
        let now = self.store().now().await?;
        let (actor, until) = (self.actor.clone(), time_at(span_ms.map_or(0, |span| now + span)));
        let control = Control { target, effect, until, actor, reason: reason.to_owned() };
        let what = match span_ms.map(Duration::from_millis) {
            Some(span) => format!("{} for {}", control.setting(), humantime::format_duration(span)),
            None => control.lifting(),
        };
        let replaced =
            record::write(self.store(), &Record::new(control, periods, now), now).await?;
        if replaced.is_some() || span_ms.is_some() {
            let before = replaced.as_ref().map(|old| {
                format!(
                    "{} until {}, by {}",
                    old.setting(),
                    humantime::format_rfc3339_seconds(old.until),
                    old.actor
                )
            });
            self.write_log(now, &what, reason, &before.unwrap_or_default()).await?;
        }
        if let Some(controls) = self.limiter.controls() {
            controls.catch_up().await?;
        }
        Ok(replaced.is_some())
    }

    /// Makes sure that the effect suits its target and rule. For an override, gives the periods that it is for.
    async fn periods_for(&self, target: &Target, effect: &Effect) -> Result<Vec<u64>, Error> {
        let (name, count) = match effect {
            Effect::Ban => (None, None),
            Effect::Exemption { rule } => (rule.as_deref(), None),
            Effect::Pause { rule } => (Some(&**rule), None),
            Effect::Override { rule, count } | Effect::Extra { rule, count } => {
                (Some(&**rule), Some(*count))
            }
        };
        let ((catalog, now), mut periods) = (self.catalog(name).await?, Vec::new());
        let (Some(count), Some(key)) = (count, target.key()) else {
            return self.refuse_ambiguous(&catalog, target).map(|()| periods);
        };
        // An override is for a counter, so it is stored with no key's name.
        let (named, mut parts) =
            (self.target(key.clone())?, catalog.0.iter().flat_map(|it| it.listed.shape.parts()));
        if !parts.any(|part| relation::is_named(part, &named)) {
            return Err(Error::invalid(format_args!(
                "the rule has no key such as {}",
                named.in_words()
            )));
        }
        // That is the caller's own plan if it is known, and otherwise every plan.
        let located = lookup::of_caller(self.store(), &catalog, target, now).await?;
        let is_own = |it: &&Located| it.check.key == key && it.has_profile;
        let mut rules: Vec<Rule> =
            located.iter().filter(is_own).map(|it| it.check.rule.clone()).collect();
        if rules.is_empty() {
            rules = catalog.rules();
        }
        let cost = catalog.0.iter().map(|entry| entry.listed.cost).min().unwrap_or(1);
        for rule in rules {
            let own = if matches!(effect, Effect::Extra { .. }) { rule.quota().count() } else { 0 };
            let quota = rule
                .overridden(own.saturating_add(count).min(count.max(Quota::MAX_COUNT)))?
                .quota();
            if (1..cost).contains(&quota.capacity()) {
                return Err(rule.refusal(&format!(
                    "a request costs {cost}, which can never fit {quota}; raise the count, or to deny all, give 0"
                )));
            }
            periods.push(rule.quota().period_ms());
        }
        periods.sort_unstable();
        periods.dedup();
        Ok(periods)
    }
}
