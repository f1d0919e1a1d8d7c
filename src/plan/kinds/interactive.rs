//! This module plans the program of a notebook, a TensorBoard or a shell. Each is one replica that runs until it is
//! stopped.

use crate::{
    domain::artifacts::log_folders::source_mount_path,
    plan::{AttemptPlan, ReplicaProgram, TensorboardLink},
    proto::{LogFolder, TaskKind, TaskSpec},
};

/// The variable from which Jupyter reads its token. The launcher sets the variable, so that the token is not in the
/// replica's stored pod or process definition.
pub const JUPYTER_TOKEN_VARIABLE: &str = "JUPYTER_TOKEN";
/// The folder that holds a TensorBoard's links to its log folders, relative to the TensorBoard's working directory.
pub const TENSORBOARD_RUNS_DIR: &str = "runs";

const JUPYTER_FLAGS: [&str; 5] = [
    "--no-browser",
    "--allow-root",
    "--ServerApp.base_url=/",
    "--ServerApp.port_retries=0",
    // Requests come through the server's HTTP gateway and keep its host name, which Jupyter would otherwise refuse.
    "--ServerApp.allow_remote_access=True",
];

/// Returns the program of a notebook, a TensorBoard or a shell, without the flags that say where to listen.
pub fn interactive_program(kind: TaskKind, spec: &TaskSpec, folders: &[LogFolder]) -> ReplicaProgram {
    let Some(program) = kind.http_program() else { return ReplicaProgram::SleepUntilStopped };
    let mut command = if spec.command.is_empty() { vec![program.executable.to_owned()] } else { spec.command.clone() };
    if kind == TaskKind::Notebook {
        command.extend(JUPYTER_FLAGS.map(str::to_owned));
    } else {
        command.push(logdir_flag(folders));
    }
    ReplicaProgram::Command(command)
}

/// Returns the flag that tells TensorBoard what to read.
///
/// TensorBoard shows a mounted folder under the name of its symlink in [`TENSORBOARD_RUNS_DIR`], so any name works.
/// Only URLs need the comma-separated list that `--logdir_spec` takes, and that list cannot hold a URL with a comma.
fn logdir_flag(folders: &[LogFolder]) -> String {
    let (urls, linked): (Vec<_>, Vec<_>) = folders.iter().partition(|folder| !folder.url.is_empty());
    match urls.as_slice() {
        [] => format!("--logdir={TENSORBOARD_RUNS_DIR}"),
        [only] if only.url.contains(',') => format!("--logdir={}", only.url),
        _ => {
            let mut entries = Vec::from_iter(urls.iter().map(|folder| format!("{}:{}", folder.name, folder.url)));
            if !linked.is_empty() {
                entries.push(TENSORBOARD_RUNS_DIR.into());
            }
            format!("--logdir_spec={}", entries.join(","))
        }
    }
}

/// Returns a link for each log folder that is mounted, which is each folder that is not a URL.
pub fn tensorboard_links(folders: &[LogFolder]) -> Vec<TensorboardLink> {
    let linked = folders.iter().enumerate().filter(|(_, folder)| folder.url.is_empty());
    linked
        .map(|(index, folder)| TensorboardLink { name: folder.name.clone(), target: source_mount_path(index) })
        .collect()
}

impl AttemptPlan {
    /// Returns the flags that make JupyterLab or TensorBoard listen on `port`. Other kinds of task get no flags.
    pub fn listening_flags(&self, only_loopback: bool, port: u16) -> Vec<String> {
        let address = match (self.kind, only_loopback) {
            (TaskKind::Notebook, true) => "--ip=127.0.0.1",
            (TaskKind::Notebook, false) => "--ip=*",
            (TaskKind::Tensorboard, true) => "--host=127.0.0.1",
            (TaskKind::Tensorboard, false) => "--bind_all",
            _ => return Vec::new(),
        };
        vec![address.to_owned(), format!("--port={port}")]
    }

    /// Yields the ports to try on a network that is shared with other tasks.
    ///
    /// The ports are 20000 to 29999, below the ranges that Kubernetes and Linux hand out, and the first port depends
    /// on the task and the attempt.
    pub fn candidate_host_ports(&self) -> impl Iterator<Item = u16> + use<> {
        let first = (self.attempt.task.0.as_u128() >> 96) + self.attempt.number.unsigned_abs() as u128;
        (first..first + 10_000).map(|number| 20_000 + (number % 10_000) as u16)
    }
}
