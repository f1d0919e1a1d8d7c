//! Personal secrets. Each is a Secret in the server's namespace. A pod, which may be in another, gets a Secret of its
//! own with copies of those that it names, and for a notebook its token. The pod owns that, so it cannot be left
//! behind.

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
        kubernetes::pod::{INSTALLATION_LABEL, KIND_LABEL, OWNER_ANNOTATION, SECRETS_ANNOTATION},
        missing_secret_cause, personal_secret_object_name,
    },
    proto::TaskKind,
};

const VALUE_KEY: &str = "value";
/// Keys of a pod's own Secret.
pub const NOTEBOOK_TOKEN_KEY: &str = "token";

pub fn personal_secret_key(name: &str) -> String {
    format!("personal.{name}")
}

fn is_notebook(pod: &Pod) -> bool {
    pod.labels().get(KIND_LABEL).is_some_and(|kind| kind == TaskKind::Notebook.as_str())
}

type SecretData = BTreeMap<String, ByteString>;

impl ClusterClient {
    pub(crate) fn secret_api(&self, namespace: &str) -> Api<Secret> {
        Api::namespaced(self.client.clone(), namespace)
    }

    pub(crate) fn build_secret(&self, name: String, values: SecretData) -> Secret {
        let labels = Some([(INSTALLATION_LABEL.to_owned(), self.installation().to_owned())].into());
        Secret {
            metadata: ObjectMeta { name: Some(name), labels, ..ObjectMeta::default() },
            data: Some(values),
            ..Secret::default()
        }
    }

    pub async fn set_personal_secret(
        &self,
        namespace: &str,
        user: &str,
        name: &str,
        value: Option<&str>,
    ) -> Result<(), LaunchError> {
        let (secrets, object) =
            (self.secret_api(namespace), personal_secret_object_name(self.installation(), user, name));
        let Some(value) = value else {
            return ignore_not_found(self.call_with_timeout(secrets.delete(&object, &DeleteParams::default())).await);
        };
        let secret = self.build_secret(object.clone(), [(VALUE_KEY.to_owned(), ByteString(value.into()))].into());
        self.call_with_timeout(secrets.patch(
            &object,
            &PatchParams::apply("marshalyard").force(),
            &Patch::Apply(secret),
        ))
        .await?;
        Ok(())
    }

    /// The values that `pod` needs, from the server's `namespace`.
    pub async fn read_pod_secret_data(
        &self,
        namespace: &str,
        pod: &Pod,
        token: &str,
    ) -> Result<SecretData, LaunchError> {
        let annotation = |key| pod.annotations().get(key).map_or("", String::as_str);
        let mut values =
            SecretData::from_iter(is_notebook(pod).then(|| (NOTEBOOK_TOKEN_KEY.to_owned(), ByteString(token.into()))));
        for name in annotation(SECRETS_ANNOTATION).split_terminator(',') {
            let object = personal_secret_object_name(self.installation(), annotation(OWNER_ANNOTATION), name);
            let secret = self
                .call_with_timeout(self.secret_api(namespace).get_opt(&object))
                .await
                .map_err(permanent_if_refused)?;
            let value = secret.and_then(|secret| secret.data?.remove(VALUE_KEY));
            values.insert(
                personal_secret_key(name),
                value.ok_or_else(|| LaunchError::Permanent(missing_secret_cause(name)))?,
            );
        }
        Ok(values)
    }

    /// `pod` is as the API has it. The kubelet waits for a Secret that is not there yet.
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
        match self.call_with_timeout(self.secret_api(&replica.namespace).create(&PostParams::default(), &secret)).await
        {
            Err(KubeError::Api(status)) if status.is_already_exists() => Ok(()),
            created => created.map(drop).map_err(permanent_if_refused),
        }
    }

    /// If we may not, we could not have made it either.
    pub async fn delete_pod_secret(&self, replica: &ReplicaHandle, pod: &Pod) -> Result<(), LaunchError> {
        if !pod.annotations().contains_key(SECRETS_ANNOTATION) && !is_notebook(pod) {
            return Ok(());
        }
        match self
            .call_with_timeout(
                self.secret_api(&replica.namespace).delete(&replica.object_name(), &DeleteParams::default()),
            )
            .await
        {
            Err(KubeError::Api(status)) if status.code == 403 => Ok(()),
            deleted => ignore_not_found(deleted),
        }
    }
}

fn permanent_if_refused(error: KubeError) -> LaunchError {
    permanent_refusal(&error).map_or_else(|| error.into(), LaunchError::Permanent)
}
