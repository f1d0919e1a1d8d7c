//! The job that proves that a storage works.

use super::task_inputs;
use crate::{
    domain::{
        Result,
        tenancy::{access::Caller, storage::StorageLocation},
    },
    proto::{Mount, Resources, StorageType, TaskKind, TaskSpec},
};

/// Each way defines `put`, `get`, `del` and `list` for a file named `$1` in `$place`.
const FOLDER_SHELL_FUNCTIONS: &str = r#"put() { cat >"$place/$1"; }
get() { cat "$place/$1"; }
del() { rm "$place/$1"; }
list() { ls "$place/"; }"#;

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

/// The server's own images, if the launcher uses images.
#[derive(Debug, Clone, Default)]
pub struct DefaultImages {
    /// Has `sh`.
    pub helper: Option<String>,
    /// Has `sh` and `rclone`.
    pub rclone: Option<String>,
    pub notebook: Option<String>,
    pub tensorboard: Option<String>,
}

impl DefaultImages {
    /// For a task that names none.
    pub fn for_kind(&self, kind: TaskKind) -> Option<&String> {
        match kind {
            TaskKind::Notebook => self.notebook.as_ref(),
            TaskKind::Tensorboard => self.tensorboard.as_ref(),
            _ => self.helper.as_ref(),
        }
    }
}

impl Caller {
    /// A spec that the caller could have written. The random id that it writes is its task's.
    pub fn storage_probe_spec(&self, vc: &str, name: &str, images: &DefaultImages) -> Result<TaskSpec> {
        let (vc, storage) = (self.resolve_vc(vc)?, self.find_storage(vc, name)?);
        let is_home = vc.message().home_storage == storage.name;
        let variable =
            if is_home { task_inputs::WORK_DIR_VARIABLE.to_owned() } else { task_inputs::storage_variable(name) };
        let (backend, tools, image) = match StorageLocation::from_storage(storage)?.storage_type() {
            StorageType::S3 => ("s3,env_auth,no_check_bucket", BUCKET_SHELL_FUNCTIONS, &images.rclone),
            StorageType::Gcs => {
                ("gcs,env_auth,no_check_bucket,bucket_policy_only", BUCKET_SHELL_FUNCTIONS, &images.rclone)
            }
            _ => ("", FOLDER_SHELL_FUNCTIONS, &images.helper),
        };
        let steps = if storage.read_only { READ_PROBE_SCRIPT } else { WRITE_PROBE_SCRIPT };
        let mount = Mount { storage: Some(name.to_owned()), path: Some("/mnt/.probe".into()), ..Mount::default() };
        let has_home = !vc.message().home_storage.is_empty();
        Ok(TaskSpec {
            name: Some(format!("probe-{name}")),
            virtual_cluster: Some(vc.name().to_owned()),
            image: image.clone(),
            script: Some(format!("set -eu\nplace=${variable} backend={backend}\n{tools}\n{steps}\n")),
            mounts: (!is_home).then_some(mount).into_iter().collect(),
            // So that it leaves no job folder behind.
            job_path: has_home.then(|| ".".to_owned()),
            resources: Some(Resources { gpus: Some(0), ..Resources::default() }),
            max_retries: Some(0),
            ..TaskSpec::default()
        })
    }
}
