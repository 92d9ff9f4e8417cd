//! Sends every outbox, in *rounds*, until Redis has confirmed them all: in the background, for a
//! flush, or before the process exits.

use std::{
    sync::{Arc, Weak, atomic::Ordering::*, mpsc},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::{
    task::coop::consume_budget,
    time::{sleep, timeout},
};

use super::{Condition, Ledger};
use crate::{
    model::{Check, Error, ErrorKind},
    tasks, telemetry,
};

const ROUND_PAUSE: Duration = Duration::from_millis(100);
const FLUSH_PAUSE: Duration = Duration::from_millis(10);
/// The longest that dropping a limiter's last handle waits.
const EXIT_WAIT: Duration = Duration::from_secs(1);
/// How many accounts are sent at once, at first and at most.
const MIN_ACCOUNTS: usize = 4;
const MAX_ACCOUNTS: usize = 1_024;
/// The accounts that are sent at once fill at most this fraction of a server's queue, which leaves
/// the rest to checks.
const QUEUE_SHARE: usize = 4;
/// A round ends once it has met so many held outboxes that still cannot be sent, and the next goes on
/// from there. To look at all of them ten times a second would take a core.
const MAX_PASSED_OVER: usize = 2_000;

/// The guard of [`Ledger::await_late_reply`]. Dropping it ends the wait.
pub(crate) struct LateReply(Arc<Ledger>, u64);

impl Drop for LateReply {
    fn drop(&mut self) {
        self.0.late_replies.lock().remove(&self.1);
    }
}

/// One pass over the outboxes. It sends them in groups, which double in size while Redis answers
/// with next to no wait and halve otherwise, so that only spare capacity is used.
struct Round<'a> {
    ledger: &'a Arc<Ledger>,
    /// A check of each account in the next group.
    ready: Vec<Check>,
    /// How many accounts make a group.
    size: usize,
    /// The time in which the servers answer if they have capacity to spare.
    spare_round_trip: Duration,
    /// How many outboxes could not be sent. See [`MAX_PASSED_OVER`].
    passed_over: usize,
    has_confirmed_any: bool,
    has_met_live_server: bool,
}

impl<'a> Round<'a> {
    async fn run(ledger: &'a Arc<Ledger>) -> Self {
        let mut round = Self {
            ledger,
            ready: Vec::new(),
            size: MIN_ACCOUNTS,
            spare_round_trip: Duration::ZERO,
            passed_over: 0,
            has_confirmed_any: false,
            has_met_live_server: false,
        };
        for stripe in &ledger.stripes {
            let due = Vec::from_iter(stripe.lock().due.iter().copied());
            round.visit_each(due).await;
        }
        for _ in 0..ledger.stripes.len() {
            let index = ledger.stripes_visited.fetch_add(1, Relaxed) % ledger.stripes.len();
            let held = Vec::from_iter(ledger.stripes[index].lock().held.iter().copied());
            round.visit_each(held).await;
            if round.passed_over >= MAX_PASSED_OVER {
                break;
            }
        }
        round.send().await;
        round
    }

    async fn visit_each(&mut self, hashes: Vec<u64>) {
        let most = (self.ledger.max_queue / QUEUE_SHARE).clamp(1, MAX_ACCOUNTS);
        for hash in hashes {
            // The probe that would end an outage runs on this thread too.
            consume_budget().await;
            self.visit(hash);
            if self.ready.len() >= self.size.min(most) {
                self.send().await;
            }
        }
    }

    /// Tidies an account's outbox, and puts the account among the ready if it can be sent.
    fn visit(&mut self, hash: u64) {
        let ledger = self.ledger;
        let check = ledger.update(hash, |account, now| {
            ledger.tidy(account, now, Instant::now());
            Some(account.outbox.as_ref()?.iter().next()?.check.clone())
        });
        let Some(check) = check else { return };
        let condition = ledger.condition(&check, None);
        let is_ready = ledger.update(hash, |account, _| {
            let must_hold = ledger.must_hold(account, condition);
            let outbox = account.outbox.as_mut()?;
            if must_hold {
                outbox.hold_as_late();
                self.passed_over += 1;
            }
            Some(!must_hold && outbox.has_any_to_send())
        });
        let Some(is_ready) = is_ready else { return };
        self.has_met_live_server |= condition != Condition::Down;
        if let Condition::Up { spare_round_trip, .. } = condition {
            self.spare_round_trip = self.spare_round_trip.max(spare_round_trip);
        }
        if is_ready {
            self.ready.push(check);
        }
    }

    async fn send(&mut self) {
        let started = Instant::now();
        let count = self.ready.len();
        let replies = join_all(self.ready.drain(..).filter_map(|it| self.ledger.resend(&it))).await;
        self.has_confirmed_any |= replies.iter().any(Result::is_ok);
        let has_spare_capacity = started.elapsed() <= self.spare_round_trip;
        let size = if has_spare_capacity { 2 * count } else { count / 2 };
        self.size = size.max(MIN_ACCOUNTS);
        telemetry::report_unsent();
    }
}

impl Ledger {
    /// Makes flushes wait for a check that has timed out. Its reply will say what Redis has
    /// charged, which can call for an adjustment.
    pub(crate) fn await_late_reply(self: &Arc<Self>) -> LateReply {
        let event = self.next_event();
        self.late_replies.lock().insert(event);
        LateReply(self.clone(), event)
    }

    /// Waits until Redis has confirmed every adjustment that has been made so far.
    pub(crate) async fn flush(self: &Arc<Self>, max_wait: Duration) -> Result<(), Error> {
        let started = self.next_event();
        let awaits_reply = || self.late_replies.lock().first().is_some_and(|it| *it < started);
        let mut last_id = self.last_id.load(Relaxed);
        let flushing = async {
            while awaits_reply() {
                sleep(FLUSH_PAUSE).await;
            }
            last_id = self.last_id.load(Relaxed);
            while self.holds_any_up_to(last_id) {
                if !Round::run(self).await.has_confirmed_any && self.holds_any_up_to(last_id) {
                    sleep(FLUSH_PAUSE).await;
                }
            }
        };
        // Time can run out in a pause during which everything has been confirmed.
        let has_timed_out = timeout(max_wait, flushing).await.is_err();
        telemetry::report_unsent();
        if has_timed_out && (awaits_reply() || self.holds_any_up_to(last_id)) {
            let message =
                format!("Redis has not confirmed every release and charge within {max_wait:?}");
            return Err(Error::new(ErrorKind::Timeout, message));
        }
        match self.losses.take_unreported() {
            0 => Ok(()),
            dropped => Err(Error::new(
                ErrorKind::Overloaded,
                format_args!(
                    "{dropped} of this limiter's late charges, refunds and blocks were dropped, and \
                     Redis will not hear of them; the log has the cause"
                ),
            )),
        }
    }

    /// Whether an adjustment with an id up to `id` is unconfirmed.
    fn holds_any_up_to(&self, id: u64) -> bool {
        self.stripes.iter().any(|stripe| {
            let stripe = stripe.lock();
            let oldest = |hash| stripe.accounts.get(hash)?.outbox.as_ref()?.iter().next();
            stripe.due.iter().chain(&stripe.held).filter_map(oldest).any(|it| it.id <= id)
        })
    }

    /// Blocks the thread for a moment, while servers that are up take what is unsent.
    ///
    /// The limiter's own thread does the sending, since the caller's runtime may be blocked or ending.
    pub(crate) fn send_before_exit(self: &Arc<Self>) {
        if self.unconfirmed.load(SeqCst) == 0 {
            return;
        }
        let Some(transport) = self.transport.upgrade() else { return };
        let ledger = self.clone();
        let (is_done, done) = mpsc::channel::<()>();
        let sending = async move {
            ledger.start_over(|_| true);
            while Round::run(&ledger).await.has_met_live_server
                && ledger.unconfirmed.load(SeqCst) > 0
            {
                sleep(FLUSH_PAUSE).await;
            }
            drop((transport, ledger, is_done));
        };
        tasks::spawn_in_background(async { drop(timeout(EXIT_WAIT, sending).await) });
        if !tasks::is_background_thread() {
            // Nothing is ever sent on the channel, which closes as the task ends.
            let _ = done.recv_timeout(EXIT_WAIT);
        }
    }

    /// Makes sure that a task sends whatever is unconfirmed.
    pub(super) fn keep_sending(self: &Arc<Self>) {
        let is_needed = self.unconfirmed.load(SeqCst) > 0 && !self.has_task.load(SeqCst);
        if is_needed && !self.has_task.swap(true, SeqCst) {
            tasks::spawn_in_background(send_until_confirmed(Arc::downgrade(self)));
        }
    }
}

async fn send_until_confirmed(ledger: Weak<Ledger>) {
    sleep(ROUND_PAUSE).await;
    while let Some(ledger) = ledger.upgrade() {
        let has_confirmed_any = Round::run(&ledger).await.has_confirmed_any;
        if ledger.unconfirmed.load(SeqCst) == 0 {
            ledger.has_task.store(false, SeqCst);
            // Something may have been added by a thread that still saw this task.
            return ledger.keep_sending();
        }
        drop(ledger);
        if !has_confirmed_any {
            sleep(ROUND_PAUSE).await;
        }
    }
}
