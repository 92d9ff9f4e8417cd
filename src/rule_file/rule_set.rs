//! One version of the file, ready to match requests.

use std::ops::RangeInclusive;

use foldhash::HashMap;
use http::{Method, header::HOST, request::Parts};
use ipnet::IpNet;
use smallvec::SmallVec;

use super::{
    Application, OfRequest,
    keys::{CompositeKey, all_present, first_present},
    paths::{Pattern, Tree, for_each_reading},
};
use crate::{
    key::ForwardedIp,
    limiter::{Controls, ListedRule},
    middleware::{MissingKeys, Served},
    model::{Check, KeyShape, PendingDecision, Rule},
    rejection::Rejection,
    telemetry::Throttle,
};

pub(super) struct RuleSet {
    pub(super) address: ForwardedIp,
    pub(super) exemptions: Vec<Exemption>,
    pub(super) entries: Vec<CompiledRule>,
    /// Its first level is the host, and the others are the path's segments.
    pub(super) tree: Tree<RuleMatch>,
    /// The statuses that are refunded, by the rule's name.
    pub(super) refunds: HashMap<String, Vec<RangeInclusive<u16>>>,
}

/// Indexes of an entry, and of the path of it that matched.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RuleMatch {
    pub(super) entry: usize,
    pub(super) path: usize,
}

/// An `[[exempt]]`. An empty list puts no condition.
pub(super) struct Exemption {
    pub(super) line: usize,
    pub(super) paths: Vec<Pattern>,
    pub(super) methods: Vec<Method>,
    pub(super) addresses: Vec<IpNet>,
}

/// A `[[rule]]`.
pub(super) struct CompiledRule {
    pub(super) line: usize,
    pub(super) name: String,
    pub(super) paths: Vec<Pattern>,
    pub(super) hosts: Vec<String>,
    /// Empty for all.
    pub(super) methods: Vec<Method>,
    pub(super) keys: Vec<CompositeKey>,
    pub(super) shape: KeyShape,
    /// Whether a request can have more than one of its keys.
    pub(super) has_fallback: bool,
    pub(super) missing_keys: MissingKeys,
    /// The default rule, or if that is unlimited, one that carries its name.
    pub(super) stand_in: Rule,
    /// `None` is unlimited.
    pub(super) default_rule: Option<Rule>,
    pub(super) plans: HashMap<String, Option<Rule>>,
    pub(super) is_anchored: bool,
    /// Gives a caller's own count, in place of its plan's.
    pub(super) count_of: Option<OfRequest<u64>>,
    pub(super) bad_counts: Throttle,
    pub(super) costs: Costs,
}

pub(super) struct Costs {
    /// The application's own figure comes before all of the file's.
    pub(super) supplied: Option<OfRequest<u64>>,
    pub(super) usual: u64,
    /// These match generously, and the highest counts.
    pub(super) higher: Option<Tree<u64>>,
    /// These are a kind of exemption, so they match strictly.
    pub(super) lower: Vec<(Pattern, u64)>,
}

impl RuleSet {
    /// The request's checks, of which there may be none. `None` if it is exempt.
    pub(super) fn checks(
        &self,
        request: &Parts,
        application: &Application,
        controls: Option<&dyn Controls>,
    ) -> Result<Option<PendingDecision>, Rejection> {
        if self.exemption(request).is_some() {
            return Ok(None);
        }
        let matching = self.matching(request);
        let mut pending = PendingDecision::from(Vec::with_capacity(matching.len()));
        for found in matching {
            let entry = &self.entries[found.entry];
            if let Some(check) = entry.check(found, request, application, controls)? {
                pending.push(check);
            }
        }
        Ok(Some(pending))
    }

    pub(super) fn exemption(&self, request: &Parts) -> Option<&Exemption> {
        if self.exemptions.is_empty() {
            return None;
        }
        let (path, client) =
            (whole_path(request), std::cell::LazyCell::new(|| self.address.client(request)));
        self.exemptions.iter().find(|Exemption { paths, methods, addresses, .. }| {
            (paths.is_empty() || paths.iter().any(|pattern| pattern.matches_strictly(path)))
                && (methods.is_empty() || methods.contains(&request.method))
                && (addresses.is_empty()
                    || client.is_some_and(|client| {
                        addresses.iter().any(|range| range.contains(&client))
                    }))
        })
    }

    /// Each entry that matches, once, in the order of the file.
    pub(super) fn matching(&self, request: &Parts) -> SmallVec<[RuleMatch; 4]> {
        let mut trees: SmallVec<[&Tree<RuleMatch>; 2]> =
            self.tree.parameter.as_deref().into_iter().collect();
        if !self.tree.literals.is_empty() {
            let named =
                request.headers.get_all(HOST).into_iter().filter_map(|host| host.to_str().ok());
            trees.extend(
                named
                    .chain(request.uri.host())
                    .filter_map(|host| self.tree.literals.get(&plain_host(host))),
            );
        }
        let mut matching = SmallVec::<[RuleMatch; 4]>::new();
        for path in paths(request) {
            for_each_reading(path, |segments| {
                trees.iter().for_each(|tree| tree.find(segments, &mut |found| matching.push(found)))
            });
        }
        matching.retain(|found| self.entries[found.entry].takes(&request.method));
        matching.sort_unstable();
        matching.dedup_by_key(|found| found.entry);
        matching
    }

    pub(super) fn is_refunded(&self, rule: &Rule, served: &Served<'_>) -> bool {
        let statuses = self.refunds.get(rule.name()).into_iter().flatten();
        statuses.into_iter().any(|range| range.contains(&served.status_as_http().as_u16()))
    }

    pub(super) fn rules(&self) -> Vec<Rule> {
        let counted = self.listed().into_iter().filter(|listed| !listed.is_unlimited);
        counted.map(|listed| listed.rule).collect()
    }

    pub(super) fn listed(&self) -> Vec<ListedRule> {
        self.entries.iter().flat_map(CompiledRule::listed).collect()
    }
}

impl CompiledRule {
    /// Servers send `HEAD` to the handler of `GET`.
    pub(super) fn takes(&self, method: &Method) -> bool {
        let is_listed = |name: &str| {
            self.methods.iter().any(|listed| listed.as_str().eq_ignore_ascii_case(name))
        };
        self.methods.is_empty()
            || is_listed(method.as_str())
            || (method == Method::HEAD && is_listed("GET"))
    }

    /// `None` if the request's plan is unlimited.
    pub(super) fn rule_for(&self, request: &Parts, application: &Application) -> Option<Rule> {
        let plan_of = application.plan_of.as_ref().filter(|_| !self.plans.is_empty());
        let listed = plan_of.and_then(|plan_of| self.plans.get(&plan_of(request)?));
        let of_plan = listed.unwrap_or(&self.default_rule).as_ref();
        let Some(count) = self.count_of.as_ref().and_then(|count_of| count_of(request)) else {
            return of_plan.cloned();
        };

        // A plan that is unlimited or denied has no period of its own.
        let model =
            of_plan.filter(|rule| rule.quota().count() > 0).or(self.default_rule.as_ref())?;
        let own = model.with_own_count(count).inspect_err(|cause| {
    if self.bad_counts.is_due() {
        tracing::warn!(rule = self.name, count, %cause, "a caller's own count is refused, so its plan's applies");
    }
});
        own.ok().or_else(|| of_plan.cloned())
    }

    fn listed(&self) -> Vec<ListedRule> {
        let usual = ListedRule {
            is_anchored: Some(self.is_anchored),
            has_own_counts: self.count_of.is_some(),
            is_unlimited: self.default_rule.is_none(),
            ..ListedRule::new(self.stand_in.clone(), self.shape.clone())
        };
        let of_plan = |(plan, rule): (&String, &Option<Rule>)| {
            Some(ListedRule { rule: rule.clone()?, plan: Some(plan.clone()), ..usual.clone() })
        };
        let mut plans: Vec<ListedRule> = self.plans.iter().filter_map(of_plan).collect();
        plans.sort_by(|one, other| one.plan.cmp(&other.plan));
        if plans.is_empty() { vec![usual] } else { plans }
    }

    /// `None` if the rule does not count this request.
    fn check(
        &self,
        found: RuleMatch,
        request: &Parts,
        application: &Application,
        controls: Option<&dyn Controls>,
    ) -> Result<Option<Check>, Rejection> {
        let (pattern, rule) = (&self.paths[found.path], self.rule_for(request, application));
        let key = rule.as_ref().map(|_| first_present(&self.keys, request, pattern));
        // No other key, missing key or unlimited plan is a way around a ban. The check spends nothing,
        // in case the ban is lifted before it is decided.
        let may_dodge = self.has_fallback || !matches!(key, Some(Ok(_)));
        let controls_of_bans = controls.filter(|_| may_dodge && !self.stand_in.is_shadow());
        let all_keys = || all_present(&self.keys, request, pattern);
        if let Some(banned) = controls_of_bans.and_then(|it| it.first_banned(&all_keys)) {
            return Ok(Some(
                Check::new(rule.as_ref().unwrap_or(&self.stand_in), banned).with_cost(0),
            ));
        }
        let key = || key.unwrap_or_else(|| first_present(&self.keys, request, pattern));
        let check = match (rule, self.default_rule.as_ref().zip(controls)) {
            (Some(rule), _) => match key() {
                Ok(key) => Check::new(rule, key),
                Err(rejection) => {
                    let rules = std::slice::from_ref(&rule);
                    return self.missing_keys.report(rules, rejection, controls).map(|()| None);
                }
            },
            // An override holds under an unlimited plan too.
            (None, Some((default, controls))) => match key() {
                Ok(key) if controls.sets_count(default, &key) => Check::new(default, key),
                _ => return Ok(None),
            },
            (None, None) => return Ok(None),
        };
        let check = check.with_cost(self.costs.of(request));
        let anchor_of = application.anchor_of.as_ref().filter(|_| self.is_anchored);
        Ok(Some(match anchor_of.and_then(|anchor_of| anchor_of(request)) {
            Some(anchor) => check.with_anchor(anchor),
            None => check,
        }))
    }
}

impl Costs {
    pub(super) fn of(&self, request: &Parts) -> u64 {
        if let Some(cost) = self.supplied.as_ref().and_then(|cost_of| cost_of(request)) {
            return cost;
        }
        let mut highest = None;
        if let Some(higher) = &self.higher {
            for path in paths(request) {
                for_each_reading(path, |segments| {
                    higher.find(segments, &mut |cost| highest = highest.max(Some(cost)))
                });
            }
        }
        let lower =
            self.lower.iter().filter(|(pattern, _)| pattern.matches_strictly(whole_path(request)));
        highest.or_else(|| lower.map(|(_, cost)| *cost).max()).unwrap_or(self.usual)
    }
}

/// In lower case, with no port and no final dot.
pub(super) fn plain_host(host: &str) -> String {
    let host = host.trim().rsplit('@').next().unwrap_or(host);
    let name = host
        .rsplit_once(':')
        .filter(|(_, port)| !port.contains(']'))
        .map_or(host, |(name, _)| name);
    name.trim_end_matches('.').to_ascii_lowercase()
}

/// The path as the client sent it, and as a nested router sees it.
fn paths(request: &Parts) -> impl Iterator<Item = &str> {
    let (whole, own) = (whole_path(request), request.uri.path());
    [whole].into_iter().chain((own != whole).then_some(own))
}

fn whole_path(request: &Parts) -> &str {
    #[cfg(feature = "axum")]
    if let Some(original) = request.extensions.get::<axum::extract::OriginalUri>() {
        return original.path();
    }
    request.uri.path()
}
