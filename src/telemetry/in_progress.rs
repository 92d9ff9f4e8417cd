//! The callers who are waiting and the slots that are held, over all limiters of the process.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Instant,
};

use metrics::{Histogram, gauge, histogram};
use parking_lot::Mutex;

use super::decisions::label;
use crate::model::Rule;

static WAITING: AtomicUsize = AtomicUsize::new(0);
/// By the rule's label.
static SLOTS: Mutex<BTreeMap<Arc<str>, usize>> = Mutex::new(BTreeMap::new());

/// Counts one caller as waiting until it is dropped.
pub(crate) struct Waiting(Instant);

impl Waiting {
    pub(crate) fn start() -> Self {
        WAITING.fetch_add(1, Ordering::Relaxed);
        report_waiting();
        Self(Instant::now())
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        WAITING.fetch_sub(1, Ordering::Relaxed);
        report_waiting();
        wait_seconds().record(self.0.elapsed());
    }
}

pub(crate) fn slots_changed(rule: &Rule, growth: isize) {
    let label = label(rule);
    let mut slots = SLOTS.lock();
    let held = slots.entry(label.clone()).or_default();
    *held = held.saturating_add_signed(growth);
    report_slots(label, *held);
}

pub(super) fn wait_seconds() -> Histogram {
    histogram!("rate_limit_wait_seconds")
}

pub(super) fn report() {
    report_waiting();
    SLOTS.lock().iter().for_each(|(label, held)| report_slots(label.clone(), *held));
}

fn report_waiting() {
    gauge!("rate_limit_waiting").set(WAITING.load(Ordering::Relaxed) as f64);
}

fn report_slots(label: Arc<str>, held: usize) {
    gauge!("rate_limit_slots_held", "rule" => label).set(held as f64);
}
