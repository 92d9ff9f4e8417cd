//! A decision before it is made.

use super::{Algorithm, Check, Decision, Denial, Error, Outcome, Progress, Rules, Source, Wait};

/// The checks of one decision, each with an outcome for a store to fill in.
#[derive(Clone, Debug, Default)]
pub(crate) struct PendingDecision(Vec<Outcome>);

impl PendingDecision {
    /// A user's own list of checks. Two checks of one counter spend both their costs.
    pub(crate) fn of(checks: impl IntoIterator<Item = Check>) -> Result<Self, Error> {
        let mut checks = checks.into_iter();
        let mut pending: Self = checks.by_ref().take(Rules::MAX + 1).collect();
        Rules::check_count(pending.len().saturating_add(checks.size_hint().0))?;
        pending.check_anchors()?;
        pending.merge_shared_counters(|one, other| one.cost.saturating_add(other.cost));
        Ok(pending)
    }

    pub(crate) fn check_anchors(&self) -> Result<(), Error> {
        let is_wrong = |check: &&Check| {
            check.anchor.is_some() && check.rule.quota().algorithm() != Algorithm::FixedWindow
        };
        self.checks().find(is_wrong).map_or(Ok(()), |check| {
            Err(check.rule.refusal("only a fixed window can have an anchor"))
        })
    }

    /// Makes the checks of each counter one check, under the tighter rule and at `cost_of_both`.
    /// A store expects each counter once.
    pub(crate) fn merge_shared_counters(&mut self, cost_of_both: impl Fn(&Check, &Check) -> u64) {
        let mut index = 1;
        while let Some(later) = self.0.get(index) {
            let mut before = self.0[..index].iter();
            match before.position(|earlier| earlier.check.shares_counter(&later.check)) {
                Some(earlier) => {
                    let (later, earlier) = (self.0.remove(index).check, &mut self.0[earlier].check);
                    earlier.cost = cost_of_both(earlier, &later);
                    earlier.rule = earlier.rule.tighter(&later.rule);
                    earlier.tenant = earlier.tenant.take().or(later.tenant);
                }
                None => index += 1,
            }
        }
    }

    pub(crate) fn push(&mut self, check: Check) {
        self.0.push(Outcome::blank(check));
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn checks(&self) -> impl Iterator<Item = &Check> + Clone {
        self.0.iter().map(Outcome::check)
    }

    pub(crate) fn takes_slots(&self) -> bool {
        self.checks().any(Check::takes_slot)
    }

    pub(crate) fn outcomes(&self) -> &[Outcome] {
        &self.0
    }

    pub(crate) fn outcomes_mut(&mut self) -> &mut Vec<Outcome> {
        &mut self.0
    }

    /// Whether a store would give this the same answer as it gave `others`.
    pub(crate) fn asks_the_same_as(&self, others: &[Outcome]) -> bool {
        let is_same = |(one, other): (&Outcome, &Outcome)| {
            one.check == other.check
                && (one.slot, one.max_delay_ms) == (other.slot, other.max_delay_ms)
        };
        self.len() == others.len() && self.0.iter().zip(others).all(is_same)
    }

    /// Copies in the outcomes of `part`, which holds some of the same checks. A check that was in
    /// `asked` and is missing from `part` could not be counted, and is removed.
    pub(crate) fn absorb(&mut self, asked: &Self, part: &Self) {
        self.0.retain_mut(|outcome| {
            let is_same = |other: &&Outcome| other.check == outcome.check;
            let was_asked = asked.0.iter().any(|other| is_same(&other));
            let answer = part.0.iter().find(is_same);
            if let Some(answer) = answer {
                *outcome = answer.clone();
            }
            !was_asked || answer.is_some()
        });
    }

    /// The decision for a caller who is banned.
    pub(crate) fn ban(mut self) -> Decision {
        for outcome in &mut self.0 {
            *outcome = Outcome {
                progress: Progress::Decided,
                denial: Denial::Banned,
                ..outcome.undecided()
            };
        }
        self.decide(Source::Store, None)
    }

    /// The decision for a caller who is exempt from every rule.
    pub(crate) fn exempt(mut self) -> Decision {
        for outcome in &mut self.0 {
            (outcome.progress, outcome.wait) = (Progress::Decided, Wait::None);
            outcome.remaining = outcome.limit();
        }
        self.decide(Source::Store, None)
    }

    /// The decision that the outcomes add up to.
    pub(crate) fn decide(self, source: Source, cause: Option<Error>) -> Decision {
        Decision::new(self.0, source, cause)
    }
}

impl FromIterator<Outcome> for PendingDecision {
    fn from_iter<I: IntoIterator<Item = Outcome>>(outcomes: I) -> Self {
        // `collect` would make room for four, and most decisions have one.
        let outcomes = outcomes.into_iter();
        let mut list = Vec::with_capacity(outcomes.size_hint().0);
        list.extend(outcomes);
        Self(list)
    }
}

impl FromIterator<Check> for PendingDecision {
    fn from_iter<I: IntoIterator<Item = Check>>(checks: I) -> Self {
        checks.into_iter().map(Outcome::blank).collect()
    }
}

impl From<Vec<Outcome>> for PendingDecision {
    fn from(outcomes: Vec<Outcome>) -> Self {
        Self(outcomes)
    }
}

impl From<Outcome> for PendingDecision {
    fn from(outcome: Outcome) -> Self {
        Self(vec![outcome])
    }
}

impl From<Check> for PendingDecision {
    fn from(check: Check) -> Self {
        Outcome::blank(check).into()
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
        let merged = PendingDecision::of(checks).unwrap();
        assert!(merged.checks().eq(&[check(3, "a", 13), check(9, "b", 2)]));
    }
}
