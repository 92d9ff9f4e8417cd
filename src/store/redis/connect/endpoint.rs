use std::sync::Arc;

use redis::ConnectionInfo;

use super::{connector::AnyPool, sentinel::MasterSource};
use crate::model::Error;

/// Which servers to talk to.
#[derive(Clone)]
pub(crate) enum Endpoint {
    Pool(Arc<dyn AnyPool>),
    Direct(ConnectionInfo),
    Sentinel { name: String, sources: Vec<MasterSource> },
    Cluster { first_seed: ConnectionInfo, others: Vec<ConnectionInfo> },
}

impl Endpoint {
    pub(crate) fn of_seeds(seeds: Vec<ConnectionInfo>) -> Result<Self, Error> {
        let mut seeds = seeds.into_iter();
        let first_seed =
            seeds.next().ok_or_else(|| Error::invalid("a Cluster needs at least one node"))?;
        Ok(Self::Cluster { first_seed, others: seeds.collect() })
    }
}
