//! Counts in Redis.
//!
//! A [`job`] waits in the [`lane`] of its server, is merged into a [`call`], written as a
//! [`command`], sent by the [`server`] over its [`link`], and answered from the [`reply`].

mod breaker;
mod call;
mod cluster;
mod command;
mod errors;
mod job;
mod lane;
mod link;
mod names;
mod reply;
mod script;
mod server;
mod target;
#[cfg(feature = "tls")]
mod tls;

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::time::Instant;

use self::{cluster::Cluster, job::Job, lane::Lane, server::Server};
pub(crate) use self::{
    cluster::slot,
    errors::timed_out,
    job::Reply,
    target::{Target, Tls},
};
use super::Action;
use crate::{Error, Key, TimeSource, clock::Clock, draft::Draft, telemetry};

/// How long a key outlives its use, so that a call which is late still finds it.
pub(crate) const GRACE_MS: u64 = 1_000;
/// How long `connect` waits for a connection.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Settings {
    pub(crate) prefix: String,
    pub(crate) timeout: Duration,
    pub(crate) max_queue: usize,
    pub(crate) grace_ms: u64,
    pub(crate) clock: Clock,
    pub(crate) time_source: TimeSource,
}

pub(crate) struct Redis(Servers);

enum Servers {
    One(Arc<Lane>),
    Cluster(Arc<Cluster>),
}

impl Redis {
    pub(crate) fn new(target: Target, settings: Settings) -> Self {
        let settings = Arc::new(settings);
        Self(match target {
            Target::One { node, connector } => {
                Servers::One(Lane::new(node, Server::new(settings, connector), None))
            }
            Target::Cluster(seeds) => Servers::Cluster(Cluster::new(settings, seeds)),
        })
    }

    /// On a Cluster, the checks of one job must share a [`slot`], and since a job can be passed
    /// from lane to lane, the caller has to keep its deadline.
    pub(crate) fn is_cluster(&self) -> bool {
        matches!(self.0, Servers::Cluster(_))
    }

    /// Queues the job at once, before the reply is polled.
    pub(crate) fn submit(&self, action: Action, draft: Draft, now: Instant) -> Reply {
        let (job, reply) = Job::new(action, draft, now);
        match &self.0 {
            Servers::One(lane) => lane.submit(job),
            Servers::Cluster(cluster) => cluster.submit(job),
        }
        reply
    }

    /// Connects and runs the script. On a Cluster it is enough that one primary does.
    pub(crate) async fn verify(&self) -> Result<(), Error> {
        let lanes = match &self.0 {
            Servers::One(lane) => vec![lane.clone()],
            Servers::Cluster(cluster) => cluster.discover(CONNECT_TIMEOUT).await?,
        };
        let probe = async |lane: &Arc<Lane>| {
            let result = lane.probe(Key::everyone(), CONNECT_TIMEOUT).await;
            result.map_err(|error| error.about(&lane.node))?;
            telemetry::breaker(&lane.node, false);
            Ok(())
        };
        let results = join_all(lanes.iter().map(probe)).await;
        results.into_iter().reduce(Result::or).unwrap_or(Ok(()))
    }
}
