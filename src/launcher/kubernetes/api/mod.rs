//! Makes the launcher's one-off calls to the Kubernetes API, as opposed to its watches. Each call has a deadline, and
//! no call changes a pod of another installation. An installation is one database together with the servers that use
//! it.

pub(crate) mod create_pod;
pub(crate) mod errors;
pub(crate) mod high_water_mark;
pub(crate) mod resource_policy;
pub(crate) mod scheduling_gate;
pub(crate) mod secrets;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::{
    api::core::v1::{Event, Namespace, Node, Pod},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{
    Api, Client, Error as KubeError, ResourceExt,
    api::{DeleteParams, ListParams, ObjectMeta, Patch, PatchParams, PostParams, Preconditions},
};
use parking_lot::Mutex;
use serde_json::json;
use uuid::Uuid;

use self::errors::{describe_kube_error, ignore_not_found};
use super::{
    KubernetesSettings,
    pod::{FINALIZER, INSTALLATION_LABEL},
};
use crate::{
    domain::{Error, Result, base::time::format_duration},
    launcher::{LaunchError, ReplicaHandle},
};

/// A Kubernetes client for one installation of the server. Other files add the methods for their own kinds of object.
#[derive(Clone)]
pub struct ClusterClient {
    pub client: Client,
    pub request_timeout: Duration,
    /// How often a watch is renewed.
    pub watch_timeout: Duration,
    /// The setting `kubernetes.network_policies`: whether NetworkPolicies restrict who may connect to tasks' pods.
    pub uses_network_policies: bool,
    /// For each namespace, the owner reference that its pods get, which points to the namespace itself.
    pub pod_owner_cache: Arc<Mutex<HashMap<String, CachedPodOwner>>>,
    /// The installation's id, with which the server labels the objects that it creates.
    installation: String,
}

/// The time at which a namespace was last read, and an owner reference that points to the namespace. The reference is
/// `None` if the read was forbidden.
type CachedPodOwner = (Instant, Option<OwnerReference>);

impl ClusterClient {
    pub fn new(client: Client, installation: Uuid, settings: &KubernetesSettings) -> Self {
        let KubernetesSettings { request_timeout, watch_timeout, network_policies, .. } = *settings;
        Self {
            client,
            request_timeout,
            watch_timeout,
            uses_network_policies: network_policies,
            pod_owner_cache: Arc::default(),
            installation: installation.to_string(),
        }
    }

    pub fn installation(&self) -> &str {
        &self.installation
    }

    pub fn pod_api(&self, namespace: &str) -> Api<Pod> {
        Api::namespaced(self.client.clone(), namespace)
    }

    pub fn event_api(&self, namespace: &str) -> Api<Event> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// Runs `call`, and fails it if it takes longer than `request_timeout`.
    pub async fn call_with_timeout<T>(&self, call: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
        let timed_out =
            |_| KubeError::Service(format!("no answer within {}", format_duration(self.request_timeout)).into());
        tokio::time::timeout(self.request_timeout, call).await.map_err(timed_out)?
    }

    /// Checks at startup that the server may list what it watches, and creates `namespace` if it is missing.
    ///
    /// The check fails if the server's credentials are refused. Otherwise it returns whether the cluster is reachable.
    pub async fn check_access(&self, namespace: &str, settings: &KubernetesSettings) -> Result<bool> {
        let first_only = ListParams::default().limit(1);
        let check = async {
            self.pod_api(namespace).list_metadata(&first_only).await?;
            self.event_api(namespace).list_metadata(&first_only).await?;
            if settings.watch_nodes {
                Api::<Node>::all(self.client.clone()).list_metadata(&first_only).await?;
            }
            if settings.counts_other_pods {
                Api::<Pod>::all(self.client.clone()).list_metadata(&first_only).await?;
            }
            self.ensure_namespace(namespace).await
        };

        match self.call_with_timeout(check).await {
            Err(KubeError::Api(status)) if matches!(status.code, 401 | 403) => {
                let is_about_all_pods =
                    status.message.contains(r#""pods""#) && status.message.contains("cluster scope");
                let hint = if is_about_all_pods {
                    "; let the server list pods in all namespaces, or set scheduler.node_fit to false"
                } else {
                    ""
                };
                Err(Error::internal(format!("Kubernetes refuses this server: {}{hint}", status.message)))
            }
            Err(error) => {
                tracing::warn!(
                    error = describe_kube_error(&error),
                    "cannot reach Kubernetes; tasks wait until it answers"
                );
                Ok(false)
            }
            Ok(()) => Ok(true),
        }
    }

    /// Reads a replica's pod from the API. Returns `None` if no pod has the replica's name, or if the pod with that
    /// name belongs to another installation.
    pub async fn get_pod(&self, replica: &ReplicaHandle) -> Result<Option<Pod>, LaunchError> {
        let pod = self.call_with_timeout(self.pod_api(&replica.namespace).get_opt(&replica.object_name())).await?;
        Ok(pod.filter(|pod| pod.labels().get(INSTALLATION_LABEL) == Some(&self.installation)))
    }

    /// Lists this installation's replicas in `namespace`. The list is empty if the server may not list pods there, and
    /// `yard doctor` reports the missing permission.
    pub async fn list_replicas(&self, namespace: &str) -> Result<Vec<ReplicaHandle>, LaunchError> {
        let own_pods = ListParams::default().labels(&format!("{INSTALLATION_LABEL}={}", self.installation()));
        let pods = match self.call_with_timeout(self.pod_api(namespace).list_metadata(&own_pods)).await {
            Err(KubeError::Api(status)) if status.code == 403 => return Ok(Vec::new()),
            listed => listed?,
        };
        Ok(pods.iter().filter_map(|pod| ReplicaHandle::from_object_name(namespace, &pod.name_any())).collect())
    }

    /// Creates `namespace` if it is known to be missing. A failure to read the namespace is ignored, because the server
    /// can work without that permission.
    pub async fn ensure_namespace(&self, namespace: &str) -> kube::Result<()> {
        match Api::<Namespace>::all(self.client.clone()).get_metadata_opt(namespace).await {
            Ok(None) => self.create_namespace(namespace).await,
            _ => Ok(()),
        }
    }

    /// Creates `namespace`, and succeeds also if it exists already.
    pub async fn create_namespace(&self, namespace: &str) -> kube::Result<()> {
        tracing::info!(namespace, "creating the namespace");
        let metadata = ObjectMeta { name: Some(namespace.to_owned()), ..ObjectMeta::default() };
        let namespace = Namespace { metadata, ..Namespace::default() };
        match Api::all(self.client.clone()).create(&PostParams::default(), &namespace).await {
            Err(KubeError::Api(status)) if status.is_already_exists() => Ok(()),
            created => created.map(drop),
        }
    }

    /// Deletes exactly `pod`, and never a later pod of the same name. Returns `true` if the API's reply shows that the
    /// pod no longer exists.
    ///
    /// Without `grace_seconds`, the pod's own grace period applies. With 0, the API does not wait for the pod's node.
    pub async fn delete_pod(
        &self,
        replica: &ReplicaHandle,
        pod: &Pod,
        grace_seconds: Option<u32>,
    ) -> Result<bool, LaunchError> {
        if pod.metadata.deletion_timestamp.is_some() && grace_seconds != Some(0) {
            return Ok(false);
        }

        let preconditions = Some(Preconditions { uid: pod.uid(), resource_version: None });
        let options = DeleteParams { preconditions, grace_period_seconds: grace_seconds, ..DeleteParams::default() };
        let pods = self.pod_api(&replica.namespace);
        // The API replies with the deleted pod. A pod with no grace period and no finalizer is removed at once.
        let is_gone = |pod: Pod| pod.metadata.deletion_grace_period_seconds == Some(0) && pod.finalizers().is_empty();
        match self.call_with_timeout(pods.delete(&replica.object_name(), &options)).await {
            Err(KubeError::Api(status)) if status.is_not_found() => Ok(true),
            reply => Ok(reply?.left().is_some_and(is_gone)),
        }
    }

    /// Removes the server's finalizer from `pod`, so that Kubernetes can finish deleting the pod.
    pub async fn remove_finalizer(&self, replica: &ReplicaHandle, pod: &Pod) -> Result<(), LaunchError> {
        if !pod.finalizers().iter().any(|finalizer| finalizer == FINALIZER) {
            return Ok(());
        }

        let metadata = json!({"uid": pod.uid(), "$deleteFromPrimitiveList/finalizers": [FINALIZER]});
        let patch = Patch::Strategic(json!({"metadata": metadata}));
        let pods = self.pod_api(&replica.namespace);
        let name = replica.object_name();
        ignore_not_found(self.call_with_timeout(pods.patch_metadata(&name, &PatchParams::default(), &patch)).await)
    }
}
