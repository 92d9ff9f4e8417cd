//! Gives charges back, by how their request ended.

use std::{fmt, sync::Arc};

use http::{HeaderMap, StatusCode, response};

use super::{grpc, layer::Config};
use crate::{
    model::{Decision, Outcome, Rule},
    protocol::Protocol,
};

pub(crate) type RefundCondition = Arc<dyn Fn(&Rule, &Served<'_>) -> bool + Send + Sync>;

/// How the service answered a request, as [`refund_if`](crate::RedisRateLimitLayer::refund_if)
/// sees it.
#[derive(Clone, Copy, Debug)]
pub struct Served<'a> {
    status: StatusCode,
    headers: &'a HeaderMap,
    grpc_status: Option<i32>,
}

impl Served<'_> {
    /// The HTTP status. For gRPC it is 200 even if the call failed.
    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// The response's headers.
    pub fn headers(&self) -> &HeaderMap {
        self.headers
    }

    /// The `grpc-status` in the headers or the trailers, which `tonic::Code::from` names.
    pub fn grpc_status(&self) -> Option<i32> {
        self.grpc_status
    }

    /// Whether it is a 5xx, or a gRPC status that stands for one: `UNKNOWN`, `DEADLINE_EXCEEDED`,
    /// `UNIMPLEMENTED`, `INTERNAL`, `UNAVAILABLE` or `DATA_LOSS`.
    pub fn is_server_error(&self) -> bool {
        self.status_as_http().is_server_error()
    }

    /// The status, or for a gRPC call the one that its own status stands for.
    pub(crate) fn status_as_http(&self) -> StatusCode {
        self.grpc_status.map_or(self.status, grpc::http_status)
    }
}

/// The outcomes of a decision that are refunded: a bit for each.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Refunded(u16);

impl Refunded {
    pub(super) const NONE: Self = Self(0);

    pub(super) fn includes(self, index: usize) -> bool {
        self.0 & (1 << index) != 0
    }

    fn matching(decision: &Decision, is_refunded: impl Fn(&Outcome) -> bool) -> Self {
        let refunded =
            decision.outcomes().iter().enumerate().filter(|(_, outcome)| is_refunded(outcome));
        Self(refunded.fold(0, |bits, (index, _)| bits | 1 << index))
    }

    fn by_rule(config: &Config, decision: &Decision, served: &Served<'_>) -> Self {
        Self::matching(decision, |outcome| {
            config.refunds.iter().any(|applies| applies(outcome.check().rule(), served))
        })
    }
}

/// What is refunded now, and what has to wait for a gRPC status in the trailers.
pub(super) fn at_response(
    config: &Arc<Config>,
    decision: &Decision,
    response: &response::Parts,
) -> (Refunded, Option<Box<AtTrailers>>) {
    if config.count_if.as_ref().is_some_and(|counts| !counts(response)) {
        return (Refunded::matching(decision, |_| true), None);
    }
    let (status, headers) = (response.status, &response.headers);
    let grpc_status = grpc::status_in(headers);
    if grpc_status.is_none()
        && !config.refunds.is_empty()
        && Protocol::of_content(headers).is_grpc()
    {
        let (config, decision, headers) = (config.clone(), decision.clone(), headers.clone());
        return (Refunded::NONE, Some(Box::new(AtTrailers { config, decision, status, headers })));
    }
    (Refunded::by_rule(config, decision, &Served { status, headers, grpc_status }), None)
}

/// Dropped unused if the client leaves first, and the charge then stays.
pub(super) struct AtTrailers {
    config: Arc<Config>,
    decision: Decision,
    status: StatusCode,
    headers: HeaderMap,
}

impl AtTrailers {
    pub(super) fn finish(&self, grpc_status: Option<i32>) {
        let served = Served { status: self.status, headers: &self.headers, grpc_status };
        let refunded = Refunded::by_rule(&self.config, &self.decision, &served);
        drop(self.config.limiter.start_refund(&self.decision, |index| refunded.includes(index)));
    }
}

impl fmt::Debug for AtTrailers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AtTrailers").finish_non_exhaustive()
    }
}
