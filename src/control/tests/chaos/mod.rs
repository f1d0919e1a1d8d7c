//! This chaos test checks that no fault loses, repeats or leaks work, and that no stream has a gap.
//!
//! Clients submit, kill and follow jobs on simulated nodes, and one more client watches all events. Meanwhile
//! `faults.rs` causes faults, which may overlap. Afterwards `checks.rs` compares what the clients saw, what the store
//! holds and what happened on the nodes. `YARD_FAULTS` sets the number of faults, and `YARD_SEED` chooses the faults
//! and the jobs. `tests/cluster/chaos.rs` does the same with real servers, PostgreSQL and pods.

mod checks;
mod clients;
mod faults;

use std::{cell::Cell, collections::BTreeMap};

use fastrand::Rng;
use futures::future::join_all;
use tokio::time::{sleep, timeout};

use self::{
    checks::RoundHistory,
    clients::ChaosClient,
    faults::{Fault, FaultInjector},
};
use super::simulated_server::{HOUR, SimulatedServer};
use crate::control::TaskControlSettings;

const NODES: usize = 4;
const SUBMITTING_CLIENTS: usize = 5;
/// Each round has a new server and a new cluster, so that a failure's history is short enough to read.
const FAULTS_PER_ROUND: usize = 40;

/// What the rounds so far have done.
#[derive(Debug, Default)]
struct Totals {
    faults: BTreeMap<Fault, usize>,
    jobs: usize,
    attempts: usize,
    events: usize,
}

async fn run_round(seed: u64, totals: &mut Totals) {
    println!("round with YARD_SEED={seed}");
    let mut rng = Rng::with_seed(seed);
    // With the default, a job that meets many faults would fail, and the checks could not demand its success.
    let settings = TaskControlSettings { max_faults: u16::MAX, ..TaskControlSettings::default() };
    let server = SimulatedServer::start_with_settings(NODES, settings).await;
    let admin = server.admin().await;

    let faults_are_over = Cell::new(false);
    let submitters = [(); SUBMITTING_CLIENTS].map(|()| ChaosClient::new(&server, &admin, rng.fork()));
    let submit_jobs = join_all(submitters.map(async |mut client| {
        let mut jobs = Vec::new();
        while !faults_are_over.get() {
            jobs.push(client.run_job().await);
        }
        jobs
    }));
    let watcher = ChaosClient::new(&server, &admin, rng.fork());
    let mut injector = FaultInjector::new(&server, rng.fork());
    let inject_faults = async {
        injector.inject(FAULTS_PER_ROUND, &mut totals.faults).await;
        faults_are_over.set(true);
    };
    let run = async {
        let ((), jobs) = tokio::join!(inject_faults, submit_jobs);
        // The garbage collector and the watcher get time to catch up.
        sleep(HOUR / 60).await;
        jobs
    };

    let mut watched_events = Vec::new();
    let jobs = tokio::select! {
        jobs = timeout(24 * HOUR, run) => jobs,
        () = watcher.watch_events(&mut watched_events) => unreachable!(),
    };
    let Ok(jobs) = jobs else { panic!("these jobs have not ended: {:#?}", checks::unfinished_tasks(&server).await) };

    let jobs = Vec::from_iter(jobs.into_iter().flatten());
    totals.jobs += jobs.len();
    totals.events += watched_events.len();
    let history = RoundHistory { jobs, watched_events, node_outages: injector.node_outages };
    totals.attempts += history.check(&server).await;
}

#[tokio::test]
async fn no_fault_on_simulated_nodes_loses_repeats_or_leaks_work() {
    let setting = |name, default: u64| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let first_seed = setting("YARD_SEED", 1);
    let rounds = setting("YARD_FAULTS", 80).div_ceil(FAULTS_PER_ROUND as u64);

    let mut totals = Totals::default();
    for seed in first_seed..first_seed + rounds {
        run_round(seed, &mut totals).await;
    }
    println!("{totals:?}");
    assert!(totals.attempts > totals.jobs, "no job was interrupted");
}
