//! How much each caller asks of each rule, whether or not it would get it.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    hash::BuildHasher,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use foldhash::{HashMap, quality::RandomState};
use futures_util::FutureExt;
use http::request::Parts;
use tower_redis_rate_limit::{
    Algorithm, Check, RateLimiter, Rule, TestClock,
    key::Global,
    rule_file::{Match, RuleFile},
};

use super::{
    entry::Entry,
    rules::{RuleFacts, anchor_of},
};

/// A caller counts once for each rule that it meets.
const MAX_CALLERS: usize = 10_000_000;

pub(super) struct Demand<'a> {
    file: RuleFile,
    pub(super) rules: Vec<RuleDemand<'a>>,
    by_name: HashMap<&'a str, usize>,
    calendar: Calendar,
    hasher: RandomState,
    callers: usize,
    /// Requests that get 400, for lack of a key.
    pub(super) rejected: u64,
}

pub(super) struct RuleDemand<'a> {
    pub(super) facts: &'a RuleFacts,
    pub(super) requests: u64,
    pub(super) without_key: u64,
    /// The number of each caller, by the hash of its key.
    pub(super) callers: HashMap<u64, u32>,
    /// One for each of the rule's plans that has a limit.
    pub(super) plans: Vec<Peaks>,
}

/// Each caller's highest usage under one quota, if nothing were ever denied.
pub(super) struct Peaks {
    pub(super) rule: Rule,
    /// By the caller's number.
    usage: Vec<Usage>,
    /// When each amount stops counting, and whose it is. Windows need none.
    endings: BinaryHeap<Reverse<(u64, u32, u32)>>,
    /// The end of the present fixed window, in milliseconds.
    window_end: u64,
}

#[derive(Clone, Copy, Default)]
struct Usage {
    /// One more than the peak, or 0 for a caller of another plan.
    above_peak: u64,
    current: u64,
    previous: u32,
    /// Tells one window from the next.
    window: u32,
}

/// An empty limiter, which knows where months and days in a time zone end.
struct Calendar {
    clock: TestClock,
    limiter: RateLimiter,
}

impl<'a> Demand<'a> {
    pub(super) fn new(file: RuleFile, facts: &'a [RuleFacts]) -> Result<Self> {
        let (all, clock) = (file.rules(), TestClock::new(UNIX_EPOCH));
        let of_rule = |facts: &'a RuleFacts| {
            let mut rules: Vec<&Rule> =
                all.iter().filter(|rule| rule.name() == facts.name).collect();
            rules.sort_by_key(|rule| (rule.quota().count(), rule.quota().to_string()));
            rules.dedup();
            let peaks = |rule: &Rule| Peaks {
                rule: rule.clone(),
                usage: Vec::new(),
                endings: BinaryHeap::new(),
                window_end: 0,
            };
            RuleDemand {
                facts,
                requests: 0,
                without_key: 0,
                callers: HashMap::default(),
                plans: rules.into_iter().map(peaks).collect(),
            }
        };
        let limiter = RateLimiter::builder().test_clock(&clock).connect_lazy("memory://")?;
        Ok(Self {
            rules: facts.iter().map(of_rule).collect(),
            by_name: facts
                .iter()
                .enumerate()
                .map(|(index, rule)| (rule.name.as_str(), index))
                .collect(),
            file,
            calendar: Calendar { clock, limiter },
            hasher: RandomState::default(),
            callers: 0,
            rejected: 0,
        })
    }

    pub(super) fn add(&mut self, request: &Parts, entry: &Entry) -> Result<()> {
        let matches = self.file.explain(request).matches;
        let is_rejected = matches
            .iter()
            .any(|it| it.key.is_err() && it.rule.as_ref().is_some_and(|rule| !rule.is_shadow()));
        self.rejected += u64::from(is_rejected);

        for Match { name, rule, key, cost, .. } in matches {
            let demand =
                &mut self.rules[*self.by_name.get(name.as_str()).context("a rule has gone")?];
            if !demand.facts.lacks.is_empty() {
                continue;
            }
            demand.requests += 1;
            demand.without_key += u64::from(key.is_err() && rule.is_some());
            let Ok(key) = key else { continue };
            let next = demand.callers.len() as u32;
            let caller = *demand.callers.entry(self.hasher.hash_one(key)).or_insert(next);
            self.callers += usize::from(caller == next);
            ensure!(
                self.callers <= MAX_CALLERS,
                "the log has over 10 million callers, counting each once for each rule; replay a shorter log or fewer rules"
            );

            let Some(rule) = rule.filter(|_| !is_rejected) else { continue };
            // A caller with a count of its own goes with a plan of the same period.
            let likeness = |it: &&mut Peaks| {
                (it.rule.quota() == rule.quota(), it.rule.quota().period() == rule.quota().period())
            };
            let Some(peaks) = demand.plans.iter_mut().max_by_key(likeness) else { continue };
            if rule.quota().algorithm() == Algorithm::FixedWindow
                && (demand.facts.anchor.is_some() || entry.time / 1_000 >= peaks.window_end)
            {
                let anchor =
                    demand.facts.anchor.as_ref().and_then(|header| anchor_of(request, header));
                let check = anchor.into_iter().fold(Check::new(rule, Global), Check::with_anchor);
                peaks.window_end = self.calendar.window_end(check, entry.time)?;
            }
            peaks.add(caller, cost, demand.facts.final_cost(cost, request, entry.status), entry);
        }
        Ok(())
    }
}

impl Peaks {
    /// A request needs room for its `cost`, and leaves its `final_cost` behind.
    fn add(&mut self, caller: u32, cost: u64, final_cost: u64, entry: &Entry) {
        let (quota, now) = (self.rule.quota(), entry.time / 1_000);
        let period = quota.period().as_millis() as u64;
        while let Some(&Reverse((_, whose, amount))) =
            self.endings.peek().filter(|first| first.0.0 <= now)
        {
            self.usage[whose as usize].current -= u64::from(amount);
            self.endings.pop();
        }
        self.usage.resize(self.usage.len().max(caller as usize + 1), Usage::default());
        let usage = &mut self.usage[caller as usize];

        let mut end_at = |time: u64, amount: u64| {
            let amount = u32::try_from(amount).unwrap_or(u32::MAX);
            self.endings.extend((amount > 0).then_some(Reverse((time, caller, amount))));
            u64::from(amount)
        };
        let (needed, added) = match quota.algorithm() {
            Algorithm::FixedWindow => {
                usage.enter(self.window_end as u32);
                (cost, final_cost)
            }
            Algorithm::SlidingWindow => {
                usage.enter((now / period) as u32);
                let overlap = u128::from(usage.previous) * u128::from(period - now % period);
                (cost.saturating_add(overlap.div_ceil(period.into()) as u64), final_cost)
            }
            Algorithm::Concurrency => (1, end_at(now + u64::from(entry.duration_ms), 1)),
            _ => (cost, end_at(now + period, final_cost)),
        };
        usage.above_peak =
            usage.above_peak.max(usage.current.saturating_add(needed).saturating_add(1));
        usage.current = usage.current.saturating_add(added);
    }

    /// Lowest first.
    pub(super) fn sorted(&self) -> Vec<u64> {
        let mut peaks: Vec<u64> =
            self.usage.iter().filter_map(|it| it.above_peak.checked_sub(1)).collect();
        peaks.sort_unstable();
        peaks
    }
}

impl Usage {
    fn enter(&mut self, window: u32) {
        if window != self.window {
            let is_next = window == self.window.wrapping_add(1);
            self.previous =
                if is_next { u32::try_from(self.current).unwrap_or(u32::MAX) } else { 0 };
            (self.current, self.window) = (0, window);
        }
    }
}

impl Calendar {
    fn window_end(&self, check: Check, time_us: u64) -> Result<u64> {
        self.clock.set(UNIX_EPOCH + Duration::from_micros(time_us));
        let peeked = self
            .limiter
            .peek_all([check])
            .now_or_never()
            .context("memory:// answers at once")??;
        Ok(time_us / 1_000
            + peeked.outcomes().first().map_or(0, |it| it.reset_after().as_millis() as u64))
    }
}
