//! An instance's side of the controls: it obeys them from memory, and talks to the store in the
//! background.

pub(super) mod in_force;
mod replica;
mod tally;

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicI64, Ordering},
    },
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::{Mutex, RwLock};

use self::{
    in_force::InForce,
    replica::{Backup, Canary},
    tally::Tally,
};
use super::{
    Control,
    control::read_changes,
    published::Publisher,
    top::{DENIALS, REQUESTS, addition},
};
use crate::{
    clock::Clock,
    limiter::{Controls, RuleList},
    model::{Decision, PendingDecision},
    store::operator_data::{OperatorData, StoreFuture},
    tasks,
    telemetry::Throttle,
};

const CATCH_UP_PAUSE: Duration = Duration::from_millis(500);
const PUBLISH_PAUSE: Duration = Duration::from_secs(2);
const SWEEP_PAUSE: Duration = Duration::from_secs(60);

struct Instance {
    operator_data: Arc<dyn OperatorData>,
    clock: Clock,
    /// The store's clock less this instance's, in milliseconds.
    clock_offset: AtomicI64,
    has_read_clock: AtomicBool,
    in_force: RwLock<InForce>,
    /// Spares requests the lock while nothing is in force.
    has_any: AtomicBool,
    /// The number of the first change that has not been read. Held while changes are read.
    next_change: tokio::sync::Mutex<u64>,
    backup: Backup,
    tally: Tally,
    publisher: Mutex<Publisher>,
    /// Held while publishing, so that whoever publishes next finds all earlier counts written.
    canary: tokio::sync::Mutex<Canary>,
}

pub(super) fn start(operator_data: Arc<dyn OperatorData>, clock: Clock) -> Arc<dyn Controls> {
    let instance = Arc::new(Instance {
        operator_data,
        clock,
        clock_offset: 0.into(),
        has_read_clock: false.into(),
        in_force: RwLock::default(),
        has_any: false.into(),
        next_change: 0.into(),
        backup: Backup::default(),
        tally: Tally::default(),
        publisher: Mutex::new(Publisher::new()),
        canary: Canary::new().into(),
    });
    repeat(&instance, CATCH_UP_PAUSE, Instance::catch_up);
    repeat(&instance, PUBLISH_PAUSE, Instance::publish);
    repeat(&instance, SWEEP_PAUSE, Instance::sweep);
    instance
}

/// Does `chore` for as long as the instance lives: soon after the start, and then after each `pause`.
fn repeat(instance: &Arc<Instance>, pause: Duration, chore: fn(&Instance) -> StoreFuture<'_, ()>) {
    let instance = Arc::downgrade(instance);
    tasks::spawn_in_background(async move {
        let warnings = Throttle::default();
        tokio::time::sleep(CATCH_UP_PAUSE / 5).await;
        while let Some(instance) = instance.upgrade() {
            if let Err(cause) = chore(&instance).await
                && warnings.is_due()
            {
                tracing::warn!(%cause, "operator controls are out of date; known bans and overrides hold");
            }
            drop(instance);
            tokio::time::sleep(pause).await;
        }
    });
}

impl Instance {
    fn now(&self) -> u64 {
        self.clock.now_ms().saturating_add_signed(self.clock_offset.load(Ordering::Relaxed))
    }

    fn read_clock(&self) -> StoreFuture<'_, u64> {
        Box::pin(async {
            let now = self.operator_data.now().await?;
            let offset = (now as i64).saturating_sub_unsigned(self.clock.now_ms());
            self.clock_offset.store(offset, Ordering::Relaxed);
            self.has_read_clock.store(true, Ordering::Release);
            Ok(now)
        })
    }

    fn update(&self, change: impl FnOnce(&mut InForce)) {
        let mut in_force = self.in_force.write();
        change(&mut in_force);
        self.has_any.store(!in_force.is_empty(), Ordering::Release);
    }

    fn sweep(&self) -> StoreFuture<'_, ()> {
        self.update(|in_force| in_force.drop_ended(self.now()));
        self.backup.drop_ended(self.now());
        Box::pin(std::future::ready(Ok(())))
    }
}

impl Controls for Instance {
    fn apply(&self, pending: &mut PendingDecision) -> bool {
        if !self.has_any.load(Ordering::Acquire) {
            return false;
        }
        let (in_force, mut is_banned) = (self.in_force.read(), false);
        for outcome in pending.outcomes_mut() {
            is_banned |= outcome.is_enforced() && in_force.bans(&outcome.check.key, || self.now());
            in_force.apply_override(&mut outcome.check, || self.now());
        }
        is_banned
    }

    #[cfg(feature = "rule-file")]
    fn bans(&self, key: &crate::model::Key) -> bool {
        self.has_any.load(Ordering::Acquire) && self.in_force.read().bans(key, || self.now())
    }

    fn count(&self, decision: &Decision) {
        self.tally.count(decision);
    }

    fn list(&self, rules: Weak<RuleList>) {
        self.publisher.lock().add_list(rules);
    }

    fn catch_up(&self) -> StoreFuture<'_, ()> {
        Box::pin(async {
            let mut next = self.next_change.lock().await;
            // Controls end by the store's clock, so none is taken in before that is known.
            if !self.has_read_clock.load(Ordering::Acquire) {
                self.read_clock().await?;
            }
            let take = |page: Vec<Control>| {
                self.update(|in_force| page.iter().for_each(|control| in_force.set(control)));
                self.backup.keep(page);
            };
            read_changes(&*self.operator_data, &mut next, take).await
        })
    }

    fn publish(&self) -> StoreFuture<'_, ()> {
        Box::pin(async {
            let mut canary = self.canary.lock().await;
            // Taken first, so that counts from an outage are dropped and not put in a later minute.
            let tallies = self.tally.take();
            let now = self.read_clock().await?;
            if canary.is_lost(&*self.operator_data).await? {
                self.publisher.lock().forget_notes();
                // Redis may have gone back to older records, which new instances will obey.
                *self.next_change.lock().await = 0;
                self.backup.restore(&*self.operator_data, now).await?;
            }
            canary.write(&*self.operator_data, now).await?;
            let (mut writes, mut seen) = (Vec::new(), Vec::new());
            for tally in tallies {
                let requests = tally.requests.ranked();
                writes.extend(addition(REQUESTS, &requests, now));
                writes.extend(addition(DENIALS, &tally.denials.ranked(), now));
                seen.extend(requests.into_iter().map(|(_, check)| check));
            }
            writes.extend(self.publisher.lock().writes(&seen, now));
            let writing = writes.into_iter().map(|write| self.operator_data.write(write));
            let written: Result<(), _> = join_all(writing).await.into_iter().collect();
            written.inspect_err(|_| self.publisher.lock().forget_notes())
        })
    }
}
