//! The `token_budget` example, as two processes with real clients.

use std::time::{Duration, SystemTime};

use reqwest::Response;
use tower_redis_rate_limit::{RateLimiter, Rule, key::Header};

use crate::support::*;

async fn chat(instance: &Example, api_key: &str, query: &str) -> Response {
    let request = client().post(format!("{}/chat?{query}", instance.url));
    request.header("x-api-key", api_key).send().await.unwrap()
}

async fn finished(instance: &Example, api_key: &str, query: &str) -> u16 {
    let response = chat(instance, api_key, query).await;
    let status = response.status().as_u16();
    response.bytes().await.map(|_| status).unwrap()
}

async fn used(limiter: &RateLimiter, name: &str, quota: &str, api_key: &str) -> u64 {
    let key = Header::new("x-api-key").unwrap().key_of(api_key);
    limiter.peek(Rule::new(name, quota.parse().unwrap()), key).await.unwrap().outcomes()[0].used()
}

#[tokio::test]
async fn settles_down_and_into_debt() {
    let redis = Redis::start();
    let pair = Example::pair("token_budget", &[("REDIS_URL", &redis.url())]).await;
    for instance in pair.iter().cycle().take(50) {
        assert_eq!(
            finished(instance, "thrifty", "tokens=10").await,
            200,
            "twice what the estimates alone allow"
        );
    }
    assert_eq!(finished(&pair[0], "lavish", "tokens=500000").await, 200);
    eventually("the debt", async || finished(&pair[1], "lavish", "tokens=1").await == 429).await;
}

#[tokio::test]
async fn client_that_hangs_up_pays_for_what_it_was_sent() {
    let redis = Redis::start();
    let pair = Example::pair("token_budget", &[("REDIS_URL", &redis.url())]).await;
    let limiter = patient().connect(redis.url()).await.unwrap();

    // Each gets the first of 20 chunks: one under the estimate, and one over it.
    for (api_key, tokens) in [("early", 2_000), ("late", 200_000)] {
        let mut response = chat(&pair[0], api_key, &format!("tokens={tokens}&pause=600000")).await;
        let mut received = 0;
        while received < tokens / 20 * 3 {
            received += response.chunk().await.unwrap().unwrap().len() as u64;
        }
        drop(response);
        eventually("the settlement", async || {
            used(&limiter, "budget", "1/month", api_key).await == tokens / 20 * 10
                && used(&limiter, "streams", "4 concurrent", api_key).await == 0
        })
        .await;
    }
}

#[tokio::test]
async fn open_streams_are_limited_and_a_killed_instance_has_charged_them() {
    let redis = Redis::start();
    let mut pair = Example::pair("token_budget", &[("REDIS_URL", &redis.url())]).await;
    let limiter = patient().connect(redis.url()).await.unwrap();

    let mut open = Vec::new();
    for _ in 0..4 {
        open.push(chat(&pair[0], "alice", "tokens=100000&pause=600000").await);
    }
    assert_eq!(finished(&pair[1], "alice", "").await, 429);
    let spent = async || used(&limiter, "budget", "1/month", "alice").await;
    eventually("the excess", async || spent().await == 4 * 5_000 * 10).await;
    pair[0].process.kill().await.unwrap();
    assert_eq!(spent().await, 4 * 5_000 * 10);
}

#[tokio::test]
async fn providers_retry_after_pauses_every_instance() {
    let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(400));

    for (retry_after, seconds) in [("100", 50..=100), (date.as_str(), 300..=400)] {
        let redis = Redis::start();
        let pair = Example::pair("token_budget", &[("REDIS_URL", &redis.url())]).await;
        assert_eq!(finished(&pair[0], "alice", &format!("retry_after={retry_after}")).await, 503);
        let paused = chat(&pair[1], "bob", "").await;
        let wait = paused.headers()["retry-after"].to_str().unwrap().parse().unwrap();
        assert!(paused.status() == 503 && seconds.contains(&wait), "{paused:?}");
    }
}
