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
fn hiccup_leaves_room_for_a_burst() {
    assert!(after(&[(1, ms(0)), (1, ms(20))]).limit() >= BURST);
    assert!(after(&[(1, ms(0)), (1, ms(70)), (1, ms(1))]).limit() >= BURST);
}

#[test]
fn late_reply_before_an_outage_was_no_hiccup() {
    let mut flow = after(&[(1, ms(0)), (1, ms(70))]);
    flow.back_off();
    let call = flow.start(1, ms(1_000));
    flow.finish(call, Some(ms(1)));
    assert!(flow.limit() < LIGHT_LOAD, "{}", flow.limit());
}

#[test]
fn long_sudden_delay_is_taken_as_distance_if_the_next_call_takes_as_long() {
    let quiet = |first, next| after(&[(1, ms(1)), (64, ms(first)), (20, ms(next))]).quiet();
    assert_eq!(
        [quiet(150, 151), quiet(150, 110), quiet(70, 70)],
        [151, 1, 1].map(|it| Some(ms(it)))
    );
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
