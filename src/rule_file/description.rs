//! What the file says, for the `rate-limit` command.

use std::net::IpAddr;

use http::{HeaderName, header};

use super::{
    RuleFile,
    compiled_rule::CompiledRule,
    condition::{Condition, Filter},
    rule_set::RuleSet,
};
use crate::model::{Family, KeyKind, KeyPart, Lockout, RealCost, Rule};

/// A whole file. See [`RuleFile::describe`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Description {
    /// In the order of the file.
    pub rules: Vec<RuleDescription>,
    /// What its exemptions look at.
    pub exemptions_need: Vec<Need>,
    /// The header that `[proxy]` names, and an address from which it is believed.
    pub proxy: Option<(HeaderName, IpAddr)>,
}

/// One `[[rule]]`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RuleDescription {
    /// The rule's name.
    pub name: String,
    /// The rule of each plan that has a limit, by the plan's name. With one quota for all, that is `None`.
    pub plans: Vec<(Option<String>, Rule)>,
    /// The names of its plans, unlimited ones too.
    pub plan_names: Vec<String>,
    /// What it looks at.
    pub needs: Vec<Need>,
    /// Whether the layer leaves it to a handler.
    pub is_in_handler: bool,
    /// Whether it has a `lockout`.
    pub has_lockout: bool,
}

/// Something that a rule has to know of a request, besides its method and path.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Need {
    /// The client's address.
    Address,
    /// The request's header of this name.
    Header(String),
    /// The URL's query.
    Query,
    /// axum's route, where the rule's own paths do not stand in for it.
    Route,
    /// The application's key or number of this name.
    Value(String),
    /// The caller's plan.
    Plan,
    /// The caller's billing date.
    Anchor,
    /// The response's status.
    Status,
    /// A gRPC call's own status.
    GrpcStatus,
    /// How long the request takes.
    Duration,
    /// The size of the response's body.
    ResponseBytes,
    /// The response's header or trailer of this name.
    ResponseHeader(String),
}

impl RuleFile {
    /// The rules that are in force, and what they need.
    #[doc(hidden)]
    pub fn describe(&self) -> Description {
        let set = self.0.rules.load();
        let of_exemptions = set.exemptions.iter().flat_map(|it| needs_of_filter(&it.filter, &set));
        Description {
            rules: set.entries.iter().map(|rule| describe(rule, &set)).collect(),
            exemptions_need: distinct(of_exemptions),
            proxy: set.address.trusted_peer(),
        }
    }
}

fn describe(rule: &CompiledRule, set: &RuleSet) -> RuleDescription {
    let limited = rule.listed().into_iter().filter(|listed| !listed.is_unlimited);
    let plans: Vec<_> = limited.map(|listed| (listed.plan, listed.rule)).collect();
    let mut plan_names: Vec<String> = rule.plans.keys().cloned().collect();
    plan_names.sort();

    let real_cost = rule.representative.real_cost();
    let goes_by_status =
        rule.representative.refunded().is_some() || matches!(real_cost, Some(RealCost::OnlyFor(_)));
    let takes_slots = plans.iter().any(|(_, it)| it.quota().algorithm().family() == Family::Slots);
    let of_fields = [
        (rule.is_anchored, Need::Anchor),
        (!rule.hosts.is_empty(), Need::Header(header::HOST.to_string())),
        (goes_by_status, Need::Status),
        (goes_by_status && rule.is_for_grpc, Need::GrpcStatus),
        (!rule.plans.is_empty(), Need::Plan),
        (takes_slots, Need::Duration),
    ];
    let of_real_cost = match real_cost {
        Some(RealCost::Header(name)) => Some(Need::ResponseHeader(name.to_string())),
        Some(RealCost::ResponseBytes) => Some(Need::ResponseBytes),
        Some(RealCost::Milliseconds) => Some(Need::Duration),
        Some(RealCost::OnlyFor(_)) | None => None,
    };
    let shapes: Vec<_> = rule.keys.iter().flat_map(|key| key.shapes()).collect();
    let needs = needs_of_filter(&rule.filter, set)
        .chain(shapes.iter().flat_map(|it| it.parts()).filter_map(|it| need_of_key(it, rule)))
        .chain(rule.number_names.iter().cloned().map(Need::Value))
        .chain(of_fields.into_iter().filter_map(|(is_needed, need)| is_needed.then_some(need)))
        .chain(of_real_cost);
    RuleDescription {
        name: rule.name.clone(),
        needs: distinct(needs),
        plans,
        plan_names,
        is_in_handler: rule.is_in_handler,
        has_lockout: matches!(rule.representative.lockout(), Lockout::Millis(_)),
    }
}

fn needs_of_filter<'a>(filter: &'a Filter, set: &'a RuleSet) -> impl Iterator<Item = Need> + 'a {
    filter.when.iter().chain(&filter.unless).map(|condition| match condition {
        Condition::Texts { subject, .. } => set.subjects[*subject].0.need(),
        Condition::Addresses(..) => Need::Address,
    })
}

fn need_of_key(part: &KeyPart, rule: &CompiledRule) -> Option<Need> {
    if let Some(name) = &part.name {
        return Some(Need::Value(name.clone()));
    }
    match &part.kind {
        KeyKind::Address(_) | KeyKind::Subnet(..) => Some(Need::Address),
        KeyKind::Header(name) => Some(Need::Header(name.clone())),
        KeyKind::Bearer => Some(Need::Header(header::AUTHORIZATION.to_string())),
        KeyKind::Cookie(_) => Some(Need::Header(header::COOKIE.to_string())),
        KeyKind::QueryParam(_) => Some(Need::Query),
        KeyKind::Route | KeyKind::PathParam(_) => {
            rule.paths.iter().any(|it| it.path.contains('*')).then_some(Need::Route)
        }
        KeyKind::Path | KeyKind::Global | KeyKind::Extension(_) | KeyKind::Custom => None,
    }
}

fn distinct(needs: impl Iterator<Item = Need>) -> Vec<Need> {
    let mut seen = foldhash::HashSet::default();
    needs.filter(|need| seen.insert(need.clone())).collect()
}
