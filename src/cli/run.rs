//! `yard run`.

use std::{io::IsTerminal, path::PathBuf, pin::pin, process::ExitCode, time::Duration};

use tokio::signal::unix::{Signal, SignalKind, signal};

use super::{
    Client, Common, Endpoint, Failure, Result,
    client::{may_pass, never_connected},
    draft::Draft,
    failure::INTERRUPTED,
    follow,
    print::{self, short},
    watch::copy_log,
};
use crate::{
    domain::time::backoff,
    proto::{
        Event, EventType, GetJobResponse, Job, KillJobRequest, Mount, ReplicaState, StreamLogsRequest,
        SubmitJobRequest, SubmitJobResponse,
    },
};

/// How often a submit whose fate is unknown is repeated.
const SUBMIT_TRIES: u32 = 8;

#[derive(clap::Args)]
pub struct Run {
    /// A spec file in YAML or JSON; - reads standard input
    file: Option<PathBuf>,
    /// Catches a program's arguments when the `--` was left out.
    #[arg(hide = true)]
    stray: Vec<String>,
    /// Print the job's id and return at once
    #[arg(short, long)]
    detach: bool,
    /// Print the spec as the server would run it, and submit nothing
    #[arg(long)]
    dry_run: bool,
    /// Run it on this machine, in this folder, with no server
    #[arg(long, conflicts_with = "detach")]
    pub local: bool,
    /// The job's name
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
    /// Mount a storage of the virtual cluster: STORAGE[/FOLDER][:PATH][:ro]
    #[arg(long, value_name = "STORAGE:PATH", value_parser = mount)]
    mount: Vec<Mount>,
    /// Larger starts sooner [default: 100]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    priority: Option<String>,
    /// Run on idle resources, outside the quotas and without approval
    #[arg(long)]
    preemptible: bool,
    /// Set any field of the spec, such as resources.memory=16Gi or env.LR=0.1
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Running again with the same ID and spec finds the same job instead of making another
    #[arg(long, value_name = "ID")]
    request_id: Option<String>,
    /// The program and its arguments, in place of the file's command or script
    #[arg(last = true, value_name = "ARGV")]
    argv: Vec<String>,
    #[command(flatten)]
    pub common: Common,
}

fn mount(text: &str) -> std::result::Result<Mount, std::convert::Infallible> {
    let (text, read_only) =
        text.strip_suffix(":ro").map_or((text.trim_end_matches(":rw"), None), |rest| (rest, Some(true)));
    let split =
        |text: &str, mark| text.split_once(mark).map_or((text.to_owned(), None), |(a, b)| (a.into(), Some(b.into())));
    let (source, path) = split(text, ':');
    let (storage, sub_path) = split(&source, '/');
    Ok(Mount { storage: Some(storage), path, sub_path, read_only })
}

impl Run {
    pub fn draft(&self) -> Result<Draft> {
        if !self.stray.is_empty() {
            return Err(Failure::Input(
                "give one spec file, or put -- before a program: yard run -- python train.py".into(),
            ));
        }
        let open = |path| Draft::open(path, ". Give a spec file, or a program after --");
        let mut draft: Draft = self.file.as_deref().map_or_else(|| Ok(Draft::default()), open)?;
        draft.assign(&self.set)?;
        draft.set_flags([
            ("name", &self.name),
            ("virtual_cluster", &self.vc),
            ("template", &self.template),
            ("image", &self.image),
            ("resources.gpus", &self.gpus),
            ("priority", &self.priority),
            ("preemptible", &self.preemptible.then(|| "true".into())),
        ])?;
        for mount in &self.mount {
            draft
                .message
                .mounts
                .retain(|other| other.path != mount.path || (mount.path.is_none() && other.storage != mount.storage));
            draft.message.mounts.push(mount.clone());
        }
        if !self.argv.is_empty() {
            (draft.message.command, draft.message.script) = (self.argv.clone(), None);
        }
        // The server's own folder goes when the job ends, and would take the results with it.
        if self.local && draft.message.working_dir.is_none() {
            let here =
                std::env::current_dir().map_err(|error| Failure::Input(format!("cannot find this folder: {error}")))?;
            draft.message.working_dir = Some(here.to_string_lossy().into_owned());
        }
        draft.check()?;
        Ok(draft)
    }

    pub async fn execute(&self, draft: Draft, endpoint: &Endpoint) -> Result<ExitCode> {
        let client = Client::new(endpoint)?;
        let mut interrupts = Interrupts::listen()?;
        let request_id = self.request_id.clone().unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
        let reply = tokio::select! {
            reply = self.submit(&client, &draft, &request_id) => reply?,
            () = interrupts.next(), if !self.local => {
                print::note("Interrupted. The job may have been submitted; see `yard list`.");
                return Ok(INTERRUPTED.into());
            }
        };
        let task = reply.job.clone().and_then(|job| job.task).unwrap_or_default();
        match (self.dry_run, self.detach) {
            (true, _) | (_, true) if self.common.is_json() => print::json(&reply)?,
            (true, _) => print::line(print::yaml(&task.spec.unwrap_or_default())?)?,
            (_, true) => print::line(&task.id)?,
            _ => return self.attach(&client, &task.id, &mut interrupts).await,
        }
        Ok(ExitCode::SUCCESS)
    }

    /// The request id makes it safe to repeat a call whose reply was lost.
    async fn submit(&self, client: &Client, draft: &Draft, request_id: &str) -> Result<SubmitJobResponse> {
        let request = SubmitJobRequest {
            spec: Some(draft.message.clone()),
            request_id: request_id.into(),
            validate_only: self.dry_run,
        };
        let mut tries = 0;
        loop {
            tries += 1;
            let status = match client.jobs().submit_job(request.clone()).await {
                Ok(reply) => return Ok(reply.into_inner()),
                Err(status) => status,
            };
            if let Some(complaint) = draft.complaint("spec", &status) {
                return Err(complaint);
            } else if !may_pass(&status) || (tries == 1 && never_connected(&status)) {
                return Err(client.failure(status));
            } else if tries == SUBMIT_TRIES {
                print::note(format_args!(
                    "The job may have been submitted. To be sure of exactly one, add --request-id {request_id}"
                ));
                return Err(client.failure(status));
            }
            tokio::time::sleep(backoff(Duration::from_millis(100), Duration::from_secs(3), tries)).await;
        }
    }

    async fn attach(&self, client: &Client, id: &str, interrupts: &mut Interrupts) -> Result<ExitCode> {
        let mut shown = pin!(show(client, id, &self.common));
        let cut_short = tokio::select! {
            shown = &mut shown => match shown {
                Err(failure) => Some(failure),
                code => return code,
            },
            () = interrupts.next() => None,
        };
        if self.local {
            // No server will be left to come back to.
            print::note("Stopping the job, which may take its grace period. Ctrl-C again leaves without waiting.");
            client.reply(client.jobs().kill_job(KillJobRequest { id: id.to_owned() }).await)?;
            tokio::select! {
                _ = &mut shown, if cut_short.is_none() => {}
                _ = follow::to_end(client, id, |_| {}), if cut_short.is_some() => {}
                () = interrupts.next() => {}
            }
        } else {
            let id = short(id);
            print::note(format_args!(
                "\nDetached; the job runs on.\n  Come back: yard logs -f {id}\n  Kill it:   yard kill {id}"
            ));
        }
        cut_short.map_or(Ok(INTERRUPTED.into()), Err)
    }
}

/// News of an exit waits for the log, so that it follows the job's last words.
pub async fn show(client: &Client, id: &str, common: &Common) -> Result<ExitCode> {
    let mut held = Vec::new();
    let progress = |event: &Event| {
        // For a job these say no more than the states around them.
        held.extend((event.r#type() != EventType::Readiness).then(|| event.clone()));
        let has_exited = held.first().is_some_and(|first| first.replica_state() == ReplicaState::Exited);
        if !has_exited || !event.state().is_live() {
            held.drain(..).for_each(|event| print::progress(&event));
        }
    };
    let log = async {
        let request = StreamLogsRequest { task_id: id.to_owned(), follow: true, ..StreamLogsRequest::default() };
        if common.is_json() { Ok(()) } else { copy_log(client, request).await }
    };
    let (end, ()) = tokio::try_join!(follow::to_end(client, id, progress), log)?;
    held.iter().chain([&end]).for_each(print::progress);
    if common.is_json() {
        print::json(&GetJobResponse { job: Some(Job { task: Some(client.task(id).await?) }) })?;
    }
    Ok(print::exit_code(end.state(), end.exit_code))
}

/// Ctrl-C, a closed terminal, or a polite kill.
struct Interrupts(Vec<Signal>);

impl Interrupts {
    fn listen() -> std::io::Result<Self> {
        // `nohup` takes the terminal away and ignores hang-ups; a handler would undo that.
        let hangup = std::io::stderr().is_terminal().then(SignalKind::hangup);
        let kinds = [SignalKind::interrupt(), SignalKind::terminate()].into_iter().chain(hangup);
        kinds.map(signal).collect::<std::io::Result<_>>().map(Self)
    }

    async fn next(&mut self) {
        futures::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}
