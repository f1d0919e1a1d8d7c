//! Random histories, each from a seed. `YARD_SIMULATIONS=100000` runs more of them, and `YARD_SEED=N` starts at one.

use std::sync::Arc;

use fastrand::Rng;
use marshalyard::{
    domain::{base::amount::ResourceAmount, cluster::node::Taint},
    proto::Wait,
    scheduler::{ExplainDepth, ExplainSubject, LastDecision, WaitingTask},
};

use super::{
    explanations::ask_about,
    invariants::{check_decision, could_ever_start, live, load, restarted, verdict},
    *,
};
use crate::support::world::{job_task_id, timestamp_at};

const TEAMS: i64 = 3;
const STEPS: usize = 120;

struct History {
    scene: Scene,
    rng: Rng,
    paused: Vec<usize>,
    /// Heirs that have an excuse if they do not get their room.
    disturbed: Vec<usize>,
    /// Admissions, evictions, reservations and tasks set aside.
    counts: [usize; 4],
    /// Of a job. Long ones give evictions the time to go in circles.
    longest: Millis,
}

fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

fn random_node(rng: &mut Rng, index: usize) -> ClusterNode {
    let labels = Arc::new([("pool".into(), pick(rng, &["x", "y"]).into())].into());
    let taints = Vec::from_iter((rng.u8(..8) == 0).then(|| Taint {
        key: "k".into(),
        value: String::new(),
        effect: "NoSchedule".into(),
    }));
    ClusterNode {
        labels,
        taints,
        ..gpu_node(format!("n{index}"), pick(rng, &["a100", "a100", "t4"]), pick(rng, &[0, 4, 8, 8, 8]))
    }
}

fn random_vc(rng: &mut Rng) -> Value {
    let gpus =
        [json!({}), json!({"any": rng.u8(..17)}), json!({"any": 8}), json!({"a100": rng.u8(..17), "t4": rng.u8(..9)})];
    let quota = json!({"gpus": pick(rng, &gpus), "cpu": pick(rng, &[None, None, Some("64")]), "preemptibleGpus": pick(rng, &[None, None, Some(8)])});
    json!({"quota": quota, "drained": rng.u8(..12) == 0})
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
            node_fit: true,
        };
        let nodes = Vec::from_iter((0..rng.usize(1..6)).map(|index| random_node(&mut rng, index)));
        let mut scene = Scene::with(settings, nodes, &[]);
        // Among many virtual clusters, a round does not look at all.
        (1..=if seed.is_multiple_of(3) { 20 } else { TEAMS }).for_each(|vc| scene.set_vc(vc, random_vc(&mut rng)));
        Self {
            scene,
            rng,
            paused: Vec::new(),
            disturbed: Vec::new(),
            counts: [0; 4],
            longest: if seed % 4 == 1 { 24 * HOUR } else { 15 * MINUTE },
        }
    }

    fn submit(&mut self) {
        let rng = &mut self.rng;
        let layouts = [
            plain(),
            json!({"pytorch": {"nodes": rng.u8(2..4)}}),
            json!({"roles": {"worker": {"count": 2}, "ps": {"count": 1, "resources": {"gpus": 0, "cpu": "24"}}}}),
            json!({"nodeSelector": {"pool": "x"}}),
            json!({"tolerations": [{"key": "k"}]}),
        ];
        let fields = json!({
            "owner": pick(rng, &["ana", "ben"]),
            "priority": pick(rng, &[100, 100, 150, 200]),
            "preemptible": rng.bool(),
            "maxRunTime": pick(rng, &[None, Some("20s"), Some("3m"), Some("20m")]),
            "resources": {"cpu": pick(rng, &["0", "1", "8", "40"]), "gpuType": pick(rng, &[None, None, None, Some("a100"), Some("t4")])},
        });
        let layout = layouts[rng.usize(..9).saturating_sub(4)].clone();
        let job = self.scene.submit(rng.i64(1..=TEAMS), pick(rng, &[0, 1, 1, 1, 2, 2, 4, 8]), both(fields, layout));
        (self.scene.0.jobs[job].run_duration, self.scene.0.jobs[job].stop_duration) =
            (rng.i64(1..self.longest), pick(rng, &[0, SECOND, 30 * SECOND]));
    }

    fn disturb(&mut self) {
        let is_heir = |job: &usize| {
            matches!(
                self.scene.0.jobs[*job].scheduling_state,
                SchedulingState::Waiting(WaitingTask { last_decision: LastDecision::Preemptor(_), .. })
            )
        };
        self.disturbed = (0..self.scene.0.jobs.len()).filter(is_heir).collect();
    }

    fn change_a_node(&mut self) {
        let (world, index) = (&self.scene.0, self.rng.usize(..self.scene.0.capacity.nodes().len()));
        let node = &world.capacity.nodes()[index];
        let used = load(world, live(world).map(|(_, it)| (&*it.request, &it.assignment)))[&*node.name].gpus
            - node.used_by_other_pods.gpus;
        let lost =
            Vec::from_iter(live(world).filter(|(_, it)| it.assignment.nodes.contains(&node.name)).map(|(job, _)| job));
        let (taken, other) = (
            ResourceAmount { gpus: self.rng.u64(..=node.allocatable.gpus - used), ..ResourceAmount::default() },
            random_node(&mut self.rng, index),
        );
        match self.rng.u8(..4) {
            0 => self.scene.edit_node(index, |node| node.is_cordoned ^= true),
            1 => self.scene.edit_node(index, |node| node.used_by_other_pods = taken),
            2 if lost.is_empty() => self.scene.edit_node(index, |node| *node = other),
            _ => {
                self.scene.edit_node(index, |node| node.is_ready ^= true);
                lost.into_iter().for_each(|job| self.scene.0.stop(job, true));
            }
        }
    }

    fn change(&mut self) {
        let (world, rng) = (&mut self.scene.0, &mut self.rng);
        let job = rng.usize(world.jobs.len().saturating_sub(30)..world.jobs.len());
        match (rng.u8(..100), world.jobs[job].scheduling_state.clone()) {
            (..4, _) => world.stop(job, false),
            (4..10, _) => world.end_attempt(job),
            (10..14, SchedulingState::Live(_) | SchedulingState::Waiting(_)) => {
                world.stop(job, false);
                self.paused.push(job);
            }
            (14..18, _) => {
                let resumed = self.paused.pop_if(|job| world.jobs[*job].scheduling_state == SchedulingState::Absent);
                resumed.into_iter().for_each(|job| {
                    world.enqueue(job, LastDecision::None, Some(timestamp_at(world.now + rng.i64(0..MINUTE))))
                });
            }
            (18..24, mut standing) => {
                world.jobs[job].priority = pick(rng, &[100, 150, 200]);
                if let SchedulingState::Waiting(WaitingTask { rank, .. })
                | SchedulingState::Live(marshalyard::scheduler::LiveAttempt { rank, .. }) = &mut standing
                {
                    rank.priority.0 = world.jobs[job].priority;
                }
                world.set_scheduling_state(job, standing);
            }
            (24..27, _) => {
                self.scene.set_vc(rng.i64(1..=TEAMS), random_vc(rng));
                self.disturb();
            }
            (27..32, _) => {
                self.change_a_node();
                self.disturb();
            }
            _ => self.submit(),
        }
    }

    /// The one that was restarted goes on.
    fn compare_with_a_restart(&mut self) {
        let (mut order, world) = (Vec::from_iter(0..self.scene.0.jobs.len()), &mut self.scene.0);
        self.rng.shuffle(&mut order);
        let mut fresh = restarted(world, &order);
        ask_about(
            world,
            &Vec::from_iter(order.iter().map(|job| ExplainSubject::Existing(job_task_id(*job)))),
            ExplainDepth::Brief,
        );
        assert_eq!(
            verdict(&mut fresh, &world.capacity, world.now),
            verdict(&mut world.scheduler, &world.capacity, world.now)
        );
        // The notices that `verdict` has passed over come again after a restart.
        world.scheduler = restarted(world, &order);
    }

    fn run_until(&mut self, limit: Millis) {
        let (counts, disturbed) = (&mut self.counts, &self.disturbed);
        self.scene.0.run_until(limit, |world, decision| {
            check_decision(world, decision);
            let job = job_index(decision.task());
            let is_heir = matches!(
                world.jobs[job].scheduling_state,
                SchedulingState::Waiting(WaitingTask { last_decision: LastDecision::Preemptor(_), .. })
            );
            match decision {
                SchedulingDecision::Admit(..) => counts[0] += 1,
                SchedulingDecision::Preempt(_) => counts[1] += 1,
                SchedulingDecision::Reserve(_) => counts[2] += 1,
                SchedulingDecision::SetAside(..) => counts[3] += 1,
                SchedulingDecision::ReturnToQueue(_) => {
                    assert!(!is_heir || disturbed.contains(&job), "tasks were evicted in vain for {job}")
                }
            }
        });
        let world = &self.scene.0;
        let load = load(world, live(world).map(|(_, it)| (&*it.request, &it.assignment)));
        assert!(
            world
                .capacity
                .nodes()
                .iter()
                .all(|node| load[&*node.name].first_lacking_resource(node.allocatable).is_none())
        );
    }

    fn check_explanations(&mut self) {
        let world = &mut self.scene.0;
        let waiting = Vec::from_iter(
            (0..world.jobs.len())
                .filter(|job| matches!(world.jobs[*job].scheduling_state, SchedulingState::Waiting(_))),
        );
        let subjects = Vec::from_iter(waiting.iter().map(|job| ExplainSubject::Existing(job_task_id(*job))));
        let (briefs, answers) =
            (ask_about(world, &subjects, ExplainDepth::Brief), ask_about(world, &subjects, ExplainDepth::Full(200)));
        for (brief, answer) in briefs.into_iter().zip(answers) {
            let (told, blockers) = answer.map(|it| (it.explanation, it.blockers)).unwrap();
            assert!(brief.is_none_or(|brief| brief.explanation.wait == told.wait), "{told:?}");
            assert!(![Wait::Unspecified, Wait::Nothing, Wait::Turn].contains(&told.wait()), "{told:?}");
            assert!(
                told.shortage.as_ref().is_none_or(|it| it.available < it.needed) && told.position <= told.queue_length,
                "{told:?}"
            );
            assert!(
                ![Wait::Quota, Wait::Reservation, Wait::StoppingTasks].contains(&told.wait()) || !blockers.is_empty(),
                "{told:?}"
            );
        }
    }

    fn play(mut self) -> [usize; 4] {
        self.submit();
        for _ in 0..STEPS {
            (0..self.rng.u8(1..3)).for_each(|_| self.change());
            if self.rng.u8(..10) == 0 {
                self.compare_with_a_restart();
            }
            let limit = self.scene.0.now + pick(&mut self.rng, &[0, 0, SECOND, 10 * SECOND, MINUTE, 3 * MINUTE]);
            self.run_until(limit);
            if self.rng.u8(..20) == 0 {
                self.run_until(limit);
                self.check_explanations();
            }
        }
        (0..self.scene.0.capacity.nodes().len())
            .for_each(|index| self.scene.edit_node(index, |node| node.used_by_other_pods = ResourceAmount::default()));
        // With nothing new and nothing ending, all comes to rest.
        for _ in 0..10 {
            let ended = |world: &SimulatedCluster| world.jobs.iter().filter(|job| job.ended_at.is_some()).count();
            let (before, evictions) = (ended(&self.scene.0), self.counts[1]);
            self.run_until(self.scene.0.now + HOUR);
            assert!(self.counts[1] - evictions <= 25 * (1 + ended(&self.scene.0) - before), "evictions go in circles");
        }
        self.run_until(Millis::MAX);
        let world = &self.scene.0;
        for (job, it) in world.jobs.iter().enumerate().filter(|(_, it)| it.scheduling_state != SchedulingState::Absent)
        {
            let is_aside = matches!(
                it.scheduling_state,
                SchedulingState::Waiting(WaitingTask { last_decision: LastDecision::SetAside(_), .. })
            );
            assert!(
                is_aside && (it.request.shape.groups.len() > 1 || !could_ever_start(world, &it.request)),
                "{job} never started"
            );
        }
        self.check_that_all_is_free();
        self.counts
    }

    /// Each team in turn takes all that there is.
    fn check_that_all_is_free(&mut self) {
        (0..self.scene.0.jobs.len()).for_each(|job| self.scene.0.stop(job, false));
        self.scene.0.capacity =
            ClusterCapacity::from_nodes([0, 1].map(|index| gpu_node(format!("n{index}"), "a100", 8)));
        for vc in 1..=TEAMS {
            self.scene.set_vc(vc, json!({"quota": {"gpus": {"any": 8}, "cpu": "64", "preemptibleGpus": 8}}));
            let jobs = [plain(), preemptible()]
                .map(|class| self.scene.start(vc, 8, both(class, json!({"resources": {"cpu": "64"}}))));
            jobs.into_iter().for_each(|job| self.scene.0.end_attempt(job));
        }
    }
}

#[test]
fn in_any_history_nothing_is_overcommitted_or_evicted_in_vain_and_all_that_can_start_does() {
    let setting = |name, usual| std::env::var(name).map_or(usual, |text: String| text.parse::<u64>().unwrap());
    let (first, count, mut totals) = (setting("YARD_SEED", 0), setting("YARD_SIMULATIONS", 30), [0; 4]);
    for seed in first..first + count {
        let counts =
            std::panic::catch_unwind(|| History::new(seed).play()).unwrap_or_else(|_| panic!("with YARD_SEED={seed}"));
        totals = std::array::from_fn(|kind| totals[kind] + counts[kind]);
    }
    println!("admitted, evicted for, reserved for, set aside: {totals:?}");
    assert!(count < 20 || totals.iter().all(|total| *total as u64 > count), "the histories are too tame: {totals:?}");
}
