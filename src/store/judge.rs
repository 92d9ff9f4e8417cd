//! Turns what a store read into one caller's outcomes.
//!
//! Redis decides for several callers of one counter at once and reports the usage from before.
//! Judging them one after another on the same readings gives each the answer that it would have
//! got alone.

use smallvec::SmallVec;

use super::{Action, terms::Terms, time::Moment, usage::Usage};
use crate::{
    Algorithm, Check, Outcome,
    check::Checks,
    outcome::{Fit, Outcomes, Receipt},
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

/// Decides `checks`, and adds whatever that spends to `readings`.
pub(super) fn judge(
    action: Action,
    checks: Checks,
    readings: &mut [Option<Reading>],
    moment: Moment,
) -> Outcomes {
    let passes = |reading: &Reading| reading.terms.shadow || reading.fit(moment) == Fit::Now;
    let is_charged = action == Action::Charge && readings.iter().flatten().all(passes);
    let mut outcomes = Outcomes::new();
    for (check, reading) in checks.into_iter().zip(readings) {
        if let Some(reading) = reading {
            outcomes.push(reading.conclude(check, is_charged, moment));
        }
    }
    outcomes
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

    fn conclude(&mut self, check: Check, is_charged: bool, moment: Moment) -> Outcome {
        let (terms, now, fit) = (self.terms, moment.now, self.fit(moment));
        let (mut delay_ms, mut receipt) = (0, None);
        if is_charged && fit == Fit::Now {
            if terms.cost > 0 {
                if terms.algorithm == Algorithm::LeakyBucket {
                    (_, delay_ms) = self.usage.queue();
                }
                self.spend(terms.cost, now);
            }
            let (at, (level, _)) = (self.usage.stamp(&terms, now), self.usage.queue());
            receipt = Some(Receipt { at, level, is_local: false });
        }
        let room = terms.capacity.saturating_sub(self.usage.used(&terms, now));
        let remaining = if self.locked_until > now { 0 } else { room };
        let reset_ms = moment.until(self.usage.clears_at(&terms).max(self.locked_until));
        Outcome { check, remaining, reset_ms, fit, delay_ms, receipt }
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
