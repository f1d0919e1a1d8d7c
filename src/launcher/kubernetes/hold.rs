//! The scheduling gate that each pod is made with. It is lifted only after a check in the store, and only from the very
//! pod that was there before that check. So a create that lands late, or comes from a leader that was frozen, starts
//! nothing.

use k8s_openapi::api::core::v1::{Pod, PodSchedulingGate};
use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;

use super::api::Cluster;
use crate::launcher::{Handle, LaunchError};

const GATE: &str = "marshalyard.io/leader";

pub fn put_on(pod: &mut Pod) {
    pod.spec.get_or_insert_default().scheduling_gates = Some(vec![PodSchedulingGate { name: GATE.into() }]);
}

fn gates(pod: &Pod) -> impl Iterator<Item = &PodSchedulingGate> {
    pod.spec.iter().flat_map(|spec| spec.scheduling_gates.iter().flatten())
}

pub fn is_on(pod: &Pod) -> bool {
    gates(pod).any(|gate| gate.name == GATE)
}

pub fn by_others(pod: &Pod) -> bool {
    gates(pod).any(|gate| gate.name != GATE)
}

impl Cluster {
    /// Other people's gates stay.
    pub async fn release(&self, replica: &Handle, pod: &Pod) -> Result<(), LaunchError> {
        let gates = json!([{"name": GATE, "$patch": "delete"}]);
        let patch = Patch::Strategic(json!({"metadata": {"uid": pod.uid()}, "spec": {"schedulingGates": gates}}));
        let (pods, name) = (self.pods(&replica.namespace), replica.object_name());
        Ok(self.call(pods.patch(&name, &PatchParams::default(), &patch)).await.map(drop)?)
    }
}
