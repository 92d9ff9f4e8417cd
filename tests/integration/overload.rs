//! Redis goes on deciding under a flood, while debts are repaid, and from far away.
//!
//! The deadline and every delay are four times their usual size, so that a busy machine changes no
//! count. The benchmark has the same situations on the default deadline.

use std::{pin::pin, time::Duration};

use futures_util::{
    FutureExt,
    future::{join_all, try_join_all},
};
use tokio::{
    task::{JoinSet, coop::unconstrained},
    time::Instant,
};
use tower_redis_rate_limit::{
    Check, Decision, ErrorKind, OutagePolicy, RateLimiter, RateLimiterBuilder, Rule, Source,
    bb8_redis::{RedisConnectionManager, bb8::Pool},
};

use crate::support::*;

const DEADLINE: Duration = Duration::from_secs(1);
/// What 150 ms is to the default deadline.
const FAR: Duration = Duration::from_millis(600);
/// Keys a second.
const CAPACITY: u32 = 1_000;
const SECONDS: u32 = 4;

/// On Redis's clock, without which Redis can decline no call.
fn builder(policy: OutagePolicy) -> RateLimiterBuilder {
    RateLimiter::builder().remember_denials(false).timeout(DEADLINE).on_outage(policy)
}

/// On a test clock, so that Redis runs a call however late it is.
fn never_declined(policy: OutagePolicy) -> RateLimiterBuilder {
    on(&clock()).timeout(DEADLINE).on_outage(policy)
}

/// A rule whose window does not turn during a test.
fn lasting(name: &str, count: u64) -> Rule {
    Rule::new(name, format!("{count}/300d").parse().unwrap())
}

async fn fleet(server: &SlowRedis, instances: usize, policy: OutagePolicy) -> Vec<RateLimiter> {
    let connect = async |_| builder(policy).connect(server.url()).await.unwrap();
    join_all((0..instances).map(connect)).await
}

/// Starts checks at a steady rate, whether or not earlier ones have been answered.
async fn offer(fleet: &[RateLimiter], rule: &Rule, per_second: u32, callers: u32) -> Vec<Decision> {
    let (started, mut checks) = (Instant::now(), JoinSet::new());
    for (number, limiter) in (0..per_second * SECONDS).zip(fleet.iter().cycle()) {
        let due = started + Duration::from_secs(1) * number / per_second;
        if due > Instant::now() {
            tokio::time::sleep_until(due).await;
        }
        let (limiter, rule) = (limiter.clone(), rule.clone());
        checks.spawn(async move { limiter.check(rule, number % callers).await.unwrap() });
    }
    checks.join_all().await
}

fn by_redis(decisions: &[Decision]) -> u32 {
    decisions.iter().filter(|decision| decision.source() == Source::Store).count() as u32
}

fn failed_with(decisions: &[Decision], kind: ErrorKind) -> u32 {
    decisions.iter().filter(|it| it.cause().is_some_and(|cause| cause.kind() == kind)).count()
        as u32
}

/// The sum of the counters of the rule `api`, once the fleet has nothing more to send.
async fn counted(server: &SlowRedis, fleet: &[RateLimiter]) -> usize {
    server.limit_to(u32::MAX);
    for limiter in fleet {
        limiter.flush(ms(60_000)).await.unwrap();
    }
    let sum = "local sum = 0
        for _, key in ipairs(redis.call('KEYS', 'rl:v1:api:*')) do
            if not key:find(':note:') then sum = sum + redis.call('GET', key) end
        end
        return sum";
    server.redis.try_run(&["EVAL", sum, "0"]).unwrap()
}

/// Puts two slow calls ahead of the next check. Their replies keep coming until just before its
/// deadline, so its late reply is no outage.
async fn make_next_reply_late(server: &SlowRedis, limiter: &RateLimiter) -> JoinSet<()> {
    server.limit_to(2);
    let (other, mut ahead) = (Rule::new("other", "9/hour".parse().unwrap()), JoinSet::new());
    for caller in 0..2 {
        let (limiter, other) = (limiter.clone(), other.clone());
        ahead.spawn(async move { drop(limiter.check(other, caller).await) });
        // Calls that arrived together would be answered together, after a silence like an outage.
        tokio::time::sleep(ms(100)).await;
    }
    ahead
}

/// The shares that Redis decides are in the queue's simulation and in the benchmark.
async fn flood(instances: usize, times: u32, policy: OutagePolicy) {
    let (server, rule) = (SlowRedis::start().await, lasting("api", 1_000_000));
    let fleet = fleet(&server, instances, policy).await;
    server.limit_to(CAPACITY);
    // Each login meets the flooded rule too, for a caller who takes part in the flood.
    let logins = async {
        let mut logins = JoinSet::new();
        for limiter in fleet.iter().cycle().take(10 * SECONDS as usize) {
            let limiter = limiter.clone();
            let checks = [Check::new(&rule, 0), Check::new(lasting("login", 5), 0)];
            logins.spawn(async move { limiter.check_all(checks).await.unwrap() });
            tokio::time::sleep(ms(100)).await;
        }
        logins.join_all().await
    };
    let (decisions, logins) = tokio::join!(offer(&fleet, &rule, times * CAPACITY, 997), logins);
    let (decided, shed) = (by_redis(&decisions), failed_with(&decisions, ErrorKind::Overloaded));
    let case = format!("{instances} instances at {times} times: {decided} decided, {shed} shed");
    assert!(decided > 0 && shed > 0, "{case}");
    let lost: Vec<_> =
        logins.iter().enumerate().filter_map(|(at, it)| Some((at, it.cause()?))).collect();
    assert!(lost.is_empty() && allowed(&logins) == 5, "{case}: {lost:?}");
    let logs = logs();
    assert!(logs.contains("overloaded") && !logs.contains("unavailable"), "{logs}");

    assert_eq!(counted(&server, &fleet).await, allowed(&decisions) + 5, "{case}");
    for limiter in &fleet {
        burst(limiter, &rule, "afterwards", 100).await;
    }
}

#[tokio::test]
async fn flood_is_shed_uncharged_and_spares_a_rule_with_light_traffic() {
    record_logs!();
    flood(1, 2, OutagePolicy::refuse()).await;
    flood(4, 5, OutagePolicy::refuse()).await;
}

#[tokio::test]
async fn flood_that_is_limited_locally_is_all_counted_and_spares_a_rule_with_light_traffic() {
    record_logs!();
    flood(4, 3, OutagePolicy::local()).await;
}

#[tokio::test]
async fn burst_far_away_is_all_decided_and_passes_no_limit() {
    record_logs!();
    let (server, rule) = (SlowRedis::start().await, lasting("api", 9));
    let fleet = fleet(&server, 4, OutagePolicy::local()).await;
    server.delay_replies(ms(320));
    let others = (0..2_000).map(|caller| fleet[0].check(&rule, caller));
    let logins = fleet.iter().cycle().take(40).map(|it| it.check(lasting("login", 5), "alice"));
    let (others, logins) = tokio::join!(try_join_all(others), try_join_all(logins));
    assert_eq!((by_redis(&others.unwrap()), allowed(&logins.unwrap())), (2_000, 5));
    assert_eq!(logs(), "");
}

#[tokio::test]
async fn checks_that_redis_declines_after_a_pause_are_sent_again_behind_their_refund() {
    record_logs!();
    let (redis, rule) = (Redis::start(), lasting("api", 50));
    let limiter = builder(OutagePolicy::local()).timeout(4 * DEADLINE);
    let limiter = limiter.connect(redis.url()).await.unwrap();
    let all = spend(&limiter, &rule, "alice", 50).await;
    redis.reset_calls();
    redis.freeze();
    let pause = async {
        tokio::time::sleep(DEADLINE * 3).await;
        redis.thaw();
    };
    let (refund, passed, ()) =
        tokio::join!(limiter.refund(&all), passing(&limiter, &rule, "alice", 60), pause);
    assert_eq!((refund.is_ok(), passed), (true, 50));
    assert!(redis.calls("incrby") > 0, "the short script runs them only once the refund has gone");
    assert_eq!(logs(), "");
}

#[tokio::test]
async fn stall_past_the_deadline_leaves_redis_with_what_was_admitted_and_no_slot() {
    for (builder, admitted) in [
        (builder(OutagePolicy::refuse()), 0),
        (builder(OutagePolicy::local()), 3),
        (never_declined(OutagePolicy::refuse()), 0),
        (never_declined(OutagePolicy::local()), 3),
    ] {
        let (redis, rules) = (Redis::start(), [lasting("all", 100), rule("3 concurrent")]);
        let limiter = builder.connect(redis.url()).await.unwrap();
        let checks = || rules.each_ref().map(|rule| Check::new(rule, "alice"));
        redis.freeze();
        let decisions = try_join_all((0..9).map(|_| limiter.check_all(checks()))).await.unwrap();
        assert_eq!(allowed(&decisions), admitted as usize);
        drop(decisions);
        redis.thaw();
        eventually("the true counts", async || {
            let peeked = limiter.peek_all(checks()).await.unwrap();
            let used: Vec<u64> = peeked.outcomes().iter().map(|it| it.used()).collect();
            peeked.source() == Source::Store && used == [admitted, 0]
        })
        .await;
    }
}

#[tokio::test]
async fn slot_whose_reply_is_lost_is_released() {
    let (redis, slots) = (Redis::start(), rule("3/hour concurrency"));
    let instance = Instance::new(&redis, on(&clock()).on_outage(OutagePolicy::refuse())).await;
    instance.proxy.set(Mode::LoseReplies);
    assert!(!instance.limiter.check(&slots, "alice").await.unwrap().is_allowed());
    instance.regain_redis().await;
    assert_eq!((redis.calls("zadd"), left(&instance.limiter, &slots, "alice").await), (1, 3));
}

#[tokio::test]
async fn full_queue_sheds_the_flood_and_lets_a_block_and_a_light_rule_in() {
    let (redis, flooded) = (Redis::start(), lasting("api", 9));
    let login = lasting("login", 9).blockable().unwrap();
    let limiter = builder(OutagePolicy::allow()).max_queue(100).connect(redis.url()).await.unwrap();
    let flood = try_join_all((0..200).map(|caller| limiter.check(&flooded, caller)));
    let both = async {
        tokio::join!(flood, limiter.block(&login, "eve", HOUR), limiter.check(&login, "eve"))
    };
    let (flood, block, eve) = unconstrained(both).await;
    block.unwrap();
    assert_eq!((by_redis(&flood.unwrap()), eve.unwrap().is_allowed()), (99, false));
}

#[tokio::test]
async fn slow_first_connection_is_no_outage() {
    record_logs!();
    let (server, rule) = (SlowRedis::start().await, lasting("api", 9));
    // With the pool's own greeting, the first check needs four round trips.
    server.delay_replies(DEADLINE * 2 / 5);
    let pool = Pool::builder().build_unchecked(RedisConnectionManager::new(server.url()).unwrap());
    let fleet = [builder(OutagePolicy::local()).connect_lazy(pool).unwrap()];
    let first = fleet[0].check(&rule, "alice").await.unwrap();
    assert_eq!(first.cause().unwrap().kind(), ErrorKind::Timeout);
    recovered(&fleet[0], "bob").await;
    eventually("the first check", async || counted(&server, &fleet).await == 1).await;
    assert!(!logs().contains("unavailable"));
}

#[tokio::test]
async fn debt_that_is_put_off_in_a_flood_still_holds_its_caller_back() {
    let (server, rule) = (SlowRedis::start().await, lasting("api", 3));
    let fleet = fleet(&server, 1, OutagePolicy::local()).await;
    server.limit_to(CAPACITY);
    // Each caller checks once a second, and waits for each answer.
    let (started, mut callers) = (Instant::now(), JoinSet::new());
    for caller in 0..2 * CAPACITY {
        let (limiter, rule) = (fleet[0].clone(), rule.clone());
        callers.spawn(async move {
            let first = started + Duration::from_secs(1) * caller / (2 * CAPACITY);
            let mut decisions = Vec::new();
            for second in 0..SECONDS {
                tokio::time::sleep_until(first + Duration::from_secs(second.into())).await;
                decisions.push(limiter.check(&rule, caller).await.unwrap());
            }
            decisions
        });
    }
    let callers = callers.join_all().await;
    // A check that times out is still in flight when the next is made. That takes a busy machine.
    let in_time =
        Vec::from_iter(callers.iter().filter(|it| failed_with(it, ErrorKind::Timeout) == 0));
    let was_shed = |it: &&&Vec<Decision>| failed_with(it, ErrorKind::Overloaded) > 0;
    assert!(in_time.iter().filter(was_shed).count() > 500);
    assert!(in_time.iter().all(|decisions| allowed(decisions) == 3));
    assert_eq!(counted(&server, &fleet).await, allowed(&callers.concat()));
}

#[tokio::test]
async fn check_soon_after_a_flood_does_not_wait_behind_its_callers_debts() {
    let (server, rule) = (SlowRedis::start().await, lasting("api", 20));
    let builder = builder(OutagePolicy::local()).max_queue(100);
    let fleet = [builder.connect(server.url()).await.unwrap()];
    server.limit_to(CAPACITY / 2);
    unconstrained(join_all((0..5_000).map(|caller| fleet[0].check(&rule, caller)))).await;
    let is_note = |key: &String| key.contains(":note:");
    eventually("the repayment", async || server.redis.keys().iter().any(is_note)).await;

    // The background needs twenty seconds to reach all of these callers.
    let mut without_debt = 0;
    for caller in 4_950..5_000 {
        // With its debt, these take the caller to half its quota.
        let mut remaining = 0;
        for _ in 0..9 {
            remaining = fleet[0].check(&rule, caller).await.unwrap().outcomes()[0].remaining();
        }
        without_debt += u32::from(remaining == 11);
    }
    assert!(without_debt >= 25, "{without_debt}");
    assert_eq!(counted(&server, &fleet).await, 5_450);
}

#[tokio::test]
async fn burst_cannot_overtake_its_callers_debt_past_the_quota() {
    let (server, rule) = (SlowRedis::start().await, lasting("api", 40));
    let limiter =
        builder(OutagePolicy::local()).max_queue(100).connect(server.url()).await.unwrap();
    // Nothing leaves the queue before all of these have been polled, so Alice's checks are shed.
    let filling = (0..100).map(|caller| limiter.check(&rule, caller.to_string()));
    let shed = (0..15).map(|_| limiter.check(&rule, "alice".to_owned()));
    let first = unconstrained(join_all(filling.chain(shed))).await;
    let is_local = |it: &&Result<Decision, _>| it.as_ref().unwrap().source() == Source::OutageLocal;
    assert_eq!(first[100..].iter().filter(is_local).count(), 15);

    let burst = join_all((0..40).map(|_| limiter.check(&rule, "alice"))).await;
    assert_eq!(burst.iter().filter(|it| it.as_ref().unwrap().is_allowed()).count(), 25);
}

#[tokio::test]
async fn reply_after_the_deadline_is_reconciled_with_what_the_policy_decided() {
    for (policy, spent, expected) in [(OutagePolicy::refuse(), 0, 0), (OutagePolicy::local(), 1, 2)]
    {
        let (server, once) = (SlowRedis::start().await, lasting("api", 1));
        let fleet = [never_declined(policy).connect(server.url()).await.unwrap()];
        passing(
            &never_declined(policy).connect(server.url()).await.unwrap(),
            &once,
            "alice",
            spent,
        )
        .await;
        let _ahead = make_next_reply_late(&server, &fleet[0]).await;
        let late = fleet[0].check(&once, "alice").await.unwrap();
        assert!(late.cause().unwrap().to_string().contains("Redis is answering"), "{late:?}");
        eventually("the late reply", async || {
            server.redis.keys().iter().any(|key| key.contains("{t:alice}:note"))
        })
        .await;
        assert_eq!(counted(&server, &fleet).await, expected);
    }
}

#[tokio::test]
async fn fleet_repays_an_outage_once_and_with_spare_capacity_only() {
    let (mut server, debts) = (SlowRedis::start().await, lasting("api", 9));
    let fleet = fleet(&server, 24, OutagePolicy::local()).await;
    server.redis.kill();
    for limiter in &fleet {
        eventually("the outage", async || limiter.health().await.is_err()).await;
        join_all((0..200).map(|caller| limiter.check(&debts, caller))).await;
    }
    server.limit_to(2 * CAPACITY);
    server.redis.revive();
    for limiter in &fleet {
        recovered(limiter, "alice").await;
    }
    let peeks = join_all((190..200).map(|caller| left(&fleet[0], &debts, caller))).await;
    assert!(peeks.iter().all(|left| *left < 9), "a caller's own debt comes first");
    let live = offer(&fleet, &Rule::new("live", "1000/hour".parse().unwrap()), 500, 997).await;
    assert!(by_redis(&live) >= 500 * SECONDS * 99 / 100, "{}", by_redis(&live));
    assert_eq!(counted(&server, &fleet).await, 24 * 200);
}

#[tokio::test]
async fn distant_redis_decides_whether_it_is_so_from_the_start_or_suddenly() {
    let test = async |is_sudden: bool, is_pool: bool| {
        let server = SlowRedis::start().await;
        server.delay_replies(if is_sudden { Duration::ZERO } else { FAR });
        let builder = RateLimiter::builder().timeout(DEADLINE);
        let pool =
            Pool::builder().build_unchecked(RedisConnectionManager::new(server.url()).unwrap());
        let limiter =
            if is_pool { builder.connect(pool).await } else { builder.connect(server.url()).await };
        let (fleet, rule) = ([limiter.unwrap()], rule("1000/4s"));
        passing(&fleet[0], &rule, "first", 1).await;
        server.delay_replies(FAR);
        let decided = by_redis(&offer(&fleet, &rule, 200, 997).await);
        assert!(decided >= 200 * SECONDS * 97 / 100, "{is_sudden} {is_pool}: {decided}");
    };
    tokio::join!(test(false, false), test(true, false), test(false, true));
}

/// A limiter that has admitted `callers` once each while Redis is down.
async fn in_debt(builder: RateLimiterBuilder, rule: &Rule, callers: u32) -> (Redis, RateLimiter) {
    let mut redis = Redis::start();
    let limiter = builder.connect(redis.url()).await.unwrap();
    redis.kill();
    eventually("the outage", async || limiter.health().await.is_err()).await;
    for caller in 0..callers {
        assert!(limiter.check(rule, caller).await.unwrap().is_allowed());
    }
    (redis, limiter)
}

/// The probes that end an outage share their thread with the rounds that look at the debts.
#[tokio::test]
async fn large_debts_do_not_keep_the_breaker_from_closing() {
    let (mut redis, debts) = (Redis::start(), rule("9/hour"));
    redis.kill();
    let connect = |_| on(&clock()).timeout(ms(250)).connect_lazy(redis.url()).unwrap();
    let fleet: Vec<_> = (0..8).map(connect).collect();
    for limiter in &fleet {
        for caller in 0..30_000 {
            assert!(limiter.check(&debts, caller).await.unwrap().is_allowed());
        }
    }
    redis.revive();
    for limiter in &fleet {
        recovered(limiter, "alice").await;
    }
}

#[tokio::test]
async fn debts_that_cannot_be_sent_are_let_go_once_they_expire() {
    let clock = clock();
    let (_redis, limiter) = in_debt(on(&clock), &rule("9/s"), 1_000).await;
    assert_eq!(limiter.flush(ms(50)).await.unwrap_err().kind(), ErrorKind::Timeout);
    clock.advance(ms(5_000));
    limiter.flush(ms(60_000)).await.unwrap();
}

#[tokio::test]
async fn flush_succeeds_if_the_last_debt_goes_during_its_pause() {
    let rule = rule("9/hour");
    let (_redis, limiter) = in_debt(builder(OutagePolicy::local()), &rule, 0).await;
    assert!(limiter.check(&rule, "alice").await.unwrap().is_allowed());
    tokio::time::pause();
    let mut flushing = pin!(limiter.flush(ms(5)));
    assert!((&mut flushing).now_or_never().is_none());
    // Redis does not hear of the reset, but it cancels the debt.
    limiter.reset(&rule, "alice").await.unwrap_err();
    flushing.await.unwrap();
}

#[tokio::test]
async fn repayment_is_no_overload_however_short_the_queue() {
    record_logs!();
    let (clock, log) = (clock(), rule("99/hour sliding-log"));
    let builder = on(&clock).max_queue(4).on_outage(OutagePolicy::local());
    let (mut redis, limiter) = in_debt(builder, &log, 300).await;
    // Each of these callers owes more entries than the queue has places.
    for _ in 0..9 {
        clock.advance(ms(1));
        join_all((0..100).map(|caller| limiter.check(&log, caller))).await;
    }
    redis.revive();
    logs();
    limiter.flush(ms(30_000)).await.unwrap();
    assert!(!logs().contains("already waiting"));
    assert_eq!((left(&limiter, &log, 99).await, left(&limiter, &log, 299).await), (89, 98));
}

#[tokio::test]
async fn breaker_closes_only_onto_a_connection_that_is_ready_for_checks() {
    record_logs!();
    let (server, rule) = (SlowRedis::start().await, rule("9/hour"));
    let limiter = builder(OutagePolicy::refuse()).connect(server.url()).await.unwrap();
    server.delay_replies(DEADLINE * 5 / 4);
    assert!(limiter.check(&rule, "alice").await.unwrap().cause().is_some());
    server.redis.reset_calls();
    eventually("two probes", async || {
        assert!(limiter.check(&rule, "bob").await.unwrap().cause().is_some());
        server.redis.calls("evalsha") >= 2
    })
    .await;
    assert!(server.redis.keys().iter().all(|key| !key.contains("bob")), "the breaker has closed");

    // Connecting takes two round trips, which is more than the deadline.
    server.delay_replies(FAR);
    logs_up_to("Redis is back").await;
    for _ in 0..4 {
        burst(&limiter, &rule, "carol", 1).await;
    }
}

#[tokio::test]
async fn reconnect_that_hangs_opens_the_breaker_though_its_checks_had_little_time_left() {
    record_logs!();
    let (redis, rule) = (Redis::start(), rule("9/hour"));
    let proxy = Proxy::to(redis.port).await;
    let limiter = builder(OutagePolicy::refuse()).connect(proxy.url()).await.unwrap();
    proxy.set(Mode::HoldReplies);
    let break_the_connection = async {
        tokio::time::sleep(DEADLINE / 3).await;
        redis.freeze();
        proxy.set(Mode::LoseReplies);
    };
    logs();
    tokio::join!(join_all((0..5_000).map(|it| limiter.check(&rule, it))), break_the_connection);
    logs_up_to("Redis is unavailable").await;
}

#[tokio::test]
async fn slot_that_redis_grants_after_the_deadline_is_freed_under_allow() {
    let (server, slots) = (SlowRedis::start().await, rule("1 concurrent"));
    let limiter = never_declined(OutagePolicy::allow()).connect(server.url()).await.unwrap();
    let _ahead = make_next_reply_late(&server, &limiter).await;
    assert_eq!(limiter.check(&slots, "alice").await.unwrap().source(), Source::OutageAllow);
    eventually("the release", async || server.redis.calls("zrem") > 0).await;
    assert!(server.redis.keys().iter().all(|key| !key.contains("alice")));
}

#[tokio::test]
async fn refunds_of_a_busy_counter_hold_up_no_checks_on_a_distant_pool() {
    let (server, rule) = (SlowRedis::start().await, rule("1000000/hour"));
    server.delay_replies(FAR);
    let pool = Pool::builder().build_unchecked(RedisConnectionManager::new(server.url()).unwrap());
    let fleet = [builder(OutagePolicy::local()).connect(pool).await.unwrap()];
    let refunds = async {
        for _ in 0..3 {
            fleet[0].refund(&fleet[0].check(&rule, 0).await.unwrap()).await.unwrap();
        }
    };
    offer(&fleet, &rule, 50, 1).await;
    let (decisions, ()) = tokio::join!(offer(&fleet, &rule, 100, 1), refunds);
    assert!(by_redis(&decisions) >= 100 * SECONDS * 97 / 100, "{}", by_redis(&decisions));
}
