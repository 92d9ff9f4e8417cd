//! Says what the file would do with a request, without counting it.

use http::request::Parts;

use super::{Application, compiled_rule::CompiledRule, keys::Matched, rule_set::RuleSet};
use crate::{
    model::{Check, Key, RealCost, Rule},
    rejection::Rejection,
};

/// What a rules file does with one request. See [`RuleFile::explain`](super::RuleFile::explain).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Explanation {
    /// The line of the `[[exempt]]` that lets it through uncounted, if one does.
    pub exempt_by_line: Option<usize>,
    /// The rules that it meets, in the order of the file. None if it is exempt. A rule that is skipped
    /// for lack of its key is left out.
    pub matches: Vec<Match>,
}

/// One rule that a request meets.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Match {
    /// The rule's name.
    pub name: String,
    /// The line of its name.
    pub line: usize,
    /// What made it match, in words.
    pub reason: String,
    /// The rule for the request's plan. `None` if that is unlimited.
    pub rule: Option<Rule>,
    /// Who is charged, or the answer that the request gets for lack of a key.
    pub key: Result<Key, Rejection>,
    /// How much is charged.
    pub cost: u64,
    /// Whether the layer leaves it alone, so that it applies only if a handler asks for it.
    pub is_in_handler: bool,
}

impl Match {
    /// The check that the layer makes. `None` if the plan is unlimited, or the key is missing.
    #[doc(hidden)]
    pub fn check(&self) -> Option<Check> {
        let mut check = Check::new(self.rule.as_ref()?, self.key.as_ref().ok()?);
        check.set_price(self.cost);
        Some(check)
    }
}

pub(super) fn explain(rules: &RuleSet, request: &Parts, application: &Application) -> Explanation {
    let view = &rules.view(request);
    if let Some(exemption) = rules.exemption(view) {
        return Explanation { exempt_by_line: Some(exemption.line), matches: Vec::new() };
    }
    let matching = rules.matching(view);
    let describe = |(entry, matched): (&CompiledRule, Matched<'_>)| {
        let key = entry.key(view, matched);
        let rule = entry.rule_for(view, application);
        if key.as_ref().is_err_and(|no_key| entry.skips(no_key)) {
            return None;
        }
        Some(Match {
            name: entry.name.clone(),
            line: entry.line,
            reason: reason(entry, matched),
            rule,
            key,
            cost: entry.costs.of(view),
            is_in_handler: entry.is_in_handler,
        })
    };
    Explanation {
        exempt_by_line: None,
        matches: matching.into_iter().filter_map(describe).collect(),
    }
}

fn reason(entry: &CompiledRule, Matched { pattern, .. }: Matched<'_>) -> String {
    let mut reason = ["the path matches ", &pattern.path].concat();
    if let methods @ [_, ..] = entry.methods_of(pattern) {
        reason += &format!(", and the method {methods:?}");
    }
    if !entry.hosts.is_empty() {
        reason += &format!(", and the host {:?}", entry.hosts);
    }
    if !entry.filter.when.is_empty() {
        reason += ", and `when` holds";
    }
    if !entry.filter.unless.is_empty() {
        reason += ", and `unless` does not hold";
    }
    if matches!(entry.representative.real_cost(), Some(RealCost::OnlyFor(_))) {
        reason += "; it is charged only for the statuses in `count`";
    }
    if entry.is_in_handler {
        reason += "; it applies only if a handler asks for it";
    }
    reason
}
