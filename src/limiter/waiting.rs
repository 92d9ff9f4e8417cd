//! Waiting for a turn, for the layer and for `acquire` alike.
//!
//! Only the head of a line asks the store, and only when its retry time comes.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::future::{Either, select};
use tokio::sync::watch;

use super::{
    Ruling,
    decider::Decider,
    heads::{NO_TICKET, Reserved, Sleeper, Ticket},
    lines::{Place, Room, Turn},
    slots,
};
use crate::{
    model::{Algorithm, Check, Decision, Denial, Lockout, Outcome, PendingDecision, Source, Wait},
    store::Action,
    telemetry,
};

/// For so long before a fixed window turns, its room is kept for whoever is waiting for the next.
const NEAR_TURN: Duration = Duration::from_millis(20);

pub(super) struct Waiter {
    pub(super) decider: Arc<Decider>,
    pub(super) pending: PendingDecision,
    pub(super) give_up_us: Option<u64>,
}

impl Waiter {
    /// `admitted` is a decision that has a place already.
    pub(super) async fn wait(self, mut admitted: Option<Decision>) -> Decision {
        let _counted = telemetry::Waiting::start();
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
        let Some(place) = self.decider.lines.join(&self.pending) else {
            return self.attempt().await;
        };
        loop {
            let fits = |room: &mut Room| {
                self.reservation_ahead(NO_TICKET).is_none() && room.take(&self.pending)
            };
            match place.turn(fits, self.time_out()).await {
                Turn::TimedOut => return self.last_attempt(NO_TICKET).await,

                Turn::Alongside => {
                    let decision = self.attempt().await;
                    if self.retry_pause(&decision).is_none() {
                        return decision;
                    }
                }
                Turn::Head(mut room, _front) => {
                    let decision = self.wait_at_head(&place).await;
                    *room = Room::after(&decision);
                    return decision;
                }
            }
        }
    }

    async fn wait_at_head(&self, place: &Place<'_>) -> Decision {
        let Decider { clock, heads, .. } = &*self.decider;
        let ticket = heads.next_ticket();
        let mut sleeper: Option<Sleeper<'_>> = None;
        // The counter that it waits for, and when that should first have had room.
        let (mut due, mut was_woken): (Option<(u64, u64)>, _) = (None, false);
        loop {
            let mut changes = self.changes_of_controls();
            if let Some(mut reserved) = self.reservation_ahead(ticket) {
                // Whoever stands back reserves nothing, so no two heads can wait for each other.
                sleeper = None;
                let time_out = self.sleep_until(self.give_up_us.unwrap_or(0), &mut changes);
                if let Either::Right((true, _)) =
                    select(pin!(reserved.end.changed()), pin!(time_out)).await
                {
                    return self.last_attempt(ticket).await;
                }
                continue;
            }

            let wakes = heads.wakes_of(&self.pending);
            let decision = self.attempt().await;
            let denying = decision.outcomes().iter().filter(|outcome| outcome.denies());
            let slowest = denying.max_by_key(|outcome| outcome.wait);
            let Some((pause, slowest)) = self.retry_pause(&decision).zip(slowest) else {
                // What was given back may be enough for the next head too.
                if let Some(counter_hash) =
                    sleeper.take().map(|it| it.counter_hash).filter(|_| was_woken)
                {
                    heads.wake(counter_hash);
                }
                return decision;
            };

            // What is left of a fixed window is of no use to this caller, so others may have it.
            let (check, retry_us) = (&slowest.check, clock.after(pause));
            let leftover_until_us = match check.rule.quota().algorithm() {
                Algorithm::FixedWindow => clock.after(pause.saturating_sub(NEAR_TURN)),
                _ => 0,
            };
            place.offer_leftover(Room::after(&decision), leftover_until_us);

            due.take_if(|(counter_hash, _)| *counter_hash != check.counter_hash);
            let (_, due_us) = *due.get_or_insert((check.counter_hash, retry_us));
            if let Some(earlier) = sleeper.as_ref().filter(|_| was_woken) {
                earlier.pass_on(if earlier.counter_hash == check.counter_hash {
                    check.cost
                } else {
                    u64::MAX
                });
            }
            sleeper.take_if(|it| it.counter_hash != check.counter_hash);
            let sleeper = sleeper.get_or_insert_with(|| {
                let sleeper = heads.enter(check, ticket);
                if heads.wakes_of(&self.pending) != wakes {
                    sleeper.alarm.notify_one();
                }
                sleeper
            });
            if due_us <= clock.now_us() && slowest.denial == Denial::QuotaSpent {
                sleeper.reserve(leftover_until_us, retry_us);
            }
            let (sleep, alarm) =
                (self.sleep_until(retry_us, &mut changes), sleeper.alarm.notified());
            was_woken = matches!(select(pin!(sleep), pin!(alarm)).await, Either::Right(_));
        }
    }

    /// For a caller whose time is up. Room that another has reserved is no room.
    async fn last_attempt(&self, ticket: Ticket) -> Decision {
        let Some(reserved) = self.reservation_ahead(ticket) else { return self.attempt().await };
        let peeked = self.decider.decide(Action::Peek, self.pending.clone()).await;
        let wait =
            Wait::Millis(self.decider.clock.until(reserved.retry_us).as_millis().max(1) as u64);
        let mut outcomes = peeked.outcomes().to_vec();
        for outcome in
            outcomes.iter_mut().filter(|it| it.check.counter_hash == reserved.counter_hash)
        {
            (outcome.wait, outcome.remaining) = (outcome.wait.max(wait), 0);
        }
        let denial = Decision::new(outcomes, peeked.source(), peeked.cause().cloned());
        // The policy `allow()` counts nothing, and so has nothing to reserve.
        if denial.is_allowed() { self.attempt().await } else { denial }
    }

    fn reservation_ahead(&self, ticket: Ticket) -> Option<Reserved> {
        reservation_ahead(&self.decider, &self.pending, ticket)
    }

    async fn time_out(&self) {
        self.decider.clock.sleep_until(self.give_up_us.unwrap_or(0)).await;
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

/// Whether a caller who has just come must let others go first.
pub(super) fn must_queue(decider: &Decider, pending: &PendingDecision) -> bool {
    reservation_ahead(decider, pending, NO_TICKET).is_some()
        || decider.lines.must_queue(pending, decider.clock.now_us())
}

/// A ban, a pause or an exemption is not kept waiting.
fn reservation_ahead(
    decider: &Decider,
    pending: &PendingDecision,
    ticket: Ticket,
) -> Option<Reserved> {
    let ahead = |pending| decider.heads.reservation_ahead(pending, ticket, decider.clock.now_us());
    ahead(pending)?;
    let mut controlled = pending.clone();
    (decider.apply_controls(&mut controlled) == Ruling::AskTheStore).then(|| ahead(&controlled))?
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
            // The decision is never reported, so the units that come back are counted as spent here.
            for outcome in decision.outcomes() {
                outcome
                    .spent()
                    .into_iter()
                    .for_each(|units| telemetry::spent(&outcome.check.rule, units));
            }
            drop(self.decider.settle(decision, |_| Some(0)));
        }
    }
}
