//! Our pods in one namespace, and what the cluster says about them, from one shared watch of each.

use std::{
    collections::{HashMap, HashSet},
    pin::pin,
    sync::Arc,
};

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Event as ClusterEvent, Pod, PodSpec};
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

#[derive(Clone, Default)]
pub struct CachedPod {
    pub pod: Arc<Pod>,
    pub event_summary: PodEventSummary,
    /// Whether its container still ran when it was told to stop, if the watch saw which came first.
    pub was_interrupted: Option<bool>,
}

pub struct PodCache {
    cluster: ClusterClient,
    namespace: String,
    notifications: Arc<LauncherNotifications>,
    pods_by_name: Mutex<HashMap<String, CachedPod>>,
}

impl PodCache {
    pub fn new(cluster: ClusterClient, namespace: &str, news: Arc<LauncherNotifications>) -> Self {
        Self { cluster, namespace: namespace.to_owned(), notifications: news, pods_by_name: Mutex::default() }
    }

    /// A pod that the watch has not shown may be just behind, so only the API can say that there is none.
    pub async fn get(&self, replica: &ReplicaHandle, fresh: bool) -> Result<Option<CachedPod>, LaunchError> {
        let cached = || self.pods_by_name.lock().get(&replica.object_name()).cloned();
        if !fresh && let Some(known) = cached() {
            return Ok(Some(known));
        }
        Ok(self.cluster.get_pod(replica).await?.map(|pod| updated_cache_entry(cached(), pod)))
    }

    pub fn is_empty(&self) -> bool {
        self.pods_by_name.lock().is_empty()
    }

    pub async fn run_watches(self: Arc<Self>) {
        let listed = Notify::new();
        let events = async {
            // Events are kept only for known pods.
            listed.notified().await;
            self.watch_events().await;
        };
        tokio::join!(self.watch_pods(&listed), events);
    }

    async fn watch_pods(&self, listed: &Notify) {
        let ours = Config::default().labels(&format!("{INSTALLATION_LABEL}={}", self.cluster.installation()));
        let mut events = pin!(watch_forever(&self.cluster, self.cluster.pod_api(&self.namespace), ours));
        let mut unlisted = HashSet::new();
        while let Some(event) = events.next().await {
            match event {
                Event::Init => unlisted = self.pods_by_name.lock().keys().cloned().collect(),
                Event::InitApply(pod) | Event::Apply(pod) => {
                    let name = pod.name_any();
                    unlisted.remove(&name);
                    let mut known = self.pods_by_name.lock();
                    let earlier = known.remove(&name);
                    known.insert(name.clone(), updated_cache_entry(earlier, pod));
                    self.notify_pod_changed(&name);
                }
                Event::InitDone => {
                    self.pods_by_name.lock().retain(|name, _| !unlisted.contains(name));
                    // Any pod may have come and gone while the watch was broken.
                    self.notifications.attempt_changes.notify_all();
                    listed.notify_one();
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
        let about_pods = Config::default().fields("involvedObject.kind=Pod");
        let mut events = pin!(watch_forever(&self.cluster, self.cluster.event_api(&self.namespace), about_pods));
        while let Some(event) = events.next().await {
            if let Event::InitApply(event) | Event::Apply(event) = event {
                self.record_event(&event);
            }
        }
    }

    fn record_event(&self, event: &ClusterEvent) {
        let name = event.involved_object.name.as_deref().unwrap_or_default();
        let mut known = self.pods_by_name.lock();
        let about = known.get_mut(name).filter(|known| known.pod.metadata.uid == event.involved_object.uid);
        if about.is_some_and(|known| known.event_summary.add_event(event)) {
            self.notify_pod_changed(name);
        }
    }

    fn notify_pod_changed(&self, name: &str) {
        if let Some(replica) = ReplicaHandle::from_object_name(&self.namespace, name) {
            self.notifications.notify_replica_changed(replica);
        }
    }
}

/// Of the spec, which is most of a pod's size, only the node, the network and the gates are kept.
fn updated_cache_entry(earlier: Option<CachedPod>, mut pod: Pod) -> CachedPod {
    let CachedPod { event_summary: notices, was_interrupted: interrupted, .. } =
        earlier.filter(|known| known.pod.metadata.uid == pod.metadata.uid).unwrap_or_default();
    pod.metadata.managed_fields = None;
    let PodSpec { node_name, host_network, subdomain, scheduling_gates, .. } = pod.spec.unwrap_or_default();
    pod.spec = Some(PodSpec { node_name, host_network, subdomain, scheduling_gates, ..PodSpec::default() });
    CachedPod {
        was_interrupted: interrupted
            .or_else(|| observation::was_interrupted(&pod).filter(|_| observation::has_ended_or_is_deleted(&pod))),
        event_summary: notices,
        pod: Arc::new(pod),
    }
}
