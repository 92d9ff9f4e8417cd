//! The Tower side: the layer, and how a decision becomes an HTTP or gRPC answer.

mod admission;
mod answer;
mod body;
mod caller;
mod config;
mod ending;
mod future;
mod grpc;
mod headers;
mod layer;
mod plan;
mod service;
mod settling;

#[cfg(feature = "rule-file")]
pub(crate) use self::caller::{Caller, MissingKeys};
#[cfg(feature = "rule-file")]
pub use self::ending::final_cost;
pub use self::{
    body::ResponseBody, config::Served, future::ResponseFuture, headers::HeaderStyle,
    layer::RedisRateLimitLayer, plan::Plan, service::RedisRateLimit,
};
