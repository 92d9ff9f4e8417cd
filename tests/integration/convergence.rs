//! Controls outlast whatever Redis loses. The fleet test mixes these faults.

use futures_util::future::join_all;
use tower_redis_rate_limit::operator::Operator;

use crate::support::*;

const KEYS: &str = "rl:v1:~ops:{all}";

async fn banned(operator: &Operator) -> Vec<String> {
    let mut banned: Vec<_> =
        operator.controls().await.unwrap().iter().map(|it| it.target.to_string()).collect();
    banned.sort();
    banned
}

#[tokio::test]
async fn restart_from_an_old_snapshot_undoes_no_change_and_is_logged() {
    let (mut redis, clock) = (Redis::start(), clock());
    let instance = controlled(&clock, &redis.url()).await;
    let operator = instance.operator();
    for name in ["lifted", "extended", "again"] {
        operator.ban(target(name), HOUR, "").await.unwrap();
    }
    operator.unban(target("again"), "").await.unwrap();
    redis.exec("SAVE");
    operator.unban(target("lifted"), "").await.unwrap();
    for name in ["extended", "again"] {
        operator.ban(target(name), 2 * HOUR, "").await.unwrap();
    }
    let expected = operator.controls().await.unwrap();

    redis.revive();
    eventually("the log", async || {
        operator
            .log()
            .await
            .is_ok_and(|log| log.last().unwrap().change.starts_with("restore 3 changes"))
    })
    .await;
    assert_eq!(operator.controls().await.unwrap(), expected);
    assert!(!is_banned(&instance, "lifted").await);
}

#[tokio::test]
async fn instance_that_missed_a_lift_does_not_bring_the_ban_back() {
    let (redis, clock) = (Redis::start(), clock());
    let links = [Proxy::to(redis.port).await, Proxy::to(redis.port).await];
    let informed = controlled(&clock, &links[0].url()).await;
    informed.operator().ban(target("eve"), HOUR, "").await.unwrap();
    let cut_off = controlled(&clock, &links[1].url()).await;
    links[1].set(Mode::Cut);
    informed.operator().unban(target("eve"), "").await.unwrap();
    links[0].set(Mode::Cut);
    redis.exec("FLUSHALL");

    // The one that knows less comes back first.
    let operator = on(&clock).connect_lazy(redis.url()).unwrap().operator();
    links[1].set(Mode::Pass);
    eventually("its copy", async || banned(&operator).await == ["t:eve"]).await;
    links[0].set(Mode::Pass);
    eventually("the lift", async || {
        assert!(!is_banned(&informed, "eve").await);
        !is_banned(&cut_off, "eve").await
    })
    .await;
    assert_eq!(banned(&operator).await, [""; 0]);
}

#[tokio::test]
async fn each_evicted_key_is_restored_and_a_lift_meanwhile_holds() {
    let test = async |evicted: &str| {
        let (redis, clock) = (Redis::start(), clock());
        let (instance, operator) = (
            controlled(&clock, &redis.url()).await,
            on(&clock).connect_lazy(redis.url()).unwrap().operator(),
        );
        for name in ["first", "second", "third"] {
            instance.operator().ban(target(name), 100 * HOUR, "").await.unwrap();
        }
        instance.operator().unban(target("third"), "").await.unwrap();
        redis.exec(&format!("DEL {KEYS}:{evicted}"));
        clock.advance(ms(1_000));
        assert!(operator.unban(target("first"), "").await.unwrap(), "{evicted}");

        eventually(evicted, async || {
            let size =
                |command: &str, set: &str| redis.run::<u64>(&format!("{command} {KEYS}:{set}"));
            (size("HLEN", "index"), size("ZCARD", "ends"), size("ZCARD", "lifted")) == (3, 1, 2)
                && banned(&operator).await == ["t:second"]
        })
        .await;
        let later = controlled(&clock, &redis.url()).await;
        assert!(is_banned(&later, "second").await && !is_banned(&later, "first").await);
    };
    join_all(["controls", "index", "ends", "lifted"].map(test)).await;
}

#[tokio::test]
async fn many_controls_are_restored_by_one_instance_only() {
    const BANS: u64 = 5_000;
    let (redis, clock) = (Redis::start(), clock());
    let operator = on(&clock).connect_lazy(redis.url()).unwrap().operator();
    for hundred in 0..BANS / 100 {
        let bans = (0..100).map(|one| operator.ban(target(&format!("c{hundred}-{one}")), HOUR, ""));
        assert!(join_all(bans).await.iter().all(Result::is_ok));
    }
    let url = redis.url();
    let fleet = join_all((0..5).map(|_| controlled(&clock, &url))).await;

    redis.reset_calls();
    redis.exec("FLUSHALL");
    eventually("the controls", async || {
        redis.run::<u64>(&format!("ZCARD {KEYS}:controls")) == BANS
    })
    .await;
    redis.exec(&format!("DEL {KEYS}:restorer"));
    for instance in &fleet {
        instance.operator().rules().await.unwrap();
    }
    assert!((BANS..BANS * 5 / 4).contains(&redis.calls("hset")), "{}", redis.calls("hset"));
}

#[tokio::test]
async fn keys_outlive_their_controls_and_are_emptied_bit_by_bit() {
    let (redis, clock) = (Redis::start(), clock());
    let operator = on(&clock).connect_lazy(redis.url()).unwrap().operator();
    for caller in 0..250 {
        operator.ban(target(&format!("c{caller}")), HOUR, "").await.unwrap();
    }
    assert!(redis.run::<u64>(&format!("PTTL {KEYS}:index")) > 24 * 3_600_000);
    clock.advance(2 * HOUR);
    let _instance = controlled(&clock, &redis.url()).await;
    eventually("the sweep", async || {
        redis.run::<u64>(&format!("EXISTS {KEYS}:controls {KEYS}:index")) == 0
    })
    .await;
}

#[tokio::test]
async fn second_restart_from_the_same_snapshot_is_noticed_too() {
    let (mut redis, clock) = (Redis::start(), clock());
    let instance = controlled(&clock, &redis.url()).await;
    let operator = instance.operator();
    // Each change raises the canary, so the snapshot holds a high one.
    for _ in 0..100 {
        operator.ban(target("eve"), HOUR, "").await.unwrap();
    }
    redis.exec("SAVE");
    operator.ban(target("bob"), HOUR, "").await.unwrap();
    for _ in 0..2 {
        redis.revive();
        eventually("the ban", async || operator.controls().await.is_ok_and(|all| all.len() == 2))
            .await;
    }
}
