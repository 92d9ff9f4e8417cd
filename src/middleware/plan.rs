//! From a request's head to its checks.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::request::Parts;

use crate::{Check, Rejection, Rules, draft::Draft, key::KeyExtractor};

pub(super) type OfRequest<T> = Arc<dyn Fn(&Parts) -> T + Send + Sync>;
pub(super) type Policy =
    Arc<dyn Fn(Arc<Parts>) -> BoxFuture<'static, Result<Plan, Rejection>> + Send + Sync>;

/// What a [policy](crate::RedisRateLimitLayer::with_policy) chooses for one request.
#[derive(Clone, Debug)]
pub struct Plan(Option<Vec<Check>>);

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

/// Rules that share an extractor and a cost.
#[derive(Clone)]
pub(super) struct Group {
    /// `None` for the policy's checks.
    pub(super) fixed: Option<(Rules, Arc<dyn KeyExtractor>)>,
    pub(super) cost: Option<OfRequest<u64>>,
}

/// The checks of `request`, or `None` if `plan` exempts it.
pub(super) fn draft(
    groups: &[Group],
    request: &Parts,
    plan: Option<Plan>,
) -> Result<Option<Draft>, Rejection> {
    let mut draft = match plan {
        Some(Plan(None)) => return Ok(None),
        Some(Plan(Some(chosen))) => Draft::from_iter(chosen),
        None => Draft::new(),
    };
    for group in groups {
        let mut first = 0;
        if let Some((rules, extractor)) = &group.fixed {
            first = draft.len();
            match extractor.extract(request) {
                Ok(key) => rules.iter().for_each(|rule| draft.push(Check::new(rule, &key))),
                // A shadow rule turns nobody away, not even for lack of a key.
                Err(_) if rules.iter().all(|rule| rule.is_shadow()) => {}
                Err(rejection) => return Err(rejection),
            }
        }
        if let Some(cost) = group.cost.as_ref().map(|cost| cost(request)) {
            draft.checks_mut().skip(first).for_each(|check| check.cost = cost);
        }
    }
    match draft.len() {
        0 if groups.iter().all(|group| group.fixed.is_some()) => Ok(None),
        _ => draft.combine().map(Some).map_err(Rejection::internal),
    }
}
