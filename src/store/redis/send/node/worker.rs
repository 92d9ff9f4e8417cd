//! The tasks that empty a node's queues: workers, which send batches, and a timer for the jobs that
//! have to wait.

use std::{sync::Arc, thread::ThreadId, time::Duration};

use parking_lot::MutexGuard;
use tokio::{runtime::Handle, time::Instant};

use super::{
    Node, NodeState,
    outlet::{BatchInFlight, ReadyBatch},
};
use crate::{
    model::{Error, Key},
    store::redis::{
        connect::timing::Timeliness,
        errors,
        send::{
            exchange::{Detour, Exchange, Host, Interruption},
            job::{Job, fail_all},
            queue::SHORT_GATHERING,
        },
    },
    tasks::{self, Inline},
};

impl Node {
    /// Starts whatever task the runtime's queue needs: a worker if a batch is due, or else the timer.
    pub(super) fn dispatch(
        self: &Arc<Self>,
        mut state: MutexGuard<'_, NodeState>,
        runtime: &Handle,
    ) {
        let Some(outlet) = state.outlet(runtime) else { return };
        if !outlet.queue.is_due(outlet.now) {
            return self.start_timer(state, runtime);
        }
        let Some(thread) = outlet.reserve_worker() else { return };
        let gathers = outlet.expects_more();
        drop(state);
        let worker = Worker::new(self, runtime, Duty::Starting(thread));
        // Boxed, since tokio copies a task several times.
        runtime.spawn(Box::pin(worker.run(gathers)));
    }

    /// Lets the caller's own future send the only job that is waiting, which saves a task.
    pub(super) fn send_inline(
        self: &Arc<Self>,
        mut state: MutexGuard<'_, NodeState>,
        runtime: Handle,
    ) -> Option<Inline> {
        let (batch, in_flight) = state.outlet(&runtime)?.take()?;
        drop(state);
        let mut worker = Worker::new(self, &runtime, Duty::Sending(in_flight));
        let sending = async move {
            let ending = worker.send(batch).await;
            let duty = std::mem::replace(&mut worker.duty, Duty::None);
            if let Some(state) = worker.node.end_duty(&worker.runtime, duty, ending) {
                worker.node.dispatch(state, &worker.runtime);
            }
        };
        Some(Inline::new(runtime, Box::pin(sending)))
    }

    fn start_timer(self: &Arc<Self>, mut state: MutexGuard<'_, NodeState>, runtime: &Handle) {
        let Some(outlet) = state.outlet(runtime) else { return };
        if outlet.queue.len() > 0 && !outlet.has_timer {
            outlet.has_timer = true;
            drop(state);
            runtime.spawn(
                Timer { node: self.clone(), runtime: runtime.clone(), has_finished: false }.run(),
            );
        }
    }

    /// Fails the waiting jobs that can no longer be answered in time. If the server is silent that
    /// is an outage, and otherwise it is load shedding. The lock may be released meanwhile.
    fn expire<'a>(
        self: &'a Arc<Self>,
        mut state: MutexGuard<'a, NodeState>,
        runtime: &Handle,
    ) -> MutexGuard<'a, NodeState> {
        let Some(outlet) = state.outlet(runtime).filter(|it| it.queue.len() > 0) else {
            return state;
        };
        let expired = outlet.queue.expire(outlet.now, self.server.min_time_left());
        let Some(first) = expired.first() else { return state };
        if self.server.is_silent(outlet.silence()) {
            let connection = outlet.connections.main();
            drop(state);
            let error = connection.explain_silence(self.server.settings.timeout);
            self.trip(&error, first.probe_key());
            fail_all(expired, &error);
        } else {
            self.shed(state, expired, &errors::overloaded());
        }
        self.state.lock()
    }
}

/// Sends one batch after another, until none is due.
struct Worker {
    node: Arc<Node>,
    runtime: Handle,
    duty: Duty,
}

/// What the outlet has on record for a worker, and so what [`Node::end_duty`] must take off it.
enum Duty {
    /// This thread has spawned the worker, which has not run yet.
    Starting(ThreadId),
    Sending(BatchInFlight),
    None,
}

/// When Redis ran a batch, and which of its checks Redis declined.
type Ending = (Timeliness, Vec<Job>);

const NO_BATCH: Ending = (Timeliness::NoReply, Vec::new());

impl Worker {
    fn new(node: &Arc<Node>, runtime: &Handle, duty: Duty) -> Self {
        Self { node: node.clone(), runtime: runtime.clone(), duty }
    }

    /// A worker that `gathers` first lets the tasks that are ready add their checks to its batch.
    async fn run(mut self, gathers: bool) {
        if gathers {
            tasks::go_to_back_of_run_queue().await;
        }
        let mut ending = NO_BATCH;
        while let Some(batch) = self.next_batch(ending) {
            let uses_last_connection = batch.uses_last_connection;
            ending = self.send(batch).await;
            if uses_last_connection {
                // The callers that were just answered run first. Otherwise their next checks would
                // find every connection busy again, and wait for another call to return.
                tasks::go_to_back_of_run_queue().await;
            }
        }
    }

    /// If there is no batch, the worker is signed off under the same lock, so that no job can count
    /// on it.
    fn next_batch(&mut self, ending: Ending) -> Option<ReadyBatch> {
        let duty = std::mem::replace(&mut self.duty, Duty::None);
        let state = self.node.end_duty(&self.runtime, duty, ending)?;
        let mut state = self.node.expire(state, &self.runtime);
        let Some((batch, in_flight)) = state.outlet(&self.runtime)?.take() else {
            self.node.start_timer(state, &self.runtime);
            return None;
        };
        self.duty = Duty::Sending(in_flight);
        self.node.dispatch(state, &self.runtime);
        Some(batch)
    }

    async fn send(
        &self,
        ReadyBatch { jobs, connection, turn, patience, .. }: ReadyBatch,
    ) -> Ending {
        let node = &self.node;
        let probe_key = jobs.first().map_or_else(Key::everyone, Job::probe_key);
        let host = WorkerHost { worker: self, probe_key };
        let mut exchange = Exchange::new(&node.server, &connection, turn, jobs, patience, &host);

        // The breaker opens before any caller hears of the failure.
        match exchange.run().await {
            Ok(()) => exchange.job_errors.iter().for_each(|fault| node.warn(fault)),
            Err(Interruption::Outage(error)) => {
                host.open_breaker(&error);
                exchange.fail(&error);
            }
            Err(Interruption::Transient(error)) => {
                node.warn(&error);
                exchange.fail(&error);
            }
            Err(Interruption::StaleConnection(error)) => exchange.fail(&error),
        }
        exchange.detours.into_iter().for_each(|(job, detour)| node.divert(job, detour));
        (exchange.timeliness, exchange.declined)
    }
}

impl Node {
    /// Takes a worker's `duty` off the record, and queues the declined checks again. Gives the
    /// locked state, or `None` if the runtime has ended or the breaker is open.
    fn end_duty(
        &self,
        runtime: &Handle,
        duty: Duty,
        (timeliness, declined): Ending,
    ) -> Option<MutexGuard<'_, NodeState>> {
        let mut state = self.state.lock();
        let outage = state.outage.clone();
        let outlet = state.outlet(runtime)?;
        match duty {
            Duty::Starting(thread) => outlet.worker_has_started(thread),
            Duty::Sending(in_flight) => outlet.finish(&in_flight, timeliness),
            Duty::None => {}
        }
        if let Some(outage) = outage {
            drop(state);
            fail_all(declined, &outage);
            return None;
        }
        declined.into_iter().for_each(|job| outlet.queue.put_back(job));
        Some(state)
    }

    /// Forgets a runtime that has ended. Its jobs fail as they are dropped.
    fn abandon(&self, runtime: &Handle) {
        let mut state = self.state.lock();
        let ended: Vec<_> = state.outlets.extract_if(.., |it| it.runtime == runtime.id()).collect();
        drop(state);
        drop(ended);
    }
}

/// A worker is dropped on duty only when its runtime ends.
impl Drop for Worker {
    fn drop(&mut self) {
        if !matches!(self.duty, Duty::None) {
            self.node.abandon(&self.runtime);
        }
    }
}

/// A worker, as its exchange sees it. `probe_key` is a key that the node holds.
struct WorkerHost<'a> {
    worker: &'a Worker,
    probe_key: Key,
}

impl Host for WorkerHost<'_> {
    fn beat(&self) -> Duration {
        let Worker { node, runtime, .. } = self.worker;
        node.state.lock().outlet(runtime).map_or(Duration::ZERO, |it| it.beat(Instant::now()))
    }

    fn open_breaker(&self, error: &Error) -> bool {
        self.worker.node.trip(error, self.probe_key.clone());
        true
    }

    fn take_over(&self, detours: &mut Vec<(Job, Detour)>, declined: &mut Vec<Job>) {
        let Worker { node, runtime, .. } = self.worker;
        detours.drain(..).for_each(|(job, detour)| node.divert(job, detour));
        if !declined.is_empty() {
            let ending = (Timeliness::NoReply, std::mem::take(declined));
            if let Some(state) = node.end_duty(runtime, Duty::None, ending) {
                node.dispatch(state, runtime);
            }
        }
    }
}

/// Runs while jobs wait. It ends their gathering, and sheds those whose time is up.
struct Timer {
    node: Arc<Node>,
    runtime: Handle,
    has_finished: bool,
}

impl Timer {
    async fn run(mut self) {
        while self.tick().is_some() {
            tokio::time::sleep(SHORT_GATHERING).await;
        }
        self.has_finished = true;
    }

    /// `None` once no job is left.
    fn tick(&self) -> Option<()> {
        let Self { node, runtime, .. } = self;
        let mut state = node.state.lock();
        state.outlet(runtime)?.beat(Instant::now());
        let mut state = node.expire(state, runtime);
        let outlet = state.outlet(runtime)?;
        if outlet.queue.len() == 0 {
            outlet.has_timer = false;
            return None;
        }
        node.dispatch(state, runtime);
        Some(())
    }
}

/// The timer is dropped unfinished only when its runtime ends.
impl Drop for Timer {
    fn drop(&mut self) {
        if !self.has_finished {
            self.node.abandon(&self.runtime);
        }
    }
}
