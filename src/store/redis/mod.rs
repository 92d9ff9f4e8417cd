//! Counts in Redis.
//!
//! [`route`] finds the server for a job, [`send`] gets the job there, and [`connect`] opens the way.
//! Each imports only from those after it.

pub(crate) mod connect;
mod deadline;
pub(crate) mod errors;
pub(crate) mod names;
pub(crate) mod route;
pub(crate) mod send;

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
};

pub use self::connect::credentials::Credentials;
pub(crate) use self::connect::{
    credentials::{Authenticator, Callback},
    sentinel::MasterSource,
    settings::{Endpoint, GRACE_MS, Settings},
    url::{Backend, Tls},
};
pub(crate) use self::errors::{is_foreign_value, is_out_of_order};
use self::{
    connect::{connector::Connector, sentinel::Sentinels, server::Server},
    route::cluster::{Cluster, hash_slot},
    send::{job::Job, node::Node},
};
use super::{
    Action, CounterStore, Reply,
    ledger::{Condition, Ledger, Ticket, Transport},
    runtime_ended,
    time::RedisClock,
};
use crate::{
    model::{Check, Error, ErrorKind, Key, Request},
    tasks::{self, Inline},
};

/// How long `connect` waits for a connection.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Redis {
    pub(crate) servers: Servers,
    pub(crate) settings: Arc<Settings>,
    /// The clock of the server that holds the operator's keys. The ledger's clock would not do, as
    /// it follows whichever shard answered last.
    pub(crate) operator_clock: Arc<RedisClock>,
}

#[derive(Clone)]
pub(crate) enum Servers {
    One(Arc<Node>),
    Cluster(Arc<Cluster>),
}

impl Servers {
    fn submit(&self, job: Job) -> Option<Inline> {
        match self {
            Self::One(node) => node.submit(job),
            Self::Cluster(cluster) => cluster.submit(job),
        }
    }
}

impl Redis {
    pub(crate) fn new(endpoint: Endpoint, settings: Settings) -> Self {
        let settings = Arc::new(settings);
        let one = |name, connector| {
            Servers::One(Node::new(name, Server::new(settings.clone(), connector, false), None))
        };
        let servers = match endpoint {
            Endpoint::Pool(pool) => one("pool".to_owned(), Connector::Pool(pool)),
            Endpoint::Direct(server) => {
                one(server.addr().to_string(), Connector::Direct { server, certificate_name: None })
            }
            Endpoint::Sentinel { name, sources } => {
                one(name, Connector::Sentinel(Sentinels::new(sources)))
            }
            Endpoint::Cluster { first_seed, others } => {
                Servers::Cluster(Cluster::new(settings.clone(), first_seed, &others))
            }
        };
        Self { servers, operator_clock: RedisClock::new(settings.clock.clone()).into(), settings }
    }

    pub(crate) fn ledger(&self) -> Arc<Ledger> {
        self.settings.ledger.clone()
    }

    /// Each node, with a key that it holds.
    pub(crate) async fn nodes(&self, timeout: Duration) -> Result<Vec<(Arc<Node>, Key)>, Error> {
        match &self.servers {
            Servers::One(node) => Ok(vec![(node.clone(), Key::everyone())]),
            Servers::Cluster(cluster) => cluster.primaries(timeout).await,
        }
    }

    /// Connects and runs the script. On a Cluster, some primaries may be down, but none may refuse.
    async fn connect(self) -> Result<(), Error> {
        let probe = |(node, probe_key): (Arc<Node>, Key)| async move {
            node.probe(probe_key, CONNECT_TIMEOUT)
                .await
                .map_err(|error| error.about(&node.name))?;
            node.breaker_gauge.set(false);
            Ok(())
        };
        let results: Vec<Result<(), Error>> =
            join_all(self.nodes(CONNECT_TIMEOUT).await?.into_iter().map(probe)).await;
        for result in &results {
            if let Err(error) = result
                && matches!(error.kind(), ErrorKind::Authentication | ErrorKind::InvalidInput)
            {
                return Err(error.clone());
            }
        }
        results.into_iter().reduce(Result::or).unwrap_or(Ok(()))
    }

    /// Writes to every node whose breaker is closed, and opens it if that fails.
    async fn check_health(self) -> Result<(), Error> {
        let timeout = self.settings.timeout;
        let probe = |(node, probe_key): (Arc<Node>, Key)| async move {
            let result = match node.outage() {
                Some(outage) => Err(outage),
                None => node
                    .probe(probe_key.clone(), timeout)
                    .await
                    .map(drop)
                    .inspect_err(|error| node.trip(error, probe_key)),
            };
            result.map_err(|error| error.about(&node.name))
        };
        join_all(self.nodes(timeout).await?.into_iter().map(probe)).await.into_iter().collect()
    }
}

impl CounterStore for Redis {
    fn submit(&self, action: Action, request: Request) -> Reply {
        let (mut job, answer) = Job::new(action, request, self.settings.timeout);
        job.may_go_inline = action.is_decision();
        Reply::Queued(answer, self.servers.submit(job))
    }

    fn verify(&self) -> BoxFuture<'_, Result<(), Error>> {
        on_callers_runtime(self.clone().connect())
    }

    fn health(&self) -> BoxFuture<'_, Result<(), Error>> {
        on_callers_runtime(self.clone().check_health())
    }
}

impl Transport for Redis {
    fn send(&self, action: Action, check: Check, ticket: Ticket) -> Reply {
        let (mut job, reply) = Job::new(action, check.into(), self.settings.timeout);
        job.weight += ticket.charges.len();
        job.ticket = Some(Box::new(ticket));
        Reply::Queued(reply, self.servers.submit(job))
    }

    fn server_id(&self, check: &Check) -> u64 {
        match &self.servers {
            Servers::One(_) => 0,
            Servers::Cluster(cluster) => cluster.owner_id(hash_slot(&check.key)),
        }
    }

    fn condition(&self, check: &Check, rule_set: Option<u64>) -> Condition {
        match &self.servers {
            Servers::One(node) => node.condition(rule_set),
            Servers::Cluster(cluster) => cluster.route(hash_slot(&check.key)).condition(rule_set),
        }
    }
}

/// A connection belongs to the runtime that makes it, which must be the one that checks will use.
fn on_callers_runtime(
    future: impl Future<Output = Result<(), Error>> + Send + 'static,
) -> BoxFuture<'static, Result<(), Error>> {
    tasks::run_to_end(future).map(|result| result.unwrap_or_else(|| Err(runtime_ended()))).boxed()
}
