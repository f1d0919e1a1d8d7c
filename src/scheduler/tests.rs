use serde_json::{Value, json};

use super::*;
use crate::domain::fixtures::{NOW, Teams, gpus, node};

fn id(place: i64) -> TaskId {
    TaskId(uuid::Uuid::from_u128(place as u128))
}

fn rank(place: i64, priority: i32) -> Rank {
    Rank { priority: Reverse(priority), place }
}

/// A scheduler whose tasks are known by their places.
struct Yard {
    teams: Teams,
    capacity: Capacity,
    scheduler: Scheduler,
    places: std::ops::RangeFrom<i64>,
}

impl Yard {
    fn new(nodes: &[(&str, u64)], vcs: &[Value]) -> Self {
        let mut teams = Teams::default();
        vcs.iter().for_each(|vc| teams.add_vc(vc.clone()));
        let mut yard = Self { teams, capacity: Capacity::default(), scheduler: Scheduler::default(), places: 0.. };
        yard.set_nodes(nodes);
        yard
    }

    fn set_nodes(&mut self, nodes: &[(&str, u64)]) {
        let mut nodes: Vec<_> = nodes.iter().map(|(gpu_type, count)| node("n", gpu_type, *count)).collect();
        nodes.iter_mut().for_each(|node| node.offer.cpu_millis = 64_000);
        self.capacity = Capacity::of(nodes);
    }

    fn queue_with(&mut self, vc: &str, need: u64, adjust: impl FnOnce(&mut Claim)) {
        let demand = Demand { vc: self.teams.directory.vc(vc).unwrap().id(), need: gpus(need), ..Demand::default() };
        let place = self.places.next().unwrap();
        let mut claim = Claim { rank: rank(place, 100), demand, not_before: None, set_aside: false };
        adjust(&mut claim);
        self.scheduler.set(id(place), Standing::Waits(claim));
    }

    fn queue(&mut self, vc: &str, needs: &[u64]) {
        needs.iter().for_each(|need| self.queue_with(vc, *need, |_| {}));
    }

    fn end(&mut self, place: i64) {
        self.scheduler.set(id(place), Standing::Absent);
    }

    fn decide_at(&mut self, now: Timestamp) -> Vec<String> {
        let words = |decision| match decision {
            Decision::Admit(task, gpu_type) => format!("admit {} {gpu_type}", task.0.as_u128()).trim().to_owned(),
            Decision::SetAside(task, cause) => {
                format!("aside {}: {}", task.0.as_u128(), cause.message.split(". ").next().unwrap())
            }
            Decision::Restore(task) => format!("restore {}", task.0.as_u128()),
        };
        self.scheduler.decide(&self.capacity, &self.teams.directory, now).into_iter().map(words).collect()
    }

    fn decide(&mut self) -> Vec<String> {
        self.decide_at(NOW)
    }
}

const NOTHING: [&str; 0] = [];

fn vc(name: &str, gpus: Value) -> Value {
    json!({"name": name, "quota": {"gpus": gpus}})
}

#[test]
fn nobody_overtakes_a_task_that_waits_for_room() {
    let mut yard = Yard::new(&[("", 8)], &[json!({"name": "other"})]);
    yard.queue("default", &[4, 8, 1]);
    yard.queue("other", &[1]);
    assert_eq!(yard.decide(), ["admit 0"]);
    assert_eq!(yard.decide(), NOTHING);
    yard.end(0);
    assert_eq!(yard.decide(), ["admit 1"]);
    yard.end(1);
    assert_eq!(yard.decide(), ["admit 2", "admit 3"]);
}

#[test]
fn a_larger_priority_goes_first_within_a_virtual_cluster_but_not_across_them() {
    let mut yard = Yard::new(&[("", 8)], &[json!({"name": "other"})]);
    yard.queue("other", &[1]);
    for priority in [100, 1000, 150, 1000] {
        yard.queue_with("default", 1, |claim| claim.rank.priority = Reverse(priority));
    }
    assert_eq!(yard.decide(), ["admit 0", "admit 2", "admit 4", "admit 3", "admit 1"]);
}

#[test]
fn a_team_at_its_quota_holds_up_neither_other_teams_nor_its_own_work_without_gpus() {
    let mut yard = Yard::new(&[("", 8)], &[vc("a", json!({"any": 3})), vc("b", json!({"any": 3}))]);
    yard.queue("a", &[2, 2, 1, 0]);
    yard.queue("b", &[3]);
    assert_eq!(yard.decide(), ["admit 0", "admit 3", "admit 4"]);
    yard.end(0);
    assert_eq!(yard.decide(), ["admit 1", "admit 2"]);
}

#[test]
fn no_other_line_takes_the_quota_or_the_gpus_that_a_task_waits_for() {
    for quota in [json!({"any": 8}), json!({"a100": 8})] {
        let mut yard = Yard::new(&[("a100", 8), ("a100", 8)], &[vc("a", quota)]);
        yard.queue("a", &[1, 8]);
        yard.queue_with("a", 1, |claim| claim.demand.gpu_type = "a100".into());
        assert_eq!(yard.decide().len(), 1);
    }
    let both = json!({"a100": 8, "t4": 8});
    let mut yard = Yard::new(&[("a100", 8), ("t4", 8)], &[vc("a", both.clone()), vc("b", both)]);
    for (vc, need, gpu_type) in [("b", 1, "a100"), ("a", 8, "a100"), ("b", 1, "a100"), ("b", 1, "t4"), ("a", 7, "t4")] {
        yard.queue_with(vc, need, |claim| claim.demand.gpu_type = gpu_type.into());
    }
    assert_eq!(yard.decide(), ["admit 0 a100", "admit 3 t4", "admit 4 t4"]);

    let mut yard = Yard::new(&[("a100", 8)], &[]);
    for need in [1, 8] {
        yard.queue_with("default", need, |claim| claim.demand.gpu_type = "a100".into());
    }
    yard.queue("default", &[1]);
    assert_eq!(yard.decide(), ["admit 0 a100"]);
}

#[test]
fn cpu_counts_against_its_quota_too() {
    let mut yard = Yard::new(&[("", 8)], &[json!({"name": "a", "quota": {"cpu": "4"}})]);
    for _ in 0..2 {
        yard.queue_with("a", 0, |claim| claim.demand.need = Amount { cpu_millis: 3000, ..Amount::default() });
    }
    assert_eq!(yard.decide(), ["admit 0"]);
}

#[test]
fn a_task_that_names_no_type_gets_one_that_has_quota_and_free_gpus() {
    let nodes = [("a100", 2), ("h100", 8), ("v100", 8)];
    let mut yard = Yard::new(&nodes, &[vc("a", json!({"a100": 4, "v100": 1}))]);
    yard.queue("a", &[2, 1, 1]);
    yard.queue_with("a", 1, |claim| claim.demand.gpu_type = "h100".into());
    let excess = "aside 3: It cannot start: it needs 1 GPU, and its virtual cluster's quota is 0 GPUs of type h100";
    assert_eq!(yard.decide(), [excess, "admit 0 a100", "admit 1 v100"]);
}

#[test]
fn preemptible_work_is_outside_the_quota_and_goes_last() {
    let mut yard = Yard::new(&[("", 8)], &[vc("a", json!({"any": 2}))]);
    for need in [4, 4] {
        yard.queue_with("a", need, |claim| claim.demand.preemptible = true);
    }
    yard.queue("a", &[2]);
    assert_eq!(yard.decide(), ["admit 2", "admit 0"]);
}

#[test]
fn a_lowered_quota_or_a_drain_sets_tasks_aside_until_it_is_undone() {
    let mut yard = Yard::new(&[("", 8)], &[vc("a", json!({"any": 4}))]);
    yard.queue("a", &[1, 4, 1]);
    assert_eq!(yard.decide(), ["admit 0"]);
    yard.teams.update_vc(vc("a", json!({"any": 3}))).unwrap();
    let excess = "aside 1: It cannot start: it needs 4 GPUs, and its virtual cluster's quota is 3 GPUs";
    assert_eq!(yard.decide(), [excess, "admit 2"]);
    yard.teams.update_vc(json!({"name": "a", "drained": true, "quota": {"gpus": {"any": 8}}})).unwrap();
    assert_eq!(yard.decide(), ["aside 1: Its virtual cluster is drained"]);
    let undrain = prost_types::FieldMask { paths: vec!["drained".into()] };
    let a = crate::domain::fixtures::message(json!({"name": "a"}));
    yard.teams.edit("admin", |editor| editor.update_vc(&a, Some(undrain))).unwrap();
    assert_eq!(yard.decide(), ["restore 1", "admit 1"]);
}

#[test]
fn a_task_that_fits_no_node_blocks_nobody_and_starts_when_one_appears() {
    let mut yard = Yard::new(&[("", 4)], &[]);
    yard.queue("default", &[8, 1]);
    assert_eq!(
        yard.decide(),
        ["aside 0: It cannot start: it needs 8 GPUs, and the largest node has 4 GPUs", "admit 1"]
    );
    assert_eq!(yard.decide(), NOTHING);
    yard.set_nodes(&[("", 4), ("", 8)]);
    assert_eq!(yard.decide(), ["restore 0", "admit 0"]);
}

#[test]
fn a_task_that_backs_off_lets_others_pass_and_then_takes_its_old_place() {
    let (mut yard, later) = (Yard::new(&[("", 1)], &[]), Timestamp::constant(1_900_000_000, 0));
    yard.queue_with("default", 1, |claim| claim.not_before = Some(later));
    yard.queue("default", &[1, 1]);
    assert_eq!(yard.decide(), ["admit 1"]);
    assert_eq!(yard.scheduler.next_wake(), Some(later));
    yard.end(1);
    assert_eq!(yard.decide_at(later), ["admit 0"]);
    assert_eq!(yard.scheduler.next_wake(), None);
}

#[test]
fn a_cluster_that_lost_gpus_admits_no_gpu_work_but_still_other_work() {
    let mut yard = Yard::new(&[("", 4)], &[]);
    yard.queue("default", &[0, 1]);
    yard.scheduler.set(id(9), Standing::Holds(Demand { need: gpus(8), ..Demand::default() }));
    assert_eq!(yard.decide(), ["admit 0"]);
}

#[test]
fn a_task_that_was_set_aside_before_a_restart_is_told_when_it_fits() {
    let mut yard = Yard::new(&[("", 8)], &[]);
    yard.scheduler.set(id(9), Standing::Holds(Demand { need: gpus(1), ..Demand::default() }));
    yard.queue_with("default", 8, |claim| claim.set_aside = true);
    assert_eq!(yard.decide(), ["restore 0"]);
}

#[test]
fn as_use_drops_the_best_unapproved_tasks_that_fit_are_due() {
    let (mut teams, mut approvals) = (Teams::default(), Approvals::default());
    teams.add_vc(json!({"name": "a", "quota": {"gpusPerUser": 4}}));
    let account = |user: &str| (VcId(2), user.to_owned());
    approvals.set(id(0), Some((account("ana"), Stake::Charged(3))));
    approvals.set(id(1), Some((account("ana"), Stake::Charged(1))));
    approvals.set(id(2), Some((account("ben"), Stake::Charged(4))));
    for (place, gpus, priority) in [(3, 8, 200), (4, 2, 100), (5, 2, 150), (6, 1, 100)] {
        approvals.set(id(place), Some((account("ana"), Stake::Unapproved(gpus, rank(place, priority)))));
    }
    assert_eq!(approvals.due(&teams.directory), []);
    approvals.set(id(0), None);
    assert_eq!(approvals.due(&teams.directory), [id(5), id(6)]);
    teams.update_vc(json!({"name": "a", "quota": {"gpusPerUser": 9}})).unwrap();
    assert_eq!(approvals.due(&teams.directory), [id(3)]);
}
