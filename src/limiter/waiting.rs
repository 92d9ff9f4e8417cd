//! Waiting for a turn, for the layer and for `acquire` alike.
//!
//! Only the head of a line asks the store, and only when its retry time comes.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};

use super::{
    Parts,
    decider::{Attempt, Decider},
    lines::{Room, Turn},
};
use crate::{
    model::{Check, Decision, Denial, Lockout, Outcome, PendingDecision, Source},
    store::Action,
};

/// A charge that waits for its place in a leaky bucket, and for room if there is time.
pub(crate) struct Acquiring(Stage);

enum Stage {
    /// Most charges end here, with no waiting.
    FirstAttempt {
        attempt: Attempt,
        give_up_us: Option<u64>,
    },
    Waiting(BoxFuture<'static, Decision>),
}

impl Acquiring {
    /// With no `max_wait`, a denial is final, and any place in a leaky bucket will do.
    ///
    /// The result is the decision if that is known at once, and otherwise what to poll for it.
    #[expect(clippy::result_large_err, reason = "a box would cost each request an allocation")]
    pub(super) fn start(
        parts: &Arc<Parts>,
        pending: PendingDecision,
        max_wait: Option<Duration>,
    ) -> Result<Decision, Self> {
        let give_up_us = max_wait.map(|max_wait| parts.decider.clock.after(max_wait));
        if give_up_us.is_some() && parts.lines.has_line(&pending) {
            let waiter = Waiter { parts: parts.clone(), pending, give_up_us };
            return Err(Self(Stage::Waiting(waiter.wait(None).boxed())));
        }
        match attempt(parts, pending, max_wait) {
            Attempt::Decided(decision) => Self::after_first_attempt(parts, decision, give_up_us),
            attempt => Err(Self(Stage::FirstAttempt { attempt, give_up_us })),
        }
    }

    /// Whether it waits for time to pass, rather than for the store to answer.
    pub(crate) fn is_waiting(&self) -> bool {
        matches!(self.0, Stage::Waiting(_))
    }

    pub(super) fn poll(&mut self, parts: &Arc<Parts>, cx: &mut Context<'_>) -> Poll<Decision> {
        let (decision, give_up_us) = match &mut self.0 {
            Stage::Waiting(waiting) => return waiting.poll_unpin(cx),
            Stage::FirstAttempt { attempt, give_up_us } => {
                (ready!(attempt.poll(&parts.decider, cx)), *give_up_us)
            }
        };
        match Self::after_first_attempt(parts, decision, give_up_us) {
            Ok(decision) => Poll::Ready(decision),
            Err(waiting) => {
                *self = waiting;
                self.poll(parts, cx)
            }
        }
    }

    #[expect(clippy::result_large_err, reason = "a box would cost each request an allocation")]
    fn after_first_attempt(
        parts: &Arc<Parts>,
        decision: Decision,
        give_up_us: Option<u64>,
    ) -> Result<Decision, Self> {
        let has_place = decision.is_allowed() && !decision.delay().is_zero();
        if !has_place && retry_pause(&parts.decider, &decision, give_up_us).is_none() {
            return Ok(decision);
        }
        let pending = decision.outcomes().iter().map(Outcome::undecided).collect();
        let waiter = Waiter { parts: parts.clone(), pending, give_up_us };
        Err(Self(Stage::Waiting(waiter.wait(has_place.then_some(decision)).boxed())))
    }
}

struct Waiter {
    parts: Arc<Parts>,
    pending: PendingDecision,
    give_up_us: Option<u64>,
}

impl Waiter {
    /// `admitted` is a decision that has a place already.
    async fn wait(self, mut admitted: Option<Decision>) -> Decision {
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
        let clock = &self.parts.decider.clock;
        let Some(place) = self.parts.lines.join(&self.pending) else { return self.attempt().await };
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
                    let decision = self.attempt().await;
                    let Some(pause) = self.retry_pause(&decision) else {
                        *room = room_after(&decision);
                        return decision;
                    };
                    clock.sleep_until(clock.after(pause)).await;
                },
            }
        }
    }

    /// Waits out the decision's delay. If the caller leaves or is blocked meanwhile, the charge is
    /// refunded; for a block, the result is its denial.
    async fn wait_for_place(&self, decision: Decision) -> Decision {
        if decision.delay().is_zero() {
            return decision;
        }
        let decider = &self.parts.decider;
        let refund = RefundOnDrop { decider, decision: Some(&decision) };
        decider.clock.sleep_until(decider.clock.after(decision.delay())).await;

        let is_blockable = |check: &&Check| check.rule.lockout() != Lockout::Off;
        let blockable = self.pending.checks().filter(is_blockable);
        let blockable: PendingDecision =
            blockable.map(|check| check.clone().with_cost(0)).collect();
        if blockable.len() > 0 {
            let peeked = decider.start(Action::Peek, blockable).finish(decider).await;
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

    async fn attempt(&self) -> Decision {
        let decider = &self.parts.decider;
        let time_left = self.give_up_us.map(|time| decider.clock.until(time));
        attempt(&self.parts, self.pending.clone(), time_left).finish(decider).await
    }

    fn retry_pause(&self, decision: &Decision) -> Option<Duration> {
        retry_pause(&self.parts.decider, decision, self.give_up_us)
    }
}

/// Starts a charge that takes no place in a leaky bucket further off than `max_delay`.
fn attempt(parts: &Parts, mut pending: PendingDecision, max_delay: Option<Duration>) -> Attempt {
    if let Some(max_delay) = max_delay {
        let queues = |outcome: &&mut Outcome| outcome.check.queues() && outcome.is_enforced();
        for outcome in pending.outcomes_mut().iter_mut().filter(queues) {
            outcome.max_delay_ms = u64::try_from(max_delay.as_millis()).ok();
        }
    }
    parts.start_charge(pending)
}

/// How long to wait before another attempt, if `decision` is a denial and there is time for one.
fn retry_pause(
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
