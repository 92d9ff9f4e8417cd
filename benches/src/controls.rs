//! What operator controls cost Redis: a restore, an idle fleet, and controls that end together.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::try_join_all;
use tokio::time::sleep;
use tower_redis_rate_limit::{Key, RateLimiter, rule_file::RuleFile};

use crate::servers::Redis;

const BANS: u32 = 200_000;
const IDLE: Duration = Duration::from_secs(20);

async fn fleet(redis: &Redis, size: usize) -> Result<Vec<RateLimiter>> {
    let connect = |_| RateLimiter::builder().operator_controls(true).connect(redis.url());
    Ok(try_join_all((0..size).map(connect)).await?)
}

fn statistic(redis: &Redis, name: &str) -> Result<u64> {
    Ok(redis.run::<redis::InfoDict>(&["INFO", "STATS"])?.get(name).unwrap_or(0))
}

pub async fn measure() -> Result<()> {
    let redis = Redis::start(&[])?;
    let operator = RateLimiter::connect(redis.url()).await?.operator();
    for callers in (0..BANS).collect::<Vec<_>>().chunks(500) {
        let ban =
            |caller: &u32| operator.ban(Key::from(*caller), Duration::from_secs(3_600), "flood");
        try_join_all(callers.iter().map(ban)).await?;
    }
    let instances = fleet(&redis, 5).await?;
    redis.run::<()>(&["CONFIG", "RESETSTAT"])?;
    redis.run::<()>(&["FLUSHALL", "ASYNC"])?;
    let started = Instant::now();
    while redis.run::<u32>(&["ZCARD", "rl:v1:~ops:{all}:controls"])? < BANS {
        sleep(Duration::from_millis(20)).await;
    }
    let took = started.elapsed();
    sleep(Duration::from_secs(4)).await;
    let sent = statistic(&redis, "total_net_input_bytes")? / 1_000_000;
    println!("\n### Operator controls\n");
    println!("Five instances restore {BANS} bans in {took:.1?}, and send {sent} MB.");
    drop(instances);

    // An instance whose clock is two hours on sees them all as ended.
    redis.run::<()>(&["CONFIG", "SET", "slowlog-log-slower-than", "500"])?;
    redis.run::<()>(&["SLOWLOG", "RESET"])?;
    let later = tower_redis_rate_limit::TestClock::new(
        std::time::SystemTime::now() + Duration::from_secs(7_200),
    );
    let builder = RateLimiter::builder()
        .test_clock(&later)
        .time_source(tower_redis_rate_limit::TimeSource::Instance);
    let sweeper = builder.operator_controls(true).connect(redis.url()).await?;
    while redis.run::<u32>(&["ZCARD", "rl:v1:~ops:{all}:controls"])? > 0 {
        sleep(Duration::from_millis(100)).await;
    }
    let calls: Vec<(u64, u64, u64, redis::Value, redis::Value, redis::Value)> =
        redis.run(&["SLOWLOG", "GET", "128"])?;
    let longest = Duration::from_micros(calls.iter().map(|call| call.2).max().unwrap_or(0));
    println!(
        "When they end together, the longest of Redis's last 128 slow calls takes {longest:.1?}."
    );
    drop(sweeper);

    let rule = |number| {
        format!("[[rule]]\nname = 'r{number}'\npath = '/{number}'\nkey = 'ip'\nquota = '9/s'\n")
    };
    let file = RuleFile::builder().parse(&(0..2_000).map(rule).collect::<String>())?;
    let _layers: Vec<_> = fleet(&redis, 50).await?.into_iter().map(|it| file.layer(it)).collect();
    operator.ban(Key::from(0), Duration::from_secs(3_600), "flood").await?;
    sleep(Duration::from_secs(3)).await;
    redis.run::<()>(&["CONFIG", "RESETSTAT"])?;
    sleep(IDLE).await;
    let commands = statistic(&redis, "total_commands_processed")? / IDLE.as_secs();
    println!("Fifty idle instances with 2,000 rules cause {commands} commands a second.");
    Ok(())
}
