//! The limiters, each as a Tower layer around the same empty service.

use std::{
    convert::Infallible,
    future::{Ready, ready},
    task::{Context, Poll},
    time::Duration,
};

use anyhow::{Context as _, Result};
use axum::body::Body;
use http::{Request, Response};
use redis::{IntoConnectionInfo, io::tcp::TcpSettings};
use tower::{Layer, Service};
use tower_governor::{GovernorError, GovernorLayer, governor::GovernorConfigBuilder};
use tower_redis_rate_limit::{
    OutagePolicy, Quota, RateLimiter,
    bb8_redis::{RedisConnectionManager, bb8::Pool},
};

use crate::{
    ours,
    recipe::{Connection, Recipe},
};

/// What is limited.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Work {
    One(Quota),
    /// The caller's number picks one of three counts for one rule.
    Plans(Quota),
    /// This and a daily window, on one key.
    TwoWindows(Quota),
    /// One rule each for the caller, its team and everyone.
    ThreeKeys(Quota),
}

impl Work {
    /// How many counters each request is charged to.
    pub fn counters(self) -> u64 {
        match self {
            Self::One(_) | Self::Plans(_) => 1,
            Self::TwoWindows(_) => 2,
            Self::ThreeKeys(_) => 3,
        }
    }

    pub fn quota(self) -> Quota {
        match self {
            Self::One(quota)
            | Self::Plans(quota)
            | Self::TwoWindows(quota)
            | Self::ThreeKeys(quota) => quota,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Contender {
    Ours,
    Leased,
    FromUrl,
    /// A month from one of 10,000 anchors, in place of the quota's period.
    Monthly,
    /// The same limit, as one of so many rules in a file.
    FromFile(usize),
    /// With the refuse policy, which keeps nothing for an outage.
    Refusing,
    /// With an address for each caller, in place of a number.
    ByAddress,
    /// The same, with operator controls on and 10,000 bans in force.
    Controlled,
    Released,
    Crate,
    Multiplexed,
    NoDelay,
    Pooled,
    /// One command for each request, and no script. It needs Redis 8.8.
    Increx,
    Governor,
}

impl Contender {
    pub const ALL: [Self; 16] = [
        Self::Ours,
        Self::Leased,
        Self::FromUrl,
        Self::Refusing,
        Self::ByAddress,
        Self::Controlled,
        Self::Monthly,
        Self::FromFile(200),
        Self::FromFile(1_000),
        Self::Released,
        Self::Crate,
        Self::Multiplexed,
        Self::NoDelay,
        Self::Pooled,
        Self::Increx,
        Self::Governor,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ours => "ours",
            Self::Leased => "ours, leased",
            Self::FromUrl => "ours, from a URL",
            Self::Refusing => "ours, refusing in an outage",
            Self::ByAddress => "ours, by address",
            Self::Controlled => "ours, by address, 10,000 bans",
            Self::Monthly => "ours, monthly",
            Self::FromFile(200) => "ours, 200 rules in a file",
            Self::FromFile(_) => "ours, 1,000 rules in a file",
            Self::Released => "the latest release",
            Self::Crate => "tower-rate-limit-redis",
            Self::Multiplexed => "recipe, multiplexed",
            Self::NoDelay => "recipe, TCP_NODELAY",
            Self::Pooled => "recipe, bb8 pool",
            Self::Increx => "INCREX",
            Self::Governor => "tower_governor",
        }
    }

    pub fn is_exact_peer(self) -> bool {
        matches!(
            self,
            Self::Crate | Self::Multiplexed | Self::NoDelay | Self::Pooled | Self::Increx
        )
    }

    /// Builds the limiter for `work`, or its nearest equivalent, and hands it to `user`.
    pub async fn with<U: User>(self, url: &str, work: Work, user: U) -> Result<U::Output> {
        let quota = work.quota();
        let is_cluster = url.contains("+cluster");
        let pool =
            async || anyhow::Ok(Pool::builder().build(RedisConnectionManager::new(url)?).await?);
        let capacity = u32::try_from(quota.burst().unwrap_or(quota.count()))?;
        let interval =
            (quota.period() / u32::try_from(quota.count())?).max(Duration::from_millis(1));
        match self {
            Self::Ours
            | Self::Leased
            | Self::FromUrl
            | Self::Refusing
            | Self::ByAddress
            | Self::Controlled
            | Self::Monthly
            | Self::FromFile(_) => {
                let policy = if self == Self::Refusing {
                    OutagePolicy::refuse()
                } else {
                    OutagePolicy::default()
                };
                let mut builder = RateLimiter::builder()
                    .on_outage(policy)
                    .operator_controls(self == Self::Controlled);
                if let Some(timeout) = user.timeout() {
                    builder = builder.timeout(timeout);
                }
                let limiter = if self == Self::FromUrl || is_cluster {
                    builder.connect(url).await?
                } else {
                    builder.connect_lazy(pool().await?)?
                };
                if self == Self::Controlled {
                    ours::ban_others(&limiter).await?;
                }
                user.run(ours::layer(limiter, work, self)?.layer(Empty)).await
            }
            Self::Released => {
                let rule = released::Rule::new("api", quota.to_string().parse()?);
                let key = released::key::from_fn(|request| {
                    request.extensions.get().map(|Caller(id)| *id)
                });
                let mut builder = released::RateLimiter::builder();
                if let Some(timeout) = user.timeout() {
                    builder = builder.timeout(timeout);
                }
                let limiter = builder.connect_lazy(pool().await?)?;
                let layer = released::RedisRateLimitLayer::new(limiter, rule, key);
                user.run(layer.layer(Empty)).await
            }
            Self::Multiplexed if is_cluster => {
                let client = redis::cluster::ClusterClient::new([url.replace("+cluster", "")])?;
                user.run(Recipe::new(
                    Connection::Cluster(client.get_async_connection().await?),
                    work,
                ))
                .await
            }
            Self::Crate => {
                let layer = tower_rate_limit_redis::RateLimitLayer::builder()
                    .conn(redis_0_32::Client::open(url)?.get_multiplexed_async_connection().await?)
                    .key_resolver(ByCaller)
                    .capacity(u16::try_from(capacity).unwrap_or(u16::MAX))
                    .emission_interval(interval)
                    .build();
                user.run(layer.layer(Empty)).await
            }
            Self::Multiplexed | Self::NoDelay => {
                let tcp = TcpSettings::default().set_nodelay(self == Self::NoDelay);
                let server = url.into_connection_info()?.set_tcp_settings(tcp);
                let mut connection =
                    redis::Client::open(server)?.get_multiplexed_async_connection().await?;
                if let Some(timeout) = user.timeout() {
                    connection.set_response_timeout(timeout);
                }
                user.run(Recipe::new(Connection::Multiplexed(connection), work)).await
            }
            Self::Increx => {
                let connection =
                    redis::Client::open(url)?.get_multiplexed_async_connection().await?;
                user.run(Recipe::new(Connection::Increx(connection), work)).await
            }
            Self::Pooled => user.run(Recipe::new(Connection::Pooled(pool().await?), work)).await,
            Self::Governor => {
                let mut builder =
                    GovernorConfigBuilder::default().key_extractor(ByCaller).use_headers();
                let config =
                    builder.period(interval).burst_size(capacity).finish().context("governor")?;
                user.run(GovernorLayer::new(config).layer(Empty)).await
            }
        }
    }
}

/// A service behind any of the limiters.
pub trait Limited:
    Service<Request<Body>, Response = Response<Self::Body>, Error = Infallible, Future: Send>
    + Clone
    + Send
    + Sync
    + 'static
{
    type Body: axum::body::HttpBody<Data = axum::body::Bytes, Error: Into<axum::BoxError>>
        + Send
        + 'static;
}

impl<S, B> Limited for S
where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static,
    B: axum::body::HttpBody<Data = axum::body::Bytes, Error: Into<axum::BoxError>> + Send + 'static,
{
    type Body = B;
}

/// What is done with a limited service, whatever its type.
pub trait User {
    type Output;

    /// In place of the default timeout of this crate, its release and the multiplexed recipe.
    fn timeout(&self) -> Option<Duration> {
        None
    }

    async fn run(self, service: impl Limited) -> Result<Self::Output>;
}

/// The request extension that every contender keys by.
#[derive(Clone, Copy)]
pub struct Caller(pub u32);

pub fn caller<B>(request: &Request<B>) -> u32 {
    request.extensions().get().map_or(0, |Caller(id)| *id)
}

pub fn team(caller: u32) -> u32 {
    caller % 1_000
}

#[derive(Clone)]
pub struct Empty;

impl Service<Request<Body>> for Empty {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Ready<Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request<Body>) -> Self::Future {
        ready(Ok(Response::default()))
    }
}

#[derive(Clone)]
struct ByCaller;

impl tower_rate_limit_redis::KeyResolver for ByCaller {
    type Key = u32;
    type ErrorBody = Body;

    fn key<T>(&self, request: &Request<T>) -> Result<u32, Response<Body>> {
        Ok(caller(request))
    }
}

impl tower_governor::key_extractor::KeyExtractor for ByCaller {
    type Key = u32;

    fn extract<T>(&self, request: &Request<T>) -> Result<u32, GovernorError> {
        Ok(caller(request))
    }
}
