//! What each algorithm promises, asserted on the admissions alone.

use proptest::collection::vec;
use tower_redis_rate_limit::Check;

use super::check_stores;
use crate::support::*;

struct Admitted {
    count: u64,
    period: u64,
    burst: u64,
    /// When each request went ahead, and its cost.
    requests: Vec<(u64, u64)>,
}

impl Admitted {
    fn within(&self, times: impl std::ops::RangeBounds<u64>) -> u64 {
        self.requests.iter().filter(|(at, _)| times.contains(at)).map(|(_, cost)| cost).sum()
    }
}

/// Also makes sure that every retry time is true to the millisecond.
fn guarantee(algorithm: &str, holds: impl Fn(&Admitted)) {
    let cases = (1..30_u64, 1..300_u64, 1..9_u64, vec((0..40_u64, 1..4_u64, 0..6), 20..70));
    check_stores(25, cases, async |limiters, clock, (count, period, burst, steps)| {
        let tail =
            if algorithm.ends_with("bucket") { format!("burst={burst}") } else { String::new() };
        let (rule, mut now) = (rule(&format!("{count}/{period}ms {algorithm} {tail}")), START);
        for limiter in limiters {
            let mut admitted = Admitted { count, period, burst, requests: Vec::new() };
            for &(gap, cost, chance) in &steps {
                now += gap * gap / 40;
                clock.advance(ms(gap * gap / 40));
                let mut decision = spend(&limiter, &rule, "alice", cost).await;
                if let (Some(wait), 0) = (decision.retry_after(), chance) {
                    clock.advance(wait - ms(1));
                    let early = limiter
                        .check_all([Check::new(&rule, "alice").with_cost(cost)])
                        .await
                        .unwrap();
                    assert_eq!(early.retry_after(), Some(ms(1)));
                    clock.advance(ms(1));
                    now += wait.as_millis() as u64;
                    decision = spend(&limiter, &rule, "alice", cost).await;
                    assert!(decision.is_allowed());
                }
                admitted.requests.extend(
                    decision
                        .is_allowed()
                        .then(|| (now + decision.delay().as_millis() as u64, cost)),
                );
                assert!(decision.delay().as_millis() as u64 <= (burst * period).div_ceil(count));
            }
            holds(&admitted);
        }
    });
}

#[test]
fn fixed_window_admits_at_most_the_count_in_each_window() {
    guarantee("fixed-window", |run| {
        let starts = run.requests.iter().map(|(at, _)| at - at % run.period);
        starts.for_each(|start| assert!(run.within(start..start + run.period) <= run.count));
    });
}

#[test]
fn sliding_log_admits_at_most_the_count_in_any_span() {
    guarantee("sliding-log", |run| {
        run.requests
            .iter()
            .for_each(|(at, _)| assert!(run.within(*at..at + run.period) <= run.count));
    });
}

#[test]
fn sliding_window_admits_the_count_in_each_window_and_under_twice_it_in_any_span() {
    guarantee("sliding-window", |run| {
        for (at, _) in &run.requests {
            let start = at - at % run.period;
            assert!(run.within(start..start + run.period) <= run.count);
            assert!(run.within(*at..at + run.period) < 2 * run.count);
        }
    });
}

#[test]
fn token_bucket_admits_at_most_its_burst_and_refill() {
    guarantee("token-bucket", |run| {
        for (index, (from, _)) in run.requests.iter().enumerate() {
            for (to, _) in &run.requests[index..] {
                assert!(run.within(from..=to) <= run.burst + (to - from) * run.count / run.period);
            }
        }
    });
}

#[test]
fn leaky_bucket_lets_requests_leave_evenly_spaced() {
    guarantee("leaky-bucket", |run| {
        for pair in run.requests.windows(2) {
            assert!(pair[1].0 - pair[0].0 >= pair[0].1 * run.period / run.count, "{pair:?}");
        }
    });
}
