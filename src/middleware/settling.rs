//! Holds a request's charges until its [`Ending`] says what they cost.

use std::{
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::Pin,
    sync::Arc,
    task::Context,
    time::Duration,
};

use http::{HeaderMap, StatusCode, header::CONTENT_LENGTH, response::Parts};
use tokio::{
    runtime::Handle,
    time::{Sleep, sleep},
};

use super::{
    config::Config,
    ending::{Cost, Ending, bare_head},
    headers::RealCosts,
};
use crate::{
    limiter::{Adjusting, Charge, Covered, Hold},
    model::{Check, Decision, RealCost},
};

/// The longest that the last bytes of a body are kept back for its trailers.
const TRAILERS_WAIT: Duration = Duration::from_secs(1);

/// The charges of an admitted request that may still change. Dropping it ends the request.
pub(super) struct Settling {
    open: Vec<OpenCharge>,
    config: Arc<Config>,
    head: Option<Parts>,
    trailers: Option<HeaderMap>,
    /// The service or its body has failed. It is also set while either runs, in case it panics.
    has_failed: bool,
    /// The length of the body, if that is known, and how much of it has come.
    length: Option<u64>,
    sent: u64,
    trailers_wait: Option<Pin<Box<Sleep>>>,
}

struct OpenCharge {
    check: Check,
    hold: Hold,
    /// The index of its outcome in the decision. `None` if an outer layer has made the charge.
    index: Option<usize>,
    /// Of the layers that would measure one charge, only the outermost does.
    measures: bool,
}

impl OpenCharge {
    fn new(check: Check, charge: &Arc<Charge>, index: Option<usize>) -> Self {
        let is_measured = matches!(
            check.rule.real_cost(),
            Some(RealCost::ResponseBytes | RealCost::Milliseconds)
        );
        Self {
            check,
            hold: charge.hold(),
            index,
            measures: is_measured && charge.claim_measuring(),
        }
    }

    fn is_measured_in(&self, unit: &RealCost) -> bool {
        self.measures && self.check.rule.real_cost() == Some(unit)
    }
}

impl Settling {
    /// `None` if no ending can change the charges. It is called just before the service.
    pub(super) fn start(
        config: &Arc<Config>,
        decision: Option<&Decision>,
        covered: Vec<Covered>,
    ) -> Option<Box<Self>> {
        let may_change =
            |check: &Check| check.rule.real_cost().is_some() || config.may_refund(&check.rule);
        let mut open = Vec::new();
        for (index, outcome) in decision.map_or(&[][..], Decision::outcomes).iter().enumerate() {
            if may_change(&outcome.check)
                && let Some(Some(charge)) = config.limiter.charges_of(decision?).get(index)
            {
                open.push(OpenCharge::new(outcome.check.clone(), charge, Some(index)));
            }
        }
        for (check, charge) in covered.into_iter().filter(|(check, _)| may_change(check)) {
            open.push(OpenCharge::new(check, &charge, None));
        }
        if open.is_empty() {
            return None;
        }
        let timed = open.iter().filter(|it| it.is_measured_in(&RealCost::Milliseconds));
        timed.for_each(|it| it.hold.start_timer());
        let config = config.clone();
        Some(Box::new(Self {
            open,
            config,
            head: None,
            trailers: None,
            has_failed: false,
            length: None,
            sent: 0,
            trailers_wait: None,
        }))
    }

    /// Runs a step of the service or its body, so that a panic in it counts as a failure.
    pub(super) fn watch<T>(settling: &mut Option<Box<Self>>, step: impl FnOnce() -> T) -> T {
        let Some(settling) = settling else { return step() };
        settling.has_failed = true;
        let output = step();
        settling.has_failed = false;
        output
    }

    /// Starts the settlements that the response's head decides, and gives what is left for the body.
    pub(super) fn at_head(
        mut self: Box<Self>,
        head: &Parts,
        is_upgrade: bool,
    ) -> (RealCosts, Vec<Adjusting>, Option<Box<Self>>) {
        let (costs, adjustments) =
            self.settle(if is_upgrade { Ending::Upgraded(head) } else { Ending::Head(head) });
        if self.open.is_empty() {
            return (costs, adjustments, None);
        }
        let length = head.headers.get(CONTENT_LENGTH);
        self.length = length.and_then(|it| it.to_str().ok()?.parse().ok());
        self.head = Some(head.clone());
        (costs, adjustments, Some(self))
    }

    /// Counts a part of the body, of which the body said that `size` was left. Returns whether a
    /// trailer is wanted after it, though the body has reached its length.
    pub(super) fn count_bytes(&mut self, bytes: u64, size: Option<u64>) -> bool {
        if self.length.is_none() && self.sent == 0 {
            self.length = size;
        }
        self.sent = self.sent.saturating_add(bytes);
        let measured = self.open.iter().filter(|it| it.is_measured_in(&RealCost::ResponseBytes));
        measured.for_each(|it| it.hold.measure(bytes));
        let is_reported =
            |it: &OpenCharge| matches!(it.check.rule.real_cost(), Some(RealCost::Header(_)));
        self.length == Some(self.sent) && self.open.iter().any(is_reported)
    }

    /// Whether the trailers have been waited for long enough. If not, `cx` is woken once they have.
    pub(super) fn gives_up_on_trailers(&mut self, cx: &mut Context<'_>) -> bool {
        let wait = || Box::pin(sleep(TRAILERS_WAIT));
        Handle::try_current().is_err()
            || self.trailers_wait.get_or_insert_with(wait).as_mut().poll(cx).is_ready()
    }

    /// Records how the request ended. Dropping `self` then settles the charges.
    pub(super) fn finish(mut self, trailers: Option<&HeaderMap>, has_failed: bool) {
        self.trailers = trailers.cloned();
        self.has_failed = has_failed;
    }

    fn settle(&mut self, ending: Ending<'_>) -> (RealCosts, Vec<Adjusting>) {
        let mut costs = RealCosts::new();
        let mut adjustments = Vec::new();
        let mut unreported = Vec::new();
        // The charges are taken out first, so that a condition which panics is not asked again in
        // `drop`.
        for open in std::mem::take(&mut self.open) {
            let Some(cost) = ending.cost(&open.check, &self.config) else {
                self.open.push(open);
                continue;
            };
            let charge = open.hold.charge();
            match cost {
                Cost::Free => {
                    costs.extend(open.index.map(|index| (index, 0)));
                    adjustments.extend(charge.waive());
                }
                Cost::Units(real) if charge.is_open() => {
                    costs.extend(open.index.map(|index| (index, real)));
                    adjustments.extend(charge.settle(real));
                }
                Cost::Measured if open.measures => open.hold.measure(0),
                Cost::Estimate if open.measures => open.hold.forget_measure(),
                Cost::Unreported if charge.is_open() => unreported.push(open.check.rule),
                Cost::Units(_) | Cost::Measured | Cost::Unreported | Cost::Estimate => {}
            }
            adjustments.extend(open.hold.release());
        }
        if !unreported.is_empty() && self.config.unreported_warnings.is_due() {
            for rule in unreported {
                let Some(RealCost::Header(header)) = rule.real_cost() else { continue };
                tracing::warn!(
                    rule = rule.name(),
                    header = &**header,
                    "a response gave no whole number as its real cost, so the estimate stands"
                );
            }
        }
        (costs, adjustments)
    }
}

impl Drop for Settling {
    fn drop(&mut self) {
        let trailers = self.trailers.take();
        let has_failed = self.has_failed;
        let mut head = self.head.take();
        if head.is_none() && has_failed {
            head = Some(bare_head(StatusCode::INTERNAL_SERVER_ERROR));
        }
        let over = |head| Ending::Over { head, trailers: trailers.as_ref(), has_failed };
        let ending = head.as_ref().map_or(Ending::Dropped, over);
        // This may run while the service's panic unwinds. A second, in a condition, would abort.
        drop(catch_unwind(AssertUnwindSafe(|| self.settle(ending))));
    }
}

impl fmt::Debug for Settling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settling").finish_non_exhaustive()
    }
}
