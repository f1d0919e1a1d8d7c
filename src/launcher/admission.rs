//! From a plan to the attempt that is stored before anything is launched.

use super::{Launcher, ReplicaDefinitions};
use crate::{
    domain::lifecycle::TaskChange,
    plan::AttemptPlan,
    proto::{Attempt, Replica, ReplicaState},
};

/// The change that stores the intent to launch `plan`.
pub fn admission_change(launcher: &dyn Launcher, plan: &AttemptPlan) -> TaskChange {
    let (attempt, notes) = attempt_from_plan(launcher, plan);
    TaskChange::Admit { attempt: attempt.into(), warnings: notes }
}

/// The attempt that `plan` describes, and what its owner should know about it.
pub fn attempt_from_plan(launcher: &dyn Launcher, plan: &AttemptPlan) -> (Attempt, Vec<String>) {
    let mut plan = plan.clone();
    let ignored =
        plan.add_peer_variables(&if plan.needs_peer_addresses() { launcher.peer_addresses(&plan) } else { Vec::new() });
    let ReplicaDefinitions { namespace, http_port: port, replicas, notes } = launcher.define_replicas(&plan);
    let replicas = plan.replicas.iter().zip(replicas).map(|(replica, definition)| Replica {
        name: replica.name(),
        id: plan.attempt.replica_id(&replica.name()).to_string(),
        role: replica.role.clone(),
        resources: Some(replica.requirements.placement.resources.clone()),
        node_selector: replica.requirements.placement.node_selector.clone(),
        affinity: replica.requirements.placement.affinity.clone(),
        tolerations: replica.requirements.placement.tolerations.clone(),
        index: replica.index,
        assigned_node: replica.node.clone(),
        state: ReplicaState::Pending.into(),
        definition,
        ..Replica::default()
    });
    let (number, launcher) = (plan.attempt.number, launcher.name().to_owned());
    let attempt = Attempt {
        number,
        launcher,
        namespace,
        port: port.into(),
        gpu_type: plan.gpu_type.clone(),
        avoided_node: plan.node_steering.avoided_node.clone(),
        pinned: plan.is_pinned,
        replicas: replicas.collect(),
        ..Attempt::default()
    };
    let notes = if number == 1 { [ignored, notes].concat() } else { Vec::new() };
    (attempt, notes)
}
