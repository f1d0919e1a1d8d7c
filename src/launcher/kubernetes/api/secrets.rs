//! Keeps users' personal secrets in Kubernetes Secrets, and hands their values to pods.
//!
//! A personal secret is a value, such as an API key, that a user has stored for their own tasks. Each is one Secret in
//! the server's namespace. A pod may run in another namespace, from which it cannot read those Secrets. So the pod gets
//! a Secret of its own, with copies of the values that it needs and, for a notebook, Jupyter's token. The pod owns that
//! Secret, so the Secret cannot be left behind.

use std::collections::BTreeMap;

use k8s_openapi::{
    ByteString,
    api::core::v1::{Pod, Secret},
};
use kube::{
    Api, Error as KubeError, Resource, ResourceExt,
    api::{DeleteParams, ObjectMeta, Patch, PatchParams, PostParams},
};

use super::{
    ClusterClient,
    errors::{ignore_not_found, permanent_refusal},
};
use crate::{
    launcher::{
        LaunchError, ReplicaHandle,
        kubernetes::pod::{
            INSTALLATION_LABEL, KIND_LABEL, OWNER_ANNOTATION, SECRETS_ANNOTATION,
            volumes::{NOTEBOOK_TOKEN_KEY, personal_secret_key},
        },
        missing_secret_cause, personal_secret_object_name,
    },
    proto::TaskKind,
};

/// The key of the value in a personal secret's Secret.
const VALUE_KEY: &str = "value";

fn is_notebook(pod: &Pod) -> bool {
    pod.labels().get(KIND_LABEL).is_some_and(|kind| kind == TaskKind::Notebook.as_str())
}

type SecretData = BTreeMap<String, ByteString>;

impl ClusterClient {
    pub(crate) fn secret_api(&self, namespace: &str) -> Api<Secret> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// Builds a Secret with the label that marks the objects of this Marshalyard installation.
    pub(crate) fn build_secret(&self, name: String, values: SecretData) -> Secret {
        let labels = Some([(INSTALLATION_LABEL.to_owned(), self.installation().to_owned())].into());
        Secret {
            metadata: ObjectMeta { name: Some(name), labels, ..ObjectMeta::default() },
            data: Some(values),
            ..Secret::default()
        }
    }

    /// Creates or replaces the Secret of a user's personal secret. A `value` of `None` deletes the Secret.
    pub async fn set_personal_secret(
        &self,
        namespace: &str,
        user: &str,
        name: &str,
        value: Option<&str>,
    ) -> Result<(), LaunchError> {
        let secrets = self.secret_api(namespace);
        let object_name = personal_secret_object_name(self.installation(), user, name);
        let Some(value) = value else {
            let deleted = self.call_with_timeout(secrets.delete(&object_name, &DeleteParams::default())).await;
            return ignore_not_found(deleted);
        };

        let secret = self.build_secret(object_name.clone(), [(VALUE_KEY.to_owned(), ByteString(value.into()))].into());
        let options = PatchParams::apply("marshalyard").force();
        self.call_with_timeout(secrets.patch(&object_name, &options, &Patch::Apply(secret))).await?;
        Ok(())
    }

    /// Collects the contents of `pod`'s own Secret: a notebook's token, and the personal secrets that the pod names.
    pub async fn read_pod_secret_data(
        &self,
        server_namespace: &str,
        pod: &Pod,
        notebook_token: &str,
    ) -> Result<SecretData, LaunchError> {
        let mut values = SecretData::new();
        if is_notebook(pod) {
            values.insert(NOTEBOOK_TOKEN_KEY.to_owned(), ByteString(notebook_token.into()));
        }

        let secrets = self.secret_api(server_namespace);
        let annotation = |key| pod.annotations().get(key).map_or("", String::as_str);
        for name in annotation(SECRETS_ANNOTATION).split_terminator(',') {
            let object_name = personal_secret_object_name(self.installation(), annotation(OWNER_ANNOTATION), name);
            let secret = self.call_with_timeout(secrets.get_opt(&object_name)).await.map_err(permanent_if_refused)?;
            let Some(value) = secret.and_then(|secret| secret.data?.remove(VALUE_KEY)) else {
                return Err(LaunchError::Permanent(missing_secret_cause(name)));
            };
            values.insert(personal_secret_key(name), value);
        }
        Ok(values)
    }

    /// Creates the pod's own Secret, unless `values` is empty. `pod` must come from the API, because the owner
    /// reference needs its uid. Creating the Secret after the pod is safe: the kubelet waits for a missing Secret.
    pub async fn create_pod_secret(
        &self,
        replica: &ReplicaHandle,
        pod: &Pod,
        values: SecretData,
    ) -> Result<(), LaunchError> {
        if values.is_empty() {
            return Ok(());
        }

        let mut secret = self.build_secret(replica.object_name(), values);
        secret.metadata.owner_references = pod.owner_ref(&()).map(|owner| vec![owner]);
        let secrets = self.secret_api(&replica.namespace);
        match self.call_with_timeout(secrets.create(&PostParams::default(), &secret)).await {
            Err(KubeError::Api(status)) if status.is_already_exists() => Ok(()),
            created => created.map(drop).map_err(permanent_if_refused),
        }
    }

    /// Deletes the pod's own Secret, if the pod has one.
    pub async fn delete_pod_secret(&self, replica: &ReplicaHandle, pod: &Pod) -> Result<(), LaunchError> {
        if !pod.annotations().contains_key(SECRETS_ANNOTATION) && !is_notebook(pod) {
            return Ok(());
        }

        let secrets = self.secret_api(&replica.namespace);
        match self.call_with_timeout(secrets.delete(&replica.object_name(), &DeleteParams::default())).await {
            // A server that may not delete the Secret could not have created it either.
            Err(KubeError::Api(status)) if status.code == 403 => Ok(()),
            deleted => ignore_not_found(deleted),
        }
    }
}

/// Converts an API error, and makes it permanent if trying again cannot help.
fn permanent_if_refused(error: KubeError) -> LaunchError {
    permanent_refusal(&error).map_or_else(|| error.into(), LaunchError::Permanent)
}
