//! How much to send to a server: what it answers without building up a queue of its own.
//!
//! The fastest reply is the *quiet* round trip. Any time above it was spent queueing. The *target*
//! allows a little of that, which keeps the server busy. If the target is half of what a reply took,
//! then half of the work that was in flight would have met it, and that is the next limit. After a long
//! queue, the limit grows back slowly.
//!
//! Work is counted in weight, where one check of a fixed window weighs 1.

mod distance;
#[cfg(test)]
mod tests;

use std::time::Duration;

use self::distance::Surprise;

/// The target lies this fraction of the way from the quiet round trip to the deadline.
const QUEUEING_SHARE: u32 = 4;
/// Queueing for less than this fraction of the deadline means that the server has capacity to spare.
pub(crate) const CALM_SHARE: u32 = 32;
/// So much is always sent, so that replies keep coming.
const MIN_LIMIT: usize = 4;
/// While replies show no queue, a burst of this size leaves at once, and more to a distant server.
/// Even a slow server answers that much from each of many instances within the deadline.
const BURST: usize = 192;
/// A delay that appears at no more than this load is not of this instance's making.
const LIGHT_LOAD: usize = 64;
/// Queueing for more than this fraction of the deadline means that the server is crowded.
const CROWDED_SHARE: u32 = 8;
/// It counts as crowded until so many replies in a row have shown otherwise.
const CROWDED_REPLIES: u32 = 8;
/// Meanwhile, the limit grows by at most this fraction in a round trip.
const GROWTH_SHARE: usize = 8;
const MAX_LIMIT: usize = 32_768;

pub(crate) struct Flow {
    deadline: Duration,
    /// `None` until the first reply.
    quiet: Option<Duration>,
    latest: Duration,
    limit: usize,
    /// The weight of the calls that have no reply yet, and their number.
    in_flight: usize,
    calls: usize,
    /// How long the last replies have taken together, if all were late though the limit was at its least.
    late_at_min: Duration,
    /// The fastest of the last replies and how long they have taken together, if all were slower than
    /// `quiet` though the limit had room to spare.
    slow_at_ease: Option<(Duration, Duration)>,
    /// After `quiet` has been raised: its old value, and for how long it can still be put back.
    on_trial: Option<(Duration, Duration)>,
    surprise: Option<Surprise>,
    /// For how many more replies the server counts as crowded.
    crowded_for: u32,
}

/// A call in flight. It must end in [`Flow::finish`].
#[derive(Clone, Copy)]
pub(crate) struct Call {
    weight: usize,
    /// The weight that was in flight once it had left.
    load: usize,
    left_at: Duration,
}

/// The load that would have been answered in `target`, given that `load` took `round_trip`.
/// It is at most twice as much, since that has not been tried.
pub(crate) fn fitting(load: usize, round_trip: Duration, target: Duration) -> usize {
    scale(load, target, round_trip).min(2 * load)
}

fn scale(load: usize, times: Duration, over: Duration) -> usize {
    (load as f64 * times.as_secs_f64() / over.as_secs_f64().max(f64::MIN_POSITIVE)) as usize
}

impl Flow {
    pub(crate) fn new(deadline: Duration) -> Self {
        let (latest, late_at_min) = (Duration::ZERO, Duration::ZERO);
        Self {
            deadline,
            quiet: None,
            latest,
            limit: BURST,
            in_flight: 0,
            calls: 0,
            late_at_min,
            slow_at_ease: None,
            on_trial: None,
            surprise: None,
            crowded_for: 0,
        }
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    pub(crate) fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.calls == 0
    }

    /// How much more may leave now.
    pub(crate) fn room(&self) -> usize {
        self.limit.saturating_sub(self.in_flight)
    }

    pub(crate) fn quiet(&self) -> Option<Duration> {
        self.quiet
    }

    pub(crate) fn target(&self) -> Duration {
        let quiet = self.quiet.unwrap_or_default();
        quiet + self.deadline.saturating_sub(quiet) / QUEUEING_SHARE
    }

    /// Whether what is taken for distance may yet turn out to be a queue.
    pub(crate) fn is_unsure(&self) -> bool {
        self.on_trial.is_some()
    }

    /// The room at which a call should leave when there is more to send than fits. Filling each small
    /// gap would keep the calls small, and the server slow. Only a distant one needs calls to overlap.
    pub(crate) fn room_for_a_call(&self) -> usize {
        let on_the_way = scale(self.limit, self.quiet.unwrap_or_default(), self.target());
        self.limit - on_the_way.min(self.limit / 2)
    }

    pub(crate) fn latest(&self) -> Duration {
        self.latest
    }

    /// How long the latest call spent queueing.
    pub(crate) fn queueing(&self) -> Duration {
        self.latest.saturating_sub(self.quiet.unwrap_or_default())
    }

    /// Whether the latest call met no queue to speak of.
    pub(crate) fn is_calm(&self) -> bool {
        self.queueing() < self.deadline / CALM_SHARE
    }

    /// Whether the latest call used over half of the queueing that the target allows.
    pub(crate) fn is_strained(&self) -> bool {
        self.queueing() > self.target().saturating_sub(self.latest)
    }

    /// Whether a reply has lately met a long queue.
    pub(crate) fn is_crowded(&self) -> bool {
        self.crowded_for > 0
    }

    /// Whether, on average, one of the calls in flight is waiting in the server's queue.
    pub(crate) fn has_call_queueing(&self) -> bool {
        self.queueing().as_nanos() * self.calls as u128 > self.latest.as_nanos()
    }

    /// How long a check with `time_left` may wait for room: half of what its reply will not need.
    pub(crate) fn patience(&self, time_left: Duration) -> Duration {
        time_left.saturating_sub(self.latest.min(self.target())) / 2
    }

    pub(crate) fn start(&mut self, weight: usize, now: Duration) -> Call {
        (self.in_flight, self.calls) = (self.in_flight + weight, self.calls + 1);
        Call { weight, load: self.in_flight, left_at: now }
    }

    /// `round_trip` is `None` if the call got no reply.
    pub(crate) fn finish(&mut self, call: Call, round_trip: Option<Duration>) {
        (self.in_flight, self.calls) = (self.in_flight - call.weight, self.calls - 1);
        let Some(round_trip) = round_trip else { return };
        self.review_distance(call, round_trip);
        self.review_small_delay(call, round_trip);
        self.has_seen(round_trip);
        self.latest = round_trip;

        if round_trip > self.target() || self.queueing() > self.deadline / CROWDED_SHARE {
            self.crowded_for = CROWDED_REPLIES;
        } else {
            self.crowded_for = self.crowded_for.saturating_sub(1);
        }
        self.limit = self.next_limit(call, round_trip).clamp(MIN_LIMIT, MAX_LIMIT);
    }

    fn next_limit(&self, call: Call, round_trip: Duration) -> usize {
        let target = self.target();
        if round_trip > target {
            // Redis answers calls in groups, so this one may have waited for those behind it.
            let load = call.load.max(self.in_flight + call.weight);
            return fitting(load, round_trip, target).min(self.limit);
        }
        // The small step up lets instances that share a server end up with equal parts of it.
        let steady = fitting(call.load, round_trip, target) + MIN_LIMIT;
        if self.is_crowded() {
            // A call can be lucky. If each instance doubled its load then, all would be late together.
            let most = self.limit + MIN_LIMIT + call.weight / GROWTH_SHARE;
            return steady.clamp(self.limit, most);
        }
        // Room for a burst comes back slowly, or a fleet would all burst when a queue has drained.
        let step = if self.is_calm() { MIN_LIMIT } else { 0 };
        steady.max(self.burst().min(self.limit + step))
    }

    fn burst(&self) -> usize {
        scale(BURST, self.target(), self.deadline / QUEUEING_SHARE)
    }

    /// Takes in a round trip that was measured apart from this flow's calls.
    pub(crate) fn has_seen(&mut self, round_trip: Duration) {
        self.quiet = Some(round_trip.min(self.quiet.unwrap_or(self.deadline * 7 / 8)));
    }

    /// Starts again from a low limit, since the server may have gone silent under too much work.
    pub(crate) fn back_off(&mut self) {
        (self.limit, self.surprise) = (self.limit.min(LIGHT_LOAD / 2), None);
    }
}
