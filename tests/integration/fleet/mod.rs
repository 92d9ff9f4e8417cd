//! Several limiters on one Redis, through links that fail, compared with a naive model.
//!
//! `script.rs` lists what a fleet does, `run.rs` does it, and `model.rs` says what Redis must then
//! hold. `FLEET_CASES` and `PROPERTY_SEED` widen the search.

mod model;
mod run;
mod script;

use std::{cell::Cell, panic::AssertUnwindSafe};

use futures_util::{FutureExt, StreamExt, stream};
use proptest::{
    strategy::{Strategy, ValueTree},
    test_runner::{Config, RngSeed, TestRunner},
};

use self::{run::Servers, script::Script};
use crate::support::*;

/// A case mostly waits for a breaker to close, so many run side by side.
const CASES_AT_ONCE: usize = 40;

async fn search(servers: &Servers, default_cases: u32) {
    let setting = |name: &str| std::env::var(name).ok().map(|text| text.parse::<u32>().unwrap());
    let rng_seed = RngSeed::Fixed(setting("PROPERTY_SEED").unwrap_or(1).into());
    let mut runner = TestRunner::new(Config { rng_seed, ..Config::default() });
    let runs = Cell::new(0);
    let failure_of = async |script: &Script| {
        runs.set(runs.get() + 1);
        let running = AssertUnwindSafe(run::run(servers, runs.get(), script));
        running.catch_unwind().await.unwrap_or(Err("it panicked".to_owned())).err()
    };

    let scripts = (0..setting("FLEET_CASES").unwrap_or(default_cases))
        .map(|_| script::any().new_tree(&mut runner).unwrap().current());
    let failures = stream::iter(scripts)
        .map(async |script| Some((failure_of(&script).await?, script)))
        .buffer_unordered(CASES_AT_ONCE)
        .filter_map(std::future::ready);
    let Some((mut failure, mut script)) = Box::pin(failures).next().await else { return };

    // Shrinks the script to one in which no step can be left out.
    loop {
        let shorter = stream::iter(script.shorter_ones())
            .map(async |script| Some((failure_of(&script).await?, script)))
            .buffered(CASES_AT_ONCE)
            .filter_map(std::future::ready);
        let Some(found) = Box::pin(shorter).next().await else { break };
        (failure, script) = found;
    }
    panic!("{failure}, after:\n{script}");
}

#[tokio::test]
async fn redis_holds_what_the_fleet_admitted() {
    let redis = Redis::start();
    let callers = ["alice", "bob"].map(str::to_owned);
    search(&Servers { ports: vec![redis.port], callers }, 300).await;
}

#[tokio::test]
async fn cluster_holds_what_the_fleet_admitted() {
    let cluster = Cluster::start().await;
    let ports = cluster.nodes.iter().map(|node| node.port).collect();
    search(&Servers { ports, callers: [0, 1].map(|shard| cluster.key_on(shard)) }, 40).await;
}
