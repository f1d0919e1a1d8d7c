//! This module generates and replays the two workloads that measure utilisation: a burst of short jobs, and a whole
//! day.

use std::time::Duration;

use fastrand::Rng;
use marshalyard::{
    proto::{PytorchSpec, Quota, Resources, TaskKind, TaskSpec, Topology, VirtualCluster},
    scheduler::SchedulerSettings,
};

use crate::{
    first_come,
    replay::{self, Arrival},
    world::{Millis, SimulatedCluster, gpu_node, scheduling_request},
};

pub const MINUTE: Millis = 60_000;
/// How many nodes of 8 GPUs a day's jobs are made for.
pub const DAY_NODES: i64 = 64;

/// Returns `count` virtual clusters with uids from 1. If `quota_gpus` is given, each has a quota of that many GPUs of
/// any type.
pub fn vcs(count: i64, quota_gpus: Option<i32>) -> impl Iterator<Item = VirtualCluster> {
    let quota = quota_gpus.map(|gpus| Quota { gpus: [("any".into(), gpus)].into(), ..Quota::default() });
    (1..=count).map(move |uid| VirtualCluster {
        name: format!("team-{uid}"),
        uid,
        quota: quota.clone(),
        ..VirtualCluster::default()
    })
}

/// Returns the spec of a job with `gpus` GPUs in all, split into replicas of up to `gpus_per_replica`.
pub fn spec(gpus: i32, gpus_per_replica: i32, preemptible: bool, max_run_time: Option<Millis>) -> TaskSpec {
    TaskSpec {
        resources: Some(Resources { gpus: Some(gpus.min(gpus_per_replica)), ..Resources::default() }),
        pytorch: (gpus > gpus_per_replica)
            .then(|| PytorchSpec { nodes: Some(gpus / gpus_per_replica), ..PytorchSpec::default() }),
        preemptible: Some(preemptible),
        max_run_time: max_run_time.map(|millis| format!("{millis}ms")),
        ..TaskSpec::default()
    }
}

/// Replays short preemptible jobs that arrive faster than they can run, on three layouts of nodes.
pub fn burst(is_full_size: bool) {
    let vc_count = if is_full_size { 30 } else { 2 };
    for (layout, node_fit, gpus_per_node, gpus_per_replica) in [
        ("one pool", false, 20, 20),
        ("nodes of 20 GPUs, one pod a job", true, 20, 20),
        ("nodes of 8 GPUs, one pod a GPU", true, 8, 1),
    ] {
        let mut arrivals = Vec::new();
        for (gpus, count, run_duration, priority, arrival_interval) in
            [(1, 350, 200, 100, 100), (5, 100, 500, 150, 500), (20, 50, 1000, 200, 1200)]
        {
            for vc in 1..=vc_count {
                let request = scheduling_request(
                    vc,
                    "user",
                    TaskKind::Job,
                    spec(gpus, gpus_per_replica, true, Some(run_duration)),
                );
                arrivals.extend((0..count).map(|index| Arrival {
                    time: index * arrival_interval,
                    request: request.clone(),
                    priority,
                    run_duration,
                    stop_duration: 0,
                }));
            }
        }

        let settings =
            SchedulerSettings { node_fit, min_run_time: Duration::from_millis(500), ..SchedulerSettings::default() };
        let nodes = (0..vc_count * 20 / gpus_per_node).map(|index| gpu_node(index, "a100", gpus_per_node as u64));
        let mut cluster = SimulatedCluster::new(settings, nodes);
        cluster.set_vcs(vcs(vc_count, Some(20)));
        arrivals.sort_by_key(|arrival| arrival.time);

        let outcome = replay::run(cluster, &arrivals, false, |_| {});
        let (end, _) = replay::report(&format!("Burst, {layout}"), &outcome, vc_count * 20, (1000, "s"));
        assert!(!is_full_size || end <= 69_000, "it is to be done within 69 s");
    }
}

/// Generates a day of jobs that ask for 1.05 times the work that `DAY_NODES` can do. Each gang gets `topology`.
pub fn day_of_jobs(
    seed: u64,
    is_full_size: bool,
    vc_count: i64,
    preemptible_share: f64,
    topology: Option<Topology>,
) -> Vec<Arrival> {
    let length_of_day = if is_full_size { 24 * 60 * MINUTE } else { 60 * MINUTE };
    let mut rng = Rng::with_seed(seed);
    let mut arrivals = Vec::new();
    let mut total_gpu_millis = 0;
    while total_gpu_millis < DAY_NODES * 8 * length_of_day * 105 / 100 {
        // Each pair is a cumulative percentage and a GPU count: 40% of the jobs have 1 GPU, the next 15% have 2,
        // and so on.
        let sizes = [(40, 1), (55, 2), (70, 4), (85, 8), (93, 16), (98, 32), (100, 64)];
        let draw = rng.u8(..100);
        let drawn_size = sizes.into_iter().find(|(cumulative_percent, _)| draw < *cumulative_percent);
        let gpus = drawn_size.map_or(1, |(_, gpus)| gpus);
        // Run times are log-uniform between 5 minutes and 4 hours.
        let run_duration = (5.0 * 48f64.powf(rng.f64()) * MINUTE as f64) as Millis;
        // A job's `max_run_time` is up to three times its real run time, and one job in ten has no limit.
        let max_run_time = (rng.u8(..10) > 0).then(|| (run_duration as f64 * (1.0 + 2.0 * rng.f64())) as Millis);
        let spec = spec(gpus, 8, rng.f64() < preemptible_share, max_run_time);
        let spec = TaskSpec { topology: topology.clone().filter(|_| spec.pytorch.is_some()), ..spec };
        let request = scheduling_request(rng.i64(1..=vc_count), &format!("user-{}", rng.u8(..8)), TaskKind::Job, spec);
        arrivals.push(Arrival {
            time: rng.i64(0..length_of_day),
            request,
            priority: 100,
            run_duration,
            stop_duration: 30_000,
        });
        total_gpu_millis += i64::from(gpus) * run_duration;
    }
    arrivals.sort_by_key(|arrival| arrival.time);
    arrivals
}

/// Replays a day of jobs under three sets of rules.
pub fn day(is_full_size: bool) {
    let nodes = DAY_NODES;
    for (title, vc_count, quota, preemptible_share, saves_checkpoints) in [
        ("one team, nothing preemptible", 1, None, 0.0, false),
        ("four teams with quotas, half preemptible and saving when stopped", 4, Some(128), 0.5, true),
        ("the same, but starting from nothing after an eviction", 4, Some(128), 0.5, false),
    ] {
        let arrivals = day_of_jobs(1, is_full_size, vc_count, preemptible_share, None);
        let mut cluster =
            SimulatedCluster::new(SchedulerSettings::default(), (0..nodes).map(|index| gpu_node(index, "a100", 8)));
        cluster.set_vcs(vcs(vc_count, quota));

        let outcome = replay::run(cluster, &arrivals, saves_checkpoints, |_| {});
        let (_, busy_percent) = replay::report(&format!("Day, {title}"), &outcome, nodes * 8, (MINUTE, "min"));
        let loses_work = preemptible_share > 0.0 && !saves_checkpoints;
        assert!(!is_full_size || busy_percent >= 90.0 || loses_work, "90% of the GPUs are to be busy while work waits");

        if quota.is_none() {
            replay::report(
                "The same jobs in strict first-come order",
                &first_come::run(nodes as usize, &arrivals),
                nodes * 8,
                (MINUTE, "min"),
            );
        }
    }
}
