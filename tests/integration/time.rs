use std::time::{SystemTime, UNIX_EPOCH};

use tower_redis_rate_limit::{TestClock, TimeSource};

use crate::support::*;

#[tokio::test]
async fn instances_an_hour_off_share_the_window() {
    let redis = Redis::start();
    let hour = ms(3_600_000);
    let skewed =
        |time| patient().test_clock(&TestClock::new(time)).connect_lazy(redis.url()).unwrap();
    let now = SystemTime::now();
    let limiters = [skewed(now - hour), skewed(now + hour), skewed(now), skewed(UNIX_EPOCH)];
    for algorithm in ALGORITHMS {
        let rule = holding(7, "30m", algorithm);
        // A window can turn during one round, but not during two.
        let round = async |key: u32| {
            let mut passed = Vec::new();
            for limiter in &limiters {
                passed.push(passing(limiter, &rule, key, 3).await);
            }
            passed
        };
        assert!(round(1).await == [3, 3, 1, 0] || round(2).await == [3, 3, 1, 0], "{algorithm}");
    }
}

#[tokio::test]
async fn key_ends_in_the_second_on_redis_clock() {
    let redis = Redis::start();
    let limiter =
        patient().test_clock(&TestClock::new(UNIX_EPOCH)).connect(redis.url()).await.unwrap();
    let second = || redis.run::<(u64, u64)>("TIME").0;
    let before = second();
    passing(&limiter, &rule("5/second"), "alice", 1).await;
    let key = redis.keys().remove(0);
    let number: u64 = key.strip_prefix("rl:v1:api:fw1000:{t:alice}:").unwrap().parse().unwrap();
    assert!((before..=second()).contains(&number));
}

#[tokio::test]
async fn no_key_is_left_after_its_period_and_grace() {
    let redis = Redis::start();
    let limiter = patient().connect(redis.url()).await.unwrap();
    for algorithm in ALGORITHMS {
        for period in ["1ms", "100ms"] {
            let rule = holding(2, period, algorithm);
            assert!(passing(&limiter, &rule, "alice", 3).await >= 2);
            assert!(passing(&limiter, &rule.with_lockout(ms(100)).unwrap(), "bob", 3).await >= 2);
        }
    }
    for key in redis.keys() {
        let lifetime: i64 = redis.run(&format!("PTTL {key}"));
        assert!(lifetime != -1 && lifetime <= 1_200, "{key}: {lifetime}");
    }
    eventually("every key to expire", async || redis.run::<Vec<String>>("KEYS *").is_empty()).await;
}

#[tokio::test]
async fn every_write_sets_an_expiry_that_covers_its_usage() {
    let redis = Redis::start();
    let limiter = on(&clock()).connect(redis.url()).await.unwrap();
    for algorithm in ALGORITHMS {
        let rule = holding(2, "day", algorithm);
        // More keys than a batch renews without need.
        futures_util::future::join_all((0..40).map(|key| passing(&limiter, &rule, key, 2))).await;
        let decisions =
            burst(&limiter, &rule.with_lockout(ms(86_400_000)).unwrap(), "refunded", 2).await;
        limiter.refund(&decisions[0]).await.unwrap();
    }
    let _held = burst(&limiter, &rule("1/day concurrency"), "alice", 1).await;
    for key in redis.keys() {
        let hours = redis.run::<i64>(&format!("PTTL {key}")) / 3_600_000;
        let least = match () {
            () if key.ends_with("lock") || key.contains(":note:") => 0,
            () if key.contains(":sw") => 48,
            () if key.contains("refunded") => 12,
            () => 24,
        };
        assert!(
            (least..=49).contains(&hours) && redis.run::<i64>(&format!("PTTL {key}")) > 0,
            "{key}: {hours}"
        );
    }
}

#[tokio::test]
async fn key_that_lost_its_expiry_gets_one_again() {
    let redis = Redis::start();
    let limiter = on(&clock()).connect(redis.url()).await.unwrap();
    let plain = ALGORITHMS.map(|algorithm| holding(2, "hour", algorithm));
    let others = [rule("2/day").with_lockout(ms(1_000)).unwrap(), rule("2 concurrent")];
    for rule in plain.iter().chain(&others) {
        redis.exec("FLUSHALL");
        let mut decisions = burst(&limiter, rule, "alice", 1).await;
        for is_allowed in [1, 0] {
            redis.keys().iter().for_each(|key| redis.exec(&format!("PERSIST {key}")));
            decisions.extend(burst(&limiter, rule, "alice", 1).await);
            assert_eq!(allowed(&decisions[decisions.len() - 1..]), is_allowed);
            assert!(
                redis.keys().iter().all(|key| redis.run::<i64>(&format!("PTTL {key}")) > 0),
                "{rule:?}"
            );
        }
    }
}

#[tokio::test]
async fn clock_that_steps_back_gives_no_extra_quota() {
    on_each_store(async |limiter, clock| {
        for algorithm in ALGORITHMS {
            let rule = holding(5, "s", algorithm);
            assert_eq!(passing(&limiter, &rule, "alice", 9).await, 5);
            clock.set(clock.now() - ms(10_000));
            let wait = limiter.check(&rule, "alice").await.unwrap().retry_after().unwrap();
            assert!((ms(10_001)..=ms(12_000)).contains(&wait), "{algorithm}: {wait:?}");
            clock.advance(wait - ms(1));
            assert_eq!(passing(&limiter, &rule, "alice", 1).await, 0);
            clock.advance(ms(1));
            assert_eq!(passing(&limiter, &rule, "alice", 1).await, 1);
        }
    })
    .await;
}

#[tokio::test]
async fn instance_that_missed_the_step_back_gives_no_extra_quota_either() {
    let (redis, clock) = (Redis::start(), clock());
    let [old, new] = [(); 2].map(|()| on(&clock).connect_lazy(redis.url()).unwrap());
    let rules = ["sliding-log", "sliding-window", "token-bucket", "leaky-bucket"]
        .map(|a| holding(5, "s", a));
    for rule in &rules {
        assert_eq!(passing(&old, rule, "alice", 3).await, 3);
    }
    clock.set(clock.now() - ms(10_000));
    for rule in &rules {
        assert_eq!(passing(&new, rule, "alice", 9).await, 2);
    }
    clock.advance(ms(10_000));
    for rule in &rules {
        assert_eq!(passing(&new, rule, "alice", 9).await, 0, "{rule:?}");
    }
}

#[tokio::test]
async fn clock_put_right_by_an_hour_locks_nobody_out() {
    on_each_store(async |limiter, clock| {
        for algorithm in ALGORITHMS {
            let rule = holding(5, "s", algorithm);
            assert_eq!(passing(&limiter, &rule, "alice", 9).await, 5);
            clock.set(clock.now() - ms(3_600_000));
            assert_eq!(passing(&limiter, &rule, "alice", 9).await, 5, "{algorithm}");
        }
    })
    .await;
}

#[tokio::test]
async fn host_that_forbids_time_works_on_the_instances_clock() {
    let redis = Redis::start();
    redis.exec("ACL SETUSER default -time");
    let error = patient().connect(redis.url()).await.unwrap_err();
    assert!(error.to_string().contains("TimeSource::Instance"), "{error}");
    let limiter = patient().time_source(TimeSource::Instance).connect(redis.url()).await.unwrap();
    assert_eq!(passing(&limiter, &rule("5/hour token-bucket"), "alice", 7).await, 5);
}

#[tokio::test(start_paused = true)]
async fn memory_follows_tokios_paused_clock() {
    let (limiter, rule) =
        (patient().connect("memory://").await.unwrap(), rule("1/hour sliding-log"));
    assert_eq!(passing(&limiter, &rule, "alice", 2).await, 1);
    tokio::time::advance(ms(3_600_000)).await;
    assert_eq!(passing(&limiter, &rule, "alice", 2).await, 1);
}

/// Redis frees an expired key on its one thread, and a key that the script unlinks on another.
#[tokio::test]
async fn long_log_outlives_its_use_so_that_a_check_can_unlink_it() {
    let redis = Redis::start();
    let (limiter, rule) =
        (patient().connect(redis.url()).await.unwrap(), rule("100000/100s sliding-log"));
    let fill = "local now = redis.call('TIME')[1] * 1000 - ARGV[1]
        for i = 0, 19999 do redis.call('ZADD', KEYS[1], string.format('%d', now - 20000 + i), i .. ':1') end";
    redis.reset_calls();
    let mut lifetimes = Vec::new();
    for (caller, age) in [("a", "0"), ("b", "0"), ("gone", "200000")] {
        let key = format!("rl:v1:api:sl100000:{{t:{caller}}}");
        redis.try_run::<()>(&["EVAL", fill, "1", &key, age]).unwrap();
        assert_eq!(passing(&limiter, &rule, caller, 1).await, 1);
        lifetimes.push(redis.run::<u64>(&format!("PTTL {key}")) / 10_000);
    }
    let [first, second, renewed] = lifetimes[..] else { panic!() };
    assert!(first.min(second) >= 29 && first != second && renewed <= 10, "{lifetimes:?}");
    assert_eq!(redis.calls("unlink"), 1);
}
