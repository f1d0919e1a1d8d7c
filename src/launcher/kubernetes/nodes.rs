//! The cluster's capacity, from a watch of its nodes.

use std::{collections::HashMap, pin::pin};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, ResourceExt,
    runtime::watcher::{Config, Event},
};
use tokio::sync::watch::{Receiver, channel};

use super::{Settings, api::Cluster, watch::endless};
use crate::domain::{
    amount::{self, Amount, Capacity},
    quantity::Quantity,
};

/// The capacity, and the work that keeps it current.
pub fn watch(cluster: &Cluster, settings: Settings) -> (Receiver<Option<Capacity>>, impl Future<Output = ()> + use<>) {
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
                    listed.insert(node.name_any(), describe(&node, &settings));
                    false
                }
                Event::InitDone => {
                    nodes = std::mem::take(&mut listed);
                    true
                }
                Event::Apply(node) => {
                    let described = describe(&node, &settings);
                    nodes.insert(node.name_any(), described.clone()) != Some(described)
                }
                Event::Delete(node) => nodes.remove(&node.name_any()).is_some(),
            };
            if changed {
                publish.send_replace(Some(Capacity::of(nodes.values().cloned())));
            }
        }
    };
    (capacity, work)
}

fn describe(node: &Node, settings: &Settings) -> amount::Node {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let has = |resource: &str| Quantity::parse(&node.status.as_ref()?.allocatable.as_ref()?.get(resource)?.0);
    let address = |kind: &str| {
        let found = node.status.as_ref()?.addresses.as_ref()?.iter().find(|address| address.type_ == kind)?;
        Some(found.address.clone())
    };
    amount::Node {
        name: node.name_any(),
        address: ["ExternalIP", "InternalIP", "Hostname"].into_iter().find_map(address),
        gpu_type: Some(node.labels().get(&settings.gpu_type_label).cloned().unwrap_or_default()),
        offer: Amount {
            gpus: has(&settings.gpu_resource).map_or(0, Quantity::units),
            cpu_millis: has("cpu").map_or(0, Quantity::millis),
            memory_bytes: has("memory").map_or(0, Quantity::units),
            replicas: has("pods").map_or(0, Quantity::units),
        },
        ready: conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True"),
        cordoned: node.spec.as_ref().and_then(|spec| spec.unschedulable).unwrap_or(false),
    }
}
