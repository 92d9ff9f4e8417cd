//! Limiters under load while things break. `FAULT_SECONDS` and `FAULT_SEED` set the run.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use tokio::{task::JoinSet, time::sleep};
use tower_redis_rate_limit::{Check, OutagePolicy, Source};

use crate::support::*;

const LIMIT: u64 = 300;
/// Each caller gets this many checks, so that some thousand of them reach their limit.
const CHECKS_EACH: u64 = 500;

#[derive(Default)]
struct Tally {
    admitted: u64,
    denied: u64,
    refused: u64,
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn faults_never_let_too_many_through_or_charge_twice() {
    let setting =
        |name: &str, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (seconds, mut random) =
        (setting("FAULT_SECONDS", 3), fastrand::Rng::with_seed(setting("FAULT_SEED", 1)));
    let (redis, clock, next) = (Redis::start(), clock(), Arc::new(AtomicU64::new(0)));
    let (limit, audit) = (rule(&format!("{LIMIT}/hour")), rule("1000000/hour sliding-window"));
    let (mut proxies, mut limiters, mut tasks) = (Vec::new(), Vec::new(), JoinSet::new());
    let (stop, stopping) = tokio::sync::watch::channel(false);

    for _ in 0..4 {
        let proxy = Proxy::to(redis.port).await;
        let builder =
            on(&clock).timeout(ms(250)).remember_denials(true).on_outage(OutagePolicy::refuse());
        let limiter = builder.connect_lazy(proxy.url()).unwrap();
        for _ in 0..16 {
            let (limiter, rules, next, stopping) =
                (limiter.clone(), [limit.clone(), audit.clone()], next.clone(), stopping.clone());
            tasks.spawn(async move {
                let (mut seen, mut slowest) = (Vec::new(), Duration::ZERO);
                while !*stopping.borrow() {
                    let (caller, started) =
                        (next.fetch_add(1, Relaxed) / CHECKS_EACH, Instant::now());
                    let decision = limiter
                        .check_all(rules.iter().map(|rule| Check::new(rule, caller)))
                        .await
                        .unwrap();
                    slowest = slowest.max(started.elapsed());
                    let is_refused = decision.source() != Source::Store;
                    seen.push((caller, decision.is_allowed(), is_refused));
                    if is_refused { sleep(ms(5)).await } else { tokio::task::yield_now().await }
                }
                (seen, slowest)
            });
        }
        proxies.push(proxy);
        limiters.push(limiter);
    }

    let (end, mut faults) = (Instant::now() + Duration::from_secs(seconds), 0);
    while Instant::now() < end || faults < 10 {
        let (proxy, lasting) = (&proxies[random.usize(..4)], ms(random.u64(1..350)));
        match faults % 5 {
            0 => redis.exec("SCRIPT FLUSH"),
            1 => redis.freeze(),
            mode => proxy.set([Mode::Cut, Mode::LoseReplies, Mode::HoldReplies][mode - 2]),
        }
        sleep(lasting).await;
        redis.thaw();
        proxy.set(Mode::Pass);
        sleep(ms(random.u64(1..150))).await;
        faults += 1;
    }
    stop.send_replace(true);

    let (mut tallies, mut slowest) = (BTreeMap::<u64, Tally>::new(), Duration::ZERO);
    for (seen, longest) in
        tokio::time::timeout(ms(60_000), tasks.join_all()).await.expect("every check returns")
    {
        slowest = slowest.max(longest);
        for (caller, is_allowed, is_refused) in seen {
            let tally = tallies.entry(caller).or_default();
            *(if is_allowed {
                &mut tally.admitted
            } else if is_refused {
                &mut tally.refused
            } else {
                &mut tally.denied
            }) += 1;
        }
    }
    let (reader, mut unanswered) = (on(&clock).connect(redis.url()).await.unwrap(), 0);
    for (caller, tally) in &tallies {
        let stored =
            reader.peek_all([&limit, &audit].map(|rule| Check::new(rule, *caller))).await.unwrap();
        let [charged, audited] = [0, 1]
            .map(|rule| stored.outcomes()[rule].limit() - stored.outcomes()[rule].remaining());
        assert!(tally.admitted <= LIMIT && charged == audited, "caller {caller}");
        // A refused check may have run, but only once.
        assert!(
            (tally.admitted..=tally.admitted + tally.refused).contains(&charged),
            "caller {caller}"
        );
        assert!(tally.denied == 0 || charged == LIMIT, "caller {caller}");
        unanswered += charged - tally.admitted;
    }
    for limiter in &limiters {
        recovered(limiter, "alice").await;
    }
    let total = |part: fn(&Tally) -> u64| tallies.values().map(part).sum::<u64>();
    let (admitted, denied, refused) =
        (total(|t| t.admitted), total(|t| t.denied), total(|t| t.refused));
    println!(
        "{faults} faults, {} callers: {admitted} admitted, {denied} denied, {refused} refused, of which \
         {unanswered} were charged; the slowest check took {slowest:?}",
        tallies.len()
    );
    assert!(admitted > 0 && denied > 0 && refused > 0);
}
