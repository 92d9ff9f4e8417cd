use futures_util::{FutureExt, future::join_all};
use tower_redis_rate_limit::{Key, RateLimiter, RateLimiterBuilder, Rule, Source};

use super::{Mode, Proxy, Redis, allowed, eventually};

/// A limiter that reaches Redis through a proxy.
pub(crate) struct Instance {
    pub(crate) proxy: Proxy,
    pub(crate) limiter: RateLimiter,
}

impl Instance {
    pub(crate) async fn new(redis: &Redis, builder: RateLimiterBuilder) -> Self {
        let proxy = Proxy::to(redis.port).await;
        Self { limiter: builder.connect(proxy.url()).await.unwrap(), proxy }
    }

    /// From here on, no check is sent.
    pub(crate) async fn lose_redis(&self) {
        self.proxy.set(Mode::Cut);
        eventually("the outage", async || self.limiter.health().await.is_err()).await;
    }

    pub(crate) async fn regain_redis(&self) {
        self.proxy.set(Mode::Pass);
        eventually("health", async || self.limiter.health().await.is_ok()).await;
    }

    pub(crate) async fn passing_locally(
        &self,
        rule: &Rule,
        key: impl Into<Key>,
        count: usize,
    ) -> usize {
        let key = key.into();
        let decisions =
            join_all((0..count).map(|_| self.limiter.check(rule, &key).map(Result::unwrap))).await;
        assert!(decisions.iter().all(|decision| decision.source() == Source::OutageLocal));
        allowed(&decisions)
    }
}
