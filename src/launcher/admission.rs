//! From a plan to the attempt that is stored before anything is launched.

use super::{Definitions, Launcher};
use crate::{
    domain::lifecycle::Change,
    plan::Plan,
    proto::{Attempt, Replica, ReplicaState},
};

/// The change that stores the intent to launch `plan`.
pub fn admission(launcher: &dyn Launcher, plan: &Plan) -> Change {
    let (attempt, notes) = attempt_of(launcher, plan);
    Change::Admit { attempt: attempt.into(), notes }
}

/// The attempt that `plan` describes, and what its owner should know about it.
pub fn attempt_of(launcher: &dyn Launcher, plan: &Plan) -> (Attempt, Vec<String>) {
    let mut plan = plan.clone();
    let ignored = plan.wire(&if plan.is_group() { launcher.peers(&plan) } else { Vec::new() });
    let Definitions { namespace, port, replicas, notes } = launcher.define(&plan);
    let replicas = plan.replicas.iter().zip(replicas).map(|(replica, definition)| Replica {
        name: replica.name(),
        id: plan.attempt.replica_id(&replica.name()).to_string(),
        role: replica.role.clone(),
        resources: Some(replica.seat.placement.resources.clone()),
        node_selector: replica.seat.placement.node_selector.clone(),
        affinity: replica.seat.placement.affinity.clone(),
        tolerations: replica.seat.placement.tolerations.clone(),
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
        avoided_node: plan.steering.avoid.clone(),
        pinned: plan.pinned,
        replicas: replicas.collect(),
        ..Attempt::default()
    };
    let notes = if number == 1 { [ignored, notes].concat() } else { Vec::new() };
    (attempt, notes)
}
