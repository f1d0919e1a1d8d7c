//! How long one change takes to decide, with a short queue and with one ten times as long.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use fastrand::Rng;
use marshalyard::{
    domain::cluster::node::ClusterCapacity,
    proto::TaskKind,
    scheduler::{LastDecision, SchedulerSettings, SchedulingRequest, SchedulingState},
};

use crate::{
    loads::{spec, vcs},
    world::{Millis, SimulatedCluster, gpu_node, scheduling_request},
};

const HOUR: Millis = 3_600_000;

/// Ten users in each team, with jobs of 1 to 64 GPUs, three CPU requests, four limits and three priorities. Half are
/// preemptible, and a fifth name one of the two GPU types. The quotas together are the cluster.
struct Source {
    rng: Rng,
    teams: i64,
    asks: HashMap<(i32, bool, usize, u8, u8), Arc<SchedulingRequest>>,
}

impl Source {
    fn submit(&mut self, world: &mut SimulatedCluster) {
        let rng = &mut self.rng;
        let gpus = [1, 1, 1, 1, 2, 2, 4, 4, 8, 8, 16, 32, 64][rng.usize(..13)];
        let key @ (_, preemptible, limit, cpu, gpu_type) =
            (gpus, gpus > 16 || rng.u8(..11) < 4, rng.usize(..4), rng.u8(..3), rng.u8(..10).min(2));
        let like = self.asks.entry(key).or_insert_with(|| {
            let mut spec = spec(gpus, 8, preemptible, [None, Some(4 * HOUR), Some(12 * HOUR), Some(48 * HOUR)][limit]);
            let resources = spec.resources.get_or_insert_default();
            resources.cpu = Some((gpus.min(8) << cpu).to_string());
            resources.gpu_type = ["a100", "h100"].get(usize::from(gpu_type)).map(|name| name.to_string());
            scheduling_request(0, "", TaskKind::Job, spec)
        });
        let account =
            (marshalyard::domain::tenancy::vc::VcId(rng.i64(1..=self.teams)), format!("user-{}", rng.u8(..10)));
        let ask = SchedulingRequest::new(account, TaskKind::Job, preemptible, like.shape.clone(), like.max_run_time);
        world.submit(ask.into(), [100, 100, 150, 200][rng.usize(..4)], rng.i64(HOUR / 6..4 * HOUR), 30_000);
    }
}

fn percentile(times: &mut [Duration], percent: usize) -> f64 {
    times.sort();
    times[(times.len() - 1) * percent / 100].as_secs_f64() * 1000.0
}

/// Returns the 99th percentile, in milliseconds.
fn measure(queued: usize, teams: i64, changes: usize) -> f64 {
    let nodes = (0..teams * 2).map(|index| gpu_node(format!("node-{index}"), ["a100", "h100"][index as usize % 2], 8));
    let (mut world, mut source) = (
        SimulatedCluster::new(SchedulerSettings::default(), nodes),
        Source { rng: Rng::with_seed(2), teams, asks: HashMap::new() },
    );
    world.set_vcs(vcs(teams, Some(16)));
    (0..queued + teams as usize * 8).for_each(|_| source.submit(&mut world));
    // Long enough for reservations to be due, and for jobs to end.
    world.decide_until_stable(|_, _| {});
    world.advance_time(HOUR / 6);
    world.run_until(HOUR / 5, |_, _| {});

    let (mut rng, mut times, mut decisions) = (Rng::with_seed(3), Vec::new(), 0);
    while times.len() < changes {
        let (job, mut began) = (rng.usize(..world.jobs.len()), Instant::now());
        let waits = matches!(&world.jobs[job].scheduling_state, SchedulingState::Waiting(claim) if claim.last_decision == LastDecision::None);
        match rng.u8(..100) {
            ..45 => drop(world.advance_time(Millis::MAX)),
            45..85 => source.submit(&mut world),
            85..90 if waits => world.stop(job, false),
            90..95 if waits => {
                world.jobs[job].priority = 300;
                world.enqueue(job, LastDecision::None, None);
            }
            95 => world.set_vcs(vcs(teams, Some(rng.i32(16..18))).skip(rng.usize(..teams as usize)).take(1)),
            kind @ 96.. => {
                let mut nodes = world.capacity.nodes().to_vec();
                let node = &mut nodes[rng.usize(..teams as usize * 2)];
                if kind == 96 {
                    node.is_cordoned ^= true;
                } else {
                    node.used_by_other_pods.cpu_millis = rng.u64(..2000);
                }
                world.capacity = ClusterCapacity::from_nodes(nodes);
                // The launcher's work, not the scheduler's.
                began = Instant::now();
            }
            _ => continue,
        }
        let decided = world.decide();
        times.push(began.elapsed());
        decisions += decided.len();
        decided.into_iter().for_each(|decision| world.apply_decision(decision));
    }
    let count = |is: fn(&SchedulingState) -> bool| world.jobs.iter().filter(|job| is(&job.scheduling_state)).count();
    let (waiting, live) =
        (count(|it| matches!(it, SchedulingState::Waiting(_))), count(|it| matches!(it, SchedulingState::Live(_))));
    let [median, p99, most] = [50, 99, 100].map(|percent| percentile(&mut times, percent));
    println!(
        "  {waiting:>7} queued, {live} live, {decisions} decisions: median {median:.2} ms, p99 {p99:.2} ms, at most {most:.2} ms"
    );
    p99
}

pub fn run(is_full: bool) {
    let (queued, teams, changes) = if is_full { (100_000, 1000, 3000) } else { (200, 8, 20) };
    println!("\nDeciding after each of {changes} changes, with {teams} virtual clusters and {} nodes:", teams * 2);
    let (short, long) = (measure(queued, teams, changes), measure(queued * 10, teams, changes));
    println!("  p99 with ten times the queue: {:.2} times as long", long / short);
}
