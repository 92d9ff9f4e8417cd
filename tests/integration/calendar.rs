//! Months, time zones and anchors.

use std::time::SystemTime;

use futures_util::{FutureExt, future::join_all};
use tower_redis_rate_limit::{
    Check, Decision, Plan, Quota, RateLimiter, RedisRateLimitLayer, Rule, Source,
};

use crate::support::*;

fn at(time: &str) -> SystemTime {
    time.parse::<jiff::Timestamp>().unwrap().try_into().unwrap()
}

async fn decide(limiter: &RateLimiter, check: &Check) -> Decision {
    limiter.check_all([check.clone()]).await.unwrap()
}

/// The period, zone and anchor; a time; and the start and end of its window.
#[rustfmt::skip]
const EDGES: [[&str; 6]; 17] = [
    ["month", "", "", "2025-01-31T23:59Z", "2025-01-01T00:00Z", "2025-02-01T00:00Z"],
    ["month", "", "", "2024-02-10T00:00Z", "2024-02-01T00:00Z", "2024-03-01T00:00Z"],
    ["3 months", "", "", "2025-05-10T00:00Z", "2025-04-01T00:00Z", "2025-07-01T00:00Z"],
    ["month", "Asia/Tokyo", "", "2025-05-31T16:00Z", "2025-05-31T15:00Z", "2025-06-30T15:00Z"],
    // A short month ends on its last day, and the 31st comes back.
    ["month", "", "2025-01-31T09:30Z", "2025-02-28T12:00Z", "2025-02-28T09:30Z", "2025-03-31T09:30Z"],
    ["month", "", "2025-01-31T09:30Z", "2025-04-15T00:00Z", "2025-03-31T09:30Z", "2025-04-30T09:30Z"],
    ["month", "", "2025-06-15T00:00Z", "2025-03-01T00:00Z", "2025-02-15T00:00Z", "2025-03-15T00:00Z"],
    // Noon stays noon in summer.
    ["month", "Europe/Berlin", "2025-01-15T11:00Z", "2025-04-01T00:00Z", "2025-03-15T11:00Z", "2025-04-15T10:00Z"],
    ["year", "", "2024-02-29T00:00Z", "2025-06-01T00:00Z", "2025-02-28T00:00Z", "2026-02-28T00:00Z"],
    // Days of 23 and 25 hours, a midnight that does not exist, and a 02:30 that comes twice.
    ["day", "Europe/Berlin", "", "2025-03-30T12:00Z", "2025-03-29T23:00Z", "2025-03-30T22:00Z"],
    ["day", "europe/berlin", "", "2025-10-26T12:00Z", "2025-10-25T22:00Z", "2025-10-26T23:00Z"],
    ["day", "America/Santiago", "", "2025-09-07T12:00Z", "2025-09-07T04:00Z", "2025-09-08T03:00Z"],
    ["day", "Europe/Berlin", "2025-01-01T01:30Z", "2025-10-26T12:00Z", "2025-10-26T00:30Z", "2025-10-27T01:30Z"],
    // With a zone a week starts on Monday, and with neither zone nor anchor on Thursday.
    ["week", "UTC", "", "2025-07-03T12:00Z", "2025-06-30T00:00Z", "2025-07-07T00:00Z"],
    ["week", "", "2025-01-05T00:00Z", "2025-07-03T12:00Z", "2025-06-29T00:00Z", "2025-07-06T00:00Z"],
    ["week", "", "", "2025-07-04T12:00Z", "2025-07-03T00:00Z", "2025-07-10T00:00Z"],
    ["hour", "", "1960-01-01T00:20Z", "2025-07-04T12:00Z", "2025-07-04T11:20Z", "2025-07-04T12:20Z"],
];

#[tokio::test]
async fn window_holds_exactly_from_its_start_to_its_end() {
    on_each_store(async |limiter, clock| {
        for (caller, edge @ [period, zone, anchor, time, start, end]) in
            EDGES.into_iter().enumerate()
        {
            let rule = rule(&format!("2/{period}"));
            let check = Check::new(
                if zone.is_empty() { rule } else { rule.in_time_zone(zone).unwrap() },
                caller,
            );
            let check = if anchor.is_empty() { check } else { check.with_anchor(at(anchor)) };
            // A step back of under a minute would hold the time still.
            clock.set(SystemTime::UNIX_EPOCH);
            left(&limiter, &self::rule("1/s"), "nobody").await;
            let mut remainders = Vec::new();
            for now in [at(start) - ms(1), at(start), at(time)] {
                clock.set(now);
                remainders.push(decide(&limiter, &check).await.outcomes()[0].remaining());
            }
            assert_eq!(remainders, [1, 1, 0], "{edge:?}");
            assert_eq!(
                decide(&limiter, &check).await.retry_after(),
                at(end).duration_since(at(time)).ok(),
                "{edge:?}"
            );
            clock.set(at(end) - ms(1));
            assert!(!decide(&limiter, &check).await.is_allowed(), "{edge:?}");
            clock.set(at(end));
            assert!(decide(&limiter, &check).await.is_allowed(), "{edge:?}");
        }
    })
    .await;
}

#[tokio::test]
async fn reset_finds_the_window_of_an_anchor() {
    on_each_store(async |limiter, clock| {
        let monthly = Check::new(rule("1/month"), "acme").with_anchor(clock.now() - ms(9_000));
        let checks = [monthly, Check::new(rule("1/day"), "acme")];
        assert!(limiter.check_all(checks.clone()).await.unwrap().is_allowed());
        limiter.reset_all(checks.clone()).await.unwrap();
        assert!(limiter.check_all(checks).await.unwrap().is_allowed());
    })
    .await;
}

#[tokio::test]
async fn key_names_its_window_and_lives_until_that_ends() {
    let (redis, clock) = (Redis::start(), clock());
    clock.set(at("2025-02-28T12:00Z"));
    let limiter = on(&clock).connect(redis.url()).await.unwrap();
    let in_zone = |zone| rule("5/day").in_time_zone(zone).unwrap();
    for (check, key, hours) in [
        (
            Check::new(rule("5/month"), "a").with_anchor(at("2025-01-31T09:00Z")),
            "api:fw1mo:{t:a}:@1743411600000",
            741,
        ),
        (
            Check::new(rule("5/year").blockable().unwrap(), "a"),
            "api:fw12mo:{t:a}:@1767225600000",
            7_356,
        ),
        (Check::new(in_zone("Asia/Tokyo"), "a"), "api:fw86400000:{t:a}:@1740754800000", 3),
        (Check::new(in_zone("UTC"), "a"), "api:fw86400000:{t:a}:20147", 12),
    ] {
        redis.exec("FLUSHALL");
        drop(decide(&limiter, &check).await);
        assert_eq!(redis.keys(), [format!("rl:v1:{key}")]);
        // Under a test clock, keys have an hour's grace.
        assert_eq!(redis.run::<u64>(&format!("PTTL rl:v1:{key}")).div_ceil(3_600_000), hours + 1);
    }
}

#[tokio::test]
async fn callers_with_different_anchors_share_a_call() {
    let (redis, rule) = (Redis::start(), rule("5/month"));
    let limiter = on(&clock()).connect(redis.url()).await.unwrap();
    redis.reset_calls();
    let check = |caller: u64| {
        Check::new(&rule, caller).with_anchor(clock().now() + ms(1_000 * (caller + 1)))
    };
    let decisions =
        join_all((0..50).map(|caller| limiter.check_all([check(caller)]).map(Result::unwrap)))
            .await;
    assert!(
        decisions
            .iter()
            .map(|it| it.outcomes()[0].reset_after())
            .eq((1..=50).map(|seconds| ms(1_000 * seconds)))
    );
    assert_eq!(redis.calls("evalsha"), 1);
}

#[tokio::test]
async fn month_goes_on_in_an_outage_and_turns_on_time() {
    let (redis, clock) = (Redis::start(), clock());
    let proxy = Proxy::to(redis.port).await;
    let limiter = on(&clock).connect(proxy.url()).await.unwrap();
    let check = Check::new(rule("2/month"), "acme").with_anchor(clock.now() + ms(5_000));
    assert!(decide(&limiter, &check).await.is_allowed());
    proxy.set(Mode::Cut);
    assert!(decide(&limiter, &check).await.is_allowed());
    let denied = decide(&limiter, &check).await;
    assert_eq!((denied.source(), denied.retry_after()), (Source::OutageLocal, Some(ms(5_000))));
    clock.advance(ms(5_000));
    assert_eq!(decide(&limiter, &check).await.outcomes()[0].remaining(), 1);
}

#[tokio::test]
async fn headers_and_pushback_give_the_true_length_and_time() {
    let clock = clock();
    let plan = |_| async { Ok(Plan::check([Check::new(rule("1/month"), "acme")])) };
    let app = app(RedisRateLimitLayer::with_policy(memory(&clock), plan));
    for (start, seconds) in
        [("2025-02-01T00:00Z", 28 * 86_400_u64), ("2025-03-01T00:00Z", 31 * 86_400)]
    {
        clock.set(at(start));
        send(&app, get("/")).await;
        let denied = send(&app, get("/")).await;
        assert_eq!(denied.header("ratelimit-policy"), format!(r#""api";q=1;w={seconds}"#));
        assert_eq!(denied.header("retry-after"), seconds.to_string());
        let call =
            send(&app, get("/").method("POST").header("content-type", "application/grpc")).await;
        assert_eq!(call.header("grpc-retry-pushback-ms"), "-1", "too long for 32 bits");
    }
}

#[tokio::test]
async fn text_and_serde_round_trip_and_mistakes_are_named() {
    for (typed, written) in [
        ("100,000/Month", "100000/month"),
        ("5 per 3 months", "5/3 months"),
        ("5/12mo", "5/year"),
        ("5 a year", "5/year"),
        ("5/1y", "5/year"),
    ] {
        let quota: Quota = typed.parse().unwrap();
        assert_eq!(
            (quota.to_string().as_str(), written.parse::<Quota>().unwrap()),
            (written, quota)
        );
    }
    assert_eq!(
        [Quota::per_month(5), Quota::per_year(5)],
        ["5/month", "5/year"].map(|text| text.parse().unwrap())
    );
    let zoned = rule("5/day").in_time_zone(" europe/berlin ").unwrap();
    let json = serde_json::to_string(&zoned).unwrap();
    assert!(json.contains(r#""time_zone":"Europe/Berlin""#));
    assert_eq!(serde_json::from_str::<Rule>(&json).unwrap(), zoned);

    let anchored = Check::new(rule("5/s token-bucket"), "a").with_anchor(SystemTime::now());
    for (error, cause) in [
        ("5/13 months".parse::<Quota>().unwrap_err(), "1 to 12"),
        ("5/2 years".parse::<Quota>().unwrap_err(), "1 to 12"),
        ("5/1 month 2 days".parse::<Quota>().unwrap_err(), "stand alone"),
        ("5/month sliding-log".parse::<Quota>().unwrap_err(), "fixed window"),
        (rule("5/day").in_time_zone("Europe/Atlantis").unwrap_err(), "Europe/Atlantis"),
        (rule("5/hour").in_time_zone("UTC").unwrap_err(), "whole days"),
        (rule("5/day token-bucket").in_time_zone("UTC").unwrap_err(), "fixed window"),
        (memory(&clock()).check_all([anchored]).await.unwrap_err(), "fixed window"),
    ] {
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn one_request_crosses_a_threshold_across_all_instances() {
    let (redis, clock) = (Redis::start(), clock());
    let limiters = [(); 3].map(|()| on(&clock).connect_lazy(redis.url()).unwrap());
    for rule in [rule("3000/month"), rule("3000/year").leased().unwrap()] {
        let mut decisions = Vec::new();
        for _ in 0..40 {
            decisions.extend(
                join_all(limiters.iter().map(|limiter| burst(limiter, &rule, "acme", 30)))
                    .await
                    .concat(),
            );
        }
        for percent in [7, 80, 100] {
            assert_eq!(
                decisions.iter().filter(|it| it.outcomes()[0].crossed_percent(percent)).count(),
                1,
                "{rule:?} {percent}"
            );
        }
    }
}

#[tokio::test]
async fn billing_example_makes_errors_free_and_gives_notice_once() {
    let redis = Redis::start();
    let mut example = Example::serve("billing", &[("REDIS_URL", &redis.url())]).await;
    let ask = async |path: &str| {
        client()
            .get(format!("{}/{path}", example.url))
            .header("x-api-key", "key-acme")
            .send()
            .await
            .unwrap()
    };
    let mut statuses = Vec::new();
    for path in [[""; 7].as_slice(), &["fail"; 3], &[""; 4]].concat() {
        statuses.push(ask(path).await.status().as_u16());
    }
    assert_eq!(statuses, [[200; 7].as_slice(), &[500; 3], &[200, 200, 200, 429]].concat());
    let usage: serde_json::Value =
        serde_json::from_str(&ask("usage").await.text().await.unwrap()).unwrap();
    assert!(
        usage["used"] == 10 && usage["resets_at"].as_str().unwrap().contains("T09:"),
        "{usage}"
    );
    assert_eq!(example.stop().await.matches("notice").count(), 1);
}
