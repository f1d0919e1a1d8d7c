//! The cluster's capacity, from a watch of its nodes and one of other people's pods.

use std::{collections::HashMap, pin::pin, sync::Arc};

use futures::{StreamExt, stream};
use k8s_openapi::{
    api::core::v1::{Container, Node, Pod},
    apimachinery::pkg::api::resource,
};
use kube::{
    Api, ResourceExt,
    runtime::watcher::{Config, Event},
};
use tokio::sync::watch::{Receiver, channel};

use super::watch_forever;
use crate::{
    domain::{
        base::{amount::ResourceAmount, quantity::Quantity},
        cluster::{
            node,
            node::{ClusterCapacity, Taint},
        },
    },
    launcher::kubernetes::{KubernetesSettings, api::ClusterClient, pod::INSTALLATION_LABEL},
};

/// Events that are waiting together are published once.
const MAX_EVENTS_PER_BATCH: usize = 256;

/// What is kept of each object of one kind.
struct WatchCache<T> {
    /// `None` until they have been listed.
    objects: Option<HashMap<String, T>>,
    partial_list: HashMap<String, T>,
}

impl<T: PartialEq + Clone> WatchCache<T> {
    /// Returns whether that has changed.
    fn apply_event<K: ResourceExt>(&mut self, event: Event<K>, keep: impl Fn(&K) -> T) -> bool {
        let key = |object: &K| format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any());
        match (event, &mut self.objects) {
            (Event::Init, _) => self.partial_list.clear(),
            (Event::InitApply(object), _) => drop(self.partial_list.insert(key(&object), keep(&object))),
            (Event::InitDone, known) => {
                *known = Some(std::mem::take(&mut self.partial_list));
                return true;
            }
            (Event::Apply(object), Some(known)) => {
                let kept = keep(&object);
                return known.insert(key(&object), kept.clone()) != Some(kept);
            }
            (Event::Delete(object), Some(known)) => return known.remove(&key(&object)).is_some(),
            (_, None) => {}
        }
        false
    }
}

enum CapacityEvent {
    Node(Box<Event<Node>>),
    Pod(Box<Event<Pod>>),
}

/// The capacity, and the work that keeps it current.
pub fn watch_capacity(
    cluster: &ClusterClient,
    settings: KubernetesSettings,
) -> (Receiver<Option<ClusterCapacity>>, impl Future<Output = ()> + use<>) {
    let (publish, capacity) = channel(None);
    let nodes = watch_forever(cluster, Api::<Node>::all(cluster.client.clone()), Config::default());
    let foreign = Config::default()
        .labels(&format!("{INSTALLATION_LABEL}!={}", cluster.installation()))
        .fields("spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed");
    let pods =
        settings.counts_other_pods.then(|| watch_forever(cluster, Api::<Pod>::all(cluster.client.clone()), foreign));
    let news = stream::select(
        nodes.map(|event| CapacityEvent::Node(event.into())),
        stream::iter(pods).flatten().map(|event| CapacityEvent::Pod(event.into())),
    );
    let work = async move {
        let mut news = pin!(news.ready_chunks(MAX_EVENTS_PER_BATCH));
        let mut nodes = WatchCache { objects: None, partial_list: HashMap::new() };
        let mut pods =
            WatchCache { objects: (!settings.counts_other_pods).then(HashMap::new), partial_list: HashMap::new() };
        while let Some(events) = news.next().await {
            let apply = |event| match event {
                CapacityEvent::Node(event) => nodes.apply_event(*event, |node| to_domain_node(node, &settings)),
                CapacityEvent::Pod(event) => pods.apply_event(*event, |pod| node_and_requests(pod, &settings)),
            };
            let changes = events.into_iter().map(apply).filter(|changed| *changed).count();
            if let (1.., Some(nodes), Some(pods)) = (changes, &nodes.objects, &pods.objects) {
                let mut taken = HashMap::<_, ResourceAmount>::new();
                for (node, amount) in pods.values() {
                    taken.entry(node).and_modify(|sum| *sum = sum.saturating_add(*amount)).or_insert(*amount);
                }
                let loaded = |it: &node::ClusterNode| node::ClusterNode {
                    used_by_other_pods: taken.get(&it.name).copied().unwrap_or_default(),
                    ..it.clone()
                };
                publish.send_replace(Some(ClusterCapacity::from_nodes(nodes.values().map(loaded))));
            }
        }
    };
    (capacity, work)
}

fn amount_from_quantities(
    quantities: Option<&std::collections::BTreeMap<String, resource::Quantity>>,
    settings: &KubernetesSettings,
) -> ResourceAmount {
    let has = |resource: &str| Quantity::parse(&quantities?.get(resource)?.0);
    ResourceAmount {
        gpus: has(&settings.gpu_resource).map_or(0, Quantity::units),
        cpu_millis: has("cpu").map_or(0, Quantity::millis),
        memory_bytes: has("memory").map_or(0, Quantity::units),
        replicas: has("pods").map_or(0, Quantity::units),
    }
}

/// Its node, and what Kubernetes' scheduler counts for it there.
fn node_and_requests(pod: &Pod, settings: &KubernetesSettings) -> (String, ResourceAmount) {
    let Some(spec) = &pod.spec else { return Default::default() };
    let of = |container: &Container| {
        amount_from_quantities(container.resources.as_ref().and_then(|it| it.requests.as_ref()), settings)
    };
    // An init container runs beside the sidecars before it, and the others beside all of those.
    let (mut sidecars, mut peak) = (ResourceAmount::default(), ResourceAmount::default());
    for container in spec.init_containers.iter().flatten() {
        let sum = sidecars.saturating_add(of(container));
        (peak, sidecars) =
            (peak.max(sum), if container.restart_policy.as_deref() == Some("Always") { sum } else { sidecars });
    }
    let running = spec.containers.iter().map(of).fold(sidecars, ResourceAmount::saturating_add);
    let own = amount_from_quantities(spec.resources.as_ref().and_then(|it| it.requests.as_ref()), settings);
    let all = running.max(peak).max(own).saturating_add(amount_from_quantities(spec.overhead.as_ref(), settings));
    (spec.node_name.clone().unwrap_or_default(), ResourceAmount { replicas: 1, ..all })
}

fn to_domain_node(node: &Node, settings: &KubernetesSettings) -> node::ClusterNode {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let address = |kind: &str| {
        let found = node.status.as_ref()?.addresses.as_ref()?.iter().find(|address| address.type_ == kind)?;
        Some(found.address.clone())
    };
    let taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten()).cloned();
    node::ClusterNode {
        name: node.name_any(),
        address: ["ExternalIP", "InternalIP", "Hostname"].into_iter().find_map(address),
        gpu_type: Some(node.labels().get(&settings.gpu_type_label).cloned().unwrap_or_default()),
        allocatable: amount_from_quantities(
            node.status.as_ref().and_then(|status| status.allocatable.as_ref()),
            settings,
        ),
        used_by_other_pods: ResourceAmount::default(),
        is_ready: conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True"),
        is_cordoned: node.spec.as_ref().and_then(|spec| spec.unschedulable).unwrap_or(false),
        labels: Arc::new(node.labels().clone()),
        gpu_taint_key: settings.gpu_resource.clone(),
        taints: taints
            .map(|it| Taint { key: it.key, value: it.value.unwrap_or_default(), effect: it.effect })
            .collect(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_counts_with_its_sidecars_its_largest_init_container_and_its_overhead() {
        let with = |cpu: &str, policy: Option<&str>| json!({"name": "c", "restartPolicy": policy, "resources": {"requests": {"cpu": cpu}}});
        let gpus = json!({"name": "g", "resources": {"requests": {"nvidia.com/gpu": "2", "memory": "1Ki"}}});
        for (init, expected) in [(["1", "500m", "2"], 3010), (["1", "500m", "4"], 4510), (["7", "500m", "4"], 7010)] {
            let init = [with(init[0], None), with(init[1], Some("Always")), with(init[2], None)];
            let spec = json!({"nodeName": "n", "initContainers": init, "containers": [with("2500m", None), gpus], "overhead": {"cpu": "10m"}});
            let (node, amount) = node_and_requests(
                &serde_json::from_value(json!({"spec": spec})).unwrap(),
                &KubernetesSettings::default(),
            );
            assert_eq!(
                (&*node, amount),
                ("n", ResourceAmount { gpus: 2, cpu_millis: expected, memory_bytes: 1024, replicas: 1 })
            );
        }
    }
}
