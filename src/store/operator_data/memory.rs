//! The [`OperatorData`] of `memory://`: the twin of `lua/set_write.lua` and `lua/control_change.lua`.

use std::{
    collections::{BTreeMap, HashMap},
    future::ready,
    sync::Arc,
};

use futures_util::FutureExt;
use parking_lot::Mutex;

use super::{
    CONTROLS, Change, MAX_CONTROLS, OperatorData, ScoredMembers, ServerFacts, StoreFuture, Write,
    too_many_controls,
};
use crate::{
    clock::Clock,
    model::{Check, Outcome},
    store::{Action, CounterStore},
};

const SWEEP_PAUSE_MS: u64 = 1_000;

pub(crate) struct MemoryOperatorData {
    counters: Arc<dyn CounterStore>,
    clock: Clock,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    sets: HashMap<String, Set>,
    /// Each control's latest record, by the number of its change.
    records: BTreeMap<u64, String>,
    /// The number and the end of each control that has not been lifted.
    in_force: HashMap<String, (u64, u64)>,
    latest_number: u64,
    next_sweep: u64,
}

#[derive(Default)]
struct Set {
    scores: HashMap<String, u64>,
    expires: u64,
}

impl MemoryOperatorData {
    pub(crate) fn new(counters: Arc<dyn CounterStore>, clock: Clock) -> Self {
        Self { counters, clock, state: Mutex::default() }
    }
}

impl Set {
    fn sorted(&self) -> ScoredMembers {
        let mut entries: ScoredMembers = self.scores.clone().into_iter().collect();
        entries.sort_by(|one, other| (one.1, &one.0).cmp(&(other.1, &other.0)));
        entries
    }
}

impl State {
    fn sweep(&mut self, now: u64) {
        if now < self.next_sweep {
            return;
        }
        self.next_sweep = now + SWEEP_PAUSE_MS;
        self.sets.retain(|_, set| set.expires > now);
        for (_, (number, _)) in self.in_force.extract_if(|_, (_, ends)| *ends <= now) {
            self.records.remove(&number);
        }
    }

    fn change(&mut self, Change { now, name, record, ends }: Change) -> Option<bool> {
        self.sweep(now);
        let old = self.in_force.remove(&name);
        if ends > 0 && old.is_none() && self.in_force.len() >= MAX_CONTROLS {
            return None;
        }
        if let Some((number, _)) = old {
            self.records.remove(&number);
        }
        self.latest_number += 1;
        self.records.insert(self.latest_number, record);
        // The one reader is this process, so a lifted control need not be remembered for long.
        let (name, ends) = match ends {
            0 => (self.latest_number.to_string(), now + 60 * SWEEP_PAUSE_MS),
            _ => (name, ends),
        };
        self.in_force.insert(name, (self.latest_number, ends));
        Some(old.is_some_and(|(_, ends)| ends > now))
    }
}

impl OperatorData for MemoryOperatorData {
    fn now(&self) -> StoreFuture<'_, u64> {
        ready(Ok(self.clock.now_ms())).boxed()
    }

    fn read<'a>(
        &'a self,
        set: &'a str,
        lowest: u64,
        most: usize,
    ) -> StoreFuture<'a, ScoredMembers> {
        let (state, now) = (self.state.lock(), self.clock.now_ms());
        let entries = if set == CONTROLS {
            let records = state.records.range(lowest..).take(most);
            records.map(|(number, record)| (record.clone(), *number)).collect()
        } else {
            let live = state.sets.get(set).filter(|set| set.expires > now);
            let entries = live.into_iter().flat_map(Set::sorted);
            entries.filter(|(_, score)| *score >= lowest).take(most).collect()
        };
        ready(Ok(entries)).boxed()
    }

    fn write(&self, write: Write) -> StoreFuture<'_, ()> {
        let (mut state, now) = (self.state.lock(), self.clock.now_ms());
        state.sweep(now);
        let set = state.sets.entry(write.set).or_default();
        for (member, score) in write.entries {
            let stored = set.scores.entry(member).or_default();
            *stored = if write.adds_up { *stored + score } else { score };
        }
        if set.scores.len() > write.keep {
            set.scores = set.sorted().into_iter().rev().take(write.keep).collect();
        }
        set.expires = now + write.lifetime_ms;
        ready(Ok(())).boxed()
    }

    fn change(&self, change: Change) -> StoreFuture<'_, bool> {
        ready(self.state.lock().change(change).ok_or_else(too_many_controls)).boxed()
    }

    /// Memory loses nothing.
    fn restore(&self, _: Change) -> StoreFuture<'_, bool> {
        ready(Ok(false)).boxed()
    }

    fn look(&self, check: Check, _: u64) -> StoreFuture<'_, Outcome> {
        Box::pin(async move {
            let answer = self.counters.submit(Action::Peek, check.clone().into()).await;
            let mut pending = answer.map_err(|failure| failure.error)?;
            Ok(pending.outcomes_mut().pop().unwrap_or_else(|| Outcome::blank(check)))
        })
    }

    fn servers(&self) -> StoreFuture<'_, Vec<ServerFacts>> {
        ready(Ok(Vec::new())).boxed()
    }
}
