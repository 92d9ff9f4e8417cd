//! Tells a server that has moved further away from one that has a queue.

use std::time::Duration;

use super::{CALM_SHARE, CROWDED_SHARE, Call, Flow, LIGHT_LOAD, MIN_LIMIT};

/// Two calls that left this fraction of the deadline apart can tell distance from a queue.
const APART_SHARE: u32 = 16;

/// A call that was late under a light load. It is kept until those behind it have shown why.
#[derive(Clone, Copy)]
pub(super) struct Surprise {
    left_at: Duration,
    round_trip: Duration,
    /// The limit before it.
    limit: usize,
}

impl Flow {
    /// A delay that is within the target is distance too, if it lasts while nothing waits for room.
    pub(super) fn review_small_delay(&mut self, call: Call, round_trip: Duration) {
        let is_slow =
            self.quiet.is_some_and(|quiet| round_trip > quiet + self.deadline / CALM_SHARE);
        let has_room_to_spare = call.load * 4 <= self.limit * 3;
        let (fastest, lasted) = self.slow_at_ease.take().unwrap_or((round_trip, Duration::ZERO));
        if !is_slow || !has_room_to_spare || round_trip > self.target() {
            return;
        }
        let (fastest, lasted) =
            (fastest.min(round_trip), lasted + round_trip / (self.calls as u32 + 1));
        if lasted > 8 * self.deadline {
            self.quiet = Some(fastest);
        } else {
            self.slow_at_ease = Some((fastest, lasted));
        }
    }

    /// A late reply can mean a longer way, as after a failover, and not a queue. It is treated as a
    /// queue, unless the delay came at once and is steady, or stays at the least load.
    pub(super) fn review_distance(&mut self, call: Call, round_trip: Duration) {
        let is_late = round_trip > self.target();
        // Calls that overlap share their time.
        let elapsed = round_trip / (self.calls as u32 + 1);
        if let Some((old_quiet, trial)) = self.on_trial.take() {
            if is_late {
                self.quiet = self.quiet.min(Some(old_quiet));
            } else {
                self.on_trial = trial.checked_sub(elapsed).map(|trial| (old_quiet, trial));
            }
            return;
        }
        let is_at_min = is_late && self.limit <= 2 * MIN_LIMIT;
        self.late_at_min = if is_at_min { self.late_at_min + elapsed } else { Duration::ZERO };
        if self.late_at_min > 2 * self.deadline {
            self.take_as_distance(round_trip);
        } else if self.confirms_sudden_delay(call, round_trip) {
            self.on_trial = self.quiet.map(|quiet| (quiet, 8 * self.deadline));
            self.take_as_distance(round_trip);
            self.limit = self.burst();
        }
    }

    /// Whether this call took as long as a surprisingly late one that left well before it. Distance
    /// delays all calls alike. Those that wait in a queue are answered together, or later and later.
    fn confirms_sudden_delay(&mut self, call: Call, round_trip: Duration) -> bool {
        let Some(first) = self.surprise.take() else {
            let was_at_ease = self.quiet.is_some() && !self.is_crowded() && call.load <= LIGHT_LOAD;
            let surprise = Surprise { left_at: call.left_at, round_trip, limit: self.limit };
            self.surprise = (was_at_ease && round_trip > self.target()).then_some(surprise);
            return false;
        };
        if round_trip < self.quiet.unwrap_or_default() + self.deadline / CALM_SHARE {
            // It was a hiccup.
            self.limit = self.limit.max(first.limit);
            return false;
        }
        let apart = call.left_at.saturating_sub(first.left_at);
        let difference = round_trip.abs_diff(first.round_trip);
        if apart >= first.round_trip {
            // Less is in flight by now. A delay near the target is a flood's usual one, and proves nothing.
            return round_trip > self.target() * 3 / 2 && difference < self.deadline / CALM_SHARE;
        }
        let is_confirmed = apart >= self.deadline / APART_SHARE && difference <= apart / 2;
        let is_open = !is_confirmed && difference <= self.deadline / CROWDED_SHARE;
        self.surprise = is_open.then_some(first);
        is_confirmed
    }

    fn take_as_distance(&mut self, round_trip: Duration) {
        // At the greatest such distance, the target is three quarters of the deadline.
        self.quiet = self.quiet.max(Some(round_trip.min(self.deadline * 2 / 3)));
        (self.late_at_min, self.surprise, self.crowded_for) = (Duration::ZERO, None, 0);
    }
}
