//! Makes every decision, from the first of these that has an answer: an operator's control, a
//! lease, a remembered denial, the store, and the outage policy.

use std::sync::{Arc, Weak};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
};

use super::{
    denials::Denials, heads::Heads, leases::Leases, lines::Lines, listing::Listing,
    open_meters::OpenMeters,
};
use crate::{
    clock::Clock,
    controls::{Controls, Ruling},
    model::{Check, Decision, Error, ErrorKind, Outcome, Receipt, Relief, Request, Source},
    store::{
        Action, CounterStore, Failure, Progress, QueuedAnswer, Reply,
        ledger::Ledger,
        redis::{is_foreign_value, is_out_of_order},
    },
    tasks, telemetry,
};

/// The first try of one or more adjustments. They go ahead even if it is dropped.
pub(crate) type Adjusting = BoxFuture<'static, Result<(), Error>>;

/// Awaits every adjustment, and gives the first error.
pub(crate) fn first_error(adjustments: Vec<Adjusting>) -> Adjusting {
    join_all(adjustments).map(|results| results.into_iter().collect()).boxed()
}

pub(super) struct Decider {
    pub(super) store: Arc<dyn CounterStore>,
    /// Equal for limiters that are known to share their counters.
    pub(super) store_id: u64,
    /// With `off://`, every caller is exempt from every rule.
    pub(super) is_off: bool,
    pub(super) controls: Option<Arc<Controls>>,
    /// `None` for `memory://`, which cannot fail and has no round trip to save.
    pub(super) ledger: Option<Arc<Ledger>>,
    /// Who decides when the store fails.
    pub(super) outage_source: Source,
    pub(super) denials: Denials,
    pub(super) leases: Leases,
    pub(super) lines: Lines,
    pub(super) heads: Heads,
    pub(super) meters: OpenMeters,
    pub(super) listing: Listing,
    pub(super) clock: Clock,
    pub(super) exit_wait: Weak<ExitWait>,
}

impl Decider {
    /// Charges or peeks.
    pub(super) async fn decide(self: &Arc<Self>, action: Action, mut request: Request) -> Decision {
        if let Some(first_read) = self.controls.as_ref().and_then(|it| it.first_read()) {
            first_read.await;
        }
        match self.decide_at_once(action, &mut request) {
            Some(decision) => decision,
            None => self.ask_store(action, request).await,
        }
    }

    /// Applies the controls to `request`, and gives its decision if this instance knows that already.
    pub(super) fn decide_at_once(
        self: &Arc<Self>,
        action: Action,
        request: &mut Request,
    ) -> Option<Decision> {
        match self.apply_controls(request) {
            Ruling::Ban => return Some(std::mem::take(request).ban()),
            Ruling::Exempt => return Some(std::mem::take(request).exempt()),
            Ruling::AskTheStore => {}
        }
        if action != Action::Charge || self.ledger.is_none() {
            return None;
        }
        let outcomes = match self.take_from_lease(request) {
            Some(outcome) => vec![outcome],
            None => self.denials.recall(request, &self.clock)?,
        };
        Some(Decision::new(outcomes, Source::Store, None))
    }

    /// Decides what [`decide_at_once`](Self::decide_at_once) could not.
    pub(super) async fn ask_store(self: &Arc<Self>, action: Action, request: Request) -> Decision {
        let asked = self.denials.asked_at(&request, self.clock.now_us());
        let decision = match self.store.submit(action, request).await {
            Ok(outcomes) => Decision::new(outcomes, Source::Store, None),
            Err(failure) => return self.apply_outage_policy(action, failure),
        };
        if action == Action::Charge && !decision.is_allowed() && self.ledger.is_some() {
            self.denials.remember(&decision, asked, self.clock.now_us());
        }
        decision
    }

    pub(super) fn apply_controls(&self, request: &mut Request) -> Ruling {
        if self.is_off || request.is_empty() {
            request.iter_mut().for_each(|check| check.rule = check.rule.relieved(Relief::Exempt));
            return Ruling::Exempt;
        }
        self.controls.as_ref().map_or(Ruling::AskTheStore, |controls| controls.apply(request))
    }

    pub(super) fn apply_outage_policy(
        self: &Arc<Self>,
        action: Action,
        Failure { error, checks, late }: Failure,
    ) -> Decision {
        if error.kind() == ErrorKind::Overloaded {
            telemetry::failed(&error);
        }
        // On a sharded Redis, the shards that are up have decided their part, and may have charged.
        let is_denied = checks.iter().filter_map(Progress::outcome).any(Outcome::denies);
        let action = if is_denied { Action::Peek } else { action };
        let undecided: Vec<&Progress> = checks.iter().filter(|it| it.outcome().is_none()).collect();

        // A rule that an operator has paused denies nobody, even in an outage.
        let is_relieved =
            !undecided.is_empty() && undecided.iter().all(|it| it.check().rule.relief().is_some());
        let source = match self.outage_source {
            Source::OutageRefuse if is_relieved => Source::OutageAllow,
            source => source,
        };
        let local = match &self.ledger {
            Some(ledger) if source == Source::OutageLocal => ledger.decide(action, &undecided),
            _ if action == Action::Charge => {
                undecided.iter().for_each(|it| telemetry::uncounted(&it.check().rule, source));
                Vec::new()
            }
            _ => Vec::new(),
        };

        let is_slot_in_doubt =
            |it: &&Progress| matches!(it, Progress::MayHaveRun(check) if check.takes_slot());
        let slots_in_doubt: Vec<Check> =
            checks.iter().filter(is_slot_in_doubt).map(|it| it.check().clone()).collect();

        let mut local = local.into_iter();
        let outcome = |progress: Progress| progress.into_outcome().or_else(|| local.next());
        let mut outcomes: Vec<Outcome> = checks.into_iter().filter_map(outcome).collect();
        let is_admitted = source != Source::OutageRefuse && !outcomes.iter().any(Outcome::denies);
        // Redis may have granted these slots. A release is safe to send either way.
        for slot in slots_in_doubt.into_iter().filter(|slot| slot.slot != 0) {
            if !outcomes.iter().any(|it| it.check == slot && it.receipt.is_some()) {
                // The slot is taken locally first, so that its release frees no other slot.
                self.adjust_locally(Action::Debit, &slot);
                drop(self.adjust(Action::Refund(Receipt::at(0)), slot));
            }
        }
        if !is_admitted {
            for outcome in &mut outcomes {
                if let Some(receipt) = outcome.take_back() {
                    drop(self.adjust(Action::Refund(receipt), outcome.check.clone()));
                }
            }
        }
        for answer in late {
            let awaited = self.ledger.as_ref().map(Ledger::await_late_reply);
            let reconciling = self.clone().reconcile(answer, outcomes.clone(), is_admitted);
            tasks::spawn(reconciling.map(|()| drop(awaited)));
        }
        Decision::new(outcomes, source, Some(error))
    }

    /// Redis may still answer a charge that has timed out. Its count is then brought in line with what
    /// the outage policy has `decided`.
    async fn reconcile(
        self: Arc<Self>,
        late: QueuedAnswer,
        decided: Vec<Outcome>,
        is_admitted: bool,
    ) {
        let answered = match late.await.0 {
            Ok(outcomes) => outcomes.into_iter().map(Progress::Decided).collect(),
            Err(failure) => failure.checks,
        };
        for in_redis in answered.iter().filter(|it| !matches!(it, Progress::MayHaveRun(_))) {
            let check = in_redis.check();
            let local = decided.iter().find(|it| it.check.counter_hash == check.counter_hash);
            // Under `allow()`, nothing holds a slot, so nothing would release it.
            let is_unheld = check.takes_slot() && local.is_none();
            match (in_redis.outcome().and_then(|it| it.receipt), local, &self.ledger) {
                (Some(receipt), ..) if !is_admitted || is_unheld => {
                    drop(self.adjust(Action::Refund(receipt), check.clone()));
                }
                (None, Some(local), Some(ledger)) if !check.takes_slot() => {
                    ledger.owe(local, in_redis.outcome().is_some());
                }
                _ => {}
            }
        }
    }

    /// Serves a lone check of a leased rule from memory if it can, and keeps its lease stocked.
    fn take_from_lease(self: &Arc<Self>, request: &Request) -> Option<Outcome> {
        let [check] = request.as_slice() else { return None };
        if !check.rule.is_leased() {
            return None;
        }
        let (outcome, order) = self.leases.take(check, self.clock.now_us());
        if let Some(permits) = order {
            let check = check.clone().with_cost(permits);
            tasks::spawn(LeaseOrder { decider: self.clone(), check, is_stocked: false }.place());
        }
        outcome
    }

    /// Starts a debit, refund or block, which goes ahead even if the future is dropped. The future
    /// gives the result of the first try; the ledger makes any others.
    pub(super) fn adjust(
        self: &Arc<Self>,
        action: Action,
        check: Check,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        let reply = match &self.ledger {
            Some(ledger) => ledger.adjust(action, &check),
            None => Some(self.store.submit(action, check.clone().into())),
        };
        self.first_try(action, check, reply)
    }

    /// Refunds units or frees a slot, and offers the room to whoever is waiting for it.
    pub(super) fn give_back(self: &Arc<Self>, check: Check, receipt: Receipt) -> Adjusting {
        let counter_hash = check.counter_hash;
        let refund = self.adjust(Action::Refund(receipt), check);
        self.heads.wake(counter_hash);
        refund.boxed()
    }

    /// Awaits the `reply` to an adjustment that has been started.
    pub(super) fn first_try(
        self: &Arc<Self>,
        action: Action,
        check: Check,
        reply: Option<Reply>,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        let decider = self.clone();
        let counter_hash = check.counter_hash;
        let is_block = matches!(action, Action::BlockMs(_));
        let answered = self.forget_denials(counter_hash, reply);
        async move {
            let mut result = answered.await;
            // This adjustment overtook an earlier one on another runtime's connection, so both are
            // sent again on this runtime's.
            if result.as_ref().is_err_and(is_out_of_order)
                && let Some(reply) = decider.ledger.as_ref().and_then(|it| it.resend(&check))
            {
                result = decider.forget_denials(counter_hash, Some(reply)).await;
            }
            match result {
                // The ledger will send the adjustment again. Only the caller of a block is told of
                // the delay.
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
        self.adjust_locally(Action::Reset, check);
        let reply = self.store.submit(Action::Reset, check.clone().into());
        let reset = self.forget_denials(check.counter_hash, Some(reply));
        self.heads.wake(check.counter_hash);
        reset
    }

    /// Changes only the counters that are kept for an outage.
    pub(super) fn adjust_locally(&self, action: Action, check: &Check) {
        if let Some(ledger) = &self.ledger {
            ledger.adjust_locally(action, check);
        }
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
struct LeaseOrder {
    decider: Arc<Decider>,
    check: Check,
    is_stocked: bool,
}

impl LeaseOrder {
    async fn place(mut self) {
        let decider = &self.decider;
        let sent_us = decider.clock.now_us();
        let answer = decider.store.submit(Action::Charge, self.check.clone().into()).await;
        if let Some(outcome) = answer.as_ref().ok().and_then(|answer| answer.first()) {
            decider.leases.finish_order(&self.check, Some(outcome), sent_us);
            self.is_stocked = true;
        }
    }
}

impl Drop for LeaseOrder {
    fn drop(&mut self) {
        if !self.is_stocked {
            self.decider.leases.finish_order(&self.check, None, 0);
        }
    }
}

/// Waits for what is unsent, when the last handle of a limiter goes, as it may when `main` returns.
///
/// Only what users hold has it: a limiter, a layer, a meter or a decision with slots. The limiter's
/// own tasks do not, since nothing waits for them.
pub(super) struct ExitWait {
    pub(super) ledger: Option<Arc<Ledger>>,
    /// Keeps the store alive, since the ledger has only a weak reference to it.
    pub(super) _store: Arc<dyn CounterStore>,
}

impl Drop for ExitWait {
    fn drop(&mut self) {
        if let Some(ledger) = &self.ledger {
            ledger.send_before_exit();
        }
    }
}
