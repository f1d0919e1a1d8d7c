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
    api::Cluster,
    errors::{refusal, unless_gone},
    pod::{INSTALLATION_LABEL, KIND_LABEL, OWNER_ANNOTATION, SECRETS_ANNOTATION},
};
use crate::{
    launcher::{Handle, LaunchError, lost_secret, secret_object},
    proto::TaskKind,
};

const VALUE: &str = "value";
/// Keys of a pod's own Secret.
pub const TOKEN_KEY: &str = "token";

pub fn personal_key(name: &str) -> String {
    format!("personal.{name}")
}

fn is_notebook(pod: &Pod) -> bool {
    pod.labels().get(KIND_LABEL).is_some_and(|kind| kind == TaskKind::Notebook.word())
}

type Values = BTreeMap<String, ByteString>;

impl Cluster {
    pub(super) fn secrets(&self, namespace: &str) -> Api<Secret> {
        Api::namespaced(self.client.clone(), namespace)
    }

    pub(super) fn secret(&self, name: String, values: Values) -> Secret {
        let labels = Some([(INSTALLATION_LABEL.to_owned(), self.installation().to_owned())].into());
        Secret {
            metadata: ObjectMeta { name: Some(name), labels, ..ObjectMeta::default() },
            data: Some(values),
            ..Secret::default()
        }
    }

    pub async fn keep_secret(
        &self,
        namespace: &str,
        user: &str,
        name: &str,
        value: Option<&str>,
    ) -> Result<(), LaunchError> {
        let (secrets, object) = (self.secrets(namespace), secret_object(self.installation(), user, name));
        let Some(value) = value else {
            return unless_gone(self.call(secrets.delete(&object, &DeleteParams::default())).await);
        };
        let secret = self.secret(object.clone(), [(VALUE.to_owned(), ByteString(value.into()))].into());
        self.call(secrets.patch(&object, &PatchParams::apply("marshalyard").force(), &Patch::Apply(secret))).await?;
        Ok(())
    }

    /// The values that `pod` needs, from the server's `namespace`.
    pub async fn values(&self, namespace: &str, pod: &Pod, token: &str) -> Result<Values, LaunchError> {
        let annotation = |key| pod.annotations().get(key).map_or("", String::as_str);
        let mut values = Values::from_iter(is_notebook(pod).then(|| (TOKEN_KEY.to_owned(), ByteString(token.into()))));
        for name in annotation(SECRETS_ANNOTATION).split_terminator(',') {
            let object = secret_object(self.installation(), annotation(OWNER_ANNOTATION), name);
            let secret = self.call(self.secrets(namespace).get_opt(&object)).await.map_err(for_good_or_not)?;
            let value = secret.and_then(|secret| secret.data?.remove(VALUE));
            values.insert(personal_key(name), value.ok_or_else(|| LaunchError::Permanent(lost_secret(name)))?);
        }
        Ok(values)
    }

    /// `pod` is as the API has it. The kubelet waits for a Secret that is not there yet.
    pub async fn give_values(&self, replica: &Handle, pod: &Pod, values: Values) -> Result<(), LaunchError> {
        if values.is_empty() {
            return Ok(());
        }
        let mut secret = self.secret(replica.object_name(), values);
        secret.metadata.owner_references = pod.owner_ref(&()).map(|owner| vec![owner]);
        match self.call(self.secrets(&replica.namespace).create(&PostParams::default(), &secret)).await {
            Err(KubeError::Api(status)) if status.is_already_exists() => Ok(()),
            created => created.map(drop).map_err(for_good_or_not),
        }
    }

    /// If we may not, we could not have made it either.
    pub async fn take_values(&self, replica: &Handle, pod: &Pod) -> Result<(), LaunchError> {
        if !pod.annotations().contains_key(SECRETS_ANNOTATION) && !is_notebook(pod) {
            return Ok(());
        }
        match self.call(self.secrets(&replica.namespace).delete(&replica.object_name(), &DeleteParams::default())).await
        {
            Err(KubeError::Api(status)) if status.code == 403 => Ok(()),
            deleted => unless_gone(deleted),
        }
    }
}

fn for_good_or_not(error: KubeError) -> LaunchError {
    refusal(&error).map_or_else(|| error.into(), LaunchError::Permanent)
}
