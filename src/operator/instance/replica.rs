//! Notices that Redis has lost data, and gives it back the controls that this instance holds.
//!
//! Otherwise running instances would enforce bans that no operator can see, and new ones would not.

use foldhash::HashMap;
use futures_util::future::try_join_all;
use parking_lot::Mutex;

use crate::operator::{Control, control::read_changes};
use crate::{
    model::Error,
    store::operator_data::{OperatorData, Write},
};

/// A canary that has expired passes for a loss, which costs one reading of the controls.
const CANARY_LIFETIME_MS: u64 = 300_000;
const RESTORED_AT_ONCE: usize = 100;

/// A key that only this instance writes. If the key is missing, or older than our last write, Redis
/// has lost data.
pub(super) struct Canary {
    set: String,
    /// 0 until it has been written.
    written_at: u64,
}

impl Canary {
    pub(super) fn new() -> Self {
        Self { set: format!("instance:{:016x}", rand::random::<u64>()), written_at: 0 }
    }

    pub(super) async fn is_lost(&self, operator_data: &dyn OperatorData) -> Result<bool, Error> {
        Ok(self.written_at > 0
            && operator_data.read(&self.set, self.written_at, 1).await?.is_empty())
    }

    pub(super) async fn write(
        &mut self,
        operator_data: &dyn OperatorData,
        now: u64,
    ) -> Result<(), Error> {
        let write = Write {
            set: self.set.clone(),
            entries: vec![("published".to_owned(), now)],
            adds_up: false,
            keep: 1,
            lifetime_ms: CANARY_LIFETIME_MS,
        };
        operator_data.write(write).await?;
        self.written_at = now;
        Ok(())
    }
}

/// The latest record of each control, by its name, with the order in which they were read.
#[derive(Default)]
pub(super) struct Backup(Mutex<Records>);

#[derive(Default)]
struct Records {
    by_name: HashMap<String, (u64, Control)>,
    read: u64,
}

impl Backup {
    pub(super) fn keep(&self, controls: Vec<Control>) {
        let mut records = self.0.lock();
        for control in controls {
            records.read += 1;
            let place = records.read;
            records.by_name.insert(control.name(), (place, control));
        }
    }

    pub(super) fn drop_ended(&self, now: u64) {
        self.0.lock().by_name.retain(|_, (_, control)| control.ends_ms() > now);
    }

    /// Writes each control of which the store has no record, oldest first.
    pub(super) async fn restore(
        &self,
        operator_data: &dyn OperatorData,
        now: u64,
    ) -> Result<(), Error> {
        self.drop_ended(now);
        let mut missing = self.0.lock().by_name.clone();
        if missing.is_empty() {
            return Ok(());
        }
        let strike_off = |page: Vec<Control>| {
            for control in page {
                missing.remove(&control.name());
            }
        };
        read_changes(operator_data, &mut 0, strike_off).await?;
        let mut missing: Vec<(u64, Control)> = missing.into_values().collect();
        missing.sort_unstable_by_key(|(place, _)| *place);

        let mut restored = 0;
        for some in missing.chunks(RESTORED_AT_ONCE) {
            let writing =
                some.iter().map(|(_, control)| operator_data.restore(control.to_change(now)));
            restored += try_join_all(writing).await?.into_iter().filter(|is_new| *is_new).count();
        }
        if restored > 0 {
            tracing::warn!(restored, "Redis had lost bans or overrides; they are written again");
        }
        Ok(())
    }
}
