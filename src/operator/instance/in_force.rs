//! The bans and overrides that an instance holds in memory.

use std::collections::BTreeSet;

use foldhash::HashMap;
use ipnet::IpNet;

use crate::model::{Check, Key};
use crate::operator::{
    Control, Effect,
    target::{Kind, addresses},
};

/// Each control comes with its end, in milliseconds since the Unix epoch.
#[derive(Default)]
pub(crate) struct InForce {
    /// By the spelling that the key has as a part of another.
    banned_callers: HashMap<Box<str>, u64>,
    banned_ranges: HashMap<IpNet, u64>,
    /// The prefix lengths in `banned_ranges`.
    range_lengths: BTreeSet<u8>,
    overrides: HashMap<Key, Vec<Override>>,
}

struct Override {
    rule: String,
    count: u64,
    ends: u64,
}

impl InForce {
    pub(crate) fn is_empty(&self) -> bool {
        self.banned_callers.is_empty() && self.banned_ranges.is_empty() && self.overrides.is_empty()
    }

    /// Replaces any earlier control for the same target and rule.
    pub(crate) fn set(&mut self, control: &Control) {
        let ends = control.ends_ms();
        match (&control.effect, &control.target.0) {
            (Effect::Ban, Kind::Caller(key)) => {
                self.banned_callers.insert(key.flat().text().into(), ends);
            }
            (Effect::Ban, Kind::Range(range)) => {
                self.banned_ranges.insert(*range, ends);
                self.range_lengths.insert(range.prefix_len());
            }
            (Effect::Override { rule, count }, _) => {
                let Some(key) = control.target.key() else { return };
                let overrides = self.overrides.entry(key).or_default();
                overrides.retain(|old| old.rule != *rule);
                overrides.push(Override { rule: rule.clone(), count: *count, ends });
            }
        }
    }

    pub(crate) fn drop_ended(&mut self, now: u64) {
        self.banned_callers.retain(|_, ends| *ends > now);
        self.banned_ranges.retain(|_, ends| *ends > now);
        self.range_lengths = self.banned_ranges.keys().map(IpNet::prefix_len).collect();
        self.overrides.retain(|_, overrides| {
            overrides.retain(|it| it.ends > now);
            !overrides.is_empty()
        });
    }

    /// `now` is called only if a control matches.
    pub(crate) fn bans(&self, key: &Key, now: impl Fn() -> u64) -> bool {
        let is_live = |ends: Option<&u64>| ends.is_some_and(|ends| *ends > now());
        let is_in_range = |own: IpNet| {
            let lengths = self.range_lengths.range(..=own.prefix_len());
            let mut ranges = lengths.filter_map(|length| IpNet::new(own.addr(), *length).ok());
            ranges.any(|range| is_live(self.banned_ranges.get(&range.trunc())))
        };
        key.any_part(|part| {
            is_live(self.banned_callers.get(part))
                || !self.banned_ranges.is_empty() && addresses(part).is_some_and(is_in_range)
        })
    }

    pub(crate) fn apply_override(&self, check: &mut Check, now: impl Fn() -> u64) {
        let Some(overrides) = self.overrides.get(&check.key) else { return };
        let found = overrides.iter().find(|it| it.rule == check.rule.name() && it.ends > now());
        if let Some(Ok(rule)) = found.map(|it| check.rule.overridden(it.count)) {
            check.rule = rule;
        }
    }
}
