use tower_redis_rate_limit::{Check, RateLimiter, TestClock};

use crate::support::*;

async fn remembering(url: String, clock: &TestClock) -> RateLimiter {
    on(clock).remember_denials(true).connect(url).await.unwrap()
}

#[tokio::test]
async fn flood_is_denied_from_memory_by_default() {
    let redis = Redis::start();
    let limiter = patient().test_clock(&clock()).connect(redis.url()).await.unwrap();
    let rule = rule("1/hour sliding-log");
    assert_eq!(passing(&limiter, &rule, "alice", 2).await, 1);
    redis.reset_calls();
    assert_eq!((passing(&limiter, &rule, "alice", 5_000).await, redis.calls("evalsha")), (0, 0));
}

#[tokio::test]
async fn remembered_denial_counts_down_and_ends_at_its_retry_time() {
    let (redis, clock, rule) = (Redis::start(), clock(), rule("1/400ms"));
    let limiter = remembering(redis.url(), &clock).await;
    assert_eq!(passing(&limiter, &rule, "alice", 2).await, 1);
    redis.reset_calls();
    clock.advance(ms(399));
    let denied = limiter.check(&rule, "alice").await.unwrap();
    assert_eq!((denied.retry_after(), denied.outcomes()[0].reset_after()), (Some(ms(1)), ms(1)));
    assert_eq!(redis.calls("evalsha"), 0);
    clock.advance(ms(1));
    assert_eq!(passing(&limiter, &rule, "alice", 1).await, 1);
}

#[tokio::test]
async fn denial_holds_only_for_its_own_cost_quota_and_key() {
    let (redis, rule_100) = (Redis::start(), rule("100/hour"));
    let limiter = remembering(redis.url(), &clock()).await;
    assert!(spend(&limiter, &rule_100, "alice", 80).await.is_allowed());
    assert!(!spend(&limiter, &rule_100, "alice", 50).await.is_allowed());
    assert!(spend(&limiter, &rule_100, "alice", 1).await.is_allowed());
    assert!(spend(&limiter, &rule_100, "bob", 50).await.is_allowed());
    assert!(spend(&limiter, &rule("200/hour"), "alice", 50).await.is_allowed());
}

#[tokio::test]
async fn local_reset_or_refund_clears_a_denial_at_once() {
    let (redis, small, large) = (Redis::start(), rule("1/hour"), rule("9/day"));
    let limiter = remembering(redis.url(), &clock()).await;
    let check = async || {
        limiter.check_all([Check::new(&large, "org"), Check::new(&small, "alice")]).await.unwrap()
    };
    let first = check().await;
    assert!(!check().await.is_allowed());
    limiter.refund(&first).await.unwrap();
    assert!(check().await.is_allowed());

    let (overtaken, reset) = tokio::join!(check(), limiter.reset(&small, "alice"));
    assert!(!overtaken.is_allowed() && reset.is_ok());
    assert!(check().await.is_allowed());
}

#[tokio::test]
async fn reset_on_another_instance_shows_within_a_second() {
    let (redis, clock, rule) = (Redis::start(), clock(), rule("1/hour"));
    let (here, there) =
        (remembering(redis.url(), &clock).await, remembering(redis.url(), &clock).await);
    assert_eq!(passing(&here, &rule, "alice", 2).await, 1);
    there.reset(&rule, "alice").await.unwrap();
    clock.advance(ms(999));
    assert_eq!(passing(&here, &rule, "alice", 1).await, 0);
    clock.advance(ms(1));
    assert_eq!(passing(&here, &rule, "alice", 1).await, 1);
}
