//! After an outage, Redis holds what was admitted and settled, and no lockout that was not earned.

use std::time::UNIX_EPOCH;

use futures_util::{FutureExt, future::join_all};
use tower_redis_rate_limit::{
    Check, Denial, ErrorKind, OutagePolicy, RateLimiter, Rule, Source, TestClock,
};

use crate::support::*;

const HOUR: u64 = 3_600_000;

async fn used(limiter: &RateLimiter, check: Check) -> u64 {
    let decision = limiter.peek_all([check]).await.unwrap();
    assert_eq!(decision.source(), Source::Store);
    decision.outcomes()[0].used()
}

async fn denial(limiter: &RateLimiter, rule: &Rule) -> Option<Denial> {
    limiter.peek(rule, "alice").await.unwrap().outcomes()[0].denial()
}

fn anchored(rule: &Rule, day: u64) -> Check {
    Check::new(rule, "alice").with_anchor(UNIX_EPOCH + ms(day * 24 * HOUR))
}

async fn recover(instance: &Instance) {
    instance.regain_redis().await;
    instance.limiter.flush(ms(60_000)).await.unwrap();
}

#[tokio::test]
async fn using_up_a_share_earns_no_lockout() {
    let (redis, login) = (Redis::start(), rule("10/hour").with_lockout(ms(HOUR)).unwrap());
    let instance =
        Instance::new(&redis, on(&clock()).on_outage(OutagePolicy::local_share(10))).await;
    instance.lose_redis().await;
    assert_eq!(instance.passing_locally(&login, "alice", 3).await, 1);
    assert_eq!(denial(&instance.limiter, &login).await, Some(Denial::QuotaSpent));
    recover(&instance).await;
    assert_eq!(left(&instance.limiter, &login, "alice").await, 9);
}

#[tokio::test]
async fn local_lockout_reaches_redis_as_a_lockout_with_its_true_end_and_a_refund_lifts_it() {
    let redis = Redis::start();
    // Under the second rule, the charge has expired by the time that Redis is back.
    for quota in ["1/hour", "1/second"] {
        let (clock, login) = (clock(), rule(quota).with_lockout(ms(900_000)).unwrap());
        redis.exec("FLUSHALL");
        let instance = Instance::new(&redis, on(&clock)).await;
        instance.lose_redis().await;
        let attempt = spend(&instance.limiter, &login, "alice", 1).await;
        clock.advance(ms(5_000));
        recover(&instance).await;
        assert_eq!(denial(&instance.limiter, &login).await, Some(Denial::LockedOut));
        let lock = redis.keys().into_iter().rfind(|key| key.ends_with(":lock")).unwrap();
        assert_eq!(redis.run::<String>(&format!("GET {lock}")), format!("0:{}", START + 900_000));
        instance.limiter.refund(&attempt).await.unwrap();
        assert_eq!(denial(&instance.limiter, &login).await, None, "{quota}");
    }
}

#[tokio::test]
async fn guess_about_a_sliding_log_earns_no_lockout() {
    let (redis, clock) = (Redis::start(), clock());
    let login = rule("5/minute sliding-log").with_lockout(ms(HOUR)).unwrap();
    let instance = Instance::new(&redis, on(&clock)).await;
    passing(&instance.limiter, &login, "alice", 3).await;
    clock.advance(ms(50_000));
    passing(&instance.limiter, &login, "alice", 1).await;
    instance.lose_redis().await;
    // The first three have expired. The instance knows that of only one of them.
    clock.advance(ms(20_000));
    assert_eq!(instance.passing_locally(&login, "alice", 3).await, 2);
    recover(&instance).await;
    assert_eq!(left(&instance.limiter, &login, "alice").await, 2);
}

#[tokio::test]
async fn each_anchor_has_its_own_usage_in_an_outage_and_afterwards() {
    let (redis, monthly) = (Redis::start(), rule("5/month"));
    let instance = Instance::new(&redis, on(&clock())).await;
    let passing = async |day, count| {
        let check = |_| instance.limiter.check_all([anchored(&monthly, day)]).map(Result::unwrap);
        allowed(&join_all((0..count).map(check)).await)
    };
    assert_eq!(passing(9, 5).await, 5);
    assert_eq!(left(&instance.limiter, &monthly, "alice").await, 5);
    instance.lose_redis().await;
    assert_eq!([passing(9, 5).await, passing(3, 1).await, passing(20, 9).await], [0, 1, 5]);
    recover(&instance).await;
    for (day, expected) in [(9, 5), (3, 1), (20, 5)] {
        assert_eq!(used(&instance.limiter, anchored(&monthly, day)).await, expected);
    }
}

#[tokio::test]
async fn settlement_in_an_outage_counts_at_once_and_reaches_redis() {
    let (redis, hourly) = (Redis::start(), rule("100/hour"));
    let instance = Instance::new(&redis, on(&clock())).await;
    let decision = spend(&instance.limiter, &hourly, "alice", 1).await;
    instance.lose_redis().await;
    instance.limiter.settle(&decision, &hourly, 100).await.unwrap();
    assert_eq!(instance.passing_locally(&hourly, "alice", 9).await, 0);
    assert_eq!(instance.limiter.flush(ms(20)).await.unwrap_err().kind(), ErrorKind::Timeout);
    recover(&instance).await;
    assert_eq!(used(&instance.limiter, Check::new(&hourly, "alice")).await, 100);
}

#[tokio::test]
async fn settlement_refund_and_block_apply_once_however_redis_fails_and_under_every_policy() {
    let policies = [OutagePolicy::local(), OutagePolicy::refuse(), OutagePolicy::allow()];
    let faults = ["cut", "lost reply", "no replicas", "frozen"];
    let cases = policies.into_iter().flat_map(|policy| faults.map(|fault| (policy, fault)));
    let test = async |(policy, fault)| {
        let (redis, hourly) = (Redis::start(), rule("100/hour").blockable().unwrap());
        let builder = on(&clock()).timeout(ms(1_000)).on_outage(policy);
        let instance = Instance::new(&redis, builder).await;
        let limiter = &instance.limiter;
        let mut charged = Vec::new();
        for cost in [1, 20, 30] {
            recovered(limiter, "alice").await;
            charged.push(spend(limiter, &hourly, "alice", cost).await);
        }
        match fault {
            "cut" => instance.lose_redis().await,
            "lost reply" => instance.proxy.set(Mode::LoseReplies),
            "no replicas" => redis.exec("CONFIG SET min-replicas-to-write 1"),
            _ => redis.freeze(),
        }
        let (settled, refunded, _) = tokio::join!(
            limiter.settle(&charged[0], &hourly, 8),
            limiter.refund(&charged[1]),
            limiter.block(&hourly, "alice", ms(5_000)),
        );
        settled.and(refunded).unwrap();
        redis.thaw();
        redis.exec("CONFIG SET min-replicas-to-write 0");
        recover(&instance).await;
        let auditor = on(&clock()).connect(redis.url()).await.unwrap();
        let outcome = auditor.peek(&hourly, "alice").await.unwrap().outcomes()[0].clone();
        assert_eq!((outcome.used(), outcome.retry_after()), (38, Some(ms(5_000))), "{fault}");
    };
    for case in cases {
        test(case).await;
    }
}

#[tokio::test]
async fn share_does_not_depend_on_the_cost_of_the_first_check() {
    let (redis, hourly) = (Redis::start(), rule("100/hour"));
    let instance =
        Instance::new(&redis, on(&clock()).on_outage(OutagePolicy::local_share(10))).await;
    let passes = async |key, cost| spend(&instance.limiter, &hourly, key, cost).await.is_allowed();
    assert!(passes("alice", 85).await && passes("bob", 85).await);
    instance.lose_redis().await;
    assert_eq!(left(&instance.limiter, &hourly, "alice").await, 10);
    assert_eq!(
        [passes("alice", 50).await, passes("bob", 50).await, passes("bob", 1).await],
        [false, false, true]
    );
}

#[tokio::test]
async fn late_charges_expire_in_redis_as_if_they_had_been_on_time() {
    let (redis, clock) = (Redis::start(), clock());
    let (instance, on_time) = (Instance::new(&redis, on(&clock)).await, memory(&clock));
    let rules = ALGORITHMS.map(|algorithm| holding(60, "minute", algorithm));
    let spend_each = async |cost, then| {
        for (limiter, rule) in rules.iter().flat_map(|it| [(&instance.limiter, it), (&on_time, it)])
        {
            assert!(spend(limiter, rule, "alice", cost).await.is_allowed());
        }
        clock.advance(ms(then));
    };
    spend_each(10, 5_000).await;
    instance.lose_redis().await;
    for (cost, then) in [(7, 45_000), (30, 15_000), (9, 3_000)] {
        spend_each(cost, then).await;
    }
    recover(&instance).await;
    for _ in 0..9 {
        for check in rules.iter().map(|rule| Check::new(rule, "alice")) {
            let expected = used(&on_time, check.clone()).await;
            assert_eq!(used(&instance.limiter, check.clone()).await, expected, "{check:?}");
        }
        clock.advance(ms(14_000));
    }
}

#[tokio::test]
async fn instance_that_starts_in_an_outage_with_a_wrong_clock_still_repays() {
    let redis = Redis::start();
    for (name, time) in [("behind", UNIX_EPOCH + ms(HOUR)), ("ahead", UNIX_EPOCH + ms(2 * START))] {
        let proxy = Proxy::to(redis.port).await;
        proxy.set(Mode::Cut);
        let limiter =
            patient().test_clock(&TestClock::new(time)).connect_lazy(proxy.url()).unwrap();
        let (instance, hourly) = (Instance { proxy, limiter }, rule("9/hour sliding-log"));
        assert_eq!(instance.passing_locally(&hourly, name, 4).await, 4);
        recover(&instance).await;
        let outcome = instance.limiter.peek(&hourly, name).await.unwrap().outcomes()[0].clone();
        assert_eq!((outcome.used(), outcome.reset_after() <= ms(HOUR)), (4, true), "{name}");
    }
}

#[tokio::test]
async fn flush_reports_a_dropped_charge_once() {
    record_logs!();
    let (redis, hourly) = (Redis::start(), rule("9/hour"));
    let instance = Instance::new(&redis, on(&clock()).max_local_keys(20)).await;
    instance.lose_redis().await;
    for caller in 0..30 {
        instance.passing_locally(&hourly, caller, 1).await;
    }
    assert!(logs().contains("max_local_keys"));
    instance.regain_redis().await;
    let error = instance.limiter.flush(ms(60_000)).await.unwrap_err().to_string();
    let arrived = redis.keys().iter().filter(|key| !key.contains(":note:")).count();
    assert!(arrived >= 7 && error.starts_with(&format!("{} ", 30 - arrived)), "{error}");
    instance.limiter.flush(ms(60_000)).await.unwrap();
}

#[tokio::test]
async fn adjustment_of_a_foreign_key_is_dropped_and_not_sent_for_ever() {
    let (redis, bucket) = (Redis::start(), rule("9/hour token-bucket"));
    let limiter = on(&clock()).connect(redis.url()).await.unwrap();
    let decision = spend(&limiter, &bucket, "alice", 1).await;
    redis.exec(&format!("SET {} foreign", redis.keys()[0]));
    let error = limiter.settle(&decision, &bucket, 5).await.unwrap_err();
    assert!(error.to_string().contains("WRONGTYPE"), "{error}");
    assert_eq!(limiter.flush(ms(60_000)).await.unwrap_err().kind(), ErrorKind::Overloaded);
}

#[tokio::test]
async fn denial_across_shards_is_free_even_if_the_queue_is_full() {
    let cluster = Cluster::start().await;
    let proxies = Proxy::to_each(&[0, 1, 2].map(|shard| cluster.nodes[shard].port)).await;
    let builder = on(&clock()).max_queue(1).on_outage(OutagePolicy::refuse());
    let limiter =
        builder.connect(proxies[0].url().replace("redis", "redis+cluster")).await.unwrap();
    let (first, second, roomy) = (cluster.key_on(0), cluster.key_on(1), rule("9/hour"));

    proxies[1].set(Mode::HoldReplies);
    cluster.nodes[1].reset_calls();
    let checks = [Check::new(&roomy, &first), Check::new(rule("0/day"), &second)];
    let mut denying = Box::pin(limiter.check_all(checks));
    assert!((&mut denying).now_or_never().is_none());
    eventually("the second shard", async || cluster.nodes[1].calls("evalsha") > 0).await;

    proxies[0].set(Mode::HoldReplies);
    let mut queued = Vec::new();
    loop {
        let mut filler = Box::pin(limiter.peek(rule("9/s"), &first));
        match (&mut filler).now_or_never() {
            Some(refused) => break assert_eq!(refused.unwrap().source(), Source::OutageRefuse),
            None => queued.push(filler),
        }
        settle_tasks().await;
    }
    proxies[1].set(Mode::Pass);
    assert!(denying.await.unwrap().can_never_fit());
    proxies[0].set(Mode::Pass);
    join_all(queued).await;
    limiter.flush(ms(60_000)).await.unwrap();
    assert_eq!(used(&limiter, Check::new(&roomy, &first)).await, 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn check_that_is_made_just_as_redis_comes_back_does_not_overtake_a_block() {
    let (redis, login) = (Redis::start(), rule("9/hour").with_lockout(ms(HOUR)).unwrap());
    let instance = Instance::new(&redis, on(&clock()).on_outage(OutagePolicy::refuse())).await;
    for caller in 0..20 {
        instance.lose_redis().await;
        instance.limiter.block(&login, caller, ms(HOUR)).await.unwrap_err();
        instance.proxy.set(Mode::Pass);
        // With no pause between them, some check is under way at the moment that the breaker closes.
        let first_from_redis = async {
            loop {
                let decision = instance.limiter.check(&login, caller).await.unwrap();
                if decision.source() == Source::Store {
                    break decision;
                }
            }
        };
        let decision = tokio::time::timeout(ms(60_000), first_from_redis).await.unwrap();
        assert_eq!(decision.outcomes()[0].denial(), Some(Denial::Blocked), "{caller}");
    }
}

#[tokio::test]
async fn check_does_not_overtake_a_block_on_a_shard_that_came_back_while_another_was_asked() {
    let cluster = Cluster::start().await;
    let proxies = Proxy::to_each(&[0, 1, 2].map(|shard| cluster.nodes[shard].port)).await;
    let url = proxies[0].url().replace("redis", "redis+cluster");
    let limiter = on(&clock()).connect(url).await.unwrap();
    let (first, second) = (cluster.key_on(0), cluster.key_on(1));
    let login = rule("9/hour").with_lockout(ms(HOUR)).unwrap();

    proxies[1].set(Mode::Cut);
    eventually("the outage", async || limiter.health().await.is_err()).await;
    limiter.block(&login, &second, ms(HOUR)).await.unwrap_err();
    proxies[0].set(Mode::HoldReplies);
    cluster.nodes[0].reset_calls();
    let checks = [Check::new(&login, &first), Check::new(&login, &second)];
    let mut checking = Box::pin(limiter.check_all(checks));
    let first_shard = eventually("the first shard", async || cluster.nodes[0].calls("evalsha") > 0);
    tokio::select! {
        _ = &mut checking => panic!("the first shard's reply was not held"),
        () = first_shard => proxies[1].set(Mode::Pass),
    }
    recovered(&limiter, &second).await;
    proxies[0].set(Mode::Pass);
    let decision = checking.await.unwrap();
    assert_eq!(decision.source(), Source::Store);
    assert_eq!(decision.outcomes()[1].denial(), Some(Denial::Blocked));
}

#[tokio::test]
async fn check_does_not_overtake_a_block_that_waits_for_the_same_new_connection() {
    let (redis, login) = (Redis::start(), rule("9/hour").with_lockout(ms(HOUR)).unwrap());
    let Instance { proxy, limiter } = Instance::new(&redis, on(&clock())).await;
    assert_eq!(denial(&limiter, &login).await, None);
    proxy.set(Mode::Cut);
    eventually("the hang-up", async || redis.run::<String>("CLIENT LIST").lines().count() == 1)
        .await;
    settle_tasks().await;

    proxy.set(Mode::HoldReplies);
    assert!(limiter.block(&login, "alice", ms(HOUR)).now_or_never().is_none());
    settle_tasks().await;
    let mut peeking = Box::pin(denial(&limiter, &login));
    assert!((&mut peeking).now_or_never().is_none());
    settle_tasks().await;
    proxy.set(Mode::Pass);
    assert_eq!(peeking.await, Some(Denial::Blocked));
}

#[tokio::test]
async fn check_does_not_overtake_a_block_on_a_connection_that_it_borrows() {
    let (redis, login) = (Redis::start(), rule("9/hour").with_lockout(ms(HOUR)).unwrap());
    // As under `#[tokio::main]`, this opens a connection that any runtime can borrow.
    let connecting = on(&clock()).connect(redis.url());
    let connect = || tokio::runtime::Runtime::new().unwrap().block_on(connecting).unwrap();
    let limiter = std::thread::spawn(connect).join().unwrap();
    let clients = || {
        let id = |line: &str| line.split(' ').next().unwrap().replace("id=", "");
        let list = redis.run::<String>("CLIENT LIST");
        Vec::from_iter(list.lines().filter(|it| it.contains("cmd=eval")).map(id))
    };
    let lent = clients();
    assert_eq!(lent.len(), 1);
    let own = || clients().into_iter().find(|id| !lent.contains(id));
    let is_in_use = async || denial(&limiter, &login).await.is_none() && own().is_some();
    eventually("a connection of its own", is_in_use).await;
    redis.exec(&format!("CLIENT KILL ID {}", own().unwrap()));
    // A connection is tested before use only once it has been idle, in real time.
    tokio::time::sleep(ms(5)).await;
    settle_tasks().await;

    assert!(limiter.block(&login, "alice", ms(HOUR)).now_or_never().is_none());
    tokio::task::yield_now().await;
    assert_eq!(denial(&limiter, &login).await, Some(Denial::Blocked));
}

#[tokio::test]
async fn check_does_not_overtake_a_block_that_is_in_flight_from_before_an_outage() {
    let (redis, login) = (Redis::start(), rule("9/hour").with_lockout(ms(HOUR)).unwrap());
    let Instance { proxy, limiter } = Instance::new(&redis, on(&clock())).await;
    assert_eq!(denial(&limiter, &login).await, None);
    proxy.set(Mode::ForgetOpen);
    assert!(limiter.block(&login, "alice", ms(HOUR)).now_or_never().is_none());
    settle_tasks().await;

    // Another runtime meets an outage on a connection of its own.
    redis.exec("CONFIG SET maxmemory 1");
    let other = limiter.clone();
    let ask = move || {
        tokio::runtime::Runtime::new()
            .unwrap()
            .block_on(async { tokio::spawn(async move { other.health().await }).await.unwrap() })
    };
    tokio::task::spawn_blocking(ask).await.unwrap().unwrap_err();
    redis.exec("CONFIG SET maxmemory 0");
    recovered(&limiter, "bob").await;
    assert_eq!(denial(&limiter, &login).await, Some(Denial::Blocked));
}

#[tokio::test]
async fn remembered_denial_never_admits_when_the_clock_steps_back() {
    let (redis, clock, rule) = (Redis::start(), clock(), rule("1/500ms"));
    let Instance { proxy, limiter } =
        Instance::new(&redis, on(&clock).remember_denials(true)).await;
    assert_eq!(passing(&limiter, &rule, "alice", 1).await, 1);
    proxy.set(Mode::HoldReplies);
    redis.reset_calls();
    let step_back = async {
        eventually("the denial", async || redis.calls("evalsha") > 0).await;
        clock.set(UNIX_EPOCH + ms(START - 5_000));
        proxy.set(Mode::Pass);
    };
    assert_eq!(tokio::join!(passing(&limiter, &rule, "alice", 1), step_back).0, 0);
    clock.set(UNIX_EPOCH + ms(START + 100));
    assert_eq!(passing(&limiter, &rule, "alice", 1).await, 0);
}

#[test]
fn key_leases_again_after_the_runtime_that_placed_its_order_has_ended() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (redis, rule) = (Redis::start(), rule("10000000/hour").leased().unwrap());
    let limiter = on(&clock()).connect_lazy(redis.url()).unwrap();
    runtime().block_on(async {
        (0..20).for_each(|_| drop(limiter.check(&rule, "alice").now_or_never()));
    });
    runtime().block_on(async {
        busy(&limiter, &rule, 10).await;
        redis.reset_calls();
        busy(&limiter, &rule, 30).await;
        assert!(redis.calls("incrby") <= 10, "{}", redis.calls("incrby"));
    });
}

#[test]
fn check_with_no_runtime_is_logged_and_reaches_redis_later() {
    record_logs!();
    let redis = Redis::start();
    for quota in ["9/hour", "9 concurrent"] {
        let limiter = on(&clock()).connect_lazy(redis.url()).unwrap();
        let decision = limiter.check(rule(quota), "alice").now_or_never().unwrap().unwrap();
        assert_eq!(decision.source(), Source::OutageLocal);
        assert!(logs().contains("no tokio runtime"), "{quota}");
        tokio::runtime::Runtime::new().unwrap().block_on(limiter.flush(ms(60_000))).unwrap();
    }
    assert_eq!(redis.run::<u64>(&format!("GET {}", redis.keys()[0])), 1);
}

#[test]
fn adjustment_does_not_wait_for_one_that_is_stuck_in_an_idle_runtime() {
    let (redis, budget) = (Redis::start(), rule("100/hour").blockable().unwrap());
    let limiter = on(&clock()).connect_lazy(redis.url()).unwrap();
    let [idle, running] = [(); 2]
        .map(|()| tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap());
    idle.block_on(async {
        let charge = spend(&limiter, &budget, "alice", 1).await;
        assert!(limiter.settle(&charge, &budget, 40).now_or_never().is_none());
    });
    running.block_on(async {
        limiter.block(&budget, "alice", ms(1_000)).await.unwrap();
        assert_eq!(used(&limiter, Check::new(&budget, "alice")).await, 40);
    });
    assert_eq!(idle.block_on(used(&limiter, Check::new(&budget, "alice"))), 40);
}

#[tokio::test]
async fn refund_does_not_lift_a_lockout_that_was_earned_after_it() {
    let (redis, login) = (Redis::start(), rule("10/hour").with_lockout(ms(HOUR)).unwrap());
    let instance = Instance::new(&redis, on(&clock())).await;
    let earlier = burst(&instance.limiter, &login, "alice", 8).await;
    instance.lose_redis().await;
    instance.passing_locally(&login, "alice", 1).await;
    instance.limiter.refund(&earlier[0]).await.unwrap();
    assert_eq!(instance.passing_locally(&login, "alice", 3).await, 2);
    recover(&instance).await;
    assert_eq!(denial(&instance.limiter, &login).await, Some(Denial::LockedOut));
}

#[tokio::test]
async fn late_settlement_is_not_judged_on_stale_usage_under_a_policy_that_counts_nothing() {
    let (redis, clock) = (Redis::start(), clock());
    let instance = Instance::new(&redis, on(&clock).on_outage(OutagePolicy::refuse())).await;
    let (limiter, other) = (&instance.limiter, on(&clock).connect(redis.url()).await.unwrap());
    let (login, bucket) =
        (rule("100/hour").with_lockout(ms(HOUR)).unwrap(), rule("100/hour token-bucket"));
    limiter.settle(&spend(limiter, &login, "alice", 1).await, &login, 90).await.unwrap();
    limiter.settle(&spend(limiter, &bucket, "alice", 1).await, &bucket, 2).await.unwrap();
    other.reset(&login, "alice").await.unwrap();
    let charges =
        [spend(limiter, &login, "alice", 1).await, spend(limiter, &bucket, "alice", 60).await];

    instance.lose_redis().await;
    limiter.settle(&charges[0], &login, 16).await.unwrap();
    limiter.settle(&charges[1], &bucket, 90).await.unwrap();
    clock.advance(ms(HOUR / 4));
    recover(&instance).await;
    assert_eq!(left(limiter, &login, "alice").await, 84);
    assert_eq!(used(limiter, Check::new(&bucket, "alice")).await, 92 - 25);
}

#[tokio::test]
async fn late_charge_locks_nobody_out_under_a_count_that_has_been_raised() {
    let (redis, clock) = (Redis::start(), clock());
    let [old, new] = ["10/hour", "1000/hour"].map(|it| rule(it).with_lockout(ms(HOUR)).unwrap());
    let instance = Instance::new(&redis, on(&clock)).await;
    instance.lose_redis().await;
    instance.passing_locally(&old, "alice", 1).await;
    passing(&on(&clock).connect(redis.url()).await.unwrap(), &new, "alice", 50).await;
    recover(&instance).await;
    assert_eq!(left(&instance.limiter, &new, "alice").await, 949);
}

#[tokio::test]
async fn share_frees_released_slots_and_reports_a_block_as_one() {
    let (redis, clock) = (Redis::start(), clock());
    let instance = Instance::new(&redis, on(&clock).on_outage(OutagePolicy::local_share(2))).await;
    let (slots, calls) = (rule("10 concurrent"), rule("10/hour").blockable().unwrap());
    let held = burst(&instance.limiter, &slots, "alice", 5).await;
    instance.lose_redis().await;
    instance.passing_locally(&slots, "alice", 1).await;
    clock.advance(slots.quota().period() / 2);
    settle_tasks().await;
    drop(held);
    assert_eq!(instance.passing_locally(&slots, "alice", 9).await, 5);

    instance.passing_locally(&calls, "alice", 5).await;
    assert!(instance.limiter.block(&calls, "alice", ms(5_000)).await.is_err());
    assert_eq!(denial(&instance.limiter, &calls).await, Some(Denial::Blocked));
}

#[tokio::test]
async fn refund_of_a_repaid_charge_arrives_though_its_account_has_been_forgotten() {
    let (redis, bucket) = (Redis::start(), rule("10/hour token-bucket"));
    let instance = Instance::new(&redis, on(&clock()).max_local_keys(4)).await;
    instance.lose_redis().await;
    let charge = spend(&instance.limiter, &bucket, "alice", 2).await;
    recover(&instance).await;
    for caller in 0..20 {
        passing(&instance.limiter, &bucket, caller, 10).await;
    }
    instance.limiter.refund(&charge).await.unwrap();
    assert_eq!(left(&instance.limiter, &bucket, "alice").await, 10);
}

#[tokio::test]
async fn largest_settlement_is_kept_and_capped() {
    let (redis, log) = (Redis::start(), rule("10/hour sliding-log"));
    let instance = Instance::new(&redis, on(&clock())).await;
    let charge = spend(&instance.limiter, &log, "alice", 2).await;
    instance.lose_redis().await;
    instance.limiter.settle(&charge, &log, u64::MAX).await.unwrap();
    recover(&instance).await;
    assert_eq!(used(&instance.limiter, Check::new(&log, "alice")).await, 2_000_000_000_000);
}

#[tokio::test]
async fn debt_is_repaid_in_one_step_and_takes_its_place_among_other_instances_charges() {
    let (redis, clock) = (Redis::start(), clock());
    let (instance, on_time) = (Instance::new(&redis, on(&clock)).await, memory(&clock));
    let other = on(&clock).connect(redis.url()).await.unwrap();
    let rules = ALGORITHMS.map(|algorithm| holding(1_000, "minute", algorithm));
    instance.lose_redis().await;
    for _ in 0..100 {
        for (rule, limiter) in rules.iter().flat_map(|it| [(it, &instance.limiter), (it, &other)]) {
            assert!(spend(limiter, rule, "alice", 2).await.is_allowed());
            assert!(spend(&on_time, rule, "alice", 2).await.is_allowed());
        }
        clock.advance(ms(700));
    }
    redis.reset_calls();
    recover(&instance).await;
    let notes = redis.keys().iter().filter(|key| key.contains(":note:")).count();
    let commands = redis.calls("zadd") + redis.calls("zrem") + redis.calls("zremrangebyrank");
    assert!(notes >= 3 && commands <= 3, "{notes} {commands}");
    for _ in 0..5 {
        for check in rules[..3].iter().map(|rule| Check::new(rule, "alice")) {
            let expected = used(&on_time, check.clone()).await;
            assert_eq!(used(&other, check.clone()).await, expected, "{check:?}");
        }
        clock.advance(ms(14_000));
    }
}

#[tokio::test]
async fn last_handle_does_not_wait_for_a_redis_that_is_down() {
    record_logs!();
    let redis = Redis::start();
    let instance = Instance::new(&redis, on(&clock())).await;
    instance.lose_redis().await;
    instance.passing_locally(&rule("9/hour"), "alice", 1).await;
    // The background would send the debt if it got the time, and Redis would be free to take it.
    drop(instance.limiter);
    instance.proxy.set(Mode::Pass);
    logs_up_to("the limiter was dropped first").await;
    assert_eq!(redis.keys(), [""; 0]);
}
