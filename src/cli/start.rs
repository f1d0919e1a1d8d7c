//! `yard notebook start`, `yard tensorboard start` and `yard shell start`.

use std::{pin::pin, process::ExitCode};

use futures::TryStreamExt;
use tonic::{Response, Status};

use super::{
    Client, Common, Failure, Result, Subcommand,
    draft::Draft,
    endpoints::open,
    failure::INTERRUPTED,
    follow,
    print::{self, short},
    ssh::{Login, Passphrase},
    submit::{Interrupts, SpecFlags},
};
use crate::{domain::log_folders::is_url, proto::*};

/// How much of its log is shown when a task ends before it is ready.
const LAST_LINES: i64 = 20;

#[derive(clap::Args)]
pub struct StartFlags {
    #[command(flatten)]
    flags: SpecFlags,
    /// How long it may go unused, such as 2h; 0 is for ever [default: as the virtual cluster sets; 30m for TensorBoard]
    #[arg(long, value_name = "TIME")]
    idle_timeout: Option<String>,
}

#[derive(clap::Subcommand)]
pub enum Notebooks {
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
pub enum Tensorboards {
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
pub enum Shells {
    /// Start one, wait until it is ready, and log in
    Start {
        #[command(flatten)]
        start: StartFlags,
        #[command(flatten)]
        passphrase: Passphrase,
    },
}

impl StartFlags {
    fn draft(&self, kind: TaskKind) -> Result<Draft> {
        let mut draft = self.flags.draft(kind)?;
        draft.set_flags([("idle_timeout", &self.idle_timeout)])?;
        draft.check(kind).map(|()| draft)
    }

    /// The id of the task once it is ready, or how to exit if it is not to be opened.
    async fn launch<R: prost::Name + Clone>(
        &self,
        (client, common): (&Client, &Common),
        draft: &Draft,
        call: impl AsyncFn(Option<TaskSpec>, String, bool) -> std::result::Result<Response<R>, Status>,
        task_of: fn(R) -> Option<Task>,
    ) -> Result<std::result::Result<String, ExitCode>> {
        let reply = self.flags.submit(client, draft, call).await?;
        let task = task_of(reply.clone()).unwrap_or_default();
        if self.flags.report(client, common, &reply, &task).await? {
            return Ok(Err(ExitCode::SUCCESS));
        }
        let (mut interrupts, id) = (Interrupts::listen()?, short(&task.id));
        // A repeated request finds a task that has a past.
        let is_ready = |event: &Event| event.ready && event.attempt >= task.attempt_number();
        let last = tokio::select! {
            last = follow::until(client, &task.id, is_ready, print::progress) => last?,
            () = interrupts.next() => {
                print::note(format_args!("\nDetached; it goes on.\n  Come back: yard open {id}\n  Kill it:   yard kill {id}"));
                return Ok(Err(INTERRUPTED.into()));
            }
        };
        if !last.ready {
            tokio::select! {
                shown = show_last_lines(client, &task.id) => shown?,
                () = interrupts.next() => return Ok(Err(INTERRUPTED.into())),
            }
        }
        print::progress(&last);
        Ok(if last.ready { Ok(task.id) } else { Err(ExitCode::FAILURE) })
    }
}

async fn show_last_lines(client: &Client, id: &str) -> Result<()> {
    let request = StreamLogsRequest { task_id: id.to_owned(), tail: Some(LAST_LINES), ..Default::default() };
    let mut log = pin!(follow::logs(client, request));
    while let Some(chunk) = log.try_next().await? {
        String::from_utf8_lossy(&chunk.data).lines().map(print::plain).for_each(print::note);
    }
    Ok(())
}

impl Subcommand for Notebooks {
    async fn execute(self, client: &Client, common: &Common) -> Result<ExitCode> {
        let Self::Start { start, print } = self;
        let call = async |spec, request_id, validate_only| {
            client.notebooks().launch_notebook(LaunchNotebookRequest { spec, request_id, validate_only }).await
        };
        let draft = start.draft(TaskKind::Notebook)?;
        match start.launch((client, common), &draft, call, |reply| reply.notebook?.task).await? {
            Ok(id) => open(client, common, id, String::new(), print).await,
            Err(code) => Ok(code),
        }
    }
}

fn source(path: String) -> LogSource {
    if path.starts_with('/') || is_url(&path) {
        return LogSource { path: Some(path), ..LogSource::default() };
    }
    let (storage, folder) = path.split_once('/').unwrap_or((&path, ""));
    LogSource { storage: Some(storage.into()), path: Some(folder.into()), ..LogSource::default() }
}

impl Subcommand for Tensorboards {
    async fn execute(self, client: &Client, common: &Common) -> Result<ExitCode> {
        let Self::Start { job, sweep, path, start, print } = self;
        let call = async |spec, request_id, validate_only| {
            client.tensorboards().launch_tensorboard(LaunchTensorboardRequest { spec, request_id, validate_only }).await
        };
        let mut draft = start.draft(TaskKind::Tensorboard)?;
        let jobs = job.into_iter().map(|id| LogSource { job: Some(id), ..LogSource::default() });
        let jobs = jobs.chain(sweep.into_iter().map(|id| LogSource { sweep: Some(id), ..LogSource::default() }));
        draft.message.tensorboard.get_or_insert_default().sources.extend(jobs.chain(path.into_iter().map(source)));
        match start.launch((client, common), &draft, call, |reply| reply.tensorboard?.task).await? {
            Ok(id) => open(client, common, id, String::new(), print).await,
            Err(code) => Ok(code),
        }
    }
}

impl Subcommand for Shells {
    async fn execute(self, client: &Client, common: &Common) -> Result<ExitCode> {
        let Self::Start { start, passphrase } = self;
        if start.flags.detach && !start.flags.argv.is_empty() {
            return Err(Failure::Input("--detach does not log in, so nothing would run what follows --".into()));
        }
        let draft = start.draft(TaskKind::Shell)?;
        let public_key = if start.flags.dry_run { String::new() } else { passphrase.own_key()? };
        let call = async |spec, request_id, validate_only| {
            let (public_key, passphrase) = (public_key.clone(), String::new());
            client
                .shells()
                .launch_shell(LaunchShellRequest { spec, request_id, validate_only, public_key, passphrase })
                .await
        };
        let id = match start.launch((client, common), &draft, call, |reply| reply.shell?.task).await? {
            Ok(id) => id,
            Err(code) => return Ok(code),
        };
        let code = Login::prepare(client, &Passphrase::default()).await?.run(&id, "", &start.flags.argv).await;
        let id = short(&id);
        print::note(format_args!("The shell runs on.\n  Come back: yard ssh {id}\n  Kill it:   yard kill {id}"));
        code
    }
}
