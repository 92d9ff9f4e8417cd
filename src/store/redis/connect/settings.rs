//! What the limiter's builder tells the Redis store.

use std::{sync::Arc, time::Duration};

use super::credentials::Authenticator;
use crate::{
    clock::{Clock, TimeSource},
    store::ledger::Ledger,
};

/// How long a key outlives its use, so that a batch which is late still finds it.
pub(crate) const GRACE_MS: u64 = 1_000;

pub(crate) struct Settings {
    pub(crate) prefix: String,
    pub(crate) timeout: Duration,
    pub(crate) max_queue: usize,
    pub(crate) grace_ms: u64,
    pub(crate) clock: Clock,
    pub(crate) time_source: TimeSource,
    pub(crate) is_sharded: bool,
    pub(crate) authenticator: Option<Arc<Authenticator>>,
    pub(crate) ledger: Arc<Ledger>,
}
