//! Our pods in one namespace, and what the cluster says about them, from one shared watch of each.

use std::{
    collections::{HashMap, HashSet},
    pin::pin,
    sync::{Arc, Mutex},
};

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Event as ClusterEvent, Pod, PodSpec};
use kube::{
    ResourceExt,
    runtime::watcher::{Config, Event},
};
use tokio::sync::Notify;

use super::{
    api::Cluster,
    pod::INSTALLATION_LABEL,
    sighting::{self, Notices},
    watch::endless,
};
use crate::{
    bell::lock,
    launcher::{Handle, LaunchError, News},
};

#[derive(Clone, Default)]
pub struct Known {
    pub pod: Arc<Pod>,
    pub notices: Notices,
    /// Whether its container still ran when it was told to stop, if the watch saw which came first.
    pub interrupted: Option<bool>,
}

pub struct Pods {
    cluster: Cluster,
    namespace: String,
    news: Arc<News>,
    known: Mutex<HashMap<String, Known>>,
}

impl Pods {
    pub fn new(cluster: Cluster, namespace: &str, news: Arc<News>) -> Self {
        Self { cluster, namespace: namespace.to_owned(), news, known: Mutex::default() }
    }

    /// A pod that the watch has not shown may be just behind, so only the API can say that there is none.
    pub async fn get(&self, replica: &Handle, fresh: bool) -> Result<Option<Known>, LaunchError> {
        let cached = || lock(&self.known).get(&replica.object_name()).cloned();
        if !fresh && let Some(known) = cached() {
            return Ok(Some(known));
        }
        Ok(self.cluster.get(replica).await?.map(|pod| updated(cached(), pod)))
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.known).is_empty()
    }

    pub async fn watch(self: Arc<Self>) {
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
        let mut events = pin!(endless(&self.cluster, self.cluster.pods(&self.namespace), ours));
        let mut unlisted = HashSet::new();
        while let Some(event) = events.next().await {
            match event {
                Event::Init => unlisted = lock(&self.known).keys().cloned().collect(),
                Event::InitApply(pod) | Event::Apply(pod) => {
                    let name = pod.name_any();
                    unlisted.remove(&name);
                    let mut known = lock(&self.known);
                    let earlier = known.remove(&name);
                    known.insert(name.clone(), updated(earlier, pod));
                    self.tell(&name);
                }
                Event::InitDone => {
                    lock(&self.known).retain(|name, _| !unlisted.contains(name));
                    // Any pod may have come and gone while the watch was broken.
                    self.news.attempts.ring_all();
                    listed.notify_one();
                }
                Event::Delete(pod) => {
                    lock(&self.known).remove(&pod.name_any());
                    if let Some(replica) = Handle::from_object_name(&self.namespace, &pod.name_any()) {
                        self.news.attempts.ring(&replica.attempt);
                    }
                }
            }
        }
    }

    async fn watch_events(&self) {
        let about_pods = Config::default().fields("involvedObject.kind=Pod");
        let mut events = pin!(endless(&self.cluster, self.cluster.events(&self.namespace), about_pods));
        while let Some(event) = events.next().await {
            if let Event::InitApply(event) | Event::Apply(event) = event {
                self.note(&event);
            }
        }
    }

    fn note(&self, event: &ClusterEvent) {
        let name = event.involved_object.name.as_deref().unwrap_or_default();
        let mut known = lock(&self.known);
        let about = known.get_mut(name).filter(|known| known.pod.metadata.uid == event.involved_object.uid);
        if about.is_some_and(|known| known.notices.add(event)) {
            self.tell(name);
        }
    }

    fn tell(&self, name: &str) {
        if let Some(replica) = Handle::from_object_name(&self.namespace, name) {
            self.news.tell(replica);
        }
    }
}

/// Of the spec, which is most of a pod's size, only the node, the network and the gates are kept.
fn updated(earlier: Option<Known>, mut pod: Pod) -> Known {
    let Known { notices, interrupted, .. } =
        earlier.filter(|known| known.pod.metadata.uid == pod.metadata.uid).unwrap_or_default();
    pod.metadata.managed_fields = None;
    let PodSpec { node_name, host_network, subdomain, scheduling_gates, .. } = pod.spec.unwrap_or_default();
    pod.spec = Some(PodSpec { node_name, host_network, subdomain, scheduling_gates, ..PodSpec::default() });
    Known {
        interrupted: interrupted.or_else(|| sighting::was_interrupted(&pod).filter(|_| sighting::is_settled(&pod))),
        notices,
        pod: Arc::new(pod),
    }
}
