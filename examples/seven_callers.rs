//! Seven callers, released at once against a limit of five a second: exactly five pass.
//!
//! ```sh
//! REDIS_URL=redis://localhost cargo run --example seven_callers
//! ```

#[path = "support/settings.rs"]
mod settings;

use std::{convert::Infallible, sync::Arc};

use http::{Request, Response};
use tokio::{sync::Barrier, task::JoinSet};
use tower::{ServiceBuilder, ServiceExt};
use tower_redis_rate_limit::{Quota, RateLimiter, RedisRateLimitLayer, key::Global};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let limiter = settings::connect(RateLimiter::builder()).await?;
    let quota = Quota::per_second(5);
    let service = ServiceBuilder::new()
        .layer(RedisRateLimitLayer::new(&limiter, quota, Global))
        .service_fn(async |_: Request<()>| Ok::<_, Infallible>(Response::new(String::new())));

    // Start as a second begins, so that all seven fall within it.
    if let [window] = limiter.peek(quota, Global).await?.outcomes() {
        tokio::time::sleep(window.reset_after()).await;
    }

    let (start, mut callers) = (Arc::new(Barrier::new(7)), JoinSet::new());
    for caller in 1..=7 {
        let (start, service) = (start.clone(), service.clone());
        callers.spawn(async move {
            start.wait().await;
            let Ok(response) = service.oneshot(Request::new(())).await;
            println!("caller {caller}: {}", response.status());
            response.status().is_success()
        });
    }
    let passed = callers.join_all().await.into_iter().filter(|passed| *passed).count();
    println!("{passed} allowed, {} denied", 7 - passed);
    anyhow::ensure!(passed == 5, "exactly 5 should have been allowed");
    Ok(())
}
