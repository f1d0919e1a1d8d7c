//! Caches this installation's pods in one namespace, together with the Kubernetes events about them. An installation is
//! one database together with the servers that use it.
//!
//! One watch of the pods and one watch of the events serve all replicas in the namespace, so that observing a replica
//! seldom needs an API call. Each change to a pod notifies the subscribers of the attempt that the pod belongs to.

use std::{
    collections::{HashMap, HashSet},
    pin::pin,
    sync::Arc,
};

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Container, Event as ClusterEvent, Pod, PodSpec};
use kube::{
    ResourceExt,
    runtime::watcher::{Config, Event},
};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::watch_forever;
use crate::launcher::{
    LaunchError, LauncherNotifications, ReplicaHandle,
    kubernetes::{api::ClusterClient, observation, observation::PodEventSummary, pod::INSTALLATION_LABEL},
};

/// Selects the events about pods, except for four routine events that only repeat the pod's status.
const POD_EVENTS_SELECTOR: &str =
    "involvedObject.kind=Pod,reason!=Scheduled,reason!=Pulled,reason!=Created,reason!=Started";

/// A pod, and what the watches have learned about it that its status does not show.
#[derive(Clone, Default)]
pub struct CachedPod {
    /// The pod, with most of its spec removed.
    pub pod: Arc<Pod>,
    pub event_summary: PodEventSummary,
    /// Whether the program still ran when the pod was told to stop. The value is `None` until the watch has seen which
    /// came first: the program's end or the request to stop.
    pub was_interrupted: Option<bool>,
}

/// This installation's pods in one namespace. The cache is current only while `run_watches` runs.
pub struct PodCache {
    cluster: ClusterClient,
    namespace: String,
    notifications: Arc<LauncherNotifications>,
    pods_by_name: Mutex<HashMap<String, CachedPod>>,
}

impl PodCache {
    pub fn new(cluster: ClusterClient, namespace: &str, notifications: Arc<LauncherNotifications>) -> Self {
        Self { cluster, namespace: namespace.to_owned(), notifications, pods_by_name: Mutex::default() }
    }

    /// Returns the replica's pod. A pod that is not in the cache is looked up in the API, because the watch may be
    /// behind and only the API can say that there is no such pod. With `should_bypass_cache`, the API is always asked.
    pub async fn get(
        &self,
        replica: &ReplicaHandle,
        should_bypass_cache: bool,
    ) -> Result<Option<CachedPod>, LaunchError> {
        let cached = || self.pods_by_name.lock().get(&replica.object_name()).cloned();
        if !should_bypass_cache && let Some(entry) = cached() {
            return Ok(Some(entry));
        }
        Ok(self.cluster.get_pod(replica).await?.map(|pod| updated_cache_entry(cached(), pod)))
    }

    pub fn is_empty(&self) -> bool {
        self.pods_by_name.lock().is_empty()
    }

    /// Keeps the cache current. It never returns.
    pub async fn run_watches(self: Arc<Self>) {
        let pods_listed = Notify::new();
        let events = async {
            // Events about pods that are not in the cache are dropped, so the pods must be listed first.
            pods_listed.notified().await;
            self.watch_events().await;
        };
        tokio::join!(self.watch_pods(&pods_listed), events);
    }

    /// Applies each change of a pod to the cache, and notifies `pods_listed` after each complete list of the pods.
    async fn watch_pods(&self, pods_listed: &Notify) {
        let own_pods = Config::default().labels(&format!("{INSTALLATION_LABEL}={}", self.cluster.installation()));
        let mut events = pin!(watch_forever(&self.cluster, self.cluster.pod_api(&self.namespace), own_pods));
        // The watch lists all pods again after it has been broken. This set holds the cached pods that the current list
        // has not shown yet. The pods that are still in the set when the list ends no longer exist.
        let mut pods_missing_from_relist = HashSet::new();
        while let Some(event) = events.next().await {
            match event {
                Event::Init => pods_missing_from_relist = self.pods_by_name.lock().keys().cloned().collect(),
                Event::InitApply(pod) | Event::Apply(pod) => {
                    let name = pod.name_any();
                    pods_missing_from_relist.remove(&name);
                    let mut pods = self.pods_by_name.lock();
                    let earlier = pods.remove(&name);
                    pods.insert(name.clone(), updated_cache_entry(earlier, pod));
                    self.notify_pod_changed(&name);
                }
                Event::InitDone => {
                    self.pods_by_name.lock().retain(|name, _| !pods_missing_from_relist.contains(name));
                    // Any pod may have come and gone while the watch was broken.
                    self.notifications.attempt_changes.notify_all();
                    pods_listed.notify_one();
                }
                Event::Delete(pod) => {
                    self.pods_by_name.lock().remove(&pod.name_any());
                    if let Some(replica) = ReplicaHandle::from_object_name(&self.namespace, &pod.name_any()) {
                        self.notifications.attempt_changes.notify(&replica.attempt);
                    }
                }
            }
        }
    }

    async fn watch_events(&self) {
        let about_pods = Config::default().fields(POD_EVENTS_SELECTOR);
        let mut events = pin!(watch_forever(&self.cluster, self.cluster.event_api(&self.namespace), about_pods));
        while let Some(event) = events.next().await {
            if let Event::InitApply(event) | Event::Apply(event) = event {
                self.record_event(&event);
            }
        }
    }

    /// Adds a Kubernetes event to the summary of its pod, unless the event is about another pod of the same name.
    fn record_event(&self, event: &ClusterEvent) {
        let name = event.involved_object.name.as_deref().unwrap_or_default();
        let mut pods = self.pods_by_name.lock();
        let entry = pods.get_mut(name).filter(|entry| entry.pod.metadata.uid == event.involved_object.uid);
        if entry.is_some_and(|entry| entry.event_summary.add_event(event)) {
            self.notify_pod_changed(name);
        }
    }

    fn notify_pod_changed(&self, name: &str) {
        if let Some(replica) = ReplicaHandle::from_object_name(&self.namespace, name) {
            self.notifications.notify_replica_changed(replica);
        }
    }
}

/// Builds the cache entry for a new version of a pod. The event summary and `was_interrupted` are carried over from
/// `earlier`, unless `earlier` is about another pod of the same name.
fn updated_cache_entry(earlier: Option<CachedPod>, mut pod: Pod) -> CachedPod {
    let CachedPod { event_summary, mut was_interrupted, .. } =
        earlier.filter(|entry| entry.pod.metadata.uid == pod.metadata.uid).unwrap_or_default();

    // The spec is most of a pod's size, so only the fields that the launcher reads are kept.
    pod.metadata.managed_fields = None;
    let PodSpec { node_name, host_network, subdomain, scheduling_gates, containers, .. } = pod.spec.unwrap_or_default();
    // Of a container's `args`, it matters only whether there are any.
    let trim = |Container { name, args, .. }| Container { name, args: args.map(|_| Vec::new()), ..Default::default() };
    let containers = containers.into_iter().filter(|container| container.args.is_some()).map(trim).collect();
    pod.spec = Some(PodSpec { node_name, host_network, subdomain, scheduling_gates, containers, ..PodSpec::default() });

    if was_interrupted.is_none() && observation::has_ended_or_is_deleted(&pod) {
        was_interrupted = observation::was_interrupted(&pod);
    }
    CachedPod { pod: Arc::new(pod), event_summary, was_interrupted }
}
