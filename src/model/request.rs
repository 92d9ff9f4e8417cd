//! The checks that are decided together. This is not an HTTP request.

use std::ops::{Deref, DerefMut};

use super::{Algorithm, Check, Decision, Denial, Error, Outcome, Rules, Source, Wait};

/// The checks of one decision. A store answers it with an [`Outcome`] for each.
#[derive(Clone, Debug, Default)]
pub(crate) struct Request(Vec<Check>);

impl Request {
    pub(crate) fn with_capacity(checks: usize) -> Self {
        Self(Vec::with_capacity(checks))
    }

    /// A user's own list of checks, which may be empty. Two checks of one counter spend both their costs.
    pub(crate) fn of(checks: impl IntoIterator<Item = Check>) -> Result<Self, Error> {
        let mut request = Self::unmerged(checks)?;
        request.merge_shared_counters(|one, other| one.cost.saturating_add(other.cost));
        Ok(request)
    }

    /// As [`of`](Self::of), but checks of one counter stay apart.
    pub(crate) fn unmerged(checks: impl IntoIterator<Item = Check>) -> Result<Self, Error> {
        let mut checks = checks.into_iter();
        let mut request: Self =
            checks.by_ref().take(Rules::MAX + 1).map(Check::without_limiter_fields).collect();
        request.add_twins();
        if !request.is_empty() {
            Rules::check_count(request.len().saturating_add(checks.size_hint().0))?;
        }
        request.check_anchors()?;
        Ok(request)
    }

    /// Adds a check for each [twin](super::Key::twins) of a key, and gives whether there were any.
    pub(crate) fn add_twins(&mut self) -> bool {
        let mut twins = Vec::new();
        for check in self.iter_mut().filter(|check| !check.key.twins().is_empty()) {
            for key in check.key.replace_twins(Vec::new()) {
                let Check { counter_hash, key, .. } = Check::new(&check.rule, key);
                twins.push(Check { counter_hash, key, ..check.clone() });
            }
        }
        let has_twins = !twins.is_empty();
        self.append(&mut twins);
        has_twins
    }

    pub(crate) fn check_anchors(&self) -> Result<(), Error> {
        let is_wrong = |check: &&Check| {
            check.anchor.is_some() && check.rule.quota().algorithm() != Algorithm::FixedWindow
        };
        match self.iter().find(is_wrong) {
            Some(check) => Err(check.rule.refusal("only a fixed window can have an anchor")),
            None => Ok(()),
        }
    }

    /// Makes the checks of each counter one check, under the tighter rule and at `cost_of_both`.
    /// A store expects each counter once.
    pub(crate) fn merge_shared_counters(&mut self, cost_of_both: impl Fn(&Check, &Check) -> u64) {
        let mut index = 1;
        while let Some(later) = self.get(index) {
            match self[..index].iter().position(|earlier| earlier.shares_counter(later)) {
                Some(earlier) => {
                    let later = self.remove(index);
                    let earlier = &mut self[earlier];
                    earlier.cost = cost_of_both(earlier, &later);
                    earlier.rule = earlier.rule.tighter(&later.rule);
                    earlier.tenant = earlier.tenant.take().or(later.tenant);
                }
                None => index += 1,
            }
        }
    }

    /// A hash that is equal for requests under the same rules, whatever their keys, costs and
    /// order.
    pub(crate) fn rule_set(&self) -> u64 {
        self.iter().map(|check| check.rule.counter_hash()).fold(0, u64::wrapping_add)
    }

    pub(crate) fn takes_slots(&self) -> bool {
        self.iter().any(Check::takes_slot)
    }

    /// Whether a store would give this the same answer as it gave `others`.
    pub(crate) fn asks_the_same_as<'a>(
        &self,
        others: impl ExactSizeIterator<Item = &'a Check>,
    ) -> bool {
        let is_same = |(one, other): (&Check, &Check)| {
            one == other && one.slot == other.slot && one.max_delay_ms == other.max_delay_ms
        };
        self.len() == others.len() && self.iter().zip(others).all(is_same)
    }

    /// The decision for a caller who is banned.
    pub(crate) fn ban(self) -> Decision {
        let banned =
            |check| Outcome { denial: Denial::Banned, ..Outcome::uncounted(check, Wait::Forever) };
        Decision::new(self.into_iter().map(banned).collect(), Source::Store, None)
    }

    /// The decision for a caller who is exempt from every rule.
    pub(crate) fn exempt(self) -> Decision {
        let exempt = |check: Check| Outcome {
            remaining: check.rule.quota().capacity(),
            ..Outcome::uncounted(check, Wait::None)
        };
        Decision::new(self.into_iter().map(exempt).collect(), Source::Store, None)
    }
}

impl Deref for Request {
    type Target = Vec<Check>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Request {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl IntoIterator for Request {
    type Item = Check;
    type IntoIter = std::vec::IntoIter<Check>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl FromIterator<Check> for Request {
    fn from_iter<I: IntoIterator<Item = Check>>(checks: I) -> Self {
        // `collect` would make room for four, and most requests have one.
        let checks = checks.into_iter();
        let mut request = Self::with_capacity(checks.size_hint().0);
        request.extend(checks);
        request
    }
}

impl From<Check> for Request {
    fn from(check: Check) -> Self {
        Self(vec![check])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Quota, Rule};

    #[test]
    fn checks_of_one_counter_become_one_under_the_tighter_rule_in_the_first_ones_place() {
        let check = |count, key, cost| {
            Check::new(Rule::new("api", Quota::per_hour(count)), key).with_cost(cost)
        };
        let checks = [check(9, "a", 1), check(9, "b", 2), check(3, "a", 4), check(7, "a", 8)];
        let merged = Request::of(checks).unwrap();
        assert!(merged.iter().eq(&[check(3, "a", 13), check(9, "b", 2)]));
    }
}
