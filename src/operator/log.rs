//! Who changed what, when and why.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::SystemTime,
};

use serde_json::json;

use super::{Operator, control::time_at};
use crate::{model::Error, store::operator_data::Write};

const LOG: &str = "log";
const MAX_ENTRIES: usize = 1_000;
const MAX_TEXT: usize = 200;
const LIFETIME_MS: u64 = 366 * 86_400_000;

/// One change that an operator made.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogEntry {
    /// When.
    pub at: SystemTime,
    /// Who.
    pub actor: String,
    /// What, in words.
    pub change: String,
    /// Why.
    pub reason: String,
}

impl Operator {
    /// The last 1,000 changes, oldest first.
    pub async fn log(&self) -> Result<Vec<LogEntry>, Error> {
        let entry = |(member, at): (String, u64)| {
            let fields: Vec<String> = serde_json::from_str(&member).ok()?;
            let mut fields = fields.into_iter().skip(1);
            let (actor, change, reason) = (fields.next()?, fields.next()?, fields.next()?);
            Some(LogEntry { at: time_at(at), actor, change, reason })
        };
        Ok(self
            .operator_data()
            .read(LOG, 0, MAX_ENTRIES)
            .await?
            .into_iter()
            .filter_map(entry)
            .collect())
    }

    pub(super) fn check_texts(&self, reason: &str) -> Result<(), Error> {
        for (what, text) in [("reason", reason), ("actor's name", &self.actor)] {
            if text.len() > MAX_TEXT {
                let length = text.len();
                let fault = format_args!("the {what} has {MAX_TEXT} bytes at most, not {length}");
                return Err(Error::invalid(fault));
            }
        }
        Ok(())
    }

    pub(super) async fn write_log(
        &self,
        now: u64,
        change: &str,
        reason: &str,
    ) -> Result<(), Error> {
        // Keeps like entries apart, and those of one millisecond in order.
        static WRITTEN: AtomicU64 = AtomicU64::new(0);
        let id = format!("{now}-{:012}", WRITTEN.fetch_add(1, Ordering::Relaxed));
        let write = Write {
            set: LOG.to_owned(),
            entries: vec![(json!([id, self.actor, change, reason]).to_string(), now)],
            adds_up: false,
            keep: MAX_ENTRIES,
            lifetime_ms: LIFETIME_MS,
        };
        let written = self.operator_data().write(write).await;
        written.map_err(|error| error.about("the change was made, but not logged"))
    }
}
