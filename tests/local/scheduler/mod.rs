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
    domain::cluster::node::{ClusterCapacity, ClusterNode},
    proto::TaskKind,
    scheduler::{SchedulerSettings, SchedulingDecision, SchedulingState},
};
use serde_json::{Value, json};

use crate::support::{
    message_from_json,
    world::{Millis, SimulatedCluster, gpu_node, job_index, scheduling_request},
};

const SECOND: Millis = 1000;
const MINUTE: Millis = 60 * SECOND;
const HOUR: Millis = 60 * MINUTE;

/// The virtual clusters are 1, 2 and so on, and the nodes `n0`, `n1` and so on. Jobs are numbered from 0.
struct Scene(SimulatedCluster);

impl Scene {
    /// A task is protected for 10 s, and gets a reservation after a minute.
    fn new(nodes: &[u64], quotas: &[Value]) -> Self {
        Self::on(nodes.iter().enumerate().map(|(index, gpus)| gpu_node(format!("n{index}"), "a100", *gpus)), quotas)
    }

    fn on(nodes: impl IntoIterator<Item = ClusterNode>, quotas: &[Value]) -> Self {
        let settings = SchedulerSettings {
            min_run_time: Duration::from_secs(10),
            reserve_after: Duration::from_secs(60),
            ..SchedulerSettings::default()
        };
        Self::with(settings, nodes, quotas)
    }

    fn with(settings: SchedulerSettings, nodes: impl IntoIterator<Item = ClusterNode>, quotas: &[Value]) -> Self {
        let mut scene = Self(SimulatedCluster::new(settings, nodes));
        (1..).zip(quotas).for_each(|(vc, quota)| scene.set_vc(vc, json!({"quota": quota})));
        scene
    }

    fn set_vc(&mut self, vc: i64, mut fields: Value) {
        (fields["uid"], fields["name"]) = (json!(vc), json!(format!("vc{vc}")));
        self.0.set_vcs([message_from_json(fields)]);
    }

    fn edit_node(&mut self, index: usize, edit: impl FnOnce(&mut ClusterNode)) {
        let mut nodes = self.0.capacity.nodes().to_vec();
        edit(&mut nodes[index]);
        self.0.capacity = ClusterCapacity::from_nodes(nodes);
    }

    /// `fields` are those of a spec, and `owner`. It runs for a day, and takes a second to stop.
    fn submit(&mut self, vc: i64, gpus: u64, mut fields: Value) -> usize {
        let owner = fields.as_object_mut().unwrap().remove("owner").unwrap_or(json!("ana"));
        fields["resources"]["gpus"] = json!(gpus);
        let priority = fields["priority"].as_i64().unwrap_or(100) as i32;
        self.0.submit(
            scheduling_request(vc, owner.as_str().unwrap(), TaskKind::Job, message_from_json(fields)),
            priority,
            24 * HOUR,
            SECOND,
        )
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
            let job = job_index(decision.task());
            told.push(match decision {
                SchedulingDecision::Admit(..) => format!("start {job}"),
                SchedulingDecision::Preempt(it) => {
                    format!("evict {:?} for {job}", Vec::from_iter(it.victims.iter().map(|it| job_index(it.task))))
                }
                SchedulingDecision::Reserve(_) => format!("reserve {job}"),
                SchedulingDecision::SetAside(_, cause) => format!("aside {job}: {}", cause.message),
                SchedulingDecision::ReturnToQueue(_) => format!("restore {job}"),
            });
        });
        told
    }

    fn end(&mut self, job: usize) -> Vec<String> {
        self.0.end_attempt(job);
        self.pass(0)
    }

    #[track_caller]
    fn place(&self, job: usize) -> (&str, String) {
        let SchedulingState::Live(tenure) = &self.0.jobs[job].scheduling_state else { panic!("{job} does not run") };
        (&tenure.assignment.gpu_type, tenure.assignment.nodes.join(" "))
    }

    fn gpus_of(&self, vc: i64) -> u64 {
        let live =
            self.0.jobs.iter().filter(|job| {
                matches!(job.scheduling_state, SchedulingState::Live(_)) && job.request.demand.vc.0 == vc
            });
        live.map(|job| job.request.demand.requested.gpus).sum()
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
