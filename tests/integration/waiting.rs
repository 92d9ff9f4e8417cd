use tokio::task::JoinHandle;
use tower_redis_rate_limit::{Decision, RateLimiter, RedisRateLimitLayer, Rule, key::Global};

use crate::support::*;

fn acquire(limiter: &RateLimiter, rule: &Rule, max_wait: u64) -> JoinHandle<Decision> {
    let (limiter, rule) = (limiter.clone(), rule.clone());
    tokio::spawn(async move { limiter.acquire(rule, Global, ms(max_wait)).await.unwrap() })
}

/// Lets every waiter take the steps that it can, and says which of them are done.
async fn done<T>(limiter: &RateLimiter, waiters: &[JoinHandle<T>]) -> Vec<bool> {
    for _ in 0..12 {
        settle_tasks().await;
        left(limiter, &rule("1/s"), "nobody").await;
    }
    waiters.iter().map(JoinHandle::is_finished).collect()
}

#[tokio::test]
async fn waiters_pass_in_order_as_room_comes() {
    on_each_store(async |limiter, clock| {
        for algorithm in
            ["fixed-window", "sliding-log", "token-bucket", "leaky-bucket burst=1", "leaky-bucket"]
        {
            let rule = rule(&format!("1/100ms {algorithm}"));
            limiter.reset(&rule, Global).await.unwrap();
            let waiters = [(); 4].map(|()| acquire(&limiter, &rule, 10_000));
            for passed in 1..=4 {
                let expected: Vec<bool> = (0..4).map(|waiter| waiter < passed).collect();
                assert_eq!(done(&limiter, &waiters).await, expected, "{algorithm}");
                clock.advance(ms(99));
                assert_eq!(done(&limiter, &waiters).await, expected, "{algorithm}");
                clock.advance(ms(1));
            }
            assert_eq!(allowed(&futures_util::future::try_join_all(waiters).await.unwrap()), 4);
        }
    })
    .await;
}

#[tokio::test]
async fn waiters_do_not_poll_redis() {
    let (redis, clock, rule) = (Redis::start(), clock(), rule("10/s token-bucket burst=1"));
    let limiter = on(&clock).connect(redis.url()).await.unwrap();
    let waiters: Vec<_> = (0..200).map(|_| acquire(&limiter, &rule, 60_000)).collect();
    done(&limiter, &waiters).await;
    redis.reset_calls();
    for _ in 0..10 {
        clock.advance(ms(50));
        done(&limiter, &waiters).await;
    }
    assert_eq!(done(&limiter, &waiters).await.into_iter().filter(|is_done| *is_done).count(), 6);
    // Each admission is one check that passes and one that learns the next retry time.
    assert_eq!(redis.calls("evalsha") - 11 * 12, 2 * 5);
}

#[tokio::test]
async fn wait_that_would_be_too_long_is_denied_at_once_and_spends_nothing() {
    on_each_store(async |limiter, _| {
        for quota in ["1/s token-bucket", "1/s leaky-bucket burst=5"] {
            let rule = rule(quota);
            assert!(acquire(&limiter, &rule, 0).await.unwrap().is_allowed());
            let before = left(&limiter, &rule, Global).await;
            assert!(acquire(&limiter, &rule, 999).await.unwrap().retry_after().is_some());
            assert_eq!(left(&limiter, &rule, Global).await, before);
        }
        assert!(acquire(&limiter, &rule("0/s"), u64::MAX).await.unwrap().can_never_fit());
    })
    .await;
}

#[tokio::test]
async fn waiter_in_line_gives_up_at_its_maximum() {
    on_each_store(async |limiter, clock| {
        let rule = rule("1/s sliding-log");
        let waiters = [0, 5_000, 5_000, 1_500].map(|max_wait| acquire(&limiter, &rule, max_wait));
        for (step, expected) in [
            (0, [true, false, false, false]),
            (1_000, [true, true, false, false]),
            (500, [true, true, false, true]),
        ] {
            clock.advance(ms(step));
            assert_eq!(done(&limiter, &waiters).await, expected);
        }
        let [.., last] = waiters;
        assert_eq!(last.await.unwrap().retry_after(), Some(ms(500)));
    })
    .await;
}

#[tokio::test]
async fn cancelled_waiter_gives_its_turn_to_the_next() {
    on_each_store(async |limiter, clock| {
        for quota in ["1/s token-bucket", "1/s leaky-bucket burst=5"] {
            let waiters = [(); 2].map(|()| acquire(&limiter, &rule(quota), 5_000));
            assert_eq!(done(&limiter, &waiters).await, [true, false]);
            waiters[1].abort();
            settle_tasks().await;
            let next = [acquire(&limiter, &rule(quota), 5_000)];
            assert_eq!(done(&limiter, &next).await, [false]);
            clock.advance(ms(1_000));
            assert_eq!(done(&limiter, &next).await, [true], "{quota}");
        }
    })
    .await;
}

#[tokio::test]
async fn block_pauses_even_those_who_already_have_a_place() {
    on_each_store(async |limiter, clock| {
        let rule = rule("10/s leaky-bucket burst=5").blockable().unwrap();
        let waiters = [(); 2].map(|()| acquire(&limiter, &rule, 9_000));
        assert_eq!(done(&limiter, &waiters).await, [true, false]);
        limiter.block(&rule, Global, ms(3_000)).await.unwrap();
        for (step, is_done) in [(100, false), (2_899, false), (1, true)] {
            clock.advance(ms(step));
            assert_eq!(done(&limiter, &waiters).await, [true, is_done]);
        }
    })
    .await;
}

#[tokio::test]
async fn layer_holds_requests_for_a_leaky_bucket_or_when_told_to_wait() {
    on_each_store(async |limiter, clock| {
        let layer = |quota| RedisRateLimitLayer::new(&limiter, rule(quota), Global);
        for layer in
            [layer("10/s leaky-bucket burst=2"), layer("1/100ms sliding-log").wait_up_to(ms(250))]
        {
            let app = app(layer);
            let requests = [(); 4]
                .map(|()| app.clone())
                .map(|app| tokio::spawn(async move { send(&app, get("/")).await.status }));
            for passed in 1..=3 {
                assert_eq!(
                    done(&limiter, &requests[..3]).await,
                    [1, 2, 3].map(|place| place <= passed)
                );
                clock.advance(ms(100 * u64::from(passed < 3)));
            }
            assert_eq!(
                futures_util::future::try_join_all(requests).await.unwrap(),
                [200, 200, 200, 429]
            );
        }
    })
    .await;
}
