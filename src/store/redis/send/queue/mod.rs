//! The jobs that wait for one server: when they leave, and which are shed. Nothing here does I/O or
//! reads a clock.
//!
//! While Redis keeps up, jobs leave in the order in which they came. Otherwise the
//! [lanes](super::lanes) take turns for the room that the [`Flow`] has, and light lanes need none.
//! A check is shed only once it can no longer be answered, or if the queue is full. For a moment
//! after that the queue is *overloaded*, and sends each lane's newest checks first, since the oldest
//! would only reach Redis too late.

#[cfg(test)]
mod simulation;

use std::{collections::VecDeque, time::Duration};

use foldhash::HashSet;

use super::{
    batch::MAX_JOBS,
    flow::{Call, Flow},
    job::Job,
    lanes::{Drawn, LIGHT_CHECKS, Lanes, Order},
};
use crate::store::redis::connect::timing::{Patience, Timeliness};

/// Larger batches overlap less, and are no faster.
const BATCH_JOBS: usize = 96;
const _: () = assert!(BATCH_JOBS <= MAX_JOBS);
/// Keeps one script within about a millisecond. Light lanes may have as much in flight.
const BATCH_WEIGHT: usize = 256;
/// With this weight in flight, jobs gather for a shared call, until it is full or for
/// [`SHORT_GATHERING`].
const GATHERING_WEIGHT: usize = 24;
pub(super) const SHORT_GATHERING: Duration = Duration::from_millis(1);
/// With so many calls in flight, they gather for [`LONG_GATHERING`]. At 5,000 checks a second and a
/// round trip of 1 ms, about six are in flight.
const GATHERING_CALLS: usize = 8;
const LONG_GATHERING: Duration = Duration::from_millis(8);
/// An overload is over once nothing has been shed for so many deadlines.
pub(super) const OVERLOAD_DEADLINES: u32 = 2;

pub(super) struct Queue {
    timeout: Duration,
    flow: Flow,
    lanes: Lanes,
    /// In the order of arrival. A batch takes them first, so that no check overtakes an adjustment
    /// of its own counters.
    adjustments: VecDeque<Job>,
    /// The number and the weight of all the jobs that wait.
    len: usize,
    weight: usize,
    /// How many jobs have come. Each has its number in this count.
    arrivals: u64,
    calls_in_flight: usize,
    light_weight_in_flight: usize,
    last_departure: Duration,
    /// `Duration::MAX` means that the overload starts with the next job. A queue that follows an
    /// outage needs that, since nobody knows how long the outage will last.
    overloaded_until: Duration,
}

/// What a batch has taken from its queue. [`Queue::finish`] must give it back.
pub(super) struct Departure {
    pub(super) patience: Patience,
    call: Call,
    drawn: Drawn,
    light_weight: usize,
}

/// The jobs that are being picked for a batch.
struct Picked {
    jobs: Vec<Job>,
    weight: usize,
    max_weight: usize,
}

impl Picked {
    fn has_room(&self) -> bool {
        self.jobs.len() < BATCH_JOBS && self.weight < self.max_weight
    }

    /// Returns whether there is room for another.
    fn add(&mut self, job: Job) -> bool {
        self.weight += job.weight;
        self.jobs.push(job);
        self.has_room()
    }
}

impl Queue {
    pub(super) fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            flow: Flow::new(),
            lanes: Lanes::default(),
            adjustments: VecDeque::new(),
            len: 0,
            weight: 0,
            arrivals: 0,
            calls_in_flight: 0,
            light_weight_in_flight: 0,
            last_departure: Duration::ZERO,
            overloaded_until: Duration::ZERO,
        }
    }

    /// An empty queue to follow this one, whose calls have been given up. If this one was overloaded or
    /// had much in flight, it starts as overloaded. A flood may be what has silenced the server, and would
    /// do so again.
    pub(super) fn successor(&self, now: Duration) -> Self {
        let mut next = Self::new(self.timeout);
        if self.is_overloaded(now) || self.flow.in_flight() >= BATCH_WEIGHT {
            next.flow = self.flow.after_silence();
            next.overloaded_until = Duration::MAX;
        }
        next
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn adjustments(&self) -> usize {
        self.adjustments.len()
    }

    pub(super) fn checks(&self) -> usize {
        self.len - self.adjustments.len()
    }

    pub(super) fn calls_in_flight(&self) -> usize {
        self.calls_in_flight
    }

    /// Queues a new job. Its deadline comes as the time that it has left, and is put on the clock
    /// of `now`.
    pub(super) fn push(&mut self, mut job: Job, now: Duration) {
        if self.len == 0 && self.calls_in_flight == 0 && !self.is_overloaded(now) {
            // What was learned under an earlier load must not hold back the next burst.
            self.flow = Flow::new();
        }
        if self.overloaded_until == Duration::MAX {
            self.extend_overload(now);
        }
        self.arrivals += 1;
        job.arrival = self.arrivals;
        job.has_waited_elsewhere = job.deadline < self.timeout;
        job.deadline += now;
        self.put_back(job);
    }

    /// Gives a job that has not run its old place.
    #[inline]
    pub(super) fn put_back(&mut self, job: Job) {
        self.len += 1;
        self.weight += job.weight;
        if job.action.is_decision() {
            self.lanes.push(job);
        } else {
            let place = self.adjustments.partition_point(|other| other.arrival < job.arrival);
            self.adjustments.insert(place, job);
        }
    }

    pub(super) fn is_due(&self, now: Duration) -> bool {
        let is_full = self.len >= BATCH_JOBS || self.weight >= BATCH_WEIGHT;
        let has_gathered = is_full || now >= self.last_departure + self.gathering_time();
        self.len > 0 && has_gathered && (self.has_room() || self.has_light_checks())
    }

    fn gathering_time(&self) -> Duration {
        if self.calls_in_flight >= GATHERING_CALLS {
            LONG_GATHERING
        } else if self.flow.in_flight() >= GATHERING_WEIGHT {
            SHORT_GATHERING
        } else {
            Duration::ZERO
        }
    }

    /// Whether the flow has room for a call that is worth making. To fill each small gap would keep
    /// the calls small, and the server slow.
    fn has_room(&self) -> bool {
        self.flow.room() >= self.weight.min(BATCH_JOBS).min(self.flow.limit() / 2)
    }

    fn has_light_checks(&self) -> bool {
        self.light_weight_in_flight < BATCH_WEIGHT && self.lanes.light().next().is_some()
    }

    /// The next batch, if one is due. Its jobs are in the order in which they came.
    pub(super) fn take(&mut self, now: Duration) -> Option<(Vec<Job>, Departure)> {
        if !self.is_due(now) {
            return None;
        }
        let has_light = self.has_light_checks();
        let is_overloaded = self.is_overloaded(now);
        let order = if self.calls_in_flight < GATHERING_CALLS && self.weight <= self.flow.room() {
            Order::Arrival
        } else if has_light {
            Order::OnlyLight
        } else if is_overloaded {
            Order::NewestInTurns
        } else {
            Order::OldestInTurns
        };
        let is_light = order == Order::OnlyLight;
        let max_weight = if is_light { BATCH_WEIGHT } else { self.flow.room().min(BATCH_WEIGHT) };
        let jobs = Vec::with_capacity(self.len.min(BATCH_JOBS));
        let mut picked = Picked { jobs, weight: 0, max_weight };
        self.pick_adjustments(&mut picked, is_light);
        let adjustments_weight = picked.weight;
        let mut drawn = Drawn::new();
        if picked.has_room() {
            drawn = self.lanes.draw(order, |job| picked.add(job));
        }
        let Picked { mut jobs, weight, .. } = picked;
        jobs.sort_unstable_by_key(|job| job.arrival);

        let light_weight = if is_light { weight - adjustments_weight } else { 0 };
        self.len -= jobs.len();
        self.weight -= weight;
        self.calls_in_flight += 1;
        self.light_weight_in_flight += light_weight;
        // Checks that a light batch leaves behind do not start to gather anew.
        if !is_light || self.len == 0 {
            self.last_departure = now;
        }
        // One light check gives its whole batch full patience, in whatever order that was drawn.
        let patience = match (has_light, is_overloaded) {
            (true, _) => Patience::Full,
            (false, false) => Patience::Busy,
            (false, true) => Patience::Overloaded,
        };
        Some((jobs, Departure { patience, call: self.flow.start(weight), drawn, light_weight }))
    }

    /// Adjustments go first. If many are waiting, a light batch takes only those that its checks
    /// must follow, or the others would leave it no room for its checks.
    fn pick_adjustments(&mut self, picked: &mut Picked, is_light: bool) {
        if !is_light || self.adjustments.len() <= LIGHT_CHECKS / 2 {
            while picked.has_room()
                && let Some(job) = self.adjustments.pop_front()
            {
                picked.add(job);
            }
            return;
        }
        let needed: HashSet<u64> = self.lanes.light().flat_map(Job::counters).collect();
        let is_needed = |job: &Job| job.counters().any(|counter| needed.contains(&counter));
        let mut start = 0;
        while picked.has_room()
            && let Some(offset) = self.adjustments.range(start..).position(is_needed)
            && let Some(job) = self.adjustments.remove(start + offset)
        {
            start += offset;
            picked.add(job);
        }
    }

    pub(super) fn finish(&mut self, departure: &Departure, timeliness: Timeliness, now: Duration) {
        self.calls_in_flight -= 1;
        self.light_weight_in_flight -= departure.light_weight;
        self.lanes.release(&departure.drawn);
        self.flow.finish(departure.call, timeliness, self.is_overloaded(now));
    }

    /// Takes out the jobs that have no more than `min_time_left` left at `now`.
    pub(super) fn expire(&mut self, now: Duration, min_time_left: Duration) -> Vec<Job> {
        let time = now.saturating_add(min_time_left);
        let mut expired = Vec::new();
        self.lanes.expire(time, &mut expired);
        if !expired.is_empty() {
            self.extend_overload(now);
        }
        while self.adjustments.front().is_some_and(|job| job.deadline <= time) {
            expired.extend(self.adjustments.pop_front());
        }
        self.len -= expired.len();
        self.weight -= expired.iter().map(|job| job.weight).sum::<usize>();
        expired
    }

    /// Takes out the newest check of the lane that has the most waiting.
    pub(super) fn shed_one(&mut self, now: Duration) -> Option<Job> {
        let job = self.lanes.pop_longest()?;
        self.len -= 1;
        self.weight -= job.weight;
        self.extend_overload(now);
        Some(job)
    }

    fn extend_overload(&mut self, now: Duration) {
        self.overloaded_until = now + self.timeout * OVERLOAD_DEADLINES;
    }

    pub(super) fn is_overloaded(&self, now: Duration) -> bool {
        now < self.overloaded_until
    }
}
