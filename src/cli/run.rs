//! `yard run`.

use std::{pin::pin, process::ExitCode};

use super::{
    Client, Common, Endpoint, Failure, Result,
    draft::Draft,
    failure::INTERRUPTED,
    follow,
    logs::copy_log,
    print::{self, short},
    submit::{Interrupts, SpecFlags},
    sweep,
};
use crate::{
    domain::{code::CODE_VARIABLE, log_folders::LOG_VARIABLE},
    proto::{
        Event, EventType, GetJobResponse, Job, KillJobRequest, ReplicaState, StreamLogsRequest, SubmitJobRequest,
        SubmitJobsRequest, Task, TaskKind,
    },
};

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    flags: SpecFlags,
    /// Run it on this machine, in this folder, with no server
    #[arg(long, conflicts_with = "detach")]
    pub local: bool,
    #[command(flatten)]
    pub common: Common,
}

impl Run {
    pub fn draft(&self) -> Result<Draft> {
        let mut draft = self.flags.draft(TaskKind::Job)?;
        if self.local && !draft.message.matrix.is_empty() {
            return Err(draft.blame("matrix", "--local runs one job; for a sweep, start `yard serve`"));
        }
        // The server's own folder goes when the job ends, and would take the results with it.
        if self.local {
            let code = draft.message.code.take();
            let named = code.as_deref().unwrap_or(".");
            let folder = std::fs::canonicalize(named)
                .map_err(|error| Failure::Input(format!("cannot find the folder {named}: {error}")))?;
            let folder = folder.to_string_lossy().into_owned();
            draft.message.env.extend(code.map(|_| (CODE_VARIABLE.into(), folder.clone())));
            draft.message.working_dir.get_or_insert(folder);
        }
        draft.check(TaskKind::Job)?;
        // So would a TensorBoard.
        if let Some(folder) = draft.message.log_dir.take_if(|_| self.local) {
            draft.message.env.insert(LOG_VARIABLE.into(), folder);
            draft.message.tensorboard = None;
        }
        Ok(draft)
    }

    pub async fn execute(&self, draft: Draft, endpoint: &Endpoint) -> Result<ExitCode> {
        let (client, mut interrupts) = (Client::new(endpoint)?, Interrupts::listen()?);
        if !draft.message.matrix.is_empty() {
            return self.sweep(&client, &draft, &mut interrupts).await;
        }
        let call = async |spec, request_id, validate_only| {
            client.jobs().submit_job(SubmitJobRequest { spec, request_id, validate_only }).await
        };
        let reply = tokio::select! {
            reply = self.flags.submit(&client, &draft, call) => reply?,
            () = interrupts.next(), if !self.local => {
                print::note("Interrupted. The job may have been submitted; see `yard list`.");
                return Ok(INTERRUPTED.into());
            }
        };
        let task = reply.job.clone().and_then(|job| job.task).unwrap_or_default();
        if self.flags.report(&client, &self.common, &reply, &task).await? {
            return Ok(ExitCode::SUCCESS);
        }
        if !task.tensorboard_id.is_empty() {
            print::note(format_args!(
                "Once the job runs, see its TensorBoard: yard open {}",
                short(&task.tensorboard_id)
            ));
        }
        self.attach(&client, &task.id, &mut interrupts).await
    }

    async fn sweep(&self, client: &Client, draft: &Draft, interrupts: &mut Interrupts) -> Result<ExitCode> {
        let call = async |spec, request_id, validate_only| {
            client
                .jobs()
                .submit_jobs(SubmitJobsRequest { specs: Vec::from_iter(spec), request_id, validate_only })
                .await
        };
        let reply = tokio::select! {
            reply = self.flags.submit(client, draft, call) => reply?,
            () = interrupts.next() => {
                print::note("Interrupted. The sweep may have been submitted; see `yard list`.");
                return Ok(INTERRUPTED.into());
            }
        };
        let (id, count) = (short(&reply.sweep_id), reply.count);
        print::note(if self.flags.dry_run {
            format!("{count} jobs, of which this is the first:")
        } else {
            format!("Sweep {id} has {count} jobs: yard list --sweep {id}")
        });
        let summary = Task {
            id: reply.sweep_id.clone(),
            sweep_id: reply.sweep_id.clone(),
            spec: reply.first_spec.clone(),
            explanation: reply.first_explanation.clone(),
            ..Task::default()
        };
        if self.flags.report(client, &self.common, &reply, &summary).await? {
            return Ok(ExitCode::SUCCESS);
        }
        tokio::select! {
            code = sweep::wait(client, &self.common, &reply.sweep_id) => code,
            () = interrupts.next() => {
                let ways = format!("  Come back: yard wait {id}\n  Kill it:   yard kill {id}");
                print::note(format_args!("\nDetached; it runs on.\n{ways}"));
                Ok(INTERRUPTED.into())
            }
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
        if common.is_json() { Ok(()) } else { copy_log(client, &client.task(id).await?, request).await }
    };
    let (end, ()) = tokio::try_join!(follow::to_end(client, id, progress), log)?;
    held.iter().chain([&end]).for_each(print::progress);
    if common.is_json() {
        print::json(&GetJobResponse { job: Some(Job { task: Some(client.task(id).await?) }) })?;
    }
    Ok(print::exit_code(end.state(), end.exit_code))
}
