//! The cluster's capacity, from a watch of its nodes.

use std::{collections::HashMap, pin::pin};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, ResourceExt,
    runtime::watcher::{Config, Event},
};
use tokio::sync::watch::{Receiver, channel};

use super::{api::Cluster, watch::endless};
use crate::domain::{
    amount::{Amount, Capacity},
    quantity::Quantity,
};

/// The capacity, and the work that keeps it current.
pub fn watch(
    cluster: &Cluster,
    gpu_resource: String,
) -> (Receiver<Option<Capacity>>, impl Future<Output = ()> + use<>) {
    let (publish, capacity) = channel(None);
    let events = endless(cluster, Api::<Node>::all(cluster.client.clone()), Config::default());
    let work = async move {
        let mut events = pin!(events);
        let (mut nodes, mut listed) = (HashMap::new(), HashMap::new());
        while let Some(event) = events.next().await {
            let changed = match event {
                Event::Init => {
                    listed.clear();
                    false
                }
                Event::InitApply(node) => {
                    listed.insert(node.name_any(), offer(&node, &gpu_resource));
                    false
                }
                Event::InitDone => {
                    nodes = std::mem::take(&mut listed);
                    true
                }
                Event::Apply(node) => {
                    let offer = offer(&node, &gpu_resource);
                    nodes.insert(node.name_any(), offer) != Some(offer)
                }
                Event::Delete(node) => nodes.remove(&node.name_any()).is_some(),
            };
            if changed {
                publish.send_replace(Some(Capacity::of(nodes.values().flatten().copied())));
            }
        }
    };
    (capacity, work)
}

/// `None` for a node that is cordoned or not ready.
fn offer(node: &Node, gpu_resource: &str) -> Option<Amount> {
    let status = node.status.as_ref()?;
    let ready =
        status.conditions.iter().flatten().any(|condition| condition.type_ == "Ready" && condition.status == "True");
    let cordoned = node.spec.as_ref().and_then(|spec| spec.unschedulable).unwrap_or(false);
    let has = |resource: &str| Quantity::parse(&status.allocatable.as_ref()?.get(resource)?.0);
    (ready && !cordoned).then(|| Amount {
        gpus: has(gpu_resource).map_or(0, Quantity::units),
        cpu_millis: has("cpu").map_or(0, Quantity::millis),
        memory_bytes: has("memory").map_or(0, Quantity::units),
        replicas: has("pods").map_or(0, Quantity::units),
    })
}
