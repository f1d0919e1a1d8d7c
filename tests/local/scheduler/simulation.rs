//! Drives the scheduler through random histories, and checks every decision against `invariants.rs`.
//!
//! A history comes from one seed. In each step, jobs are submitted, stopped, paused or reprioritized, or a quota or a
//! node changes, and then time passes. At the end, every job that can start must have started.
//!
//! `YARD_SIMULATIONS=100000` runs more histories, and `YARD_SEED=N` starts at seed N.

use std::sync::Arc;

use fastrand::Rng;
use marshalyard::{
    domain::{base::amount::ResourceAmount, cluster::node::Taint},
    proto::Wait,
    scheduler::{ExplainDepth, ExplainSubject, LastDecision, LiveAttempt, WaitingTask},
};

use super::{
    explanations::explain_subjects,
    invariants::{
        check_decision, could_ever_start, live_assignments, live_attempts, load_by_node, restarted_scheduler,
        settled_decisions,
    },
    *,
};
use crate::support::world::{job_task_id, timestamp_at};

/// How many virtual clusters get jobs.
const ACTIVE_VCS: i64 = 3;
/// How many steps one history has.
const STEPS: usize = 120;

/// One random history in progress.
struct History {
    scenario: Scenario,
    rng: Rng,
    /// The jobs that were paused, and that a later step may resume.
    paused: Vec<usize>,
    /// The preemptors that were waiting when a quota or a node last changed. Only these preemptors may be returned to
    /// the queue, because the change may have taken away what they were promised.
    excused_preemptors: Vec<usize>,
    /// How many admissions, preemptions, reservations and decisions to set a task aside there were, in this order.
    decision_counts: [usize; 4],
    /// The upper bound of a job's run time. Long jobs leave time for an endless loop of preemptions to show.
    max_job_duration: Millis,
}

/// Returns a random element of `choices`.
fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

/// Returns whether the task has preempted others, and waits for them to stop.
fn is_preemptor(state: &SchedulingState) -> bool {
    matches!(state, SchedulingState::Waiting(WaitingTask { last_decision: LastDecision::Preemptor(_), .. }))
}

fn random_node(rng: &mut Rng, index: usize) -> ClusterNode {
    let labels = [("pool", pick(rng, &["x", "y"])), ("rack", pick(rng, &["1", "2"]))];
    let labels = Arc::new(labels.map(|(key, value)| (key.into(), value.into())).into());
    let extended_allocatable = Arc::new([(DEVICE.to_owned(), rng.u64(..4))].into_iter().collect());
    let taints = Vec::from_iter((rng.u8(..8) == 0).then(|| Taint {
        key: "k".into(),
        value: String::new(),
        effect: "NoSchedule".into(),
    }));
    ClusterNode {
        labels,
        taints,
        extended_allocatable,
        ..gpu_node(format!("n{index}"), pick(rng, &["a100", "a100", "t4"]), pick(rng, &[0, 4, 8, 8, 8]))
    }
}

fn random_vc(rng: &mut Rng) -> Value {
    let gpus =
        [json!({}), json!({"any": rng.u8(..17)}), json!({"any": 8}), json!({"a100": rng.u8(..17), "t4": rng.u8(..9)})];
    let quota = json!({
        "gpus": pick(rng, &gpus),
        "cpu": pick(rng, &[None, None, Some("64")]),
        "preemptibleGpus": pick(rng, &[None, None, Some(8)]),
    });
    json!({"quota": quota, "drained": rng.u8(..12) == 0, "allowedExtendedResources": [DEVICE]})
}

impl History {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let [min_run_time, reserve_after] =
            [[0, 10, 60], [0, 60, 600]].map(|seconds| Duration::from_secs(pick(&mut rng, &seconds)));
        let settings = SchedulerSettings {
            min_run_time,
            reserve_after,
            usage_half_life: Duration::from_secs(600),
            topology: topology_levels(&["rack"]),
            ..SchedulerSettings::default()
        };
        let nodes = Vec::from_iter((0..rng.usize(1..6)).map(|index| random_node(&mut rng, index)));
        let mut scenario = Scenario::with_settings(settings, nodes, &[]);

        // Some histories have many virtual clusters, because the scheduler then caches its scans of their queues.
        let vc_count = if seed.is_multiple_of(3) { 20 } else { ACTIVE_VCS };
        for vc in 1..=vc_count {
            scenario.set_vc(vc, random_vc(&mut rng));
        }

        Self {
            scenario,
            rng,
            paused: Vec::new(),
            excused_preemptors: Vec::new(),
            decision_counts: [0; 4],
            max_job_duration: if seed % 4 == 1 { 24 * HOUR } else { 15 * MINUTE },
        }
    }

    fn submit_random_job(&mut self) {
        let rng = &mut self.rng;
        let layouts = [
            default_fields(),
            json!({"pytorch": {"nodes": rng.u8(2..4)}}),
            json!({"roles": {"worker": {"count": 2}, "ps": {"count": 1, "resources": {"gpus": 0, "cpu": "24"}}}}),
            json!({"pytorch": {"nodes": rng.u8(2..4)}, "topology": {"required": "rack"}}),
            json!({"nodeSelector": {"pool": "x"}}),
            json!({"tolerations": [{"key": "k"}]}),
        ];
        let fields = json!({
            "owner": pick(rng, &["ana", "ben"]),
            "priority": pick(rng, &[100, 100, 150, 200]),
            "preemptible": rng.bool(),
            "maxRunTime": pick(rng, &[None, Some("20s"), Some("3m"), Some("20m")]),
            "resources": {
                "cpu": pick(rng, &["0", "1", "8", "40"]),
                "gpuType": pick(rng, &[None, None, None, Some("a100"), Some("t4")]),
                "extended": {DEVICE: pick(rng, &["0", "0", "0", "1"])},
            },
        });

        // Half of the jobs get the first layout, which is one replica with no placement rules.
        let layout = layouts[rng.usize(..10).saturating_sub(4)].clone();
        let job =
            self.scenario.submit(rng.i64(1..=ACTIVE_VCS), pick(rng, &[0, 1, 1, 1, 2, 2, 4, 8]), merged(fields, layout));
        self.scenario.cluster.jobs[job].run_duration = rng.i64(1..self.max_job_duration);
        self.scenario.cluster.jobs[job].stop_duration = pick(rng, &[0, SECOND, 30 * SECOND]);
    }

    /// Records the jobs that now wait for their victims to stop, as `excused_preemptors`.
    fn excuse_current_preemptors(&mut self) {
        let jobs = &self.scenario.cluster.jobs;
        self.excused_preemptors = (0..jobs.len()).filter(|job| is_preemptor(&jobs[*job].scheduling_state)).collect();
    }

    /// Toggles a random node's cordon or readiness, changes what pods outside Marshalyard (foreign pods) use on the
    /// node, or replaces the node if it is idle.
    fn change_a_node(&mut self) {
        let cluster = &self.scenario.cluster;
        let index = self.rng.usize(..cluster.capacity.nodes().len());
        let node = &cluster.capacity.nodes()[index];
        let gpus_of_jobs =
            load_by_node(cluster, live_assignments(cluster))[&*node.name].gpus - node.used_by_other_pods.gpus;
        let attempts_on_node =
            live_attempts(cluster).filter(|(_, attempt)| attempt.assignment.nodes.contains(&node.name));
        let jobs_on_node = Vec::from_iter(attempts_on_node.map(|(job, _)| job));
        let foreign_usage =
            ResourceAmount { gpus: self.rng.u64(..=node.allocatable.gpus - gpus_of_jobs), ..ResourceAmount::default() };
        let replacement = random_node(&mut self.rng, index);

        match self.rng.u8(..4) {
            0 => self.scenario.edit_node(index, |node| node.is_cordoned ^= true),
            1 => self.scenario.edit_node(index, |node| node.used_by_other_pods = foreign_usage),
            2 if jobs_on_node.is_empty() => self.scenario.edit_node(index, |node| *node = replacement),
            _ => {
                self.scenario.edit_node(index, |node| node.is_ready ^= true);
                for job in jobs_on_node {
                    self.scenario.cluster.stop(job, true);
                }
            }
        }
    }

    /// Makes one random change. Most often it submits a new job. Otherwise it changes one of the last 30 jobs, a
    /// virtual cluster or a node.
    fn make_random_change(&mut self) {
        let cluster = &mut self.scenario.cluster;
        let rng = &mut self.rng;
        let job = rng.usize(cluster.jobs.len().saturating_sub(30)..cluster.jobs.len());

        match (rng.u8(..100), cluster.jobs[job].scheduling_state.clone()) {
            // Kill the job.
            (..4, _) => cluster.stop(job, false),
            (4..10, _) => cluster.end_attempt(job),
            // Pause the job.
            (10..14, SchedulingState::Live(_) | SchedulingState::Waiting(_)) => {
                cluster.stop(job, false);
                self.paused.push(job);
            }
            // Resume the job that was paused last, if it has stopped.
            (14..18, _) => {
                let resumed = self.paused.pop_if(|job| cluster.jobs[*job].scheduling_state == SchedulingState::Absent);
                if let Some(job) = resumed {
                    cluster.enqueue(job, LastDecision::None, Some(timestamp_at(cluster.now + rng.i64(0..MINUTE))));
                }
            }
            // Change the job's priority.
            (18..24, mut state) => {
                cluster.jobs[job].priority = pick(rng, &[100, 150, 200]);
                if let SchedulingState::Waiting(WaitingTask { rank, .. })
                | SchedulingState::Live(LiveAttempt { rank, .. }) = &mut state
                {
                    rank.priority.0 = cluster.jobs[job].priority;
                }
                cluster.set_scheduling_state(job, state);
            }
            (24..27, _) => {
                self.scenario.set_vc(rng.i64(1..=ACTIVE_VCS), random_vc(rng));
                self.excuse_current_preemptors();
            }
            (27..32, _) => {
                self.change_a_node();
                self.excuse_current_preemptors();
            }
            _ => self.submit_random_job(),
        }
    }

    /// Checks that a restarted scheduler decides the same as the running scheduler. The history then goes on with a
    /// restarted scheduler.
    fn compare_with_a_restart(&mut self) {
        let mut order = Vec::from_iter(0..self.scenario.cluster.jobs.len());
        let cluster = &mut self.scenario.cluster;
        self.rng.shuffle(&mut order);
        let mut restarted = restarted_scheduler(cluster, &order);

        let subjects = Vec::from_iter(order.iter().map(|job| ExplainSubject::Existing(job_task_id(*job))));
        explain_subjects(cluster, &subjects, ExplainDepth::Brief);
        assert_eq!(
            settled_decisions(&mut restarted, &cluster.capacity, cluster.now),
            settled_decisions(&mut cluster.scheduler, &cluster.capacity, cluster.now)
        );

        // `settled_decisions` has dropped the decisions that set tasks aside. A restarted scheduler makes those
        // decisions again.
        cluster.scheduler = restarted_scheduler(cluster, &order);
    }

    /// Advances the clock to `limit`, checks and counts each decision, and then checks that no node is overcommitted.
    fn run_until(&mut self, limit: Millis) {
        let decision_counts = &mut self.decision_counts;
        let excused_preemptors = &self.excused_preemptors;
        self.scenario.cluster.run_until(limit, |cluster, decision| {
            check_decision(cluster, decision);
            let job = job_index(decision.task());
            let was_preemptor = is_preemptor(&cluster.jobs[job].scheduling_state);
            match decision {
                SchedulingDecision::Admit(..) => decision_counts[0] += 1,
                SchedulingDecision::Preempt(_) => decision_counts[1] += 1,
                SchedulingDecision::Reserve(_) => decision_counts[2] += 1,
                SchedulingDecision::SetAside(..) => decision_counts[3] += 1,
                SchedulingDecision::ReturnToQueue(_) => {
                    assert!(!was_preemptor || excused_preemptors.contains(&job), "tasks were evicted in vain for {job}")
                }
            }
        });

        let cluster = &self.scenario.cluster;
        let load = load_by_node(cluster, live_assignments(cluster));
        for node in cluster.capacity.nodes() {
            assert!(load[&*node.name].first_lacking_resource(node.allocatable).is_none());
        }
    }

    /// Checks that every waiting job gets a definite and consistent explanation, in brief and in full.
    fn check_explanations(&mut self) {
        let cluster = &mut self.scenario.cluster;
        let waiting = Vec::from_iter(
            (0..cluster.jobs.len())
                .filter(|job| matches!(cluster.jobs[*job].scheduling_state, SchedulingState::Waiting(_))),
        );
        let subjects = Vec::from_iter(waiting.iter().map(|job| ExplainSubject::Existing(job_task_id(*job))));
        let briefs = explain_subjects(cluster, &subjects, ExplainDepth::Brief);
        let answers = explain_subjects(cluster, &subjects, ExplainDepth::Full(200));

        for (brief, answer) in briefs.into_iter().zip(answers) {
            let (explanation, blockers) = answer.map(|answer| (answer.explanation, answer.blockers)).unwrap();
            assert!(brief.is_none_or(|brief| brief.explanation.wait == explanation.wait), "{explanation:?}");
            assert!(![Wait::Unspecified, Wait::Nothing, Wait::Turn].contains(&explanation.wait()), "{explanation:?}");
            assert!(
                explanation.shortage.as_ref().is_none_or(|shortage| shortage.available < shortage.needed)
                    && explanation.position <= explanation.queue_length,
                "{explanation:?}"
            );
            assert!(
                ![Wait::Quota, Wait::Reservation, Wait::StoppingTasks].contains(&explanation.wait())
                    || !blockers.is_empty(),
                "{explanation:?}"
            );
        }
    }

    /// Plays the whole history with all its checks, and returns the counts of its decisions.
    fn play(mut self) -> [usize; 4] {
        self.submit_random_job();
        for _ in 0..STEPS {
            for _ in 0..self.rng.u8(1..3) {
                self.make_random_change();
            }
            if self.rng.u8(..10) == 0 {
                self.compare_with_a_restart();
            }
            let limit =
                self.scenario.cluster.now + pick(&mut self.rng, &[0, 0, SECOND, 10 * SECOND, MINUTE, 3 * MINUTE]);
            self.run_until(limit);
            if self.rng.u8(..20) == 0 {
                self.run_until(limit);
                self.check_explanations();
            }
        }

        // Remove the foreign pods, so that they keep no job waiting.
        for index in 0..self.scenario.cluster.capacity.nodes().len() {
            self.scenario.edit_node(index, |node| node.used_by_other_pods = ResourceAmount::default());
        }

        // With no new jobs, preemptions must come to rest: only a job that ends may cause more preemptions.
        for _ in 0..10 {
            let ended = |cluster: &SimulatedCluster| cluster.jobs.iter().filter(|job| job.ended_at.is_some()).count();
            let ended_before = ended(&self.scenario.cluster);
            let preemptions_before = self.decision_counts[1];
            self.run_until(self.scenario.cluster.now + HOUR);
            assert!(
                self.decision_counts[1] - preemptions_before <= 25 * (1 + ended(&self.scenario.cluster) - ended_before),
                "evictions go in circles"
            );
        }

        // In the end, only jobs that were set aside may remain. If all its replicas are alike, such a job must really
        // be unable to start. Other jobs may fit in a way that the scheduler does not try.
        self.run_until(Millis::MAX);
        let cluster = &self.scenario.cluster;
        for (index, job) in cluster.jobs.iter().enumerate() {
            if job.scheduling_state == SchedulingState::Absent {
                continue;
            }
            let is_set_aside = matches!(
                job.scheduling_state,
                SchedulingState::Waiting(WaitingTask { last_decision: LastDecision::SetAside(_), .. })
            );
            assert!(
                is_set_aside && (job.request.shape.groups.len() > 1 || !could_ever_start(cluster, &job.request)),
                "{index} never started"
            );
        }

        self.check_that_all_is_free();
        self.decision_counts
    }

    /// Checks that the scheduler has leaked nothing: each virtual cluster in turn can take the whole of a new cluster.
    fn check_that_all_is_free(&mut self) {
        for job in 0..self.scenario.cluster.jobs.len() {
            self.scenario.cluster.stop(job, false);
        }
        self.scenario.cluster.capacity =
            ClusterCapacity::from_nodes([0, 1].map(|index| gpu_node(format!("n{index}"), "a100", 8)));

        for vc in 1..=ACTIVE_VCS {
            self.scenario.set_vc(vc, json!({"quota": {"gpus": {"any": 8}, "cpu": "64", "preemptibleGpus": 8}}));
            let jobs = [default_fields(), preemptible()]
                .map(|fields| self.scenario.start(vc, 8, merged(fields, json!({"resources": {"cpu": "64"}}))));
            for job in jobs {
                self.scenario.cluster.end_attempt(job);
            }
        }
    }
}

#[test]
fn in_any_history_nothing_is_overcommitted_or_preempted_in_vain_and_all_that_can_start_does() {
    let env_or = |name, default| std::env::var(name).map_or(default, |text: String| text.parse::<u64>().unwrap());
    let first_seed = env_or("YARD_SEED", 0);
    let count = env_or("YARD_SIMULATIONS", 30);
    let mut totals = [0; 4];

    for seed in first_seed..first_seed + count {
        let decision_counts =
            std::panic::catch_unwind(|| History::new(seed).play()).unwrap_or_else(|_| panic!("with YARD_SEED={seed}"));
        totals = std::array::from_fn(|kind| totals[kind] + decision_counts[kind]);
    }

    println!("admitted, evicted for, reserved for, set aside: {totals:?}");
    assert!(count < 20 || totals.iter().all(|total| *total as u64 > count), "the histories are too tame: {totals:?}");
}
