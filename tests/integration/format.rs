//! Format `v1`, to the letter. Live counters depend on it: add to this file, and change nothing.

use std::net::IpAddr;

use tower_redis_rate_limit::{
    Key, Quota, Rule,
    key::{BearerToken, Extension, Global, Header, Route},
};

use crate::support::*;

/// A rule, what an instance stored for it 15 s into a minute, what is then left of it, and what is
/// stored after one more check.
const STORED: [(&str, &str, &str, u64, &str); 5] = [
    ("10/minute", "rl:v1:api:fw60000:{t:alice}:30000960", "7", 3, "8"),
    ("10/minute sliding-window", "rl:v1:api:sw60000:{t:alice}", "30000960:2:8", 2, "30000960:3:8"),
    ("10/minute sliding-window", "rl:v1:api:sw60000:{t:alice}", "30000959:4:9", 7, "30000960:1:4"),
    (
        "10/minute token-bucket",
        "rl:v1:api:tb60000:{t:alice}",
        "1800057600000:7:45000:10",
        4,
        "1800057615000:6:15000:10",
    ),
    (
        "10/minute leaky-bucket burst=5",
        "rl:v1:api:lb60000:{t:alice}",
        "1800057612000:3:0:10",
        3,
        "1800057615000:3:30000:10",
    ),
];

async fn fifteen_seconds_in(redis: &Redis) -> tower_redis_rate_limit::RateLimiter {
    let clock = clock();
    clock.advance(ms(15_000));
    on(&clock).connect(redis.url()).await.unwrap()
}

#[tokio::test]
async fn strings_are_read_and_written() {
    let redis = Redis::start();
    let limiter = fifteen_seconds_in(&redis).await;
    for (quota, key, before, remaining, after) in STORED {
        redis.exec(&format!("SET {key} {before}"));
        assert_eq!(left(&limiter, &rule(quota), "alice").await, remaining, "{quota}");
        assert_eq!(passing(&limiter, &rule(quota), "alice", 1).await, 1);
        assert_eq!(redis.run::<String>(&format!("GET {key}")), after);
    }
}

#[tokio::test]
async fn sorted_sets_are_read_and_written() {
    let redis = Redis::start();
    let limiter = fifteen_seconds_in(&redis).await;
    let entries =
        |key: &str| redis.run::<Vec<(String, f64)>>(&format!("ZRANGE {key} 0 -1 WITHSCORES"));

    let (log, key) = (rule("10/minute sliding-log"), "rl:v1:api:sl60000:{t:alice}");
    redis.exec(&format!("ZADD {key} 1800057555000 95:4 1800057555001 99:2 1800057610000 101:5"));
    assert_eq!(spend(&limiter, &log, "alice", 6).await.retry_after(), Some(ms(55_000)));
    assert_eq!(passing(&limiter, &log, "alice", 9).await, 3);
    let expected = [
        ("99:2", 1_800_057_555_001.0),
        ("101:5", 1_800_057_610_000.0),
        ("106:3", 1_800_057_615_000.0),
    ];
    assert_eq!(entries(key), expected.map(|(member, at)| (member.to_owned(), at)));

    let key = "rl:v1:api:cc10000:{t:alice}";
    redis
        .exec(&format!("ZADD {key} 1800057615000 00000000000000aa 1800057615001 00000000000000bb"));
    let held = burst(&limiter, &rule("2 concurrent"), "alice", 2).await;
    let shapes: Vec<_> =
        entries(key).into_iter().map(|(slot, lapses)| (slot.len(), lapses)).collect();
    assert_eq!(
        (allowed(&held), shapes),
        (1, vec![(16, 1_800_057_615_001.0), (16, 1_800_057_625_000.0)])
    );
}

#[tokio::test]
async fn lockouts_are_read_and_written() {
    let redis = Redis::start();
    let (limiter, key) = (fifteen_seconds_in(&redis).await, "rl:v1:api:fw60000:{t:alice}:lock");
    let rule = rule("1/minute").with_lockout(ms(90_000)).unwrap();
    for (stored, wait) in [("1800057616000:0", 1_000), ("1800057616000:1800057617000", 2_000)] {
        redis.exec(&format!("SET {key} {stored}"));
        assert_eq!(spend(&limiter, &rule, "alice", 1).await.retry_after(), Some(ms(wait)));
    }
    redis.exec(&format!("DEL {key}"));
    passing(&limiter, &rule, "alice", 1).await;
    limiter.block(&rule, "alice", ms(7)).await.unwrap();
    assert_eq!(redis.run::<String>(&format!("GET {key}")), "1800057615007:1800057705000");
}

#[tokio::test]
async fn note_holds_the_id_of_a_limiters_last_adjustment_and_expires() {
    let redis = Redis::start();
    let limiter = fifteen_seconds_in(&redis).await;
    // On a test clock, every key lives an hour longer.
    for (quota, counter, id, seconds) in
        [("9/minute", "fw60000", 1, 45), ("9/day", "fw86400000", 2, 3_600)]
    {
        redis.exec("FLUSHALL");
        limiter
            .settle(&spend(&limiter, &rule(quota), "alice", 1).await, &rule(quota), 2)
            .await
            .unwrap();
        let note = redis.keys().remove(1);
        let name = note.strip_prefix(&format!("rl:v1:api:{counter}:{{t:alice}}:note:")).unwrap();
        assert!(name.len() == 16 && u64::from_str_radix(name, 16).is_ok(), "{note}");
        assert_eq!(redis.run::<u64>(&format!("GET {note}")), id);
        let lifetime = redis.run::<u64>(&format!("TTL {note}")) - 3_600;
        assert!((seconds - 30..=seconds).contains(&lifetime), "{lifetime}");
    }
}

#[tokio::test]
async fn rules_and_callers_are_spelled_as_they_always_were() {
    let redis = Redis::start();
    let limiter = fifteen_seconds_in(&redis).await;
    let spelled = async |rule: Rule, key: Key| {
        redis.exec("FLUSHALL");
        passing(&limiter, &rule, key, 1).await;
        redis.keys().concat()
    };
    let (bucket, long): (Quota, _) = ("5/s token-bucket burst=9".parse().unwrap(), "x".repeat(65));
    for (rule, expected) in [
        (Quota::per_second(5).into(), "rl:v1:=5:fw1000:{all}:1800057615"),
        (bucket.into(), "rl:v1:=5+9:tb1000:{all}"),
        (Rule::new("a b:é", bucket).shadow(), "rl:v1:~a%20b%3A%C3%A9:tb1000:{all}"),
        (Rule::new(&long, bucket), "rl:v1:#lTfF_fEgSC99WNJentWD9Q:tb1000:{all}"),
    ] {
        assert_eq!(spelled(rule, Global.into()).await, expected);
    }
    let address = |text: &str| Key::from(text.parse::<IpAddr>().unwrap());
    for (key, expected) in [
        (Key::from("a-b.c_d@e/f {~}"), "{t:a-b.c_d@e/f%20%7B%7E%7D}"),
        (Key::from(-42), "{t:-42}"),
        (Key::from(&long[..46]), &format!("{{t:{}}}", &long[..46])),
        (Key::from(&long[..47]), "{t#s183KHYaJqV-w-bpSJga5w}"),
        (address("203.0.113.9"), "{ip:203.0.113.9}"),
        (address("2001:db8:1:2::9"), "{ip:2001:db8:1:2::/64}"),
        (Key::secret("abc"), "{s#ungWv48Bz-pBQUDeXa4iIw}"),
        (BearerToken.key_of("abc"), "{b#ungWv48Bz-pBQUDeXa4iIw}"),
        (Header::new("X-Api-Key").unwrap().key_of("abc"), "{h#89Vrbjov6vZPdOXic6o36w}"),
        (Route.key_of("/users/{id}"), "{r:/users/%7Bid%7D}"),
        (Extension::new("user").key_of(&7), "{x.user:7}"),
        (Key::from("a").and("b"), "{(t:a,t:b)}"),
        (Key::from("a").and(&long[..46]), "{p#ZkdTpqPuHBcnzpeuO_kxlQ}"),
        (Key::from("alice").within("acme"), "{t:acme}:{t:alice}"),
    ] {
        assert_eq!(
            spelled(Rule::new("api", bucket), key).await,
            format!("rl:v1:api:tb1000:{expected}")
        );
    }
}
