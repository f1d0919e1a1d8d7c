//! A notebook, a TensorBoard or a shell: one replica that runs until it is stopped.

use crate::{
    domain::artifacts::log_folders::source_mount_path,
    plan::{AttemptPlan, ReplicaProgram, TensorboardLink},
    proto::{LogFolder, TaskKind, TaskSpec},
};

/// Jupyter reads its token there. The launcher sets it, since it is in no stored definition.
pub const JUPYTER_TOKEN_VARIABLE: &str = "JUPYTER_TOKEN";
/// The folder of a TensorBoard's links, in the one that it starts in.
pub const TENSORBOARD_RUNS_DIR: &str = "runs";

const JUPYTER_FLAGS: [&str; 5] = [
    "--no-browser",
    "--allow-root",
    "--ServerApp.base_url=/",
    "--ServerApp.port_retries=0",
    // Requests keep the gateway's host name.
    "--ServerApp.allow_remote_access=True",
];

pub fn interactive_program(kind: TaskKind, spec: &TaskSpec, folders: &[LogFolder]) -> ReplicaProgram {
    kind.http_program().map_or(ReplicaProgram::SleepUntilStopped, |service| {
        let command = if spec.command.is_empty() { vec![service.executable.to_owned()] } else { spec.command.clone() };
        let flags = if kind == TaskKind::Notebook {
            JUPYTER_FLAGS.map(str::to_owned).into()
        } else {
            vec![logdir_flag(folders)]
        };
        ReplicaProgram::Command([command, flags].concat())
    })
}

/// Folders are named by their links, which may have any name. Only URLs need the list that `--logdir_spec` takes.
fn logdir_flag(folders: &[LogFolder]) -> String {
    let (urls, linked): (Vec<_>, Vec<_>) = folders.iter().partition(|folder| !folder.url.is_empty());
    match urls.as_slice() {
        [] => format!("--logdir={TENSORBOARD_RUNS_DIR}"),
        [only] if only.url.contains(',') => format!("--logdir={}", only.url),
        _ => {
            let labelled = urls.iter().map(|folder| format!("{}:{}", folder.name, folder.url));
            format!(
                "--logdir_spec={}",
                Vec::from_iter(labelled.chain(linked.first().map(|_| TENSORBOARD_RUNS_DIR.into()))).join(",")
            )
        }
    }
}

pub fn tensorboard_links(folders: &[LogFolder]) -> Vec<TensorboardLink> {
    let linked = folders.iter().enumerate().filter(|(_, folder)| folder.url.is_empty());
    linked
        .map(|(index, folder)| TensorboardLink { name: folder.name.clone(), target: source_mount_path(index) })
        .collect()
}

impl AttemptPlan {
    /// What to add to the command of a kind that serves HTTP.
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

    /// Ports to try on a network that other tasks share, below those that Kubernetes and Linux hand out.
    pub fn candidate_host_ports(&self) -> impl Iterator<Item = u16> + use<> {
        let first = (self.attempt.task.0.as_u128() >> 96) + self.attempt.number.unsigned_abs() as u128;
        (first..first + 10_000).map(|number| 20_000 + (number % 10_000) as u16)
    }
}
