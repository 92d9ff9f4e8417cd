//! Where operator controls join the way down.

use std::sync::{Arc, Weak};

use crate::{
    clock::Clock,
    model::{Decision, PendingDecision, Rule},
    store::operator_data::{OperatorData, StoreFuture},
};

/// Gives the rules that a layer has at this moment.
pub(crate) type RuleList = dyn Fn() -> Vec<Rule> + Send + Sync;
pub(crate) type StartControls = fn(Arc<dyn OperatorData>, Clock) -> Arc<dyn Controls>;

pub(crate) trait Controls: Send + Sync {
    /// Applies overrides to the checks, and gives whether their caller is banned.
    fn apply(&self, pending: &mut PendingDecision) -> bool;

    /// For a caller who has no check to apply a ban to.
    #[cfg(feature = "rule-file")]
    fn bans(&self, key: &crate::model::Key) -> bool;

    /// Counts a decision towards the top callers.
    fn count(&self, decision: &Decision);

    /// Publishes these rules, used or not, for as long as the list lives.
    fn list(&self, rules: Weak<RuleList>);

    /// Takes in the bans and overrides that have changed.
    fn catch_up(&self) -> StoreFuture<'_, ()>;

    /// Publishes the rules, and the counts since the last time.
    fn publish(&self) -> StoreFuture<'_, ()>;
}
