//! This module measures how long the scheduler takes to decide after one change, and how that time grows with ten times
//! as many queued tasks or ten times as many live tasks.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use fastrand::Rng;
use marshalyard::{
    domain::{base::id::VcId, cluster::node::ClusterCapacity},
    proto::TaskKind,
    scheduler::{LastDecision, SchedulerSettings, SchedulingRequest, SchedulingState},
};

use crate::{
    loads::{spec, vcs},
    world::{Millis, SimulatedCluster, gpu_node, scheduling_request},
};

const HOUR: Millis = 3_600_000;

/// Submits random jobs from ten users in each virtual cluster.
///
/// The jobs have 1 to 64 GPUs, three CPU requests, four run-time limits and three priorities. About half are
/// preemptible, and a fifth name one of the two GPU types.
struct JobGenerator {
    rng: Rng,
    vc_count: i64,
    /// A request for each combination of GPUs, preemptibility, run-time limit, CPUs and GPU type. All jobs with one
    /// combination share that request's `TaskShape`.
    templates: HashMap<(i32, bool, usize, u8, u8), Arc<SchedulingRequest>>,
}

impl JobGenerator {
    fn submit(&mut self, cluster: &mut SimulatedCluster) {
        let rng = &mut self.rng;
        let gpus = [1, 1, 1, 1, 2, 2, 4, 4, 8, 8, 16, 32, 64][rng.usize(..13)];
        let preemptible = gpus > 16 || rng.u8(..11) < 4;
        let limit_choice = rng.usize(..4);
        let cpu_choice = rng.u8(..3);
        let gpu_type_choice = rng.u8(..10).min(2);

        let key = (gpus, preemptible, limit_choice, cpu_choice, gpu_type_choice);
        let template = self.templates.entry(key).or_insert_with(|| {
            let max_run_time = [None, Some(4 * HOUR), Some(12 * HOUR), Some(48 * HOUR)][limit_choice];
            let mut spec = spec(gpus, 8, preemptible, max_run_time);
            let resources = spec.resources.get_or_insert_default();
            resources.cpu = Some((gpus.min(8) << cpu_choice).to_string());
            resources.gpu_type = ["a100", "h100"].get(usize::from(gpu_type_choice)).map(|name| name.to_string());
            scheduling_request(0, "", TaskKind::Job, spec)
        });

        let account = (VcId(rng.i64(1..=self.vc_count)), format!("user-{}", rng.u8(..10)));
        let request =
            SchedulingRequest::new(account, TaskKind::Job, preemptible, template.shape.clone(), template.max_run_time);
        let priority = [100, 100, 150, 200][rng.usize(..4)];
        let run_duration = rng.i64(HOUR / 6..4 * HOUR);
        cluster.submit(request.into(), priority, run_duration, 30_000);
    }
}

/// Sorts `times`, and returns a percentile of them in milliseconds.
fn percentile(times: &mut [Duration], percent: usize) -> f64 {
    times.sort();
    times[(times.len() - 1) * percent / 100].as_secs_f64() * 1000.0
}

/// Times the scheduling cycle that follows each of `changes` random changes, with about `queued` jobs waiting. Prints
/// the figures, and returns the 99th percentile in milliseconds.
fn measure(queued: usize, vc_count: i64, changes: usize) -> f64 {
    let nodes =
        (0..vc_count * 2).map(|index| gpu_node(format!("node-{index}"), ["a100", "h100"][index as usize % 2], 8));
    let mut cluster = SimulatedCluster::new(SchedulerSettings::default(), nodes);
    let mut generator = JobGenerator { rng: Rng::with_seed(2), vc_count, templates: HashMap::new() };

    // Each virtual cluster has a quota of two nodes, so the quotas add up to the whole cluster.
    cluster.set_vcs(vcs(vc_count, Some(16)));
    (0..queued + vc_count as usize * 8).for_each(|_| generator.submit(&mut cluster));

    // Run for long enough that reservations are due and jobs end.
    cluster.decide_until_stable(|_, _| {});
    cluster.advance_time(HOUR / 6);
    cluster.run_until(HOUR / 5, |_, _| {});

    let mut rng = Rng::with_seed(3);
    let mut times = Vec::new();
    let mut decision_count = 0;
    while times.len() < changes {
        let job = rng.usize(..cluster.jobs.len());
        let mut started_at = Instant::now();
        let is_queued = match &cluster.jobs[job].scheduling_state {
            SchedulingState::Waiting(waiting) => waiting.last_decision == LastDecision::None,
            _ => false,
        };

        // The change is one of: time passing, a submit, a kill, a new priority, a new quota, or a change of a node.
        match rng.u8(..100) {
            ..45 => drop(cluster.advance_time(Millis::MAX)),
            45..85 => generator.submit(&mut cluster),
            85..90 if is_queued => cluster.stop(job, false),
            90..95 if is_queued => {
                cluster.jobs[job].priority = 300;
                cluster.enqueue(job, LastDecision::None, None);
            }
            95 => cluster.set_vcs(vcs(vc_count, Some(rng.i32(16..18))).skip(rng.usize(..vc_count as usize)).take(1)),
            kind @ 96.. => {
                let mut nodes = cluster.capacity.nodes().to_vec();
                let node = &mut nodes[rng.usize(..vc_count as usize * 2)];
                if kind == 96 {
                    node.is_cordoned ^= true;
                } else {
                    node.used_by_other_pods.cpu_millis = rng.u64(..2000);
                }
                cluster.capacity = ClusterCapacity::from_nodes(nodes);
                // In the server, the launcher builds the `ClusterCapacity` and not the scheduler, so that is not timed.
                started_at = Instant::now();
            }
            _ => continue,
        }

        let decisions = cluster.decide();
        times.push(started_at.elapsed());
        decision_count += decisions.len();
        decisions.into_iter().for_each(|decision| cluster.apply_decision(decision));
    }

    let count = |predicate: fn(&SchedulingState) -> bool| {
        cluster.jobs.iter().filter(|job| predicate(&job.scheduling_state)).count()
    };
    let waiting = count(|state| matches!(state, SchedulingState::Waiting(_)));
    let live = count(|state| matches!(state, SchedulingState::Live(_)));
    let [median, p99, longest] = [50, 99, 100].map(|percent| percentile(&mut times, percent));
    println!(
        "  {waiting:>7} queued, {live} live, {decision_count} decisions: \
         median {median:.2} ms, p99 {p99:.2} ms, at most {longest:.2} ms"
    );
    p99
}

/// Fills `node_count` nodes with one-GPU jobs of one virtual cluster. Then, again and again, one job ends and a new job
/// takes its GPU. Prints the median time of the cycle that admits the new job, and returns it in milliseconds.
fn measure_turnover(node_count: usize, changes: usize) -> f64 {
    let nodes = (0..node_count).map(|index| gpu_node(format!("node-{index}"), "a100", 8));
    let mut cluster = SimulatedCluster::new(SchedulerSettings::default(), nodes);
    cluster.set_vcs(vcs(1, Some(8 * node_count as i32)));
    let request = scheduling_request(1, "ana", TaskKind::Job, spec(1, 8, false, None));
    let live_count = 8 * node_count;
    for _ in 0..live_count {
        cluster.submit(request.clone(), 100, 100 * HOUR, 0);
    }
    cluster.decide_until_stable(|_, _| {});

    let mut times = Vec::new();
    for job in 0..changes {
        cluster.end_attempt(job);
        cluster.submit(request.clone(), 100, 100 * HOUR, 0);
        let started_at = Instant::now();
        let decisions = cluster.decide();
        times.push(started_at.elapsed());
        assert_eq!(decisions.len(), 1);
        decisions.into_iter().for_each(|decision| cluster.apply_decision(decision));
    }
    let median = percentile(&mut times, 50);
    println!("  {live_count:>7} live: median {median:.4} ms");
    median
}

/// Fills `node_count` nodes with jobs of one virtual cluster, and keeps 1,000 more jobs waiting, so that every cycle
/// plans reservations. The jobs have 1 to 16 GPUs, and four in five have a run-time limit. Then, again and again, the
/// next job ends and a new job joins the queue. Prints the times of the cycles, and returns their median in
/// milliseconds.
///
/// With `has_quota`, the quota is the whole cluster, and the jobs wait for that quota. Otherwise they wait for nodes.
fn measure_turnover_with_queue(node_count: usize, has_quota: bool, changes: usize) -> f64 {
    let nodes = (0..node_count).map(|index| gpu_node(format!("node-{index}"), "a100", 8));
    let mut cluster = SimulatedCluster::new(SchedulerSettings::default(), nodes);
    cluster.set_vcs(vcs(1, has_quota.then_some(8 * node_count as i32)));
    let mut requests = Vec::new();
    for gpus in [1, 1, 1, 1, 1, 1, 2, 4, 8, 16] {
        for limit in [None, Some(100 * HOUR), Some(200 * HOUR), Some(300 * HOUR), Some(400 * HOUR)] {
            requests.push((gpus, scheduling_request(1, "ana", TaskKind::Job, spec(gpus, 8, false, limit))));
        }
    }
    let mut rng = Rng::with_seed(4);
    let mut submit = |cluster: &mut SimulatedCluster| {
        let (gpus, request) = rng.choice(&requests).unwrap();
        cluster.submit(request.clone(), 100, rng.i64(HOUR..50 * HOUR), 0);
        *gpus as usize
    };
    let mut requested_gpus = 0;
    while requested_gpus < 8 * node_count {
        requested_gpus += submit(&mut cluster);
    }
    (0..1000).for_each(|_| _ = submit(&mut cluster));
    cluster.decide_until_stable(|_, _| {});

    let mut times = Vec::new();
    for _ in 0..changes {
        cluster.advance_time(Millis::MAX);
        submit(&mut cluster);
        let started_at = Instant::now();
        let decisions = cluster.decide();
        times.push(started_at.elapsed());
        decisions.into_iter().for_each(|decision| cluster.apply_decision(decision));
    }
    let [median, p99] = [50, 99].map(|percent| percentile(&mut times, percent));
    println!("  {node_count:>7} nodes: median {median:.3} ms, p99 {p99:.3} ms");
    median
}

/// Measures at two lengths of the queue and at two numbers of live tasks, and prints the ratios.
pub fn run(is_full_size: bool) {
    let (queued, vc_count, changes) = if is_full_size { (100_000, 1000, 3000) } else { (200, 8, 20) };
    println!(
        "\nDeciding after each of {changes} changes, with {vc_count} virtual clusters and {} nodes:",
        vc_count * 2
    );
    let short_queue_p99 = measure(queued, vc_count, changes);
    let long_queue_p99 = measure(queued * 10, vc_count, changes);
    println!("  p99 with ten times the queue: {:.2} times as long", long_queue_p99 / short_queue_p99);

    println!("\nReplacing one job on a full cluster, {changes} times:");
    let node_count = if is_full_size { 500 } else { 4 };
    let [small, large] = [node_count, 10 * node_count].map(|node_count| measure_turnover(node_count, changes));
    println!("  with ten times the nodes and the live tasks: {:.2} times as long", large / small);

    let changes = changes.min(1000);
    for (has_quota, awaited) in [(true, "quota"), (false, "nodes")] {
        println!("\nReplacing one job on a full cluster while 1000 jobs wait for {awaited}, {changes} times:");
        let measure = |node_count| measure_turnover_with_queue(node_count, has_quota, changes);
        let [small, large] = [node_count, 10 * node_count].map(measure);
        println!("  with ten times the nodes and the live tasks: {:.2} times as long", large / small);
    }
}
