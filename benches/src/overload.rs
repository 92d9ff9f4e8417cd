//! Bad days, on default settings: a flood, a fleet that repays an outage, and replies that are late.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures_util::future::{join_all, try_join_all};
use tokio::{sync::mpsc, task::JoinSet, time::sleep};
use tower_redis_rate_limit::{
    Check, Decision, ErrorKind, OutagePolicy, Quota, RateLimiter, Rule, Source,
};

use crate::{
    race::stay_within_the_hour,
    served::QUOTA,
    servers::{Redis, Throttle, adjustable_delay},
};

/// A throttled Redis runs for this part of the time, so that two cores can offer it more than its
/// capacity. To offer ten times as much, they need it to be slower still.
const RUNNING_SHARE: f64 = 0.15;
const RUNNING_SHARE_AT_TEN_TIMES: f64 = 0.08;
const RULES: u64 = 8;
const CALLERS: u32 = 2_000;
/// The counters that each instance owes for after an outage.
const DEBTS: u32 = 10_000;
const OFFERED_TIMES: [f64; 4] = [1.0, 2.0, 3.0, 10.0];

/// One check of any version of the crate.
trait Checker: Clone + Send + Sync + 'static {
    fn check(&self, caller: u32) -> impl Future<Output = Verdict> + Send;
}

struct Verdict {
    is_allowed: bool,
    is_by_redis: bool,
    is_shed: bool,
}

#[derive(Clone)]
struct Ours(RateLimiter, Arc<[Rule]>);

#[derive(Clone)]
struct Released(released::RateLimiter, Arc<[released::Rule]>);

impl Ours {
    async fn fleet(
        url: &str,
        size: usize,
        policy: OutagePolicy,
        rules: &[Rule],
    ) -> Result<Vec<Self>> {
        let connect = async |_| {
            anyhow::Ok(Self(
                RateLimiter::builder().on_outage(policy).connect(url).await?,
                rules.into(),
            ))
        };
        try_join_all((0..size).map(connect)).await
    }

    async fn decide(&self, caller: u32) -> Option<Decision> {
        self.0
            .check_all(self.1.iter().map(|rule| Check::new(rule, caller)).collect::<Vec<_>>())
            .await
            .ok()
    }
}

impl Checker for Ours {
    async fn check(&self, caller: u32) -> Verdict {
        let decision = self.decide(caller).await;
        let is = |test: fn(&Decision) -> bool| decision.as_ref().is_some_and(test);
        Verdict {
            is_allowed: is(Decision::is_allowed),
            is_by_redis: is(|it| it.source() == Source::Store),
            is_shed: is(|it| it.cause().is_some_and(|cause| cause.kind() == ErrorKind::Overloaded)),
        }
    }
}

impl Checker for Released {
    async fn check(&self, caller: u32) -> Verdict {
        let checks: Vec<_> = self.1.iter().map(|rule| released::Check::new(rule, caller)).collect();
        let is_allowed = self.0.check_all(checks).await.is_ok_and(|it| it.is_allowed());
        // It refuses in an outage, and nobody reaches the limit.
        Verdict { is_allowed, is_by_redis: is_allowed, is_shed: false }
    }
}

#[derive(Default)]
struct Tally {
    offered: AtomicU64,
    allowed: AtomicU64,
    by_redis: AtomicU64,
    shed: AtomicU64,
}

impl Tally {
    fn add(&self, verdict: &Verdict) {
        self.offered.fetch_add(1, Relaxed);
        self.allowed.fetch_add(verdict.is_allowed.into(), Relaxed);
        self.by_redis.fetch_add(verdict.is_by_redis.into(), Relaxed);
        self.shed.fetch_add(verdict.is_shed.into(), Relaxed);
    }

    fn percent_by_redis(&self) -> f64 {
        100.0 * self.by_redis.load(Relaxed) as f64 / self.offered.load(Relaxed) as f64
    }
}

/// Starts checks at a steady rate until `is_over`, whether or not earlier ones have been answered.
async fn offer<C: Checker>(
    fleet: &[C],
    per_second: f64,
    is_over: impl Fn(Duration) -> bool,
) -> Arc<Tally> {
    let (tally, started, mut sent) = (Arc::<Tally>::default(), Instant::now(), 0);
    let (running, mut ended) = mpsc::channel::<()>(1);
    while !is_over(started.elapsed()) {
        while (sent as f64) < per_second * started.elapsed().as_secs_f64() {
            let (checker, tally, running) =
                (fleet[sent % fleet.len()].clone(), tally.clone(), running.clone());
            tokio::spawn(async move {
                tally.add(&checker.check(fastrand::u32(..CALLERS)).await);
                drop(running);
            });
            sent += 1;
        }
        sleep(Duration::from_millis(1)).await;
    }
    drop(running);
    ended.recv().await;
    tally
}

/// Decisions a second for tasks that each wait for their answer, with a deadline that none reaches.
async fn capacity(url: &str, rules: &[Rule], duration: Duration) -> Result<f64> {
    let limiter = RateLimiter::builder().timeout(Duration::from_secs(60)).connect(url).await?;
    let (checker, started) = (Ours(limiter, rules.into()), Instant::now());
    let (tally, mut tasks) = (Arc::<Tally>::default(), JoinSet::new());
    for _ in 0..512 {
        let (checker, tally) = (checker.clone(), tally.clone());
        tasks.spawn(async move {
            while started.elapsed() < duration {
                tally.add(&checker.check(fastrand::u32(..CALLERS)).await);
            }
        });
    }
    tasks.join_all().await;
    Ok(tally.by_redis.load(Relaxed) as f64 / started.elapsed().as_secs_f64())
}

/// One line of the picture: for each offered load, what Redis decided. Both are parts of its capacity.
pub struct Curve {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

pub async fn flood(duration: Duration) -> Result<Vec<Curve>> {
    let redis = Redis::start(&[])?;
    let url = redis.url();
    let names = || (0..RULES).map(|number| format!("r{number}"));
    let rules: Vec<Rule> = names().map(|name| Rule::new(name, QUOTA)).collect();
    println!("\n### A flood, on a throttled Redis\n");
    println!(
        "| | Instances | Offered, over capacity | Capacity, a second | Decided, over capacity | Shed, of the rest | Counted less admitted | Decided a second later |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|");

    let mut curves = Vec::new();
    let (refuse, local) = (Some(OutagePolicy::refuse()), Some(OutagePolicy::local()));
    for (name, policy, size) in [
        ("refuse()", refuse, 1),
        ("refuse()", refuse, 20),
        ("local()", local, 1),
        ("local()", local, 20),
        ("the latest release", None, 20),
    ] {
        let mut points = Vec::new();
        for times in OFFERED_TIMES {
            stay_within_the_hour(2 * duration).await?;
            let ours = Ours::fleet(&url, size, policy.unwrap_or_default(), &rules).await?;
            let mut old = Vec::new();
            for _ in (0..size).filter(|_| policy.is_none()) {
                let builder =
                    released::RateLimiter::builder().on_outage(released::OutagePolicy::refuse());
                let quota = QUOTA.to_string().parse()?;
                let rules = names().map(|name| released::Rule::new(name, quota)).collect();
                old.push(Released(builder.connect(&url).await?, rules));
            }
            // Every caller has its keys before Redis is throttled, so both runs do the same work.
            redis.clear()?;
            for callers in (0..CALLERS).collect::<Vec<_>>().chunks(100) {
                join_all(callers.iter().map(|caller| ours[0].check(*caller))).await;
            }
            let share = if times < 10.0 { RUNNING_SHARE } else { RUNNING_SHARE_AT_TEN_TIMES };
            let measure_capacity = async || {
                let _throttle = Throttle::start(&redis, share)?;
                capacity(&url, &rules, duration / 2).await
            };
            let capacity = measure_capacity().await?;
            let before = redis.total()?;

            let throttle = Throttle::start(&redis, share)?;
            let run = async |rate, duration| match policy {
                Some(_) => offer(&ours, rate, |elapsed| elapsed > duration).await,
                None => offer(&old, rate, |elapsed| elapsed > duration).await,
            };
            let started = Instant::now();
            let tally = run(times * capacity, duration).await;
            // A process that cannot keep up takes longer over the load than was planned.
            let seconds = started.elapsed().as_secs_f64();
            sleep(Duration::from_secs(1)).await;
            let after = run(capacity / 10.0, Duration::from_millis(500)).await;
            drop(throttle);
            let flushed = join_all(ours.iter().map(|it| it.0.flush(Duration::from_secs(60)))).await;
            ensure!(flushed.iter().all(Result::is_ok), "{flushed:?}");

            let admitted = tally.allowed.load(Relaxed) + after.allowed.load(Relaxed);
            let miscounted = (redis.total()? - before) as f64 / RULES as f64 - admitted as f64;
            // The machine's speed drifts, so the run is compared with the time before and after it.
            let capacity = f64::midpoint(capacity, measure_capacity().await?);
            let by_redis = tally.by_redis.load(Relaxed);
            let decided = by_redis as f64 / seconds / capacity;
            let (shed, rest) = (tally.shed.load(Relaxed), tally.offered.load(Relaxed) - by_redis);
            println!(
                "| {name} | {size} | {times} | {capacity:.0} | {decided:.2} | {shed} of {rest} | {miscounted:+.0} | {:.1}% |",
                after.percent_by_redis()
            );
            points.push((times, decided));
        }
        curves.push(Curve { name: format!("{name}, {size}"), points });
    }
    Ok(curves)
}

pub async fn repayment() -> Result<()> {
    const INSTANCES: usize = 24;
    stay_within_the_hour(Duration::from_secs(120)).await?;
    let redis = Redis::start(&[])?;
    let fleet =
        Ours::fleet(&redis.url(), INSTANCES, OutagePolicy::local(), &[Rule::new("api", QUOTA)])
            .await?;
    redis.set_frozen(true)?;
    for instance in &fleet {
        while instance.0.health().await.is_ok() {}
        for caller in CALLERS..CALLERS + DEBTS {
            instance.check(caller).await;
        }
    }
    redis.set_frozen(false)?;
    let thawed = Instant::now();
    for instance in &fleet {
        while instance.0.health().await.is_err() {
            sleep(Duration::from_millis(1)).await;
        }
    }
    let is_repaid = AtomicBool::new(false);
    let repaying = async {
        let flushed = join_all(fleet.iter().map(|it| it.0.flush(Duration::from_secs(100)))).await;
        is_repaid.store(true, Relaxed);
        (flushed, thawed.elapsed())
    };
    let (live, (flushed, took)) =
        tokio::join!(offer(&fleet, 5_000.0, |_| is_repaid.load(Relaxed)), repaying);
    ensure!(flushed.iter().all(Result::is_ok), "{flushed:?}");
    try_join_all(fleet.iter().map(|it| it.0.flush(Duration::from_secs(10)))).await?;
    let (owed, arrived) =
        (INSTANCES as u64 * u64::from(DEBTS), redis.total()? - live.allowed.load(Relaxed));
    println!("\n### {INSTANCES} instances repay an outage, beside 5,000 live checks a second\n");
    println!("| Owed | Arrived | Time | Live checks that Redis decided |\n|--:|--:|--:|--:|");
    println!("| {owed} | {arrived} | {took:.1?} | {:.2}% |", live.percent_by_redis());
    Ok(())
}

pub async fn late_replies(duration: Duration) -> Result<()> {
    let (redis, rules) = (Redis::start(&[])?, [Rule::new("api", Quota::per_second(1_000))]);
    println!("\n### Replies 150 ms late, with a rule per second\n");
    println!("| Checks a second | Late | Redis decided |\n|--:|---|--:|");
    for (rate, is_sudden) in [(100.0, false), (100.0, true), (2_000.0, false), (2_000.0, true)] {
        let (port, delay) = adjustable_delay(redis.port)?;
        let set_late = || delay.store(150_000, Relaxed);
        if !is_sudden {
            set_late();
        }
        let url = format!("redis://127.0.0.1:{port}");
        let fleet = Ours::fleet(&url, 1, OutagePolicy::local(), &rules).await?;
        if is_sudden {
            offer(&fleet, rate, |elapsed| elapsed > Duration::from_millis(500)).await;
            set_late();
        }
        let tally = offer(&fleet, rate, |elapsed| elapsed > duration).await;
        let when = if is_sudden { "Suddenly" } else { "From the start" };
        println!("| {rate} | {when} | {:.1}% |", tally.percent_by_redis());
    }
    Ok(())
}
