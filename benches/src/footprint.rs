//! What the limiter costs: Redis's memory, and this process's.

use std::{net::Ipv4Addr, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use tower_redis_rate_limit::{Key, Quota, RateLimiter, Rule, Source};

use crate::servers::{Redis, free_port};

/// Checks callers 0 to `callers`, each `times` in a row, and requires every answer from `source`.
async fn sweep(
    limiter: &RateLimiter,
    rule: &Rule,
    callers: u32,
    times: u32,
    key: fn(u32) -> Key,
    source: Source,
) -> Result<()> {
    let task = |first: u32| {
        let (limiter, rule) = (limiter.clone(), rule.clone());
        tokio::spawn(async move {
            for caller in (first..callers).step_by(256) {
                for _ in 0..times {
                    let decision = limiter.check(&rule, key(caller)).await?;
                    ensure!(decision.source() == source, "{decision:?}");
                }
                tokio::task::coop::consume_budget().await;
            }
            Ok(())
        })
    };
    try_join_all((0..256).map(task)).await?.into_iter().collect()
}

fn address(caller: u32) -> Key {
    Key::from(std::net::IpAddr::from(Ipv4Addr::from(0xC6_80_80_80 + caller)))
}

pub async fn redis_memory(redis: &Redis) -> Result<()> {
    const CALLERS: u32 = 100_000;
    println!(
        "\n### Redis memory for each of 100,000 callers\n\n| | By IPv4 address | By API key |\n|---|--:|--:|"
    );
    let limiter = RateLimiter::connect(redis.url()).await?;
    for algorithm in
        ["fixed-window", "sliding-window", "token-bucket", "leaky-bucket burst=5", "sliding-log"]
    {
        let (rule, mut row) =
            (Rule::new("api", format!("100/day {algorithm}").parse()?), String::new());
        for key in [address, |caller: u32| Key::secret(caller.to_be_bytes())] {
            redis.clear()?;
            let before = redis.info("used_memory:")?;
            sweep(&limiter, &rule, CALLERS, 3, key, Source::Store).await?;
            ensure!(redis.run::<u32>(&["DBSIZE"])? == CALLERS, "some callers have no key");
            // Lets Redis finish growing its tables, and free the old ones.
            tokio::time::sleep(Duration::from_secs(2)).await;
            row +=
                &format!(" {:.0} B |", (redis.info("used_memory:")? - before) / f64::from(CALLERS));
        }
        println!("| {algorithm} |{row}");
    }
    Ok(())
}

pub fn process_memory(redis: &Redis) -> Result<()> {
    println!(
        "\n### Peak memory over idle, after 10 million keys, each allowed and then denied\n\n| Redis | MiB |\n|---|--:|"
    );
    let nowhere = format!("redis://127.0.0.1:{}", free_port()?);
    for (state, url) in [("up", redis.url()), ("down", nowhere), ("frozen", redis.url())] {
        redis.clear()?;
        redis.set_frozen(state == "frozen")?;
        let status = Command::new(std::env::current_exe()?).args(["grow", state, &url]).status();
        redis.set_frozen(false)?;
        ensure!(status?.success());
    }

    println!("\n### Peak memory over idle, with 100,000 meters open\n\n| After | MiB |\n|---|--:|");
    redis.clear()?;
    ensure!(
        Command::new(std::env::current_exe()?).args(["meters", &redis.url()]).status()?.success()
    );
    Ok(())
}

fn mebibytes(label: &str) -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix(label)).context("no such line")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}

/// A measured process of [`process_memory`], which sees many keys.
pub async fn grow(state: &str, url: &str) -> Result<()> {
    let (limiter, idle) = (RateLimiter::connect_lazy(url)?, mebibytes("VmRSS:")?);
    let source = if state == "up" { Source::Store } else { Source::OutageLocal };
    sweep(&limiter, &Quota::per_second(1).into(), 10_000_000, 2, address, source).await?;
    println!("| {state} | {:.1} |", mebibytes("VmHWM:")? - idle);
    Ok(())
}

/// A measured process of [`process_memory`], in which each caller has a meter that counts every second.
pub async fn keep_metering(url: &str) -> Result<()> {
    const SECONDS: u64 = 60;
    let (limiter, idle) = (RateLimiter::connect(url).await?, mebibytes("VmRSS:")?);
    let rule = Rule::new("tokens", "1000/day sliding-window".parse()?);
    let mut meters = Vec::new();
    for caller in 0..100_000 {
        meters.push(limiter.meter(&limiter.check(&rule, address(caller)).await?, "tokens")?);
    }
    for second in 1..=SECONDS {
        meters.iter().for_each(|meter| meter.add(1));
        tokio::time::sleep(Duration::from_secs(1)).await;
        if second % 20 == 0 {
            println!("| {second} s | {:.1} |", mebibytes("VmHWM:")? - idle);
        }
    }
    limiter.flush(Duration::from_secs(60)).await?;
    for caller in [0, 99_999] {
        let left = limiter.peek(&rule, address(caller)).await?.outcomes()[0].remaining();
        ensure!(left == 1_000 - SECONDS, "{left} are left");
    }
    Ok(())
}
