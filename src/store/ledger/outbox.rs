//! The adjustments of one account that Redis has not confirmed, in the order that they were made.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{
    adjustment::{Adjustment, AdjustmentKind, Charges},
    delivery::{Delivery, MAX_IDEMPOTENCY_LIFE},
};
use crate::{
    model::{Check, Lockout},
    store::{Action, state::CounterState},
};

/// A send that has no answer after this may be stuck in a runtime that is idle.
const STUCK: Duration = Duration::from_secs(1);
/// A debit that is not late never expires, so its idempotency key must outlast any send of it that
/// is stuck.
const MIN_IDEMPOTENCY_LIFE_MS: u64 = 10_000;
/// How far back a charge looks for a debit to join.
const MERGE_DEPTH: usize = 8;
/// So many charges take as much memory as an adjustment.
const CHARGES_PER_ADJUSTMENT: usize = 16;

#[derive(Default)]
pub(super) struct Outbox {
    adjustments: VecDeque<Adjustment>,
    /// How many charges the debits hold in all.
    charges: usize,
    /// The place of the next adjustment to send. Those before it are on their way.
    next: usize,
    /// When the front adjustment was last sent or confirmed. After [`STUCK`] without either, all are
    /// sent again.
    last_progress: Option<Instant>,
    /// The adjustments in flight were sent by the limiter's own runtime. A caller's check goes on
    /// another connection and could overtake them, so the caller sends them again.
    went_in_background: bool,
    /// An outbox is *held* from when a send fails, or is kept back from a server that is down or
    /// overloaded, until its next send or timely debit. Only held outboxes are dropped for room.
    pub(super) is_held: bool,
    /// What Redis last said, with these adjustments applied. Worked out again after each reply.
    pub(super) current: Option<CounterState>,
    /// The usage including the checks that have overtaken this outbox since its last confirmation.
    /// See [`claim_headroom`](super::account::Account::claim_headroom).
    pub(super) claimed: u64,
}

/// One send of an adjustment.
pub(super) struct Attempt {
    pub(super) id: u64,
    pub(super) action: Action,
    pub(super) check: Check,
    pub(super) charges: Charges,
    pub(super) idempotency_key: Option<IdempotencyKey>,
}

/// Lets an adjustment be sent again safely. Beside each counter, Redis keeps the last id that it
/// has applied for this limiter, and it skips any id that is not higher.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct IdempotencyKey {
    pub(crate) id: u64,
    /// The id that has to be applied first, or 0.
    pub(crate) after: u64,
    pub(crate) lifetime_ms: u64,
}

impl Outbox {
    pub(super) fn len(&self) -> usize {
        self.adjustments.len()
    }

    /// The outbox's memory, counted in adjustments.
    pub(super) fn size(&self) -> usize {
        self.len() + self.charges / CHARGES_PER_ADJUSTMENT
    }

    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = &Adjustment> {
        self.adjustments.iter()
    }

    /// Whether the outbox has no refund, lockout, block or slot.
    pub(super) fn has_only_charges(&self) -> bool {
        self.iter().all(Adjustment::is_charge)
    }

    pub(super) fn has_any_to_send(&self) -> bool {
        self.next < self.len()
    }

    /// The check of the first adjustment, if that is on its way.
    pub(super) fn in_flight(&self) -> Option<&Check> {
        self.adjustments.front().filter(|_| self.next > 0).map(|adjustment| &adjustment.check)
    }

    pub(super) fn push(&mut self, adjustment: Adjustment) -> &mut Adjustment {
        if self.adjustments.is_empty() {
            // Most accounts never have a second.
            self.adjustments.reserve_exact(1);
        }
        let place = self.len();
        self.charges += adjustment.charge_count();
        self.adjustments.push_back(adjustment);
        &mut self.adjustments[place]
    }

    /// The place of an unsent debit that can take a charge of `check` at `now`.
    pub(super) fn debit_for(&self, check: &Check, is_late: bool, now: u64) -> Option<usize> {
        // A refund lifts a lockout, so a charge that may start one must stay behind it.
        let has_lockout = check.rule.lockout() != Lockout::Off;
        let may_pass =
            |it: &Adjustment| !has_lockout || !matches!(it.kind, AdjustmentKind::Refund(_));
        let latest = self.adjustments.iter().enumerate().rev().take(MERGE_DEPTH);
        let mut reachable = latest.take_while(|(_, it)| may_pass(it));
        reachable.find(|(_, it)| it.can_take(check, is_late, now)).map(|(place, _)| place)
    }

    /// Adds a charge to the debit at `place`.
    pub(super) fn add(
        &mut self,
        place: usize,
        cost: u64,
        locked_until: u64,
        now: u64,
    ) -> &mut Adjustment {
        let debit = &mut self.adjustments[place];
        self.charges -= debit.charge_count();
        debit.add(cost, locked_until, now);
        self.charges += debit.charge_count();
        debit
    }

    /// Makes an unsent block last until `end`. `false` if there is none at the back.
    pub(super) fn extend_block(&mut self, end: u64) -> bool {
        let Some(last) = self.adjustments.back_mut() else { return false };
        let AdjustmentKind::Block { until } = &mut last.kind else { return false };
        if last.delivery != Delivery::Unsent {
            return false;
        }
        *until = end.max(*until);
        last.expires = *until;
        true
    }

    /// The debit that holds a charge of `check` at `time`, and that charge's place in it.
    pub(super) fn debit_with(
        &mut self,
        check: &Check,
        time: u64,
        may_hold: impl Fn(&Adjustment) -> bool,
    ) -> Option<(&mut Adjustment, usize)> {
        self.adjustments
            .iter_mut()
            .rev()
            .filter(|it| may_hold(it))
            .find_map(|it| it.place_of(check, time).map(|place| (it, place)))
    }

    /// Takes the lockout that ends at `until` out of an unsent debit. `false` if none has it.
    pub(super) fn cancel_lockout(&mut self, until: u64, now: u64) -> bool {
        for adjustment in self.adjustments.iter_mut().filter(|it| it.delivery == Delivery::Unsent) {
            if let Some(debit) = adjustment.debit_mut().filter(|it| it.locked_until == until) {
                debit.locked_until = 0;
                adjustment.update_expiry(now);
                return true;
            }
        }
        false
    }

    /// Cancels what a reset of `check` erases: every lockout and block, and the counter's charges.
    pub(super) fn cancel_for_reset(&mut self, check: &Check, now: u64) {
        for adjustment in &mut self.adjustments {
            let is_same_key = adjustment.check.window_at(now) == check.window_at(now);
            match &mut adjustment.kind {
                AdjustmentKind::Debit(debit) => {
                    debit.locked_until = 0;
                    if is_same_key {
                        debit.charges.iter_mut().for_each(|(_, amount)| *amount = 0);
                    }
                }
                AdjustmentKind::Block { until } => *until = 0,
                AdjustmentKind::Refund(_) => continue,
            }
            adjustment.update_expiry(now);
        }
        self.remove_where(|adjustment| adjustment.has_expired(now));
    }

    pub(super) fn shift(&mut self, offset: i64, now: u64) {
        self.adjustments.iter_mut().for_each(|adjustment| adjustment.shift(offset, now));
        self.current = None;
    }

    /// Keeps the outbox back from a server that cannot take it now, which makes its debits late.
    pub(super) fn hold_as_late(&mut self) {
        self.is_held = true;
        self.adjustments.iter_mut().for_each(Adjustment::make_late);
    }

    /// Removes what has expired, and what has been in doubt for too long. Returns how many were in
    /// doubt.
    pub(super) fn tidy(&mut self, now: u64, instant: Instant) -> usize {
        self.remove_where(|adjustment| adjustment.has_expired(now));
        if self.last_progress.is_some_and(|progress| instant > progress + STUCK) {
            self.start_over();
        }
        self.remove_where(|it| {
            it.needs_idempotency_key() && it.delivery.is_too_old_to_repeat(instant)
        })
    }

    /// Takes the next adjustment to send, if its id is above `after_id`.
    pub(super) fn take_next(
        &mut self,
        after_id: u64,
        in_background: bool,
        now: u64,
    ) -> Option<Attempt> {
        if self.went_in_background && !in_background {
            self.start_over();
        }
        let previous = self.next.checked_sub(1).map_or(0, |place| self.adjustments[place].id);
        let adjustment = self.adjustments.get_mut(self.next).filter(|it| it.id > after_id)?;
        let instant = Instant::now();
        if !adjustment.delivery.send(instant) {
            return None;
        }
        if self.next == 0 {
            self.last_progress = Some(instant);
        }
        self.next += 1;
        self.went_in_background = in_background;
        self.is_held = false;

        let (action, check, charges) = adjustment.action(now);
        let least_life = if action == Action::Debit { MIN_IDEMPOTENCY_LIFE_MS } else { 0 };
        let lifetime_ms = adjustment.expires.saturating_sub(now);
        let lifetime_ms = lifetime_ms.clamp(least_life, MAX_IDEMPOTENCY_LIFE.as_millis() as u64);
        let key = IdempotencyKey { id: adjustment.id, after: previous, lifetime_ms };
        let idempotency_key = adjustment.needs_idempotency_key().then_some(key);
        Some(Attempt { id: adjustment.id, action, check, charges, idempotency_key })
    }

    /// Ends a send that failed. The adjustment is sent again, and so are all that follow it.
    pub(super) fn fail(&mut self, id: u64) -> Option<&mut Adjustment> {
        let place = self.place_of(id)?;
        self.next = self.next.min(place);
        self.is_held = true;
        self.adjustments.get_mut(place)
    }

    /// Lets the next send start from the first adjustment, which may be held up in another runtime.
    pub(super) fn start_over(&mut self) {
        self.next = 0;
        self.went_in_background = false;
    }

    /// The idempotency key also keeps adjustments in order, so only the first can do without it.
    pub(super) fn waive_idempotency_key(&mut self, id: u64) -> bool {
        self.adjustments
            .front_mut()
            .is_some_and(|it| it.id == id && it.delivery.waive_idempotency_key())
    }

    /// Takes out an adjustment that is confirmed or given up. `None` if it is gone already.
    pub(super) fn remove(&mut self, id: u64) -> Option<Adjustment> {
        let place = self.place_of(id)?;
        let adjustment = self.adjustments.remove(place)?;
        self.charges -= adjustment.charge_count();
        self.claimed = 0;
        if place < self.next {
            self.next -= 1;
        }
        if place == 0 {
            self.last_progress = Some(Instant::now());
        }
        Some(adjustment)
    }

    /// Returns how many it removed.
    pub(super) fn remove_where(&mut self, is_removed: impl Fn(&Adjustment) -> bool) -> usize {
        let before = self.len();
        self.next -= self.iter().take(self.next).filter(|it| is_removed(it)).count();
        self.adjustments.retain(|adjustment| !is_removed(adjustment));
        self.charges = self.iter().map(Adjustment::charge_count).sum();
        before - self.len()
    }

    fn place_of(&self, id: u64) -> Option<usize> {
        self.adjustments.binary_search_by_key(&id, |adjustment| adjustment.id).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::{Quota, Receipt},
        store::ledger::adjustment::Debit,
    };

    fn check(quota: &str) -> Check {
        Check::new(quota.parse::<Quota>().unwrap(), "alice")
    }

    /// An outbox with a late charge of 1 at each of `times`. The ids count from 1.
    fn charged(quota: &str, times: impl IntoIterator<Item = u64>) -> Outbox {
        let mut outbox = Outbox::default();
        let check = check(quota);
        for at in times {
            let id = outbox.len() as u64 + 1;
            let debit = AdjustmentKind::Debit(Debit::new(at, 1, true));
            match outbox.debit_for(&check, true, at) {
                Some(place) => outbox.add(place, 1, 0, at),
                None => outbox.push(Adjustment::new(id, check.clone(), debit, at)),
            };
        }
        outbox
    }

    fn refunds(count: u64) -> Outbox {
        let mut outbox = Outbox::default();
        for id in 1..=count {
            outbox.push(Adjustment::new(
                id,
                check("9/day"),
                AdjustmentKind::Refund(Receipt::at(1)),
                1,
            ));
        }
        outbox
    }

    fn amounts(outbox: &Outbox) -> Vec<Vec<u64>> {
        let of = |it: &Adjustment| it.debit().unwrap().charges.iter().map(|it| it.1).collect();
        outbox.iter().map(of).collect()
    }

    fn send_all(outbox: &mut Outbox, in_background: bool) -> Vec<(u64, u64)> {
        let next = || {
            outbox
                .take_next(0, in_background, 0)?
                .idempotency_key
                .map(|idempotency_key| (idempotency_key.id, idempotency_key.after))
        };
        std::iter::from_fn(next).collect()
    }

    fn fail(outbox: &mut Outbox, id: u64, may_have_run: bool) -> bool {
        outbox.fail(id).unwrap().delivery.fail(may_have_run)
    }

    #[test]
    fn charges_on_one_redis_key_share_a_debit() {
        let times = [1_000, 1_000, 1_400, 2_100];
        assert_eq!(amounts(&charged("9/s", times)), [[3], [1]]);
        assert_eq!(amounts(&charged("9/s sliding-window", times)), [[3, 1]]);
        assert_eq!(amounts(&charged("9/2s sliding-log", times)), [[2, 1, 1]]);
        assert_eq!(amounts(&charged("3/s token-bucket", times)), [[3], [1]]);
    }

    #[test]
    fn long_sliding_log_takes_a_bounded_number_of_charges() {
        let [amounts] = &amounts(&charged("100000/minute sliding-log", 1..=60_000))[..] else {
            panic!("it is more than one debit")
        };
        assert!(amounts.len() <= 257, "{}", amounts.len());
        assert_eq!(amounts.iter().sum::<u64>(), 60_000);
    }

    #[test]
    fn debit_that_may_have_run_takes_no_further_charge() {
        for (may_have_run, is_merged) in [(true, false), (false, true)] {
            let mut outbox = charged("9/hour", [5]);
            send_all(&mut outbox, false);
            fail(&mut outbox, 1, may_have_run);
            assert_eq!(outbox.debit_for(&check("9/hour"), true, 6).is_some(), is_merged);
        }
    }

    #[test]
    fn failure_sends_that_adjustment_and_the_later_ones_again() {
        let mut outbox = refunds(3);
        assert_eq!(send_all(&mut outbox, false), [(1, 0), (2, 1), (3, 2)]);
        outbox.remove(1);
        fail(&mut outbox, 2, true);
        assert_eq!(send_all(&mut outbox, false), [(2, 0), (3, 2)]);
    }

    #[test]
    fn caller_repeats_what_the_background_has_in_flight_so_that_its_check_comes_after() {
        let mut outbox = charged("9/s", [1]);
        let sent = [true, true, false, false].map(|it| send_all(&mut outbox, it).len());
        assert_eq!(sent, [1, 0, 1, 0]);
    }

    #[test]
    fn adjustment_that_went_without_its_idempotency_key_is_repeated_only_if_it_did_not_run() {
        let mut outbox = charged("9/s", [1]);
        send_all(&mut outbox, false);
        assert!(outbox.waive_idempotency_key(1));
        outbox.start_over();
        assert_eq!(send_all(&mut outbox, false), []);
        assert!(fail(&mut outbox, 1, false));
        assert_eq!(send_all(&mut outbox, false), [(1, 0)]);
        assert!(outbox.waive_idempotency_key(1) && !fail(&mut outbox, 1, true));
    }

    #[test]
    fn adjustment_in_doubt_keeps_its_idempotency_key() {
        let mut outbox = charged("9/s", [1]);
        send_all(&mut outbox, false);
        fail(&mut outbox, 1, true);
        send_all(&mut outbox, false);
        assert!(!outbox.waive_idempotency_key(1));
    }

    #[test]
    fn stuck_adjustment_is_sent_again_though_later_ones_are_confirmed() {
        let mut outbox = refunds(2);
        send_all(&mut outbox, false);
        let sent = outbox.last_progress.unwrap();
        outbox.remove(2);
        outbox.tidy(2, sent + STUCK + Duration::from_nanos(1));
        assert_eq!(send_all(&mut outbox, false), [(1, 0)]);
    }

    #[test]
    fn adjustment_in_doubt_is_given_up_before_its_idempotency_key_can_expire() {
        let mut outbox = refunds(2);
        let idempotency_key = outbox.take_next(0, false, 2).unwrap().idempotency_key.unwrap();
        assert_eq!(outbox.tidy(2, Instant::now() + Duration::from_secs(60)), 0);
        assert_eq!(
            outbox.tidy(2, Instant::now() + Duration::from_millis(idempotency_key.lifetime_ms)),
            1
        );
        assert_eq!(send_all(&mut outbox, false), [(2, 0)]);
    }
}
