//! Makes sure that no request meets more rules than a decision holds.

use std::collections::BTreeSet;

use http::Method;

use super::{
    paths::Tree,
    rule_set::{CompiledRule, RuleMatch},
};
use crate::model::Rules;

/// Parameters can make the number of different paths grow exponentially, so the search has an end.
const MAX_STEPS: usize = 5_000_000;

pub(super) enum Overlap {
    /// The indexes of entries that one request can meet.
    TooMany(Vec<usize>),
    TooTangled,
}

pub(super) fn check(tree: &Tree<RuleMatch>, entries: &[CompiledRule]) -> Result<(), Overlap> {
    let listed = entries.iter().flat_map(|entry| &entry.methods);
    let mut methods: Vec<&Method> = listed.chain([&Method::HEAD]).collect();
    methods.sort_by_key(|method| method.as_str());
    methods.dedup();
    Search { entries, methods, steps: 0 }.visit(&[tree], &[])
}

struct Search<'a> {
    entries: &'a [CompiledRule],
    methods: Vec<&'a Method>,
    steps: usize,
}

impl Search<'_> {
    /// Looks at every request that leads to just these `trees`, having met the prefixes `above`.
    fn visit(&mut self, trees: &[&Tree<RuleMatch>], above: &[RuleMatch]) -> Result<(), Overlap> {
        let prefixes: Vec<RuleMatch> =
            above.iter().chain(trees.iter().flat_map(|tree| &tree.prefixes)).copied().collect();
        let here = prefixes.iter().chain(trees.iter().flat_map(|tree| &tree.exact));
        let met: BTreeSet<usize> = here.map(|found| found.entry).collect();
        self.steps += trees.len() + prefixes.len() + met.len();
        if self.steps > MAX_STEPS {
            return Err(Overlap::TooTangled);
        }
        for method in self.methods.iter().filter(|_| met.len() > Rules::MAX) {
            let taking: Vec<usize> =
                met.iter().copied().filter(|index| self.entries[*index].takes(method)).collect();
            if taking.len() > Rules::MAX {
                return Err(Overlap::TooMany(taking));
            }
        }

        let parameters = || trees.iter().filter_map(|tree| tree.parameter.as_deref());
        let literals: BTreeSet<&String> =
            trees.iter().flat_map(|tree| tree.literals.keys()).collect();
        for literal in literals {
            let next: Vec<_> = trees
                .iter()
                .filter_map(|tree| tree.literals.get(literal))
                .chain(parameters())
                .collect();
            self.steps += trees.len();
            self.visit(&next, &prefixes)?;
        }
        let next: Vec<_> = parameters().collect();
        if next.is_empty() { Ok(()) } else { self.visit(&next, &prefixes) }
    }
}
