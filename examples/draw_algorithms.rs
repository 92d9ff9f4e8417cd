//! Sends the same bursty traffic through each algorithm, and draws what it admits.
//!
//! ```sh
//! cargo run -q --example draw_algorithms > docs/algorithms.svg
//! ```

use std::{
    collections::BTreeMap,
    time::{Duration, UNIX_EPOCH},
};

use tower_redis_rate_limit::{Quota, RateLimiter, TestClock};

/// When requests arrive, in milliseconds: a burst on each side of a window's edge, a steady stream
/// at twice the limit, and a last burst.
fn traffic() -> impl Iterator<Item = u64> {
    [[850; 8], [1_100; 8]]
        .into_iter()
        .flatten()
        .chain((2_500..4_500).step_by(100))
        .chain([6_300; 8])
}

/// When each admitted request goes ahead.
async fn admitted(quota: Quota) -> anyhow::Result<Vec<u64>> {
    let (clock, mut times) = (TestClock::new(UNIX_EPOCH), Vec::new());
    let limiter = RateLimiter::builder().test_clock(&clock).connect("memory://").await?;
    for time in traffic() {
        clock.set(UNIX_EPOCH + Duration::from_millis(time));
        let decision = limiter.check(quota, "caller").await?;
        times.extend(decision.is_allowed().then(|| time + decision.delay().as_millis() as u64));
    }
    Ok(times)
}

fn x(time: u64) -> u64 {
    220 + time * 7 / 100
}

fn draw(row: u64, label: &str, times: &[u64], colour: &str) {
    let floor = 70 + row * 52;
    println!(r#"<text x="10" y="{floor}">{label}: {}</text>"#, times.len());
    let mut heights = BTreeMap::<u64, u64>::new();
    for time in times {
        let height = heights.entry(*time).or_default();
        println!(
            r#"<circle cx="{}" cy="{}" r="2.8" fill="{colour}"/>"#,
            x(*time),
            floor - *height * 7
        );
        *height += 1;
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    println!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="760" height="370" font-family="sans-serif" font-size="12">"#
    );
    println!(r#"<rect width="100%" height="100%" fill="white"/>"#);
    for (second, x) in (0..8).map(|second| (second, x(second * 1_000))) {
        println!(
            r##"<path d="M{x} 10V342" stroke="#ddd"/><text x="{x}" y="358" text-anchor="middle">{second} s</text>"##
        );
    }
    draw(0, "requests sent", &traffic().collect::<Vec<_>>(), "#8a8a8a");
    let algorithms =
        ["fixed-window", "sliding-log", "sliding-window", "token-bucket", "leaky-bucket burst=4"];
    for (row, algorithm) in (1..).zip(algorithms) {
        let quota = format!("5/s {algorithm}");
        draw(row, &quota, &admitted(quota.parse()?).await?, "#1565c0");
    }
    println!("</svg>");
    Ok(())
}
