//! The jobs that one runtime has for one node, and when they leave.
//!
//! Each runtime has a queue and a connection of its own, so that none waits for another to run.
//! There is no timer and no standing task. A job that finds little in flight starts a worker, and
//! otherwise leaves with those that follow it. They keep their order, so a batch's deadline comes
//! before that of anything still queued, and its worker's timer serves them all.

use std::{
    collections::VecDeque,
    sync::Arc,
    thread::{self, ThreadId},
    time::Duration,
};

use tokio::{runtime, time::Instant};

use super::{
    batch::MAX_JOBS,
    connections::{Claim, Connections},
    job::Job,
};
use crate::store::redis::{connect::server::Server, deadline::RunningClock};

/// Larger batches overlap less, and are no faster.
const BATCH_JOBS: usize = 96;
const _: () = assert!(BATCH_JOBS <= MAX_JOBS);
/// Keeps one script within about a millisecond.
const BATCH_WEIGHT: usize = 256;
/// With fewer jobs than this, Redis has time to spare, and waiting would only add latency.
const LIGHT_LOAD: usize = 24;
/// Load counts as heavy for this long after the last time that it was.
const HEAVY_FOR: Duration = Duration::from_millis(2);
const MAX_WORKERS: usize = 32;
/// Behind a long round trip, a job that has waited this long leaves with the next to arrive.
const PATIENCE: Duration = Duration::from_millis(1);

pub(crate) struct Queue {
    pub(crate) runtime: runtime::Id,
    pub(crate) connections: Connections,
    pub(crate) clock: RunningClock,
    pub(crate) jobs: VecDeque<Job>,
    /// Workers that have taken a batch and not finished it.
    running: usize,
    /// For each worker that has not run yet, the thread that spawned it.
    starting: Vec<ThreadId>,
    /// How many jobs the running workers have.
    in_flight: usize,
    /// A job that has used up part of its time elsewhere is at the front.
    has_urgent: bool,
    /// The deadline of the last job that found the load heavy, plus [`HEAVY_FOR`].
    heavy_until: Duration,
}

impl Queue {
    pub(crate) fn new(runtime: runtime::Id, server: &Arc<Server>) -> Self {
        let (clock, jobs, starting) =
            (RunningClock::new(server.settings.timeout), VecDeque::new(), Vec::new());
        Self {
            runtime,
            connections: Connections::new(server.clone()),
            clock,
            jobs,
            running: 0,
            starting,
            in_flight: 0,
            has_urgent: false,
            heavy_until: Duration::ZERO,
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.running == 0 && self.starting.is_empty()
    }

    pub(crate) fn push(&mut self, mut job: Job, now: Instant) {
        job.deadline += if self.is_idle() { self.clock.beat(now) } else { self.clock.time_at(now) };
        if self.in_flight + self.jobs.len() >= LIGHT_LOAD {
            self.heavy_until = job.deadline + HEAVY_FOR;
        }
        if self.jobs.back().is_some_and(|last| last.deadline > job.deadline + PATIENCE) {
            let place = self.jobs.partition_point(|queued| queued.deadline <= job.deadline);
            self.jobs.insert(place, job);
            self.has_urgent = true;
        } else {
            self.jobs.push_back(job);
        }
    }

    /// If another worker is needed, counts it as spawned by this thread, whose id is returned.
    ///
    /// A task cannot be taken from the thread that has just spawned it, and that thread may block.
    /// So a worker that another thread has spawned is relied on only once it runs.
    pub(crate) fn reserve_worker(&mut self) -> Option<ThreadId> {
        if self.running >= MAX_WORKERS || !self.is_due() {
            return None;
        }
        let this_thread = thread::current().id();
        if self.starting.contains(&this_thread) {
            return None;
        }
        self.starting.push(this_thread);
        Some(this_thread)
    }

    pub(crate) fn worker_has_started(&mut self, spawned_by: ThreadId) {
        self.starting.retain(|thread| *thread != spawned_by);
    }

    /// The next batch, if one is due. It must end in [`finish`](Self::finish).
    pub(crate) fn take(&mut self) -> Option<(Vec<Job>, Claim)> {
        if !self.is_due() {
            return None;
        }
        let (mut size, mut weight) = (0, 0);
        while let Some(job) =
            self.jobs.get(size).filter(|_| weight < BATCH_WEIGHT && size < BATCH_JOBS)
        {
            (size, weight) = (size + 1, weight + job.weight());
        }
        let claim = self.connections.claim(self.jobs.range(..size), !self.is_heavy())?;
        (self.running, self.in_flight, self.has_urgent) =
            (self.running + 1, self.in_flight + size, false);
        Some((self.jobs.drain(..size).collect(), claim))
    }

    pub(crate) fn finish(&mut self, size: usize, claim_id: u64) {
        self.connections.release(claim_id);
        (self.running, self.in_flight) = (self.running - 1, self.in_flight - size);
    }

    /// Whether the load is heavy, and the jobs are due only since nothing is in flight.
    pub(crate) fn expects_more(&self) -> bool {
        self.is_heavy() && self.jobs.len() < LIGHT_LOAD
    }

    fn is_heavy(&self) -> bool {
        self.jobs.back().is_some_and(|last| last.deadline < self.heavy_until)
    }

    /// Under light load a job leaves at once. Otherwise a batch leaves once it is full, or as large as
    /// all that is in flight, which keeps Redis at work on one batch while the next gathers.
    fn is_due(&self) -> bool {
        let (Some(first), Some(last)) = (self.jobs.front(), self.jobs.back()) else { return false };
        self.in_flight == 0
            || !self.is_heavy()
            || self.jobs.len() >= self.in_flight.clamp(LIGHT_LOAD, BATCH_JOBS)
            || self.has_urgent
            || last.deadline > first.deadline + PATIENCE
    }
}
