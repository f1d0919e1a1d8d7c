//! The client's commands. They speak only gRPC.

mod client;
mod draft;
mod failure;
mod follow;
mod inspect;
mod manage;
mod print;
mod run;
mod spec_file;
mod watch;

use std::{path::Path, process::ExitCode};

pub use client::Endpoint;
use client::{Client, Connection};
pub use failure::{Failure, report};
pub use run::Run;

use self::manage::{Action, Ids};

type Result<T> = std::result::Result<T, Failure>;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a job: events go to stderr and its output to stdout, and its exit code becomes ours
    Run(Box<Run>),
    /// List tasks, newest first
    List(inspect::List),
    /// Show one task
    Get(inspect::Get),
    /// Print a task's output
    Logs(watch::Logs),
    /// Print the events of one task, or of all
    Events(watch::Events),
    /// Wait for tasks to end, and exit as the first that did not succeed
    Wait(Ids),
    /// End jobs for good
    Kill(Ids),
    /// Stop jobs until they are resumed
    Pause(Ids),
    /// Queue paused jobs again
    Resume(Ids),
    /// Delete ended tasks with their logs
    Delete(Ids),
}

/// `data_dir` is where a server on this machine keeps its files by default.
pub async fn execute(command: Command, data_dir: Option<&Path>) -> Result<ExitCode> {
    let connect = |connection: &Connection| Client::new(&connection.endpoint(data_dir));
    match command {
        Command::Run(run) => run.execute(run.draft()?, &run.connection.endpoint(data_dir)).await,
        Command::List(list) => list.execute(&connect(&list.connection)?).await,
        Command::Get(get) => get.execute(&connect(&get.connection)?).await,
        Command::Logs(logs) => logs.execute(&connect(&logs.connection)?).await,
        Command::Events(events) => events.execute(&connect(&events.connection)?).await,
        Command::Wait(ids) => ids.wait(&connect(&ids.connection)?).await,
        Command::Kill(ids) => ids.act(&connect(&ids.connection)?, Action::Kill).await,
        Command::Pause(ids) => ids.act(&connect(&ids.connection)?, Action::Pause).await,
        Command::Resume(ids) => ids.act(&connect(&ids.connection)?, Action::Resume).await,
        Command::Delete(ids) => ids.act(&connect(&ids.connection)?, Action::Delete).await,
    }
}
