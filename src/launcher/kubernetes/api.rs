//! Single calls to the Kubernetes API: each with a deadline, each only on pods of this installation.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Event, Namespace, Node, Pod};
use kube::{
    Api, Client, Error as KubeError, ResourceExt,
    api::{DeleteParams, ListParams, ObjectMeta, Patch, PatchParams, PostParams, Preconditions},
    core::Status,
};
use serde_json::json;
use uuid::Uuid;

use super::{
    Settings,
    pod::{CONTAINER, FINALIZER, INSTALLATION_LABEL},
};
use crate::{
    domain::{Error, Result, lifecycle::Cause, time::format_duration},
    launcher::{Handle, LaunchError},
    proto::Reason,
};

#[derive(Clone)]
pub struct Cluster {
    pub client: Client,
    pub request_timeout: Duration,
    pub watch_timeout: Duration,
    pub network_policies: bool,
    installation: String,
}

impl Cluster {
    pub fn new(client: Client, installation: Uuid, settings: &Settings) -> Self {
        let Settings { request_timeout, watch_timeout, network_policies, .. } = *settings;
        Self { client, request_timeout, watch_timeout, network_policies, installation: installation.to_string() }
    }

    pub fn installation(&self) -> &str {
        &self.installation
    }

    pub fn pods(&self, namespace: &str) -> Api<Pod> {
        Api::namespaced(self.client.clone(), namespace)
    }

    pub fn events(&self, namespace: &str) -> Api<Event> {
        Api::namespaced(self.client.clone(), namespace)
    }

    pub async fn call<T>(&self, call: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
        let late = |_| KubeError::Service(format!("no answer within {}", format_duration(self.request_timeout)).into());
        tokio::time::timeout(self.request_timeout, call).await.map_err(late)?
    }

    /// Fails if our credentials are refused, but not if the cluster is only out of reach. Creates a missing namespace.
    pub async fn check_access(&self, namespace: &str, to_all_pods: bool) -> Result<()> {
        let one = ListParams::default().limit(1);
        let check = async {
            self.pods(namespace).list_metadata(&one).await?;
            self.events(namespace).list_metadata(&one).await?;
            Api::<Node>::all(self.client.clone()).list_metadata(&one).await?;
            if to_all_pods {
                Api::<Pod>::all(self.client.clone()).list_metadata(&one).await?;
            }
            self.ensure_namespace(namespace).await
        };
        match self.call(check).await {
            Err(KubeError::Api(status)) if matches!(status.code, 401 | 403) => {
                let is_about_all_pods =
                    status.message.contains(r#""pods""#) && status.message.contains("cluster scope");
                let hint = if is_about_all_pods { "; allow that, or set scheduler.node_fit to false" } else { "" };
                Err(Error::internal(format!("Kubernetes refuses this server: {}{hint}", status.message)))
            }
            Err(error) => {
                tracing::warn!(error = describe(&error), "Kubernetes is out of reach; tasks wait until it answers");
                Ok(())
            }
            Ok(()) => Ok(()),
        }
    }

    /// `None` also if the name is taken by a pod that is not ours.
    pub async fn get(&self, replica: &Handle) -> Result<Option<Pod>, LaunchError> {
        let pod = self.call(self.pods(&replica.namespace).get_opt(&replica.object_name())).await?;
        Ok(pod.filter(|pod| pod.labels().get(INSTALLATION_LABEL) == Some(&self.installation)))
    }

    /// Reading namespaces is a right that we can do without.
    pub async fn ensure_namespace(&self, namespace: &str) -> kube::Result<()> {
        match Api::<Namespace>::all(self.client.clone()).get_metadata_opt(namespace).await {
            Ok(None) => self.create_namespace(namespace).await,
            _ => Ok(()),
        }
    }

    async fn create_namespace(&self, namespace: &str) -> kube::Result<()> {
        tracing::info!(namespace, "creating the namespace");
        let metadata = ObjectMeta { name: Some(namespace.to_owned()), ..ObjectMeta::default() };
        let namespace = Namespace { metadata, ..Namespace::default() };
        match Api::all(self.client.clone()).create(&PostParams::default(), &namespace).await {
            Err(KubeError::Api(status)) if status.is_already_exists() => Ok(()),
            created => created.map(drop),
        }
    }

    /// Returns the pod as the API has it. Creates a missing namespace, if we may.
    pub async fn create(&self, replica: &Handle, pod: &Pod) -> Result<Pod, LaunchError> {
        let error = match self.call(self.pods(&replica.namespace).create(&PostParams::default(), pod)).await {
            Ok(created) => return Ok(created),
            Err(error) => error,
        };
        if matches!(&error, KubeError::Api(status) if status.is_not_found()) {
            match self.call(self.create_namespace(&replica.namespace)).await {
                Err(denied) if refusal(&denied).is_some() => {}
                created => return created.and(Err(error)).map_err(Into::into),
            }
        }
        // Admission comes before the check for a duplicate, so a repeat can meet any error.
        match (self.get(replica).await, refusal(&error)) {
            (Ok(Some(adopted)), _) => Ok(adopted),
            (Ok(None) | Err(LaunchError::Forbidden(_)), Some(refusal)) => Err(LaunchError::Permanent(refusal)),
            _ => Err(error.into()),
        }
    }

    pub async fn delete(&self, replica: &Handle, pod: &Pod, force: bool) -> Result<(), LaunchError> {
        if pod.metadata.deletion_timestamp.is_some() && !force {
            return Ok(());
        }
        let preconditions = Some(Preconditions { uid: pod.uid(), resource_version: None });
        let options =
            DeleteParams { preconditions, grace_period_seconds: force.then_some(0), ..DeleteParams::default() };
        unless_gone(self.call(self.pods(&replica.namespace).delete(&replica.object_name(), &options)).await)
    }

    pub async fn drop_finalizer(&self, replica: &Handle, pod: &Pod) -> Result<(), LaunchError> {
        if !pod.finalizers().iter().any(|finalizer| finalizer == FINALIZER) {
            return Ok(());
        }
        let patch = Patch::Strategic(
            json!({"metadata": {"uid": pod.uid(), "$deleteFromPrimitiveList/finalizers": [FINALIZER]}}),
        );
        unless_gone(
            self.call(self.pods(&replica.namespace).patch(&replica.object_name(), &PatchParams::default(), &patch))
                .await,
        )
    }

    /// Whether the kubelet says that it stopped our container, which it does only to one that still runs.
    pub async fn kubelet_stopped(&self, replica: &Handle, pod: &Pod) -> Result<bool, LaunchError> {
        let killings = ListParams::default()
            .fields(&format!("involvedObject.uid={},reason=Killing", pod.uid().unwrap_or_default()));
        let events = self.call(self.events(&replica.namespace).list(&killings)).await?;
        let ours = format!("spec.containers{{{CONTAINER}}}");
        Ok(events.iter().any(|event| event.involved_object.field_path.as_ref() == Some(&ours)))
    }
}

pub fn unless_gone<T>(outcome: kube::Result<T>) -> Result<(), LaunchError> {
    match outcome {
        Err(KubeError::Api(status)) if status.is_not_found() => Ok(()),
        outcome => Ok(outcome.map(drop)?),
    }
}

impl From<KubeError> for LaunchError {
    fn from(error: KubeError) -> Self {
        let why = format!("the Kubernetes API failed: {}", describe(&error));
        if matches!(error, KubeError::Api(status) if status.code == 403) {
            Self::Forbidden(why)
        } else {
            Self::Transient(why)
        }
    }
}

pub fn describe(error: &KubeError) -> String {
    match error {
        KubeError::Api(status) => format!("{} ({})", status.message, status.code),
        other => {
            let causes = std::iter::successors(Some(other as &dyn std::error::Error), |error| error.source());
            causes.last().map(ToString::to_string).unwrap_or_default()
        }
    }
}

/// Why a pod will not be created however often we ask, and whose problem that is. `None` if it may pass.
pub fn refusal(error: &KubeError) -> Option<Cause> {
    let ours = |what: &str| {
        Cause::new(
            Reason::Internal,
            format!("could not be created because of a fault in Marshalyard; please report it: {what}"),
        )
    };
    let status: &Status = match error {
        KubeError::Api(status) => status,
        KubeError::BuildRequest(_) | KubeError::HttpError(_) => return Some(ours(&describe(error))),
        _ => return None,
    };
    let message = &status.message;
    let says = |words: &str| message.contains(words);
    let mut fields = status.details.iter().flat_map(|details| &details.causes).map(|cause| &cause.field);
    let about_volumes = fields.any(|field| field.starts_with("spec.volumes") || field.contains(".volumeMounts"));
    Some(match status.code {
        // A new namespace gets its service account and its quota's figures a moment later.
        403 if says("error looking up service account") || says("status unknown for quota") => return None,
        403 if says("exceeded quota") => {
            Cause::new(Reason::NamespaceQuota, format!("did not fit the namespace's ResourceQuota: {message}"))
        }
        403 | 422 if about_volumes || says("persistentvolumeclaim") => {
            Cause::new(Reason::VolumeProblem, format!("has a volume problem: {message}"))
        }
        400 | 405 | 406 | 415 if !says("admission webhook") => ours(message),
        401 | 408 | 429 => return None,
        409 if !status.is_already_exists() => return None,
        400..500 => Cause::new(Reason::ApiRefused, format!("was refused by the Kubernetes API: {message}")),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_says_whose_problem_it_is() {
        let reason = |code: u16, message: &str, field: &str| {
            let status = json!({"code": code, "message": message, "details": {"causes": [{"field": field}]}});
            refusal(&KubeError::Api(serde_json::from_value(status).unwrap())).map(|cause| cause.reason)
        };
        assert_eq!(reason(403, "violates PodSecurity", ""), Some(Reason::ApiRefused));
        assert_eq!(reason(400, "admission webhook \"x\" denied the request", ""), Some(Reason::ApiRefused));
        assert_eq!(reason(404, "namespaces \"x\" not found", ""), Some(Reason::ApiRefused));
        assert_eq!(reason(403, "exceeded quota: gpus", ""), Some(Reason::NamespaceQuota));
        assert_eq!(
            reason(422, "Pod is invalid", "spec.containers[0].volumeMounts[1].name"),
            Some(Reason::VolumeProblem)
        );
        assert_eq!(reason(400, "cannot be handled as a Pod", ""), Some(Reason::Internal));
        for code in [401, 408, 409, 429, 500, 503, 504] {
            assert_eq!(reason(code, "try later", ""), None, "{code}");
        }
        assert_eq!(reason(403, "error looking up service account x/default", ""), None);
    }
}
