//! How long a check waits for a frozen Redis, and how soon limits are shared again.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::time::sleep;
use tower_redis_rate_limit::{RateLimiter, Source};

use crate::{served::QUOTA, servers::Redis};

pub async fn measure(redis: &Redis) -> Result<()> {
    let limiter = RateLimiter::connect(redis.url()).await?;
    let is_shared = async || anyhow::Ok(limiter.check(QUOTA, 1).await?.source() == Source::Store);
    let [mut first, mut second, mut back] = [Duration::ZERO; 3];
    // Outages of different lengths end at different points of the probe's cycle.
    for tenths in (1..20).step_by(2) {
        redis.set_frozen(true)?;
        sleep(Duration::from_millis(20)).await;
        for longest in [&mut first, &mut second] {
            let started = Instant::now();
            ensure!(!is_shared().await?, "a frozen Redis answered");
            *longest = started.elapsed().max(*longest);
        }
        sleep(Duration::from_millis(100 * tenths)).await;
        redis.set_frozen(false)?;
        let thawed = Instant::now();
        while !is_shared().await? {
            ensure!(thawed.elapsed() < Duration::from_secs(30), "the limiter did not come back");
            sleep(Duration::from_millis(1)).await;
        }
        back = thawed.elapsed().max(back);
    }
    println!("\n### A frozen Redis, the worst of ten outages\n\n| | Time |\n|---|--:|");
    for (what, time) in [("The first check", first), ("The next", second), ("Shared again", back)] {
        println!("| {what} | {time:.2?} |");
    }
    Ok(())
}
