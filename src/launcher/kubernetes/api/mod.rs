//! Single calls to the Kubernetes API: each with a deadline, each only on pods of this installation.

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

use super::{
    KubernetesSettings,
    pod::{FINALIZER, INSTALLATION_LABEL},
};
use crate::{
    domain::{Error, Result, base::time::format_duration},
    launcher::{LaunchError, ReplicaHandle},
};
use errors::{describe_kube_error, ignore_not_found};

#[derive(Clone)]
pub struct ClusterClient {
    pub client: Client,
    pub request_timeout: Duration,
    pub watch_timeout: Duration,
    pub uses_network_policies: bool,
    /// By namespace, when the owner of its pods was last read, and what it was.
    pub pod_owner_cache: Arc<Mutex<HashMap<String, CachedPodOwner>>>,
    installation: String,
}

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

    pub async fn call_with_timeout<T>(&self, call: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
        let late = |_| KubeError::Service(format!("no answer within {}", format_duration(self.request_timeout)).into());
        tokio::time::timeout(self.request_timeout, call).await.map_err(late)?
    }

    /// Fails if our credentials are refused, but not if the cluster is only out of reach. Creates a missing namespace.
    pub async fn check_access(&self, namespace: &str, to_all_pods: bool) -> Result<()> {
        let one = ListParams::default().limit(1);
        let check = async {
            self.pod_api(namespace).list_metadata(&one).await?;
            self.event_api(namespace).list_metadata(&one).await?;
            Api::<Node>::all(self.client.clone()).list_metadata(&one).await?;
            if to_all_pods {
                Api::<Pod>::all(self.client.clone()).list_metadata(&one).await?;
            }
            self.ensure_namespace(namespace).await
        };
        match self.call_with_timeout(check).await {
            Err(KubeError::Api(status)) if matches!(status.code, 401 | 403) => {
                let is_about_all_pods =
                    status.message.contains(r#""pods""#) && status.message.contains("cluster scope");
                let hint = if is_about_all_pods { "; allow that, or set scheduler.node_fit to false" } else { "" };
                Err(Error::internal(format!("Kubernetes refuses this server: {}{hint}", status.message)))
            }
            Err(error) => {
                tracing::warn!(
                    error = describe_kube_error(&error),
                    "Kubernetes is out of reach; tasks wait until it answers"
                );
                Ok(())
            }
            Ok(()) => Ok(()),
        }
    }

    /// `None` also if the name is taken by a pod that is not ours.
    pub async fn get_pod(&self, replica: &ReplicaHandle) -> Result<Option<Pod>, LaunchError> {
        let pod = self.call_with_timeout(self.pod_api(&replica.namespace).get_opt(&replica.object_name())).await?;
        Ok(pod.filter(|pod| pod.labels().get(INSTALLATION_LABEL) == Some(&self.installation)))
    }

    /// Reading namespaces is a right that we can do without.
    pub async fn ensure_namespace(&self, namespace: &str) -> kube::Result<()> {
        match Api::<Namespace>::all(self.client.clone()).get_metadata_opt(namespace).await {
            Ok(None) => self.create_namespace(namespace).await,
            _ => Ok(()),
        }
    }

    pub async fn create_namespace(&self, namespace: &str) -> kube::Result<()> {
        tracing::info!(namespace, "creating the namespace");
        let metadata = ObjectMeta { name: Some(namespace.to_owned()), ..ObjectMeta::default() };
        let namespace = Namespace { metadata, ..Namespace::default() };
        match Api::all(self.client.clone()).create(&PostParams::default(), &namespace).await {
            Err(KubeError::Api(status)) if status.is_already_exists() => Ok(()),
            created => created.map(drop),
        }
    }

    /// Without `grace_seconds`, the pod's own grace period applies. With 0, the API does not wait for its node.
    pub async fn delete_pod(
        &self,
        replica: &ReplicaHandle,
        pod: &Pod,
        grace_seconds: Option<u32>,
    ) -> Result<(), LaunchError> {
        if pod.metadata.deletion_timestamp.is_some() && grace_seconds != Some(0) {
            return Ok(());
        }
        let preconditions = Some(Preconditions { uid: pod.uid(), resource_version: None });
        let options = DeleteParams { preconditions, grace_period_seconds: grace_seconds, ..DeleteParams::default() };
        ignore_not_found(
            self.call_with_timeout(self.pod_api(&replica.namespace).delete(&replica.object_name(), &options)).await,
        )
    }

    pub async fn remove_finalizer(&self, replica: &ReplicaHandle, pod: &Pod) -> Result<(), LaunchError> {
        if !pod.finalizers().iter().any(|finalizer| finalizer == FINALIZER) {
            return Ok(());
        }
        let patch = Patch::Strategic(
            json!({"metadata": {"uid": pod.uid(), "$deleteFromPrimitiveList/finalizers": [FINALIZER]}}),
        );
        ignore_not_found(
            self.call_with_timeout(self.pod_api(&replica.namespace).patch(
                &replica.object_name(),
                &PatchParams::default(),
                &patch,
            ))
            .await,
        )
    }
}
