//! Keeps a pod from being scheduled until the server that created it has confirmed that it is still the leader.
//!
//! A leader can freeze in the middle of creating a pod, and its request can arrive after another server has taken over
//! and ended the attempt. So each pod is created with a scheduling gate. The server then checks its leadership in the
//! store, and removes the gate only from the pod that existed before the check, which it identifies by uid. A create
//! request that arrives late, or that comes from a former leader, therefore starts nothing.

use k8s_openapi::api::core::v1::{Pod, PodSchedulingGate};
use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;

use super::ClusterClient;
use crate::launcher::{LaunchError, ReplicaHandle};

const LEADER_GATE: &str = "marshalyard.io/leader";

/// Makes the leader gate the only scheduling gate of a pod that is about to be created.
pub fn add_leader_gate(pod: &mut Pod) {
    pod.spec.get_or_insert_default().scheduling_gates = Some(vec![PodSchedulingGate { name: LEADER_GATE.into() }]);
}

fn scheduling_gates(pod: &Pod) -> impl Iterator<Item = &PodSchedulingGate> {
    pod.spec.iter().flat_map(|spec| spec.scheduling_gates.iter().flatten())
}

pub fn has_leader_gate(pod: &Pod) -> bool {
    scheduling_gates(pod).any(|gate| gate.name == LEADER_GATE)
}

/// Whether someone other than the server, such as a queueing controller, has put a scheduling gate on `pod`.
pub fn has_foreign_gate(pod: &Pod) -> bool {
    scheduling_gates(pod).any(|gate| gate.name != LEADER_GATE)
}

impl ClusterClient {
    /// Removes the leader gate from exactly `pod`, and leaves any other gates in place.
    ///
    /// The same patch clears the pod's `managedFields`, which only server-side apply needs. They are a quarter of the
    /// pod's size, and the API server would otherwise compute them again at every later write to the pod.
    pub async fn remove_leader_gate(&self, replica: &ReplicaHandle, pod: &Pod) -> Result<(), LaunchError> {
        let gates = json!([{"name": LEADER_GATE, "$patch": "delete"}]);
        // `[{}]` is the documented way to clear `managedFields`. Kubernetes would ignore `[]`.
        let metadata = json!({"uid": pod.uid(), "managedFields": [{}]});
        let patch = Patch::Strategic(json!({"metadata": metadata, "spec": {"schedulingGates": gates}}));
        let pods = self.pod_api(&replica.namespace);
        let name = replica.object_name();
        Ok(self.call_with_timeout(pods.patch_metadata(&name, &PatchParams::default(), &patch)).await.map(drop)?)
    }
}
