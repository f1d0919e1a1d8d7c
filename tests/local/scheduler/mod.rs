//! The pure scheduler in simulated time: its rules case by case, its explanations, and random histories.

mod backfill;
mod evictions;
mod explanations;
mod invariants;
mod nodes;
mod order;
mod simulation;

use std::time::Duration;

use marshalyard::{
    domain::node::{Capacity, Node},
    proto::TaskKind,
    scheduler::{Decision, Settings, Standing},
};
use serde_json::{Value, json};

use crate::support::{
    message,
    world::{Millis, World, ask, node, number},
};

const SECOND: Millis = 1000;
const MINUTE: Millis = 60 * SECOND;
const HOUR: Millis = 60 * MINUTE;

/// The virtual clusters are 1, 2 and so on, and the nodes `n0`, `n1` and so on. Jobs are numbered from 0.
struct Scene(World);

impl Scene {
    /// A task is protected for 10 s, and gets a reservation after a minute.
    fn new(nodes: &[u64], quotas: &[Value]) -> Self {
        Self::on(nodes.iter().enumerate().map(|(index, gpus)| node(format!("n{index}"), "a100", *gpus)), quotas)
    }

    fn on(nodes: impl IntoIterator<Item = Node>, quotas: &[Value]) -> Self {
        let settings = Settings {
            min_run_time: Duration::from_secs(10),
            reserve_after: Duration::from_secs(60),
            ..Settings::default()
        };
        Self::with(settings, nodes, quotas)
    }

    fn with(settings: Settings, nodes: impl IntoIterator<Item = Node>, quotas: &[Value]) -> Self {
        let mut scene = Self(World::new(settings, nodes));
        (1..).zip(quotas).for_each(|(vc, quota)| scene.set_vc(vc, json!({"quota": quota})));
        scene
    }

    fn set_vc(&mut self, vc: i64, mut fields: Value) {
        (fields["uid"], fields["name"]) = (json!(vc), json!(format!("vc{vc}")));
        self.0.set_vcs([message(fields)]);
    }

    fn edit_node(&mut self, index: usize, edit: impl FnOnce(&mut Node)) {
        let mut nodes = self.0.capacity.nodes().to_vec();
        edit(&mut nodes[index]);
        self.0.capacity = Capacity::of(nodes);
    }

    /// `fields` are those of a spec, and `owner`. It runs for a day, and takes a second to stop.
    fn submit(&mut self, vc: i64, gpus: u64, mut fields: Value) -> usize {
        let owner = fields.as_object_mut().unwrap().remove("owner").unwrap_or(json!("ana"));
        fields["resources"]["gpus"] = json!(gpus);
        let priority = fields["priority"].as_i64().unwrap_or(100) as i32;
        self.0.submit(ask(vc, owner.as_str().unwrap(), TaskKind::Job, message(fields)), priority, 24 * HOUR, SECOND)
    }

    fn submit_all(&mut self, vc: i64, sizes: &[u64], fields: Value) {
        sizes.iter().for_each(|gpus| _ = self.submit(vc, *gpus, fields.clone()));
    }

    /// Submits a job that must start at once.
    #[track_caller]
    fn start(&mut self, vc: i64, gpus: u64, fields: Value) -> usize {
        let job = self.submit(vc, gpus, fields);
        assert_eq!(self.pass(0), [format!("start {job}")]);
        job
    }

    /// What is decided now and for so long.
    fn pass(&mut self, time: Millis) -> Vec<String> {
        let mut told = Vec::new();
        self.0.run_until(self.0.now + time, |_, decision| {
            let job = number(decision.task());
            told.push(match decision {
                Decision::Admit(..) => format!("start {job}"),
                Decision::Evict(it) => {
                    format!("evict {:?} for {job}", Vec::from_iter(it.victims.iter().map(|it| number(it.task))))
                }
                Decision::Reserve(_) => format!("reserve {job}"),
                Decision::SetAside(_, cause) => format!("aside {job}: {}", cause.message),
                Decision::Restore(_) => format!("restore {job}"),
            });
        });
        told
    }

    fn end(&mut self, job: usize) -> Vec<String> {
        self.0.release(job);
        self.pass(0)
    }

    #[track_caller]
    fn place(&self, job: usize) -> (&str, String) {
        let Standing::Holds(tenure) = &self.0.jobs[job].standing else { panic!("{job} does not run") };
        (&tenure.assignment.gpu_type, tenure.assignment.nodes.join(" "))
    }

    fn gpus_of(&self, vc: i64) -> u64 {
        let live =
            self.0.jobs.iter().filter(|job| matches!(job.standing, Standing::Holds(_)) && job.ask.demand.vc.0 == vc);
        live.map(|job| job.ask.demand.need.gpus).sum()
    }
}

const NOTHING: [&str; 0] = [];

fn any(gpus: u64) -> Value {
    json!({"gpus": {"any": gpus}})
}

fn plain() -> Value {
    json!({})
}

fn preemptible() -> Value {
    json!({"preemptible": true})
}

fn on(node: &str) -> Value {
    let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
    json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}})
}

fn both(mut one: Value, other: Value) -> Value {
    one.as_object_mut().unwrap().extend(other.as_object().unwrap().clone());
    one
}
