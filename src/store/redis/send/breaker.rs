//! A node's circuit breaker: open from a failure until a probe in the background succeeds.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{
    exchange::{Exchange, Interruption},
    job::{Job, runtime_ended},
    node::Node,
};
use crate::{
    model::{Check, Error, Key, Quota, Rule},
    store::{
        Action,
        redis::{
            connect::server::not_a_cluster,
            deadline::{RunningClock, within},
        },
    },
    tasks, telemetry,
};

const PROBE_PAUSE: Duration = Duration::from_millis(200);
/// A probe may take longer to connect than a check may: nobody is waiting for it.
const PROBE_CONNECT_TIMEOUT: Duration = Duration::from_millis(1_500);

impl Node {
    /// Opens the breaker. `tag` is a key that this node holds, for the probe to write near.
    pub(crate) fn trip(self: &Arc<Self>, error: &Error, tag: Key) {
        telemetry::failed(error);
        self.server.discard_connections();
        if self.set_outage(Some(error.clone())) {
            tracing::warn!(node = self.name, cause = %error, "Redis is unavailable; the outage policy applies");
            telemetry::breaker(&self.name, true);
            tasks::spawn_in_background(probe_until_back(Arc::downgrade(self), tag));
        }
    }

    /// Runs the script with a write, since a server that is full or demoted still answers `PING`.
    ///
    /// It waits `connect_timeout` for a connection, or the deadline if that is longer.
    pub(crate) async fn probe(
        self: Arc<Self>,
        tag: Key,
        connect_timeout: Duration,
    ) -> Result<(), Error> {
        let timeout = self.server.settings.timeout;
        let connection = self.connection(&tasks::callers_runtime().ok_or_else(runtime_ended)?);
        let connect_timeout = connect_timeout.max(timeout);
        within(connect_timeout, connection.get())
            .await
            .ok_or_else(|| connection.explain_silence(connect_timeout))??;

        // A shadow rule's counters are apart from those of every enforced rule.
        let check = Check::new(Rule::new("probe", Quota::per_second(1)).shadow(), tag);
        // Learning the time and loading the script can each take a round trip of their own.
        let (job, _reply) = Job::new(Action::Debit, check.into(), connect_timeout.min(3 * timeout));
        let clock = Mutex::new(RunningClock::new(timeout));
        let beat = || clock.lock().beat(Instant::now());
        let mut exchange = Exchange::new(&self.server, &connection, vec![job], &beat);
        match exchange.run().await {
            Err(Interruption::Passing(error) | Interruption::Outage(error)) => Err(error),
            Ok(()) if self.topology.is_none() && !exchange.detours.is_empty() => {
                Err(not_a_cluster())
            }
            Ok(()) => exchange.faults.pop().map_or(Ok(()), Err),
        }
    }
}

async fn probe_until_back(node: Weak<Node>, tag: Key) {
    while let Some(node) = node.upgrade() {
        if let Some(topology) = node.topology.as_ref().and_then(Weak::upgrade) {
            // The node's hash slots may have gone to another. If so, this node is dropped.
            tasks::spawn(topology.refresh());
        }
        let Err(error) = node.clone().probe(tag.clone(), PROBE_CONNECT_TIMEOUT).await else {
            tracing::info!(node = node.name, "Redis is back; limits are shared again");
            telemetry::breaker(&node.name, false);
            node.set_outage(None);
            return;
        };
        tracing::debug!(node = node.name, cause = %error, "Redis is still unavailable");
        node.server.discard_connections();
        node.set_outage(Some(error));
        drop(node);
        sleep(PROBE_PAUSE).await;
    }
}

/// A node that has left the Cluster is no longer an outage.
impl Drop for Node {
    fn drop(&mut self) {
        if self.is_down() {
            telemetry::breaker(&self.name, false);
        }
    }
}
