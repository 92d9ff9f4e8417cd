//! Which of a runtime's connections to a node a batch goes on.
//!
//! The limiter's own connections have `TCP_NODELAY`, and one is enough. A pool's usually lack it, so
//! a second small call on one would wait for the answer to the first. Under light load, such a call
//! goes on a spare connection instead, unless that could reorder the operations on a counter.

use std::sync::Arc;

use super::job::Job;
use crate::store::redis::connect::{connection::Connection, server::Server};

/// At 5,000 checks a second and a round trip of a millisecond, about six calls are in flight.
const MAX_POOLED: usize = 8;

pub(crate) struct Connections {
    server: Arc<Server>,
    /// The first is the main one, and the others are spares.
    all: Vec<Arc<Connection>>,
    /// For a pool: each batch in flight.
    in_flight: Vec<InFlight>,
    next_id: u64,
}

struct InFlight {
    id: u64,
    connection: usize,
    counters: Vec<u64>,
}

/// A batch's claim on a connection. It must end in [`Connections::release`].
pub(crate) struct Claim {
    pub(crate) id: u64,
    pub(crate) connection: Arc<Connection>,
}

impl Connections {
    pub(crate) fn new(server: Arc<Server>) -> Self {
        Self {
            all: vec![Connection::new(server.clone())],
            server,
            in_flight: Vec::new(),
            next_id: 0,
        }
    }

    pub(crate) fn main(&self) -> Arc<Connection> {
        self.all[0].clone()
    }

    /// `None` if the jobs must wait, because their counters are in flight on two connections.
    pub(crate) fn claim<'a>(
        &mut self,
        jobs: impl Iterator<Item = &'a Job>,
        is_light: bool,
    ) -> Option<Claim> {
        if !self.server.connector.is_pool() {
            return Some(Claim { id: 0, connection: self.main() });
        }
        let mut counters: Vec<u64> =
            jobs.flat_map(|job| job.pending.checks()).map(|check| check.counter_hash).collect();
        counters.dedup();
        let connection = if is_light || self.in_flight.iter().any(|batch| batch.connection > 0) {
            let shares_counter =
                |batch: &&InFlight| counters.iter().any(|counter| batch.counters.contains(counter));
            let mut bound_to =
                self.in_flight.iter().filter(shares_counter).map(|batch| batch.connection);
            match bound_to.next() {
                Some(first) if bound_to.any(|other| other != first) => return None,
                Some(only) => only,
                None if is_light => self.idle_connection(),
                None => 0,
            }
        } else {
            0
        };
        self.next_id += 1;
        self.in_flight.push(InFlight { id: self.next_id, connection, counters });
        Some(Claim { id: self.next_id, connection: self.all[connection].clone() })
    }

    pub(crate) fn release(&mut self, claim_id: u64) {
        self.in_flight.retain(|batch| batch.id != claim_id);
    }

    /// The first that is open and idle, or else the main one. No check waits for a spare to open.
    fn idle_connection(&mut self) -> usize {
        let is_idle = |index: &usize| self.in_flight.iter().all(|batch| batch.connection != *index);
        let idle: Vec<usize> = (0..MAX_POOLED).filter(is_idle).collect();
        for index in idle {
            if index == self.all.len() {
                self.all.push(Connection::spare(self.server.clone()));
            }
            if index == 0 || self.all[index].is_open() {
                return index;
            }
            if self.all[0].is_open() && self.all[index].open_soon() {
                break;
            }
        }
        0
    }
}
