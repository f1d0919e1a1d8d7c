//! Keeps the cluster's capacity current, by watching the nodes and the pods that this Marshalyard installation did not
//! create.

use std::{
    collections::{BTreeMap, HashMap},
    pin::pin,
    sync::Arc,
};

use futures::{StreamExt, stream};
use k8s_openapi::{
    api::core::v1::{Container, Node, Pod, ResourceRequirements},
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
            gpu_types::GpuTypes,
            node::{ClusterCapacity, ClusterNode, Taint},
        },
        excerpt,
        spec::extended_resources::ExtendedAmounts,
    },
    launcher::kubernetes::{KubernetesSettings, api::ClusterClient, pod::INSTALLATION_LABEL},
};

/// Up to this many waiting events are applied together, and the capacity is published once for all of them.
const MAX_EVENTS_PER_BATCH: usize = 256;

/// A summary of type `T` for each watched object of one kind, by namespace and name.
struct WatchCache<T> {
    /// The current summaries, or `None` until the first list is complete.
    objects: Option<HashMap<String, T>>,
    /// The list that is being received. It replaces `objects` once it is complete.
    partial_list: HashMap<String, T>,
}

impl<T: PartialEq + Clone> WatchCache<T> {
    /// Applies one event of the watch, and returns whether `objects` may have changed.
    fn apply_event<K: ResourceExt>(&mut self, event: Event<K>, summarize: impl Fn(&K) -> T) -> bool {
        let key = |object: &K| format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any());
        match (event, &mut self.objects) {
            (Event::Init, _) => {
                self.partial_list.clear();
                false
            }
            (Event::InitApply(object), _) => {
                self.partial_list.insert(key(&object), summarize(&object));
                false
            }
            (Event::InitDone, objects) => {
                *objects = Some(std::mem::take(&mut self.partial_list));
                true
            }
            (Event::Apply(object), Some(objects)) => {
                let summary = summarize(&object);
                objects.insert(key(&object), summary.clone()) != Some(summary)
            }
            (Event::Delete(object), Some(objects)) => objects.remove(&key(&object)).is_some(),
            (_, None) => false,
        }
    }
}

/// An event from the watch of nodes, or from the watch of other pods.
enum CapacityEvent {
    Node(Box<Event<Node>>),
    Pod(Box<Event<Pod>>),
}

/// Returns a receiver of the cluster's capacity, and the future that keeps the capacity current while it runs.
pub fn watch_capacity(
    cluster: &ClusterClient,
    settings: KubernetesSettings,
) -> (Receiver<Option<ClusterCapacity>>, impl Future<Output = ()> + use<>) {
    let (sender, receiver) = channel((!settings.watch_nodes).then(ClusterCapacity::default));
    let node_events = settings
        .watch_nodes
        .then(|| watch_forever(cluster, Api::<Node>::all(cluster.client.clone()), Config::default()));
    let other_pods = Config::default()
        .labels(&format!("{INSTALLATION_LABEL}!={}", cluster.installation()))
        .fields("spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed");
    let pod_events =
        settings.counts_other_pods.then(|| watch_forever(cluster, Api::<Pod>::all(cluster.client.clone()), other_pods));
    let events = stream::select(
        stream::iter(node_events).flatten().map(|event| CapacityEvent::Node(event.into())),
        stream::iter(pod_events).flatten().map(|event| CapacityEvent::Pod(event.into())),
    );

    let keep_current = async move {
        let gpu_types = settings.all_gpu_types();
        let mut batches = pin!(events.ready_chunks(MAX_EVENTS_PER_BATCH));
        let mut nodes = WatchCache { objects: None, partial_list: HashMap::new() };
        // If other pods are not watched, their list is complete and empty from the start.
        let mut pods =
            WatchCache { objects: (!settings.counts_other_pods).then(HashMap::new), partial_list: HashMap::new() };
        while let Some(batch) = batches.next().await {
            let mut has_changed = false;
            for event in batch {
                has_changed |= match event {
                    CapacityEvent::Node(event) => {
                        nodes.apply_event(*event, |node| to_domain_node(node, &settings, &gpu_types))
                    }
                    CapacityEvent::Pod(event) => pods.apply_event(*event, node_and_requests),
                };
            }
            if has_changed && let (Some(nodes), Some(pods)) = (&nodes.objects, &pods.objects) {
                sender.send_replace(Some(build_capacity(nodes, pods, &gpu_types)));
            }
        }
        // Without `watch_nodes` there are no events. The sender must live on, because its receivers wait for changes.
        std::future::pending().await
    };
    (receiver, keep_current)
}

/// The amounts in a Kubernetes resource list, by name. CPU is in thousandths of a core.
type ResourceList = ExtendedAmounts;

const STANDARD_RESOURCES: [&str; 3] = ["cpu", "memory", "pods"];

/// Combines the nodes with what other pods request on them. Each value of `pods` is from `node_and_requests`.
fn build_capacity(
    nodes: &HashMap<String, ClusterNode>,
    pods: &HashMap<String, (String, ResourceList)>,
    gpu_types: &GpuTypes,
) -> ClusterCapacity {
    let mut used_by_node = HashMap::<_, ResourceList>::new();
    for (node, requests) in pods.values() {
        let used = used_by_node.entry(node).or_default();
        *used = std::mem::take(used).saturating_add(requests);
    }

    let with_usage = |node: &ClusterNode| {
        let used = used_by_node.remove(&node.name).unwrap_or_default();
        let (used_by_other_pods, extended_used_by_other_pods) = split_resource_list(&used, gpu_types);
        ClusterNode { used_by_other_pods, extended_used_by_other_pods, ..node.clone() }
    };
    ClusterCapacity::from_nodes(nodes.values().map(with_usage))
}

/// Parses a Kubernetes resource list. A malformed quantity counts as 0.
fn parse_resource_list(quantities: Option<&BTreeMap<String, resource::Quantity>>) -> ResourceList {
    let parse_entry = |(name, quantity): (&String, &resource::Quantity)| {
        let quantity = Quantity::parse(&quantity.0)?;
        Some((name.clone(), if name == "cpu" { quantity.millis() } else { quantity.units() }))
    };
    quantities.into_iter().flatten().filter_map(parse_entry).collect()
}

/// Splits a list into its standard and its extended resources. GPUs are in both parts: in total, and by resource.
fn split_resource_list(list: &ResourceList, gpu_types: &GpuTypes) -> (ResourceAmount, ExtendedAmounts) {
    let [cpu_millis, memory_bytes, replicas] = STANDARD_RESOURCES.map(|name| list.get(name));
    let gpus = gpu_types.gpu_resources().into_iter().map(|name| list.get(name)).fold(0, u64::saturating_add);
    let extended = list.iter().filter(|(name, _)| !STANDARD_RESOURCES.contains(name));
    let extended = extended.map(|(name, amount)| (name.to_owned(), amount)).collect();
    (ResourceAmount { gpus, cpu_millis, memory_bytes, replicas }, extended)
}

/// Returns the name of the pod's node, and the resources that Kubernetes' scheduler counts for the pod there.
fn node_and_requests(pod: &Pod) -> (String, ResourceList) {
    let Some(spec) = &pod.spec else { return Default::default() };
    let requests_in = |resources: Option<&ResourceRequirements>| {
        parse_resource_list(resources.and_then(|resources| resources.requests.as_ref()))
    };
    let requests_of = |container: &Container| requests_in(container.resources.as_ref());

    // An init container runs beside the sidecars that come before it. Ordinary containers run beside all sidecars.
    let mut sidecars = ResourceList::default();
    let mut init_peak = ResourceList::default();
    for container in spec.init_containers.iter().flatten() {
        let with_sidecars = requests_of(container).saturating_add(&sidecars);
        init_peak = init_peak.max(&with_sidecars);
        let is_sidecar = container.restart_policy.as_deref() == Some("Always");
        if is_sidecar {
            sidecars = with_sidecars;
        }
    }

    let running = spec.containers.iter().fold(sidecars, |sum, container| sum.saturating_add(&requests_of(container)));
    let pod_level = requests_in(spec.resources.as_ref());
    let overhead = parse_resource_list(spec.overhead.as_ref());
    let mut total = running.max(&init_peak).max(&pod_level).saturating_add(&overhead);
    total.raise_to("pods", 1);
    (spec.node_name.clone().unwrap_or_default(), total)
}

/// The node's GPUs of each type, or an empty map if the node offers no type that has a resource of its own.
/// `labelled_type` is the type of the GPUs that the node offers under the default resource.
fn gpus_by_type(node: &Node, labelled_type: &str, offered: &ResourceList, types: &GpuTypes) -> BTreeMap<String, u64> {
    let mut gpus_by_type = BTreeMap::new();
    for (name, settings) in &types.by_name {
        let gpus = settings.resource.as_ref().map_or(0, |resource| offered.get(resource));
        if gpus > 0 && settings.node_selector.iter().all(|(key, value)| node.labels().get(key) == Some(value)) {
            gpus_by_type.insert(name.clone(), gpus);
        }
    }
    let default_gpus = offered.get(&types.default_resource);
    if !gpus_by_type.is_empty() && default_gpus > 0 {
        gpus_by_type.insert(labelled_type.to_owned(), default_gpus);
    }
    gpus_by_type
}

/// Describes a node for the scheduler, leaving out what other pods use on it.
fn to_domain_node(node: &Node, settings: &KubernetesSettings, gpu_types: &GpuTypes) -> ClusterNode {
    let conditions = || node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let unhealthy_condition = conditions().find(|condition| {
        let faulty_status = settings.unhealthy_node_conditions.get(&condition.type_);
        faulty_status.is_some_and(|status| condition.status == if *status { "True" } else { "False" })
    });
    let offered = parse_resource_list(node.status.as_ref().and_then(|status| status.allocatable.as_ref()));
    let (allocatable, extended_allocatable) = split_resource_list(&offered, gpu_types);
    let labelled_type = node.labels().get(&settings.gpu_type_label).cloned().unwrap_or_default();
    let address = |kind: &str| {
        let found = node.status.as_ref()?.addresses.as_ref()?.iter().find(|address| address.type_ == kind)?;
        Some(found.address.clone())
    };
    let taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten()).cloned();
    ClusterNode {
        name: node.name_any(),
        address: ["ExternalIP", "InternalIP", "Hostname"].into_iter().find_map(address),
        gpus_by_type: gpus_by_type(node, &labelled_type, &offered, gpu_types),
        gpu_type: Some(labelled_type),
        allocatable,
        used_by_other_pods: ResourceAmount::default(),
        extended_allocatable: extended_allocatable.into(),
        extended_used_by_other_pods: ExtendedAmounts::default(),
        is_quarantined: false,
        unhealthy_condition: unhealthy_condition.map(|condition| {
            let message = excerpt(condition.message.as_deref().unwrap_or_default(), 300);
            format!("{} is {}: {message}", condition.type_, condition.status)
        }),
        is_ready: conditions().any(|condition| condition.type_ == "Ready" && condition.status == "True"),
        is_cordoned: node.spec.as_ref().and_then(|spec| spec.unschedulable).unwrap_or(false),
        labels: Arc::new(node.labels().clone()),
        gpu_taint_keys: gpu_types.gpu_resources().into_iter().map(str::to_owned).collect(),
        taints: taints
            .map(|taint| Taint { key: taint.key, value: taint.value.unwrap_or_default(), effect: taint.effect })
            .collect(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_counts_with_its_sidecars_its_largest_init_container_and_its_overhead() {
        let container = |cpu: &str, restart_policy: Option<&str>| {
            json!({
                "name": "c",
                "restartPolicy": restart_policy,
                "resources": {"requests": {"cpu": cpu}},
            })
        };
        let gpus = json!({"name": "g", "resources": {"requests": {"nvidia.com/gpu": "2", "memory": "1Ki"}}});
        for (init, expected) in [(["1", "500m", "2"], 3010), (["1", "500m", "4"], 4510), (["7", "500m", "4"], 7010)] {
            let init = [container(init[0], None), container(init[1], Some("Always")), container(init[2], None)];
            let spec = json!({
                "nodeName": "n",
                "initContainers": init,
                "containers": [container("2500m", None), gpus],
                "overhead": {"cpu": "10m"},
            });
            let (node, requests) = node_and_requests(&serde_json::from_value(json!({"spec": spec})).unwrap());
            let (amount, _) = split_resource_list(&requests, &KubernetesSettings::default().all_gpu_types());
            assert_eq!(
                (&*node, amount),
                ("n", ResourceAmount { gpus: 2, cpu_millis: expected, memory_bytes: 1024, replicas: 1 })
            );
        }
    }
}
