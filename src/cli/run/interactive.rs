//! Implements `yard notebook start`, `yard tensorboard start` and `yard shell start`.

use std::process::ExitCode;

use tonic::{Response, Status};

use super::submit::{InterruptSignals, SpecFlags};
use crate::{
    cli::{
        ApiClient, CliError, ExecutableSubcommand, GlobalFlags, Result,
        client::resumable_streams,
        connect::endpoints::open_or_print_link,
        error::INTERRUPTED_EXIT_CODE,
        input::draft::MessageDraft,
        output::{log_view::LogViewOptions, print, print::abbreviate_id},
        ssh::{OpenSshLogin, PassphraseFlag},
        tasks::logs::read_last_lines,
    },
    domain::base::path::is_url,
    proto::*,
};

/// How many lines from the end of a task's log are shown when the task ends before it is ready.
const FAILURE_LOG_TAIL_LINES: u32 = 20;

/// The flags that the three `start` commands share.
#[derive(clap::Args)]
pub struct StartFlags {
    #[command(flatten)]
    flags: SpecFlags,
    /// Stop the task after it has been unused for this long, such as 2h; 0 means never [default: the virtual cluster's
    /// setting; 30m for a TensorBoard]
    #[arg(long, value_name = "TIME")]
    idle_timeout: Option<String>,
}

/// The subcommands of `yard notebook`.
#[derive(clap::Subcommand)]
pub enum NotebookCommand {
    /// Start a JupyterLab notebook, wait until it is ready, and open it in your browser
    Start {
        #[command(flatten)]
        start: StartFlags,
        /// Print the link instead of opening a browser
        #[arg(long)]
        print: bool,
    },
}

/// The subcommands of `yard tensorboard`.
#[derive(clap::Subcommand)]
pub enum TensorboardCommand {
    /// Start a TensorBoard, wait until it is ready, and open it in your browser
    Start {
        /// Show the event files of this job, which must have a log_dir. Repeat the flag to compare jobs
        #[arg(long, value_name = "ID")]
        job: Vec<String>,
        /// Show the event files of the jobs of this sweep
        #[arg(long, value_name = "ID")]
        sweep: Vec<String>,
        /// Show the event files in a folder: STORAGE[/FOLDER], a path as a job would see it (such as /work/runs), or a
        /// URL
        #[arg(long)]
        path: Vec<String>,
        #[command(flatten)]
        start: StartFlags,
        /// Print the link instead of opening a browser
        #[arg(long)]
        print: bool,
    },
}

/// The subcommands of `yard shell`.
#[derive(clap::Subcommand)]
pub enum ShellCommand {
    /// Start a shell on the cluster, wait until it is ready, and log in with SSH
    Start {
        #[command(flatten)]
        start: StartFlags,
        /// Give the shell the image, environment, mounts, inputs, code and folder of this job of yours
        #[arg(long, value_name = "ID")]
        like: Option<String>,
        #[command(flatten)]
        passphrase: PassphraseFlag,
    },
}

/// What a `start` command does next, after it has submitted its task.
enum LaunchOutcome {
    /// The task with this id is ready to be opened.
    Ready(String),
    /// There is nothing to open, because of `--dry-run`, `--detach`, an interrupt or the task's end.
    Exit(ExitCode),
}

impl StartFlags {
    fn build_draft(&self, kind: TaskKind) -> Result<MessageDraft> {
        let mut draft = self.flags.build_draft(kind)?;
        draft.apply_flags([("idle_timeout", &self.idle_timeout)])?;
        draft.validate(kind)?;
        Ok(draft)
    }

    /// Submits the task with `submit`, and prints the task's events until the task is ready or has ended. `task_of`
    /// takes the task out of the server's reply.
    async fn launch_and_wait_until_ready<R: prost::Name + Clone>(
        &self,
        client: &ApiClient,
        global_flags: &GlobalFlags,
        draft: &MessageDraft,
        submit: impl AsyncFn(Option<TaskSpec>, String, bool) -> std::result::Result<Response<R>, Status>,
        task_of: fn(R) -> Option<Task>,
    ) -> Result<LaunchOutcome> {
        let reply = self.flags.submit_with_retries(client, draft, submit).await?;
        let task = task_of(reply.clone()).unwrap_or_default();
        if self.flags.print_if_dry_run_or_detached(client, global_flags, &reply, &task).await? {
            return Ok(LaunchOutcome::Exit(ExitCode::SUCCESS));
        }

        let mut interrupts = InterruptSignals::listen()?;
        let id = abbreviate_id(&task.id);
        // A repeated `--request-id` returns an existing task. Its earlier attempts (runs) may have been ready too, so
        // their events are not taken as readiness.
        let is_ready = |event: &Event| event.ready && event.attempt >= task.attempt_number();
        let last_event = tokio::select! {
            event = resumable_streams::wait_for_event(client, &task.id, is_ready, print::event_to_stderr) => event?,
            () = interrupts.wait_for_signal() => {
                print::stderr_line(format_args!(
                    "\nDetached; the task keeps running.\n  Come back: yard open {id}\n  Kill it:   yard kill {id}"
                ));
                return Ok(LaunchOutcome::Exit(INTERRUPTED_EXIT_CODE.into()));
            }
        };

        if !last_event.ready {
            tokio::select! {
                printed = print_log_tail(client, &task.id) => printed?,
                () = interrupts.wait_for_signal() => return Ok(LaunchOutcome::Exit(INTERRUPTED_EXIT_CODE.into())),
            }
        }
        print::event_to_stderr(&last_event);
        Ok(if last_event.ready { LaunchOutcome::Ready(task.id) } else { LaunchOutcome::Exit(ExitCode::FAILURE) })
    }
}

async fn print_log_tail(client: &ApiClient, id: &str) -> Result<()> {
    let request = StreamLogsRequest { task_id: id.to_owned(), ..Default::default() };
    let options =
        LogViewOptions { collapses_progress_bars: true, separates_attempts: true, ..LogViewOptions::default() };
    read_last_lines(client, request, options, FAILURE_LOG_TAIL_LINES).await?.into_iter().for_each(print::stderr_line);
    Ok(())
}

impl ExecutableSubcommand for NotebookCommand {
    async fn execute(self, client: &ApiClient, global_flags: &GlobalFlags) -> Result<ExitCode> {
        let Self::Start { start, print } = self;
        let submit = async |spec, request_id, validate_only| {
            client.notebooks().launch_notebook(LaunchNotebookRequest { spec, request_id, validate_only }).await
        };
        let draft = start.build_draft(TaskKind::Notebook)?;
        match start
            .launch_and_wait_until_ready(client, global_flags, &draft, submit, |reply| reply.notebook?.task)
            .await?
        {
            LaunchOutcome::Ready(id) => open_or_print_link(client, global_flags, id, String::new(), print).await,
            LaunchOutcome::Exit(code) => Ok(code),
        }
    }
}

/// Parses the value of `--path`: an absolute path, a URL, or `STORAGE[/FOLDER]`.
fn parse_log_source(path: String) -> LogSource {
    if path.starts_with('/') || is_url(&path) {
        return LogSource { path: Some(path), ..LogSource::default() };
    }
    let (storage, folder) = path.split_once('/').unwrap_or((&path, ""));
    LogSource { storage: Some(storage.into()), path: Some(folder.into()), ..LogSource::default() }
}

impl ExecutableSubcommand for TensorboardCommand {
    async fn execute(self, client: &ApiClient, global_flags: &GlobalFlags) -> Result<ExitCode> {
        let Self::Start { job, sweep, path, start, print } = self;
        let submit = async |spec, request_id, validate_only| {
            client.tensorboards().launch_tensorboard(LaunchTensorboardRequest { spec, request_id, validate_only }).await
        };
        let mut draft = start.build_draft(TaskKind::Tensorboard)?;
        let sources = &mut draft.message.tensorboard.get_or_insert_default().sources;
        sources.extend(job.into_iter().map(|id| LogSource { job: Some(id), ..LogSource::default() }));
        sources.extend(sweep.into_iter().map(|id| LogSource { sweep: Some(id), ..LogSource::default() }));
        sources.extend(path.into_iter().map(parse_log_source));

        match start
            .launch_and_wait_until_ready(client, global_flags, &draft, submit, |reply| reply.tensorboard?.task)
            .await?
        {
            LaunchOutcome::Ready(id) => open_or_print_link(client, global_flags, id, String::new(), print).await,
            LaunchOutcome::Exit(code) => Ok(code),
        }
    }
}

impl ExecutableSubcommand for ShellCommand {
    async fn execute(self, client: &ApiClient, global_flags: &GlobalFlags) -> Result<ExitCode> {
        let Self::Start { start, like, passphrase } = self;
        if start.flags.detach && !start.flags.argv.is_empty() {
            return Err(CliError::Message("--detach does not log in, so nothing would run what follows --".into()));
        }

        let draft = start.build_draft(TaskKind::Shell)?;
        let public_key = if start.flags.dry_run { String::new() } else { passphrase.ensure_local_key()? };
        let submit = async |spec, request_id, validate_only| {
            let request = LaunchShellRequest {
                spec,
                request_id,
                validate_only,
                public_key: public_key.clone(),
                passphrase: String::new(),
                like: like.clone().unwrap_or_default(),
            };
            client.shells().launch_shell(request).await
        };
        let outcome =
            start.launch_and_wait_until_ready(client, global_flags, &draft, submit, |reply| reply.shell?.task).await?;
        let id = match outcome {
            LaunchOutcome::Ready(id) => id,
            LaunchOutcome::Exit(code) => return Ok(code),
        };

        let login = OpenSshLogin::prepare(client, &PassphraseFlag::default()).await?;
        let code = login.run_ssh(&id, "", &start.flags.argv).await;
        let id = abbreviate_id(&id);
        print::stderr_line(format_args!(
            "The shell keeps running.\n  Come back: yard ssh {id}\n  Kill it:   yard kill {id}"
        ));
        code
    }
}
