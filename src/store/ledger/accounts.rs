//! One shard of the ledger's accounts. When it is full, it forgets those that matter least.

use std::cmp::Reverse;

use foldhash::HashMap;

use super::{account::Account, outbox::Outbox};
use crate::model::Algorithm;

/// Accounts are found by their counter's hash. Two counters with one 64-bit hash would share an
/// account. The hash is seeded per process, and among 100,000 the odds are under one in a billion.
pub(super) struct Accounts {
    all: HashMap<u64, Account>,
    /// The accounts with something in their outbox.
    owing: HashMap<u64, Option<Parked>>,
    /// For the accounts that owe nothing. Local limiting can make half as many more owe.
    capacity: usize,
}

/// What a round needs in order to pass over an account that it could not send. Looking at each
/// of them ten times a second would take a core, just when the application is short of them.
#[derive(Clone, Copy)]
pub(super) struct Parked {
    pub(super) hash_slot: u16,
    pub(super) has_only_charges: bool,
    /// By this time, its outbox has to be tidied.
    pub(super) until: u64,
}

impl Accounts {
    pub(super) fn new(capacity: usize) -> Self {
        Self { all: HashMap::default(), owing: HashMap::default(), capacity }
    }

    /// The account for `hash`, which is opened if there is none.
    pub(super) fn open(&mut self, hash: u64, algorithm: Algorithm) -> &mut Account {
        self.all.entry(hash).or_insert_with(|| Account::new(algorithm))
    }

    /// Drops the least important quarter of the accounts that owe nothing, if they fill the shard.
    /// Over many new accounts, that costs a constant time for each.
    pub(super) fn trim(&mut self, now: u64) {
        if self.all.len() - self.owing.len() <= self.capacity {
            return;
        }
        // Refilling the map leaves no tombstones, which would make it grow.
        let ranked = |(hash, account): (u64, Account)| {
            (Reverse((account.outbox().is_some(), account.importance(now))), hash, account)
        };
        let mut accounts: Vec<_> = self.all.drain().map(ranked).collect();
        let kept = self.owing.len() + (self.capacity * 3).div_ceil(4);
        accounts.select_nth_unstable_by_key(kept, |(rank, ..)| *rank);
        self.all.extend(accounts.into_iter().take(kept).map(|(_, hash, account)| (hash, account)));
    }

    /// The accounts whose outboxes must go so that another can owe: none, or the least important.
    pub(super) fn in_the_way_of(&self, hash: u64, now: u64) -> Vec<u64> {
        let most = self.capacity.div_ceil(2);
        if self.owing.len() < most || self.owing.contains_key(&hash) {
            return Vec::new();
        }
        let rank = |hash: &u64| {
            let account = self.all.get(hash)?;
            let is_sending = account.outbox().is_some_and(Outbox::is_sending);
            (!is_sending).then(|| (account.importance(now), *hash))
        };
        let mut ranked: Vec<_> = self.owing.keys().filter_map(rank).collect();
        let count = most.div_ceil(4);
        if count < ranked.len() {
            ranked.select_nth_unstable(count);
        }
        ranked.into_iter().take(count).map(|(_, hash)| hash).collect()
    }

    /// Runs `change` on an account that is open. Also returns by how much its outbox has grown.
    pub(super) fn change<T>(
        &mut self,
        hash: u64,
        change: impl FnOnce(&mut Account) -> T,
    ) -> Option<(T, isize)> {
        let account = self.all.get_mut(&hash)?;
        let length = |account: &Account| account.outbox().map_or(0, Outbox::len) as isize;
        let before = length(account);
        let result = change(account);
        account.drop_empty_outbox();
        let after = length(account);
        match account.outbox() {
            Some(outbox) => {
                if let Some(parked) = self.owing.entry(hash).or_default() {
                    parked.has_only_charges = parked.has_only_charges && outbox.has_only_charges();
                    let newest = outbox.iter().next_back();
                    parked.until = newest.map_or(0, |newest| newest.expires).min(parked.until);
                }
            }
            None if before > 0 => drop(self.owing.remove(&hash)),
            None => {}
        }
        Some((result, after - before))
    }

    pub(super) fn close_if_settled(&mut self, hash: u64) {
        if !self.owing.contains_key(&hash) {
            self.all.remove(&hash);
        }
    }

    /// Parks an account that owes, until the first of its adjustments expires, or `latest`.
    pub(super) fn park(&mut self, hash: u64, hash_slot: u16, latest: u64) {
        let Some(outbox) = self.outbox(hash) else { return };
        let until = outbox.iter().map(|adjustment| adjustment.expires).fold(latest, u64::min);
        let parked = Parked { hash_slot, has_only_charges: outbox.has_only_charges(), until };
        self.owing.insert(hash, Some(parked));
    }

    pub(super) fn owing(&self) -> impl Iterator<Item = (u64, Option<Parked>)> {
        self.owing.iter().map(|(hash, parked)| (*hash, *parked))
    }

    pub(super) fn outbox(&self, hash: u64) -> Option<&Outbox> {
        self.all.get(&hash)?.outbox()
    }

    pub(super) fn shift(&mut self, offset: i64, now: u64) {
        let shifted = |(hash, account): (u64, Account)| Some((hash, account.shifted(offset, now)?));
        self.all = self.all.drain().filter_map(shifted).collect();
        self.owing.values_mut().for_each(|parked| *parked = None);
    }
}
