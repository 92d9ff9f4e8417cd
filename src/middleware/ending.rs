//! How a request has ended, and what it then really costs. The manual has the same as a table.

use http::{HeaderMap, StatusCode, response::Parts};

use super::{
    config::{Config, Served},
    grpc,
};
use crate::{
    model::{Check, RealCost, Statuses},
    protocol::Protocol,
};

#[derive(Clone, Copy)]
pub(super) enum Ending<'a> {
    /// The future was dropped before there was a response.
    Dropped,
    /// The response's body is still to come.
    Head(&'a Parts),
    Upgraded(&'a Parts),
    /// The body has ended or failed, or the client has left. A service that fails is an empty 500.
    Over {
        head: &'a Parts,
        trailers: Option<&'a HeaderMap>,
        has_failed: bool,
    },
}

/// What a request really cost. Only `Free` overrides what the handler has metered or settled.
pub(super) enum Cost {
    /// Nothing, whatever has been metered.
    Free,
    /// This number of units.
    Units(u64),
    /// The bytes or time that the layer has counted.
    Measured,
    Estimate,
    /// The estimate, because the header or trailer with the real cost is missing.
    Unreported,
}

impl<'a> Ending<'a> {
    /// What `check` has cost. `None` if that depends on what is still to come.
    pub(super) fn cost(self, check: &Check, config: &Config) -> Option<Cost> {
        let rule = &check.rule;
        let goes_by_status =
            config.may_refund(rule) || matches!(rule.real_cost(), Some(RealCost::OnlyFor(_)));
        if goes_by_status && self.awaits_status() {
            return None;
        }
        let is_freed_by_layer = self.answer().is_some_and(|(head, served)| {
            let mut refunds = config.refunds.iter().filter(|(it, _)| it.name() == rule.name());
            refunds.any(|(_, matches)| matches(&served))
                || !is_counted(head, served.status_as_http(), config)
        });
        if is_freed_by_layer { Some(Cost::Free) } else { self.cost_by_rule(check) }
    }

    /// As [`cost`](Self::cost), but without the layer's `count_if` and `refund_if`.
    fn cost_by_rule(self, check: &Check) -> Option<Cost> {
        let rule = &check.rule;
        let is_among = |statuses: &Statuses| {
            let status = self.answer().map(|(_, served)| served.status_as_http().as_u16());
            status.is_some_and(|status| statuses.iter().any(|it| it.contains(&status)))
        };
        if rule.refunded().is_some_and(is_among) {
            return Some(Cost::Free);
        }
        match (rule.real_cost(), self) {
            (Some(RealCost::OnlyFor(counted)), _) if is_among(counted) => {
                Some(Cost::Units(check.deferred_cost))
            }
            (None | Some(RealCost::OnlyFor(_)), _) | (_, Self::Upgraded(_)) => Some(Cost::Estimate),
            (Some(RealCost::Header(_) | RealCost::ResponseBytes), Self::Dropped) => {
                Some(Cost::Estimate)
            }
            (Some(RealCost::Header(name)), Self::Head(head)) => reported(name, &head.headers),
            (Some(RealCost::Header(name)), Self::Over { head, trailers, .. }) => {
                let in_trailer = || reported(name, trailers?);
                reported(name, &head.headers).or_else(in_trailer).or(Some(Cost::Unreported))
            }
            (Some(RealCost::ResponseBytes | RealCost::Milliseconds), Self::Head(_)) => None,
            (Some(RealCost::ResponseBytes | RealCost::Milliseconds), _) => Some(Cost::Measured),
        }
    }

    fn answer(self) -> Option<(&'a Parts, Served<'a>)> {
        let (head, at_end) = match self {
            Self::Dropped => return None,
            Self::Head(head) | Self::Upgraded(head) => (head, None),
            Self::Over { head, .. } if !is_grpc(head) => (head, None),
            // A body that fails resets the stream, which clients see as `INTERNAL`.
            Self::Over { head, has_failed: true, .. } => (head, Some(grpc::INTERNAL)),
            Self::Over { head, trailers, .. } => (head, trailers.and_then(grpc::status_in)),
        };
        let grpc_status = grpc::status_in(&head.headers).or(at_end);
        Some((head, Served { status: head.status, headers: &head.headers, grpc_status }))
    }

    /// A gRPC call has its status in its trailers, unless it fails at once.
    fn awaits_status(self) -> bool {
        matches!(self, Self::Head(head) if is_grpc(head) && grpc::status_in(&head.headers).is_none())
    }
}

/// What stays charged of `check`, for a request of which only the status and a figure are known.
/// There is no `status` if the client left before the response. `figure` is what the rule's `settle` names.
#[cfg(feature = "rule-file")]
pub fn final_cost(check: &Check, status: Option<StatusCode>, figure: Option<u64>) -> u64 {
    let head = bare_head(status.unwrap_or_default());
    let ending = match status {
        None => Ending::Dropped,
        Some(StatusCode::SWITCHING_PROTOCOLS) => Ending::Upgraded(&head),
        Some(_) => Ending::Over { head: &head, trailers: None, has_failed: false },
    };
    match ending.cost_by_rule(check) {
        Some(Cost::Free) => 0,
        Some(Cost::Units(units)) => units,
        Some(Cost::Measured | Cost::Unreported) => figure.unwrap_or(check.cost),
        Some(Cost::Estimate) | None => check.cost,
    }
}

/// The head of a response that has this status and no headers.
pub(super) fn bare_head(status: StatusCode) -> Parts {
    let (mut head, ()) = http::Response::new(()).into_parts();
    head.status = status;
    head
}

fn is_grpc(head: &Parts) -> bool {
    Protocol::of_content(&head.headers).is_grpc()
}

fn is_counted(head: &Parts, status: StatusCode, config: &Config) -> bool {
    let Some(counts) = &config.count_if else { return true };
    if status == head.status {
        return counts(head);
    }
    let mut mapped = head.clone();
    mapped.status = status;
    counts(&mapped)
}

/// The cost in the header `name`. Two different values give none, since either could be wrong.
fn reported(name: &str, headers: &HeaderMap) -> Option<Cost> {
    let mut values =
        headers.get_all(name).into_iter().map(|it| it.to_str().ok()?.trim().parse().ok());
    let first = values.next()??;
    values.all(|other| other == Some(first)).then_some(Cost::Units(first))
}
