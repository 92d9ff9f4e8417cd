//! Local limiting: counters in this process that go on from what Redis last said.

use std::{
    num::NonZeroUsize,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use parking_lot::{Mutex, MutexGuard};

use super::{
    Action,
    debts::{Debts, Repayment},
    last_seen::{LastSeen, Origin},
    memory::Counters,
    time::Moment,
};
use crate::{
    clock::Clock,
    model::{Check, CountedIn, Outcome, PendingDecision, Progress},
};

pub(crate) struct LocalStore {
    clock: Clock,
    last_seen: Arc<LastSeen>,
    state: Mutex<State>,
    /// Saves healthy checks from taking the lock.
    has_debts: AtomicBool,
}

struct State {
    counters: Counters,
    debts: Debts,
}

impl LocalStore {
    /// Each quota is divided by `instances`.
    pub(crate) fn new(
        clock: Clock,
        last_seen: Arc<LastSeen>,
        max_keys: NonZeroUsize,
        instances: u64,
    ) -> Self {
        let (counters, debts) =
            (Counters::new(max_keys, instances), Debts::new(max_keys.get().div_ceil(2)));
        Self {
            clock,
            last_seen,
            state: Mutex::new(State { counters, debts }),
            has_debts: false.into(),
        }
    }

    /// Charges or peeks. A charge that Redis is known not to have run becomes a debt.
    pub(crate) fn decide(&self, action: Action, asked: &PendingDecision) -> PendingDecision {
        let (mut state, moment) = self.lock();
        asked.outcomes().iter().for_each(|outcome| self.catch_up(&mut state, outcome, moment.now));
        let read = |outcome| state.counters.read(outcome, moment.now).usage;
        let usages_before: Vec<_> = asked.outcomes().iter().map(read).collect();

        let mut decided = asked.clone();
        state.counters.run(action, &mut decided, moment);

        for ((outcome, asked), before) in
            decided.outcomes_mut().iter_mut().zip(asked.outcomes()).zip(usages_before)
        {
            let locked_until = self.keep_copy(&mut state, outcome, moment.now);
            // Every instance would see the same threshold crossed.
            outcome.added = (0, 0);
            let Some(receipt) = &mut outcome.receipt else { continue };
            // A slot is not a debt: its next renewal takes it in Redis.
            let is_owed = asked.progress == Progress::NotRun && !asked.check.takes_slot();
            receipt.counted_in = if is_owed { CountedIn::LocalAndOwed } else { CountedIn::Local };
            if is_owed {
                state.debts.add(&asked.check, &before, locked_until, moment.now);
                self.has_debts.store(true, Ordering::Relaxed);
            }
        }
        decided
    }

    /// Changes one counter. Returns whether that is all, and Redis need not hear of it.
    pub(crate) fn adjust(&self, action: Action, target: &Outcome) -> bool {
        let (mut state, moment) = self.lock();
        self.catch_up(&mut state, target, moment.now);
        let before = state.counters.read(target, moment.now).usage;
        state.counters.run(action, &mut target.clone().into(), moment);
        let locked_until = self.keep_copy(&mut state, target, moment.now);
        match action {
            _ if target.check.takes_slot() => false,
            Action::Debit => {
                state.debts.add(&target.check, &before, locked_until, moment.now);
                self.has_debts.store(true, Ordering::Relaxed);
                true
            }
            Action::Refund(receipt) if receipt.counted_in == CountedIn::LocalAndOwed => {
                state.debts.refund(target, receipt, locked_until, moment.now)
            }
            Action::Refund(_) => true,
            Action::Reset => {
                state.debts.forget(target.check.counter_hash);
                false
            }
            Action::BlockMs(_) | Action::Charge | Action::Peek => false,
        }
    }

    pub(crate) fn has_debts(&self) -> bool {
        self.has_debts.load(Ordering::Relaxed)
    }

    /// Starts to repay any debt on the counter of `check`.
    pub(crate) fn start_repayment(&self, check: &Check) -> Option<Repayment> {
        let (mut state, moment) = self.lock();
        state.debts.start(check.counter_hash, moment.now)
    }

    /// Starts to repay up to `most` of the debts that `is_due` picks.
    pub(crate) fn start_repayments(
        &self,
        most: usize,
        is_due: impl Fn(&Check) -> bool,
    ) -> Vec<Repayment> {
        let (mut state, moment) = self.lock();
        let due = state.debts.checks().filter(|check| is_due(check));
        let due: Vec<u64> = due.map(|check| check.counter_hash).collect();
        let started = due.into_iter().filter_map(|hash| state.debts.start(hash, moment.now));
        let started = started.take(most).collect();
        self.has_debts.store(!state.debts.is_empty(), Ordering::Relaxed);
        started
    }

    pub(crate) fn finish_repayment(&self, repayment: &Repayment, may_have_run: bool) {
        let (mut state, moment) = self.lock();
        state.debts.finish(repayment, may_have_run, moment.now);
        self.has_debts.store(!state.debts.is_empty(), Ordering::Relaxed);
    }

    /// Local counters run on Redis's clock, as far as this instance knows it.
    fn lock(&self) -> (MutexGuard<'_, State>, Moment) {
        let mut state = self.state.lock();
        let moment = state.counters.advance_to(self.last_seen.redis_time(self.clock.now_ms()));
        (state, moment)
    }

    /// Replaces the local counter if Redis has spoken since, or restores it if it was pushed out.
    fn catch_up(&self, state: &mut State, target: &Outcome, now: u64) {
        let Some(seen) = self.last_seen.take_up(target.check.counter_hash) else { return };
        if seen.origin == Origin::Redis {
            let owed = state.debts.owed(target.check.counter_hash, now);
            state.counters.resume(target, &seen, owed, now);
        } else if !state.counters.contains(&target.check) {
            state.counters.resume(target, &seen, 0, now);
        }
    }

    /// Returns the end of the counter's lockout.
    fn keep_copy(&self, state: &mut State, target: &Outcome, now: u64) -> u64 {
        let reading = state.counters.read(target, now);
        self.last_seen.record_local(target.check.counter_hash, &reading, now);
        reading.lock.locked_until
    }
}
