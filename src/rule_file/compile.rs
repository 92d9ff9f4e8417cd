//! From the file's text to a rule set, or to its first mistake.

use std::collections::HashSet;

use foldhash::HashMap;
use toml::Spanned;

use super::{
    Application, OfRequest,
    fields::{grpc_method, host, method, real_cost, statuses},
    keys::{self, CompositeKey},
    overlap::{self, Overlap},
    paths::{Pattern, Tree},
    rule_set::{CompiledRule, Costs, Exemption, RuleMatch, RuleSet},
    syntax::{Exempt, File, Mistake, Proxy, Quotas, RuleEntry, mistake, read, read_each},
};
use crate::{
    key::{ForwardedIp, TrustedProxies},
    model::{Algorithm, Error, Family, Quota, Rule, Rules, parse_range, parse_span},
};

pub(super) const MAX_BYTES: usize = 2 << 20;
const MAX_RULES: usize = 2_000;
/// Each of a rule's paths counts once for each of its hosts.
const MAX_PATHS: usize = 50_000;

/// `origin` names the text in errors.
pub(super) fn compile(
    origin: &str,
    text: &str,
    application: &Application,
) -> Result<RuleSet, Error> {
    if text.len() > MAX_BYTES {
        return Err(too_large().about(origin));
    }
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    let compiler = Compiler {
        application,
        line_ends: text.match_indices('\n').map(|(offset, _)| offset).collect(),
    };
    let file = toml::from_str(text).map_err(|error: toml::de::Error| {
        mistake(error.span().unwrap_or_default(), error.message().trim())
    });
    let rules = file.and_then(|file| compiler.file(&file));
    rules.map_err(|Mistake { offset, error }| {
        error.about(format_args!("{origin}:{}", compiler.line(offset)))
    })
}

pub(super) fn too_large() -> Error {
    Error::invalid("a rules file has at most 2 MiB; split it between layers")
}

struct Compiler<'a> {
    application: &'a Application,
    line_ends: Vec<usize>,
}

impl Compiler<'_> {
    fn line(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|end| *end < offset) + 1
    }

    fn file(&self, file: &File) -> Result<RuleSet, Mistake> {
        if file.rule.is_empty() {
            return Err(mistake(
                0..0,
                "there is no [[rule]]; to turn the limits off, write one with quota = \"unlimited\"",
            ));
        }
        if file.rule.len() + file.exempt.len() > MAX_RULES {
            return Err(mistake(
                0..0,
                format_args!(
                    "a file has at most {MAX_RULES} rules and exemptions; give rules a list of paths"
                ),
            ));
        }
        let address = address(file.proxy.as_ref())?;
        let exemptions =
            file.exempt.iter().map(|exempt| self.exemption(exempt)).collect::<Result<_, _>>()?;
        let mut set = RuleSet {
            address,
            exemptions,
            entries: Vec::new(),
            tree: Tree::default(),
            refunds: HashMap::default(),
        };

        let (mut names, mut path_count) = (HashSet::new(), 0);
        for written in &file.rule {
            let entry = self.entry(written, &set.address)?;
            if entry.name.is_empty() || !names.insert(entry.name.clone()) {
                return Err(mistake(
                    written.name.span(),
                    format_args!(
                        "the name {:?} is empty or used twice; give each rule its own. For several paths on one counter, write a list",
                        entry.name
                    ),
                ));
            }
            path_count += entry.paths.len() * entry.hosts.len().max(1);
            if path_count > MAX_PATHS {
                return Err(mistake(
                    written.name.span(),
                    format_args!(
                        "the file has over {MAX_PATHS} pairs of a host and a path; use parameters or *"
                    ),
                ));
            }
            let hosts = entry
                .hosts
                .iter()
                .map(|host| Some(host.as_str()))
                .chain(entry.hosts.is_empty().then_some(None));
            for host in hosts {
                for (path, pattern) in entry.paths.iter().enumerate() {
                    set.tree
                        .branch(host)
                        .insert(pattern, RuleMatch { entry: set.entries.len(), path });
                }
            }
            if let Some(refund) = &written.refund {
                set.refunds.insert(
                    entry.name.clone(),
                    read(refund, |list| list.iter().map(statuses).collect())?,
                );
            }
            set.entries.push(entry);
        }

        match overlap::check(&set.tree, &set.entries) {
            Ok(()) => Ok(set),
            Err(Overlap::TooTangled) => Err(mistake(
                0..0,
                "the paths' parameters overlap in too many ways to check; use fewer",
            )),
            Err(Overlap::TooMany(met)) => {
                let names: Vec<&str> = met
                    .iter()
                    .take(Rules::MAX + 1)
                    .map(|index| set.entries[*index].name.as_str())
                    .collect();
                let text = format!(
                    "one request can meet {} rules, and a decision holds {}; narrow or remove some of {names:?}",
                    met.len(),
                    Rules::MAX
                );
                Err(mistake(file.rule[met[Rules::MAX]].name.span(), text))
            }
        }
    }

    fn exemption(&self, written: &Spanned<Exempt>) -> Result<Exemption, Mistake> {
        let Exempt { path, methods, addresses } = written.get_ref();
        let paths = read_each(path.as_ref(), Pattern::parse)?;
        let addresses = read_each(addresses.as_ref(), parse_range)?;
        let methods = read_each(methods.as_ref(), method)?;
        let is_any_path = paths.is_empty() || paths.iter().any(Pattern::is_everything);
        let is_anyone =
            addresses.is_empty() || addresses.iter().any(|range| range.prefix_len() == 0);
        if is_any_path && is_anyone && methods.is_empty() {
            return Err(mistake(
                written.span(),
                "this exempts every request; give it a narrower path or addresses",
            ));
        }
        Ok(Exemption { line: self.line(written.span().start), paths, methods, addresses })
    }

    fn entry(&self, written: &RuleEntry, address: &ForwardedIp) -> Result<CompiledRule, Mistake> {
        let mut paths = read_each(written.path.as_ref(), Pattern::parse)?;
        paths.extend(read_each(written.grpc.as_ref(), grpc_method)?);
        if paths.is_empty() {
            paths.push(Pattern::everything());
        }
        let (default_rule, plans) = self.plans(written)?;
        let rules: Vec<&Rule> = plans.values().chain([&default_rule]).flatten().collect();
        let anchor = written.anchor.as_ref().filter(|anchor| *anchor.get_ref());
        if let Some(anchor) = anchor {
            if self.application.anchor_of.is_none() {
                return Err(mistake(
                    anchor.span(),
                    "the application has registered no anchor; have it do so, or remove this line",
                ));
            }
            if rules.iter().any(|rule| rule.quota().algorithm() != Algorithm::FixedWindow) {
                return Err(mistake(
                    anchor.span(),
                    "only a fixed window can have an anchor; take the algorithm off the quota",
                ));
            }
        }
        let keys = read_each(Some(&written.key), |text| {
            CompositeKey::parse(text, address, self.application)
        })?;
        let count_of = self.number(written.quota_from.as_ref())?;
        if let Some(field) = written
            .quota_from
            .as_ref()
            .filter(|_| default_rule.as_ref().is_none_or(|it| it.quota().count() == 0))
        {
            return Err(mistake(
                field.span(),
                "a caller's own count needs a period; give the rule a quota such as \"1,000/day\"",
            ));
        }
        let shape = keys::shape(&keys);
        let has_fallback = shape.has_fallback();
        let stand_in = default_rule.clone().unwrap_or_else(|| {
            let rule =
                Rule::new(written.name.get_ref().trim(), Quota::per_second(u32::MAX)).hidden();
            if written.shadow { rule.shadow() } else { rule }
        });
        Ok(CompiledRule {
            line: self.line(written.name.span().start),
            name: written.name.get_ref().trim().to_owned(),
            paths,
            hosts: read_each(written.host.as_ref(), host)?,
            methods: read_each(written.methods.as_ref(), method)?,
            keys,
            shape,
            has_fallback,
            missing_keys: Default::default(),
            stand_in,
            costs: costs(written, &rules, self.number(written.cost_from.as_ref())?)?,
            count_of,
            bad_counts: Default::default(),
            default_rule,
            plans,
            is_anchored: anchor.is_some(),
        })
    }

    /// The application's number that `field` names.
    fn number(&self, field: Option<&Spanned<String>>) -> Result<Option<OfRequest<u64>>, Mistake> {
        let numbers = &self.application.numbers;
        let find = |name: &String| {
            numbers.get(&name.trim().to_lowercase()).cloned().ok_or_else(|| {
        Error::invalid(format_args!(
            "the number {name:?} is not among those that the application has registered: {:?}", numbers.keys()
        ))
    })
        };
        field.map(|field| read(field, find)).transpose()
    }

    /// The rule for any plan that is not listed, and the rules of those that are.
    fn plans(&self, written: &RuleEntry) -> Result<(Option<Rule>, RuleOfEachPlan), Mistake> {
        let quotas = match (written.quota.get_ref(), &written.default_plan) {
            (Quotas::One(quota), None) => return Ok((rule(written, quota)?, HashMap::default())),
            (Quotas::One(_), Some(plan)) => {
                return Err(mistake(
                    plan.span(),
                    "there is one quota for all plans; remove this line",
                ));
            }
            (Quotas::ByPlan(quotas), _) => quotas,
        };
        let (mut plans, known) = (HashMap::default(), &self.application.plans);
        for (plan, quota) in quotas {
            if !known.contains(plan) {
                return Err(mistake(
                    written.quota.span(),
                    format_args!(
                        "the plan {plan:?} is not among those that the application has registered: {known:?}"
                    ),
                ));
            }
            plans.insert(plan.clone(), rule(written, quota)?);
        }
        let default = written.default_plan.as_ref();
        match default.and_then(|plan| plans.get(plan.get_ref())) {
            Some(Some(rule)) => Ok((Some(rule.clone()), plans)),
            _ => Err(mistake(
                default.map_or(written.quota.span(), Spanned::span),
                "set default_plan to one of this rule's plans that is not unlimited; it applies to every other plan",
            )),
        }
    }
}

/// `None` for `unlimited`.
fn rule(written: &RuleEntry, quota: &str) -> Result<Option<Rule>, Mistake> {
    let quota = match quota.trim().to_ascii_lowercase().as_str() {
        "unlimited" => return Ok(None),
        "deny" => Quota::per_day(0),
        _ => read(&written.quota, |_| match quota.parse::<Quota>()? {
            quota if quota.count() == 0 => Err(Error::invalid(
                "a count of 0 denies everyone; if that is meant, write \"deny\", and for no limit, \"unlimited\"",
            )),
            quota => Ok(quota),
        })?,
    };
    let mut rule = Rule::new(written.name.get_ref().trim(), quota);
    if let Some(zone) = &written.time_zone {
        rule = read(zone, |zone| rule.in_time_zone(zone))?;
    }
    if let Some(lockout) = &written.lockout {
        rule = read(lockout, |span| rule.with_lockout(parse_span(span)?))?;
    }
    if written.blockable {
        rule = read(&written.name, |_| rule.blockable())?;
    }
    if let Some(leased) = written.leased.as_ref().filter(|leased| *leased.get_ref()) {
        rule = read(leased, |_| rule.leased())?;
    }
    if let Some(settle) = &written.settle {
        if quota.algorithm().family() == Family::Slots {
            return Err(mistake(
                settle.span(),
                "a request takes one slot, whatever it costs; remove this line",
            ));
        }
        rule = rule.with_real_cost(read(settle, |text| real_cost(text))?);
    }
    match written.status.as_ref().map(|status| (*status.get_ref(), status.span())) {
        None | Some((429, _)) => {}
        Some((503, _)) => rule = rule.for_capacity(),
        Some((_, span)) => {
            return Err(mistake(
                span,
                "the status is 429, or 503 for a rule that protects capacity",
            ));
        }
    }
    let rule = if written.shadow { rule.shadow() } else { rule };
    Ok(Some(if written.hidden { rule.hidden() } else { rule }))
}

fn costs(
    written: &RuleEntry,
    rules: &[&Rule],
    supplied: Option<OfRequest<u64>>,
) -> Result<Costs, Mistake> {
    let fitting = |cost: &u64| {
        for quota in rules.iter().map(|rule| rule.quota()).filter(|quota| quota.count() > 0) {
            if quota.algorithm().family() == Family::Slots && *cost != 1 {
                return Err(Error::invalid(
                    "a request takes one slot, whatever it costs; remove the cost",
                ));
            }
            if *cost > quota.capacity() {
                return Err(Error::invalid(format_args!(
                    "a cost of {cost} can never fit {quota}; lower it, or raise the count or burst"
                )));
            }
        }
        Ok(*cost)
    };
    let usual = written.cost.as_ref().map_or(Ok(1), |cost| read(cost, fitting))?;
    let mut costs = Costs { supplied, usual, higher: None, lower: Vec::new() };
    for (path, cost) in &written.costs {
        match read(cost, |cost| Ok((Pattern::parse(path.trim())?, fitting(cost)?)))? {
            (pattern, cost) if cost >= usual => {
                costs.higher.get_or_insert_default().insert(&pattern, cost)
            }
            lower => costs.lower.push(lower),
        }
    }
    Ok(costs)
}

/// With no `[proxy]`, the peer is the client, and a forwarding header is a reason to warn.
fn address(proxy: Option<&Spanned<Proxy>>) -> Result<ForwardedIp, Mistake> {
    let Some(proxy) = proxy else {
        return ForwardedIp::new("x-forwarded-for", TrustedProxies::hops(0))
            .map_err(|error| Mistake { offset: 0, error });
    };
    let Proxy { header, trusted, hops } = proxy.get_ref();
    let proxies = match (trusted, hops) {
        (Some(trusted), None) => {
            let ranges = read_each(Some(trusted), |text| Ok(text.to_owned()))?.join(",");
            read(trusted, |_| ranges.parse())?
        }
        (None, Some(hops)) => TrustedProxies::hops(*hops),
        _ => {
            return Err(mistake(
                proxy.span(),
                "[proxy] needs either trusted = [ranges] or hops = a number",
            ));
        }
    };
    read(header, |header| ForwardedIp::new(header, proxies))
}

/// `None` for a plan that is unlimited.
type RuleOfEachPlan = HashMap<String, Option<Rule>>;
