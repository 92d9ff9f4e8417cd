//! Refunds and settles a request's charges, by how it was answered.

use std::{fmt, sync::Arc};

use http::{HeaderMap, StatusCode, response};
use smallvec::SmallVec;

use super::{Served, grpc, layer::Config};
use crate::{
    limiter::{Adjusting, Meter},
    model::{Decision, Outcome, RealCost},
    protocol::Protocol,
};

/// What some of a decision's charges really cost, each with the index of its outcome.
#[derive(Default)]
pub(super) struct RealCosts(SmallVec<[(usize, u64); 2]>);

/// An admitted request whose charges may still change.
pub(super) struct Settling {
    config: Arc<Config>,
    decision: Decision,
    /// For the rules that count bytes or time, each with the index of its outcome.
    meters: Vec<(usize, Meter)>,
}

/// What has to wait for the end of the response's body. Dropping it settles what is known by then.
pub(super) struct AtEnd {
    settling: Settling,
    status: StatusCode,
    headers: HeaderMap,
    /// A gRPC call's status is in its trailers. If the client leaves first, nothing is refunded.
    awaits_status: bool,
    trailers: HeaderMap,
}

impl RealCosts {
    pub(super) fn get(&self, index: usize) -> Option<u64> {
        self.0.iter().find(|(known, _)| *known == index).map(|(_, cost)| *cost)
    }
}

impl Settling {
    /// `None` if no response can change the charges. It is called just before the service.
    pub(super) fn start(config: &Arc<Config>, decision: &Decision) -> Option<Self> {
        // Only a rules file has rules with a real cost, and its layer always has a refund condition.
        if config.count_if.is_none() && config.refunds.is_empty() {
            return None;
        }

        let open = |(index, outcome): (usize, &Outcome)| {
            let rule = &outcome.check.rule;
            let is_metered =
                |it: &&RealCost| matches!(it, RealCost::ResponseBytes | RealCost::Milliseconds);
            let real_cost = rule.real_cost().filter(is_metered)?;
            let meter = config.limiter.meter(decision, rule.name()).ok()?;
            if *real_cost == RealCost::Milliseconds {
                meter.start_timer();
            }
            Some((index, meter))
        };
        let meters = decision.outcomes().iter().enumerate().filter_map(open).collect();
        Some(Self { config: config.clone(), decision: decision.clone(), meters })
    }

    /// Starts the settlements that the response's head decides.
    pub(super) fn at_response(
        mut self,
        response: &response::Parts,
    ) -> (RealCosts, Option<Adjusting>, Option<Box<AtEnd>>) {
        let (status, headers) = (response.status, &response.headers);
        let served = Served { status, headers, grpc_status: grpc::status_in(headers) };
        let is_uncounted = self.config.count_if.as_ref().is_some_and(|counts| !counts(response));
        let awaits_status = !is_uncounted
            && served.grpc_status.is_none()
            && !self.config.refunds.is_empty()
            && Protocol::of_content(headers).is_grpc();

        let costs = match (is_uncounted, awaits_status) {
            (true, _) => self.real_costs(|_| Some(0)),
            (_, true) => RealCosts::default(),
            _ => {
                self.real_costs(|it| self.by_status(it, &served).or_else(|| reported(it, headers)))
            }
        };
        let adjusting = self.settle(&costs);
        self.count_bytes(0);

        let has_more =
            awaits_status || !self.meters.is_empty() || self.unreported().next().is_some();
        let at_end = || AtEnd {
            settling: self,
            status,
            headers: headers.clone(),
            awaits_status,
            trailers: HeaderMap::new(),
        };
        (costs, adjusting, has_more.then(at_end).map(Box::new))
    }

    fn by_status(&self, outcome: &Outcome, served: &Served<'_>) -> Option<u64> {
        let (check, status) = (&outcome.check, served.status_as_http().as_u16());
        if self.config.refunds.iter().any(|applies| applies(&check.rule, served)) {
            return Some(0);
        }
        let Some(RealCost::OnlyFor(statuses)) = check.rule.real_cost() else { return None };
        statuses.iter().any(|range| range.contains(&status)).then_some(check.deferred_cost)
    }

    fn real_costs(&self, of: impl Fn(&Outcome) -> Option<u64>) -> RealCosts {
        // The service may have settled a charge by itself.
        let is_open = |index| {
            !self.decision.is_settled(index) || self.meters.iter().any(|(own, _)| *own == index)
        };
        let outcomes = self.decision.outcomes().iter().enumerate();
        let charged =
            outcomes.filter(|(index, outcome)| outcome.spent().is_some() && is_open(*index));
        RealCosts(charged.filter_map(|(index, outcome)| Some((index, of(outcome)?))).collect())
    }

    fn settle(&mut self, costs: &RealCosts) -> Option<Adjusting> {
        self.meters
            .retain(|(index, meter)| costs.get(*index).map(|cost| meter.set(cost)).is_none());
        let settle =
            || self.config.limiter.start_settling(&self.decision, |index| costs.get(index));
        (!costs.0.is_empty()).then(settle)
    }

    fn count_bytes(&self, bytes: u64) {
        for (index, meter) in &self.meters {
            if self.decision.outcomes()[*index].check.rule.real_cost()
                == Some(&RealCost::ResponseBytes)
            {
                meter.add(bytes);
            }
        }
    }

    /// The rules that still wait for a header or trailer, each with its name.
    fn unreported(&self) -> impl Iterator<Item = (&str, &str)> {
        self.decision.outcomes().iter().enumerate().filter_map(|(index, outcome)| {
            let (rule, is_open) = (&outcome.check.rule, !self.decision.is_settled(index));
            match rule.real_cost()? {
                RealCost::Header(name) if is_open && outcome.spent().is_some() => {
                    Some((rule.name(), &**name))
                }
                _ => None,
            }
        })
    }
}

/// The cost that `headers` give for the outcome's rule. Two different values are none.
fn reported(outcome: &Outcome, headers: &HeaderMap) -> Option<u64> {
    let Some(RealCost::Header(name)) = outcome.check.rule.real_cost() else { return None };
    let mut values =
        headers.get_all(&**name).into_iter().map(|it| it.to_str().ok()?.trim().parse().ok());
    let first = values.next()?;
    first.filter(|_| values.all(|other| other == first))
}

impl AtEnd {
    pub(super) fn count_bytes(&self, bytes: usize) {
        self.settling.count_bytes(bytes as u64);
    }

    pub(super) fn finish(mut self, trailers: Option<&HeaderMap>, has_failed: bool) {
        if self.awaits_status {
            // A body that fails resets the stream, which clients see as `INTERNAL`.
            let grpc_status =
                if has_failed { Some(grpc::INTERNAL) } else { trailers.and_then(grpc::status_in) };
            let served = Served { status: self.status, headers: &self.headers, grpc_status };
            let costs = self.settling.real_costs(|it| self.settling.by_status(it, &served));
            drop(self.settling.settle(&costs));
        }
        self.trailers = trailers.cloned().unwrap_or_default();
    }
}

impl Drop for AtEnd {
    fn drop(&mut self) {
        let Self { settling, headers, trailers, .. } = self;
        let costs =
            settling.real_costs(|it| reported(it, trailers).or_else(|| reported(it, headers)));
        drop(settling.settle(&costs));

        let unreported: Vec<(&str, &str)> = settling.unreported().collect();
        if !unreported.is_empty() && settling.config.unreported.is_due() {
            for (rule, header) in unreported {
                tracing::warn!(
                    rule,
                    header,
                    "a response gave no whole number as its real cost, so the estimate stands"
                );
            }
        }
    }
}

impl fmt::Debug for AtEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AtEnd").finish_non_exhaustive()
    }
}
