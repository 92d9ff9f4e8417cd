//! What is known of one server: how to reach it, its clock, and when it last answered.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use tokio::time::Instant;

use super::{
    connector::Connector,
    settings::Settings,
    sharding::{Grouping, ShardTest},
};
use crate::{
    clock::TimeSource,
    model::{Error, ErrorKind},
    store::time::Moment,
};

pub(crate) struct Server {
    pub(crate) settings: Arc<Settings>,
    pub(crate) connector: Connector,
    pub(crate) is_cluster_node: bool,
    /// Known once a connection has been made.
    grouping: Mutex<Option<Grouping>>,
    /// A connection that was made under an earlier generation is not used again.
    generation: AtomicU64,
    time: Mutex<ServerTime>,
}

/// What the script needs to know about time.
#[derive(Clone, Copy)]
pub(crate) struct Timing {
    /// The time to use in place of Redis's.
    pub(crate) given: Option<u64>,
    /// The latest time seen.
    pub(crate) floor: u64,
    /// What the server's time is thought to be when it runs the call. Windows are chosen by it.
    pub(crate) expected: u64,
    /// How long after a window's end the script still accepts that window.
    pub(crate) leeway: u64,
    /// This instance's time.
    own: u64,
}

struct ServerTime {
    /// The time at which the server ran the last call, less this instance's time at the reply.
    offset: i64,
    /// How long that call took. Like the offset, it is in milliseconds.
    round_trip: u64,
    latest: u64,
    answered: Instant,
}

impl Server {
    pub(crate) fn new(
        settings: Arc<Settings>,
        connector: Connector,
        is_cluster_node: bool,
    ) -> Self {
        let time = Mutex::new(ServerTime {
            offset: 0,
            round_trip: 0,
            latest: 0,
            answered: Instant::now(),
        });
        Self {
            settings,
            connector,
            is_cluster_node,
            grouping: Mutex::new(None),
            generation: AtomicU64::new(0),
            time,
        }
    }

    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Ordering::Relaxed) + self.connector.generation()
    }

    pub(crate) fn grouping(&self) -> Grouping {
        self.known_grouping().unwrap_or(Grouping::ByCaller)
    }

    pub(crate) fn known_grouping(&self) -> Option<Grouping> {
        *self.grouping.lock()
    }

    /// Makes sure that the server has taken the connection, and is not about to hang up on it.
    pub(crate) async fn prove(&self, connection: &mut MultiplexedConnection) -> Result<(), Error> {
        ShardTest { connection, prefix: &self.settings.prefix, is_sharded: true }.touch().await
    }

    /// Finds out how the server is sharded, which may have changed since the last connection.
    pub(crate) async fn detect_sharding(
        &self,
        connection: &mut MultiplexedConnection,
    ) -> Result<(), Error> {
        let Settings { prefix, is_sharded, .. } = &*self.settings;
        let mut test = ShardTest { connection, prefix, is_sharded: *is_sharded };
        let found =
            if self.is_cluster_node { test.cluster_node().await } else { test.one_address().await };
        let mut grouping = self.grouping.lock();
        match found {
            Ok(found) => *grouping = Some(found),
            // A server that takes no writes at present, or has a shard down, can still serve some.
            Err(error) if error.kind() == ErrorKind::Redis && grouping.is_some() => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Makes every runtime connect anew.
    pub(crate) fn discard_connections(&self) {
        self.generation.fetch_add(1, Ordering::Relaxed);
    }

    /// Whether the server has stopped answering, given that a call has `waited` so long for it.
    ///
    /// One that is flooded or distant is silent for a while too, so it gets most of a deadline.
    pub(crate) fn is_silent(&self, waited: Duration) -> bool {
        let (time, timeout) = (self.time.lock(), self.settings.timeout);
        waited.min(time.answered.elapsed()) >= timeout * 7 / 8
    }

    pub(crate) fn timing(&self, leeway: u64) -> Timing {
        let (own, time) = (self.settings.clock.now_ms(), self.time.lock());
        let given = (self.settings.time_source == TimeSource::Instance).then_some(own);
        // A first try expects to take as long as the last call. A second may be late but not early.
        let on_the_way = if leeway == 0 { time.round_trip } else { 0 };
        let shown = given.unwrap_or((own + on_the_way).saturating_add_signed(time.offset));
        let expected = Moment::new(shown, time.latest).now;
        Timing { given, floor: time.latest, expected, leeway, own }
    }

    /// Learns the time that the server has `shown`, and returns the moment at which it decided.
    pub(crate) fn observe(&self, shown: u64, timing: Timing) -> Moment {
        let mut time = self.time.lock();
        time.latest = Moment::new(shown, time.latest).now;
        time.answered = Instant::now();
        let own = self.settings.clock.now_ms();
        time.round_trip = own.saturating_sub(timing.own);
        if timing.given.is_none() {
            time.offset = (shown as i64).saturating_sub_unsigned(own);
            self.settings.ledger.set_clock_offset(time.offset);
        }
        Moment::new(shown, timing.floor)
    }
}
