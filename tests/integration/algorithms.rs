use futures_util::future::join_all;
use tower_redis_rate_limit::{Check, Quota, Rule};

use crate::support::*;

#[tokio::test]
async fn fixed_window_turns_on_its_edge_for_any_period() {
    on_each_store(async |limiter, clock| {
        let mut now = START;
        for period in [1, 1_000, 7_001, 366 * 86_400_000] {
            let rule = Rule::new("api", Quota::new(2, ms(period)).unwrap());
            let decisions = burst(&limiter, &rule, "alice", 3).await;
            let wait = period - now % period;
            assert_eq!((allowed(&decisions), decisions[2].retry_after()), (2, Some(ms(wait))));
            clock.advance(ms(wait - 1));
            assert_eq!(passing(&limiter, &rule, "alice", 3).await, 0);
            clock.advance(ms(1));
            assert_eq!(passing(&limiter, &rule, "alice", 3).await, 2);
            now += wait;
        }
    })
    .await;
}

#[tokio::test]
async fn sliding_log_counts_every_check_of_one_millisecond() {
    on_each_store(async |limiter, clock| {
        let mut passed = 0;
        for _ in 0..25 {
            passed += passing(&limiter, &rule("100/minute sliding-log"), "alice", 20).await;
            passed += passing(&limiter, &rule("100/minute sliding-log"), "alice", 20).await;
            clock.advance(ms(1));
        }
        assert_eq!(passed, 100);
    })
    .await;
}

#[tokio::test]
async fn leaky_bucket_spaces_a_burst_as_nginx_does() {
    on_each_store(async |limiter, _| {
        let decisions = burst(&limiter, &rule("10/s leaky-bucket burst=5"), "alice", 10).await;
        let delays: Vec<_> =
            decisions.iter().filter(|d| d.is_allowed()).map(|d| d.delay().as_millis()).collect();
        assert_eq!(delays, [0, 100, 200, 300, 400, 500]);
        assert_eq!(decisions[9].retry_after(), Some(ms(100)));
    })
    .await;
}

#[tokio::test]
async fn sliding_window_weighs_the_previous_window() {
    on_each_store(async |limiter, clock| {
        let rule = rule("100/minute sliding-window");
        assert_eq!(passing(&limiter, &rule, "alice", 80).await, 80);
        clock.advance(ms(75_000));
        assert_eq!(passing(&limiter, &rule, "alice", 80).await, 40);
    })
    .await;
}

#[tokio::test]
async fn denied_request_spends_nothing_on_any_rule() {
    on_each_store(async |limiter, _| {
        for algorithm in ALGORITHMS {
            let (small, large) = (holding(3, "hour", algorithm), holding(10, "day", algorithm));
            let both =
                || limiter.check_all([Check::new(&large, "org"), Check::new(&small, "user")]);
            let decisions: Vec<_> =
                join_all((0..5).map(|_| both())).await.into_iter().flatten().collect();
            assert_eq!(
                (allowed(&decisions), left(&limiter, &large, "org").await),
                (3, 7),
                "{algorithm}"
            );
            let verdicts: Vec<_> =
                decisions[4].outcomes().iter().map(|o| (o.is_allowed(), o.remaining())).collect();
            assert_eq!(verdicts, [(true, 7), (false, 0)]);
        }
    })
    .await;
}

#[tokio::test]
async fn decision_reports_the_longest_wait() {
    on_each_store(async |limiter, _| {
        let checks = || {
            [Quota::per_second(1), Quota::per_day(1), Quota::per_hour(1)]
                .map(|q| Check::new(q, "alice"))
        };
        assert!(limiter.check_all(checks()).await.unwrap().is_allowed());
        assert_eq!(limiter.check_all(checks()).await.unwrap().retry_after(), Some(ms(86_400_000)));
    })
    .await;
}

#[tokio::test]
async fn two_checks_of_one_counter_both_spend() {
    on_each_store(async |limiter, _| {
        let twice = || [Check::new(rule("9/hour"), "alice"), Check::new(rule("3/hour"), "alice")];
        assert!(limiter.check_all(twice()).await.unwrap().is_allowed());
        assert!(!limiter.check_all(twice()).await.unwrap().is_allowed());
        assert_eq!(left(&limiter, &rule("9/hour"), "alice").await, 7);
    })
    .await;
}

#[tokio::test]
async fn raising_a_named_rule_keeps_its_usage() {
    on_each_store(async |limiter, _| {
        for algorithm in ALGORITHMS {
            assert_eq!(passing(&limiter, &holding(10, "hour", algorithm), "alice", 50).await, 10);
            assert_eq!(
                passing(&limiter, &holding(20, "hour", algorithm), "alice", 50).await,
                10,
                "{algorithm}"
            );
        }
    })
    .await;
}

#[tokio::test]
async fn lowering_a_named_rule_denies_with_a_true_retry_time() {
    on_each_store(async |limiter, clock| {
        for algorithm in ALGORITHMS {
            assert_eq!(passing(&limiter, &holding(100, "hour", algorithm), "alice", 80).await, 80);
            let lowered = holding(50, "hour", algorithm);
            let denied = limiter.check(&lowered, "alice").await.unwrap();
            assert_eq!(denied.outcomes()[0].remaining(), 0);
            clock.advance(denied.retry_after().unwrap() - ms(1));
            assert_eq!(passing(&limiter, &lowered, "alice", 1).await, 0, "{algorithm}");
            clock.advance(ms(1));
            assert_eq!(passing(&limiter, &lowered, "alice", 1).await, 1, "{algorithm}");
        }
    })
    .await;
}

#[tokio::test]
async fn old_and_new_algorithms_and_periods_run_side_by_side() {
    on_each_store(async |limiter, _| {
        for expected in [3, 0] {
            for (algorithm, period) in ALGORITHMS.iter().flat_map(|a| [(a, "hour"), (a, "day")]) {
                assert_eq!(
                    passing(&limiter, &holding(3, period, algorithm), "alice", 5).await,
                    expected
                );
            }
        }
    })
    .await;
}

#[tokio::test]
async fn bare_quotas_never_share_a_counter() {
    on_each_store(async |limiter, _| {
        for (quota, count) in
            [("2/h", 2), ("3/h", 3), ("3/h token-bucket", 3), ("3/h token-bucket burst=4", 4)]
        {
            let bare = Rule::from(quota.parse::<Quota>().unwrap());
            assert_eq!(passing(&limiter, &bare, "alice", 9).await, count);
        }
        assert_eq!(passing(&limiter, &Rule::new("=2", Quota::per_hour(2)), "alice", 9).await, 2);
    })
    .await;
}

#[tokio::test]
async fn cost_over_the_limit_can_never_fit_and_touches_nothing() {
    on_each_store(async |limiter, _| {
        for algorithm in ALGORITHMS {
            let rule = holding(10, "s", algorithm);
            for cost in [11, 1_000_000, u64::MAX] {
                let decision = spend(&limiter, &rule, "alice", cost).await;
                assert!(
                    decision.can_never_fit()
                        && !decision.is_allowed()
                        && decision.retry_after().is_none()
                );
            }
            assert!(spend(&limiter, &rule, "alice", 10).await.is_allowed());
            assert!(!spend(&limiter, &rule, "alice", 10).await.can_never_fit());
        }
    })
    .await;
}

#[tokio::test]
async fn count_of_zero_denies_everything() {
    on_each_store(async |limiter, _| {
        for tail in ALGORITHMS.into_iter().chain(["token-bucket burst=5", "concurrency"]) {
            for cost in [0, 1] {
                assert!(
                    spend(&limiter, &rule(&format!("0/hour {tail}")), "alice", cost)
                        .await
                        .can_never_fit()
                );
            }
        }
    })
    .await;
}

#[tokio::test]
async fn small_cost_fits_after_a_large_one_is_denied() {
    on_each_store(async |limiter, _| {
        for algorithm in ALGORITHMS {
            let rule = holding(100, "hour", algorithm);
            assert!(spend(&limiter, &rule, "alice", 80).await.is_allowed());
            assert!(!spend(&limiter, &rule, "alice", 50).await.is_allowed());
            assert_eq!(spend(&limiter, &rule, "alice", 1).await.outcomes()[0].remaining(), 19);
        }
    })
    .await;
}

#[tokio::test]
async fn largest_count_is_exact_to_the_last_unit() {
    on_each_store(async |limiter, _| {
        for algorithm in ALGORITHMS {
            let count =
                if algorithm == "sliding-log" { Quota::MAX_ENTRIES } else { Quota::MAX_COUNT };
            let rule = holding(count, "366d", algorithm);
            assert!(spend(&limiter, &rule, "alice", count - 2).await.is_allowed());
            assert_eq!(passing(&limiter, &rule, "alice", 5).await, 2, "{algorithm}");
        }
    })
    .await;
}

#[tokio::test]
async fn token_bucket_with_a_burst_of_one_limits_at_its_rate() {
    on_each_store(async |limiter, clock| {
        let (rule, mut times) = (rule("3/s token-bucket burst=1"), Vec::new());
        for time in 0..1_100 {
            times.extend((passing(&limiter, &rule, "alice", 1).await == 1).then_some(time));
            clock.advance(ms(1));
        }
        assert_eq!(times, [0, 334, 668, 1_002]);
    })
    .await;
}

#[tokio::test]
async fn token_bucket_does_not_drift_over_a_thousand_periods() {
    on_each_store(async |limiter, clock| {
        for (count, period) in [(7, 3_600_000), (3_000_000, 1_000), (999_999_999_989, 86_400_000)] {
            let (rule, mut taken) = (rule(&format!("{count}/{period}ms token-bucket")), 0);
            let steps =
                [0].into_iter().chain([period * 3 / 7, period - period * 3 / 7].repeat(1_000));
            for step in steps {
                clock.advance(ms(step));
                let tokens = left(&limiter, &rule, "alice").await;
                assert!(spend(&limiter, &rule, "alice", tokens).await.is_allowed());
                taken += tokens;
            }
            assert_eq!(taken, count * 1_001);
        }
    })
    .await;
}

#[tokio::test]
async fn sliding_log_does_bounded_work_however_long_it_is() {
    let (redis, clock, rule) = (Redis::start(), clock(), rule("100000/day sliding-log"));
    let limiter = on(&clock).connect(redis.url()).await.unwrap();
    let key = "rl:v1:api:sl86400000:{t:alice}";
    let fill = "for i = 0, 99999 do redis.call('ZADD', KEYS[1], ARGV[1] + i, i .. ':1') end";
    redis.try_run::<()>(&["EVAL", fill, "1", key, &START.to_string()]).unwrap();
    let bounded = async |cost: u64| {
        redis.reset_calls();
        let decision = spend(&limiter, &rule, "alice", cost).await;
        assert!(redis.info("total_commands_processed:") < 40);
        decision
    };

    clock.advance(ms(100_000));
    assert_eq!(bounded(9_000).await.retry_after(), Some(ms(86_400_000 + 8_999 - 100_000)));
    clock.advance(ms(86_400_000 - 2));
    assert_eq!(bounded(9_000).await.outcomes()[0].remaining(), 90_999);
    assert_eq!(redis.run::<u64>(&format!("ZCARD {key}")), 100_001 - 100);
    clock.advance(ms(86_400_000));
    assert_eq!(bounded(9_000).await.outcomes()[0].remaining(), 91_000);
    assert_eq!((redis.calls("unlink"), redis.run(&format!("ZCARD {key}"))), (1, 1));
}

#[tokio::test]
async fn shadow_rule_counts_and_reports_but_never_denies() {
    on_each_store(async |limiter, _| {
        let (enforced, shadow) = (rule("4/hour"), rule("2/hour").shadow());
        let spaced = Rule::new("spaced", "1/s leaky-bucket burst=9".parse().unwrap()).shadow();
        let mut seen = Vec::new();
        for _ in 0..5 {
            let decision = limiter
                .check_all([&enforced, &shadow, &spaced].map(|r| Check::new(r, "alice")))
                .await
                .unwrap();
            assert!(decision.delay().is_zero());
            seen.push((decision.is_allowed(), decision.outcomes()[1].is_allowed()));
        }
        assert_eq!(
            seen,
            [(true, true), (true, true), (true, false), (true, false), (false, false)]
        );
        assert_eq!(left(&limiter, &spaced, "alice").await, 6);
    })
    .await;
}

#[tokio::test]
async fn memory_forgets_the_key_checked_longest_ago() {
    let limiter = on(&clock()).max_local_keys(3).connect("memory://").await.unwrap();
    let rule = rule("1/hour");
    for key in ["a", "b", "c", "a", "d"] {
        passing(&limiter, &rule, key, 1).await;
    }
    for (key, expected) in [("a", 0), ("b", 1), ("c", 0), ("d", 0)] {
        assert_eq!(left(&limiter, &rule, key).await, expected, "{key}");
    }
}
