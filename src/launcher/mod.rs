//! What runs replicas. Every call can be repeated, and every launcher finds its replicas again after a restart.

mod admission;
pub mod file_access;
mod handle;
pub mod kubernetes;
pub mod local;
pub mod session;

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use async_trait::async_trait;
use futures::stream::BoxStream;
use sha2::{Digest, Sha256};
use tokio::sync::watch;

use self::session::{PortConnection, SessionInputStream, SessionOutputStream, SessionPrivilege, SessionTarget};
pub use self::{
    admission::{admission_change, attempt_from_plan},
    handle::ReplicaHandle,
};
use crate::{
    domain::{
        Error,
        artifacts::log_text::LogText,
        base::{
            high_water_mark::HighWaterMark,
            id::{AttemptId, TaskId},
            path::ResolvedTaskPath,
        },
        cluster::node::ClusterCapacity,
        lifecycle::{Cause, ReplicaObservation},
        submit::task_inputs::TaskInputs,
        tenancy::directory::Directory,
    },
    notify::{Notifier, PendingSet},
    plan::{AttemptPlan, PeerAddress},
    proto::{Check, Port, Reason, Task, TaskSpec},
};

#[async_trait]
pub trait Launcher: Send + Sync {
    fn name(&self) -> &'static str;

    /// `None` until it is known.
    fn capacity(&self) -> watch::Receiver<Option<ClusterCapacity>>;

    fn notifications(&self) -> &LauncherNotifications;

    /// Why it could not give a task these, if it could not.
    fn check_task_inputs(&self, _supplies: &TaskInputs) -> Result<(), String> {
        Ok(())
    }

    /// The virtual clusters' namespaces, where replicas may be left over; `""` is the launcher's own.
    fn watch_namespaces(&self, _namespaces: &[&str]) {}

    /// Keeps the value of a user's personal secret for their tasks, or with `None` forgets it.
    async fn set_personal_secret(&self, user: &str, name: &str, value: Option<&str>) -> Result<(), LaunchError>;

    /// The mark that was last saved for this installation, or else the lowest one.
    async fn load_high_water_mark(&self) -> Result<HighWaterMark, LaunchError>;

    /// Keeps the mark where restoring the database does not take it back.
    async fn save_high_water_mark(&self, mark: HighWaterMark) -> Result<(), LaunchError>;

    /// Where a task with these has `path`, if that outlasts its replicas.
    fn locate_path(&self, task: TaskId, spec: &TaskSpec, supplies: &TaskInputs, path: &str)
    -> Option<ResolvedTaskPath>;

    /// Where each of the plan's replicas would listen for the others.
    fn peer_addresses(&self, plan: &AttemptPlan) -> Vec<PeerAddress>;

    /// Lets the replicas of an attempt find each other. It comes before any of them, and takes any as their handle.
    async fn create_peer_service(&self, _replica: &ReplicaHandle) -> Result<(), LaunchError> {
        Ok(())
    }

    /// Undoes `gather`, or does nothing.
    async fn delete_peer_service(&self, _replica: &ReplicaHandle) -> Result<(), LaunchError> {
        Ok(())
    }

    /// What a replica waits for before its program starts. When that changes, there is news.
    async fn awaited_delivery(&self, replica: &ReplicaHandle) -> Result<Option<AwaitedDelivery>, LaunchError>;

    /// It takes effect only if `bytes` has exactly `size`.
    async fn deliver_to_replica(
        &self,
        replica: &ReplicaHandle,
        want: AwaitedDelivery,
        size: u64,
        bytes: SessionInputStream,
    ) -> Result<(), LaunchError>;

    /// What `start` would create for each of the plan's replicas. Creates nothing.
    fn define_replicas(&self, plan: &AttemptPlan) -> ReplicaDefinitions;

    /// Asks whether the plan's replicas would be admitted now. Creates nothing.
    async fn dry_run(&self, _plan: &AttemptPlan) -> Result<(), LaunchError> {
        Ok(())
    }

    /// If a live replica with this definition is out of this launcher's sight, the flag that would bring it in.
    fn flag_needed_to_adopt(&self, _definition: &str) -> Option<String> {
        None
    }

    /// Creates the replica, or adopts it if it exists.
    async fn start_replica(
        &self,
        replica: &ReplicaHandle,
        definition: &str,
        given: &StartParameters,
    ) -> Result<(), LaunchError>;

    /// `None` only if the replica certainly does not exist.
    async fn observe_replica(
        &self,
        replica: &ReplicaHandle,
        look: ObserveOptions,
    ) -> Result<Option<ReplicaObservation>, LaunchError>;

    /// Sends SIGTERM now, and SIGKILL after the grace period. The outcome stays observable until `remove`.
    async fn stop_replica(&self, replica: &ReplicaHandle) -> Result<(), LaunchError>;

    /// Works towards leaving nothing of the replica, and returns whether that is done. If not, there will be news.
    /// With `force` it does not wait for a node to confirm.
    async fn remove_replica(&self, replica: &ReplicaHandle, force: bool) -> Result<bool, LaunchError>;

    /// What a started replica writes after `position`, which is empty or from an earlier `Output`.
    /// Ends when there will be no more. That may be only after `output_stored` has been told of the last position.
    fn stream_output(&self, replica: &ReplicaHandle, position: &[u8]) -> BoxStream<'static, ReplicaOutput>;

    /// A command or a connection inside a replica that runs.
    async fn open_session(
        &self,
        replica: &ReplicaHandle,
        target: SessionTarget,
        privilege: SessionPrivilege,
        inflows: SessionInputStream,
    ) -> Result<SessionOutputStream, LaunchError>;

    /// A connection to a port of a replica that runs, by the shortest way.
    async fn connect_to_port(&self, replica: &ReplicaHandle, port: u16)
    -> Result<Box<dyn PortConnection>, LaunchError>;

    /// Opens a port of a replica that runs to all, if `check` allows that.
    async fn expose(&self, _replica: &ReplicaHandle, _exposure: &ExposedPort) -> Result<(), LaunchError> {
        Ok(())
    }

    /// Undoes `expose`, or does nothing.
    async fn unexpose(&self, _replica: &ReplicaHandle, _exposure: &ExposedPort) -> Result<(), LaunchError> {
        Ok(())
    }

    async fn exposed_address(
        &self,
        _replica: &ReplicaHandle,
        _exposure: &ExposedPort,
    ) -> Result<ExposedAddress, LaunchError> {
        Ok(ExposedAddress::Pending)
    }

    /// The output up to `position` is stored, and will not be asked for again.
    async fn acknowledge_stored_output(&self, _replica: &ReplicaHandle, _position: &[u8]) {}

    /// Checks its own rights, and the storages.
    async fn run_diagnostic_checks(&self, directory: &Directory) -> Vec<Check>;

    /// The replicas that exist now, from no cache. `namespaces` are as for `attend`.
    async fn list_replicas(&self, namespaces: &[&str]) -> Result<HashSet<ReplicaHandle>, LaunchError>;

    /// Removes what outlives a task's attempts.
    async fn remove_task_data(&self, _task: TaskId) -> Result<(), LaunchError> {
        Ok(())
    }
}

/// What a replica gets that no definition shows.
#[derive(Clone, Default)]
pub struct StartParameters {
    /// For a notebook.
    pub notebook_token: String,
    pub env: BTreeMap<String, String>,
    pub leadership_check: Option<Arc<dyn LeadershipCheck>>,
}

/// What a launcher that several servers share asks after it has made a replica, and before it lets that run.
#[async_trait]
pub trait LeadershipCheck: Send + Sync {
    async fn confirm_still_leader(&self) -> Result<(), LaunchError>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum AwaitedDelivery {
    /// Its archive.
    Code,
    /// For their names to resolve. An empty delivery says that all have addresses, so that it is time to look.
    ResolvePeers,
    /// The same wait. An empty delivery lets it go on without looking.
    SkipPeerResolution,
}

/// What asks a notebook, a shell or a TensorBoard how it is.
#[async_trait]
pub trait TaskProber: Send + Sync {
    /// An error says for people how it failed.
    async fn probe(&self, task: &Task, replica: &ReplicaHandle) -> Result<ProbedActivity, String>;
}

/// What an answer tells of use that does not pass through the gateway.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ProbedActivity {
    pub is_busy: bool,
    /// When its kernels and terminals were last active, by their own clock.
    pub last_active: String,
}

/// A port that is opened to all.
#[derive(Debug, Clone)]
pub struct ExposedPort {
    /// Among the task's ports.
    pub port_index: usize,
    pub port: u16,
    pub service_type: String,
}

impl ExposedPort {
    pub fn from_port(place: usize, port: &Port) -> Option<Self> {
        Some(Self { port_index: place, port: port.number(), service_type: port.expose.clone()? })
    }

    /// Those of the task's latest attempt.
    pub fn all_in_latest_attempt(task: &Task) -> Vec<(ReplicaHandle, Self)> {
        let exposed = |(place, port): (_, &Port)| {
            Self::from_port(place, port)
                .and_then(|it| Some((ReplicaHandle::in_latest_attempt(task, port.replica())?, it)))
        };
        task.ports().iter().enumerate().filter_map(exposed).collect()
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum ExposedAddress {
    /// A URL.
    Url(String),
    Pending,
    NoReadyNode,
}

pub struct ReplicaDefinitions {
    pub namespace: String,
    /// That of a kind that serves HTTP; else 0.
    pub http_port: u16,
    /// JSON, in the order of the plan's replicas.
    pub replicas: Vec<String>,
    /// What the owner should know, such as parts of the spec that are ignored.
    pub notes: Vec<String>,
}

fn parse_definition<T: serde::de::DeserializeOwned>(definition: &str) -> Result<T, LaunchError> {
    let damaged = |error| Cause::new(Reason::Unreadable, format!("has a damaged definition: {error}"));
    serde_json::from_str(definition).map_err(|error| LaunchError::Permanent(damaged(error)))
}

/// The name of the Secret or file that holds a personal secret's value.
fn personal_secret_object_name(installation: &str, user: &str, name: &str) -> String {
    format!("yard-personal-{}", hex::encode(&Sha256::digest([installation, user, name].join("\n"))[..20]))
}

fn missing_secret_cause(name: &str) -> Cause {
    Cause::new(
        Reason::CommandNotStarted,
        format!("needs the personal secret {name}, whose value is gone; set it again"),
    )
}

#[derive(Debug, Clone, Copy, Default)]
pub struct ObserveOptions {
    /// We may have told the replica to stop, also before a restart.
    pub may_be_stopping: bool,
    /// Trust no cache: much depends on the answer.
    pub should_bypass_cache: bool,
    /// No start of it is known to have worked.
    pub is_start_unconfirmed: bool,
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum LaunchError {
    /// The call may have taken effect. Try again.
    #[error("{0}")]
    Transient(String),
    /// We lack the right. An admin may give it.
    #[error("{0}")]
    Forbidden(String),
    /// Trying again is no use. From `start`: the replica was not created, and the message is worded to follow its name.
    #[error("{}", .0.message)]
    Permanent(Cause),
}

impl LaunchError {
    fn permanent(message: impl AsRef<str>) -> Self {
        Self::Permanent(Cause::new(Reason::Unspecified, message))
    }
}

impl From<LaunchError> for Error {
    fn from(error: LaunchError) -> Self {
        match error {
            LaunchError::Permanent(cause) => Self::Refused { reason: cause.reason, message: cause.message },
            passing => Self::LauncherFailed(passing.to_string()),
        }
    }
}

/// At most `MAX_OUTPUT_BYTES` of a replica's output.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ReplicaOutput {
    /// Says what is missing before `text`.
    pub gap_message: Option<&'static str>,
    pub text: LogText,
    pub position: Vec<u8>,
}

pub const MAX_OUTPUT_BYTES: usize = 256 << 10;

/// How a launcher tells that a replica may have changed.
#[derive(Default)]
pub struct LauncherNotifications {
    pub attempt_changes: Notifier<AttemptId>,
    /// Replicas with news that nobody listened for. They may be left over.
    pub possible_orphans: PendingSet<ReplicaHandle>,
}

impl LauncherNotifications {
    pub fn notify_replica_changed(&self, replica: ReplicaHandle) {
        if !self.attempt_changes.notify(&replica.attempt) {
            self.possible_orphans.add(replica);
        }
    }
}
