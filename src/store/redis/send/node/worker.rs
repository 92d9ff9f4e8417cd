//! The tasks that empty a node's queues.

use std::{sync::Arc, thread::ThreadId, time::Duration};

use parking_lot::MutexGuard;
use tokio::{runtime::Handle, time::Instant};

use super::{AFTERMATH, Node, State};
use crate::store::redis::{
    connect::connection::Connection,
    errors,
    send::{
        exchange::Timer,
        job::Job,
        queue::{Departure, Queue},
    },
};

impl Node {
    /// Starts another worker if the runtime's queue needs one.
    pub(super) fn spawn_worker_if_due(
        self: &Arc<Self>,
        mut state: MutexGuard<'_, State>,
        runtime: &Handle,
    ) {
        let queue = self.queue(&mut state, runtime.id());
        let Some(thread) = queue.reserve_worker() else { return };
        let gathers = queue.expects_more();
        drop(state);
        let worker = Worker {
            node: self.clone(),
            runtime: runtime.clone(),
            state: WorkerState::Starting(thread),
            has_last_connection: false,
        };
        // Boxed, since tokio copies a task several times.
        runtime.spawn(Box::pin(worker.run(gathers)));
    }
}

/// A task that sends one batch after another, until none is due.
struct Worker {
    node: Arc<Node>,
    runtime: Handle,
    state: WorkerState,
    /// Its batch took the last of a pool's connections that was free.
    has_last_connection: bool,
}

/// What the queue counts a worker for.
enum WorkerState {
    Starting(ThreadId),
    Sending(Departure),
    None,
}

impl Worker {
    /// One that `gathers` first lets the tasks that are ready add their checks to its batch.
    async fn run(mut self, gathers: bool) {
        if gathers {
            go_to_back_of_run_queue().await;
        }
        let mut round_trip = None;
        while let Some((jobs, connection)) = self.next_batch(round_trip) {
            round_trip = self.node.send(jobs, &connection, &self).await;
            if self.has_last_connection {
                // The tasks that it has just answered would otherwise wait for another call to return.
                go_to_back_of_run_queue().await;
            }
        }
    }

    /// If there is no batch, the worker is signed off under the same lock, so that no job can count
    /// on it. `round_trip` is that of the last batch.
    fn next_batch(&mut self, round_trip: Option<Duration>) -> Option<(Vec<Job>, Arc<Connection>)> {
        let mut state = self.node.state.lock();
        let queue = self.node.queue(&mut state, self.runtime.id());
        let shed = self.state.end(queue, round_trip);
        let is_strained = round_trip.is_some() && queue.flow.is_strained();
        let batch = queue.take().map(|(jobs, claim, departure)| {
            self.state = WorkerState::Sending(departure);
            (jobs, claim.connection)
        });
        self.has_last_connection = queue.connections.are_all_busy();
        state.queued -= shed.len() + batch.as_ref().map_or(0, |(jobs, _)| jobs.len());
        if is_strained && state.shed_at.is_some_and(|at| at.elapsed() < AFTERMATH) {
            state.strained_at = Some(Instant::now());
        }
        if batch.is_some() {
            self.node.spawn_worker_if_due(state, &self.runtime);
        } else {
            drop(state);
        }
        if !shed.is_empty() {
            self.node.shed(self.node.state.lock(), shed, &errors::overloaded());
        }
        batch
    }
}

impl Timer for Worker {
    fn beat(&self) -> Duration {
        self.node.queue(&mut self.node.state.lock(), self.runtime.id()).clock.beat(Instant::now())
    }

    fn tend_queue(&self, time: Duration) {
        let mut state = self.node.state.lock();
        let queue = self.node.queue(&mut state, self.runtime.id());
        queue.catch_up();
        let expired = queue.expire(time);
        state.queued -= expired.len();
        self.node.spawn_worker_if_due(state, &self.runtime);
        if !expired.is_empty() {
            self.node.shed(self.node.state.lock(), expired, &errors::overloaded());
        }
    }
}

impl WorkerState {
    /// Returns the jobs that the queue sheds.
    fn end(&mut self, queue: &mut Queue, round_trip: Option<Duration>) -> Vec<Job> {
        match std::mem::replace(self, Self::None) {
            Self::Starting(thread) => queue.worker_has_started(thread),
            Self::Sending(departure) => return queue.finish(departure, round_trip),
            Self::None => {}
        }
        Vec::new()
    }
}

/// Signs off a worker whose runtime has ended. The last one fails the jobs that are left.
impl Drop for Worker {
    fn drop(&mut self) {
        if matches!(self.state, WorkerState::None) {
            return;
        }
        let mut state = self.node.state.lock();
        let queue = self.node.queue(&mut state, self.runtime.id());
        self.state.end(queue, None);
        let orphans = if queue.is_idle() { queue.take_all() } else { Vec::new() };
        state.queued -= orphans.len();
        drop(state);
    }
}

/// Unlike `yield_now`, this leaves the task where another thread can take it if this one blocks.
async fn go_to_back_of_run_queue() {
    let mut has_yielded = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return std::task::Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        std::task::Poll::Pending
    })
    .await;
}
