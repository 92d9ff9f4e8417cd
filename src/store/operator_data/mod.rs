//! The operators' data: controls, published rules, top callers and the log. No request waits for it.

pub(crate) mod memory;
mod redis;

use std::time::Duration;

use futures_util::future::BoxFuture;

use crate::model::{Check, Error, Outcome};

/// The most bans and overrides that can be in force together.
pub(crate) const MAX_CONTROLS: usize = 200_000;
/// The least time for which a lifted control is remembered.
pub(super) const LIFTED_MEMORY_MS: u64 = 86_400_000;
/// The set with the latest record of each control, scored by a number that rises with each change.
pub(crate) const CONTROLS: &str = "controls";

pub(crate) type StoreFuture<'a, T> = BoxFuture<'a, Result<T, Error>>;
/// Members of a sorted set, with their scores.
pub(crate) type ScoredMembers = Vec<(String, u64)>;

/// Named, sorted sets that expire, and what else an operator asks of a store.
pub(crate) trait OperatorData: Send + Sync {
    /// The time that the limits run on, in milliseconds since the Unix epoch.
    fn now(&self) -> StoreFuture<'_, u64>;

    /// The first `most` entries with a score of `lowest` or more, lowest first.
    fn read<'a>(&'a self, set: &'a str, lowest: u64, most: usize)
    -> StoreFuture<'a, ScoredMembers>;

    fn write(&self, write: Write) -> StoreFuture<'_, ()>;

    /// Replaces a control's record in [`CONTROLS`]. Gives whether it was in force before.
    fn change(&self, change: Change) -> StoreFuture<'_, bool>;

    /// Makes the change only if the store has no record of the control. Gives whether it did.
    fn restore(&self, change: Change) -> StoreFuture<'_, bool>;

    /// How a counter stands at `now`. Unlike a peek, it needs no more than read access.
    fn look(&self, check: Check, now: u64) -> StoreFuture<'_, Outcome>;

    /// Each server that holds counters.
    fn servers(&self) -> StoreFuture<'_, Vec<ServerFacts>>;
}

pub(crate) struct Write {
    pub(crate) set: String,
    pub(crate) entries: ScoredMembers,
    /// Whether a score adds to the member's old one, or replaces it.
    pub(crate) adds_up: bool,
    /// Only this many members stay: those with the highest scores.
    pub(crate) keep: usize,
    pub(crate) lifetime_ms: u64,
}

pub(crate) struct Change {
    pub(crate) now: u64,
    pub(crate) name: String,
    pub(crate) record: String,
    /// 0 lifts the control.
    pub(crate) ends: u64,
}

pub(crate) struct ServerFacts {
    pub(crate) name: String,
    pub(crate) round_trip: Result<Duration, Error>,
    /// `None` if the server does not say, as a proxy does not.
    pub(crate) info: Option<::redis::InfoDict>,
    /// The server's clock less this machine's.
    pub(crate) clock_offset_ms: Option<i64>,
    /// Whether the keys of different callers can be on different shards.
    pub(crate) is_sharded: bool,
}

pub(super) fn too_many_controls() -> Error {
    Error::invalid(format_args!(
        "{MAX_CONTROLS} bans and overrides are in force, which is the most; lift some, or ban a range in place of its addresses"
    ))
}
