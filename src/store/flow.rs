//! How much to send to a server: what it answers without building up a queue of its own.
//!
//! The fastest reply is the *quiet* round trip. Any time above it was spent queueing. The *target*
//! allows a little of that, which keeps the server busy. If the target is half of what a reply took,
//! then half of the work that was in flight would have met it, and that is the next limit. After a long
//! queue, the limit grows back slowly.
//!
//! Work is counted in weight, where one check of a fixed window weighs 1.

use std::time::Duration;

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
/// Two calls that left this fraction of the deadline apart can tell distance from a queue.
const APART_SHARE: u32 = 16;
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

/// A call that was late under a light load. It is kept until those behind it have shown why.
#[derive(Clone, Copy)]
struct Surprise {
    left_at: Duration,
    round_trip: Duration,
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
        self.limit = self.limit.min(LIGHT_LOAD / 2);
    }

    /// A delay that is within the target is distance too, if it lasts while nothing waits for room.
    fn review_small_delay(&mut self, call: Call, round_trip: Duration) {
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
    fn review_distance(&mut self, call: Call, round_trip: Duration) {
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
            let is_surprise = was_at_ease && round_trip > self.target();
            self.surprise = is_surprise.then_some(Surprise { left_at: call.left_at, round_trip });
            return false;
        };
        let apart = call.left_at.saturating_sub(first.left_at);
        let difference = round_trip.abs_diff(first.round_trip);
        let were_in_flight_together = apart <= first.round_trip;
        if !were_in_flight_together || difference > self.deadline / CROWDED_SHARE {
            return false;
        }
        let is_confirmed = apart >= self.deadline / APART_SHARE && difference <= apart / 2;
        self.surprise = (!is_confirmed).then_some(first);
        is_confirmed
    }

    fn take_as_distance(&mut self, round_trip: Duration) {
        // At the greatest such distance, the target is three quarters of the deadline.
        self.quiet = self.quiet.max(Some(round_trip.min(self.deadline * 2 / 3)));
        (self.late_at_min, self.surprise, self.crowded_for) = (Duration::ZERO, None, 0);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const DEADLINE: Duration = Duration::from_millis(250);

    fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    /// Flows that each send as much as they may to a server that does one call after another.
    struct Simulation {
        flows: Vec<Flow>,
        now: Duration,
        busy_until: Duration,
        /// Each call's flow, and the times at which it left and its reply comes.
        calls: VecDeque<(usize, Call, Duration, Duration)>,
    }

    impl Simulation {
        /// Each flow has had a reply from the idle server.
        fn new(flows: usize, distance: Duration) -> Self {
            let flows = (0..flows).map(|_| after(&[(1, distance)])).collect();
            Self { flows, now: Duration::ZERO, busy_until: Duration::ZERO, calls: VecDeque::new() }
        }

        /// The weight that each flow has had answered in the last five of ten seconds, and the slowest
        /// reply of that time.
        fn run(&mut self, per_second: u32, distance: Duration) -> (Vec<usize>, Duration) {
            let (mut answered, mut slowest) = (vec![0; self.flows.len()], Duration::ZERO);
            let (from, until) = (self.now + ms(5_000), self.now + ms(10_000));
            while self.now < until {
                for (index, flow) in self.flows.iter_mut().enumerate() {
                    while flow.room() >= flow.room_for_a_call().min(32) {
                        let call = flow.start(flow.room().min(32), self.now);
                        let work = ms(1_000) * call.weight as u32 / per_second;
                        self.busy_until = self.busy_until.max(self.now) + work;
                        self.calls.push_back((index, call, self.now, self.busy_until + distance));
                    }
                }
                let (index, call, sent, replied) = self.calls.pop_front().unwrap();
                self.now = self.now.max(replied);
                self.flows[index].finish(call, Some(self.now - sent));
                if self.now > from {
                    answered[index] += call.weight;
                    slowest = slowest.max(self.now - sent);
                }
            }
            (answered, slowest)
        }
    }

    /// A flow whose calls, of these weights, took these times, one after another.
    fn after(calls: &[(usize, Duration)]) -> Flow {
        let (mut flow, mut now) = (Flow::new(DEADLINE), Duration::ZERO);
        for (weight, round_trip) in calls {
            let call = flow.start(*weight, now);
            flow.finish(call, Some(*round_trip));
            now += *round_trip + ms(1);
        }
        flow
    }

    /// A flow to a near server, after calls that left and were answered at these milliseconds.
    fn after_overlapping(calls: &[(u64, u64)]) -> Flow {
        let mut flow = after(&[(1, ms(1))]);
        let started: Vec<_> = calls.iter().map(|(left, _)| flow.start(8, ms(*left))).collect();
        for (call, (left, answered)) in started.into_iter().zip(calls) {
            flow.finish(call, Some(ms(answered - left)));
        }
        flow
    }

    #[test]
    fn reply_at_twice_the_target_halves_the_limit() {
        let flow = after(&[(1, ms(10)), (400, ms(20)), (400, ms(140))]);
        assert_eq!((flow.target(), flow.limit()), (ms(70), 200));
    }

    #[test]
    fn quick_replies_leave_room_for_a_burst_or_twice_the_load() {
        assert_eq!(after(&[(1, ms(0)); 200]).limit(), BURST);
        assert_eq!(after(&[(1, ms(150)); 200]).limit(), BURST * 175 * 2 / 125);
        assert_eq!(after(&[(1, ms(1)), (1_000, ms(2))]).limit(), 2_000 + MIN_LIMIT);
    }

    #[test]
    fn flood_keeps_the_server_busy_and_replies_well_inside_the_deadline() {
        for (flows, per_second, distance) in
            [(1, 2_000, 1), (3, 80_000, 1), (20, 10_000, 1), (20, 400_000, 5), (3, 10_000, 150)]
        {
            let (answered, slowest) =
                Simulation::new(flows, ms(distance)).run(per_second, ms(distance));
            let (total, case) = (answered.iter().sum::<usize>(), (flows, per_second, distance));
            assert!(total >= 5 * per_second as usize * 95 / 100, "{case:?}: {total}");
            assert!(slowest < DEADLINE * 7 / 8, "{case:?}: {slowest:?}");
            assert!(answered.iter().all(|own| *own > total / flows / 4), "{case:?}: {answered:?}");
        }
    }

    #[test]
    fn flood_from_one_instance_keeps_replies_near_the_target() {
        let (_, slowest) = Simulation::new(1, ms(1)).run(80_000, ms(1));
        assert!(slowest < ms(70), "{slowest:?}");
    }

    #[test]
    fn lucky_reply_from_a_crowded_server_raises_the_limit_only_a_little() {
        let lucky = |replies| {
            after(&[vec![(1, ms(0)), (160, ms(125))], vec![(80, ms(2)); replies]].concat()).limit()
        };
        assert_eq!([0, 1, 2].map(lucky), [80, 94, 108]);
    }

    #[test]
    fn late_reply_never_raises_the_limit() {
        assert_eq!(after(&[(1, ms(0)), (100, ms(125)), (400, ms(70))]).limit(), 50);
    }

    #[test]
    fn short_hiccup_leaves_room_for_a_burst() {
        assert!(after(&[(1, ms(0)), (1, ms(20))]).limit() >= BURST);
    }

    #[test]
    fn sudden_steady_delay_is_taken_as_distance_until_a_quick_or_late_reply_comes() {
        for (next, quiet) in [(150, 150), (2, 2), (200, 1)] {
            let mut moved = after_overlapping(&[(0, 150), (5, 163), (20, 170)]);
            assert!(moved.quiet() == Some(ms(150)) && moved.limit() > 2 * BURST);
            let call = moved.start(1, ms(170));
            moved.finish(call, Some(ms(next)));
            assert_eq!(moved.quiet(), Some(ms(quiet)));
        }
    }

    #[test]
    fn sudden_delay_is_a_queue_if_replies_come_together_or_later_and_later() {
        let together = [(0, 135), (2, 135), (20, 135), (45, 135)];
        // The last call takes as long as the first by chance.
        let in_two_groups = [(0, 90), (4, 90), (10, 160), (70, 160)];
        for calls in [together, in_two_groups] {
            let flow = after_overlapping(&calls);
            assert!(flow.quiet() == Some(ms(1)) && flow.limit() < LIGHT_LOAD, "{calls:?}");
        }
    }

    #[test]
    fn small_delay_that_lasts_at_light_load_is_taken_as_distance() {
        let moved = |replies| after(&[vec![(1, ms(1))], vec![(1, ms(40)); replies]].concat());
        assert_eq!(moved(40).quiet(), Some(ms(1)));
        assert!(moved(120).quiet() == Some(ms(40)) && moved(120).limit() > BURST);
    }

    #[test]
    fn delay_that_sending_less_does_not_cure_is_taken_as_distance() {
        let mut simulation = Simulation::new(1, ms(1));
        simulation.run(10_000, ms(1));
        simulation.run(10_000, ms(150));
        let (answered, _) = simulation.run(10_000, ms(150));
        assert!(answered[0] > 45_000, "{answered:?}");
    }

    #[test]
    fn fresh_check_may_wait_even_after_a_reply_past_the_deadline() {
        let flow = after(&[(1, ms(900)), (1, ms(900))]);
        assert!(flow.patience(DEADLINE) > Duration::ZERO && flow.limit() >= MIN_LIMIT);
    }
}
