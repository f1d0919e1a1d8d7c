//! What `run` and `start` share: the flags that make a spec, and submitting it exactly once.

use std::{io::IsTerminal, path::PathBuf, time::Duration};

use tokio::signal::unix::{Signal, SignalKind, signal};
use tonic::{Response, Status};

use super::code_upload;
use crate::{
    cli::{
        ApiClient, CliError, GlobalFlags, Result,
        client::{is_connect_error, is_retryable},
        input::draft::MessageDraft,
        output::print,
        tasks::explain,
    },
    domain::base::{time::backoff, yaml::resolve_relative_to_file},
    proto::{ExplainTaskRequest, ListTasksRequest, Mount, Task, TaskFilter, TaskKind, TaskSpec, Wait},
};

/// How often a submit whose fate is unknown is repeated.
const MAX_SUBMIT_TRIES: u32 = 8;
/// How long `--detach` waits to learn whether the task could ever start.
const CANNOT_START_CHECK_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct SpecFlags {
    /// A spec file in YAML or JSON; - reads standard input
    file: Option<PathBuf>,
    /// Catches a program's arguments when the `--` was left out.
    #[arg(hide = true)]
    stray: Vec<String>,
    /// Print its id and return at once
    #[arg(short, long)]
    pub detach: bool,
    /// Print the spec as the server would run it and what it would wait for, and submit nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Its name
    #[arg(long)]
    name: Option<String>,
    /// The virtual cluster to run in [default: your only one, or else `default`]
    #[arg(long)]
    vc: Option<String>,
    /// A template to start from
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
    /// The container image
    #[arg(long)]
    image: Option<String>,
    /// How many GPUs it needs
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    gpus: Option<String>,
    /// How many cores to reserve, such as 4 or 0.5
    #[arg(long, value_name = "N", allow_hyphen_values = true, alias = "cpus")]
    cpu: Option<String>,
    /// How much memory to reserve and allow, such as 16Gi
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    memory: Option<String>,
    /// Mount a storage of the virtual cluster: STORAGE[/FOLDER][:PATH][:ro]
    #[arg(long, value_name = "STORAGE:PATH", value_parser = parse_mount)]
    mount: Vec<Mount>,
    /// Larger starts sooner [default: 100]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    priority: Option<String>,
    /// Run on idle resources, outside the quota and without approval, until they are needed
    #[arg(long)]
    preemptible: bool,
    /// Where TensorBoard's event files are; a job then gets a TensorBoard
    #[arg(long, value_name = "PATH")]
    log_dir: Option<String>,
    /// A folder to upload, without what git ignores and .yardignore names; it starts in a copy
    #[arg(long, value_name = "DIR")]
    code: Option<String>,
    /// Wait until a job or a sweep has succeeded; with ID:ended, until it has ended in any way
    #[arg(long, value_name = "ID")]
    after: Vec<String>,
    /// A task of yours that it is killed with
    #[arg(long, value_name = "ID")]
    parent: Option<String>,
    /// Set any field of the spec, such as resources.gpu_type=a100 or env.LR=0.1
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Running again with the same ID and spec finds the same task instead of making another
    #[arg(long, value_name = "ID")]
    request_id: Option<String>,
    /// The program and its arguments, in place of the file's. `shell start` passes them to ssh
    #[arg(last = true, value_name = "ARGV")]
    pub argv: Vec<String>,
}

fn parse_mount(text: &str) -> std::result::Result<Mount, std::convert::Infallible> {
    let (text, read_only) =
        text.strip_suffix(":ro").map_or((text.trim_end_matches(":rw"), None), |rest| (rest, Some(true)));
    let split =
        |text: &str, mark| text.split_once(mark).map_or((text.to_owned(), None), |(a, b)| (a.into(), Some(b.into())));
    let (source, path) = split(text, ':');
    let (storage, sub_path) = split(&source, '/');
    Ok(Mount { storage: Some(storage), path, sub_path, read_only })
}

impl SpecFlags {
    /// It has not been checked.
    pub fn build_draft(&self, kind: TaskKind) -> Result<MessageDraft> {
        if !self.stray.is_empty() {
            return Err(CliError::Message(
                "give one spec file, or put -- before a program: yard run -- python train.py".into(),
            ));
        }
        let open = |path| MessageDraft::from_file(path, ". Give a spec file, or a program after --");
        let mut draft: MessageDraft = self.file.as_deref().map_or_else(|| Ok(MessageDraft::default()), open)?;
        if let (Some(folder), Some(file)) =
            (draft.message.code.as_mut().filter(|code| !code_upload::is_code_id(code)), &self.file)
        {
            *folder =
                resolve_relative_to_file(file, folder.as_ref(), std::env::home_dir()).to_string_lossy().into_owned();
        }
        draft.apply_assignments(&self.set)?;
        let mut set_variables = self.set.iter().filter_map(|text| text.split_once('=')?.0.strip_prefix("env."));
        if let Some(name) = set_variables.find(|name| draft.message.matrix.contains_key(*name)) {
            let problem =
                format!("the matrix gives {name} its values; set matrix.{name} instead, as a list such as [0.5]");
            return Err(CliError::Message(print::sanitize_for_terminal(&format!("env.{name}: {problem}"))));
        }
        draft.message.after.extend(self.after.clone());
        draft.apply_flags([
            ("name", &self.name),
            ("virtual_cluster", &self.vc),
            ("template", &self.template),
            ("image", &self.image),
            ("resources.gpus", &self.gpus),
            ("resources.cpu", &self.cpu),
            ("resources.memory", &self.memory),
            ("priority", &self.priority),
            ("log_dir", &self.log_dir),
            ("parent", &self.parent),
            ("code", &self.code),
            ("preemptible", &self.preemptible.then(|| "true".into())),
        ])?;
        for mount in &self.mount {
            draft
                .message
                .mounts
                .retain(|other| other.path != mount.path || (mount.path.is_none() && other.storage != mount.storage));
            draft.message.mounts.push(mount.clone());
        }
        if !self.argv.is_empty() && kind != TaskKind::Shell {
            (draft.message.command, draft.message.script) = (self.argv.clone(), None);
        }
        Ok(draft)
    }

    /// `call` takes the spec, the request id, and whether only to validate. That id makes it safe to repeat a call
    /// whose reply was lost.
    pub async fn submit_with_retries<R>(
        &self,
        client: &ApiClient,
        draft: &MessageDraft,
        call: impl AsyncFn(Option<TaskSpec>, String, bool) -> std::result::Result<Response<R>, Status>,
    ) -> Result<R> {
        let request_id = self.request_id.clone().unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
        let (mut spec, mut tries) = (draft.message.clone(), 0);
        if let Some(folder) = spec.code.as_mut().filter(|code| !code_upload::is_code_id(code)) {
            *folder = code_upload::upload_folder(client, folder.as_ref(), self.dry_run).await?;
        }
        loop {
            tries += 1;
            let status = match call(Some(spec.clone()), request_id.clone(), self.dry_run).await {
                Ok(reply) => return Ok(reply.into_inner()),
                Err(status) => status,
            };
            if let Some(complaint) =
                draft.field_error_from_status(if spec.matrix.is_empty() { "spec" } else { "specs[0]" }, &status)
            {
                return Err(complaint);
            } else if !is_retryable(&status) || (tries == 1 && is_connect_error(&status)) {
                return Err(client.rpc_error(status));
            } else if tries == MAX_SUBMIT_TRIES {
                print::stderr_line(format_args!(
                    "The task may have been submitted. To be sure of exactly one, add --request-id {request_id}"
                ));
                return Err(client.rpc_error(status));
            }
            tokio::time::sleep(backoff(Duration::from_millis(100), Duration::from_secs(3), tries)).await;
        }
    }

    /// Prints the reply if that is all that was asked for, and returns whether it is.
    pub async fn print_if_dry_run_or_detached(
        &self,
        client: &ApiClient,
        common: &GlobalFlags,
        reply: &impl prost::Name,
        task: &Task,
    ) -> Result<bool> {
        match (self.dry_run, self.detach) {
            (false, false) => return Ok(false),
            _ if common.is_json() => print::pretty_json(reply)?,
            (true, _) => print::stdout_line(print::format_yaml(&task.spec.clone().unwrap_or_default())?)?,
            (_, true) => print::stdout_line(&task.id)?,
        }
        task.notices.iter().for_each(|notice| print::stderr_line(print::sanitize_for_terminal(notice)));
        task.explanation
            .iter()
            .filter(|_| !common.is_json())
            .for_each(|it| print::stderr_line(explain::format_explanation(it)));
        if !self.dry_run {
            // The task is submitted, whatever becomes of this question.
            if let Ok(Some(why)) =
                tokio::time::timeout(CANNOT_START_CHECK_TIMEOUT, cannot_start_reason(client, task)).await
            {
                print::stderr_line(format_args!(
                    "warning: it cannot start as things stand. {}",
                    print::sanitize_for_terminal(&why)
                ));
            }
        }
        Ok(true)
    }
}

/// Why a new task could not start even if nothing else ran. For a sweep, its last job stands for the others.
async fn cannot_start_reason(client: &ApiClient, task: &Task) -> Option<String> {
    let mut id = task.id.clone();
    if task.sweep_id == id {
        let filter = Some(TaskFilter { sweep_id: id, ..TaskFilter::default() });
        let request = ListTasksRequest { filter, page_size: 1, ..ListTasksRequest::default() };
        id = client.tasks().list_tasks(request).await.ok()?.into_inner().tasks.pop()?.id;
    }
    let explanation = client.tasks().explain_task(ExplainTaskRequest { id }).await.ok()?.into_inner().explanation?;
    (explanation.wait() == Wait::Change).then_some(explanation.summary)
}

/// Ctrl-C, a closed terminal, or a polite kill.
pub struct InterruptSignals(Vec<Signal>);

impl InterruptSignals {
    pub fn listen() -> std::io::Result<Self> {
        // `nohup` takes the terminal away and ignores hang-ups; a handler would undo that.
        let hangup = std::io::stderr().is_terminal().then(SignalKind::hangup);
        let kinds = [SignalKind::interrupt(), SignalKind::terminate()].into_iter().chain(hangup);
        kinds.map(signal).collect::<std::io::Result<_>>().map(Self)
    }

    pub async fn wait_for_signal(&mut self) {
        futures::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}
