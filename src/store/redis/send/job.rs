//! One action on its way to Redis, with the channel on which its caller waits for the answer.

use std::time::Duration;

use tokio::sync::oneshot;

use crate::{
    algorithm::script,
    model::{Algorithm, Check, Error, Key, Lockout, Outcome, Request},
    store::{
        Action, Answer, Answered, Failure, QueuedAnswer,
        ledger::{IdempotencyKey, Ticket},
        redis::{connect::sharding::Grouping, errors},
        runtime_ended,
    },
};

/// An adjustment shares its operation with no other job, and writes an idempotency key as well as
/// its counter.
const ADJUSTMENT_WEIGHT: usize = 8;
/// A sliding log's refund renumbers the entries after its own.
const LOG_REFUND_WEIGHT: usize = 32;

pub(crate) struct Job {
    pub(crate) action: Action,
    pub(crate) request: Request,
    /// Filled in from the reply. The caller allocates it, which costs far less than a worker's doing so
    /// for a whole batch.
    pub(crate) outcomes: Vec<Outcome>,
    /// A *plain charge* is one that `lua/fixed_window.lua` can run. See [`is_plain`].
    pub(crate) is_plain_charge: bool,
    /// While the job is queued or in flight, this is a time on its queue's
    /// [`RunningClock`](crate::store::redis::deadline::RunningClock). Each queue has its own clock,
    /// so between queues this is the time that the job has left.
    pub(crate) deadline: Duration,
    /// The job's number in its queue's order of arrival.
    pub(crate) arrival: u64,
    /// The hash of the request's rules. A part of a split request keeps that of the whole.
    pub(crate) rule_set: u64,
    /// The caller polls the reply straight away, so its own future can make the call.
    pub(crate) may_go_inline: bool,
    /// Another shard or a redirection had used up part of the job's time before this queue.
    pub(crate) has_waited_elsewhere: bool,
    /// Roughly the job's time in the script, where one check of a fixed window weighs 1.
    pub(crate) weight: usize,
    /// The job has been sent, and Redis has not said that it did not run.
    pub(crate) may_have_run: bool,
    /// An `ASK` redirection sent the job here, so `ASKING` must precede its call.
    pub(crate) is_asking: bool,
    /// A Cluster node has turned the job away before. It now declares its keys, since only then
    /// does a node name their owner.
    pub(crate) was_redirected: bool,
    /// For an adjustment that the ledger keeps. Taken when the ledger is told how it went.
    pub(crate) ticket: Option<Box<Ticket>>,
    /// The caller has been told of a timeout, and now waits only to learn what Redis did.
    has_timed_out: bool,
    /// Takes the answer and the time that was left. `None` once the job has been answered.
    answer: Option<oneshot::Sender<Answered>>,
}

impl Job {
    pub(crate) fn new(
        action: Action,
        request: Request,
        time_left: Duration,
    ) -> (Self, QueuedAnswer) {
        let (answer, reply) = oneshot::channel();
        let job = Self {
            action,
            is_plain_charge: action == Action::Charge && request.iter().all(is_plain),
            weight: request.iter().map(|check| weigh(action, check)).sum(),
            outcomes: Vec::with_capacity(if action.is_decision() { request.len() } else { 0 }),
            rule_set: request.rule_set(),
            request,
            deadline: time_left,
            arrival: 0,
            may_go_inline: false,
            has_waited_elsewhere: false,
            has_timed_out: false,
            may_have_run: false,
            is_asking: false,
            was_redirected: false,
            ticket: None,
            answer: Some(answer),
        };
        (job, QueuedAnswer(reply))
    }

    /// Checks that another shard has worked on have a lane of their own, or newer ones would keep them
    /// waiting in an overload, and that work would be lost.
    pub(crate) fn lane(&self) -> u64 {
        if self.has_waited_elsewhere { self.rule_set.wrapping_add(1) } else { self.rule_set }
    }

    /// The hashes of its counters.
    pub(crate) fn counters(&self) -> impl Iterator<Item = u64> {
        self.request.iter().map(|check| check.counter_hash)
    }

    /// A key that the job's node holds, so that a probe after a failure reaches the same shard.
    pub(crate) fn probe_key(&self) -> Key {
        self.request.first().map_or_else(Key::everyone, |check| check.key.clone())
    }

    pub(crate) fn idempotency_key(&self) -> Option<IdempotencyKey> {
        self.ticket.as_ref()?.idempotency_key
    }

    pub(crate) fn is_answered(&self) -> bool {
        self.answer.is_none() || self.has_timed_out
    }

    /// Whether the job should still be sent. An adjustment must be, even if its caller has left.
    pub(crate) fn is_wanted(&self) -> bool {
        let is_awaited = self.answer.as_ref().is_some_and(|answer| !answer.is_closed());
        !self.is_answered() && (is_awaited || !self.action.is_decision())
    }

    /// The group of its checks, unless they are in several.
    pub(crate) fn group(&self, grouping: Grouping) -> Option<u64> {
        let mut groups = self.request.iter().map(|check| grouping.group(check));
        let first = groups.next().unwrap_or(0);
        groups.all(|other| other == first).then_some(first)
    }

    pub(crate) fn succeed(&mut self, now: Duration) {
        let outcomes = std::mem::take(&mut self.outcomes);
        self.answer(Ok(outcomes), now);
    }

    /// `now` is on the clock of [`deadline`](Self::deadline), and says how much time the caller has
    /// left for another shard: all of it with zero, and none with the deadline itself.
    ///
    /// The job keeps its checks, as its batch may still be waiting for a reply.
    pub(crate) fn fail(&mut self, error: &Error, now: Duration) {
        if self.answer.is_none() {
            return;
        }
        match self.ticket.take() {
            Some(ticket) if errors::is_foreign_value(error) => ticket.give_up(error),
            Some(ticket) if errors::is_out_of_order(error) => ticket.fail_out_of_order(),
            Some(ticket) => ticket.fail(error, self.may_have_run),
            None => {}
        }
        self.answer(Err(self.failure(error)), now);
    }

    /// Fails the job. If it is a charge in flight, its caller still gets Redis's answer afterwards.
    pub(crate) fn time_out(&mut self, error: &Error, now: Duration) {
        if self.action != Action::Charge || !self.may_have_run {
            return self.fail(error, now);
        }
        let (answer, late) = oneshot::channel();
        self.answer(Err(Failure { late: vec![QueuedAnswer(late)], ..self.failure(error) }), now);
        self.answer = Some(answer);
        self.has_timed_out = true;
    }

    fn failure(&self, error: &Error) -> Failure {
        Failure::new(error.clone(), self.request.clone(), self.may_have_run)
    }

    pub(crate) fn answer(&mut self, answer: Answer, now: Duration) {
        if let Some(sender) = self.answer.take() {
            let time_left = self.deadline.saturating_sub(now);
            let _emptied = if self.request.is_empty() {
                std::mem::take(&mut self.request)
            } else {
                Request::default()
            };
            // The caller may have left.
            let _ = sender.send(Answered { answer, time_left, _emptied });
        }
    }
}

/// Fails jobs that have been taken out of a queue. Their callers are left no time.
pub(super) fn fail_all(jobs: Vec<Job>, error: &Error) {
    for mut job in jobs {
        job.fail(error, job.deadline);
    }
}

/// The fixed-window script stays short by knowing nothing of lockouts, shadow rules or free checks.
fn is_plain(check: &Check) -> bool {
    let rule = &check.rule;
    rule.quota().algorithm() == Algorithm::FixedWindow
        && check.cost > 0
        && rule.lockout() == Lockout::Off
        && !rule.is_shadow()
}

fn weigh(action: Action, check: &Check) -> usize {
    let algorithm = check.rule.quota().algorithm();
    match action {
        Action::Charge | Action::Peek => script(algorithm).weight,
        Action::Refund(_) if algorithm == Algorithm::SlidingLog => LOG_REFUND_WEIGHT,
        _ => ADJUSTMENT_WEIGHT,
    }
}

/// A job is dropped unanswered when the runtime that was to send it ends.
impl Drop for Job {
    fn drop(&mut self) {
        if self.is_wanted() || self.has_timed_out {
            self.fail(&runtime_ended(), self.deadline);
        }
    }
}
