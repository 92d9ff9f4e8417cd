//! What instances tell operators of their rules, and of the plan and anchor of each caller.

use std::{
    collections::BTreeMap, hash::BuildHasher, num::NonZeroUsize, sync::Weak, time::Duration,
};

use lru::LruCache;
use serde_json::{Value, json};

use crate::{
    limiter::RuleList,
    model::{Check, Error, HASHER, Key, Quota, Rule},
    store::operator_data::{OperatorData, Write},
};

const RULES: &str = "rules";
const MAX_RULES: usize = 4_096;
/// A quota for each customer must not crowd out the other rules.
const MAX_QUOTAS_OF_A_RULE: usize = 16;
/// A rule that nobody has published for this long has no running instance.
const RULE_LIFETIME_MS: u64 = 30_000;
const HOUR_MS: u64 = 3_600_000;
const MAX_NOTES_AT_ONCE: usize = 500;
const REMEMBERED_NOTES: NonZeroUsize = NonZeroUsize::MIN.saturating_add(50_000);

/// One instance's account of what it has to publish.
pub(super) struct Publisher {
    lists: Vec<Weak<RuleList>>,
    /// Each rule with the time of its last use, by its counter.
    used: BTreeMap<String, Vec<(Rule, u64)>>,
    listed: Vec<Rule>,
    /// The hash of a caller's last note and when it was written, by the caller's counter.
    noted: LruCache<u64, (u64, u64)>,
}

impl Publisher {
    pub(super) fn new() -> Self {
        let noted = LruCache::sparse(REMEMBERED_NOTES);
        Self { lists: Vec::new(), used: BTreeMap::new(), listed: Vec::new(), noted }
    }

    pub(super) fn add_list(&mut self, list: Weak<RuleList>) {
        self.lists.retain(|list| list.strong_count() > 0);
        self.lists.push(list);
    }

    /// What to write, given the checks that were seen since the last time.
    pub(super) fn writes(&mut self, seen: &[Check], now: u64) -> Vec<Write> {
        seen.iter().for_each(|check| self.mark_used(check.rule.without_override(), now));
        let listed: Vec<Rule> =
            self.lists.iter().filter_map(Weak::upgrade).flat_map(|list| list()).collect();
        for gone in self.listed.iter().filter(|rule| !listed.contains(rule)) {
            let quotas = self.used.get_mut(&**gone.counter());
            quotas.into_iter().for_each(|quotas| quotas.retain(|(rule, _)| rule != gone));
        }
        listed.iter().for_each(|rule| self.mark_used(rule, now));
        self.listed = listed;
        self.used.retain(|_, quotas| {
            quotas.retain(|(_, used)| used + HOUR_MS > now);
            !quotas.is_empty()
        });

        let rules = self.used.values().flatten();
        let rules = Write {
            set: RULES.to_owned(),
            entries: rules.map(|(rule, _)| (describe(rule).to_string(), now)).collect(),
            adds_up: false,
            keep: MAX_RULES,
            lifetime_ms: HOUR_MS,
        };
        let notes = seen.iter().filter_map(|check| self.note(check, now));
        notes.take(MAX_NOTES_AT_ONCE).chain([rules]).collect()
    }

    /// Has each caller noted again with its next request.
    pub(super) fn forget_notes(&mut self) {
        self.noted.clear();
    }

    fn mark_used(&mut self, rule: &Rule, now: u64) {
        if !self.used.contains_key(&**rule.counter()) && self.used.len() < MAX_RULES {
            self.used.insert(rule.counter().to_string(), Vec::new());
        }
        let Some(quotas) = self.used.get_mut(&**rule.counter()) else { return };
        match quotas.iter().position(|(known, _)| known == rule) {
            Some(index) => quotas[index].1 = now,
            None if quotas.len() < MAX_QUOTAS_OF_A_RULE => quotas.push((rule.clone(), now)),
            None => {}
        }
    }

    /// The caller's quota and anchor, if the list of rules does not tell them and they are news.
    fn note(&mut self, check: &Check, now: u64) -> Option<Write> {
        let rule = check.rule.without_override();
        if check.anchor.is_none() && self.used.get(&**rule.counter())?.len() == 1 {
            return None;
        }
        let member = json!([describe(rule), check.anchor]).to_string();
        let hash = HASHER.hash_one(&member);
        let last = self.noted.get(&check.counter_hash);
        if last.is_some_and(|(last, at)| *last == hash && at + HOUR_MS > now) {
            return None;
        }
        self.noted.put(check.counter_hash, (hash, now));
        Some(Write {
            set: note_set(rule, &check.key),
            entries: vec![(member, now)],
            adds_up: false,
            keep: 1,
            lifetime_ms: rule.quota().period_ms() * 11 / 10 + 2 * HOUR_MS,
        })
    }
}

fn note_set(rule: &Rule, key: &Key) -> String {
    format!("caller:{}:{key}", rule.counter())
}

fn describe(rule: &Rule) -> Value {
    let name = rule.is_named().then(|| rule.name());
    let lockout = rule.lockout().millis();
    json!([name, rule.quota().to_string(), rule.is_shadow(), lockout, rule.zone_name()])
}

/// `None` for a rule that needs a feature, or a later release, that this build lacks.
fn described(fields: &Value) -> Option<Rule> {
    let quota: Quota = fields[1].as_str()?.parse().ok()?;
    let mut rule = fields[0].as_str().map_or_else(|| quota.into(), |name| Rule::new(name, quota));
    if fields[2].as_bool()? {
        rule = rule.shadow();
    }
    rule = match fields[3].as_u64() {
        None => rule,
        Some(0) => rule.blockable().ok()?,
        Some(millis) => rule.with_lockout(Duration::from_millis(millis)).ok()?,
    };
    match fields[4].as_str() {
        None => Some(rule),
        #[cfg(feature = "calendar")]
        Some(zone) => rule.in_time_zone(zone).ok(),
        #[cfg(not(feature = "calendar"))]
        Some(_) => None,
    }
}

/// By name, with the quotas of one counter next to each other.
pub(super) async fn rules(operator_data: &dyn OperatorData) -> Result<Vec<Rule>, Error> {
    let since = operator_data.now().await?.saturating_sub(RULE_LIFETIME_MS);
    let entries = operator_data.read(RULES, since, MAX_RULES).await?;
    let read = |(member, _): &(String, u64)| described(&serde_json::from_str(member).ok()?);
    let mut rules: Vec<Rule> = entries.iter().filter_map(read).collect();
    rules
        .sort_by_key(|rule| (rule.name().to_owned(), rule.counter().clone(), rule.quota().count()));
    Ok(rules)
}

/// The check that an instance last noted for `key` on the counter of `rule`.
pub(super) async fn noted_check(
    operator_data: &dyn OperatorData,
    rule: &Rule,
    key: &Key,
) -> Result<Option<Check>, Error> {
    let read = |(member, _): (String, u64)| {
        let fields: Value = serde_json::from_str(&member).ok()?;
        Some(Check { anchor: fields[1].as_i64(), ..Check::new(described(&fields[0])?, key) })
    };
    Ok(operator_data.read(&note_set(rule, key), 0, 1).await?.pop().and_then(read))
}
