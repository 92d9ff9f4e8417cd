//! Holds a decision's concurrency slots: renews them while it lives, and frees them when it ends.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::decider::{Attempt, Decider, first_error};
use crate::{
    model::{CountedIn, Decision, Error, ErrorKind, Outcome, PendingDecision, Receipt, SlotGuard},
    store::{Action, Failure},
    tasks,
};

/// A slot survives the loss of all but one of the renewals in its period.
const RENEWALS_PER_PERIOD: u32 = 3;

/// Renewals are queued under this lock, so none can be queued after a release.
type Held = Arc<Mutex<Vec<(Outcome, Receipt)>>>;

struct HeldSlots {
    decider: Arc<Decider>,
    held: Held,
    renewer: Option<JoinHandle<()>>,
}

/// Starts a charge that takes slots. It runs to its end, so that a caller who leaves frees them.
pub(super) fn take(decider: &Arc<Decider>, mut pending: PendingDecision) -> Attempt {
    for outcome in pending.outcomes_mut().iter_mut().filter(|outcome| outcome.check.takes_slot()) {
        outcome.slot = rand::random_range(1..=u64::MAX);
    }
    let decider = decider.clone();
    let charging = tasks::run_to_end(charge(decider.clone(), pending.clone()));
    let finish = move |decision: Option<Decision>| {
        decision.unwrap_or_else(|| {
            let error = Error::new(ErrorKind::Connection, "no tokio runtime is running to decide");
            decider.conclude(Action::Charge, Err(Failure::unknown(error, pending)))
        })
    };
    Attempt::TakingSlots(charging.map(finish).boxed())
}

async fn charge(decider: Arc<Decider>, pending: PendingDecision) -> Decision {
    let decision = decider.start(Action::Charge, pending).finish(&decider).await;
    let taken = decision.outcomes().iter().filter(|outcome| outcome.check.takes_slot());
    let held: Vec<_> = taken.filter_map(|slot| Some((slot.undecided(), slot.receipt?))).collect();
    if let Some(period) = held.iter().map(|(slot, _)| slot.check.rule.quota().period()).min() {
        let (held, pause) = (Arc::new(Mutex::new(held)), period / RENEWALS_PER_PERIOD);
        let first_us = decider.clock.after(pause);
        let renewer = tasks::spawn(renew(decider.clone(), held.clone(), first_us, pause));
        decision.hold(HeldSlots { decider, held, renewer });
    }
    decision
}

/// A renewal takes the slot in the store even if it has lapsed, or was taken locally in an outage,
/// because the request is still in flight.
async fn renew(decider: Arc<Decider>, held: Held, mut due_us: u64, pause: Duration) {
    loop {
        decider.clock.sleep_until(due_us).await;
        due_us = decider.clock.after(pause);
        for (slot, receipt) in held.lock().iter().cloned() {
            let renewal = decider.store.submit(Action::Debit, slot.clone().into());
            let (decider, held) = (decider.clone(), held.clone());
            tasks::spawn(async move {
                let has_failed = renewal.await.is_err();
                if held.lock().is_empty() {
                    // A renewal that Redis makes us send again can land after the release.
                    decider.backlog.send(&decider, Action::Refund(receipt), slot);
                } else if has_failed {
                    // Locally, the slot is given up under whatever name it has, and taken anew.
                    decider.adjust_locally(Action::Refund(receipt), &slot);
                    decider.adjust_locally(Action::Debit, &slot);
                }
            });
        }
    }
}

impl HeldSlots {
    /// Stops the renewals, and frees the slots on the counters kept for an outage.
    fn give_up(&self) -> Vec<(Outcome, Receipt)> {
        self.renewer.iter().for_each(JoinHandle::abort);
        let held = std::mem::take(&mut *self.held.lock());
        for (slot, receipt) in &held {
            if receipt.counted_in != CountedIn::Store || self.decider.store.is_down(&slot.check) {
                self.decider.adjust_locally(Action::Refund(*receipt), slot);
            }
        }
        held
    }
}

impl SlotGuard for HeldSlots {
    fn release(&self) -> BoxFuture<'static, Result<(), Error>> {
        let free = |(slot, receipt): (Outcome, Receipt)| {
            let (decider, action) = (self.decider.clone(), Action::Refund(receipt));
            decider.store.submit(action, slot.clone().into()).map(move |answer| {
                let Err(failure) = answer else { return Ok(()) };
                decider.backlog.send(&decider, action, slot);
                if receipt.counted_in == CountedIn::Store { Err(failure.error) } else { Ok(()) }
            })
        };
        first_error(self.give_up().into_iter().map(free).collect())
    }
}

impl Drop for HeldSlots {
    fn drop(&mut self) {
        for (slot, receipt) in self.give_up() {
            self.decider.backlog.send(&self.decider, Action::Refund(receipt), slot);
        }
    }
}
