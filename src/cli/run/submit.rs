//! Builds a spec from a file and flags and submits it exactly once, for `yard run` and the `start` commands.

use std::{io::IsTerminal, path::PathBuf, time::Duration};

use tokio::signal::unix::{Signal, SignalKind, signal};
use tonic::{Response, Status};

use super::{code_upload, git_version::find_git_version};
use crate::{
    cli::{
        ApiClient, CliError, GlobalFlags, Result,
        client::{is_connect_error, is_retryable},
        input::{draft::MessageDraft, task_filter::parse_key_and_value},
        output::print,
        tasks::explain,
    },
    domain::base::{time::backoff, yaml::resolve_relative_to_file},
    proto::{ExplainTaskRequest, Mount, Reason, Task, TaskKind, TaskSpec, Wait},
};

/// The most times that a submission is sent while it is unknown whether the server received it.
const MAX_SUBMIT_TRIES: u32 = 8;
/// How long `--detach` waits for the server to say whether the task could ever start.
const CANNOT_START_CHECK_TIMEOUT: Duration = Duration::from_secs(2);

/// What a call of the server returns.
pub type RpcReply<R> = std::result::Result<Response<R>, Status>;

/// The flags that describe a task and say how to submit it.
#[derive(clap::Args)]
pub struct SpecFlags {
    /// A spec file in YAML or JSON that describes the task; - reads standard input
    file: Option<PathBuf>,
    /// Catches a program's arguments when the `--` was left out, so that the error can say so
    #[arg(hide = true)]
    stray: Vec<String>,
    /// Print the task's id and return at once, without waiting for the task
    #[arg(short, long)]
    pub detach: bool,
    /// Submit nothing. Print the files to upload, the spec as the server would run it, and what the task would wait for
    #[arg(long)]
    pub dry_run: bool,
    /// A name for the task
    #[arg(long)]
    name: Option<String>,
    /// The virtual cluster (a team's share of the cluster) to run in [default: your only virtual cluster, or else
    /// `default`]
    #[arg(long)]
    vc: Option<String>,
    /// A template that fills in the fields which you do not set; see `yard template list`
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
    /// The container image to run
    #[arg(long)]
    image: Option<String>,
    /// How many GPUs the task needs
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    gpus: Option<String>,
    /// How many CPU cores to reserve, such as 4 or 0.5
    #[arg(long, value_name = "N", allow_hyphen_values = true, alias = "cpus")]
    cpu: Option<String>,
    /// How much memory to reserve, such as 16Gi. This is also the task's memory limit
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    memory: Option<String>,
    /// Run the job as this many PyTorch nodes, each with the resources that the other flags ask for
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    nodes: Option<String>,
    /// How long the task may run, such as 90m or 2d
    #[arg(long, value_name = "DURATION")]
    time: Option<String>,
    /// Set an environment variable
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_key_and_value)]
    env: Vec<(String, String)>,
    /// Add a label, by which `yard list` and `yard kill` can select the task
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = parse_key_and_value)]
    label: Vec<(String, String)>,
    /// Mount one of the virtual cluster's storages, written as STORAGE[/FOLDER][:PATH][:ro]
    #[arg(long, value_name = "STORAGE:PATH", value_parser = parse_mount)]
    mount: Vec<Mount>,
    /// The task's priority in the queue; a larger number starts sooner [default: 100]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    priority: Option<String>,
    /// Run on idle resources, outside the quota and without approval. The task is stopped when others need them
    #[arg(long)]
    preemptible: bool,
    /// The folder of TensorBoard's event files. A job that has one gets its own TensorBoard
    #[arg(long, value_name = "PATH")]
    log_dir: Option<String>,
    /// A folder to upload; the task starts in a copy of it. Files that git ignores or .yardignore names are left out
    #[arg(long, value_name = "DIR")]
    code: Option<String>,
    /// Start only after this job or sweep has succeeded. Write ID:failed to wait for its failure, or ID:ended for any
    /// end
    #[arg(long, value_name = "ID")]
    after: Vec<String>,
    /// Wait for this job or sweep to succeed, and read its folder at $YARD_INPUT_NAME
    #[arg(long, value_name = "NAME=ID", value_parser = parse_key_and_value)]
    input: Vec<(String, String)>,
    /// Make this task a child of another task of yours, so that killing the parent kills this task too
    #[arg(long, value_name = "ID")]
    parent: Option<String>,
    /// Set any field of the spec, such as resources.gpu_type=a100 or env.LR=0.1
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Make the command safe to repeat: a second run with the same ID and spec finds the same task
    #[arg(long, value_name = "ID")]
    request_id: Option<String>,
    /// The program to run and its arguments, in place of the spec file's command. `shell start` passes them to ssh
    #[arg(last = true, value_name = "ARGV")]
    pub argv: Vec<String>,
}

/// Parses the value of `--mount`, which is `STORAGE[/FOLDER][:PATH][:ro]`. The server validates the parts.
fn parse_mount(text: &str) -> std::result::Result<Mount, std::convert::Infallible> {
    let (text, read_only) = match text.strip_suffix(":ro") {
        Some(rest) => (rest, Some(true)),
        None => (text.trim_end_matches(":rw"), None),
    };
    let split = |text: &str, separator: char| match text.split_once(separator) {
        Some((before, after)) => (before.to_owned(), Some(after.to_owned())),
        None => (text.to_owned(), None),
    };
    let (source, path) = split(text, ':');
    let (storage, sub_path) = split(&source, '/');
    Ok(Mount { storage: Some(storage), path, sub_path, read_only })
}

/// Whether the spec defines its replicas by another framework than PyTorch, or by the counts of its roles.
fn has_replicas_without_pytorch(spec: &TaskSpec) -> bool {
    spec.pytorch.is_none() && (spec.framework_name().is_some() || spec.roles.values().any(|role| role.count.is_some()))
}

impl SpecFlags {
    /// Reads the spec file and applies the flags over it. The caller must validate the result.
    pub fn build_draft(&self, kind: TaskKind) -> Result<MessageDraft> {
        self.build_draft_over(kind, None)
    }

    /// Works as `build_draft` does, for a spec that the server will lay over the spec `base`.
    pub fn build_draft_over(&self, kind: TaskKind, base: Option<&TaskSpec>) -> Result<MessageDraft> {
        if !self.stray.is_empty() {
            return Err(CliError::Message(
                "give one spec file, or put -- before a program: yard run -- python train.py".into(),
            ));
        }

        let mut draft: MessageDraft = match &self.file {
            Some(path) => MessageDraft::from_file(path, ". Give a spec file, or a program after --")?,
            None => MessageDraft::default(),
        };
        if let Some(file) = &self.file
            && let Some(folder) = &mut draft.message.code
            && !code_upload::is_code_id(folder)
        {
            *folder =
                resolve_relative_to_file(file, folder.as_ref(), std::env::home_dir()).to_string_lossy().into_owned();
        }

        draft.apply_assignments(&self.set)?;
        for (map, entries) in [("env", &self.env), ("labels", &self.label), ("inputs", &self.input)] {
            entries.iter().try_for_each(|(key, value)| draft.set_field(&format!("{map}.{key}"), value))?;
        }
        self.check_variables_are_not_parameters(&draft.message)?;
        if self.nodes.is_some() && [Some(&draft.message), base].into_iter().flatten().any(has_replicas_without_pytorch)
        {
            return Err(CliError::Message(
                "--nodes sets pytorch.nodes, but this job has another kind of replicas; change their count with --set"
                    .into(),
            ));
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
            ("pytorch.nodes", &self.nodes),
            ("max_run_time", &self.time),
            ("priority", &self.priority),
            ("log_dir", &self.log_dir),
            ("parent", &self.parent),
            ("code", &self.code),
            ("preemptible", &self.preemptible.then(|| "true".into())),
        ])?;

        for mount in &self.mount {
            // A `--mount` replaces an earlier mount at the same path. If neither mount has a path, it replaces an
            // earlier mount of the same storage.
            let is_replaced =
                |other: &Mount| other.path == mount.path && (mount.path.is_some() || other.storage == mount.storage);
            draft.message.mounts.retain(|other| !is_replaced(other));
            draft.message.mounts.push(mount.clone());
        }
        if !self.argv.is_empty() && kind != TaskKind::Shell {
            // A spec file with `args` needs its image's entrypoint, whichever program it runs.
            let spec = &mut draft.message;
            let program = if spec.args.is_empty() { &mut spec.command } else { &mut spec.args };
            program.clone_from(&self.argv);
            draft.message.script = None;
        }
        Ok(draft)
    }

    /// Refuses a flag that sets a variable whose values the sweep gives, because the flag would have no effect.
    fn check_variables_are_not_parameters(&self, spec: &TaskSpec) -> Result<()> {
        let assigned = self.set.iter().filter_map(|text| text.split_once('=')?.0.strip_prefix("env."));
        for name in assigned.chain(self.env.iter().map(|(name, _)| name.as_str())) {
            let problem = if spec.matrix.contains_key(name) {
                format!("the matrix gives {name} its values; set matrix.{name} instead, as a list such as [0.5]")
            } else if spec.search.as_ref().is_some_and(|search| search.parameters.contains_key(name)) {
                format!("the search draws {name}; set search.parameters.{name} instead, such as to {{choice: [0.5]}}")
            } else if spec.parameter_sets.iter().any(|set| set.fields.contains_key(name)) {
                format!("parameter_sets gives {name} its values; change them there")
            } else {
                continue;
            };
            return Err(CliError::Message(print::sanitize_for_terminal(&format!("env.{name}: {problem}"))));
        }
        Ok(())
    }

    /// Uploads the spec's code folder if it has one, then submits the spec, and tries again after a retryable failure.
    ///
    /// `submit` takes the spec, the request id, and whether only to validate. Every try has the same request id, which
    /// makes it safe to repeat a call whose reply was lost.
    pub async fn submit_with_retries<R>(
        &self,
        client: &ApiClient,
        draft: &MessageDraft,
        submit: impl AsyncFn(Option<TaskSpec>, String, bool) -> RpcReply<R>,
    ) -> Result<R> {
        let request_id = self.request_id.clone().unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
        let mut spec = draft.message.clone();
        if let Some(folder) = spec.code.as_mut().filter(|code| !code_upload::is_code_id(code)) {
            spec.git = find_git_version(folder.as_ref());
            *folder = code_upload::upload_folders(client, &[PathBuf::from(&folder)], self.dry_run).await?;
        }

        let spec_path = if spec.sweep_field().is_none() { "spec" } else { "specs[0]" };
        let mut tries = 0;
        loop {
            tries += 1;
            let status = match submit(Some(spec.clone()), request_id.clone(), self.dry_run).await {
                Ok(reply) => return Ok(reply.into_inner()),
                Err(status) => status,
            };
            if let Some(error) = draft.field_error_from_status(spec_path, &status) {
                return Err(error);
            }
            let never_reached_server = tries == 1 && is_connect_error(&status);
            if !is_retryable(&status) || never_reached_server {
                return Err(client.rpc_error(status));
            }
            if tries == MAX_SUBMIT_TRIES {
                print::stderr_line(format_args!(
                    "The task may have been submitted. To retry without a duplicate, add --request-id {request_id}"
                ));
                return Err(client.rpc_error(status));
            }
            tokio::time::sleep(backoff(Duration::from_millis(100), Duration::from_secs(3), tries)).await;
        }
    }

    /// Prints the result of `--dry-run` or `--detach`. Returns whether either was given, in which case the command is
    /// done.
    pub async fn print_if_dry_run_or_detached(
        &self,
        client: &ApiClient,
        global_flags: &GlobalFlags,
        reply: &impl prost::Name,
        task: &Task,
    ) -> Result<bool> {
        match (self.dry_run, self.detach) {
            (false, false) => return Ok(false),
            _ if global_flags.is_json() => print::pretty_json(reply)?,
            (true, _) => print::stdout_line(print::format_yaml(&*task.spec.clone().unwrap_or_default())?)?,
            (_, true) => print::stdout_line(&task.id)?,
        }

        task.notices.iter().for_each(|notice| print::stderr_line(print::sanitize_for_terminal(notice)));
        if let Some(explanation) = &task.explanation
            && !global_flags.is_json()
        {
            print::stderr_line(explain::format_explanation(explanation));
        }

        // The task is already submitted, so a failed or slow check is not an error.
        if !self.dry_run
            && let Ok(Some(reason)) =
                tokio::time::timeout(CANNOT_START_CHECK_TIMEOUT, cannot_start_reason(client, task)).await
        {
            print::stderr_line(format_args!(
                "warning: the task cannot start as things stand. {}",
                print::sanitize_for_terminal(&reason)
            ));
        }
        Ok(true)
    }
}

/// Returns why a new task could not start even if nothing else ran. Returns `None` if it could, or if a call fails.
///
/// A sweep is passed as a task whose `id` equals its `sweep_id`. The sweep's newest job is then checked on behalf of
/// all its jobs.
async fn cannot_start_reason(client: &ApiClient, task: &Task) -> Option<String> {
    let is_sweep = task.sweep_id == task.id;
    let id = if is_sweep { client.newest_job_of_sweep(&task.id).await.ok()??.id } else { task.id.clone() };
    let request = ExplainTaskRequest { id: id.clone() };
    let explanation = client.tasks().explain_task(request).await.ok()?.into_inner().explanation?;
    if explanation.wait() == Wait::Change {
        return Some(explanation.summary);
    }
    // Kubernetes may have refused the task's pod already.
    let task = client.get_task(&id).await.ok()?;
    (task.reason() == Reason::ApiRefused).then_some(task.message)
}

/// Listens for the signals that interrupt a command: SIGINT (Ctrl-C), SIGTERM, and SIGHUP (a closed terminal).
pub struct InterruptSignals(Vec<Signal>);

impl InterruptSignals {
    pub fn listen() -> std::io::Result<Self> {
        // SIGHUP is handled only if stderr is a terminal. `nohup` redirects stderr and makes the process ignore SIGHUP,
        // and installing a handler would stop the signal from being ignored.
        let hangup = std::io::stderr().is_terminal().then(SignalKind::hangup);
        let kinds = [SignalKind::interrupt(), SignalKind::terminate()].into_iter().chain(hangup);
        kinds.map(signal).collect::<std::io::Result<_>>().map(Self)
    }

    pub async fn wait_for_signal(&mut self) {
        futures::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}
