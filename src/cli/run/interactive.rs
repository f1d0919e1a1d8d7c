//! `yard notebook start`, `yard tensorboard start` and `yard shell start`.

use std::{pin::pin, process::ExitCode};

use futures::TryStreamExt;
use tonic::{Response, Status};

use super::submit::{InterruptSignals, SpecFlags};
use crate::{
    cli::{
        ApiClient, CliError, ExecutableSubcommand, GlobalFlags, Result,
        client::resumable_streams,
        connect::endpoints::open_or_print_link,
        error::INTERRUPTED_EXIT_CODE,
        input::draft::MessageDraft,
        output::{print, print::abbreviate_id},
        ssh::{OpenSshLogin, PassphraseFlag},
    },
    domain::artifacts::log_folders::is_url,
    proto::*,
};

/// How much of its log is shown when a task ends before it is ready.
const FAILURE_LOG_TAIL_LINES: i64 = 20;

#[derive(clap::Args)]
pub struct StartFlags {
    #[command(flatten)]
    flags: SpecFlags,
    /// How long it may go unused, such as 2h; 0 is for ever [default: as the virtual cluster sets; 30m for TensorBoard]
    #[arg(long, value_name = "TIME")]
    idle_timeout: Option<String>,
}

#[derive(clap::Subcommand)]
pub enum NotebookCommand {
    /// Start one, wait until it is ready, and open it
    Start {
        #[command(flatten)]
        start: StartFlags,
        /// Print the link instead of opening a browser
        #[arg(long)]
        print: bool,
    },
}

#[derive(clap::Subcommand)]
pub enum TensorboardCommand {
    /// Start one, wait until it is ready, and open it
    Start {
        /// Show a job that has a log_dir; give several to compare them
        #[arg(long, value_name = "ID")]
        job: Vec<String>,
        /// Show the jobs of a sweep
        #[arg(long, value_name = "ID")]
        sweep: Vec<String>,
        /// Show a folder: STORAGE[/FOLDER], a path as a job would see it, such as /work/runs, or a URL
        #[arg(long)]
        path: Vec<String>,
        #[command(flatten)]
        start: StartFlags,
        /// Print the link instead of opening a browser
        #[arg(long)]
        print: bool,
    },
}

#[derive(clap::Subcommand)]
pub enum ShellCommand {
    /// Start one, wait until it is ready, and log in
    Start {
        #[command(flatten)]
        start: StartFlags,
        #[command(flatten)]
        passphrase: PassphraseFlag,
    },
}

impl StartFlags {
    fn build_draft(&self, kind: TaskKind) -> Result<MessageDraft> {
        let mut draft = self.flags.build_draft(kind)?;
        draft.apply_flags([("idle_timeout", &self.idle_timeout)])?;
        draft.validate(kind).map(|()| draft)
    }

    /// The id of the task once it is ready, or how to exit if it is not to be opened.
    async fn launch_and_wait_until_ready<R: prost::Name + Clone>(
        &self,
        (client, common): (&ApiClient, &GlobalFlags),
        draft: &MessageDraft,
        call: impl AsyncFn(Option<TaskSpec>, String, bool) -> std::result::Result<Response<R>, Status>,
        task_of: fn(R) -> Option<Task>,
    ) -> Result<std::result::Result<String, ExitCode>> {
        let reply = self.flags.submit_with_retries(client, draft, call).await?;
        let task = task_of(reply.clone()).unwrap_or_default();
        if self.flags.print_if_dry_run_or_detached(client, common, &reply, &task).await? {
            return Ok(Err(ExitCode::SUCCESS));
        }
        let (mut interrupts, id) = (InterruptSignals::listen()?, abbreviate_id(&task.id));
        // A repeated request finds a task that has a past.
        let is_ready = |event: &Event| event.ready && event.attempt >= task.attempt_number();
        let last = tokio::select! {
            last = resumable_streams::wait_for_event(client, &task.id, is_ready, print::event_to_stderr) => last?,
            () = interrupts.wait_for_signal() => {
                print::stderr_line(format_args!("\nDetached; it goes on.\n  Come back: yard open {id}\n  Kill it:   yard kill {id}"));
                return Ok(Err(INTERRUPTED_EXIT_CODE.into()));
            }
        };
        if !last.ready {
            tokio::select! {
                shown = print_log_tail(client, &task.id) => shown?,
                () = interrupts.wait_for_signal() => return Ok(Err(INTERRUPTED_EXIT_CODE.into())),
            }
        }
        print::event_to_stderr(&last);
        Ok(if last.ready { Ok(task.id) } else { Err(ExitCode::FAILURE) })
    }
}

async fn print_log_tail(client: &ApiClient, id: &str) -> Result<()> {
    let request =
        StreamLogsRequest { task_id: id.to_owned(), tail: Some(FAILURE_LOG_TAIL_LINES), ..Default::default() };
    let mut log = pin!(resumable_streams::stream_logs(client, request));
    while let Some(chunk) = log.try_next().await? {
        String::from_utf8_lossy(&chunk.data).lines().map(print::sanitize_for_terminal).for_each(print::stderr_line);
    }
    Ok(())
}

impl ExecutableSubcommand for NotebookCommand {
    async fn execute(self, client: &ApiClient, common: &GlobalFlags) -> Result<ExitCode> {
        let Self::Start { start, print } = self;
        let call = async |spec, request_id, validate_only| {
            client.notebooks().launch_notebook(LaunchNotebookRequest { spec, request_id, validate_only }).await
        };
        let draft = start.build_draft(TaskKind::Notebook)?;
        match start.launch_and_wait_until_ready((client, common), &draft, call, |reply| reply.notebook?.task).await? {
            Ok(id) => open_or_print_link(client, common, id, String::new(), print).await,
            Err(code) => Ok(code),
        }
    }
}

fn parse_log_source(path: String) -> LogSource {
    if path.starts_with('/') || is_url(&path) {
        return LogSource { path: Some(path), ..LogSource::default() };
    }
    let (storage, folder) = path.split_once('/').unwrap_or((&path, ""));
    LogSource { storage: Some(storage.into()), path: Some(folder.into()), ..LogSource::default() }
}

impl ExecutableSubcommand for TensorboardCommand {
    async fn execute(self, client: &ApiClient, common: &GlobalFlags) -> Result<ExitCode> {
        let Self::Start { job, sweep, path, start, print } = self;
        let call = async |spec, request_id, validate_only| {
            client.tensorboards().launch_tensorboard(LaunchTensorboardRequest { spec, request_id, validate_only }).await
        };
        let mut draft = start.build_draft(TaskKind::Tensorboard)?;
        let jobs = job.into_iter().map(|id| LogSource { job: Some(id), ..LogSource::default() });
        let jobs = jobs.chain(sweep.into_iter().map(|id| LogSource { sweep: Some(id), ..LogSource::default() }));
        draft
            .message
            .tensorboard
            .get_or_insert_default()
            .sources
            .extend(jobs.chain(path.into_iter().map(parse_log_source)));
        match start.launch_and_wait_until_ready((client, common), &draft, call, |reply| reply.tensorboard?.task).await?
        {
            Ok(id) => open_or_print_link(client, common, id, String::new(), print).await,
            Err(code) => Ok(code),
        }
    }
}

impl ExecutableSubcommand for ShellCommand {
    async fn execute(self, client: &ApiClient, common: &GlobalFlags) -> Result<ExitCode> {
        let Self::Start { start, passphrase } = self;
        if start.flags.detach && !start.flags.argv.is_empty() {
            return Err(CliError::Message("--detach does not log in, so nothing would run what follows --".into()));
        }
        let draft = start.build_draft(TaskKind::Shell)?;
        let public_key = if start.flags.dry_run { String::new() } else { passphrase.ensure_local_key()? };
        let call = async |spec, request_id, validate_only| {
            let (public_key, passphrase) = (public_key.clone(), String::new());
            client
                .shells()
                .launch_shell(LaunchShellRequest { spec, request_id, validate_only, public_key, passphrase })
                .await
        };
        let id =
            match start.launch_and_wait_until_ready((client, common), &draft, call, |reply| reply.shell?.task).await? {
                Ok(id) => id,
                Err(code) => return Ok(code),
            };
        let code =
            OpenSshLogin::prepare(client, &PassphraseFlag::default()).await?.run_ssh(&id, "", &start.flags.argv).await;
        let id = abbreviate_id(&id);
        print::stderr_line(format_args!("The shell runs on.\n  Come back: yard ssh {id}\n  Kill it:   yard kill {id}"));
        code
    }
}
