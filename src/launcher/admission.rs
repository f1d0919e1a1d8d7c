//! Turns the plan of an admitted task into the attempt that is stored before anything is launched.

use super::{Launcher, ReplicaDefinitions};
use crate::{
    domain::lifecycle::TaskChange,
    plan::AttemptPlan,
    proto::{Attempt, Replica, ReplicaState},
};

/// Returns the `TaskChange` that admits the task, and stores the attempt that `plan` describes.
pub fn admission_change(launcher: &dyn Launcher, plan: &AttemptPlan) -> TaskChange {
    let (attempt, warnings) = attempt_from_plan(launcher, plan);
    TaskChange::Admit { attempt: attempt.into(), warnings }
}

/// Returns the attempt that `plan` describes, and warnings for the task's owner. Only a first attempt has warnings.
pub fn attempt_from_plan(launcher: &dyn Launcher, plan: &AttemptPlan) -> (Attempt, Vec<String>) {
    let mut plan = plan.clone();
    let peer_addresses = if plan.needs_peer_addresses() { launcher.peer_addresses(&plan) } else { Vec::new() };
    let peer_warnings = plan.add_peer_variables(&peer_addresses);
    let ReplicaDefinitions { namespace, http_port, replicas: definitions, notes } = launcher.define_replicas(&plan);

    let replicas = plan.replicas.iter().zip(definitions).map(|(replica, definition)| Replica {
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
    let attempt = Attempt {
        number: plan.attempt.number,
        launcher: launcher.name().to_owned(),
        namespace,
        port: http_port.into(),
        gpu_type: plan.gpu_type.clone(),
        avoided_node: plan.node_hints.avoided_node.clone(),
        pinned: plan.is_pinned,
        domains: plan.domains.clone(),
        replicas: replicas.collect(),
        ..Attempt::default()
    };

    let warnings = if attempt.number == 1 { [peer_warnings, notes].concat() } else { Vec::new() };
    (attempt, warnings)
}
