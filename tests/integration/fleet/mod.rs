//! Several limiters on one Redis, through links that fail, compared with a naive model.
//!
//! `script.rs` lists what a fleet does, `run.rs` does it, and `model.rs` says what Redis must then
//! hold. `controls.rs` does all three for operators' controls. `FLEET_CASES`
//! and `PROPERTY_SEED` widen the search.

mod controls;
mod model;
mod run;
mod script;

use std::{cell::Cell, fmt::Debug, panic::AssertUnwindSafe};

use futures_util::{FutureExt, StreamExt, stream};
use proptest::{
    strategy::{Just, Strategy, ValueTree},
    test_runner::{Config, RngSeed, TestRunner},
};

use self::run::Servers;
use crate::support::*;

/// A case mostly waits for a breaker to close, so many run side by side.
const CASES_AT_ONCE: usize = 40;

/// A case is a setup and its steps. `run` gets a number of its own each time.
async fn search<Setup: Clone + Debug, Step: Clone + Debug>(
    default_cases: u32,
    cases: impl Strategy<Value = (Setup, Vec<Step>)>,
    run: impl AsyncFn(u32, &Setup, &[Step]) -> Result<(), String>,
) {
    let setting = |name: &str| std::env::var(name).ok().map(|text| text.parse::<u32>().unwrap());
    let rng_seed = RngSeed::Fixed(setting("PROPERTY_SEED").unwrap_or(1).into());
    let mut runner = TestRunner::new(Config { rng_seed, ..Config::default() });
    let runs = Cell::new(0);
    let failure_of = async |(setup, steps): (Setup, Vec<Step>)| {
        runs.set(runs.get() + 1);
        let running = AssertUnwindSafe(run(runs.get(), &setup, &steps));
        let failure =
            running.catch_unwind().await.unwrap_or(Err("it panicked".to_owned())).err()?;
        Some((failure, setup, steps))
    };

    let cases = (0..setting("FLEET_CASES").unwrap_or(default_cases))
        .map(|_| cases.new_tree(&mut runner).unwrap().current());
    let failures = stream::iter(cases)
        .map(&failure_of)
        .buffer_unordered(CASES_AT_ONCE)
        .filter_map(std::future::ready);
    let Some((mut failure, setup, mut steps)) = Box::pin(failures).next().await else { return };

    // Shrinks the case to one in which no step can be left out.
    loop {
        let shorter = stream::iter(shorter_ones(&steps))
            .map(|steps| failure_of((setup.clone(), steps)))
            .buffered(CASES_AT_ONCE)
            .filter_map(std::future::ready);
        let Some(found) = Box::pin(shorter).next().await else { break };
        (failure, _, steps) = found;
    }
    let steps: String = steps.iter().map(|step| format!("\n  {step:?}")).collect();
    panic!("{failure}, after:\n{setup:?}{steps}");
}

/// The steps without each half, then without each quarter, and so on down to single steps.
fn shorter_ones<Step: Clone>(steps: &[Step]) -> Vec<Vec<Step>> {
    let length = steps.len();
    let sizes = std::iter::successors(Some(length / 2), |size| Some(size / 2));
    let without =
        |start: usize, size: usize| [&steps[..start], &steps[length.min(start + size)..]].concat();
    sizes
        .take_while(|size| *size > 0)
        .flat_map(|size| (0..length).step_by(size).map(move |start| without(start, size)))
        .collect()
}

async fn search_counters(servers: Servers, default_cases: u32) {
    search(default_cases, script::any(), async |number, setup, steps| {
        run::run(&servers, number, setup, steps).await
    })
    .await;
}

#[tokio::test]
async fn controls_converge_on_the_latest_change() {
    let redis = Redis::start();
    search(120, (Just(()), controls::steps()), async |number, (), steps| {
        controls::run(&redis, number, steps).await
    })
    .await;
}

#[tokio::test]
async fn redis_holds_what_the_fleet_admitted() {
    let redis = Redis::start();
    let callers = ["alice", "bob"].map(str::to_owned);
    search_counters(Servers { ports: vec![redis.port], callers }, 300).await;
}

#[tokio::test]
async fn cluster_holds_what_the_fleet_admitted() {
    let cluster = Cluster::start().await;
    let ports = cluster.nodes.iter().map(|node| node.port).collect();
    search_counters(Servers { ports, callers: [0, 1].map(|shard| cluster.key_on(shard)) }, 40)
        .await;
}
