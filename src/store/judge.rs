//! Turns what a store read into one caller's outcomes.
//!
//! Redis decides for several callers of one counter at once and reports the usage from before.
//! Judging them one after another on the same readings gives each the answer that it would have
//! got alone.

use smallvec::SmallVec;

use super::{Action, terms::Terms, time::Moment, usage::Usage};
use crate::{
    Algorithm, Outcome,
    draft::Draft,
    outcome::{Fit, Receipt},
};

/// One for each check of a decision; `None` for a shadow rule that could not be read.
pub(super) type Readings = SmallVec<[Option<Reading>; 1]>;

#[derive(Clone, Copy, Debug)]
pub(super) struct Reading {
    pub(super) terms: Terms,
    pub(super) usage: Usage,
    /// The end of a lockout or block.
    pub(super) locked_until: u64,
}

/// Fills in the outcomes of `draft`, and adds whatever that spends to `readings`.
pub(super) fn judge(
    action: Action,
    draft: &mut Draft,
    readings: &mut [Option<Reading>],
    moment: Moment,
) {
    let passes = |reading: &Reading| reading.terms.shadow || reading.fit(moment) == Fit::Now;
    let is_charged = action == Action::Charge && readings.iter().flatten().all(passes);
    for (index, reading) in readings.iter_mut().enumerate().rev() {
        match reading {
            Some(reading) => reading.conclude(&mut draft.outcomes_mut()[index], is_charged, moment),
            None => drop(draft.outcomes_mut().remove(index)),
        }
    }
}

impl Reading {
    fn fit(&self, moment: Moment) -> Fit {
        let Self { terms, usage, locked_until } = self;
        if terms.cost > terms.capacity {
            return Fit::Never;
        }
        let is_full = usage.used(terms, moment.now).saturating_add(terms.cost) > terms.capacity;
        let wait = if is_full { moment.until(usage.fits_at(terms, moment.now)).max(1) } else { 0 };
        match wait.max(moment.until(*locked_until)) {
            0 => Fit::Now,
            wait => Fit::AfterMs(wait),
        }
    }

    fn conclude(&mut self, outcome: &mut Outcome, is_charged: bool, moment: Moment) {
        let (terms, now, fit) = (self.terms, moment.now, self.fit(moment));

        if is_charged && fit == Fit::Now {
            if terms.cost > 0 {
                if terms.algorithm == Algorithm::LeakyBucket {
                    (_, outcome.delay_ms) = self.usage.queue();
                }
                self.spend(terms.cost, now);
            }
            let (at, (level, _)) = (self.usage.stamp(&terms, now), self.usage.queue());
            outcome.receipt = Some(Receipt { at, level, is_local: false });
        }
        let room = terms.capacity.saturating_sub(self.usage.used(&terms, now));
        outcome.remaining = if self.locked_until > now { 0 } else { room };
        outcome.reset_ms = moment.until(self.usage.clears_at(&terms).max(self.locked_until));
        outcome.fit = fit;
    }

    fn spend(&mut self, amount: u64, now: u64) {
        self.usage.add(&self.terms, now, amount);
        if let Some(lockout @ 1..) = self.terms.lockout
            && self.usage.used(&self.terms, now) >= self.terms.capacity
        {
            self.locked_until = now + lockout;
        }
    }
}
