//! Turns a task's storages, buckets and secrets into a pod's volumes, mounts and environment variables.

use k8s_openapi::{
    api::core::v1::{
        EmptyDirVolumeSource, EnvFromSource, EnvVar, EnvVarSource, HostPathVolumeSource, NFSVolumeSource,
        PersistentVolumeClaimVolumeSource, SecretEnvSource, SecretKeySelector, SecretVolumeSource, Volume, VolumeMount,
    },
    apimachinery::pkg::api::resource::Quantity,
};

use super::non_empty;
use crate::{
    domain::{
        base::path::YARD_DIR,
        spec::SecretSource,
        tenancy::{storage::StorageLocation, task_inputs::TaskVolume},
    },
    plan::{AttemptPlan, JUPYTER_TOKEN_VARIABLE},
    proto::{StorageType, TaskKind},
};

/// The key of Jupyter's token in a pod's own Secret, which the server creates together with the pod.
pub const NOTEBOOK_TOKEN_KEY: &str = "token";

/// The key of the personal secret `name` in a pod's own Secret.
pub fn personal_secret_key(name: &str) -> String {
    format!("personal.{name}")
}

/// The volumes of a pod that is being built, and the mounts and variables that its main container gets from them and
/// from Secrets.
#[derive(Default)]
pub struct PodVolumesAndEnv {
    /// The volumes of the whole pod. Each is named `volume-N`, after its index here.
    pub volumes: Vec<Volume>,
    /// The mounts of the main container.
    pub mounts: Vec<VolumeMount>,
    /// The main container's variables for secrets and for a bucket's credentials.
    pub env: Vec<EnvVar>,
    /// The Secrets whose keys all become variables of the main container.
    pub env_from: Vec<EnvFromSource>,
}

impl PodVolumesAndEnv {
    /// Collects the plan's storages, buckets and secrets. Folders in a user's home folder are left to the modules
    /// `entrypoint` and `event_file_copier`.
    ///
    /// `pod_secret` names the Secret that will hold the replica's personal secrets and a notebook's token.
    pub fn for_plan(plan: &AttemptPlan, pod_secret: &str) -> Self {
        let mut collected = Self::default();

        for volume in plan.inputs.volumes.iter().filter(|volume| volume.home_owner.is_none()) {
            match volume_source(&volume.location) {
                Some(source) => collected.mount_storage(volume, source),
                None if volume.credentials_secret.is_empty() => {}
                None => collected.add_bucket_credentials(volume),
            }
        }

        for (variable, source) in &plan.inputs.secrets {
            collected.env.push(match source {
                SecretSource::Personal(name) => secret_env_var(variable, pod_secret, &personal_secret_key(name)),
                SecretSource::Kubernetes { secret, key } => secret_env_var(variable, secret, key),
            });
        }
        if plan.kind == TaskKind::Notebook {
            collected.env.push(secret_env_var(JUPYTER_TOKEN_VARIABLE, pod_secret, NOTEBOOK_TOKEN_KEY));
        }
        collected
    }

    /// Gives the main container a memory-backed `/dev/shm`.
    pub fn mount_shared_memory(&mut self, size_limit_bytes: Option<u64>) {
        let memory = EmptyDirVolumeSource {
            medium: Some("Memory".into()),
            size_limit: size_limit_bytes.map(|bytes| Quantity(bytes.to_string())),
        };
        let volume_name = self.add_volume(Volume { empty_dir: Some(memory), ..Volume::default() });
        self.mounts.push(mount(&volume_name, "/dev/shm"));
    }

    /// Mounts a new emptyDir volume at `path` in the main container, and returns a copy of the mount.
    pub fn mount_empty_dir(&mut self, path: &str) -> VolumeMount {
        let new_mount = mount(&self.add_empty_dir(), path);
        self.mounts.push(new_mount.clone());
        new_mount
    }

    /// Adds a new emptyDir volume to the pod, and returns the volume's name.
    pub fn add_empty_dir(&mut self) -> String {
        self.add_volume(Volume { empty_dir: Some(EmptyDirVolumeSource::default()), ..Volume::default() })
    }

    /// Returns the name of the pod's volume that equals `source` in all but its name, and adds the volume if the pod
    /// has none. Volumes are shared in this way because a pod that names one PersistentVolumeClaim twice never starts.
    pub fn find_or_add_volume(&mut self, source: Volume) -> String {
        let has_same_source = |volume: &&Volume| **volume == Volume { name: volume.name.clone(), ..source.clone() };
        match self.volumes.iter().find(has_same_source) {
            Some(volume) => volume.name.clone(),
            None => self.add_volume(source),
        }
    }

    /// Adds `source` to the pod's volumes under the next free name, and returns that name.
    fn add_volume(&mut self, source: Volume) -> String {
        let name = format!("volume-{}", self.volumes.len());
        self.volumes.push(Volume { name: name.clone(), ..source });
        name
    }

    fn mount_storage(&mut self, volume: &TaskVolume, source: Volume) {
        let volume_name = self.find_or_add_volume(source);
        self.mounts.push(VolumeMount {
            sub_path: non_empty(volume.sub_path.as_str()).map(str::to_owned),
            read_only: Some(volume.read_only),
            ..mount(&volume_name, &volume.mount_path)
        });
    }

    /// Gives the main container a bucket's credentials: as variables for S3, and as a key file for GCS. A task's
    /// buckets of one type share one Secret, so a second bucket of that type adds nothing.
    fn add_bucket_credentials(&mut self, bucket: &TaskVolume) {
        let secret_name = bucket.credentials_secret.clone();
        if bucket.location.storage_type() == StorageType::S3 {
            let secret = SecretEnvSource { name: secret_name, optional: None };
            self.env_from = vec![EnvFromSource { secret_ref: Some(secret), ..EnvFromSource::default() }];
            return;
        }

        let secret = SecretVolumeSource { secret_name: Some(secret_name), ..SecretVolumeSource::default() };
        let volume_count_before = self.volumes.len();
        let volume_name = self.find_or_add_volume(Volume { secret: Some(secret), ..Volume::default() });
        if self.volumes.len() > volume_count_before {
            let folder = format!("{YARD_DIR}/gcs");
            self.mounts.push(read_only_mount(&volume_name, &folder));
            self.env.push(env_var("GOOGLE_APPLICATION_CREDENTIALS", format!("{folder}/key.json")));
        }
    }
}

/// Returns the volume for a storage, still without a name. Returns `None` for a bucket, which cannot be mounted.
pub fn volume_source(location: &StorageLocation) -> Option<Volume> {
    let mut volume = Volume::default();
    match location {
        StorageLocation::VolumeClaim(claim) => {
            let claim = PersistentVolumeClaimVolumeSource { claim_name: claim.clone(), read_only: None };
            volume.persistent_volume_claim = Some(claim);
        }
        StorageLocation::Nfs { server, path } => {
            volume.nfs = Some(NFSVolumeSource { server: server.clone(), path: path.clone(), read_only: None });
        }
        StorageLocation::HostPath(path) => {
            // The folder must exist already. Otherwise a node that lacks the file system would fill its own disk.
            volume.host_path = Some(HostPathVolumeSource { path: path.clone(), type_: Some("Directory".into()) });
        }
        StorageLocation::Bucket { .. } => return None,
    }
    Some(volume)
}

/// A writable mount of a whole volume at `path`.
pub fn mount(volume_name: &str, path: &str) -> VolumeMount {
    VolumeMount { name: volume_name.into(), mount_path: path.into(), ..VolumeMount::default() }
}

pub fn read_only_mount(volume_name: &str, path: &str) -> VolumeMount {
    VolumeMount { read_only: Some(true), ..mount(volume_name, path) }
}

pub fn env_var(name: &str, value: String) -> EnvVar {
    EnvVar { name: name.into(), value: Some(value), value_from: None }
}

/// A variable whose value is one key of a Secret.
fn secret_env_var(name: &str, secret: &str, key: &str) -> EnvVar {
    let selector = SecretKeySelector { name: secret.into(), key: key.into(), optional: None };
    let source = EnvVarSource { secret_key_ref: Some(selector), ..EnvVarSource::default() };
    EnvVar { name: name.into(), value: None, value_from: Some(source) }
}
