//! What instances publish is enough, is current, and costs little.

use futures_util::future::join_all;
use tower_redis_rate_limit::{
    Check, RedisRateLimitLayer, Rule,
    key::{Global, PeerIp},
    rule_file::RuleFile,
};

use crate::support::*;

fn many_rules() -> RuleFile {
    let rule = |number| {
        format!(
            "[[rule]]\nname = 'r{number}'\npath = '/{number}'\nkey = 'ip'\ndefault_plan = 'a'\n\
         quota = {{ a = '1/day', b = '2/day', c = '3/day' }}\n"
        )
    };
    RuleFile::builder()
        .plans(["a", "b", "c"], |_| None)
        .parse(&(0..2_000).map(rule).collect::<String>())
        .unwrap()
}

#[tokio::test]
async fn every_rule_can_be_overridden_and_a_fleet_writes_them_once() {
    let (redis, clock, file) = (Redis::start(), clock(), many_rules());
    let first = controlled(&clock, &redis.url()).await;
    let added = Rule::new("added", "1/day".parse().unwrap());
    let layer = |limiter| file.layer(limiter).and(&added, Global).unwrap();
    let _layer = layer(first.clone());
    for name in ["r1400", "r1999", "added"] {
        first.operator().set_override("acme", name, 9, HOUR, "").await.unwrap();
    }

    let second = controlled(&clock, &redis.url()).await;
    let _layer = layer(second.clone());
    redis.reset_calls();
    assert_eq!(second.operator().rules().await.unwrap().len(), 6_001);
    assert!(redis.calls("zadd") < 6, "{}", redis.calls("zadd"));
}

#[tokio::test]
async fn show_and_reset_judge_by_the_rule_that_a_reload_has_put_in_force() {
    on_each_controlled(async |limiter, clock| {
        let text = |free: u64, is_anchored: bool| {
            format!(
                "[[rule]]\nname = 'a'\nkey = 'ip'\nanchor = {is_anchored}\ndefault_plan = 'free'\n\
             quota = {{ free = '{free}/month', pro = '99/month' }}"
            )
        };
        let anchor = clock.now() - HOUR;
        let builder =
            RuleFile::builder().plans(["free", "pro"], |_| None).anchor(move |_| Some(anchor));
        let file = builder.parse(&text(1, true)).unwrap();
        let (app, operator, key) =
            (app(file.layer(&limiter)), limiter.operator(), ip("198.51.100.7"));
        let shown = async || {
            let standings = operator.show(&key, None).await.unwrap();
            standings.iter().map(|it| (it.used, it.limit, it.is_guess)).collect::<Vec<_>>()
        };
        assert_eq!(shown().await, [(0, 1, true), (0, 99, true)]);
        assert_eq!(send(&app, get("/")).await.status, 200);
        assert_eq!(shown().await, [(1, 1, false)]);
        file.replace(&text(2, true)).unwrap();
        assert_eq!(shown().await, [(1, 2, false)]);

        file.replace(&text(2, false)).unwrap();
        assert_eq!(shown().await, [(0, 2, false)]);
        for expected in [200, 200, 429] {
            assert_eq!(send(&app, get("/")).await.status, expected);
        }
        operator.reset(&key, None, "").await.unwrap();
        assert_eq!(send(&app, get("/")).await.status, 200);
    })
    .await;
}

#[tokio::test]
async fn every_anchored_caller_of_a_crowd_is_known() {
    let (redis, clock) = (Redis::start(), clock());
    let limiter = controlled(&clock, &redis.url()).await;
    let check =
        |caller: u32| Check::new(rule("9/month"), caller).with_anchor(clock.now() - HOUR * caller);
    join_all((1..=3_000).map(|caller| limiter.check_all([check(caller)]))).await;
    for caller in (1..=3_000).step_by(100) {
        let shown = &limiter.operator().show(caller, None).await.unwrap()[0];
        assert_eq!((shown.used, shown.is_guess), (1, false), "{caller}");
    }
}

#[tokio::test]
async fn note_lasts_as_long_as_the_usage_that_it_explains() {
    let (redis, clock) = (Redis::start(), clock());
    let limiter = controlled(&clock, &redis.url()).await;
    for (quota, least, most) in [("second", 1_000, 15_000), ("day", 86_000_000, 86_500_000)] {
        for (count, caller) in [(1, "free"), (2, "pro")] {
            assert_eq!(passing(&limiter, &rule(&format!("{count}/{quota}")), caller, 1).await, 1);
        }
        limiter.operator().rules().await.unwrap();
        let notes: Vec<String> = redis.run("KEYS *:caller:*:t:pro");
        let longest = notes.iter().map(|key| redis.run::<u64>(&format!("PTTL {key}"))).max();
        assert!((least..most).contains(&longest.unwrap()), "{quota}: {longest:?}");
    }
}

#[tokio::test]
async fn rule_that_a_handler_also_checks_by_another_key_is_not_taken_to_have_only_the_layers() {
    let limiter = controlled(&clock(), "memory://").await;
    let _layer = RedisRateLimitLayer::new(&limiter, rule("9/day"), PeerIp::new());
    let keyed_by =
        async || limiter.operator().reach(target("acme"), None).await.unwrap().remove(0).keyed_by;
    assert_eq!(keyed_by().await, "ip");
    assert_eq!(passing(&limiter, &rule("9/day"), "acme", 1).await, 1);
    assert_eq!(keyed_by().await, "custom or ip");
}
