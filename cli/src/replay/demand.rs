//! Matches each request against the rules, and counts what it asks of them, whether or not it gets it.

use std::{
    hash::BuildHasher,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, anyhow, ensure};
use foldhash::{HashMap, quality::RandomState};
use futures_util::FutureExt;
use http::request::Parts;
use jiff::tz::TimeZone;
use tower_redis_rate_limit::{
    Algorithm, Check, RateLimiter, Rule, Rules, TestClock,
    rule_file::{Match, Need, RuleFile, final_cost},
};

use super::{
    engine::{Arrival, Batch},
    peaks::Peaks,
    reader::{Entry, parse_time},
    requests::Supplied,
    rules::{ANCHOR, RuleFacts},
};

/// A caller counts once for each rule that it meets.
const MAX_CALLERS: usize = 10_000_000;

pub(super) struct Demand<'a> {
    file: RuleFile,
    pub(super) rules: Vec<RuleDemand<'a>>,
    /// The index of each rule that is replayed.
    by_name: HashMap<&'a str, usize>,
    calendar: Calendar,
    zone: Option<&'a TimeZone>,
    hasher: RandomState,
    callers: usize,
    /// Requests that get 400, for lack of a key or because they meet too many rules.
    pub(super) rejected: u64,
}

pub(super) struct RuleDemand<'a> {
    pub(super) facts: &'a RuleFacts,
    pub(super) requests: u64,
    pub(super) without_key: u64,
    /// The number of each caller, by the hash of its key. As bytes, the hash needs no padding.
    pub(super) callers: HashMap<[u8; 8], u32>,
    /// One for each of the rule's plans that has a limit.
    pub(super) plans: Vec<Peaks>,
}

/// An empty limiter, which knows where months and days in a time zone end.
struct Calendar {
    clock: TestClock,
    limiter: RateLimiter,
}

impl<'a> Demand<'a> {
    pub(super) fn new(
        file: RuleFile,
        facts: &'a [RuleFacts],
        zone: Option<&'a TimeZone>,
    ) -> Result<Self> {
        let clock = TestClock::new(UNIX_EPOCH);
        let of_rule = |facts: &'a RuleFacts| {
            let mut rules: Vec<&Rule> = facts.description.plans.iter().map(|(_, it)| it).collect();
            rules.sort_by_key(|rule| (rule.quota().count(), rule.quota().to_string()));
            rules.dedup();
            let peaks = |rule: &Rule| Peaks::new(rule.clone(), facts.description.has_lockout);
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
                .filter(|(_, rule)| rule.is_replayed())
                .map(|(index, rule)| (rule.description.name.as_str(), index))
                .collect(),
            file,
            calendar: Calendar { clock, limiter },
            zone,
            hasher: RandomState::default(),
            callers: 0,
            rejected: 0,
        })
    }

    /// Adds the checks that the layer would make to `batch`.
    pub(super) fn add(&mut self, request: &Parts, entry: &Entry, batch: &mut Batch) -> Result<()> {
        let mut matches = self.file.explain(request).matches;
        matches.retain(|it| self.by_name.contains_key(it.name.as_str()));
        let enforced =
            || matches.iter().filter(|it| it.rule.as_ref().is_some_and(|rule| !rule.is_shadow()));
        let is_rejected = enforced().any(|it| it.key.is_err()) || enforced().count() > Rules::MAX;
        let mut room_for_shadows = Rules::MAX.saturating_sub(enforced().count());
        self.rejected += u64::from(is_rejected);

        let mut arrival = Arrival { time_us: entry.time, check_count: 0, held: None };
        for matched in matches {
            let Match { name, rule, key, cost, .. } = &matched;
            let index = *self.by_name.get(name.as_str()).context("a rule has gone")?;
            let demand = &mut self.rules[index];
            demand.requests += 1;
            demand.without_key += u64::from(key.is_err() && rule.is_some());
            let Ok(key) = key else { continue };
            let next = demand.callers.len() as u32;
            let hash = self.hasher.hash_one(key).to_ne_bytes();
            let caller = *demand.callers.entry(hash).or_insert(next);
            self.callers += usize::from(caller == next);
            ensure!(
                self.callers <= MAX_CALLERS,
                "the log has over 10 million callers, counting each once for each rule; replay a shorter log or fewer rules"
            );

            let has_room =
                |it: &Check| !is_rejected && (!it.rule().is_shadow() || room_for_shadows > 0);
            let Some(check) = matched.check().filter(has_room) else { continue };
            room_for_shadows -= usize::from(check.rule().is_shadow());
            let (facts, quota) = (demand.facts, check.rule().quota());
            let is_anchored = facts.needs(&Need::Anchor);
            let check = match Supplied::get(request, ANCHOR).filter(|_| is_anchored) {
                Some(text) => check.with_anchor(anchor(text, self.zone)?),
                None => check,
            };
            let figure =
                facts.real_cost.as_ref().and_then(|it| Supplied::get(request, it)?.parse().ok());
            let final_cost = final_cost(&check, entry.status, figure);

            // A caller with a count of its own goes with a plan of the same period.
            let likeness = |it: &&mut Peaks| {
                (it.rule.quota() == quota, it.rule.quota().period() == quota.period())
            };
            let peaks = demand.plans.iter_mut().max_by_key(likeness).context("a plan has gone")?;
            let has_moved = is_anchored || entry.time / 1_000 >= peaks.window_end;
            match quota.algorithm() {
                Algorithm::FixedWindow if has_moved => {
                    peaks.window_end = self.calendar.window_end(check.clone(), entry.time)?
                }
                Algorithm::Concurrency => {
                    arrival.held = Some(Duration::from_millis(entry.held_ms.into()))
                }
                _ => {}
            }
            peaks.add(caller, *cost, final_cost, entry);
            batch.checks.push(check);
            batch.endings.push((index, final_cost));
            arrival.check_count += 1;
        }
        batch.requests.extend((arrival.check_count > 0).then_some(arrival));
        Ok(())
    }
}

fn anchor(text: &str, zone: Option<&TimeZone>) -> Result<SystemTime> {
    let micros =
        parse_time(text, zone, 0).map_err(|cause| anyhow!("the anchor {text:?}: {cause}"))?;
    Ok(UNIX_EPOCH + Duration::from_micros(micros))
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
