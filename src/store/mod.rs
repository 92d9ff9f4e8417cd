//! Where counts live: one interface, with Redis and memory behind it.

mod flow;
mod judge;
pub(crate) mod ledger;
pub(crate) mod memory;
pub(crate) mod operator_data;
pub(crate) mod redis;
mod state;
mod time;

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{sync::oneshot, time::Instant};

use crate::model::{Error, ErrorKind, Lock, PendingDecision, Progress, Receipt};

pub(crate) trait CounterStore: Send + Sync {
    /// Starts `action` at once, whether or not the reply is polled. The reply comes by the
    /// deadline. Dropping it withdraws a charge or peek that has not been sent yet; any other
    /// action goes ahead.
    fn submit(&self, action: Action, pending: PendingDecision) -> Reply {
        self.submit_at(Instant::now(), action, pending)
    }

    /// The same, for a caller that has just read the clock.
    fn submit_at(&self, now: Instant, action: Action, pending: PendingDecision) -> Reply;

    /// Makes sure that the store can count.
    fn verify(&self) -> BoxFuture<'_, Result<(), Error>>;

    /// Whether all of the store can count at this moment.
    fn health(&self) -> BoxFuture<'_, Result<(), Error>>;
}

/// What a store is asked to do. `Charge` and `Peek` take several checks and fill in their
/// outcomes; the others take one check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Spend every cost if all of them fit.
    Charge,
    Peek,
    /// Spend the cost even if it does not fit. For a slot, this renews it.
    Debit,
    /// Take the cost off the charge with this receipt. For a slot, this releases it.
    Refund(Receipt),
    Reset,
    BlockMs(u64),
    /// A debit or a block that comes late: spend the cost as of the time `at`, and make any
    /// lockout and block last at least as long as `lock` says.
    Repay {
        at: u64,
        lock: Lock,
    },
}

impl Action {
    pub(crate) fn is_decision(self) -> bool {
        matches!(self, Self::Charge | Self::Peek)
    }
}

/// A store's answer, now or later.
pub(crate) enum Reply {
    /// `None` once it has been taken.
    Ready(Option<Answer>),
    Queued(QueuedAnswer),
}

/// An answer that is still to come, with how much of its deadline was left.
pub(crate) struct QueuedAnswer(oneshot::Receiver<(Answer, Duration)>);

pub(crate) type Answer = Result<PendingDecision, Failure>;

/// Hands the checks back, for the outage policy. On a sharded Redis, some may have been decided.
pub(crate) struct Failure {
    pub(crate) error: Error,
    pub(crate) pending: PendingDecision,
    /// For charges that timed out in flight: Redis's answers, which may still come.
    pub(crate) late: Vec<QueuedAnswer>,
}

impl Failure {
    pub(crate) fn new(error: Error, pending: PendingDecision) -> Self {
        Self { error, pending, late: Vec::new() }
    }

    /// For checks that were on their way in a task that was lost.
    pub(crate) fn unknown(error: Error, mut pending: PendingDecision) -> Self {
        pending
            .outcomes_mut()
            .iter_mut()
            .for_each(|outcome| outcome.progress = Progress::MayHaveRun);
        Self::new(error, pending)
    }
}

fn runtime_ended() -> Error {
    Error::new(ErrorKind::Connection, "no tokio runtime is running to talk to Redis")
}

impl Future for QueuedAnswer {
    type Output = (Answer, Duration);

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        // Every job answers, at the latest when it is dropped.
        let lost = |_| (Err(Failure::new(runtime_ended(), Default::default())), Duration::ZERO);
        Pin::new(&mut self.0).poll(cx).map(|answer| answer.unwrap_or_else(lost))
    }
}

impl Future for Reply {
    type Output = Answer;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Answer> {
        match &mut *self {
            Self::Ready(answer) => answer.take().map_or(Poll::Pending, Poll::Ready),
            Self::Queued(reply) => reply.poll_unpin(cx).map(|(answer, _time_left)| answer),
        }
    }
}
