//! This module runs large jobs on 16,000 GPUs that fail, hang and fall sick, to measure how much of the jobs' time is
//! useful with and without healing. The scheduler and the detector of sick nodes are the real ones.
//!
//! The rate of interruptions is the one that Meta published for Llama 3. The other constants are assumptions. A few
//! spare nodes run small preemptible jobs, as they would in a shared cluster.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use marshalyard::{
    domain::{
        base::id::AttemptId,
        cluster::node::ClusterCapacity,
        health::sick_nodes::{JobRun, QuarantineSettings, RunOutcome, SickNodeDetector},
    },
    proto::{NodeRestriction, TaskKind, TaskSpec},
    scheduler::{SchedulerSettings, SchedulingDecision, SchedulingState},
};

use crate::{
    loads::{MINUTE, spec, vcs},
    world::{Millis, SimulatedCluster, gpu_node, job_index, job_task_id, scheduling_request, timestamp_at},
};

const HOUR: Millis = 60 * MINUTE;
/// The mean time between two interruptions on 2,000 nodes of 8 GPUs.
const INTERRUPTION_INTERVAL: Millis = 3 * HOUR;
/// The shares of the interruptions that are hangs, and that leave their node sick. The others are single crashes.
const HANG_SHARE: f64 = 0.2;
const SICK_NODE_SHARE: f64 = 0.2;
/// A sick node looks healthy to Kubernetes, and crashes every job within ten minutes, until someone repairs it.
const REPAIR_TIME: Millis = 24 * HOUR;
/// Without healing, a person notices a hang at a random time within this long.
const MAX_TIME_TO_NOTICE: Millis = 4 * HOUR;
const STALL_TIMEOUT: Millis = 15 * MINUTE;
const CHECKPOINT_INTERVAL: Millis = 5 * MINUTE;
/// How long an attempt takes from its admission to its first step, and from a failure until its pods are gone.
const START_TIME: Millis = 2 * MINUTE;
const STOP_TIME: Millis = MINUTE / 2;
const RETRY_BACKOFF: Millis = 1000;

/// Something that the simulation has planned.
enum PlannedEvent {
    Interruption,
    /// An attempt that made no progress after `failed_at` has been stopped.
    AttemptEnds {
        job: usize,
        attempt: i32,
        node: String,
        failed_at: Millis,
    },
    QuarantineEnds(String),
}

struct Simulation {
    cluster: SimulatedCluster,
    all_nodes: ClusterCapacity,
    has_healing: bool,
    /// Interruptions have random numbers of their own, so that both runs of one seed get the same interruptions.
    interruption_rng: Rng,
    rng: Rng,
    /// The events by their time and by the order in which they were planned.
    planned: BTreeMap<(Millis, usize), PlannedEvent>,
    planned_count: usize,
    /// The spec of each job. The large jobs come first.
    specs: Vec<TaskSpec>,
    large_jobs: usize,
    /// The latest attempt of each job that has not ended.
    runs: BTreeMap<usize, Option<JobRun>>,
    /// When each sick node will have been repaired.
    repair_times: BTreeMap<String, Millis>,
    detector: SickNodeDetector,
    quarantined: BTreeSet<String>,
    totals: Totals,
}

#[derive(Default)]
struct Totals {
    /// The large jobs' time whose work was kept.
    useful_time: Millis,
    large_job_failures: usize,
    small_job_failures: usize,
    quarantines: usize,
    healthy_nodes_quarantined: usize,
}

impl Simulation {
    fn plan(&mut self, time: Millis, event: PlannedEvent) {
        self.planned_count += 1;
        self.planned.insert((time, self.planned_count), event);
    }

    fn submit(&mut self, spec: TaskSpec, run_duration: Millis) {
        let owner = format!("user-{}", self.specs.len() % 8);
        let request = scheduling_request(1, &owner, TaskKind::Job, spec.clone());
        let job = self.cluster.submit(request, 100, run_duration, STOP_TIME);
        self.specs.push(spec);
        self.runs.insert(job, None);
    }

    fn is_sick(&self, node: &str) -> bool {
        self.repair_times.get(node).is_some_and(|repaired_at| *repaired_at > self.cluster.now)
    }

    /// Runs the scheduler, and plans the crash of each attempt that starts on a sick node.
    fn admit_jobs(&mut self) {
        let mut admitted = Vec::new();
        self.cluster.decide_until_stable(|_, decision| {
            if let SchedulingDecision::Admit(task, assignment) = decision {
                admitted.push((job_index(*task), assignment.nodes.clone()));
            }
        });
        for (job, nodes) in admitted {
            let attempt = self.cluster.jobs[job].attempts;
            for node in Vec::from_iter(nodes.iter().filter(|node| self.is_sick(node)).cloned()) {
                let failed_at = self.cluster.now + self.rng.i64(START_TIME..10 * MINUTE);
                self.plan(failed_at + STOP_TIME, PlannedEvent::AttemptEnds { job, attempt, node, failed_at });
            }
            let run = JobRun {
                attempt: AttemptId { task: job_task_id(job), number: attempt },
                owner: self.cluster.jobs[job].request.owner.clone(),
                program: job as u64,
                gpus_by_node: nodes.into_iter().map(|node| (node, 8)).collect(),
                admitted_at: timestamp_at(self.cluster.now),
                outcome: RunOutcome::Running,
            };
            self.runs.insert(job, Some(run));
        }
    }

    fn live_run(&self, job: usize) -> Option<&JobRun> {
        let is_live = matches!(self.cluster.jobs[job].scheduling_state, SchedulingState::Live(_));
        self.runs.get(&job)?.as_ref().filter(|_| is_live)
    }

    /// Interrupts whatever runs on a random node, and plans the next interruption.
    fn interrupt(&mut self) {
        let now = self.cluster.now;
        let rng = &mut self.interruption_rng;
        let node = rng.usize(..self.all_nodes.nodes().len()).to_string();
        let kind = rng.f64();
        let time_to_notice = rng.i64(0..MAX_TIME_TO_NOTICE);
        let mean_interval = INTERRUPTION_INTERVAL as f64 * 2000.0 / self.all_nodes.nodes().len() as f64;
        let next = now + (-mean_interval * (1.0 - rng.f64()).ln()) as Millis;
        self.plan(next, PlannedEvent::Interruption);

        if kind >= 1.0 - SICK_NODE_SHARE {
            self.repair_times.insert(node.clone(), now + REPAIR_TIME);
        }
        let hang_time = if self.has_healing { STALL_TIMEOUT.min(time_to_notice) } else { time_to_notice };
        let ends_at = now + STOP_TIME + if kind < HANG_SHARE { hang_time } else { 0 };
        let is_on_node = |job: &usize| self.live_run(*job).is_some_and(|run| run.gpus_by_node.contains_key(&node));
        if let Some(job) = self.runs.keys().copied().find(is_on_node) {
            let attempt = self.cluster.jobs[job].attempts;
            self.plan(ends_at, PlannedEvent::AttemptEnds { job, attempt, node, failed_at: now });
        }
    }

    /// When the job's live attempt stopped making progress, which may be long before the attempt ends.
    fn progress_end(&self, job: usize, failed_at: Millis) -> Millis {
        let earlier_failures = self.planned.values().filter_map(|event| match event {
            PlannedEvent::AttemptEnds { job: other, attempt, failed_at, .. } => {
                (*other == job && *attempt == self.cluster.jobs[job].attempts).then_some(*failed_at)
            }
            _ => None,
        });
        earlier_failures.fold(failed_at, Millis::min)
    }

    /// Counts the work of a large job's live attempt up to the attempt's last checkpoint before `failed_at`.
    fn count_useful_time(&mut self, job: usize, failed_at: Millis) {
        let worked = self.progress_end(job, failed_at) - self.cluster.jobs[job].started_at.unwrap() - START_TIME;
        self.totals.useful_time += worked.max(0) / CHECKPOINT_INTERVAL * CHECKPOINT_INTERVAL;
    }

    fn fail_attempt(&mut self, job: usize, attempt: i32, node: String, failed_at: Millis) {
        let Some(run) = self.live_run(job).filter(|run| run.attempt.number == attempt).cloned() else { return };
        let is_large = job < self.large_jobs;
        if is_large {
            self.count_useful_time(job, failed_at);
            self.totals.large_job_failures += 1;
        } else {
            self.totals.small_job_failures += 1;
        }
        self.cluster.fail_attempt(job, self.specs[job].clone(), &node, RETRY_BACKOFF, self.has_healing && is_large);
        self.record_run(JobRun { outcome: RunOutcome::FailedOn(node), ..run });
    }

    /// Gives the detector one attempt, and quarantines the nodes that it finds sick.
    fn record_run(&mut self, run: JobRun) {
        let settings = QuarantineSettings::default();
        let sick_nodes = self.detector.record(&run, &settings, timestamp_at(self.cluster.now));
        for node in sick_nodes.into_iter().map(|node| node.name) {
            let may_quarantine = self.has_healing && self.quarantined.len() < settings.max_quarantined(2000);
            if may_quarantine && self.quarantined.insert(node.clone()) {
                self.totals.quarantines += 1;
                self.totals.healthy_nodes_quarantined += usize::from(!self.repair_times.contains_key(&node));
                self.detector.forget_node(&node);
                self.plan(
                    self.cluster.now + settings.duration.as_millis() as Millis,
                    PlannedEvent::QuarantineEnds(node),
                );
                self.apply_quarantines();
            }
        }
    }

    fn apply_quarantines(&mut self) {
        let restriction =
            |node: &String| NodeRestriction { node: node.clone(), quarantined: true, ..Default::default() };
        self.cluster.capacity =
            self.all_nodes.with_restrictions(&Vec::from_iter(self.quarantined.iter().map(restriction)));
    }

    fn run_until(&mut self, end: Millis, spare_nodes: usize) {
        let mut next_report = 0;
        while self.cluster.now < end {
            while self.runs.len() < self.large_jobs + spare_nodes + 5 {
                let run_duration = self.rng.i64(HOUR..4 * HOUR);
                self.submit(spec(8, 8, true, None), run_duration);
            }
            self.admit_jobs();

            self.cluster.advance_time(self.planned.keys().next().map_or(end, |(time, _)| end.min(*time)));
            let ended = Vec::from_iter(self.runs.extract_if(.., |job, _| self.cluster.jobs[*job].ended_at.is_some()));
            for run in ended.into_iter().filter_map(|(_, run)| run) {
                self.record_run(JobRun { outcome: RunOutcome::Succeeded, ..run });
            }
            if self.cluster.now >= next_report {
                next_report = self.cluster.now + 5 * MINUTE;
                for job in self.detector.jobs_awaiting_good_run() {
                    self.live_run(job_index(job)).cloned().into_iter().for_each(|run| self.record_run(run));
                }
            }

            while let Some(due) = self.planned.first_entry().filter(|first| first.key().0 <= self.cluster.now) {
                match due.remove() {
                    PlannedEvent::Interruption => self.interrupt(),
                    PlannedEvent::AttemptEnds { job, attempt, node, failed_at } => {
                        self.fail_attempt(job, attempt, node, failed_at)
                    }
                    PlannedEvent::QuarantineEnds(node) => {
                        self.quarantined.remove(&node);
                        self.apply_quarantines();
                    }
                }
            }
        }
    }
}

/// Simulates `large_jobs` jobs that share `nodes` nodes until `end`.
fn simulate(seed: u64, nodes: usize, large_jobs: usize, end: Millis, has_healing: bool) -> Totals {
    let spare_nodes = nodes / 50;
    let mut cluster = SimulatedCluster::new(
        SchedulerSettings::default(),
        (0..nodes + spare_nodes).map(|node| gpu_node(node, "h100", 8)),
    );
    cluster.set_vcs(vcs(1, Some(8 * nodes as i32)));
    let mut simulation = Simulation {
        all_nodes: cluster.capacity.clone(),
        cluster,
        has_healing,
        interruption_rng: Rng::with_seed(seed),
        rng: Rng::with_seed(seed + 1000),
        planned: BTreeMap::new(),
        planned_count: 0,
        specs: Vec::new(),
        large_jobs,
        runs: BTreeMap::new(),
        repair_times: BTreeMap::new(),
        detector: SickNodeDetector::default(),
        quarantined: BTreeSet::new(),
        totals: Totals::default(),
    };
    for _ in 0..large_jobs {
        simulation.submit(spec(8 * (nodes / large_jobs) as i32, 8, false, None), 2 * end);
    }
    simulation.plan(HOUR, PlannedEvent::Interruption);
    simulation.run_until(end, spare_nodes);

    for job in 0..large_jobs {
        if simulation.live_run(job).is_some() {
            simulation.count_useful_time(job, end);
        }
    }
    simulation.totals
}

pub fn run(is_full_size: bool) {
    let (nodes, days, seeds) = if is_full_size { (2000, 14, 3) } else { (100, 1, 1) };
    let end = days * 24 * HOUR;
    let large_jobs = 2;
    println!("\nGoodput, {large_jobs} jobs of {} GPUs, {seeds} runs of {days} days:", 8 * nodes / large_jobs);
    for (title, has_healing) in [("without healing", false), ("with healing", true)] {
        let runs = Vec::from_iter((1..=seeds).map(|seed| simulate(seed, nodes, large_jobs, end, has_healing)));
        let goodput = |totals: &Totals| 100.0 * totals.useful_time as f64 / (end * large_jobs as Millis) as f64;
        let mean = |figure: &dyn Fn(&Totals) -> f64| runs.iter().map(figure).sum::<f64>() / seeds as f64;
        println!(
            "  {title:>15}: {:.1}% goodput ({:.1} to {:.1}); in each run {:.0} failures of large jobs and {:.0} of \
                 small jobs, {:.0} quarantines, {:.1} of them of a node that was never sick",
            mean(&goodput),
            runs.iter().map(goodput).fold(100.0, f64::min),
            runs.iter().map(goodput).fold(0.0, f64::max),
            mean(&|totals| totals.large_job_failures as f64),
            mean(&|totals| totals.small_job_failures as f64),
            mean(&|totals| totals.quarantines as f64),
            mean(&|totals| totals.healthy_nodes_quarantined as f64),
        );
    }
}
