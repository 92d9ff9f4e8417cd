use std::{net::IpAddr, time::Duration};

use tower_redis_rate_limit::{Denial, Key, RateLimiter, TestClock, operator::Target};

use super::{Redis, clock, on, rule};

pub(crate) const HOUR: Duration = Duration::from_secs(3_600);

pub(crate) async fn controlled(clock: &TestClock, url: &str) -> RateLimiter {
    on(clock).operator_controls(true).connect(url).await.unwrap()
}

pub(crate) async fn on_each_controlled(test: impl AsyncFn(RateLimiter, TestClock)) {
    let redis = Redis::start();
    for url in ["memory://", &redis.url()] {
        let clock = clock();
        test(controlled(&clock, url).await, clock).await;
    }
}

pub(crate) fn ip(text: &str) -> Key {
    text.parse::<IpAddr>().unwrap().into()
}

pub(crate) fn target(text: &str) -> Target {
    text.parse().unwrap()
}

pub(crate) async fn is_banned(limiter: &RateLimiter, key: impl Into<Key>) -> bool {
    let decision = limiter.peek(rule("5/day"), key).await.unwrap();
    decision.outcomes()[0].denial() == Some(Denial::Banned)
}
