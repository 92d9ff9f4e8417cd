//! Waiting for a turn, for the layer and for `acquire` alike.
//!
//! Only the head of a line asks the store, and only when its retry time comes.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::future::{Either, select};
use tokio::sync::watch;

use super::{
    Ruling,
    decider::Decider,
    lines::{Room, Turn},
    slots,
};
use crate::{
    model::{Check, Decision, Denial, Lockout, Outcome, PendingDecision, Source},
    store::Action,
};

pub(super) struct Waiter {
    pub(super) decider: Arc<Decider>,
    pub(super) pending: PendingDecision,
    pub(super) give_up_us: Option<u64>,
}

impl Waiter {
    /// `admitted` is a decision that has a place already.
    pub(super) async fn wait(self, mut admitted: Option<Decision>) -> Decision {
        loop {
            let decision = match admitted.take() {
                Some(decision) => decision,
                None => self.wait_for_room().await,
            };
            if !decision.is_allowed() {
                return decision;
            }
            let decision = self.wait_for_place(decision).await;
            if self.retry_pause(&decision).is_none() {
                return decision;
            }
        }
    }

    /// An admission, or the denial after which waiting cannot help.
    async fn wait_for_room(&self) -> Decision {
        let clock = &self.decider.clock;
        let Some(place) = self.decider.lines.join(&self.pending) else {
            return self.attempt().await;
        };
        loop {
            match place.turn(clock.sleep_until(self.give_up_us.unwrap_or(0))).await {
                Turn::TimedOut => return self.attempt().await,
                Turn::Alongside => {
                    let decision = self.attempt().await;
                    if self.retry_pause(&decision).is_none() {
                        return decision;
                    }
                }
                Turn::Head(mut room) => loop {
                    let mut changes = self.changes_of_controls();
                    let decision = self.attempt().await;
                    let Some(pause) = self.retry_pause(&decision) else {
                        *room = room_after(&decision);
                        return decision;
                    };
                    self.sleep_until(clock.after(pause), &mut changes).await;
                },
            }
        }
    }

    /// Waits out the decision's delay. If the caller leaves, or is blocked or banned meanwhile, the
    /// charge is refunded, and the result is the denial.
    async fn wait_for_place(&self, decision: Decision) -> Decision {
        if decision.delay().is_zero() {
            return decision;
        }
        let decider = &self.decider;
        let refund = RefundOnDrop { decider, decision: Some(&decision) };
        let (turn_us, mut changes) =
            (decider.clock.after(decision.delay()), self.changes_of_controls());
        loop {
            let mut controlled = self.pending.clone();
            if decider.apply_controls(&mut controlled) == Ruling::Ban {
                return controlled.ban();
            }
            let is_queued = |outcome: &Outcome| outcome.check.queues() && outcome.is_enforced();
            if !controlled.outcomes().iter().any(is_queued)
                || self.sleep_until(turn_us, &mut changes).await
            {
                break;
            }
        }

        let is_blockable = |check: &&Check| check.rule.lockout() != Lockout::Off;
        let blockable = self.pending.checks().filter(is_blockable);
        let blockable: PendingDecision =
            blockable.map(|check| check.clone().with_cost(0)).collect();
        if blockable.len() > 0 {
            let peeked = decider.decide(Action::Peek, blockable).await;
            // A lockout does not count, since this very charge may have started it.
            let is_blocked =
                |outcome: &Outcome| outcome.denies() && outcome.denial == Denial::Blocked;
            if peeked.outcomes().iter().any(is_blocked) || peeked.source() == Source::OutageRefuse {
                return peeked;
            }
        }
        refund.cancel();
        decision
    }

    fn changes_of_controls(&self) -> Option<watch::Receiver<()>> {
        self.decider.controls.as_ref().map(|controls| controls.changes())
    }

    /// Returns `false` if an operator's change has cut the sleep short.
    async fn sleep_until(&self, time_us: u64, changes: &mut Option<watch::Receiver<()>>) -> bool {
        let sleep = pin!(self.decider.clock.sleep_until(time_us));
        match changes {
            Some(changes) => {
                matches!(select(pin!(changes.changed()), sleep).await, Either::Right(_))
            }
            None => {
                sleep.await;
                true
            }
        }
    }

    async fn attempt(&self) -> Decision {
        let mut pending = self.pending.clone();
        limit_delay(&mut pending, self.give_up_us.map(|time| self.decider.clock.until(time)));
        slots::charge(&self.decider, pending).await
    }

    fn retry_pause(&self, decision: &Decision) -> Option<Duration> {
        retry_pause(&self.decider, decision, self.give_up_us)
    }
}

/// Keeps a charge from taking a place in a leaky bucket that is further off than `max_delay`.
pub(super) fn limit_delay(pending: &mut PendingDecision, max_delay: Option<Duration>) {
    let Some(max_delay) = max_delay else { return };
    let queues = |outcome: &&mut Outcome| outcome.check.queues() && outcome.is_enforced();
    for outcome in pending.outcomes_mut().iter_mut().filter(queues) {
        outcome.max_delay_ms = u64::try_from(max_delay.as_millis()).ok();
    }
}

/// How long to wait before another attempt, if `decision` is a denial and there is time for one.
pub(super) fn retry_pause(
    decider: &Decider,
    decision: &Decision,
    give_up_us: Option<u64>,
) -> Option<Duration> {
    let (pause, time_left) = (decision.retry_after()?, decider.clock.until(give_up_us?));
    // In a leaky bucket the whole queue must drain first, however early a place is taken.
    let drains_too_late = |outcome: &Outcome| {
        outcome.denies() && outcome.check.queues() && outcome.reset_after() > time_left
    };
    let can_succeed = pause <= time_left
        && !decision.outcomes().iter().any(drains_too_late)
        && decision.source() != Source::OutageRefuse;
    can_succeed.then_some(pause)
}

/// How many more such checks would have passed.
fn room_after(decision: &Decision) -> Room {
    let enforced = decision.outcomes().iter().filter(|outcome| outcome.is_enforced());
    Room(enforced.map(|outcome| outcome.remaining / outcome.check.cost.max(1)).min().unwrap_or(0))
}

struct RefundOnDrop<'a> {
    decider: &'a Arc<Decider>,
    decision: Option<&'a Decision>,
}

impl RefundOnDrop<'_> {
    fn cancel(mut self) {
        self.decision = None;
    }
}

impl Drop for RefundOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(decision) = self.decision {
            drop(self.decider.settle(decision, |_| Some(0)));
        }
    }
}
