//! Where counts live: one interface, with Redis and memory behind it.

pub(crate) mod judge;
pub(crate) mod ledger;
pub(crate) mod memory;
pub(crate) mod redis;
mod room;
mod state;
pub(crate) mod time;

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::oneshot;

use crate::{
    model::{Check, Error, ErrorKind, Outcome, Receipt, Request},
    tasks::Inline,
};

pub(crate) trait CounterStore: Send + Sync {
    /// The reply comes by the deadline. The reply to a charge or peek must be polled straight away,
    /// since its future may be what makes the call. Dropping it withdraws a request that has not
    /// been sent yet. Any other action goes ahead by itself.
    ///
    /// The store first hears of what this instance's [`ledger`] holds for the same counters.
    fn submit(&self, action: Action, request: Request) -> Reply;

    /// Makes sure that the store can count.
    fn verify(&self) -> BoxFuture<'_, Result<(), Error>>;

    /// Whether all of the store can count at this moment.
    fn health(&self) -> BoxFuture<'_, Result<(), Error>>;
}

/// What a store is asked to do. `Charge` and `Peek` take several checks and give their
/// outcomes; the others take one check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Spend every cost if all of them fit.
    Charge,
    Peek,
    /// Spend the cost even if it does not fit. For a slot, this renews it.
    Debit,
    /// A debit for what the charge with this receipt has cost beyond its estimate.
    Settle(Receipt),
    /// Take the cost off the charge with this receipt. For a slot, this releases it.
    Refund(Receipt),
    Reset,
    BlockMs(u64),
    /// A debit that comes late: spend the cost as of the time `at`, or as the charges of its ticket
    /// say, and make any lockout last at least until `locked_until`.
    Repay {
        at: u64,
        locked_until: u64,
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
    /// With the future that makes the call, if that is left to the caller.
    Queued(QueuedAnswer, Option<Inline>),
}

/// An answer that is still to come, with how much of its deadline was left.
pub(crate) struct QueuedAnswer(oneshot::Receiver<Answered>);

struct Answered {
    answer: Answer,
    time_left: Duration,
    /// The request's memory goes back to be freed by the caller. An allocator is slow to take a whole
    /// batch's at once, from another thread.
    _emptied: Request,
}

/// The outcomes of a charge or peek, less those of shadow rules that could not be read.
pub(crate) type Answer = Result<Vec<Outcome>, Failure>;

/// Hands the checks back, for the outage policy.
pub(crate) struct Failure {
    pub(crate) error: Error,
    /// In the order of the request.
    pub(crate) checks: Vec<Progress>,
    /// For charges that timed out in flight: Redis's answers, which may still come.
    pub(crate) late: Vec<QueuedAnswer>,
}

/// How far the store got with one check of a request that failed.
pub(crate) enum Progress {
    /// The check has not been sent, or the store has said that it did not run.
    NotRun(Check),
    /// The check was sent, and no answer came. Sending it again could charge twice.
    MayHaveRun(Check),
    /// A shard that is up has decided the check, though another shard failed.
    Decided(Outcome),
}

impl Failure {
    pub(crate) fn new(error: Error, request: Request, may_have_run: bool) -> Self {
        let progress = if may_have_run { Progress::MayHaveRun } else { Progress::NotRun };
        Self { error, checks: request.into_iter().map(progress).collect(), late: Vec::new() }
    }
}

impl Progress {
    pub(crate) fn check(&self) -> &Check {
        match self {
            Self::NotRun(check) | Self::MayHaveRun(check) => check,
            Self::Decided(outcome) => &outcome.check,
        }
    }

    pub(crate) fn into_outcome(self) -> Option<Outcome> {
        if let Self::Decided(outcome) = self { Some(outcome) } else { None }
    }

    pub(crate) fn outcome(&self) -> Option<&Outcome> {
        if let Self::Decided(outcome) = self { Some(outcome) } else { None }
    }
}

pub(crate) fn runtime_ended() -> Error {
    Error::new(ErrorKind::Connection, "no tokio runtime is running to talk to Redis")
}

impl Future for QueuedAnswer {
    type Output = (Answer, Duration);

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        // Every job answers, at the latest when it is dropped.
        let lost =
            |_| (Err(Failure::new(runtime_ended(), Request::default(), false)), Duration::ZERO);
        Pin::new(&mut self.0)
            .poll(cx)
            .map(|it| it.map_or_else(lost, |it| (it.answer, it.time_left)))
    }
}

impl Future for Reply {
    type Output = Answer;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Answer> {
        match &mut *self {
            Self::Ready(answer) => answer.take().map_or(Poll::Pending, Poll::Ready),
            Self::Queued(answer, inline) => {
                if inline.as_mut().is_some_and(|sending| sending.poll_unpin(cx).is_pending()) {
                    // Until the call ends only it can answer, so it alone needs to wake this task.
                    return answer.0.try_recv().map_or(Poll::Pending, |it| Poll::Ready(it.answer));
                }
                answer.poll_unpin(cx).map(|(answer, _time_left)| answer)
            }
        }
    }
}
