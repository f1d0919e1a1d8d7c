//! A pod's storages, buckets and secrets.

use serde_json::{Value, json};

use super::{
    pod::helper,
    secrets::{TOKEN_KEY, personal_key},
};
use crate::{
    domain::{
        path::OWN_DIR,
        spec::SecretSource,
        storage::Location,
        supplies::{Supplies, Volume},
    },
    plan::{Plan, TOKEN_VARIABLE},
    proto::{StorageType, TaskKind},
};

/// Takes pairs of a path and of what to say if it is missing: nothing, if it is to be waited for.
const CHECK: &str = r#"trap 'exit 1' TERM
while [ $# -gt 0 ]; do
  while [ -z "$2" ] && [ ! -e "$1" ]; do sleep 0.2; done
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
    /// `own_secret` names the Secret that will hold the replica's personal secrets and token.
    pub fn of(plan: &Plan, own_secret: &str) -> Self {
        let (mut parts, supplies) = (Self::default(), &plan.supplies);
        for volume in supplies.volumes.iter().filter(|volume| volume.home_of.is_none()) {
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
        let secrets = supplies.secrets.iter().map(|(variable, source)| match source {
            SecretSource::Personal(name) => (variable.as_str(), own_secret, personal_key(name)),
            SecretSource::Shared { secret, key } => (variable.as_str(), secret.as_str(), key.clone()),
        });
        let token = (plan.kind == TaskKind::Notebook).then(|| (TOKEN_VARIABLE, own_secret, TOKEN_KEY.to_owned()));
        parts.env.extend(secrets.chain(token).map(|(variable, name, key)| {
            json!({"name": variable, "valueFrom": {"secretKeyRef": {"name": name, "key": key}}})
        }));
        parts
    }

    /// An init container that fails if a folder to be read is missing. The kubelet would make it, also on a storage
    /// that is read-only, and the task would run on no data.
    pub fn checker(&mut self, supplies: &Supplies, image: &str, security: Option<Value>) -> Option<Value> {
        let (mut mounts, mut arguments) = (Vec::new(), Vec::new());
        for volume in supplies
            .volumes
            .iter()
            .filter(|volume| volume.read_only && !volume.sub_path.is_empty() && volume.home_of.is_none())
        {
            let Some(source) = source(&volume.location) else { continue };
            let whole = format!("{OWN_DIR}/{}", mounts.len());
            mounts.push(json!({"name": self.volume(source), "mountPath": whole, "readOnly": true}));
            let missing = format!("storage {} has no folder {}", volume.storage, volume.sub_path);
            arguments.extend([volume.sub_path.below(&whole), if volume.awaited { String::new() } else { missing }]);
        }
        let arguments = Vec::from_iter(arguments.iter().map(String::as_str));
        (!mounts.is_empty()).then(|| helper("check", image, CHECK, &arguments, json!(mounts), security))
    }

    /// The name of a new one.
    pub fn empty_dir(&mut self) -> String {
        let name = format!("volume-{}", self.volumes.len());
        self.volumes.push(json!({"name": name, "emptyDir": {}}));
        self.sources.push(Value::Null);
        name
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
