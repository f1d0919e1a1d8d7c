//! Builds the job that tests a storage, by writing a file there, reading it back and deleting it. A read-only storage
//! is only listed.

use crate::{
    domain::{
        Result,
        tenancy::{access::Caller, storage::StorageLocation, task_inputs},
    },
    proto::{Mount, Resources, StorageType, TaskKind, TaskSpec},
};

/// Defines `put`, `get` and `del` for the file named `$1` in the mounted folder `$place`, and `list` for the folder.
const FOLDER_SHELL_FUNCTIONS: &str = r#"put() { cat >"$place/$1"; }
get() { cat "$place/$1"; }
del() { rm "$place/$1"; }
list() { ls "$place/"; }"#;

/// Defines the same functions for the bucket whose URL is `$place`, through the rclone backend `$backend`.
const BUCKET_SHELL_FUNCTIONS: &str = r#"remote=":$backend:${place#*://}"
export RCLONE_CONFIG=/dev/null RCLONE_RETRIES=1 RCLONE_LOW_LEVEL_RETRIES=2 RCLONE_CONTIMEOUT=15s
export RCLONE_S3_ENDPOINT="${AWS_ENDPOINT_URL_S3:-${AWS_ENDPOINT_URL:-}}" RCLONE_S3_PROVIDER=AWS
[ -z "$RCLONE_S3_ENDPOINT" ] || RCLONE_S3_PROVIDER=Other
put() { rclone rcat "$remote/$1"; }
get() { rclone cat "$remote/$1"; }
del() { rclone deletefile "$remote/$1"; }
list() { rclone lsf "$remote/"; }"#;

const WRITE_PROBE_SCRIPT: &str = r#"file=.yard-probe-$YARD_TASK_ID
echo "$YARD_TASK_ID" | put "$file"
seen=$(get "$file") || true
del "$file"
[ "$seen" = "$YARD_TASK_ID" ] || { echo "Wrote $YARD_TASK_ID to $place, but read back: $seen"; exit 1; }
echo "Wrote $YARD_TASK_ID to $place, read it back and deleted it.""#;

const READ_PROBE_SCRIPT: &str = r#"list >/dev/null
echo "Listed $place. It is read-only, so nothing was written.""#;

/// The default container images from the server's configuration. They are `None` if tasks run without images.
#[derive(Debug, Clone, Default)]
pub struct DefaultImages {
    /// A stock image that has `sh`.
    pub helper: Option<String>,
    /// A stock image that has `sh` and `rclone`.
    pub rclone: Option<String>,
    pub notebook: Option<String>,
    pub tensorboard: Option<String>,
}

impl DefaultImages {
    /// The image for a task of this kind whose spec names no image.
    pub fn for_kind(&self, kind: TaskKind) -> Option<&String> {
        match kind {
            TaskKind::Notebook => self.notebook.as_ref(),
            TaskKind::Tensorboard => self.tensorboard.as_ref(),
            _ => self.helper.as_ref(),
        }
    }
}

impl Caller {
    /// Builds the spec of a job that probes the storage `name`. The job has no special rights: the caller could have
    /// written the same spec. The random text that the job writes is its own task id.
    pub fn storage_probe_spec(&self, vc: &str, name: &str, images: &DefaultImages) -> Result<TaskSpec> {
        let storage = self.find_storage(vc, name)?;
        let vc = self.resolve_vc(vc)?;

        // The home storage cannot be mounted, so it is probed through `/work`, which is in the caller's home.
        let is_home = vc.message().home_storage == storage.name;
        let variable =
            if is_home { task_inputs::WORK_DIR_VARIABLE.to_owned() } else { task_inputs::storage_variable(name) };
        let (backend, shell_functions, image) = match StorageLocation::from_storage(storage)?.storage_type() {
            StorageType::S3 => ("s3,env_auth,no_check_bucket", BUCKET_SHELL_FUNCTIONS, &images.rclone),
            StorageType::Gcs => {
                ("gcs,env_auth,no_check_bucket,bucket_policy_only", BUCKET_SHELL_FUNCTIONS, &images.rclone)
            }
            _ => ("", FOLDER_SHELL_FUNCTIONS, &images.helper),
        };
        let probe_script = if storage.read_only { READ_PROBE_SCRIPT } else { WRITE_PROBE_SCRIPT };

        let mount = Mount { storage: Some(name.to_owned()), path: Some("/mnt/.probe".into()), ..Mount::default() };
        let has_home = !vc.message().home_storage.is_empty();
        Ok(TaskSpec {
            name: Some(format!("probe-{name}")),
            virtual_cluster: Some(vc.name().to_owned()),
            image: image.clone(),
            script: Some(format!("set -eu\nplace=${variable} backend={backend}\n{shell_functions}\n{probe_script}\n")),
            mounts: (!is_home).then_some(mount).into_iter().collect(),
            // The home itself serves as the job folder, `/job`, so that the probe leaves no folder behind.
            job_path: has_home.then(|| ".".to_owned()),
            resources: Some(Resources { gpus: Some(0), ..Resources::default() }),
            max_retries: Some(0),
            ..TaskSpec::default()
        })
    }
}
