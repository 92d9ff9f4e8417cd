//! One Redis server: its queues, which [`worker`]s empty, and its circuit breaker, which is open
//! from a failure until a probe in the background succeeds.

mod outlet;
mod worker;

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::BoxFuture;
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    runtime::Handle,
    time::{Instant, sleep},
};

use self::outlet::Outlet;
use super::{
    connections::Probed,
    exchange::Detour,
    job::{Job, fail_all},
    probe::probe,
    queue::OVERLOAD_DEADLINES,
    split,
};
use crate::{
    model::{Error, ErrorKind, Key},
    store::redis::{
        connect::{
            connection::{Connection, Purpose},
            server::Server,
            settings::Settings,
        },
        errors::{self, not_a_cluster},
    },
    store::{ledger::Condition, runtime_ended},
    tasks::{self, Inline},
    telemetry::{self, Flag, Throttle},
};

/// However long the deadline, the ledger takes an overload to be over this long after the last
/// check was shed.
const MAX_OVERLOAD_SPAN: Duration = Duration::from_secs(1);
/// For so long after an overload, checks may leave their debts to the background.
const RECOVERY: Duration = Duration::from_secs(30);
/// A server has capacity to spare while calls wait less than this fraction of the deadline.
const SPARE_WAIT_SHARE: u32 = 32;
/// If more sets of rules than this are being shed, all count as such.
const MAX_SHED_SETS: usize = 64;
const PROBE_PAUSE: Duration = Duration::from_millis(200);
/// A probe may take longer to connect than a check may: nobody is waiting for it.
const PROBE_CONNECT_TIMEOUT: Duration = Duration::from_millis(1_500);

/// What a node needs from the Cluster that it is part of.
pub(crate) trait Topology: Send + Sync {
    /// Passes on a job that the node refused untouched, with the reason that it gave, if any.
    fn redirect(self: Arc<Self>, from: Arc<Node>, job: Job, reason: Option<redis::ServerError>);
    /// Asks the Cluster which node has which hash slots.
    fn refresh(self: Arc<Self>) -> BoxFuture<'static, ()>;
}

pub(crate) struct Node {
    /// Names the server in logs and metrics.
    pub(crate) name: String,
    pub(crate) server: Arc<Server>,
    pub(crate) topology: Option<Weak<dyn Topology>>,
    /// The connection for operator controls. It is opened on first use.
    pub(crate) operator_connection: Arc<Connection>,
    pub(crate) breaker_gauge: Flag,
    probed: Probed,
    state: Mutex<NodeState>,
    /// Goes up whenever adjustments may have been turned away: at a refusal, and as the breaker opens
    /// or closes. It changes only while `state` is locked.
    interruptions: AtomicU64,
    warnings: Throttle,
    overload_warnings: Throttle,
}

#[derive(Default)]
struct NodeState {
    /// One for each runtime that has used this node.
    outlets: Vec<Outlet>,
    /// While the breaker is open, every job fails at once with this.
    outage: Option<Error>,
    /// When a check was last shed, and the sets of rules that this overload has hit.
    shed_at: Option<Instant>,
    shed_sets: Vec<u64>,
}

impl NodeState {
    fn outlet(&mut self, runtime: &Handle) -> Option<&mut Outlet> {
        let id = runtime.id();
        self.outlets.iter_mut().rfind(|outlet| outlet.runtime == id)
    }

    fn has_shed_within(&self, span: Duration) -> bool {
        self.shed_at.is_some_and(|at| at.elapsed() < span)
    }
}

impl Node {
    pub(crate) fn new(
        name: String,
        server: Server,
        topology: Option<Weak<dyn Topology>>,
    ) -> Arc<Self> {
        let server = Arc::new(server);
        let operator_connection = Connection::new(server.clone(), Purpose::NoChecks);
        let breaker_gauge = Flag::new("rate_limit_breaker_open", "node", &name);
        Arc::new(Self {
            name,
            server,
            topology,
            operator_connection,
            breaker_gauge,
            probed: Probed::default(),
            state: Mutex::default(),
            interruptions: 0.into(),
            warnings: Throttle::default(),
            overload_warnings: Throttle::default(),
        })
    }

    /// Queues `job`. If the caller [may send it](Job::may_go_inline) and should, this gives the future
    /// that does so.
    pub(crate) fn submit(self: &Arc<Self>, mut job: Job) -> Option<Inline> {
        let is_decision = job.action.is_decision();
        let own_runtime = tasks::own_runtime();
        // The flag is cleared, since after a detour it is not the caller who submits the job.
        let may_go_inline = std::mem::take(&mut job.may_go_inline) && own_runtime.is_some();
        let runtime = match own_runtime {
            Some(runtime) => Some(runtime),
            None if is_decision => tasks::callers_runtime(),
            // Nobody need wait for an adjustment, so it can come from a thread with no runtime.
            None => tasks::background(),
        };
        let Some(runtime) = runtime else {
            self.warn(&runtime_ended());
            job.fail(&runtime_ended(), Duration::ZERO);
            return None;
        };
        let mut state = match self.admit(&job) {
            Ok(state) => state,
            Err(error) => {
                job.fail(&error, Duration::ZERO);
                return None;
            }
        };

        let checks: usize = state.outlets.iter().map(|outlet| outlet.queue.checks()).sum();
        let outlet = self.open_outlet(&mut state, &runtime);
        let is_lone = may_go_inline && outlet.expects_lone_check();
        outlet.push(job, Instant::now());
        if is_decision && checks >= self.server.settings.max_queue {
            let longest = state.outlets.iter_mut().max_by_key(|outlet| outlet.queue.checks());
            let surplus = longest.and_then(|outlet| outlet.queue.shed_one(outlet.now));
            self.shed(state, surplus.into_iter().collect(), &self.full_queue());
            state = self.state.lock();
        } else if is_lone {
            return self.send_inline(state, runtime);
        }
        self.dispatch(state, &runtime);
        None
    }

    /// Queues the adjustments that `job` must follow, and gives the locked state in which to queue
    /// the job itself.
    ///
    /// The ledger cannot be called under the lock, so the adjustments may be turned away at one
    /// moment and the job be welcome at the next. They are then offered again.
    fn admit(&self, job: &Job) -> Result<MutexGuard<'_, NodeState>, Error> {
        let ledger = &self.server.settings.ledger;
        let is_from_ledger = job.ticket.is_some();
        loop {
            let interruptions = self.interruptions.load(Relaxed);
            if !is_from_ledger && !ledger.send_before(job.action, &job.request, job.rule_set) {
                return Err(errors::overloaded());
            }
            let state = self.state.lock();
            if let Some(error) = self.refusal(&state, job) {
                self.interruptions.fetch_add(is_from_ledger.into(), Relaxed);
                return Err(error);
            }
            if is_from_ledger || self.interruptions.load(Relaxed) == interruptions {
                return Ok(state);
            }
        }
    }

    /// Why `job` must fail at once, if it must. None of these counts as shedding, or starts an overload.
    fn refusal(&self, state: &NodeState, job: &Job) -> Option<Error> {
        let Settings { timeout, max_queue, .. } = *self.server.settings;
        let adjustments: usize = state.outlets.iter().map(|it| it.queue.adjustments()).sum();
        if state.outage.is_some() {
            state.outage.clone()
        } else if job.deadline < timeout && job.deadline <= self.server.min_time_left() {
            // Another shard has used up its time.
            Some(errors::too_slow(timeout))
        } else if adjustments >= max_queue {
            // Checks are refused too, or one could overtake an adjustment that was just refused.
            Some(self.full_queue())
        } else {
            None
        }
    }

    fn full_queue(&self) -> Error {
        let max_queue = self.server.settings.max_queue;
        Error::new(
            ErrorKind::Overloaded,
            format!("{max_queue} checks are already waiting for Redis"),
        )
    }

    /// Sheds load: fails `jobs`, which have not run, and records whose checks were among them.
    /// `state` is unlocked first, since failing an adjustment calls into the ledger.
    fn shed(&self, mut state: MutexGuard<'_, NodeState>, jobs: Vec<Job>, error: &Error) {
        if !state.has_shed_within(self.overload_span()) {
            state.shed_sets.clear();
        }
        let mut has_checks = false;
        for job in jobs.iter().filter(|job| job.action.is_decision()) {
            has_checks = true;
            if state.shed_sets.len() < MAX_SHED_SETS && !state.shed_sets.contains(&job.rule_set) {
                state.shed_sets.push(job.rule_set);
            }
        }
        if has_checks {
            state.shed_at = Some(Instant::now());
        }
        drop(state);
        if has_checks {
            self.log(error);
        }
        fail_all(jobs, error);
    }

    /// For how long after the last shed check the ledger takes the server for overloaded. Each queue
    /// keeps a time of its own, by which it orders its checks.
    fn overload_span(&self) -> Duration {
        MAX_OVERLOAD_SPAN.min(self.server.settings.timeout * OVERLOAD_DEADLINES)
    }

    /// The connection that checks on `runtime` use.
    pub(crate) fn connection(&self, runtime: &Handle) -> Arc<Connection> {
        self.open_outlet(&mut self.state.lock(), runtime).connections.main()
    }

    /// Opens the breaker. `probe_key` is a key that this node holds, for the probe to write near.
    pub(crate) fn trip(self: &Arc<Self>, error: &Error, probe_key: Key) {
        telemetry::failed(error);
        self.server.discard_connections();
        if self.set_outage(Some(error.clone())) {
            tracing::error!(node = self.name, cause = %error, "Redis is unavailable; the outage policy applies");
            self.breaker_gauge.set(true);
            tasks::spawn_in_background(probe_until_back(Arc::downgrade(self), probe_key));
        }
    }

    /// Tests the server on the connection that the caller's runtime uses.
    pub(crate) async fn probe(
        &self,
        probe_key: Key,
        connect_timeout: Duration,
    ) -> Result<Duration, Error> {
        let connection = self.connection(&tasks::callers_runtime().ok_or_else(runtime_ended)?);
        let round_trip = probe(&self.server, &connection, probe_key, connect_timeout).await?;
        // Any other runtime may stand idle, and its connection with it.
        if tasks::uses_background() {
            *self.probed.lock() = Arc::downgrade(&connection);
        }
        Ok(round_trip)
    }

    /// Why the breaker is open, if it is.
    pub(crate) fn outage(&self) -> Option<Error> {
        self.state.lock().outage.clone()
    }

    pub(crate) fn is_down(&self) -> bool {
        self.state.lock().outage.is_some()
    }

    /// How the server is doing. With a `rule_set`, it counts as overloaded only if checks under
    /// that set are being shed.
    pub(crate) fn condition(&self, rule_set: Option<u64>) -> Condition {
        let state = self.state.lock();
        let is_shed =
            |set| state.shed_sets.contains(&set) || state.shed_sets.len() == MAX_SHED_SETS;
        if state.outage.is_some() {
            Condition::Down
        } else if state.has_shed_within(self.overload_span()) && rule_set.is_none_or(is_shed) {
            Condition::Overloaded
        } else {
            let spare_wait = self.server.settings.timeout / SPARE_WAIT_SHARE;
            Condition::Up {
                spare_round_trip: self.server.round_trip() + spare_wait,
                is_recovering: state.has_shed_within(RECOVERY),
            }
        }
    }

    /// Sets or clears the outage, failing whatever is queued. Returns whether that is a change.
    fn set_outage(&self, outage: Option<Error>) -> bool {
        let mut state = self.state.lock();
        let was_down = std::mem::replace(&mut state.outage, outage.clone()).is_some();
        self.interruptions.fetch_add(1, Relaxed);
        if let Some(error) = &outage {
            let jobs: Vec<Job> = state.outlets.iter_mut().flat_map(Outlet::restart).collect();
            drop(state);
            fail_all(jobs, error);
        }
        was_down != outage.is_some()
    }

    pub(crate) fn warn(&self, error: &Error) {
        telemetry::failed(error);
        self.log(error);
    }

    fn log(&self, error: &Error) {
        const MESSAGE: &str = "checks failed; the outage policy answers them";
        // A flood often starts with a timeout, whose warning must not hide the real cause.
        let throttle = match error.kind() {
            ErrorKind::Overloaded => &self.overload_warnings,
            _ => &self.warnings,
        };
        if !throttle.is_due() {
            return;
        }
        match error.kind() {
            // These end without an operator's help, so they are only warnings.
            ErrorKind::Timeout | ErrorKind::Overloaded => {
                tracing::warn!(node = self.name, cause = %error, "{MESSAGE}");
            }
            _ => tracing::error!(node = self.name, cause = %error, "{MESSAGE}"),
        }
    }

    fn open_outlet<'a>(&self, state: &'a mut NodeState, runtime: &Handle) -> &'a mut Outlet {
        let outlets = &mut state.outlets;
        let id = runtime.id();
        let index = outlets.iter().rposition(|outlet| outlet.runtime == id).unwrap_or_else(|| {
            // An ended runtime's connections keep its file descriptors open. Any jobs that it had are
            // left to its last task, which fails them without holding the lock.
            outlets.retain(|outlet| !outlet.has_runtime_ended() || outlet.queue.len() > 0);
            outlets.push(Outlet::new(runtime, &self.server, self.probed.clone()));
            outlets.len() - 1
        });
        &mut outlets[index]
    }

    /// Sends on a job that this node could not run as it was.
    fn divert(self: &Arc<Self>, mut job: Job, detour: Detour) {
        let reason = match detour {
            Detour::Split(grouping) => {
                let node = self.clone();
                let ledger = self.server.settings.ledger.clone();
                return split::spawn(
                    job,
                    ledger,
                    |check| grouping.group(check),
                    move |job| drop(node.submit(job)),
                );
            }
            Detour::Redirected(reason) => Some(reason),
            Detour::KeyNotServed => None,
        };
        match self.topology.as_ref().map(Weak::upgrade) {
            Some(Some(topology)) => topology.redirect(self.clone(), job, reason),
            // The limiter is gone, and its callers with it.
            Some(None) => {}
            None => {
                let error = reason.map_or_else(not_a_cluster, |reason| {
                    errors::from_server(&reason).with_advice(&not_a_cluster().to_string())
                });
                self.warn(&error);
                job.fail(&error, Duration::ZERO);
            }
        }
    }
}

async fn probe_until_back(node: Weak<Node>, probe_key: Key) {
    while let Some(node) = node.upgrade() {
        if let Some(topology) = node.topology.as_ref().and_then(Weak::upgrade) {
            // The node's hash slots may have gone to another. If so, this node is dropped.
            tasks::spawn(topology.refresh());
        }
        // A server that answers only after the deadline is of no use to checks.
        let timeout = node.server.settings.timeout;
        let in_time = |took| if took < timeout { Ok(()) } else { Err(errors::timed_out(timeout)) };
        let Err(error) =
            node.probe(probe_key.clone(), PROBE_CONNECT_TIMEOUT).await.and_then(in_time)
        else {
            tracing::info!(node = node.name, "Redis is back; limits are shared again");
            node.breaker_gauge.set(false);
            // After a flood the whole fleet comes back at once, so the server will have a queue.
            let was_flooded =
                node.state.lock().outlets.iter().any(|it| it.queue.is_overloaded(it.now));
            node.server.set_has_queue(was_flooded);
            // What is still in flight from before the outage may never arrive.
            node.server.settings.ledger.start_over(|it| it == Condition::Down);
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
            self.breaker_gauge.set(false);
        }
    }
}
