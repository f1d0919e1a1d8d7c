//! This module replays a workload through the simulated cluster, and reports the utilisation and the waiting times.

use std::{collections::BTreeMap, sync::Arc};

use marshalyard::{
    proto::Assignment,
    scheduler::{SchedulingDecision, SchedulingRequest},
};

use crate::world::{Millis, SimulatedCluster, millis_since_start};

/// A job, and the time at which it is submitted.
pub struct Arrival {
    pub time: Millis,
    pub request: Arc<SchedulingRequest>,
    pub priority: i32,
    /// How long the job has to run to finish.
    pub run_duration: Millis,
    /// How long an attempt takes to exit after it is told to stop.
    pub stop_duration: Millis,
}

/// The time during which one attempt ran. An attempt whose work was lost to a preemption has no interval.
pub struct WorkInterval {
    pub job: usize,
    pub gpus: i64,
    /// When the job was submitted, or when its previous interval ended.
    pub queued_at: Millis,
    pub start: Millis,
    pub end: Millis,
}

/// The outcome of replaying a workload.
pub struct Replay {
    pub intervals: Vec<WorkInterval>,
    pub preemptions: i32,
    /// The GPU time that attempts held without producing work that was kept.
    pub lost_gpu_millis: i64,
}

/// Replays `arrivals`, which are sorted by time. Without `saves_checkpoints`, a preempted job starts from the
/// beginning. `on_admission` sees where each attempt starts.
pub fn run(
    mut cluster: SimulatedCluster,
    arrivals: &[Arrival],
    saves_checkpoints: bool,
    mut on_admission: impl FnMut(&Assignment),
) -> Replay {
    let mut observe = |_: &SimulatedCluster, decision: &SchedulingDecision| {
        if let SchedulingDecision::Admit(_, assignment) = decision {
            on_admission(assignment);
        }
    };
    for simultaneous in arrivals.chunk_by(|earlier, later| earlier.time == later.time) {
        cluster.decide_until_stable(&mut observe);
        while cluster.advance_time(simultaneous[0].time) && cluster.now < simultaneous[0].time {
            cluster.decide_until_stable(&mut observe);
        }
        for Arrival { request, priority, run_duration, stop_duration, .. } in simultaneous {
            let job = cluster.submit(request.clone(), *priority, *run_duration, *stop_duration);
            cluster.jobs[job].checkpointed_intervals = saves_checkpoints.then(Vec::new);
        }
    }
    cluster.run_until(Millis::MAX, observe);

    let mut intervals = Vec::new();
    for (job, simulated) in cluster.jobs.iter().enumerate() {
        let last_attempt = simulated.started_at.zip(simulated.ended_at).expect("a job never ran to its end");
        let mut queued_at = simulated.submitted_at;
        for (start, end) in simulated.checkpointed_intervals.iter().flatten().copied().chain([last_attempt]) {
            intervals.push(WorkInterval {
                job,
                gpus: simulated.request.demand.requested.gpus as i64,
                queued_at,
                start,
                end,
            });
            queued_at = end;
        }
    }

    let held_gpu_millis: i64 = cluster
        .usage_spans
        .iter()
        .map(|span| span.gpus as i64 * (millis_since_start(span.end) - millis_since_start(span.start)))
        .sum();
    let useful_gpu_millis: i64 = intervals.iter().map(|interval| interval.gpus * (interval.end - interval.start)).sum();
    let lost_gpu_millis = held_gpu_millis - useful_gpu_millis;
    Replay { intervals, preemptions: cluster.jobs.iter().map(|job| job.attempts - 1).sum(), lost_gpu_millis }
}

/// Sums of GPU-milliseconds over a replay. An attempt whose work was lost counts as idle GPUs, and as waiting time.
#[derive(Default)]
pub struct GpuTime {
    /// When the last job ended.
    end: Millis,
    work: i64,
    work_while_waiting: i64,
    capacity_while_waiting: i64,
}

fn percent(part: i64, whole: i64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

impl GpuTime {
    /// The percentage of GPUs that were busy while any job waited.
    pub fn busy_percent_while_waiting(&self) -> f64 {
        percent(self.work_while_waiting, self.capacity_while_waiting)
    }
}

impl Replay {
    pub fn gpu_time(&self, cluster_gpus: i64) -> GpuTime {
        // For each time, the change in the number of waiting jobs and the change in the number of busy GPUs.
        let mut changes = BTreeMap::<Millis, (i64, i64)>::new();
        for &WorkInterval { gpus, queued_at, start, end, .. } in &self.intervals {
            for (time, waiting, busy) in [(queued_at, 1, 0), (start, -1, gpus), (end, 0, -gpus)] {
                let (waiting_change, busy_change) = changes.entry(time).or_default();
                *waiting_change += waiting;
                *busy_change += busy;
            }
        }

        let mut sums = GpuTime::default();
        let mut waiting_jobs = 0;
        let mut busy_gpus = 0;
        for (time, (waiting_change, busy_change)) in changes {
            let elapsed = time - sums.end;
            sums.work += busy_gpus * elapsed;
            if waiting_jobs > 0 {
                sums.work_while_waiting += busy_gpus * elapsed;
                sums.capacity_while_waiting += cluster_gpus * elapsed;
            }
            sums.end = time;
            waiting_jobs += waiting_change;
            busy_gpus += busy_change;
        }
        sums
    }
}

/// Prints a replay's figures, with times in units of `unit_millis`. Returns when the last job ended, and the percentage
/// of GPUs that were busy while jobs waited.
pub fn report(title: &str, replay: &Replay, cluster_gpus: i64, (unit_millis, unit): (Millis, &str)) -> (Millis, f64) {
    let Replay { intervals, preemptions, lost_gpu_millis } = replay;
    let gpu_time @ GpuTime { end, work, .. } = replay.gpu_time(cluster_gpus);
    // How long each job waited in all, grouped by the job's number of GPUs.
    let mut waits_by_size = BTreeMap::<i64, BTreeMap<usize, Millis>>::new();
    for &WorkInterval { job, gpus, queued_at, start, .. } in intervals {
        *waits_by_size.entry(gpus).or_default().entry(job).or_default() += start - queued_at;
    }

    let in_units = |time: Millis| time as f64 / unit_millis as f64;
    let utilisation_while_waiting = gpu_time.busy_percent_while_waiting();
    println!(
        "\n{title}: {} jobs, all done after {:.1} {unit} (at best {:.1})",
        waits_by_size.values().map(BTreeMap::len).sum::<usize>(),
        in_units(end),
        in_units(work / cluster_gpus)
    );
    println!(
        "  utilisation {:.1}%, and {:.1}% while work waits; {preemptions} evictions lost {:.1}% of the work",
        percent(work, cluster_gpus * end),
        utilisation_while_waiting,
        percent(*lost_gpu_millis, work)
    );
    for (gpus, waits) in waits_by_size {
        let mean = waits.values().sum::<i64>() / waits.len() as i64;
        let longest = waits.values().copied().max().unwrap_or(0);
        println!(
            "  {gpus:>2} GPUs: {:>5} jobs wait {:>6.1} {unit} on average, at most {:>6.1}",
            waits.len(),
            in_units(mean),
            in_units(longest)
        );
    }
    (end, utilisation_while_waiting)
}
