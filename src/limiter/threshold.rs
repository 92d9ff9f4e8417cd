//! Tells when a caller's real usage has reached a share of its quota.
//!
//! A rule's own counter holds estimates too, so two fixed windows stand beside it: one sums what
//! meters have settled, and one with a count of 1 picks the instance that tells.

use std::sync::Arc;

use super::decider::Decider;
use crate::{
    model::{Check, Outcome, Quota},
    store::Action,
    tasks,
};

pub(super) struct Threshold {
    pub(super) percent: u32,
    pub(super) tell: Box<dyn FnOnce(u64) + Send>,
}

impl Decider {
    /// Adds the cost of `settled` to its caller's real usage, and tells of each new threshold.
    pub(super) fn report_thresholds(self: &Arc<Self>, thresholds: Vec<Threshold>, settled: Check) {
        let real = companion(&settled, "real", Quota::MAX_COUNT);
        drop(self.adjust(Action::Debit, real.clone().with_cost(settled.cost)));

        let decider = self.clone();
        tasks::spawn_anywhere(async move {
            let Some(usage) = decider.ask_store_directly(Action::Peek, real).await else { return };
            let count = u128::from(settled.rule.quota().count());
            for Threshold { percent, tell } in thresholds {
                if u128::from(usage.used) * 100 < count * u128::from(percent) {
                    continue;
                }
                let told = companion(&settled, &format!("told{percent}"), 1);
                let told = decider.ask_store_directly(Action::Charge, told).await;
                if told.is_some_and(|told| told.is_allowed()) {
                    tell(usage.used);
                }
            }
        });
    }

    /// With no controls and no outage policy. `None` if the store fails.
    async fn ask_store_directly(&self, action: Action, check: Check) -> Option<Outcome> {
        let answer = match self.store.submit(action, check.into()).await {
            Ok(answer) => answer,
            // If Redis has run a charge that timed out, no other instance will tell.
            Err(mut failure) => failure.late.pop()?.await.0.ok()?,
        };
        answer.first().cloned()
    }
}

fn companion(check: &Check, suffix: &str, count: u64) -> Check {
    Check { anchor: check.anchor, ..Check::new(check.rule.companion(suffix, count), &check.key) }
}
