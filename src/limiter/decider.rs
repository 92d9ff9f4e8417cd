//! The one way down: a ban, a lease, a known denial, the store, and failing that the outage policy.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures_util::FutureExt;
use tokio::time::Instant;

use super::{
    Controls, Ruling,
    denials::{AskedAt, Denials},
    heads::Heads,
    leases::Leases,
    lines::Lines,
    meters::Meters,
};
use crate::{
    clock::Clock,
    model::{Check, Decision, Error, Outcome, PendingDecision, Progress, Source},
    store::{
        Action, Answer, CounterStore, Failure, QueuedAnswer, Reply,
        ledger::Ledger,
        redis::{is_foreign_value, is_out_of_order, overloaded},
    },
    tasks, telemetry,
};

pub(super) struct Decider {
    pub(super) store: Arc<dyn CounterStore>,
    pub(super) controls: Option<Arc<dyn Controls>>,
    /// `None` for `memory://`, which cannot fail and has no round trip to save.
    pub(super) ledger: Option<Arc<Ledger>>,
    /// Who decides when the store fails.
    pub(super) outage_source: Source,
    pub(super) denials: Denials,
    pub(super) leases: Leases,
    pub(super) lines: Lines,
    pub(super) heads: Heads,
    pub(super) meters: Meters,
    pub(super) clock: Clock,
}

/// How a charge or peek has started. The usual ones need no future of their own.
pub(super) enum Started {
    Decided(Decision),
    Asked(Question),
}

/// A charge or peek that the store has still to answer.
pub(crate) struct Question {
    reply: Reply,
    action: Action,
    asked: AskedAt,
}

impl Question {
    pub(super) fn poll(&mut self, decider: &Arc<Decider>, cx: &mut Context<'_>) -> Poll<Decision> {
        let decision = decider.conclude(self.action, ready!(self.reply.poll_unpin(cx)));
        if self.action == Action::Charge && !decision.is_allowed() {
            decider.denials.remember(&decision, self.asked, decider.clock.now_us());
        }
        Poll::Ready(decision)
    }
}

impl Decider {
    pub(super) async fn decide(
        self: &Arc<Self>,
        action: Action,
        pending: PendingDecision,
    ) -> Decision {
        match self.start(action, pending) {
            Started::Decided(decision) => decision,
            Started::Asked(mut question) => {
                std::future::poll_fn(|cx| question.poll(self, cx)).await
            }
        }
    }

    /// Starts a charge or a peek.
    pub(super) fn start(self: &Arc<Self>, action: Action, mut pending: PendingDecision) -> Started {
        match self.apply_controls(&mut pending) {
            Ruling::Ban => return Started::Decided(pending.ban()),
            Ruling::Exempt => return Started::Decided(pending.exempt()),
            Ruling::AskTheStore => {}
        }
        let now = Instant::now();
        let asked = self.denials.asked_at(&pending, self.clock.us_at(now));
        let is_known = action == Action::Charge
            && self.ledger.is_some()
            && (self.take_from_lease(&mut pending, asked.time_us)
                || self.denials.recall(&mut pending, asked));
        if is_known {
            return Started::Decided(pending.decide(Source::Store, None));
        }
        match self.submit(now, action, pending) {
            Reply::Ready(Some(answer)) => Started::Decided(self.conclude(action, answer)),
            reply => Started::Asked(Question { reply, action, asked }),
        }
    }

    pub(super) fn apply_controls(&self, pending: &mut PendingDecision) -> Ruling {
        self.controls.as_ref().map_or(Ruling::AskTheStore, |controls| controls.apply(pending))
    }

    /// Submits an action after whatever Redis must first be told of its counters.
    pub(super) fn submit(&self, now: Instant, action: Action, pending: PendingDecision) -> Reply {
        if self.ledger.as_ref().is_some_and(|ledger| !ledger.send_before(action, &pending)) {
            return Reply::Ready(Some(Err(Failure::new(overloaded(), pending))));
        }
        self.store.submit_at(now, action, pending)
    }

    pub(super) fn conclude(self: &Arc<Self>, action: Action, answer: Answer) -> Decision {
        let Failure { error, mut pending, late } = match answer {
            Ok(pending) => return pending.decide(Source::Store, None),
            Err(failure) => failure,
        };
        // On a sharded Redis, the shards that are up have decided their part, and may have charged.
        let is_decided = |outcome: &&Outcome| outcome.progress == Progress::Decided;
        let (decided, undecided): (Vec<_>, Vec<_>) =
            pending.outcomes().iter().partition(is_decided);
        let action = if decided.into_iter().any(Outcome::denies) { Action::Peek } else { action };
        let undecided: PendingDecision = undecided.into_iter().cloned().collect();

        // A rule that an operator has paused denies nobody, in an outage either.
        let is_relieved =
            undecided.len() > 0 && undecided.checks().all(|it| it.rule.relief().is_some());
        let source = match self.outage_source {
            Source::OutageRefuse if is_relieved => Source::OutageAllow,
            source => source,
        };
        let local = match &self.ledger {
            Some(ledger) if source == Source::OutageLocal => ledger.decide(action, &undecided),
            _ => {
                if action == Action::Charge {
                    telemetry::uncounted(&undecided, source);
                }
                PendingDecision::default()
            }
        };
        pending.absorb(&undecided, &local);
        if source == Source::OutageRefuse || local.outcomes().iter().any(Outcome::denies) {
            for outcome in pending.outcomes_mut() {
                if let Some(receipt) = outcome.take_back() {
                    drop(self.adjust(Action::Refund(receipt), outcome.undecided()));
                }
            }
        }
        for answer in late {
            tasks::spawn(self.clone().reconcile(answer, pending.clone(), source));
        }
        pending.decide(source, Some(error))
    }

    /// Redis may still answer a charge that has timed out. Its count is then brought in line with what
    /// the outage policy has `decided`.
    async fn reconcile(
        self: Arc<Self>,
        late: QueuedAnswer,
        decided: PendingDecision,
        source: Source,
    ) {
        let is_admitted =
            source != Source::OutageRefuse && !decided.outcomes().iter().any(Outcome::denies);
        let answered = late.await.0.unwrap_or_else(|failure| failure.pending);
        for in_redis in answered.outcomes().iter().filter(|it| it.progress != Progress::MayHaveRun)
        {
            let is_same = |it: &&Outcome| it.check.counter_hash == in_redis.check.counter_hash;
            let local = decided.outcomes().iter().find(is_same);
            // Under `allow()`, nothing holds a slot, so nothing would release it.
            let is_unheld = in_redis.check.takes_slot() && local.is_none();
            match (in_redis.receipt, local, &self.ledger) {
                (Some(receipt), ..) if !is_admitted || is_unheld => {
                    drop(self.adjust(Action::Refund(receipt), in_redis.undecided()));
                }
                (None, Some(local), Some(ledger)) if !local.check.takes_slot() => {
                    ledger.owe(local, in_redis.progress == Progress::Decided);
                }
                _ => {}
            }
        }
    }

    /// Serves a lone check of a leased rule from memory if it can, and keeps its lease stocked.
    fn take_from_lease(self: &Arc<Self>, pending: &mut PendingDecision, now_us: u64) -> bool {
        let [outcome] = pending.outcomes_mut().as_mut_slice() else { return false };
        if !outcome.check.rule.is_leased() {
            return false;
        }
        if let Some(permits) = self.leases.take(outcome, now_us) {
            let check = outcome.check.clone().with_cost(permits);
            tasks::spawn(Order { decider: self.clone(), check, is_stocked: false }.place());
        }
        outcome.is_allowed()
    }

    /// Starts a debit, refund or block, which goes ahead even if the future is dropped. The future
    /// gives the result of the first try; the ledger makes any others.
    pub(super) fn adjust(
        self: &Arc<Self>,
        action: Action,
        target: Outcome,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        let counter_hash = target.check.counter_hash;
        let (decider, check) = (self.clone(), target.check.clone());
        let reply = match &self.ledger {
            Some(ledger) => ledger.adjust(action, &target),
            None => Ok(Some(self.store.submit(action, target.into()))),
        };
        let is_block = matches!(action, Action::BlockMs(_));
        let answered = reply.map(|reply| self.forget_denials(counter_hash, reply));
        async move {
            let mut result = answered?.await;
            // It has overtaken one that went by another runtime's connection. Now both go by this one.
            if result.as_ref().is_err_and(is_out_of_order)
                && let Some(reply) = decider.ledger.as_ref().and_then(|it| it.resend(&check))
            {
                result = decider.forget_denials(counter_hash, Some(reply)).await;
            }
            match result {
                // The ledger keeps it. Only the caller of a block needs to know that it is late.
                Err(error) if !is_block && !is_foreign_value(&error) => Ok(()),
                result => result,
            }
        }
    }

    /// Starts a reset. It gets one try, since a late one would erase what others have admitted since.
    pub(super) fn reset(
        self: &Arc<Self>,
        check: &Check,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        self.leases.forget(check);
        let target = Outcome::blank(check.clone());
        self.adjust_locally(Action::Reset, &target);
        let reply = self.submit(Instant::now(), Action::Reset, target.into());
        let reset = self.forget_denials(check.counter_hash, Some(reply));
        self.heads.wake(check.counter_hash);
        reset
    }

    /// Changes only the counters that are kept for an outage.
    pub(super) fn adjust_locally(&self, action: Action, target: &Outcome) {
        self.ledger.iter().for_each(|ledger| ledger.adjust_locally(action, target));
    }

    /// Voids the counter's remembered denials now, since the future may be dropped. It does so again
    /// after the reply, since a check that was in flight may have left another.
    fn forget_denials(
        self: &Arc<Self>,
        counter_hash: u64,
        reply: Option<Reply>,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        let decider = self.clone();
        decider.denials.forget(counter_hash);
        async move {
            let Some(reply) = reply else { return Ok(()) };
            let answer = reply.await;
            decider.denials.forget(counter_hash);
            answer.map(drop).map_err(|failure| failure.error)
        }
    }
}

/// An order for a lease's permits. It ends even if its runtime does, so that the key can order again.
struct Order {
    decider: Arc<Decider>,
    check: Check,
    is_stocked: bool,
}

impl Order {
    async fn place(mut self) {
        let (decider, sent_us) = (&self.decider, self.decider.clock.now_us());
        let answer =
            decider.submit(Instant::now(), Action::Charge, self.check.clone().into()).await;
        if let Some(outcome) = answer.as_ref().ok().and_then(|answer| answer.outcomes().first()) {
            decider.leases.stock(&self.check, Some(outcome), sent_us);
            self.is_stocked = true;
        }
    }
}

impl Drop for Order {
    fn drop(&mut self) {
        if !self.is_stocked {
            self.decider.leases.stock(&self.check, None, 0);
        }
    }
}
