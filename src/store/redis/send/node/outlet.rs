//! An *outlet* is one runtime's queue and connections for one node. Each runtime has its own, so
//! that none waits for another to run.

use std::{
    sync::Arc,
    thread::{self, ThreadId},
    time::Duration,
};

use tokio::{
    runtime::{self, Handle},
    task::JoinHandle,
    time::Instant,
};

use crate::model::random_id;
use crate::store::redis::{
    connect::{
        connection::Connection,
        server::Server,
        timing::{Patience, Timeliness},
    },
    deadline::RunningClock,
    send::{
        connections::{Connections, Probed},
        job::Job,
        queue::{Departure, Queue},
        turns::{Turn, Turns},
    },
};

/// With so many jobs waiting, a new worker waits for no more.
const ENOUGH_JOBS: usize = 24;

pub(super) struct Outlet {
    pub(super) runtime: runtime::Id,
    pub(super) queue: Queue,
    pub(super) connections: Connections,
    /// The time on `clock` when the outlet was last looked at.
    pub(super) now: Duration,
    pub(super) has_timer: bool,
    turns: Turns,
    clock: RunningClock,
    /// For each worker that has not run yet, the thread that spawned it.
    starting: Vec<ThreadId>,
    last_batch_size: usize,
    /// When the last reply came, or a call left with none in flight.
    silent_since: Duration,
    /// An outage replaces the queue and this id, so that older batches leave the new queue alone.
    queue_id: u64,
    /// A task that does nothing. Tokio gives no notice that a runtime has ended, but this task then
    /// counts as finished.
    lifeline: JoinHandle<()>,
}

/// A batch that is ready to be sent.
pub(super) struct ReadyBatch {
    pub(super) jobs: Vec<Job>,
    pub(super) connection: Arc<Connection>,
    pub(super) turn: Turn,
    pub(super) patience: Patience,
    /// All of a pool's connections are busy while this batch is in flight.
    pub(super) uses_last_connection: bool,
}

/// What a batch has taken from its queue and connections. [`Outlet::finish`] must give it back.
pub(super) struct BatchInFlight {
    departure: Departure,
    claim_id: u64,
    queue_id: u64,
}

impl Outlet {
    pub(super) fn new(runtime: &Handle, server: &Arc<Server>, probed: Probed) -> Self {
        let timeout = server.settings.timeout;
        Self {
            runtime: runtime.id(),
            queue: Queue::new(timeout),
            connections: Connections::new(server.clone(), probed),
            now: Duration::ZERO,
            has_timer: false,
            turns: Turns::default(),
            clock: RunningClock::new(timeout),
            starting: Vec::new(),
            last_batch_size: 0,
            silent_since: Duration::ZERO,
            queue_id: random_id(),
            lifeline: runtime.spawn(std::future::pending()),
        }
    }

    pub(super) fn has_runtime_ended(&self) -> bool {
        self.lifeline.is_finished()
    }

    fn is_idle(&self) -> bool {
        self.queue.len() == 0 && self.queue.calls_in_flight() == 0
    }

    /// Whether a check that comes now is likely to have a call to itself, on an open connection.
    pub(super) fn expects_lone_check(&self) -> bool {
        self.is_idle() && self.last_batch_size == 1 && self.connections.has_main_socket()
    }

    /// Whether other tasks are likely to be about to add jobs.
    pub(super) fn expects_more(&self) -> bool {
        let is_busy = self.last_batch_size > 1 || self.queue.calls_in_flight() > 0;
        is_busy && self.queue.len() < ENOUGH_JOBS
    }

    pub(super) fn beat(&mut self, now: Instant) -> Duration {
        self.now = self.now.max(self.clock.beat(now));
        self.now
    }

    /// How long calls have been in flight with no reply.
    pub(super) fn silence(&self) -> Duration {
        if self.queue.calls_in_flight() > 0 { self.now - self.silent_since } else { Duration::ZERO }
    }

    pub(super) fn push(&mut self, job: Job, now: Instant) {
        let time = if self.is_idle() { self.clock.resume(now) } else { self.clock.time_at(now) };
        self.now = self.now.max(time);
        self.queue.push(job, self.now);
    }

    /// Counts a worker as spawned by this thread, whose id is returned, unless it has one starting.
    ///
    /// A task cannot be taken from the thread that has just spawned it, and that thread may block.
    /// So a worker that another thread has spawned is relied on only once it runs.
    pub(super) fn reserve_worker(&mut self) -> Option<ThreadId> {
        let this_thread = thread::current().id();
        if self.starting.contains(&this_thread) {
            return None;
        }
        self.starting.push(this_thread);
        Some(this_thread)
    }

    pub(super) fn worker_has_started(&mut self, spawned_by: ThreadId) {
        self.starting.retain(|thread| *thread != spawned_by);
    }

    /// The next batch, if one is due and has a connection to go on.
    pub(super) fn take(&mut self) -> Option<(ReadyBatch, BatchInFlight)> {
        let (jobs, departure) = self.queue.take(self.now)?;
        let Some(claim) = self.connections.claim(&jobs) else {
            self.queue.finish(&departure, Timeliness::NoReply, self.now);
            jobs.into_iter().for_each(|job| self.queue.put_back(job));
            return None;
        };
        if self.queue.calls_in_flight() == 1 {
            self.silent_since = self.now;
        }
        self.last_batch_size = jobs.len();
        let batch = ReadyBatch {
            turn: self.turns.next(&claim.connection, &jobs),
            jobs,
            connection: claim.connection,
            patience: departure.patience,
            uses_last_connection: self.connections.are_all_busy(),
        };
        Some((batch, BatchInFlight { departure, claim_id: claim.id, queue_id: self.queue_id }))
    }

    pub(super) fn finish(&mut self, in_flight: &BatchInFlight, timeliness: Timeliness) {
        if in_flight.queue_id == self.queue_id {
            if timeliness != Timeliness::NoReply {
                self.silent_since = self.now;
            }
            self.connections.release(in_flight.claim_id);
            self.queue.finish(&in_flight.departure, timeliness, self.now);
        }
    }

    /// Gives up the calls in flight, as their connection may never answer, and takes out all jobs.
    pub(super) fn restart(&mut self) -> Vec<Job> {
        self.queue_id = random_id();
        self.connections.release_all();
        self.turns = Turns::default();
        let next = self.queue.successor(self.now);
        std::mem::replace(&mut self.queue, next).expire(self.now, Duration::MAX)
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        self.lifeline.abort();
    }
}
