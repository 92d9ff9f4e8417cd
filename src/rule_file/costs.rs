//! What a request costs under one rule.

use http::request::Parts;

use super::{
    OfRequest,
    pattern::{Pattern, method_applies},
    readings::for_each_reading,
    tree::Tree,
};
use crate::key::spelling::whole_path;

pub(super) struct Costs {
    /// The application's own figure comes before all of the file's.
    supplied: Option<OfRequest<u64>>,
    usual: u64,
    pub(super) listed: Vec<(Pattern, u64)>,
    /// Indexes in `listed` of those that match generously. A lower cost is a kind of exemption, so it
    /// matches strictly.
    higher: Tree<usize>,
}

impl Costs {
    pub(super) fn new(
        usual: u64,
        listed: Vec<(Pattern, u64)>,
        supplied: Option<OfRequest<u64>>,
    ) -> Self {
        let mut higher = Tree::default();
        for (index, (pattern, _)) in
            listed.iter().enumerate().filter(|(_, (_, cost))| *cost >= usual)
        {
            higher.insert(0, pattern, index);
        }
        Self { supplied, usual, listed, higher }
    }

    /// Of several that match, the highest counts.
    pub(super) fn of(&self, request: &Parts) -> u64 {
        if let Some(cost) = self.supplied.as_ref().and_then(|cost_of| cost_of(request)) {
            return cost;
        }
        if self.listed.is_empty() {
            return self.usual;
        }
        let mut highest = None;
        for_each_reading(request, |_, segments| {
            self.higher.find(0, segments, &mut |index| {
                let (pattern, cost) = &self.listed[index];
                if pattern.method.as_ref().is_none_or(|own| method_applies(own, &request.method)) {
                    highest = highest.max(Some(*cost));
                }
            });
        });
        let lower = self.listed.iter().filter(|(pattern, cost)| {
            *cost < self.usual && pattern.matches_strictly(&request.method, whole_path(request))
        });
        highest.or_else(|| lower.map(|(_, cost)| *cost).max()).unwrap_or(self.usual)
    }
}
