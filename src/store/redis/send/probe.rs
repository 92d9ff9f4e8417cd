//! Tests whether a server can count, by running the script with a write. A `PING` would not do,
//! since a server that is full or demoted still answers it.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    exchange::{Detour, Exchange, Host, Interruption},
    job::Job,
    turns::Turn,
};
use crate::{
    model::{Check, Error, Key, Quota, Rule},
    store::{
        Action,
        redis::{
            connect::{connection::Connection, server::Server, timing::Patience},
            deadline::{RunningClock, within},
            errors::not_a_cluster,
        },
    },
};

/// Writes to a counter on the shard of `probe_key`, and gives the time that the last call took.
///
/// It waits `connect_timeout` for a connection, or the checks' timeout if that is longer.
pub(super) async fn probe(
    server: &Server,
    connection: &Arc<Connection>,
    probe_key: Key,
    connect_timeout: Duration,
) -> Result<Duration, Error> {
    let timeout = server.settings.timeout;
    let connect_timeout = connect_timeout.max(timeout);
    within(connect_timeout, connection.get())
        .await
        .ok_or_else(|| connection.explain_silence(connect_timeout))??;

    // A shadow rule's counters are apart from those of every enforced rule.
    let check = Check::new(Rule::new("probe", Quota::per_second(1)).shadow(), probe_key);
    // Learning the time and loading the script can each take a round trip of their own.
    let (job, _reply) = Job::new(Action::Debit, check.into(), connect_timeout.min(3 * timeout));
    let clock = Mutex::new(RunningClock::new(timeout));
    let mut exchange =
        Exchange::new(server, connection, Turn::default(), vec![job], Patience::Full, &clock);
    match exchange.run().await {
        Err(
            Interruption::Transient(error)
            | Interruption::Outage(error)
            | Interruption::StaleConnection(error),
        ) => Err(error),
        Ok(()) if !server.is_cluster_node && !exchange.detours.is_empty() => Err(not_a_cluster()),
        Ok(()) => exchange.job_errors.pop().map_or(Ok(exchange.round_trip), Err),
    }
}

impl Host for Mutex<RunningClock> {
    fn beat(&self) -> Duration {
        self.lock().beat(Instant::now())
    }

    fn open_breaker(&self, _: &Error) -> bool {
        false
    }

    /// A probe has one job, and looks at what became of it afterwards.
    fn take_over(&self, _: &mut Vec<(Job, Detour)>, _: &mut Vec<Job>) {}
}
