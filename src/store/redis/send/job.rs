//! One action on its way to Redis, and its caller's end of it.

use std::time::Duration;

use tokio::sync::oneshot;

use crate::{
    algorithm::script,
    model::{Check, Error, PendingDecision, Progress},
    store::{
        Action, Answer, Failure, QueuedAnswer,
        ledger::{Note, Ticket},
        redis::{connect::sharding::Grouping, errors},
        runtime_ended,
    },
};

pub(crate) struct Job {
    pub(crate) action: Action,
    pub(crate) pending: PendingDecision,
    /// On the [`RunningClock`](crate::store::redis::deadline::RunningClock) of its queue. Outside a queue, it is
    /// the time that the job has left.
    pub(crate) deadline: Duration,
    /// It has been sent, and Redis has not said that it did not run.
    pub(crate) may_have_run: bool,
    /// Sent here by an `ASK` redirection.
    pub(crate) is_asking: bool,
    /// A Cluster node has turned it away before, so it declares its keys.
    pub(crate) was_redirected: bool,
    /// For an adjustment that the ledger keeps. Taken when the ledger is told how it went.
    pub(crate) ticket: Option<Box<Ticket>>,
    /// `None` once it has been answered.
    answer: Option<oneshot::Sender<(Answer, Duration)>>,
}

impl Job {
    pub(crate) fn new(
        action: Action,
        pending: PendingDecision,
        time_left: Duration,
    ) -> (Self, QueuedAnswer) {
        let (answer, reply) = oneshot::channel();
        let job = Self {
            action,
            pending,
            deadline: time_left,
            may_have_run: false,
            is_asking: false,
            was_redirected: false,
            ticket: None,
            answer: Some(answer),
        };
        (job, QueuedAnswer(reply))
    }

    pub(crate) fn note(&self) -> Option<Note> {
        self.ticket.as_ref()?.note
    }

    pub(crate) fn is_answered(&self) -> bool {
        self.answer.is_none()
    }

    /// Whether it should be sent. An adjustment should even if its caller has left.
    pub(crate) fn is_wanted(&self) -> bool {
        self.answer.as_ref().is_some_and(|answer| !self.action.is_decision() || !answer.is_closed())
    }

    /// The group of its checks, unless they are in several.
    pub(crate) fn group(&self, grouping: Grouping) -> Option<u64> {
        let mut groups = self.pending.checks().map(|check| grouping.group(check));
        let first = groups.next().unwrap_or(0);
        groups.all(|other| other == first).then_some(first)
    }

    /// Roughly its time in the script, with a fixed window as 1.
    pub(crate) fn weight(&self) -> usize {
        let weigh = |check: &Check| {
            let script = script(check.rule.quota().algorithm());
            if matches!(self.action, Action::Refund(_) | Action::Repay { .. }) {
                script.refund_weight
            } else {
                script.weight
            }
        };
        self.pending.checks().map(weigh).sum()
    }

    pub(crate) fn succeed(mut self, now: Duration) {
        let pending = std::mem::take(&mut self.pending);
        self.answer(Ok(pending), now);
    }

    /// The job keeps its checks, as its batch may still be waiting for a reply.
    pub(crate) fn fail(&mut self, error: &Error, now: Duration) {
        if self.is_answered() {
            return;
        }
        match self.ticket.take() {
            Some(ticket) if errors::is_foreign_value(error) => ticket.give_up(error),
            Some(ticket) if errors::is_out_of_order(error) => ticket.fail_out_of_order(),
            Some(ticket) => ticket.fail(error, self.may_have_run),
            None => {}
        }
        let mut pending = self.pending.clone();
        let progress = if self.may_have_run { Progress::MayHaveRun } else { Progress::NotRun };
        pending.outcomes_mut().iter_mut().for_each(|outcome| outcome.progress = progress);
        self.answer(Err(Failure { error: error.clone(), pending }), now);
    }

    pub(crate) fn answer(&mut self, answer: Answer, now: Duration) {
        if let Some(sender) = self.answer.take() {
            // The caller may have left.
            let _ = sender.send((answer, self.deadline.saturating_sub(now)));
        }
    }
}

/// A job is dropped unanswered when the runtime that was to send it ends.
impl Drop for Job {
    fn drop(&mut self) {
        if self.is_wanted() {
            self.fail(&runtime_ended(), self.deadline);
        }
    }
}
