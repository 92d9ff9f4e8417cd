//! From a request's head to its checks.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::request::Parts;

use crate::{
    key::KeyExtractor,
    model::{Check, Error, PendingDecision, Rules},
    rejection::Rejection,
};

pub(super) type OfRequest<T> = Arc<dyn Fn(&Parts) -> T + Send + Sync>;
pub(super) type Policy =
    Arc<dyn Fn(Arc<Parts>) -> BoxFuture<'static, Result<Plan, Rejection>> + Send + Sync>;

/// Picks a request's checks with no waiting. There may be none. `None` exempts it from all rules.
pub(crate) type Chooser =
    Arc<dyn Fn(&Parts) -> Result<Option<PendingDecision>, Rejection> + Send + Sync>;

/// What a [policy](crate::RedisRateLimitLayer::with_policy) chooses for one request: its checks, or
/// none. It is not a customer's subscription plan, though a policy often looks that up.
#[derive(Clone, Debug)]
pub struct Plan(Option<PendingDecision>);

impl Plan {
    /// Decides `checks` together. There are 1 to [`Rules::MAX`] of them, or the request gets a 500.
    pub fn check(checks: impl IntoIterator<Item = Check>) -> Self {
        Self(Some(checks.into_iter().take(Rules::MAX + 1).collect()))
    }

    /// Lets the request through uncounted.
    pub fn exempt() -> Self {
        Self(None)
    }
}

/// The layer's rules, each with its extractor and its cost.
#[derive(Clone)]
pub(super) struct Checks {
    chooser: Option<Chooser>,
    groups: Vec<Group>,
    /// The index of the first group that the next call of `set_cost` applies to.
    first_for_cost: usize,
}

#[derive(Clone)]
struct Group {
    /// `None` for the checks of a policy or a chooser.
    fixed: Option<(Rules, Arc<dyn KeyExtractor>)>,
    cost: Option<OfRequest<u64>>,
}

impl Checks {
    pub(super) fn fixed(rules: Rules, key: impl KeyExtractor) -> Self {
        Self {
            groups: vec![Group { fixed: Some((rules, Arc::new(key))), cost: None }],
            first_for_cost: 0,
            chooser: None,
        }
    }

    pub(super) fn chosen(chooser: Option<Chooser>) -> Self {
        Self { groups: vec![Group { fixed: None, cost: None }], first_for_cost: 0, chooser }
    }

    pub(super) fn add(&mut self, rules: Rules, key: impl KeyExtractor) -> Result<(), Error> {
        if self.groups.last().is_some_and(|group| group.cost.is_some()) {
            self.first_for_cost = self.groups.len();
        }
        self.groups.push(Group { fixed: Some((rules, Arc::new(key))), cost: None });
        let size = |group: &Group| group.fixed.as_ref().map_or(1, |(rules, _)| rules.len());
        Rules::check_count(self.groups.iter().map(size).sum())
    }

    /// Applies to the groups that were added since the last cost, or else replaces that cost.
    pub(super) fn set_cost(&mut self, cost: OfRequest<u64>) {
        for group in self.groups.iter_mut().skip(self.first_for_cost) {
            group.cost = Some(cost.clone());
        }
    }

    pub(super) fn rules(&self) -> impl Iterator<Item = &Rules> {
        self.groups.iter().flat_map(|group| &group.fixed).map(|(rules, _)| rules)
    }

    /// The checks of `request`, or `None` if it is exempt.
    pub(super) fn of(
        &self,
        request: &Parts,
        plan: Option<Plan>,
    ) -> Result<Option<PendingDecision>, Rejection> {
        let has_plan = plan.is_some();
        let mut pending = match plan {
            Some(Plan(None)) => return Ok(None),
            Some(Plan(Some(chosen))) => chosen,
            None => match self.chooser.as_ref().map(|choose| choose(request)).transpose()? {
                Some(None) => return Ok(None),
                Some(Some(chosen)) => chosen,
                None => Vec::with_capacity(self.rules().map(|rules| rules.len()).sum()).into(),
            },
        };
        for group in &self.groups {
            let first = if group.fixed.is_some() { pending.len() } else { 0 };
            if let Some((rules, extractor)) = &group.fixed {
                match extractor.extract(request) {
                    Ok(key) => rules.iter().for_each(|rule| pending.push(Check::new(rule, &key))),
                    // A shadow rule turns nobody away, not even for lack of a key.
                    Err(_) if rules.iter().all(|rule| rule.is_shadow()) => {}
                    Err(rejection) => return Err(rejection),
                }
            }
            if let Some(cost) = group.cost.as_ref().map(|cost| cost(request)) {
                for outcome in pending.outcomes_mut().iter_mut().skip(first) {
                    outcome.check.cost = cost;
                }
            }
        }
        if pending.len() == 0 && !has_plan {
            return Ok(None);
        }
        Rules::check_count(pending.len())?;
        pending.check_anchors()?;
        // A request is one request, however many of its rules share a counter. Only a policy that
        // lists one rule twice means to charge twice.
        pending.merge_shared_counters(|one, other| {
            if has_plan && one.rule == other.rule {
                one.cost.saturating_add(other.cost)
            } else {
                one.cost.max(other.cost)
            }
        });
        Ok(Some(pending))
    }
}
