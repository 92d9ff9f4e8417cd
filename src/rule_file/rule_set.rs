//! One version of the file, ready to match requests.

use std::ops::RangeInclusive;

use foldhash::HashMap;
use http::{Method, header::HOST, request::Parts};
use ipnet::IpNet;
use smallvec::SmallVec;

use super::{
    Application,
    keys::{CompositeKey, first_present},
    paths::{Pattern, Tree, for_each_reading},
};
use crate::{
    key::ForwardedIp,
    limiter::Controls,
    middleware::Served,
    model::{Check, PendingDecision, Rule},
    rejection::Rejection,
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
    /// `None` is unlimited.
    pub(super) default_rule: Option<Rule>,
    pub(super) plans: HashMap<String, Option<Rule>>,
    pub(super) is_anchored: bool,
    pub(super) costs: Costs,
}

pub(super) struct Costs {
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
            let Some(rule) = entry.rule_for(request, application) else {
                if let Some(check) =
                    controls.and_then(|it| entry.check_if_banned(found, request, it))
                {
                    pending.push(check);
                }
                continue;
            };
            match entry.check(rule, found, request, application) {
                Ok(check) => pending.push(check),
                // A shadow rule turns nobody away, not even for lack of a key.
                Err(_) if rule.is_shadow() => {}
                Err(rejection) => return Err(rejection),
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
        let of_entry = |entry: &CompiledRule| {
            let mut plans: Vec<_> = entry.plans.iter().collect();
            plans.sort_by_key(|(name, _)| *name);
            let rules = plans
                .into_iter()
                .map(|(_, rule)| rule)
                .chain(entry.plans.is_empty().then_some(&entry.default_rule));
            rules.flatten().cloned().collect::<Vec<_>>()
        };
        self.entries.iter().flat_map(of_entry).collect()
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
    pub(super) fn rule_for(&self, request: &Parts, application: &Application) -> Option<&Rule> {
        let plan_of = application.plan_of.as_ref().filter(|_| !self.plans.is_empty());
        let listed = plan_of.and_then(|plan_of| self.plans.get(&plan_of(request)?));
        listed.unwrap_or(&self.default_rule).as_ref()
    }

    /// An unlimited plan is no way around a ban. The check spends nothing, in case the ban is lifted
    /// before it is decided.
    fn check_if_banned(
        &self,
        found: RuleMatch,
        request: &Parts,
        controls: &dyn Controls,
    ) -> Option<Check> {
        let rule = self.default_rule.as_ref()?;
        let key = first_present(&self.keys, request, &self.paths[found.path]).ok()?;
        controls.bans(&key).then(|| Check::new(rule, key).with_cost(0))
    }

    fn check(
        &self,
        rule: &Rule,
        found: RuleMatch,
        request: &Parts,
        application: &Application,
    ) -> Result<Check, Rejection> {
        let key = first_present(&self.keys, request, &self.paths[found.path])?;
        let check = Check::new(rule, key).with_cost(self.costs.of(request));
        let anchor_of = application.anchor_of.as_ref().filter(|_| self.is_anchored);
        Ok(match anchor_of.and_then(|anchor_of| anchor_of(request)) {
            Some(anchor) => check.with_anchor(anchor),
            None => check,
        })
    }
}

impl Costs {
    pub(super) fn of(&self, request: &Parts) -> u64 {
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
