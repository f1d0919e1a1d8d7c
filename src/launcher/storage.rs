//! Declares how a launcher keeps what outlives a replica: a task's folders and users' personal secrets.

use async_trait::async_trait;
use sha2::{Digest, Sha256};

use super::LaunchError;
use crate::{
    domain::{
        base::{id::TaskId, path::ResolvedTaskPath},
        lifecycle::Cause,
        tenancy::task_inputs::TaskInputs,
    },
    proto::{Reason, TaskSpec},
};

/// Locates and removes tasks' folders, and keeps the values of personal secrets.
#[async_trait]
pub trait StorageAndSecrets: Send + Sync {
    /// Finds where `path`, as the task's spec writes it, really lies for a task with this spec and these inputs.
    /// Returns `None` if files at that path would not outlive the task's replicas.
    fn locate_path(&self, task: TaskId, spec: &TaskSpec, inputs: &TaskInputs, path: &str) -> Option<ResolvedTaskPath>;

    /// Removes what the launcher keeps for a task after its attempts have ended, such as a local task's own folder.
    async fn remove_task_data(&self, _task: TaskId) -> Result<(), LaunchError> {
        Ok(())
    }

    /// Keeps the value of a user's personal secret for their tasks. A `value` of `None` deletes the secret.
    async fn set_personal_secret(&self, user: &str, name: &str, value: Option<&str>) -> Result<(), LaunchError>;
}

/// The name of the Secret or file that holds a personal secret's value.
pub(super) fn personal_secret_object_name(installation: &str, user: &str, name: &str) -> String {
    format!("yard-personal-{}", hex::encode(&Sha256::digest([installation, user, name].join("\n"))[..20]))
}

/// Why a replica cannot start when the value of the personal secret `name` is missing.
pub(super) fn missing_secret_cause(name: &str) -> Cause {
    Cause::new(
        Reason::CommandNotStarted,
        format!("needs the personal secret {name}, whose value is gone; set the secret again"),
    )
}
