//! The loads that are replayed.

use std::time::Duration;

use fastrand::Rng;
use marshalyard::{
    proto::{PytorchSpec, Quota, Resources, TaskKind, TaskSpec, VirtualCluster},
    scheduler::SchedulerSettings,
};

use crate::{
    first_come,
    replay::{self, Arrival},
    world::{Millis, SimulatedCluster, gpu_node, scheduling_request},
};

const MINUTE: Millis = 60_000;

pub fn vcs(count: i64, gpus: Option<i32>) -> impl Iterator<Item = VirtualCluster> {
    let quota = gpus.map(|gpus| Quota { gpus: [("any".into(), gpus)].into(), ..Quota::default() });
    (1..=count).map(move |uid| VirtualCluster {
        name: format!("team-{uid}"),
        uid,
        quota: quota.clone(),
        ..VirtualCluster::default()
    })
}

/// In replicas of up to `most` GPUs.
pub fn spec(gpus: i32, most: i32, preemptible: bool, limit: Option<Millis>) -> TaskSpec {
    TaskSpec {
        resources: Some(Resources { gpus: Some(gpus.min(most)), ..Resources::default() }),
        pytorch: (gpus > most).then(|| PytorchSpec { nodes: Some(gpus / most), ..PytorchSpec::default() }),
        preemptible: Some(preemptible),
        max_run_time: limit.map(|limit| format!("{limit}ms")),
        ..TaskSpec::default()
    }
}

/// Short preemptible jobs, faster than they can run.
pub fn burst(is_full: bool) {
    let teams = if is_full { 30 } else { 2 };
    for (layout, node_fit, size, most) in [
        ("one pool", false, 20, 20),
        ("nodes of 20 GPUs, one pod a job", true, 20, 20),
        ("nodes of 8 GPUs, one pod a GPU", true, 8, 1),
    ] {
        let mut arrivals = Vec::new();
        for (gpus, count, length, priority, every) in
            [(1, 350, 200, 100, 100), (5, 100, 500, 150, 500), (20, 50, 1000, 200, 1200)]
        {
            for vc in 1..=teams {
                let ask = scheduling_request(vc, "user", TaskKind::Job, spec(gpus, most, true, Some(length)));
                arrivals.extend((0..count).map(|index| Arrival {
                    time: index * every,
                    ask: ask.clone(),
                    priority,
                    length,
                    grace: 0,
                }));
            }
        }
        let settings =
            SchedulerSettings { node_fit, min_run_time: Duration::from_millis(500), ..SchedulerSettings::default() };
        let mut world =
            SimulatedCluster::new(settings, (0..teams * 20 / size).map(|index| gpu_node(index, "a100", size as u64)));
        world.set_vcs(vcs(teams, Some(20)));
        arrivals.sort_by_key(|arrival| arrival.time);
        let (end, _) =
            replay::report(&format!("Burst, {layout}"), &replay::run(world, &arrivals, false), teams * 20, (1000, "s"));
        assert!(!is_full || end <= 69_000, "it is to be done within 69 s");
    }
}

/// A day of jobs that ask for 1.05 times what 512 GPUs can do.
pub fn day(is_full: bool) {
    let (nodes, length_of_day) = (64, if is_full { 24 * 60 * MINUTE } else { 60 * MINUTE });
    for (title, teams, quota, preemptible, saves) in [
        ("one team, nothing preemptible", 1, None, 0.0, false),
        ("four teams with quotas, half preemptible and saving when stopped", 4, Some(128), 0.5, true),
        ("the same, but starting from nothing after an eviction", 4, Some(128), 0.5, false),
    ] {
        let (mut rng, mut arrivals, mut work) = (Rng::with_seed(1), Vec::new(), 0);
        while work < nodes * 8 * length_of_day * 105 / 100 {
            let gpus = [(40, 1), (55, 2), (70, 4), (85, 8), (93, 16), (98, 32), (100, 64)];
            let (draw, length) = (rng.u8(..100), (5.0 * 48f64.powf(rng.f64()) * MINUTE as f64) as Millis);
            let gpus = gpus.into_iter().find(|(below, _)| draw < *below).map_or(1, |(_, gpus)| gpus);
            // People ask for up to three times what they need, and one in ten names no limit.
            let limit = (rng.u8(..10) > 0).then(|| (length as f64 * (1.0 + 2.0 * rng.f64())) as Millis);
            let spec = spec(gpus, 8, rng.f64() < preemptible, limit);
            let ask = scheduling_request(rng.i64(1..=teams), &format!("user-{}", rng.u8(..8)), TaskKind::Job, spec);
            arrivals.push(Arrival { time: rng.i64(0..length_of_day), ask, priority: 100, length, grace: 30_000 });
            work += i64::from(gpus) * length;
        }
        arrivals.sort_by_key(|arrival| arrival.time);
        let mut world =
            SimulatedCluster::new(SchedulerSettings::default(), (0..nodes).map(|index| gpu_node(index, "a100", 8)));
        world.set_vcs(vcs(teams, quota));
        let (_, busy) =
            replay::report(&format!("Day, {title}"), &replay::run(world, &arrivals, saves), nodes * 8, (MINUTE, "min"));
        assert!(
            !is_full || busy >= 90.0 || (preemptible > 0.0 && !saves),
            "90% of the GPUs are to be busy while work waits"
        );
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
