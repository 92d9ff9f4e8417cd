//! What Redis last said of each counter, which is where local limiting starts in an outage.

use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};

use parking_lot::{Mutex, MutexGuard};

use super::{
    capped_map::CappedMap,
    judge::{Lock, Reading},
};
use crate::algorithm::AnyUsage;

/// Keeps the time that one shard is locked for a clean-up well under a millisecond.
const SHARD_SIZE: usize = 1_600;
/// A spent quota that is back sooner than this gets no special protection.
const LONG_MS: u64 = 10_000;

pub(crate) struct LastSeen {
    shards: Box<[Mutex<CappedMap<Seen>>]>,
    /// Redis's clock less this instance's, in milliseconds.
    clock_offset: AtomicI64,
    /// Counts the calls that are sent and the replies that come, which puts them in order.
    events: AtomicU64,
}

#[derive(Clone, Copy)]
pub(crate) struct Seen {
    pub(crate) usage: AnyUsage,
    pub(crate) lock: Lock,
    pub(crate) at: u64,
    pub(crate) origin: Origin,
    clears_at: u64,
    /// How much of the capacity is used, from 0 to 1.
    share_used: f32,
    /// The event at which the latest reply about this counter came.
    received: u64,
}

/// The events at which a call was sent and its reply came.
#[derive(Clone, Copy)]
pub(crate) struct RoundTrip {
    pub(crate) sent: u64,
    pub(crate) received: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    /// Local limiting has not taken it up yet.
    Redis,
    /// A copy of a local counter, which outlives it if a flood of new keys pushes that out.
    Local,
}

impl LastSeen {
    pub(crate) fn new(max_keys: usize) -> Self {
        let shards = max_keys.div_ceil(SHARD_SIZE).clamp(1, 4_096);
        let shard = |_| Mutex::new(CappedMap::new(max_keys / shards));
        Self {
            shards: (0..shards).map(shard).collect(),
            clock_offset: AtomicI64::new(0),
            events: AtomicU64::new(0),
        }
    }

    pub(crate) fn next_event(&self) -> u64 {
        self.events.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Replies to calls that were in flight together can be handled in any order. Of those, the one
    /// with the most usage is kept.
    pub(crate) fn record_reply(
        &self,
        counter_hash: u64,
        reading: &Reading,
        now: u64,
        trip: RoundTrip,
    ) {
        let seen = Seen::new(reading, now, Origin::Redis, trip.received);
        self.record(counter_hash, seen, |entry| {
            let strictness =
                |it: &Seen| (it.lock.end(), it.clears_at, it.usage.used(&reading.limit, now));
            // A later step of the same call is later too.
            let is_later = trip.sent > entry.received || trip.received == entry.received;
            if is_later || strictness(&seen) > strictness(entry) {
                *entry = Seen { received: trip.received.max(entry.received), ..seen };
            }
        });
    }

    pub(crate) fn record_local(&self, counter_hash: u64, reading: &Reading, now: u64) {
        let seen = Seen::new(reading, now, Origin::Local, 0);
        self.record(counter_hash, seen, |entry| {
            // News from Redis that came in during a local decision is kept for the next one.
            if entry.origin == Origin::Local {
                *entry = Seen { received: entry.received, ..seen };
            }
        });
    }

    fn record(&self, counter_hash: u64, seen: Seen, update: impl FnOnce(&mut Seen)) {
        let mut shard = self.shard(counter_hash);
        shard.make_room(counter_hash, |other| other.importance(seen.at));
        shard.entries.entry(counter_hash).and_modify(update).or_insert(seen);
    }

    /// What is known of the counter. From now on it counts as taken up.
    pub(crate) fn take_up(&self, counter_hash: u64) -> Option<Seen> {
        let mut shard = self.shard(counter_hash);
        let entry = shard.entries.get_mut(&counter_hash)?;
        Some(std::mem::replace(entry, Seen { origin: Origin::Local, ..*entry }))
    }

    pub(crate) fn set_clock_offset(&self, offset: i64) {
        self.clock_offset.store(offset, Ordering::Relaxed);
    }

    /// What Redis's clock shows when this instance's shows `own_time`.
    pub(crate) fn redis_time(&self, own_time: u64) -> u64 {
        own_time.saturating_add_signed(self.clock_offset.load(Ordering::Relaxed))
    }

    fn shard(&self, counter_hash: u64) -> MutexGuard<'_, CappedMap<Seen>> {
        self.shards[counter_hash as usize % self.shards.len()].lock()
    }
}

impl Seen {
    fn new(
        Reading { limit, usage, lock }: &Reading,
        now: u64,
        origin: Origin,
        received: u64,
    ) -> Self {
        let (used, clears_at) = (usage.used(limit, now), usage.clears_at(limit));
        // No time says when a slot is freed, but it lapses after a period.
        let clears_at = if clears_at == 0 && used > 0 { now + limit.period } else { clears_at };
        let share_used = (used as f32 / limit.capacity.max(1) as f32).min(1.0);
        Self { usage: *usage, lock: *lock, at: now, origin, clears_at, share_used, received }
    }

    /// Lockouts and blocks come first, then long quotas that are spent. Among equals, it is how
    /// much is used times how long that lasts.
    fn importance(&self, now: u64) -> (bool, bool, u64) {
        let (locked_ms, used_ms) =
            (self.lock.end().saturating_sub(now), self.clears_at.saturating_sub(now));
        let is_long_spent = self.share_used >= 1.0 && used_ms > LONG_MS;
        (locked_ms > 0, is_long_spent, locked_ms.max((used_ms as f32 * self.share_used) as u64))
    }
}
