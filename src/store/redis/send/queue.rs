//! The jobs that one runtime has for one node: when they leave, and which are shed.
//!
//! Each runtime has a queue and a connection of its own, so that none waits for another to run.
//! There is no timer and no standing task. The queue is looked at when a job arrives, when a call
//! returns and while one is overdue, and its [`Flow`] says how much may leave.

use std::{
    collections::VecDeque,
    sync::Arc,
    thread::{self, ThreadId},
    time::Duration,
};

use tokio::{runtime, time::Instant};

use super::{
    batch::MAX_JOBS,
    connections::{Claim, Connections, Probed},
    job::Job,
};
use crate::store::{
    flow::{CALM_SHARE, Call, Flow},
    redis::{connect::server::Server, deadline::RunningClock},
};

/// Larger batches overlap less, and are no faster.
const BATCH_JOBS: usize = 96;
const _: () = assert!(BATCH_JOBS <= MAX_JOBS);
/// Keeps one script within about a millisecond.
const BATCH_WEIGHT: usize = 256;
/// With less than this in flight, a calm Redis has time to spare, and gathering only adds latency.
const DENSE_TRAFFIC: usize = 24;
/// A batch that gathers jobs may always take this long over it.
const MIN_GATHERING: Duration = Duration::from_millis(1);

pub(crate) struct Queue {
    pub(crate) runtime: runtime::Id,
    pub(crate) connections: Connections,
    pub(crate) clock: RunningClock,
    pub(crate) flow: Flow,
    timeout: Duration,
    /// By their deadlines, except that nothing overtakes an adjustment.
    jobs: VecDeque<Job>,
    weight: usize,
    /// No job is put ahead of one with this deadline.
    last_adjustment: Duration,
    /// For each worker that has not run yet, the thread that spawned it.
    starting: Vec<ThreadId>,
    last_batch_size: usize,
    /// When the queue was last looked at, and when a batch last left. All times are on `clock`.
    now: Duration,
    left_at: Duration,
    /// When the last reply came, or a call left with none in flight.
    silent_since: Duration,
    shed_at: Option<Duration>,
}

/// A batch's hold on its queue. It must end in [`Queue::finish`].
pub(crate) struct Departure {
    call: Call,
    claim_id: u64,
}

impl Queue {
    pub(crate) fn new(runtime: runtime::Id, server: &Arc<Server>, probed: Probed) -> Self {
        let timeout = server.settings.timeout;
        Self {
            runtime,
            connections: Connections::new(server.clone(), probed),
            clock: RunningClock::new(timeout),
            flow: Flow::new(timeout),
            timeout,
            jobs: VecDeque::new(),
            weight: 0,
            last_adjustment: Duration::ZERO,
            starting: Vec::new(),
            last_batch_size: 0,
            now: Duration::ZERO,
            left_at: Duration::ZERO,
            silent_since: Duration::ZERO,
            shed_at: None,
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.flow.is_idle() && self.starting.is_empty()
    }

    /// Whether a job with `time_left` would only wait here until its time is up.
    pub(crate) fn is_hopeless(&self, time_left: Duration) -> bool {
        self.is_backed_up() && time_left < self.flow.target()
    }

    pub(crate) fn push(&mut self, mut job: Job, now: Instant) {
        let now = if self.is_idle() { self.clock.beat(now) } else { self.clock.time_at(now) };
        job.has_waited_elsewhere = job.deadline < self.timeout;
        job.shed_after = now + self.flow.patience(job.deadline);
        job.deadline += now;
        (self.weight, self.now) = (self.weight + job.weight, now);
        if !job.action.is_decision() {
            self.last_adjustment = now + self.timeout;
        } else if job.has_waited_elsewhere {
            let behind = job.deadline.max(self.last_adjustment);
            let place = self.jobs.partition_point(|queued| queued.deadline <= behind);
            return self.jobs.insert(place, job);
        }
        self.jobs.push_back(job);
    }

    /// If another worker is needed, counts it as spawned by this thread, whose id is returned.
    ///
    /// A task cannot be taken from the thread that has just spawned it, and that thread may block.
    /// So a worker that another thread has spawned is relied on only once it runs.
    pub(crate) fn reserve_worker(&mut self) -> Option<ThreadId> {
        if !self.is_due() {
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

    /// Whether other tasks are likely to be about to add jobs.
    pub(crate) fn expects_more(&self) -> bool {
        (self.last_batch_size > 1 || !self.flow.is_idle()) && self.jobs.len() < DENSE_TRAFFIC
    }

    /// The next batch, if one is due.
    pub(crate) fn take(&mut self) -> Option<(Vec<Job>, Claim, Departure)> {
        if !self.is_due() {
            return None;
        }
        let (mut size, mut weight, most) = (0, 0, self.flow.room().clamp(1, BATCH_WEIGHT));
        while let Some(job) = self.jobs.get(size).filter(|_| weight < most && size < BATCH_JOBS) {
            (size, weight) = (size + 1, weight + job.weight);
        }
        let claim = self.connections.claim(self.jobs.range(..size))?;
        (self.weight, self.last_batch_size) = (self.weight - weight, size);
        self.left_at = self.now;
        if self.flow.is_idle() {
            self.silent_since = self.now;
        }
        let departure = Departure { call: self.flow.start(weight, self.now), claim_id: claim.id };
        Some((self.jobs.drain(..size).collect(), claim, departure))
    }

    /// Returns the jobs that are shed. Only a reply sheds any: without one, Redis may be down.
    pub(crate) fn finish(
        &mut self,
        departure: Departure,
        round_trip: Option<Duration>,
    ) -> Vec<Job> {
        let sheds = self.is_backed_up() && round_trip.is_some();
        self.catch_up();
        self.silent_since = self.now;
        self.connections.release(departure.claim_id);
        self.flow.finish(departure.call, round_trip);
        if sheds { self.shed() } else { Vec::new() }
    }

    /// Takes the time of the clock's last beat.
    pub(crate) fn catch_up(&mut self) {
        self.now = self.now.max(self.clock.last_time());
    }

    /// Takes out the jobs whose deadline comes before `time`.
    pub(crate) fn expire(&mut self, time: Duration) -> Vec<Job> {
        if self.jobs.iter().all(|job| job.deadline >= time) {
            return Vec::new();
        }
        let (expired, kept): (Vec<_>, Vec<_>) =
            self.jobs.drain(..).partition(|job| job.deadline < time);
        self.weight -= expired.iter().map(|job| job.weight).sum::<usize>();
        self.jobs.extend(kept);
        expired
    }

    pub(crate) fn take_all(&mut self) -> Vec<Job> {
        self.expire(Duration::MAX)
    }

    /// Sheds the checks that have waited too long. Once that has happened, the load is more than a
    /// burst, so only the newest that can leave within one round trip are kept.
    ///
    /// Adjustments stay, since they would only come back. So do checks that other shards have worked
    /// on, for as long as they have time.
    fn shed(&mut self) -> Vec<Job> {
        let now = self.now;
        let (mut shed, mut kept) = (Vec::new(), Vec::new());
        while let Some(job) = self.jobs.pop_front() {
            let is_overloaded = !self.flow.is_calm() && self.has_shed_lately(now);
            let is_surplus = is_overloaded && self.weight - job.weight >= self.flow.limit();
            let is_fresh_check = job.action.is_decision() && !job.has_waited_elsewhere;
            if job.action.is_decision() && now > job.shed_after || is_fresh_check && is_surplus {
                (self.weight, self.shed_at) = (self.weight - job.weight, Some(now));
                shed.push(job);
            } else {
                kept.push(job);
                if is_fresh_check {
                    break;
                }
            }
        }
        kept.into_iter().rev().for_each(|job| self.jobs.push_front(job));
        shed
    }

    fn has_shed_lately(&self, now: Duration) -> bool {
        self.shed_at.is_some_and(|at| now < at + self.timeout)
    }

    fn is_backed_up(&self) -> bool {
        self.weight > self.flow.room()
    }

    fn is_due(&self) -> bool {
        if self.jobs.is_empty() || self.flow.is_idle() {
            return !self.jobs.is_empty();
        }
        if self.is_backed_up() {
            // To wait for more room than a full batch can use would leave one call in flight at a time.
            let full_batch = (self.weight * BATCH_JOBS / self.jobs.len()).min(BATCH_WEIGHT);
            return self.flow.room() >= self.flow.room_for_a_call().min(full_batch);
        }
        let is_full = self.jobs.len() >= BATCH_JOBS || self.weight >= BATCH_WEIGHT;
        is_full || self.now.saturating_sub(self.left_at) >= self.gathering_time()
    }

    /// If a call would only wait in Redis's queue, its jobs might as well wait here for half that
    /// time, so that others share it.
    fn gathering_time(&self) -> Duration {
        let (quiet, latest) = (self.flow.quiet().unwrap_or_default(), self.flow.latest());
        // One quick reply from a crowded server is luck. Small calls would make it slower still.
        let least =
            if self.flow.is_crowded() { (self.flow.target() - quiet) / 2 } else { Duration::ZERO };
        if self.has_shed_lately(self.now) {
            // The quiet round trip may have been measured in this very flood.
            return self.flow.queueing().max(latest / 3).max(least).min(self.timeout / 4);
        }
        if self.flow.is_crowded() {
            return least;
        }
        if self.flow.is_unsure() {
            return latest / 8;
        }
        if self.connections.are_all_busy() && self.flow.is_calm() {
            // The first connection to come free takes them, unless that is long in coming.
            return self.timeout / CALM_SHARE;
        }
        // A reply that is overdue shows a queue before it comes.
        let overdue = self.now.saturating_sub(self.silent_since + quiet);
        let is_dense = self.flow.in_flight() >= DENSE_TRAFFIC;
        let tolerance = if is_dense { Duration::ZERO } else { self.timeout / CALM_SHARE };
        let is_busy = is_dense || !self.flow.is_calm();
        if overdue > tolerance || (is_busy && self.flow.has_call_queueing()) {
            MIN_GATHERING.max(overdue.max(self.flow.queueing()) / 2)
        } else {
            Duration::ZERO
        }
    }
}
