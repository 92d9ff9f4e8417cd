//! The way of a decision: a lease, a known denial, the store, and failing that the outage policy.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures_util::{FutureExt, future::BoxFuture};
use smallvec::smallvec;
use tokio::{runtime::Handle, task::JoinHandle};

use super::{Backend, RateLimiter, denials::Ticket};
use crate::{
    Check, Decision, Error, ErrorKind, Source,
    check::Checks,
    store::{
        Action, Answer, Failure,
        redis::{Redis, Reply},
    },
};

/// A decision on its way. The common cases need no boxed future.
pub(crate) enum Deciding {
    Known(Decision),
    Asking(Reply, Action, Ticket),
    Running(BoxFuture<'static, Decision>),
}

impl Deciding {
    pub(crate) fn poll(&mut self, limiter: &RateLimiter, cx: &mut Context<'_>) -> Poll<Decision> {
        match self {
            Self::Known(decision) => Poll::Ready(decision.clone()),
            Self::Asking(reply, action, ticket) => {
                let decision = limiter.conclude(*action, ready!(Pin::new(reply).poll(cx)));
                limiter.remember(*action, &decision, *ticket);
                Poll::Ready(decision)
            }
            Self::Running(future) => future.poll_unpin(cx),
        }
    }
}

impl RateLimiter {
    pub(crate) fn start_charge(&self, checks: Checks) -> Deciding {
        if checks.iter().any(Check::takes_slot) {
            return self.detached(self.clone().take_slots(checks));
        }
        self.start(Action::Charge, checks)
    }

    pub(super) async fn finish(&self, mut deciding: Deciding) -> Decision {
        std::future::poll_fn(|cx| deciding.poll(self, cx)).await
    }

    pub(super) fn start(&self, action: Action, mut checks: Checks) -> Deciding {
        let redis = match &self.0.backend {
            Backend::Memory(memory) => {
                return Deciding::Known(self.conclude(action, Ok(memory.run(action, checks))));
            }
            Backend::Redis(redis) => redis,
        };
        let now_us = self.0.clock.now_us();
        if let Some(decision) = self.lease(action, &mut checks, now_us) {
            return Deciding::Known(decision);
        }
        let ticket = self.0.denials.ticket(&checks, now_us);
        if action == Action::Charge
            && let Some(denial) = self.0.denials.recall(&checks, ticket)
        {
            return Deciding::Known(denial);
        }
        self.ask(redis, action, checks, ticket)
    }

    fn ask(&self, redis: &Redis, action: Action, checks: Checks, ticket: Ticket) -> Deciding {
        if !redis.is_cluster() {
            return Deciding::Asking(redis.submit(action, checks), action, ticket);
        }
        let (limiter, has_turns) = (self.clone(), checks.len() > 1);
        let future = async move {
            let decision = limiter.decide_in_turn(action, checks).await;
            limiter.remember(action, &decision, ticket);
            decision
        };
        if has_turns { self.detached(future) } else { Deciding::Running(future.boxed()) }
    }

    pub(super) fn conclude(&self, action: Action, answer: Answer) -> Decision {
        match answer {
            Ok(outcomes) => Decision::new(outcomes, Source::Store, None),
            Err(failure) => self.0.fallback.decide(action, *failure),
        }
    }

    fn remember(&self, action: Action, decision: &Decision, ticket: Ticket) {
        if action == Action::Charge && !decision.is_allowed() {
            self.0.denials.remember(decision, ticket, self.0.clock.now_us());
        }
    }

    /// Serves a lone check of a leased rule from memory, and keeps its lease stocked.
    fn lease(&self, action: Action, checks: &mut Checks, now_us: u64) -> Option<Decision> {
        let [check] = checks.as_slice() else { return None };
        if action != Action::Charge || !check.rule.is_leased() {
            return None;
        }
        let (permit, wanted) = self.0.leases.take(check, now_us);
        if let Some(size) = wanted {
            let (limiter, block) = (self.clone(), check.clone().with_cost(size));
            spawn(async move {
                let sent_us = limiter.0.clock.now_us();
                let answer = limiter
                    .send(Action::Charge, smallvec![block.clone()], limiter.deadline())
                    .await;
                limiter.0.leases.stock(
                    &block,
                    answer.as_ref().ok().and_then(|all| all.first()),
                    sent_us,
                );
            });
        }
        let outcome = permit?.into_outcome(checks.pop()?);
        Some(Decision::new([outcome].into(), Source::Store, None))
    }

    /// Runs a decision of several steps to its end, even if the caller leaves.
    fn detached(&self, future: impl Future<Output = Decision> + Send + 'static) -> Deciding {
        let (limiter, task) = (self.clone(), spawn(future));
        Deciding::Running(Box::pin(async move {
            if let Some(task) = task
                && let Ok(decision) = task.await
            {
                return decision;
            }
            let error = Error::new(ErrorKind::Connection, "no tokio runtime is running to decide");
            limiter.conclude(Action::Charge, Failure::answer(error, Checks::new()))
        }))
    }
}

/// `tokio::spawn`, without its panic when there is no runtime.
pub(super) fn spawn<F>(future: F) -> Option<JoinHandle<F::Output>>
where
    F: Future<Output: Send> + Send + 'static,
{
    Handle::try_current().ok().map(|runtime| runtime.spawn(future))
}
