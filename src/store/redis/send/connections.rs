//! Which of a runtime's connections to a node a batch goes on.
//!
//! The limiter's own connections have `TCP_NODELAY`, and one is enough. A pool's usually lack it, so
//! a second call on one would wait for the answer to the first. Such a call goes on a spare instead.
//!
//! Until a runtime's main connection is open, it borrows the one on which the server was last probed.
//! Opening one takes several round trips, which can be more than a check's deadline.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::job::Job;
use crate::store::{
    Action,
    redis::connect::{
        connection::{Connection, Purpose},
        server::Server,
    },
};

/// At 5,000 checks a second and a round trip of a millisecond, about six calls are in flight.
const MAX_POOLED: usize = 8;

/// The connection on which a probe from the limiter's own thread last succeeded. Other runtimes
/// borrow it.
pub(super) type Probed = Arc<Mutex<Weak<Connection>>>;

pub(super) struct Connections {
    server: Arc<Server>,
    probed: Probed,
    /// The first is the main one, and the others are spares.
    own: Vec<Arc<Connection>>,
    /// The batches in flight, oldest first, while more than one connection may be in use.
    in_flight: Vec<InFlight>,
    next_id: u64,
}

struct InFlight {
    id: u64,
    connection: Arc<Connection>,
    counters: Counters,
}

/// The hashes of a batch's counters, which say what other batches it must stay in order with.
struct Counters {
    all: SmallVec<[u64; 2]>,
    adjusted: Vec<u64>,
    /// The adjusted counters that are reset, or whose concurrency slot is released or renewed.
    cleared: Vec<u64>,
}

/// A batch's claim on a connection. It must end in [`Connections::release`].
pub(super) struct Claim {
    pub(super) id: u64,
    pub(super) connection: Arc<Connection>,
}

impl Connections {
    pub(super) fn new(server: Arc<Server>, probed: Probed) -> Self {
        let own = vec![Connection::new(server.clone(), Purpose::Main)];
        Self { server, probed, own, in_flight: Vec::new(), next_id: 0 }
    }

    pub(super) fn main(&self) -> Arc<Connection> {
        self.own[0].clone()
    }

    pub(super) fn has_main_socket(&self) -> bool {
        self.own[0].has_socket()
    }

    /// Whether a pool's next call would have to wait for the answer to another.
    pub(super) fn are_all_busy(&self) -> bool {
        self.server.connector.is_pool() && self.in_flight.len() >= MAX_POOLED
    }

    /// `None` if the jobs must wait, because they have to follow calls on two connections.
    pub(super) fn claim(&mut self, jobs: &[Job]) -> Option<Claim> {
        // If adjustments found the main connection closed only later, the next checks would borrow
        // another and overtake them. So they are worth the test of its socket.
        let has_adjustments = jobs.iter().any(|job| !job.action.is_decision());
        let is_open = if has_adjustments { self.own[0].is_alive() } else { self.has_main_socket() };
        let borrowed = if is_open { None } else { self.borrowed() };
        if borrowed.is_none() && self.in_flight.is_empty() && !self.server.connector.is_pool() {
            // One connection keeps its calls in order by itself, so nothing is recorded.
            return Some(Claim { id: 0, connection: self.main() });
        }
        let counters = Counters::of(jobs);
        let mut earlier = self.in_flight.iter().filter(|it| counters.must_follow(&it.counters));
        let connection = match earlier.next().map(|batch| batch.connection.clone()) {
            Some(first) if earlier.any(|it| !Arc::ptr_eq(&it.connection, &first)) => return None,
            Some(only) => only,
            None if self.server.connector.is_pool() => {
                borrowed.unwrap_or_else(|| self.least_busy())
            }
            None => borrowed.unwrap_or_else(|| self.main()),
        };
        self.next_id += 1;
        self.in_flight.push(InFlight {
            id: self.next_id,
            connection: connection.clone(),
            counters,
        });
        Some(Claim { id: self.next_id, connection })
    }

    pub(super) fn release(&mut self, claim_id: u64) {
        self.in_flight.retain(|batch| batch.id != claim_id);
    }

    pub(super) fn release_all(&mut self) {
        self.in_flight.clear();
    }

    fn borrowed(&self) -> Option<Arc<Connection>> {
        let probed = self.probed.lock().upgrade().filter(|probed| probed.is_alive())?;
        self.own[0].connect_in_background();
        Some(probed)
    }

    /// An idle connection, or else the one whose last call left first. No check waits for a spare
    /// to open.
    fn least_busy(&mut self) -> Arc<Connection> {
        let last_call = |connection: &Arc<Connection>| {
            self.in_flight.iter().rposition(|batch| Arc::ptr_eq(&batch.connection, connection))
        };
        if last_call(&self.own[0]).is_none() {
            return self.main();
        }
        let spares = self.own[1..].iter().filter(|spare| spare.has_socket());
        let usable = spares.chain(&self.own[..1]).map(|it| (last_call(it), it));
        match usable.min_by_key(|(last_call, _)| *last_call) {
            Some((None, idle)) if idle.is_alive() => idle.clone(),
            Some((Some(_), busy)) => {
                let busy = busy.clone();
                self.open_spare();
                busy
            }
            _ => self.main(),
        }
    }

    /// Starts to connect one spare: a closed one if any is ready to try again, or else a new one.
    fn open_spare(&mut self) {
        if !self.has_main_socket() {
            return;
        }
        for spare in &self.own[1..] {
            if !spare.has_socket() && spare.connect_in_background() {
                return;
            }
        }
        if self.own.len() < MAX_POOLED {
            let spare = Connection::new(self.server.clone(), Purpose::Spare);
            spare.connect_in_background();
            self.own.push(spare);
        }
    }
}

impl Counters {
    fn of(jobs: &[Job]) -> Self {
        let mut counters = Self {
            all: SmallVec::with_capacity(jobs.len()),
            adjusted: Vec::new(),
            cleared: Vec::new(),
        };
        for job in jobs {
            counters.all.extend(job.counters());
            if !job.action.is_decision() {
                counters.adjusted.extend(job.counters());
                if job.action == Action::Reset || job.request.takes_slots() {
                    counters.cleared.extend(job.counters());
                }
            }
        }
        counters
    }

    /// Checks that run at the same time need no order among themselves. Any job follows an
    /// adjustment of its counter, and a reset follows any job on its counter.
    fn must_follow(&self, earlier: &Self) -> bool {
        let touches = |adjusted: &[u64], all: &[u64]| adjusted.iter().any(|it| all.contains(it));
        touches(&self.cleared, &earlier.all) || touches(&earlier.adjusted, &self.all)
    }
}
