//! Tests the scheduler alone, in simulated time: its rules case by case, its explanations, and random histories.
//!
//! This file holds `Scenario`, in which the tests are written. For example, `Scenario::new(&[8], &[gpu_quota(4)])` is
//! one node with 8 GPUs, and virtual cluster 1 with a quota of 4. `submit(1, 2, default_fields())` queues job 0 there,
//! which needs 2 GPUs. `run_for(0)` then returns the scheduler's decisions as text: `["start 0"]`.

mod backfill;
mod explanations;
mod hardware;
mod idle_gpus;
mod invariants;
mod nodes;
mod order;
mod preemption;
mod restarts;
mod simulation;
mod topology;

use std::time::Duration;

use marshalyard::{
    domain::cluster::node::{ClusterCapacity, ClusterNode},
    proto::TaskKind,
    scheduler::{SchedulerSettings, SchedulingDecision, SchedulingState},
};
use serde_json::{Value, json};

use crate::support::{
    message_from_json,
    world::{Millis, SimulatedCluster, gpu_node, job_index, scheduling_request, topology_levels},
};

const SECOND: Millis = 1000;
const MINUTE: Millis = 60 * SECOND;
const HOUR: Millis = 60 * MINUTE;

/// The extended resource that the tests' nodes offer.
const DEVICE: &str = "rdma/hca";

/// A simulated cluster with shorthands for tests.
///
/// The virtual clusters are numbered from 1, the nodes are named `n0`, `n1` and so on, and jobs are numbered from 0.
struct Scenario {
    cluster: SimulatedCluster,
}

impl Scenario {
    /// Creates one A100 node for each number of GPUs in `node_gpus`, and one virtual cluster for each quota.
    fn new(node_gpus: &[u64], quotas: &[Value]) -> Self {
        Self::with_nodes(
            node_gpus.iter().enumerate().map(|(index, gpus)| gpu_node(format!("n{index}"), "a100", *gpus)),
            quotas,
        )
    }

    /// Creates a scenario in which a task is safe from preemption for 10 seconds, and a waiting task gets a reservation
    /// against all later tasks after a minute.
    fn with_nodes(nodes: impl IntoIterator<Item = ClusterNode>, quotas: &[Value]) -> Self {
        let settings = SchedulerSettings {
            min_run_time: Duration::from_secs(10),
            reserve_after: Duration::from_secs(60),
            ..SchedulerSettings::default()
        };
        Self::with_settings(settings, nodes, quotas)
    }

    fn with_settings(
        settings: SchedulerSettings,
        nodes: impl IntoIterator<Item = ClusterNode>,
        quotas: &[Value],
    ) -> Self {
        let mut scenario = Self { cluster: SimulatedCluster::new(settings, nodes) };
        for (vc, quota) in (1..).zip(quotas) {
            scenario.set_vc(vc, json!({"quota": quota}));
        }
        scenario
    }

    /// Creates or replaces the virtual cluster with the number `vc`.
    fn set_vc(&mut self, vc: i64, mut fields: Value) {
        fields["uid"] = json!(vc);
        fields["name"] = json!(format!("vc{vc}"));
        self.cluster.set_vcs([message_from_json(fields)]);
    }

    fn edit_node(&mut self, index: usize, edit: impl FnOnce(&mut ClusterNode)) {
        let mut nodes = self.cluster.capacity.nodes().to_vec();
        edit(&mut nodes[index]);
        self.cluster.capacity = ClusterCapacity::from_nodes(nodes);
    }

    /// Queues a job in the virtual cluster `vc`, and returns the job's number. Each replica needs `gpus` GPUs. The job
    /// runs for a day, and takes a second to stop.
    ///
    /// `fields` holds the fields of a spec, and may name an `owner` other than `ana`.
    fn submit(&mut self, vc: i64, gpus: u64, mut fields: Value) -> usize {
        let owner = fields.as_object_mut().unwrap().remove("owner").unwrap_or(json!("ana"));
        fields["resources"]["gpus"] = json!(gpus);
        let priority = fields["priority"].as_i64().unwrap_or(100) as i32;
        let request = scheduling_request(vc, owner.as_str().unwrap(), TaskKind::Job, message_from_json(fields));
        self.cluster.submit(request, priority, 24 * HOUR, SECOND)
    }

    /// Queues one job for each number of GPUs in `sizes`.
    fn submit_all(&mut self, vc: i64, sizes: &[u64], fields: Value) {
        for gpus in sizes {
            self.submit(vc, *gpus, fields.clone());
        }
    }

    /// Submits a job that must start at once.
    #[track_caller]
    fn start(&mut self, vc: i64, gpus: u64, fields: Value) -> usize {
        let job = self.submit(vc, gpus, fields);
        assert_eq!(self.run_for(0), [format!("start {job}")]);
        job
    }

    /// Advances the clock by `duration`, and returns as text the decisions that are made from now until then. `aside`
    /// stands for `SetAside`, and `restore` for `ReturnToQueue`.
    fn run_for(&mut self, duration: Millis) -> Vec<String> {
        let mut decisions = Vec::new();
        self.cluster.run_until(self.cluster.now + duration, |_, decision| {
            let job = job_index(decision.task());
            decisions.push(match decision {
                SchedulingDecision::Admit(..) => format!("start {job}"),
                SchedulingDecision::Preempt(preemption) => {
                    let victims = Vec::from_iter(preemption.victims.iter().map(|victim| job_index(victim.task)));
                    format!("evict {victims:?} for {job}")
                }
                SchedulingDecision::Reserve(_) => format!("reserve {job}"),
                SchedulingDecision::SetAside(_, cause) => format!("aside {job}: {}", cause.message),
                SchedulingDecision::ReturnToQueue(_) => format!("restore {job}"),
            });
        });
        decisions
    }

    /// Ends the job's attempt, and returns the decisions that follow at once.
    fn end(&mut self, job: usize) -> Vec<String> {
        self.cluster.end_attempt(job);
        self.run_for(0)
    }

    /// Returns the GPU type of a running job, and its replicas' nodes joined by spaces.
    #[track_caller]
    fn placement(&self, job: usize) -> (&str, String) {
        let SchedulingState::Live(attempt) = &self.cluster.jobs[job].scheduling_state else {
            panic!("{job} does not run")
        };
        (&attempt.assignment.gpu_type, attempt.assignment.nodes.join(" "))
    }

    /// Returns how many GPUs the live attempts of a virtual cluster hold.
    fn gpus_of(&self, vc: i64) -> u64 {
        let live =
            self.cluster.jobs.iter().filter(|job| {
                matches!(job.scheduling_state, SchedulingState::Live(_)) && job.request.demand.vc.0 == vc
            });
        live.map(|job| job.request.demand.requested.gpus).sum()
    }
}

/// What `run_for` returns when the scheduler decides nothing.
const NO_DECISIONS: [&str; 0] = [];

/// Returns a quota of `gpus` GPUs of any type.
fn gpu_quota(gpus: u64) -> Value {
    json!({"gpus": {"any": gpus}})
}

/// Returns the spec fields of a job with default settings, which is not preemptible.
fn default_fields() -> Value {
    json!({})
}

fn preemptible() -> Value {
    json!({"preemptible": true})
}

/// Returns the spec fields that confine a job to `node`.
fn pinned_to(node: &str) -> Value {
    let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
    let node_affinity = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}});
    json!({"affinity": {"nodeAffinity": node_affinity}})
}

/// Returns the fields of both objects. Where both have a field, `overrides` wins.
fn merged(mut fields: Value, overrides: Value) -> Value {
    fields.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
    fields
}
