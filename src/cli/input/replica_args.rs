//! Defines the arguments with which `yard exec`, `yard forward` and `yard ssh` name a task's replica.

use crate::cli::GlobalFlags;

/// The arguments that identify one replica of a task.
#[derive(clap::Args)]
pub struct ReplicaArgs {
    /// The task's name, its id, or the id's first four or more characters
    pub id: String,
    /// The replica (one pod or process of the task) to connect to, such as main-0 [default: the first]
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    pub replica: String,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}
