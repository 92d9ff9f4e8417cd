//! A charge from its start to its decision, for the layer and for `acquire` alike.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};

use super::{
    decider::{Decider, Question, Started},
    slots,
    waiting::{Waiter, limit_delay, must_queue, retry_pause},
};
use crate::{
    model::{Decision, Outcome, PendingDecision},
    store::Action,
};

/// Most charges are decided at once or by the store's first answer, and allocate no future.
pub(crate) enum Deciding {
    Decided(Decision),
    Asking {
        question: Question,
        give_up_us: Option<u64>,
    },
    TakingSlots {
        taking: BoxFuture<'static, Decision>,
        give_up_us: Option<u64>,
    },
    /// For a place in a leaky bucket, or for room.
    Waiting(BoxFuture<'static, Decision>),
}

impl Deciding {
    /// With no `max_wait`, a denial is final, and any place in a leaky bucket will do.
    pub(super) fn start(
        decider: &Arc<Decider>,
        mut pending: PendingDecision,
        max_wait: Option<Duration>,
    ) -> Self {
        let give_up_us = max_wait.map(|max_wait| decider.clock.after(max_wait));
        if give_up_us.is_some() && must_queue(decider, &pending) {
            let waiter = Waiter { decider: decider.clone(), pending, give_up_us };
            return Self::Waiting(waiter.wait(None).boxed());
        }
        limit_delay(&mut pending, max_wait);
        if pending.takes_slots() {
            return Self::TakingSlots { taking: slots::take(decider, pending), give_up_us };
        }
        match decider.start(Action::Charge, pending) {
            Started::Decided(decision) => Self::after_first_try(decider, decision, give_up_us),
            Started::Asked(question) => Self::Asking { question, give_up_us },
        }
    }

    /// Whether it waits for time to pass, rather than for the store to answer.
    pub(crate) fn is_waiting(&self) -> bool {
        matches!(self, Self::Waiting(_))
    }

    pub(super) fn poll(&mut self, decider: &Arc<Decider>, cx: &mut Context<'_>) -> Poll<Decision> {
        loop {
            let (decision, give_up_us) = match self {
                Self::Decided(decision) => return Poll::Ready(decision.clone()),
                Self::Waiting(waiting) => return waiting.poll_unpin(cx),
                Self::Asking { question, give_up_us } => {
                    (ready!(question.poll(decider, cx)), *give_up_us)
                }
                Self::TakingSlots { taking, give_up_us } => {
                    (ready!(taking.poll_unpin(cx)), *give_up_us)
                }
            };
            match Self::after_first_try(decider, decision, give_up_us) {
                Self::Decided(decision) => return Poll::Ready(decision),
                next => *self = next,
            }
        }
    }

    fn after_first_try(
        decider: &Arc<Decider>,
        decision: Decision,
        give_up_us: Option<u64>,
    ) -> Self {
        let has_place = decision.is_allowed() && !decision.delay().is_zero();
        if !has_place && retry_pause(decider, &decision, give_up_us).is_none() {
            return Self::Decided(decision);
        }
        let mut pending: PendingDecision =
            decision.outcomes().iter().map(Outcome::undecided).collect();
        // Each attempt applies the controls of its own time.
        for Outcome { check, .. } in pending.outcomes_mut() {
            check.rule = check.rule.original().clone();
        }
        let waiter = Waiter { decider: decider.clone(), pending, give_up_us };
        Self::Waiting(waiter.wait(has_place.then_some(decision)).boxed())
    }
}
