//! A ban or an override, and its record in the store.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

use super::{Operator, Target};
use crate::{
    model::Error,
    store::operator_data::{CONTROLS, Change, OperatorData},
};

const PAGE: usize = 1_000;

/// A ban or an override.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Control {
    /// Whom it is for.
    pub target: Target,
    /// What it does.
    pub effect: Effect,
    /// When it ends.
    pub until: SystemTime,
    /// Who set it.
    pub actor: String,
    /// Why.
    pub reason: String,
}

/// What a [`Control`] does.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effect {
    /// Every request is refused.
    Ban,
    /// One rule has another count.
    #[non_exhaustive]
    Override {
        /// The rule's name.
        rule: String,
        /// The count in place of the rule's own.
        count: u64,
    },
}

pub(super) fn time_at(millis: u64) -> SystemTime {
    UNIX_EPOCH.checked_add(Duration::from_millis(millis)).unwrap_or(UNIX_EPOCH)
}

impl Control {
    pub(super) fn ends_ms(&self) -> u64 {
        self.until.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
    }

    /// A later control of the same name replaces this one.
    pub(super) fn name(&self) -> String {
        match &self.effect {
            Effect::Ban => self.target.to_string(),
            Effect::Override { rule, .. } => format!("{} {rule}", self.target),
        }
    }

    pub(super) fn to_change(&self, now: u64) -> Change {
        Change { now, name: self.name(), record: self.record(), ends: self.ends_ms() }
    }

    fn record(&self) -> String {
        let Self { target, actor, reason, .. } = self;
        let (kind, rule, count) = match &self.effect {
            Effect::Ban => ("ban", None, None),
            Effect::Override { rule, count } => ("override", Some(rule), Some(count)),
        };
        json!([kind, target.to_string(), self.ends_ms(), actor, reason, rule, count]).to_string()
    }

    /// `None` for a kind of record that only a later release knows.
    fn from_record(record: &str) -> Option<Self> {
        let fields: Value = serde_json::from_str(record).ok()?;
        let text = |index: usize| fields[index].as_str().map(str::to_owned);
        let effect = match fields[0].as_str()? {
            "ban" => Effect::Ban,
            "override" => Effect::Override { rule: text(5)?, count: fields[6].as_u64()? },
            _ => return None,
        };
        let (target, until) = (text(1)?.parse().ok()?, time_at(fields[2].as_u64()?));
        Some(Self { target, effect, until, actor: text(3)?, reason: text(4)? })
    }
}

/// Hands `take` the records from the number `next` on, a page at a time, and moves `next` past them.
/// A lifted control comes as one that has ended.
pub(super) async fn read_changes(
    operator_data: &dyn OperatorData,
    next: &mut u64,
    mut take: impl FnMut(Vec<Control>),
) -> Result<(), Error> {
    loop {
        let page = operator_data.read(CONTROLS, *next, PAGE).await?;
        let Some((_, newest)) = page.last() else { return Ok(()) };
        *next = newest + 1;
        take(page.iter().filter_map(|(record, _)| Control::from_record(record)).collect());
        if page.len() < PAGE {
            return Ok(());
        }
    }
}

impl Operator {
    /// The bans and overrides in force, oldest first.
    pub async fn controls(&self) -> Result<Vec<Control>, Error> {
        let (now, mut controls) = (self.operator_data().now().await?, Vec::new());
        read_changes(self.operator_data(), &mut 0, |page| controls.extend(page)).await?;
        controls.retain(|control| control.ends_ms() > now);
        Ok(controls)
    }

    /// Sets a control, or with no span lifts it. Gives whether it was in force before.
    pub(super) async fn change(
        &self,
        target: Target,
        effect: Effect,
        span_ms: Option<u64>,
        reason: &str,
    ) -> Result<bool, Error> {
        self.check_texts(reason)?;
        let now = self.operator_data().now().await?;
        let ends = span_ms.map_or(0, |span| now + span);
        let span = span_ms.map(|span| humantime::format_duration(Duration::from_millis(span)));
        let what = match (&effect, span) {
            (Effect::Ban, Some(span)) => format!("ban {target} for {span}"),
            (Effect::Ban, None) => format!("unban {target}"),
            (Effect::Override { rule, count }, Some(span)) => {
                format!("override {target} under {rule} to {count} for {span}")
            }
            (Effect::Override { rule, .. }, None) => {
                format!("remove the override of {target} under {rule}")
            }
        };
        let (actor, until) = (self.actor.clone(), time_at(ends));
        let control = Control { target, effect, until, actor, reason: reason.to_owned() };
        let was_in_force = self.operator_data().change(control.to_change(now)).await?;
        if was_in_force || ends > 0 {
            self.write_log(now, &what, reason).await?;
        }
        if let Some(controls) = self.limiter.controls() {
            controls.catch_up().await?;
        }
        Ok(was_in_force)
    }
}
