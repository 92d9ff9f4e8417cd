//! The methods of [`RateLimiter`] that only the Tower layer and the rules file call.

use std::{
    ops::ControlFlow,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::{
    StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use tokio::sync::watch;

use super::{charge::Charge, rate_limiter::RateLimiter, stacking::Covered, waiting};
use crate::{
    controls::Ruling,
    model::{Check, Decision, MadeByLayer, Request},
    store::Action,
};

/// A decision that the layer has to wait for.
pub(crate) struct Deciding {
    pub(crate) future: BoxFuture<'static, Decision>,
    /// Present if the request may have to wait for its turn.
    is_waiting: Option<Arc<AtomicBool>>,
    /// Yields at each change of the operator controls, so that the layer can look for a new ban.
    /// Only a request that may wait has it.
    pub(crate) changes: Option<BoxStream<'static, ()>>,
}

impl Deciding {
    /// Whether the request waits for its turn, rather than for the store to answer.
    pub(crate) fn is_waiting(&self) -> bool {
        self.is_waiting.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed))
    }
}

impl RateLimiter {
    /// Charges as [`waiting::acquire`] does. A decision that is known at once needs no future, which
    /// keeps a flood of denials cheap.
    pub(crate) fn admit(
        &self,
        mut request: Request,
        max_wait: Option<Duration>,
    ) -> ControlFlow<Decision, Deciding> {
        let may_wait =
            max_wait.is_some() || request.iter().any(|it| it.queues() || it.takes_slot());
        if !may_wait
            && let Some(decision) = self.0.decider.decide_at_once(Action::Charge, &mut request)
        {
            self.0.report(&decision);
            return ControlFlow::Break(decision);
        }
        let is_waiting = may_wait.then(Arc::<AtomicBool>::default);
        let changes = match self.controls() {
            Some(controls) if may_wait => Some(into_stream(controls.changes())),
            _ => None,
        };
        let parts = self.0.clone();
        let flag = is_waiting.clone();
        let future = Box::pin(async move {
            let decision = match flag {
                None => parts.decider.ask_store(Action::Charge, request).await,
                Some(flag) => {
                    let on_wait = || flag.store(true, Ordering::Relaxed);
                    Box::pin(waiting::acquire(&parts.decider, request, max_wait, on_wait)).await
                }
            };
            parts.report(&decision);
            decision
        });
        ControlFlow::Continue(Deciding { future, is_waiting, changes })
    }

    pub(crate) fn is_off(&self) -> bool {
        self.0.decider.is_off
    }

    /// The decision, if the caller is banned.
    pub(crate) fn ban_of<'a>(&self, checks: impl Iterator<Item = &'a Check>) -> Option<Decision> {
        if self.is_off() {
            return None;
        }
        let controls = self.controls()?;
        let mut request: Request = checks.cloned().collect();
        if request.is_empty() || controls.apply(&mut request) != Ruling::Ban {
            return None;
        }
        let ban = request.ban();
        self.0.report(&ban);
        Some(ban)
    }

    /// Takes out of `request` what the layers outside have charged for it.
    pub(crate) fn remove_covered(&self, outer: &Decision, request: &mut Request) -> Vec<Covered> {
        self.0.decider.remove_covered(outer, request)
    }

    /// Records that a layer of this limiter made `decision`, inside the layer that made `outer`.
    pub(crate) fn link(&self, decision: &Decision, outer: Option<Decision>) {
        let is_inner = outer.is_some();
        decision.set_layer(MadeByLayer { decider: self.0.decider.clone(), outer });
        if is_inner {
            // An outer layer that settles a shared counter must find this one's part in its charge.
            self.charges_of(decision);
        }
    }

    /// The charge of each outcome, or `None` for an outcome that spent no units.
    pub(crate) fn charges_of<'a>(&self, decision: &'a Decision) -> &'a [Option<Arc<Charge>>] {
        self.0.decider.charges_of(decision)
    }

    /// As `peek_all`, but it reads the usage even of a caller who is banned or exempt, and fails if the
    /// store does.
    #[cfg(feature = "rule-file")]
    pub(crate) async fn usage(
        &self,
        checks: &[Check],
    ) -> Result<Vec<crate::Outcome>, crate::Error> {
        use crate::model::{Denial, Wait};

        if let Some(first_read) = self.controls().and_then(|it| it.first_read()) {
            first_read.await;
        }
        let mut controlled: Request = checks.iter().cloned().collect();
        let is_banned = self.0.decider.apply_controls(&mut controlled) == Ruling::Ban;
        let with_own_count = |(check, controlled): (&Check, &Check)| {
            let rule = check.rule.overridden(controlled.rule.quota().count())?;
            Ok(Check { rule, ..check.clone() })
        };
        let request = checks.iter().zip(controlled.iter()).map(with_own_count);
        let request = request.collect::<Result<_, crate::Error>>()?;
        let read = self.0.decider.store.submit(Action::Peek, request).await;
        let mut outcomes = read.map_err(|failure| failure.error)?;
        for (outcome, check) in outcomes.iter_mut().zip(controlled.iter()) {
            if is_banned {
                outcome.denial = Denial::Banned;
                outcome.wait = Wait::Forever;
            } else if check.rule.relief().is_some() {
                outcome.wait = Wait::None;
            }
        }
        Ok(outcomes)
    }

    #[cfg(feature = "rule-file")]
    pub(crate) fn shared_controls(&self) -> Option<&Arc<crate::controls::Controls>> {
        self.0.decider.controls.as_ref()
    }

    #[cfg(feature = "rule-file")]
    pub(crate) fn list_file(&self, file: std::sync::Weak<dyn super::ListedFile>) {
        self.0.decider.listing.add_file(file);
    }
}

fn into_stream(changes: watch::Receiver<()>) -> BoxStream<'static, ()> {
    let next = async |mut changes: watch::Receiver<()>| {
        changes.changed().await.ok()?;
        Some(((), changes))
    };
    stream::unfold(changes, next).fuse().boxed()
}
