//! Sends one account's outbox. A [`Ticket`] goes with each adjustment, and brings back the result.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use parking_lot::Mutex;

use super::{
    Condition, IdempotencyKey, Ledger, Report, SENDING_LOCKS,
    account::{Account, Headroom},
    adjustment::Charges,
    outbox::Attempt,
};
use crate::{
    model::{Check, Error, ErrorKind, Request},
    store::{Action, Reply},
    tasks,
};

/// Goes with one send of an adjustment, and tells the ledger what became of it.
pub(crate) struct Ticket {
    ledger: Arc<Ledger>,
    hash: u64,
    id: u64,
    pub(crate) idempotency_key: Option<IdempotencyKey>,
    /// The charges of a late debit, which Redis applies each at its own time. Otherwise empty.
    pub(crate) charges: Charges,
}

impl Ledger {
    /// Queues what is unsent for the counters of `request`, so that Redis hears of it first.
    /// Returns `false` if Redis must not be asked, and the instance must decide. `request` may be
    /// one shard's part of a request, and `rule_set` is that of the whole.
    ///
    /// If each check of a flood brought its debts along, Redis would decide a fraction as many, and
    /// the checks after a flood would start the next. So during and just after an overload, a check
    /// may overtake its debts while its caller is under half its quota. Past that, Redis could give
    /// away room that is owed: the debts are then sent first or, in an overload, Redis is not
    /// asked.
    pub(crate) fn send_before(
        self: &Arc<Self>,
        action: Action,
        request: &Request,
        rule_set: u64,
    ) -> bool {
        if self.unconfirmed.load(SeqCst) == 0 {
            return true;
        }
        let mut may_ask = true;
        for check in request.iter().filter(|check| self.owes(check.counter_hash)) {
            let condition = self.condition(check, Some(rule_set));
            let is_strained = matches!(
                condition,
                Condition::Overloaded | Condition::Up { is_recovering: true, .. }
            );
            let headroom = self.update(check.counter_hash, |account, _| {
                if action == Action::Charge && is_strained && self.can_wait(account) {
                    account.claim_headroom(check, self.clock.moment())
                } else {
                    None
                }
            });
            match (headroom, condition) {
                (Some(Headroom::UnderHalf), _) | (_, Condition::Down) => {}
                (Some(Headroom::OverHalf), Condition::Overloaded) => may_ask = false,
                _ => drop(self.resend(check)),
            }
        }
        may_ask
    }

    fn owes(&self, hash: u64) -> bool {
        self.stripe(hash).accounts.get(&hash).is_some_and(|account| account.outbox.is_some())
    }

    /// Whether the account's server cannot take its outbox now, so that a debit will be late.
    pub(super) fn must_hold(&self, account: &Account, condition: Condition) -> bool {
        condition == Condition::Down || self.waits_for_capacity(account, condition)
    }

    /// In an overload, an outbox that [can wait](Self::can_wait) is kept back, since each of its
    /// debits would cost Redis as much as several checks.
    pub(super) fn waits_for_capacity(&self, account: &Account, condition: Condition) -> bool {
        condition == Condition::Overloaded && self.can_wait(account)
    }

    /// Whether the account's outbox is held and has only charges. Those can wait, because this
    /// instance counts them against the caller meanwhile.
    fn can_wait(&self, account: &Account) -> bool {
        let outbox = account.outbox.as_ref();
        self.keeps_reports && outbox.is_some_and(|it| it.is_held && it.has_only_charges())
    }

    /// Queues the adjustments for `check` that are not in flight, and gives the reply to the last.
    pub(crate) fn resend(self: &Arc<Self>, check: &Check) -> Option<Reply> {
        let _in_order = self.sending_lock(check.counter_hash).lock();
        self.send_outbox(check.counter_hash)
    }

    /// Like [`resend`](Self::resend), for a caller that holds the sending lock. Only rising ids are
    /// taken, so an adjustment that fails at once ends the loop.
    pub(super) fn send_outbox(self: &Arc<Self>, hash: u64) -> Option<Reply> {
        let transport = self.transport.upgrade()?;
        let in_background = tasks::uses_background();
        let mut last_id = 0;
        let mut reply = None;
        while let Some(Attempt { id, action, check, charges, idempotency_key }) = self
            .update(hash, |account, now| {
                account.outbox.as_mut()?.take_next(last_id, in_background, now)
            })
        {
            let ticket = Ticket { ledger: self.clone(), hash, id, idempotency_key, charges };
            reply = Some(transport.send(action, check, ticket));
            last_id = id;
        }
        reply
    }

    /// Stops relying on the sends that are in flight to servers in such a condition, so that their
    /// adjustments are sent again.
    pub(crate) fn start_over(&self, is_meant: impl Fn(Condition) -> bool) {
        for stripe in &self.stripes {
            let first_in_flight = |it: &Account| Some(it.outbox.as_ref()?.in_flight()?.clone());
            let checks =
                Vec::from_iter(stripe.lock().accounts.values().filter_map(first_in_flight));
            for check in checks.iter().filter(|check| is_meant(self.condition(check, None))) {
                let _in_order = self.sending_lock(check.counter_hash).lock();
                self.update(check.counter_hash, |account, _| {
                    account.outbox.as_mut().map(|outbox| outbox.start_over())
                });
            }
        }
    }

    pub(super) fn sending_lock(&self, hash: u64) -> &Mutex<()> {
        &self.sending[hash as usize % SENDING_LOCKS]
    }
}

impl Ticket {
    /// Redis has applied the adjustment, now or earlier. `report` has the usage afterwards.
    pub(crate) fn confirm(self, report: Option<Report<'_>>) {
        self.ledger.update(self.hash, |account, _| {
            let confirmed = account.outbox.as_mut().and_then(|outbox| outbox.remove(self.id));
            let report @ Report { reading, now, .. } = report?;
            if let Some(lander) = confirmed.as_ref().and_then(|it| it.debit()?.landing.as_ref()) {
                lander.0.get_or_init(|| Some(reading.usage.receipt(&reading.limit, now)));
            }
            if self.ledger.keeps_reports {
                account.learn(report);
            }
            Some(())
        });
    }

    /// The adjustment will be sent again, unless Redis could not tell that it is a repeat.
    pub(crate) fn fail(self, cause: &Error, may_have_run: bool) {
        // A server that is merely busy will take a debit in a moment, so that is not late yet.
        let is_late =
            may_have_run || !matches!(cause.kind(), ErrorKind::Overloaded | ErrorKind::Timeout);
        let is_kept = self.ledger.update(self.hash, |account, _| {
            let adjustment = account.outbox.as_mut()?.fail(self.id)?;
            if is_late {
                adjustment.make_late();
            }
            Some(adjustment.delivery.fail(may_have_run))
        });
        if is_kept == Some(false) {
            self.give_up(cause);
        }
    }

    /// The adjustment has overtaken an earlier one, and was not applied.
    pub(crate) fn fail_out_of_order(self) {
        self.ledger.update(self.hash, |account, _| {
            let outbox = account.outbox.as_mut()?;
            outbox.fail(self.id)?.delivery.fail(false);
            outbox.start_over();
            outbox.is_held = false;
            Some(())
        });
    }

    /// Lets this send go without its idempotency key, if that cannot apply the adjustment twice.
    /// Returns whether it may. If the reply is then lost, the adjustment is dropped.
    pub(crate) fn waive_idempotency_key(&mut self) -> bool {
        let waive = |account: &mut Account, _| {
            Some(account.outbox.as_mut()?.waive_idempotency_key(self.id))
        };
        let is_waived = self.ledger.update(self.hash, waive) == Some(true);
        if is_waived {
            self.idempotency_key = None;
        }
        is_waived
    }

    /// Redis will never take the adjustment.
    pub(crate) fn give_up(self, cause: &Error) {
        let remove = |account: &mut Account, _| account.outbox.as_mut()?.remove(self.id);
        if self.ledger.update(self.hash, remove).is_some() {
            self.ledger.losses.count(1, &cause.to_string());
        }
    }
}
