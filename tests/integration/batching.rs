use std::{collections::BTreeSet, sync::Arc};

use futures_util::{FutureExt, future::join_all};
use tokio::{
    runtime::{Builder, Handle},
    sync::Barrier,
    task::JoinSet,
};
use tower_redis_rate_limit::{
    Check, Quota, RateLimiter, Source,
    bb8_redis::{RedisConnectionManager, bb8::Pool},
};

use crate::support::*;

/// Releases `callers` tasks at once, spread over `limiters`, and gives the remainders of those
/// that pass.
async fn race(limiters: &[RateLimiter], quota: &str, callers: usize) -> Vec<u64> {
    let (start, mut tasks) = (Arc::new(Barrier::new(callers)), JoinSet::new());
    for limiter in limiters.iter().cycle().take(callers) {
        let (limiter, start, rule) = (limiter.clone(), start.clone(), rule(quota));
        tasks.spawn(async move {
            start.wait().await;
            let decision = limiter.check(rule, "alice").await.unwrap();
            assert_eq!(decision.source(), Source::Store);
            decision.is_allowed().then(|| decision.outcomes()[0].remaining())
        });
    }
    tasks.join_all().await.into_iter().flatten().collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn five_of_seven_callers_pass() {
    on_each_store(async |limiter, _| assert_eq!(race(&[limiter], "5/second", 7).await.len(), 5))
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn four_limiters_admit_exactly_the_limit_each_with_its_own_remainder() {
    let (redis, clock) = (Redis::start(), clock());
    let limiter = |_| on(&clock).remember_denials(true).connect_lazy(redis.url()).unwrap();
    let limiters: Vec<_> = (0..4).map(limiter).collect();
    for tail in ["", "sliding-log", "sliding-window", "token-bucket", "leaky-bucket burst=999"] {
        let remainders = race(&limiters, &format!("1000/hour {tail}"), 10_000).await;
        assert_eq!(remainders.len(), 1_000, "{tail}");
        assert_eq!(BTreeSet::from_iter(remainders), (0..1_000).collect());
    }
}

#[tokio::test]
async fn checks_made_together_share_a_call_and_equal_ones_a_command() {
    let redis = Redis::start();
    let (limiter, rule) = (on(&clock()).connect(redis.url()).await.unwrap(), rule("1000/hour"));
    redis.reset_calls();
    join_all((0..80).map(|caller| limiter.check(&rule, caller % 4))).await;
    assert_eq!((redis.calls("evalsha"), redis.calls("incrby")), (1, 4));

    redis.reset_calls();
    join_all((0..2_000).map(|caller| limiter.check(&rule, caller))).await;
    assert!((8..=32).contains(&redis.calls("evalsha")), "a batch has a cap");
}

#[tokio::test]
async fn backlog_leaves_in_calls_that_overlap() {
    let redis = Redis::start();
    let proxy = Proxy::to(redis.port).await;
    let (limiter, rule) = (on(&clock()).connect(proxy.url()).await.unwrap(), rule("1000/hour"));
    assert!(limiter.check(&rule, "first").await.unwrap().is_allowed());
    redis.reset_calls();

    proxy.set(Mode::HoldReplies);
    let checks = join_all((0..1_000).map(|caller| limiter.check(&rule, caller)));
    let release = async {
        eventually("a second call before any reply", async || redis.calls("evalsha") >= 2).await;
        proxy.set(Mode::Pass);
    };
    let (decisions, ()) = tokio::join!(checks, release);
    assert!(decisions.into_iter().all(|decision| decision.unwrap().source() == Source::Store));
}

#[tokio::test]
async fn several_rules_take_one_round_trip() {
    let redis = Redis::start();
    let limiter = on(&clock()).connect(redis.url()).await.unwrap();
    redis.reset_calls();
    let checks = ALGORITHMS.map(|algorithm| Check::new(holding(5, "s", algorithm), algorithm));
    assert!(limiter.check_all(checks).await.unwrap().is_allowed());
    assert_eq!(redis.calls("evalsha"), 1);
}

#[tokio::test]
async fn default_pool_is_not_pinged_or_held() {
    let redis = Redis::start();
    let pool = Pool::builder()
        .max_size(1)
        .build(RedisConnectionManager::new(redis.url()).unwrap())
        .await
        .unwrap();
    let _taken_by_the_application = pool.get().await.unwrap();
    let limiter = patient().connect(pool.clone()).await.unwrap();
    redis.reset_calls();
    for caller in 0..50 {
        assert_eq!(passing(&limiter, &rule("1/hour"), caller, 1).await, 1);
        assert_eq!(redis.calls("ping"), 0);
    }
}

#[tokio::test]
async fn caller_who_leaves_does_not_disturb_its_batch() {
    let redis = Redis::start();
    let proxy = Proxy::to(redis.port).await;
    let (limiter, rule) = (on(&clock()).connect(proxy.url()).await.unwrap(), rule("10/hour"));

    assert!(limiter.check(&rule, "alice").now_or_never().is_none());
    assert_eq!(left(&limiter, &rule, "alice").await, 10, "a check that was not sent is withdrawn");

    proxy.set(Mode::HoldReplies);
    let check = |_| {
        let (limiter, rule) = (limiter.clone(), rule.clone());
        tokio::spawn(async move { limiter.check(rule, "alice").await.unwrap() })
    };
    let [first, leaver, last] = [(); 3].map(check);
    eventually("the batch", async || !redis.keys().is_empty()).await;
    leaver.abort();
    proxy.set(Mode::Pass);
    assert_eq!(first.await.unwrap().outcomes()[0].remaining(), 9);
    assert_eq!(last.await.unwrap().outcomes()[0].remaining(), 7);
}

#[tokio::test]
async fn tasks_and_connections_end_with_the_last_handle() {
    let mut redis = Redis::start();
    let is_quiet = async || Handle::current().metrics().num_alive_tasks() == 0;
    let limiter = patient().connect(redis.url()).await.unwrap();
    burst(&limiter, &rule("100000/hour").leased().unwrap(), "alice", 500).await;
    burst(&limiter, &rule("3 concurrent"), "alice", 5).await;
    drop(limiter);
    eventually("the tasks to end", is_quiet).await;
    eventually("the connection to close", async || redis.info("connected_clients:") == 1).await;

    redis.kill();
    let limiter = patient().connect_lazy(redis.url()).unwrap();
    assert_eq!(
        limiter.check(Quota::per_hour(1), "alice").await.unwrap().source(),
        Source::OutageLocal
    );
    drop(limiter);
    eventually("the probe to end", is_quiet).await;
}

#[test]
fn limiter_outlives_the_runtime_that_first_used_it() {
    let redis = Redis::start();
    let (limiter, rule) = (on(&clock()).connect_lazy(redis.url()).unwrap(), rule("9/hour"));
    // The later runtimes' clocks stand still, so to them no time has passed since the last check.
    let runtime = |is_paused| {
        Builder::new_current_thread().enable_all().start_paused(is_paused).build().unwrap()
    };
    for (runtime, remaining) in [false, true, true].map(runtime).into_iter().zip([8, 7, 6]) {
        // While a blocking task runs, a paused clock does not jump to the next timer.
        let (_running, ended) = std::sync::mpsc::channel::<()>();
        runtime.spawn_blocking(move || ended.recv());
        runtime.block_on(async {
            let decisions = burst(&limiter, &rule, "alice", 1).await;
            assert_eq!(decisions[0].outcomes()[0].remaining(), remaining);
            assert!(limiter.check(&rule, "bob").now_or_never().is_none());
        });
    }
    let without_runtime = limiter.check(&rule, "alice").now_or_never().unwrap().unwrap();
    assert!(without_runtime.cause().unwrap().to_string().contains("no tokio runtime"));
}

#[tokio::test]
async fn pool_spreads_light_load_over_spare_connections_but_keeps_a_reset_in_its_place() {
    let redis = Redis::start();
    let proxy = Proxy::to(redis.port).await;
    let pool =
        Pool::builder().build(RedisConnectionManager::new(proxy.url()).unwrap()).await.unwrap();
    let (limiter, rule) = (on(&clock()).connect(pool).await.unwrap(), rule("1000000/hour"));
    let mut random = fastrand::Rng::with_seed(1);
    let mut used = [0; 6];
    for _ in 0..300 {
        let mut started = Vec::new();
        for _ in 0..random.usize(1..40) {
            let callers = [random.usize(..3), random.usize(3..6)];
            let mut operation = if random.u8(..5) == 0 {
                used[callers[0]] = 0;
                limiter.reset(&rule, callers[0]).boxed()
            } else {
                callers.iter().for_each(|id| used[*id] += 1);
                let checks = limiter.check_all(callers.map(|id| Check::new(&rule, id)));
                checks.map(|decision| decision.map(drop)).boxed()
            };
            assert!((&mut operation).now_or_never().is_none());
            started.push(operation);
            tokio::task::yield_now().await;
        }
        assert!(join_all(started).await.iter().all(Result::is_ok));
        for (caller, used) in used.iter().enumerate() {
            assert_eq!(left(&limiter, &rule, caller).await, 1_000_000 - used);
        }
    }
    assert!((3..=9).contains(&redis.info("connected_clients:")));
}
