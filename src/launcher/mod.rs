//! What runs replicas. Every call can be repeated, and every launcher finds its replicas again after a restart.

mod admission;
mod handle;
pub mod kubernetes;
pub mod local;
pub mod session;
pub mod visit;

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use async_trait::async_trait;
use futures::stream::BoxStream;
use sha2::{Digest, Sha256};
use tokio::sync::watch;

use self::session::{Inflows, Outflows, Privilege, Socket, Target};
pub use self::{
    admission::{admission, attempt_of},
    handle::Handle,
};
use crate::{
    bell::{Bells, Inbox},
    domain::{
        Error,
        directory::Directory,
        high_water_mark::HighWaterMark,
        id::{AttemptId, TaskId},
        lifecycle::{Cause, Sighting},
        log::LogText,
        node::Capacity,
        path::Located,
        supplies::Supplies,
    },
    plan::{Peer, Plan},
    proto::{Check, Port, Reason, Task, TaskSpec},
};

#[async_trait]
pub trait Launcher: Send + Sync {
    fn name(&self) -> &'static str;

    /// `None` until it is known.
    fn capacity(&self) -> watch::Receiver<Option<Capacity>>;

    fn news(&self) -> &News;

    /// Why it could not give a task these, if it could not.
    fn check(&self, _supplies: &Supplies) -> Result<(), String> {
        Ok(())
    }

    /// The virtual clusters' namespaces, where replicas may be left over; `""` is the launcher's own.
    fn attend(&self, _namespaces: &[&str]) {}

    /// Keeps the value of a user's personal secret for their tasks, or with `None` forgets it.
    async fn keep_secret(&self, user: &str, name: &str, value: Option<&str>) -> Result<(), LaunchError>;

    /// The mark that was last saved for this installation, or else the lowest one.
    async fn load_high_water_mark(&self) -> Result<HighWaterMark, LaunchError>;

    /// Keeps the mark where restoring the database does not take it back.
    async fn save_high_water_mark(&self, mark: HighWaterMark) -> Result<(), LaunchError>;

    /// Where a task with these has `path`, if that outlasts its replicas.
    fn locate(&self, task: TaskId, spec: &TaskSpec, supplies: &Supplies, path: &str) -> Option<Located>;

    /// Where each of the plan's replicas would listen for the others.
    fn peers(&self, plan: &Plan) -> Vec<Peer>;

    /// Lets the replicas of an attempt find each other. It comes before any of them, and takes any as their handle.
    async fn gather(&self, _replica: &Handle) -> Result<(), LaunchError> {
        Ok(())
    }

    /// Undoes `gather`, or does nothing.
    async fn disperse(&self, _replica: &Handle) -> Result<(), LaunchError> {
        Ok(())
    }

    /// What a replica waits for before its program starts. When that changes, there is news.
    async fn want(&self, replica: &Handle) -> Result<Option<Want>, LaunchError>;

    /// It takes effect only if `bytes` has exactly `size`.
    async fn deliver(&self, replica: &Handle, want: Want, size: u64, bytes: Inflows) -> Result<(), LaunchError>;

    /// What `start` would create for each of the plan's replicas. Creates nothing.
    fn define(&self, plan: &Plan) -> Definitions;

    /// Asks whether the plan's replicas would be admitted now. Creates nothing.
    async fn dry_run(&self, _plan: &Plan) -> Result<(), LaunchError> {
        Ok(())
    }

    /// If a live replica with this definition is out of this launcher's sight, the flag that would bring it in.
    fn cannot_adopt(&self, _definition: &str) -> Option<String> {
        None
    }

    /// Creates the replica, or adopts it if it exists.
    async fn start(&self, replica: &Handle, definition: &str, given: &Given) -> Result<(), LaunchError>;

    /// `None` only if the replica certainly does not exist.
    async fn observe(&self, replica: &Handle, look: Look) -> Result<Option<Sighting>, LaunchError>;

    /// Sends SIGTERM now, and SIGKILL after the grace period. The outcome stays observable until `remove`.
    async fn stop(&self, replica: &Handle) -> Result<(), LaunchError>;

    /// Works towards leaving nothing of the replica, and returns whether that is done. If not, there will be news.
    /// With `force` it does not wait for a node to confirm.
    async fn remove(&self, replica: &Handle, force: bool) -> Result<bool, LaunchError>;

    /// What a started replica writes after `position`, which is empty or from an earlier `Output`.
    /// Ends when there will be no more. That may be only after `output_stored` has been told of the last position.
    fn output(&self, replica: &Handle, position: &[u8]) -> BoxStream<'static, Output>;

    /// A command or a connection inside a replica that runs.
    async fn open(
        &self,
        replica: &Handle,
        target: Target,
        privilege: Privilege,
        inflows: Inflows,
    ) -> Result<Outflows, LaunchError>;

    /// A connection to a port of a replica that runs, by the shortest way.
    async fn connect(&self, replica: &Handle, port: u16) -> Result<Box<dyn Socket>, LaunchError>;

    /// Opens a port of a replica that runs to all, if `check` allows that.
    async fn expose(&self, _replica: &Handle, _exposure: &Exposure) -> Result<(), LaunchError> {
        Ok(())
    }

    /// Undoes `expose`, or does nothing.
    async fn conceal(&self, _replica: &Handle, _exposure: &Exposure) -> Result<(), LaunchError> {
        Ok(())
    }

    async fn address(&self, _replica: &Handle, _exposure: &Exposure) -> Result<Address, LaunchError> {
        Ok(Address::NotYet)
    }

    /// The output up to `position` is stored, and will not be asked for again.
    async fn output_stored(&self, _replica: &Handle, _position: &[u8]) {}

    /// Checks its own rights, and the storages.
    async fn examine(&self, directory: &Directory) -> Vec<Check>;

    /// The replicas that exist now, from no cache. `namespaces` are as for `attend`.
    async fn inventory(&self, namespaces: &[&str]) -> Result<HashSet<Handle>, LaunchError>;

    /// Removes what outlives a task's attempts.
    async fn forget(&self, _task: TaskId) -> Result<(), LaunchError> {
        Ok(())
    }
}

/// What a replica gets that no definition shows.
#[derive(Clone, Default)]
pub struct Given {
    /// For a notebook.
    pub token: String,
    pub env: BTreeMap<String, String>,
    pub clearance: Option<Arc<dyn Clearance>>,
}

/// What a launcher that several servers share asks after it has made a replica, and before it lets that run.
#[async_trait]
pub trait Clearance: Send + Sync {
    async fn check(&self) -> Result<(), LaunchError>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Want {
    /// Its archive.
    Code,
    /// For their names to resolve. An empty delivery says that all have addresses, so that it is time to look.
    Peers,
    /// The same wait. An empty delivery lets it go on without looking.
    Release,
}

/// What asks a notebook, a shell or a TensorBoard how it is.
#[async_trait]
pub trait Prober: Send + Sync {
    /// An error says for people how it failed.
    async fn probe(&self, task: &Task, replica: &Handle) -> Result<Signs, String>;
}

/// What an answer tells of use that does not pass through the gateway.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Signs {
    pub busy: bool,
    /// When its kernels and terminals were last active, by their own clock.
    pub last_active: String,
}

/// A port that is opened to all.
#[derive(Debug, Clone)]
pub struct Exposure {
    /// Among the task's ports.
    pub place: usize,
    pub port: u16,
    pub service_type: String,
}

impl Exposure {
    pub fn of(place: usize, port: &Port) -> Option<Self> {
        Some(Self { place, port: port.number(), service_type: port.expose.clone()? })
    }

    /// Those of the task's latest attempt.
    pub fn all(task: &Task) -> Vec<(Handle, Self)> {
        let exposed = |(place, port): (_, &Port)| {
            Self::of(place, port).and_then(|it| Some((Handle::of(task, port.replica())?, it)))
        };
        task.ports().iter().enumerate().filter_map(exposed).collect()
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Address {
    /// A URL.
    At(String),
    NotYet,
    NoReadyNode,
}

pub struct Definitions {
    pub namespace: String,
    /// That of a kind that serves HTTP; else 0.
    pub port: u16,
    /// JSON, in the order of the plan's replicas.
    pub replicas: Vec<String>,
    /// What the owner should know, such as parts of the spec that are ignored.
    pub notes: Vec<String>,
}

fn read_definition<T: serde::de::DeserializeOwned>(definition: &str) -> Result<T, LaunchError> {
    let damaged = |error| Cause::new(Reason::Unreadable, format!("has a damaged definition: {error}"));
    serde_json::from_str(definition).map_err(|error| LaunchError::Permanent(damaged(error)))
}

/// The name of the Secret or file that holds a personal secret's value.
fn secret_object(installation: &str, user: &str, name: &str) -> String {
    format!("yard-personal-{}", hex::encode(&Sha256::digest([installation, user, name].join("\n"))[..20]))
}

fn lost_secret(name: &str) -> Cause {
    Cause::new(
        Reason::CommandNotStarted,
        format!("needs the personal secret {name}, whose value is gone; set it again"),
    )
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Look {
    /// We may have told the replica to stop, also before a restart.
    pub stopping: bool,
    /// Trust no cache: much depends on the answer.
    pub fresh: bool,
    /// No start of it is known to have worked.
    pub unconfirmed: bool,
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
    fn refused(message: impl AsRef<str>) -> Self {
        Self::Permanent(Cause::new(Reason::Unspecified, message))
    }
}

impl From<LaunchError> for Error {
    fn from(error: LaunchError) -> Self {
        match error {
            LaunchError::Permanent(cause) => Self::Refused { reason: cause.reason, message: cause.message },
            passing => Self::Launcher(passing.to_string()),
        }
    }
}

/// At most `MAX_OUTPUT_BYTES` of a replica's output.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Output {
    /// Says what is missing before `text`.
    pub gap: Option<&'static str>,
    pub text: LogText,
    pub position: Vec<u8>,
}

pub const MAX_OUTPUT_BYTES: usize = 256 << 10;

/// How a launcher tells that a replica may have changed.
#[derive(Default)]
pub struct News {
    pub attempts: Bells<AttemptId>,
    /// Replicas with news that nobody listened for. They may be left over.
    pub strays: Inbox<Handle>,
}

impl News {
    pub fn tell(&self, replica: Handle) {
        if !self.attempts.ring(&replica.attempt) {
            self.strays.add(replica);
        }
    }
}
