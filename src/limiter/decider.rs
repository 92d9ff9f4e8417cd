//! The one way down: a ban, a lease, a known denial, the store, and failing that the outage policy.

use std::{
    cmp::Ordering,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
};

use super::{
    Controls,
    backlog::Backlog,
    denials::{AskedAt, Denials},
    leases::Leases,
    outage::Fallback,
};
use crate::{
    clock::Clock,
    model::{Check, CountedIn, Decision, Error, Outcome, PendingDecision, Progress, Source},
    store::{Action, Answer, CounterStore, Failure, Reply},
    tasks, telemetry,
};

pub(super) struct Decider {
    pub(super) store: Arc<dyn CounterStore>,
    pub(super) controls: Option<Arc<dyn Controls>>,
    pub(super) fallback: Fallback,
    pub(super) backlog: Backlog,
    pub(super) denials: Denials,
    pub(super) leases: Leases,
    pub(super) clock: Clock,
}

/// One try at a decision. The usual ones need no future of their own.
pub(super) enum Attempt {
    Decided(Decision),
    Asking { reply: Reply, action: Action, asked: AskedAt },
    TakingSlots(BoxFuture<'static, Decision>),
}

impl Attempt {
    pub(super) fn poll(&mut self, decider: &Arc<Decider>, cx: &mut Context<'_>) -> Poll<Decision> {
        match self {
            Self::Decided(decision) => Poll::Ready(decision.clone()),
            Self::Asking { reply, action, asked } => {
                let decision = decider.conclude(*action, ready!(reply.poll_unpin(cx)));
                if *action == Action::Charge && !decision.is_allowed() {
                    decider.denials.remember(&decision, *asked, decider.clock.now_us());
                }
                Poll::Ready(decision)
            }
            Self::TakingSlots(future) => future.poll_unpin(cx),
        }
    }

    pub(super) async fn finish(mut self, decider: &Arc<Decider>) -> Decision {
        std::future::poll_fn(|cx| self.poll(decider, cx)).await
    }
}

impl Decider {
    /// Starts a charge or a peek.
    pub(super) fn start(self: &Arc<Self>, action: Action, mut pending: PendingDecision) -> Attempt {
        if self.controls.as_ref().is_some_and(|controls| controls.apply(&mut pending)) {
            return Attempt::Decided(pending.ban());
        }
        let now = tokio::time::Instant::now();
        let asked = self.denials.asked_at(&pending, self.clock.us_at(now));
        let is_known = action == Action::Charge
            && self.store.is_remote()
            && (self.take_from_lease(&mut pending, asked.time_us)
                || self.denials.recall(&mut pending, asked));
        if is_known {
            return Attempt::Decided(pending.decide(Source::Store, None));
        }
        pending.checks().for_each(|check| self.backlog.repay_before(self, check));
        match self.store.submit_at(now, action, pending) {
            Reply::Ready(Some(answer)) => Attempt::Decided(self.conclude(action, answer)),
            reply => Attempt::Asking { reply, action, asked },
        }
    }

    pub(super) fn conclude(self: &Arc<Self>, action: Action, answer: Answer) -> Decision {
        let Failure { error, mut pending } = match answer {
            Ok(pending) => return pending.decide(Source::Store, None),
            Err(failure) => failure,
        };
        // On a sharded Redis, the shards that are up have decided their part, and may have charged.
        let is_decided = |outcome: &&Outcome| outcome.progress == Progress::Decided;
        let (decided, undecided): (Vec<_>, Vec<_>) =
            pending.outcomes().iter().partition(is_decided);
        let action = if decided.into_iter().any(Outcome::denies) { Action::Peek } else { action };
        let undecided: PendingDecision = undecided.into_iter().cloned().collect();

        let (source, local) = self.fallback.decide(action, &undecided);
        self.wake_backlog_for_debts();
        pending.absorb(&undecided, &local);
        if source == Source::OutageRefuse || local.outcomes().iter().any(Outcome::denies) {
            for outcome in pending.outcomes_mut() {
                if let Some(receipt) = outcome.take_back() {
                    self.backlog.send(self, Action::Refund(receipt), outcome.undecided());
                }
            }
        }
        pending.decide(source, Some(error))
    }

    /// Serves a lone check of a leased rule from memory if it can, and keeps its lease stocked.
    fn take_from_lease(self: &Arc<Self>, pending: &mut PendingDecision, now_us: u64) -> bool {
        let [outcome] = pending.outcomes_mut().as_mut_slice() else { return false };
        if !outcome.check.rule.is_leased() {
            return false;
        }
        if let Some(permits) = self.leases.take(outcome, now_us) {
            let (decider, order) = (self.clone(), outcome.check.clone().with_cost(permits));
            tasks::spawn(async move {
                let sent_us = decider.clock.now_us();
                let answer = decider.store.submit(Action::Charge, order.clone().into()).await.ok();
                let outcome = answer.as_ref().and_then(|answer| answer.outcomes().first());
                decider.leases.stock(&order, outcome, sent_us);
            });
        }
        outcome.is_allowed()
    }

    /// Starts a change to one counter at once, where it was counted.
    pub(super) fn adjust(
        self: &Arc<Self>,
        action: Action,
        target: Outcome,
        counted_in: CountedIn,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        let (decider, counter_hash) = (self.clone(), target.check.counter_hash);
        let reply = match counted_in {
            CountedIn::Store => self.store.submit(action, target.into()),
            CountedIn::Local | CountedIn::LocalAndOwed => {
                if !self.adjust_locally(action, &target) {
                    self.backlog.send(self, action, target);
                }
                Reply::Ready(Some(Ok(PendingDecision::default())))
            }
        };
        // Invalidate twice: the future may be dropped, and a concurrent check may cache a stale
        // denial.
        self.denials.forget(counter_hash);
        async move {
            let answer = reply.await;
            decider.denials.forget(counter_hash);
            answer.map(drop).map_err(|failure| failure.error)
        }
    }

    /// Applies `action` to the counters kept for an outage as well as to the store.
    pub(super) async fn adjust_everywhere(
        self: &Arc<Self>,
        action: Action,
        check: Check,
    ) -> Result<(), Error> {
        let target = Outcome::blank(check);
        self.adjust_locally(action, &target);
        self.adjust(action, target, CountedIn::Store).await
    }

    /// Changes the counters kept for an outage. Returns whether the store need not hear of it.
    pub(super) fn adjust_locally(self: &Arc<Self>, action: Action, target: &Outcome) -> bool {
        let is_all = self.fallback.local().is_some_and(|local| local.adjust(action, target));
        self.wake_backlog_for_debts();
        is_all
    }

    fn wake_backlog_for_debts(self: &Arc<Self>) {
        if self.fallback.local().is_some_and(|local| local.has_debts()) {
            self.backlog.wake(self);
        }
    }

    /// Refunds the outcomes whose index `is_refunded` picks, for a caller that will not wait.
    pub(super) fn refund_unattended(
        self: &Arc<Self>,
        decision: &Decision,
        is_refunded: impl Fn(usize) -> bool,
    ) {
        for (action, target, counted_in) in
            settlements(decision, |index| is_refunded(index).then_some(0))
        {
            self.denials.forget(target.check.counter_hash);
            if counted_in == CountedIn::Store || !self.adjust_locally(action, &target) {
                self.backlog.send(self, action, target);
            }
        }
    }

    /// Starts to bring each charge of `decision` to the cost that `real_cost` gives for its index, unless
    /// it has been settled before. Slots are left alone.
    pub(super) fn settle(
        self: &Arc<Self>,
        decision: &Decision,
        real_cost: impl Fn(usize) -> Option<u64>,
    ) -> BoxFuture<'static, Result<(), Error>> {
        let adjust = |(action, target, counted_in)| self.adjust(action, target, counted_in);
        first_error(settlements(decision, real_cost).into_iter().map(adjust).collect())
    }
}

/// Claims the charges of `decision` that have a `real_cost`, and gives the adjustment for each.
fn settlements(
    decision: &Decision,
    real_cost: impl Fn(usize) -> Option<u64>,
) -> Vec<(Action, Outcome, CountedIn)> {
    let mut adjustments = Vec::new();
    for (index, outcome) in decision.outcomes().iter().enumerate() {
        let (Some(receipt), Some(real)) = (outcome.receipt, real_cost(index)) else { continue };
        let check = &outcome.check;
        if check.takes_slot() || !decision.claim_settlement(index) {
            continue;
        }
        let action = match real.cmp(&check.cost) {
            Ordering::Equal => continue,
            Ordering::Less => {
                telemetry::refunded(&check.rule);
                Action::Refund(receipt)
            }
            Ordering::Greater => Action::Debit,
        };
        let difference = Outcome::blank(check.clone().with_cost(real.abs_diff(check.cost)));
        adjustments.push((action, difference, receipt.counted_in));
    }
    adjustments
}

/// Awaits every adjustment, and gives the first error.
pub(super) fn first_error(
    adjustments: Vec<impl Future<Output = Result<(), Error>> + Send + 'static>,
) -> BoxFuture<'static, Result<(), Error>> {
    join_all(adjustments).map(|results| results.into_iter().collect()).boxed()
}
