//! One caller's state under one rule. Each branch mirrors the algorithm's file in `lua/`.

use std::collections::HashMap;

use super::log::Log;
use crate::{
    Algorithm, Quota,
    outcome::Receipt,
    store::{
        judge::Reading,
        terms::Terms,
        usage::{Usage, times},
    },
};

/// Debt stops here.
const MAX_USAGE: u64 = 2 * Quota::MAX_COUNT;

pub(super) struct Counter {
    state: State,
    blocked_until: u64,
    locked_until: u64,
}

enum State {
    /// A window or bucket, as of its last change.
    Totals(Usage),
    Log(Log),
    /// When each slot lapses. None does before `earliest`.
    Slots {
        lapses: HashMap<u64, u64>,
        earliest: u64,
    },
}

impl Counter {
    pub(super) fn new(algorithm: Algorithm) -> Self {
        let state = match algorithm {
            Algorithm::FixedWindow => State::Totals(Usage::FixedWindow { used: 0, ends: 0 }),
            Algorithm::SlidingWindow => {
                State::Totals(Usage::SlidingWindow { number: 0, current: 0, previous: 0 })
            }
            Algorithm::TokenBucket | Algorithm::LeakyBucket => {
                State::Totals(Usage::Bucket { at: 0, level: 0, count: 0 })
            }
            Algorithm::SlidingLog => State::Log(Log::default()),
            Algorithm::Concurrency => State::Slots { lapses: HashMap::new(), earliest: 0 },
        };
        Self { state, blocked_until: 0, locked_until: 0 }
    }

    pub(super) fn read(&mut self, terms: Terms, now: u64) -> Reading {
        let locked_until = terms.lockout.map_or(0, |_| self.blocked_until.max(self.locked_until));
        Reading { terms, usage: self.usage(&terms, now), locked_until }
    }

    pub(super) fn spend(&mut self, terms: &Terms, now: u64) {
        let mut usage = self.usage(terms, now);
        let amount = terms.cost.min(MAX_USAGE.saturating_sub(usage.used(terms, now)));
        if amount == 0 {
            return;
        }
        usage.add(terms, now, amount);
        match &mut self.state {
            State::Totals(totals) => *totals = usage,
            State::Log(log) => log.add(now, amount),
            State::Slots { lapses, .. } => drop(lapses.insert(terms.slot, now + terms.period)),
        }
        if let Some(lockout) = terms.lockout
            && self.locked_until <= now
            && usage.used(terms, now) >= terms.capacity
        {
            self.locked_until = now + lockout;
        }
    }

    pub(super) fn refund(&mut self, terms: &Terms, now: u64, receipt: Receipt) {
        let usage = self.usage(terms, now);
        match &mut self.state {
            State::Totals(totals) => *totals = refunded(usage, terms, receipt).unwrap_or(*totals),
            State::Log(log) if receipt.at + terms.period > now => {
                log.refund(receipt.at, terms.cost)
            }
            State::Log(_) => {}
            State::Slots { lapses, .. } => drop(lapses.remove(&terms.slot)),
        }
        if terms
            .lockout
            .is_some_and(|lockout| receipt.at + terms.period + lockout > self.locked_until)
        {
            self.locked_until = 0;
        }
    }

    pub(super) fn block(&mut self, until: u64) {
        self.blocked_until = self.blocked_until.max(until);
    }

    fn usage(&mut self, terms: &Terms, now: u64) -> Usage {
        match &mut self.state {
            State::Totals(totals) => aged(*totals, terms, now),
            State::Log(log) => log.usage(terms, now),
            State::Slots { lapses, earliest } => {
                if *earliest <= now {
                    lapses.retain(|_, lapses| *lapses > now);
                    *earliest = lapses.values().copied().min().unwrap_or(now + terms.period);
                }
                Usage::Slots { used: lapses.len() as u64 }
            }
        }
    }
}

/// What has become of `usage` by `now`.
fn aged(usage: Usage, terms: &Terms, now: u64) -> Usage {
    match usage {
        Usage::FixedWindow { ends, .. } if ends <= now => {
            Usage::FixedWindow { used: 0, ends: terms.window_end(now) }
        }
        Usage::SlidingWindow { number, current, .. } if number < now / terms.period => {
            let previous = if number + 1 == now / terms.period { current } else { 0 };
            Usage::SlidingWindow { number: now / terms.period, current: 0, previous }
        }
        Usage::Bucket { at, level, count } => {
            let count = count.max(terms.count);
            let level = level.saturating_sub(times(now.saturating_sub(at), count));
            Usage::Bucket { at: now, level, count }
        }
        _ => usage,
    }
}

/// `usage` without the refunded cost, or `None` if nothing of the charge is left to give back.
fn refunded(mut usage: Usage, terms: &Terms, receipt: Receipt) -> Option<Usage> {
    let window = receipt.at / terms.period;
    let spent = match &mut usage {
        Usage::FixedWindow { used, ends } if *ends == terms.window_end(receipt.at) => used,
        Usage::SlidingWindow { number, current, .. } if *number == window => current,
        Usage::SlidingWindow { number, previous, .. } if *number == window + 1 => previous,
        Usage::Bucket { at, level, count } => {
            let left = receipt.level.saturating_sub(times(at.saturating_sub(receipt.at), *count));
            if left == 0 || (terms.algorithm == Algorithm::LeakyBucket && left != *level) {
                return None;
            }
            *level = level.saturating_sub(left.min(times(terms.cost, terms.period)));
            *count = terms.count;
            return Some(usage);
        }
        _ => return None,
    };
    *spent = spent.saturating_sub(terms.cost);
    Some(usage)
}
