//! The scheduling gate that each pod is made with. It is lifted only after a check in the store, and only from the very
//! pod that was there before that check. So a create that lands late, or comes from a leader that was frozen, starts
//! nothing.

use k8s_openapi::api::core::v1::{Pod, PodSchedulingGate};
use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;

use super::ClusterClient;
use crate::launcher::{LaunchError, ReplicaHandle};

const LEADER_GATE: &str = "marshalyard.io/leader";

pub fn add_leader_gate(pod: &mut Pod) {
    pod.spec.get_or_insert_default().scheduling_gates = Some(vec![PodSchedulingGate { name: LEADER_GATE.into() }]);
}

fn scheduling_gates(pod: &Pod) -> impl Iterator<Item = &PodSchedulingGate> {
    pod.spec.iter().flat_map(|spec| spec.scheduling_gates.iter().flatten())
}

pub fn has_leader_gate(pod: &Pod) -> bool {
    scheduling_gates(pod).any(|gate| gate.name == LEADER_GATE)
}

pub fn has_foreign_gate(pod: &Pod) -> bool {
    scheduling_gates(pod).any(|gate| gate.name != LEADER_GATE)
}

impl ClusterClient {
    /// Other people's gates stay.
    pub async fn remove_leader_gate(&self, replica: &ReplicaHandle, pod: &Pod) -> Result<(), LaunchError> {
        let gates = json!([{"name": LEADER_GATE, "$patch": "delete"}]);
        let patch = Patch::Strategic(json!({"metadata": {"uid": pod.uid()}, "spec": {"schedulingGates": gates}}));
        let (pods, name) = (self.pod_api(&replica.namespace), replica.object_name());
        Ok(self.call_with_timeout(pods.patch(&name, &PatchParams::default(), &patch)).await.map(drop)?)
    }
}
