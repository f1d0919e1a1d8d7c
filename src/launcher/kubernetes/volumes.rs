//! A pod's storages, buckets and secrets.

use serde_json::{Value, json};

use super::pod::helper;
use crate::{
    domain::{
        path::OWN_DIR,
        spec::SecretSource,
        storage::Location,
        supplies::{Supplies, Volume},
    },
    proto::StorageType,
};

/// Takes pairs of a path and of what to call it.
const CHECK: &str = r#"while [ $# -gt 0 ]; do
  [ -e "$1" ] || { printf 'yard-folder: %s' "$2" >/dev/termination-log; exit 1; }
  shift 2
done"#;

/// What the pod and its main container get.
#[derive(Default)]
pub struct Parts {
    pub volumes: Vec<Value>,
    pub mounts: Vec<Value>,
    pub env: Vec<Value>,
    pub env_from: Vec<Value>,
    /// What each volume is, since a pod that names one claim twice never starts.
    sources: Vec<Value>,
}

impl Parts {
    /// `own_secret` names the Secret that will hold the replica's personal secrets.
    pub fn of(supplies: &Supplies, own_secret: &str) -> Self {
        let mut parts = Self::default();
        for volume in &supplies.volumes {
            match source(&volume.location) {
                Some(source) => {
                    let name = parts.volume(source);
                    let sub_path = Some(volume.sub_path.as_str()).filter(|path| !path.is_empty());
                    let Volume { path, read_only, .. } = volume;
                    parts
                        .mounts
                        .push(json!({"name": name, "mountPath": path, "subPath": sub_path, "readOnly": read_only}));
                }
                None if volume.secret.is_empty() => {}
                None => parts.add_credentials(volume),
            }
        }
        parts.env.extend(supplies.secrets.iter().map(|(variable, source)| {
            let (name, key) = match source {
                SecretSource::Personal(name) => (own_secret, name),
                SecretSource::Shared { secret, key } => (secret.as_str(), key),
            };
            json!({"name": variable, "valueFrom": {"secretKeyRef": {"name": name, "key": key}}})
        }));
        parts
    }

    /// An init container that fails if a folder to be read is missing. The kubelet would make it, also on a storage
    /// that is read-only, and the task would run on no data.
    pub fn checker(&mut self, supplies: &Supplies, image: &str, security: Option<Value>) -> Option<Value> {
        let (mut mounts, mut arguments) = (Vec::new(), Vec::new());
        for volume in supplies.volumes.iter().filter(|volume| volume.read_only && !volume.sub_path.is_empty()) {
            let Some(source) = source(&volume.location) else { continue };
            let whole = format!("{OWN_DIR}/{}", mounts.len());
            mounts.push(json!({"name": self.volume(source), "mountPath": whole, "readOnly": true}));
            arguments.extend([
                volume.sub_path.below(&whole),
                format!("storage {} has no {}", volume.storage, volume.sub_path),
            ]);
        }
        let arguments = Vec::from_iter(arguments.iter().map(String::as_str));
        (!mounts.is_empty()).then(|| helper("check", image, CHECK, &arguments, json!(mounts), security))
    }

    /// The name of the volume with this source.
    pub fn volume(&mut self, source: Value) -> String {
        let known = self.sources.iter().position(|known| *known == source);
        let name = format!("volume-{}", known.unwrap_or(self.sources.len()));
        if known.is_none() {
            let mut volume = source.clone();
            volume["name"] = json!(name);
            self.volumes.push(volume);
            self.sources.push(source);
        }
        name
    }

    /// Buckets of one kind share their Secret, so a repeat adds nothing.
    fn add_credentials(&mut self, bucket: &Volume) {
        if bucket.location.kind() == StorageType::S3 {
            self.env_from = vec![json!({"secretRef": {"name": bucket.secret}})];
            return;
        }
        let (volumes, folder) = (self.volumes.len(), format!("{OWN_DIR}/gcs"));
        let name = self.volume(json!({"secret": {"secretName": bucket.secret}}));
        if self.volumes.len() > volumes {
            self.mounts.push(json!({"name": name, "mountPath": folder, "readOnly": true}));
            self.env.push(json!({"name": "GOOGLE_APPLICATION_CREDENTIALS", "value": format!("{folder}/key.json")}));
        }
    }
}

/// `None` for a bucket. A missing host path is an error, or a node that lacks the file system would fill its own disk.
pub fn source(location: &Location) -> Option<Value> {
    match location {
        Location::Claim(claim) => Some(json!({"persistentVolumeClaim": {"claimName": claim}})),
        Location::Nfs { server, path } => Some(json!({"nfs": {"server": server, "path": path}})),
        Location::HostPath(path) => Some(json!({"hostPath": {"path": path, "type": "Directory"}})),
        Location::Bucket { .. } => None,
    }
}
