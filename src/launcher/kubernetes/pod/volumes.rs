//! A pod's storages, buckets and secrets.

use serde_json::{Value, json};

use super::helper_container;
use crate::{
    domain::{
        base::path::YARD_DIR,
        spec::SecretSource,
        submit::task_inputs::{TaskInputs, TaskVolume},
        tenancy::storage::StorageLocation,
    },
    launcher::kubernetes::api::secrets::{NOTEBOOK_TOKEN_KEY, personal_secret_key},
    plan::{AttemptPlan, JUPYTER_TOKEN_VARIABLE},
    proto::{StorageType, TaskKind},
};

/// Takes pairs of a path and of what to say if it is missing: nothing, if it is to be waited for.
const CHECK_FOLDERS_SCRIPT: &str = r#"trap 'exit 1' TERM
while [ $# -gt 0 ]; do
  while [ -z "$2" ] && [ ! -e "$1" ]; do sleep 0.2; done
  [ -e "$1" ] || { printf 'yard-folder: %s' "$2" >/dev/termination-log; exit 1; }
  shift 2
done"#;

/// What the pod and its main container get.
#[derive(Default)]
pub struct PodVolumesAndEnv {
    pub volumes: Vec<Value>,
    pub mounts: Vec<Value>,
    pub env: Vec<Value>,
    pub env_from: Vec<Value>,
    /// What each volume is, since a pod that names one claim twice never starts.
    volume_sources: Vec<Value>,
}

impl PodVolumesAndEnv {
    /// `own_secret` names the Secret that will hold the replica's personal secrets and token.
    pub fn for_plan(plan: &AttemptPlan, own_secret: &str) -> Self {
        let (mut parts, supplies) = (Self::default(), &plan.inputs);
        for volume in supplies.volumes.iter().filter(|volume| volume.home_owner.is_none()) {
            match volume_source(&volume.location) {
                Some(source) => {
                    let name = parts.find_or_add_volume(source);
                    let sub_path = Some(volume.sub_path.as_str()).filter(|path| !path.is_empty());
                    let TaskVolume { mount_path: path, read_only, .. } = volume;
                    parts
                        .mounts
                        .push(json!({"name": name, "mountPath": path, "subPath": sub_path, "readOnly": read_only}));
                }
                None if volume.credentials_secret.is_empty() => {}
                None => parts.add_bucket_credentials(volume),
            }
        }
        let secrets = supplies.secrets.iter().map(|(variable, source)| match source {
            SecretSource::Personal(name) => (variable.as_str(), own_secret, personal_secret_key(name)),
            SecretSource::Kubernetes { secret, key } => (variable.as_str(), secret.as_str(), key.clone()),
        });
        let token = (plan.kind == TaskKind::Notebook)
            .then(|| (JUPYTER_TOKEN_VARIABLE, own_secret, NOTEBOOK_TOKEN_KEY.to_owned()));
        parts.env.extend(secrets.chain(token).map(|(variable, name, key)| {
            json!({"name": variable, "valueFrom": {"secretKeyRef": {"name": name, "key": key}}})
        }));
        parts
    }

    /// An init container that fails if a folder to be read is missing. The kubelet would make it, also on a storage
    /// that is read-only, and the task would run on no data.
    pub fn folder_check_container(
        &mut self,
        supplies: &TaskInputs,
        image: &str,
        security: Option<Value>,
    ) -> Option<Value> {
        let (mut mounts, mut arguments) = (Vec::new(), Vec::new());
        for volume in supplies
            .volumes
            .iter()
            .filter(|volume| volume.read_only && !volume.sub_path.is_empty() && volume.home_owner.is_none())
        {
            let Some(source) = volume_source(&volume.location) else { continue };
            let whole = format!("{YARD_DIR}/{}", mounts.len());
            mounts.push(json!({"name": self.find_or_add_volume(source), "mountPath": whole, "readOnly": true}));
            let missing = format!("storage {} has no folder {}", volume.storage, volume.sub_path);
            arguments.extend([
                volume.sub_path.joined_to(&whole),
                if volume.should_wait_if_missing { String::new() } else { missing },
            ]);
        }
        let arguments = Vec::from_iter(arguments.iter().map(String::as_str));
        (!mounts.is_empty())
            .then(|| helper_container("check", image, CHECK_FOLDERS_SCRIPT, &arguments, json!(mounts), security))
    }

    /// The name of a new one.
    pub fn add_empty_dir(&mut self) -> String {
        let name = format!("volume-{}", self.volumes.len());
        self.volumes.push(json!({"name": name, "emptyDir": {}}));
        self.volume_sources.push(Value::Null);
        name
    }

    /// The name of the volume with this source.
    pub fn find_or_add_volume(&mut self, source: Value) -> String {
        let known = self.volume_sources.iter().position(|known| *known == source);
        let name = format!("volume-{}", known.unwrap_or(self.volume_sources.len()));
        if known.is_none() {
            let mut volume = source.clone();
            volume["name"] = json!(name);
            self.volumes.push(volume);
            self.volume_sources.push(source);
        }
        name
    }

    /// Buckets of one kind share their Secret, so a repeat adds nothing.
    fn add_bucket_credentials(&mut self, bucket: &TaskVolume) {
        if bucket.location.storage_type() == StorageType::S3 {
            self.env_from = vec![json!({"secretRef": {"name": bucket.credentials_secret}})];
            return;
        }
        let (volumes, folder) = (self.volumes.len(), format!("{YARD_DIR}/gcs"));
        let name = self.find_or_add_volume(json!({"secret": {"secretName": bucket.credentials_secret}}));
        if self.volumes.len() > volumes {
            self.mounts.push(json!({"name": name, "mountPath": folder, "readOnly": true}));
            self.env.push(json!({"name": "GOOGLE_APPLICATION_CREDENTIALS", "value": format!("{folder}/key.json")}));
        }
    }
}

/// `None` for a bucket. A missing host path is an error, or a node that lacks the file system would fill its own disk.
pub fn volume_source(location: &StorageLocation) -> Option<Value> {
    match location {
        StorageLocation::VolumeClaim(claim) => Some(json!({"persistentVolumeClaim": {"claimName": claim}})),
        StorageLocation::Nfs { server, path } => Some(json!({"nfs": {"server": server, "path": path}})),
        StorageLocation::HostPath(path) => Some(json!({"hostPath": {"path": path, "type": "Directory"}})),
        StorageLocation::Bucket { .. } => None,
    }
}
