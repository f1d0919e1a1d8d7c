//! Defines what a launcher is: the part of the server that runs replicas, as Kubernetes pods or as local processes.
//!
//! A replica is one copy of a task's program, and an attempt is one run of all of a task's replicas. The control loops
//! store what should run, and then call the launcher until the replicas match what is stored. The server may crash
//! between any two calls, so every call can be repeated, and every launcher finds its replicas again after a restart.
//!
//! For a typical replica, the control loops call `define_replicas` and store its result with the attempt. They then
//! call `start_replica`, use `observe_replica` and `stream_output` while the replica runs, and end with
//! `remove_replica`.

mod admission;
pub mod fake;
pub mod file_access;
mod handle;
pub mod kubernetes;
pub mod local;
mod logs;
mod replicas;
pub mod session;
mod storage;

use std::collections::HashMap;

use async_trait::async_trait;
use tokio::sync::watch;

use self::storage::{missing_secret_cause, personal_secret_object_name};
pub use self::{
    admission::{admission_change, attempt_from_plan},
    handle::ReplicaHandle,
    logs::{MAX_OUTPUT_BYTES, ReplicaLogs, ReplicaOutput},
    replicas::{
        AwaitedDelivery, LauncherNotifications, LeadershipCheck, ObserveOptions, ReplicaDefiner, ReplicaDefinitions,
        ReplicaRunner, StartParameters,
    },
    session::{ExposedAddress, ExposedPort, ReplicaSessions},
    storage::StorageAndSecrets,
};
use crate::{
    domain::{
        Error, base::high_water_mark::HighWaterMark, cluster::node::ClusterCapacity, lifecycle::Cause,
        tenancy::directory::Directory,
    },
    proto::{Check, MeasuredUsage, Reason, Task},
};

/// Everything that the server needs from the system that runs its replicas. Each supertrait serves one kind of caller.
pub trait Launcher:
    ReplicaDefiner + ReplicaRunner + ReplicaLogs + ReplicaSessions + StorageAndSecrets + CapacitySource + InstallationState
{
    /// The launcher's name as `--launcher` takes it. Each attempt stores the name of the launcher that ran it.
    fn name(&self) -> &'static str;
}

/// Shows the nodes on which replicas can run, and how much of them the replicas use.
#[async_trait]
pub trait CapacitySource: Send + Sync {
    /// Subscribes to the nodes and their resources. The value is `None` until the launcher has listed the nodes.
    fn capacity(&self) -> watch::Receiver<Option<ClusterCapacity>>;

    /// Measures what the running replicas use now. A replica that cannot be measured is left out.
    async fn measure_usage(&self) -> HashMap<ReplicaHandle, MeasuredUsage> {
        HashMap::new()
    }
}

/// Keeps and checks the state that an installation has outside its database. An installation is one database together
/// with the servers that use it.
#[async_trait]
pub trait InstallationState: Send + Sync {
    /// Returns the high-water mark that was last saved for this installation, or the lowest mark if none was saved. The
    /// mark holds the numbers of the newest event and audit record. A database that is behind the saved mark has been
    /// restored from a backup.
    async fn load_high_water_mark(&self) -> Result<HighWaterMark, LaunchError>;

    /// Saves the high-water mark in a place that a restore of the database does not roll back.
    async fn save_high_water_mark(&self, mark: HighWaterMark) -> Result<(), LaunchError>;

    /// Checks the launcher's own permissions and the storages, for `yard doctor`.
    async fn run_diagnostic_checks(&self, directory: &Directory) -> Vec<Check>;
}

/// Asks a running notebook, shell or TensorBoard whether it is healthy and in use.
#[async_trait]
pub trait TaskProber: Send + Sync {
    /// Probes one replica. An error is a message for users that says how the probe failed.
    async fn probe(&self, task: &Task, replica: &ReplicaHandle) -> Result<ProbedActivity, String>;
}

/// What a probe reveals about the use of a task. The server sees the traffic through its own gateway, but needs a probe
/// to see other activity, such as a notebook's running kernel.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ProbedActivity {
    pub is_busy: bool,
    /// When the notebook's kernels and terminals were last active, by the notebook's own clock.
    pub last_active: String,
}

/// Why a call to a launcher failed, classified by what the caller should do next.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum LaunchError {
    /// The call may or may not have taken effect, and should be tried again.
    #[error("{0}")]
    Transient(String),
    /// The server lacks a permission, which an admin can grant.
    #[error("{0}")]
    Forbidden(String),
    /// Trying again will not help. When `start_replica` returns this error, the replica was not created. The message
    /// then has no subject, because the replica's name is put in front of it.
    #[error("{}", .0.message)]
    Permanent(Cause),
}

impl LaunchError {
    /// A permanent error that has no particular `Reason`.
    fn permanent(message: impl AsRef<str>) -> Self {
        Self::Permanent(Cause::new(Reason::Unspecified, message))
    }
}

impl From<LaunchError> for Error {
    fn from(error: LaunchError) -> Self {
        match error {
            LaunchError::Permanent(cause) => Self::Refused { reason: cause.reason, message: cause.message },
            retryable => Self::LauncherFailed(retryable.to_string()),
        }
    }
}

/// Parses the JSON that `define_replicas` produced for one replica.
fn parse_definition<T: serde::de::DeserializeOwned>(definition: &str) -> Result<T, LaunchError> {
    let damaged = |error| Cause::new(Reason::Unreadable, format!("has a damaged definition: {error}"));
    serde_json::from_str(definition).map_err(|error| LaunchError::Permanent(damaged(error)))
}
