use http::request::Parts;

use super::{
    Application,
    rule_set::{RuleMatch, RuleSet},
};
use crate::{
    model::{Key, Rule},
    rejection::Rejection,
};

/// What a rules file does with one request. See [`RuleFile::explain`](super::RuleFile::explain).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Explanation {
    /// The line of the `[[exempt]]` that lets it through uncounted, if one does.
    pub exempt_by_line: Option<usize>,
    /// The rules that it meets, in the order of the file. None if it is exempt.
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
}

pub(super) fn explain(rules: &RuleSet, request: &Parts, application: &Application) -> Explanation {
    if let Some(exemption) = rules.exemption(request) {
        return Explanation { exempt_by_line: Some(exemption.line), matches: Vec::new() };
    }
    let describe = |found: RuleMatch| {
        let entry = &rules.entries[found.entry];
        let pattern = &entry.paths[found.path];
        let mut reason = format!("the path matches {}", pattern.text);
        if !entry.methods.is_empty() {
            reason += &format!(", and the method {:?}", entry.methods);
        }
        if !entry.hosts.is_empty() {
            reason += &format!(", and the host {:?}", entry.hosts);
        }
        Match {
            name: entry.name.clone(),
            line: entry.line,
            reason,
            rule: entry.rule_for(request, application),
            key: super::keys::first_present(&entry.keys, request, pattern),
            cost: entry.costs.of(request),
        }
    };
    Explanation {
        exempt_by_line: None,
        matches: rules.matching(request).into_iter().map(describe).collect(),
    }
}
