//! This folder holds the distributed training frameworks, one module each. A framework decides which roles a job
//! has, and which environment variables tell each replica how to find the others. It may also have scripts that start
//! its daemons before the job's program.
//!
//! To add a framework:
//!
//! 1. In `proto/marshalyard/v1/spec.proto`, add a message with its settings, and a field of that type to `TaskSpec`.
//! 2. Add a file to this folder that implements [`Framework`]. `jax.rs` is the smallest example.
//! 3. In this file, declare the module and add the framework to [`FRAMEWORKS`].
//!
//! Validation, scheduling and the replicas' environment variables all find the framework through that list.

mod jax;
mod mpi;
mod pytorch;
mod ray;
pub(super) mod tensorflow;

use std::fmt;

use crate::{
    domain::{Error, Result},
    proto::TaskSpec,
};

/// Every framework, in the order in which messages name them.
const FRAMEWORKS: &[&dyn Framework] = &[&tensorflow::Tensorflow, &pytorch::Pytorch, &jax::Jax, &mpi::Mpi, &ray::Ray];

/// The rules of one distributed training framework.
pub trait Framework {
    /// Returns the name of the `TaskSpec` field that holds the framework's settings.
    fn field_name(&self) -> &'static str;

    /// Whether `spec` sets the framework's field.
    fn is_set(&self, spec: &TaskSpec) -> bool;

    /// Overwrites the framework's field in `target` with the same field of `source`, even if `source` leaves it unset.
    fn copy_settings(&self, source: &TaskSpec, target: &mut TaskSpec);

    /// Checks the framework's settings, and returns each of its roles with its number of replicas, in rank order.
    fn role_counts(&self, spec: &TaskSpec) -> Result<Vec<(&'static str, i32)>>;

    /// Refuses a job that has more replicas in all than the framework can take.
    fn check_total_replicas(&self, _total: usize) -> Result<(), String> {
        Ok(())
    }

    /// Whether a job's work is done once its first replica, the chief, has finished, even if other replicas still run.
    fn ends_with_chief(&self) -> bool {
        false
    }

    /// How the framework's daemons are started, or `None` if every replica simply runs the job's program.
    fn launch(&self) -> Option<&'static FrameworkLaunch> {
        None
    }

    /// Returns what the replicas run for the spec's `command`.
    fn complete_command(&self, command: Vec<String>) -> Vec<String> {
        command
    }

    /// Returns the environment variables for the replica at `group.rank`.
    fn variables(&self, spec: &TaskSpec, group: &PeerGroup) -> FrameworkVariables;
}

/// How the replicas start a framework that has daemons. Only the first replica runs the job's program.
#[derive(Debug)]
pub struct FrameworkLaunch {
    /// The program that the image must have.
    pub executable: &'static str,
    /// The framework's name in messages.
    pub title: &'static str,
    /// The variable that holds the secret with which the replicas of one attempt recognise each other.
    pub token_variable: &'static str,
    pub first_replica: LaunchScript,
    pub other_replicas: LaunchScript,
}

/// A shell script that a replica runs in place of the job's program.
///
/// `$0` is a program that runs standard commands, as in `"$0" sleep 1`: the busybox in a pod, and `env` otherwise. The
/// arguments are a folder that the script may write to, the text of `helper`, and the job's command.
#[derive(Debug, Clone, Copy)]
pub struct LaunchScript {
    pub text: &'static str,
    /// A second script, which the first one has other programs run.
    pub helper: &'static str,
}

impl LaunchScript {
    /// Returns the command line that runs this script for `command`. `shorten` may remove the scripts' comments.
    pub fn wrap_command(
        self,
        command_runner: &str,
        folder: &str,
        shorten: fn(&str) -> String,
        command: Vec<String>,
    ) -> Vec<String> {
        let wrapper = [command_runner, "sh", "-c", &shorten(self.text), command_runner, folder, &shorten(self.helper)];
        wrapper.into_iter().map(str::to_owned).chain(command).collect()
    }
}

/// The names and values of environment variables.
pub type FrameworkVariables = Vec<(&'static str, String)>;

/// The replicas of an attempt, as seen by the one replica whose variables are being made.
pub struct PeerGroup<'a> {
    /// All replicas, in rank order.
    pub replicas: &'a [PeerReplica],
    /// The replicas' addresses, in rank order.
    pub addresses: &'a [PeerAddress],
    /// The rank of the replica that gets the variables. It is a valid index into both lists.
    pub rank: usize,
}

/// What a framework knows about a replica, apart from its address.
pub struct PeerReplica {
    pub role: String,
    /// The replica's index within its role.
    pub index: i32,
    pub gpus: u64,
    pub cpu_millis: u64,
}

/// The address at which the other replicas of an attempt reach a replica.
#[derive(Debug, Clone, PartialEq)]
pub struct PeerAddress {
    pub host: String,
    pub port: u16,
}

impl fmt::Display for PeerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

impl TaskSpec {
    /// Returns the frameworks whose fields this spec sets. A valid spec sets at most one.
    pub fn frameworks(&self) -> impl Iterator<Item = &'static dyn Framework> {
        FRAMEWORKS.iter().copied().filter(|framework| framework.is_set(self))
    }

    /// Returns the field name of this spec's framework, such as `pytorch`, if the spec has a framework.
    pub fn framework_name(&self) -> Option<&'static str> {
        self.frameworks().next().map(|framework| framework.field_name())
    }

    /// Whether the job's work is done once its first replica, the chief, has finished, even if others still run.
    pub fn ends_with_its_chief(&self) -> bool {
        self.frameworks().any(|framework| framework.ends_with_chief())
    }

    /// How the daemons of this spec's framework are started, if it has any.
    pub fn framework_launch(&self) -> Option<&'static FrameworkLaunch> {
        self.frameworks().find_map(|framework| framework.launch())
    }

    /// Overwrites the field of every framework with the same field of `source`.
    pub fn copy_frameworks_from(&mut self, source: &Self) {
        for framework in FRAMEWORKS {
            framework.copy_settings(source, self);
        }
    }

    /// Unsets the field of every framework.
    pub fn clear_frameworks(&mut self) {
        self.copy_frameworks_from(&Self::default());
    }

    pub(super) fn check_at_most_one_framework(&self) -> Result<()> {
        let Some(second) = self.frameworks().nth(1) else { return Ok(()) };
        let mut names = Vec::from_iter(FRAMEWORKS.iter().map(|framework| format!("`{}`", framework.field_name())));
        let last_name = names.pop().unwrap_or_default();
        Err(Error::invalid(second.field_name(), format!("give only one of {} and {last_name}", names.join(", "))))
    }
}
