//! A decision on a Cluster, where one script can touch only one slot.

use futures_util::future::join_all;
use tokio::time::timeout_at;

use super::RateLimiter;
use crate::{
    Algorithm, Check, Decision, Outcome, Source,
    check::Checks,
    store::{Action, redis::slot},
};

impl RateLimiter {
    /// Charges slot after slot. Once one denies, the earlier ones are refunded and the later ones
    /// only read. A slot whose shard is down gets the outage policy, and the others stay exact.
    pub(super) async fn decide_in_turn(&self, mut action: Action, checks: Checks) -> Decision {
        let deadline = self.deadline();
        if checks.len() == 1 {
            return self.conclude(action, self.send(action, checks, deadline).await);
        }
        let (mut outcomes, mut source, mut cause) = (Vec::<Outcome>::new(), Source::Store, None);
        for turn in turns(&checks) {
            let is_shadow = turn.iter().all(|check| check.rule.is_shadow());
            let answer = self.send(action, turn, deadline).await;
            if is_shadow {
                outcomes.extend(answer.unwrap_or_default());
                continue;
            }
            let part = self.conclude(action, answer);
            if part.source() != Source::Store {
                (source, cause) = (part.source(), part.cause().cloned());
            }
            if action == Action::Charge && !part.is_allowed() {
                action = Action::Peek;
                let refunds = outcomes.iter_mut().filter_map(|outcome| self.take_back(outcome));
                // The refunds are queued, so they go ahead even if the deadline passes.
                let _ = timeout_at(deadline, join_all(refunds)).await;
            }
            outcomes.extend_from_slice(part.outcomes());
        }
        outcomes.sort_by_key(|outcome| checks.iter().position(|check| *check == outcome.check));
        Decision::new(outcomes.into(), source, cause)
    }

    fn take_back(&self, outcome: &mut Outcome) -> Option<impl Future<Output: Send> + Send + use<>> {
        let receipt = outcome.receipt.take()?;
        let cost = if outcome.check.takes_slot() { 1 } else { outcome.check.cost };
        (outcome.remaining, outcome.delay_ms) = (outcome.remaining + cost, 0);
        Some(self.adjust(Action::Refund(receipt), outcome.check.clone(), receipt.is_local))
    }
}

/// The checks by slot. Leaky buckets, whose places cannot always be given back, come late, and
/// slots with only shadow rules come last.
fn turns(checks: &[Check]) -> Vec<Checks> {
    let mut turns: Vec<Checks> = Vec::new();
    for check in checks {
        match turns.iter_mut().find(|turn| slot(&turn[0]) == slot(check)) {
            Some(turn) => turn.push(check.clone()),
            None => turns.push([check.clone()].into()),
        }
    }
    turns.sort_by_key(|turn| {
        let is_leaky = |check: &Check| check.rule.quota().algorithm() == Algorithm::LeakyBucket;
        (turn.iter().all(|check| check.rule.is_shadow()), turn.iter().any(is_leaky))
    });
    turns
}
