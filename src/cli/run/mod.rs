//! `yard run`.

pub(crate) mod code_files;
pub(crate) mod code_upload;
pub(crate) mod interactive;
pub(crate) mod submit;

use std::{pin::pin, process::ExitCode};

use super::{
    ApiClient, CliError, ConnectionSettings, GlobalFlags, Result,
    client::resumable_streams,
    error::INTERRUPTED_EXIT_CODE,
    input::draft::MessageDraft,
    output::{print, print::abbreviate_id},
    tasks::{logs::copy_log_to_stdout, sweep},
};
use crate::{
    domain::artifacts::{code::CODE_DIR_VARIABLE, log_folders::LOG_DIR_VARIABLE},
    proto::{
        Event, EventType, GetJobResponse, Job, KillJobRequest, ReplicaState, StreamLogsRequest, SubmitJobRequest,
        SubmitJobsRequest, Task, TaskKind,
    },
};
use submit::{InterruptSignals, SpecFlags};

#[derive(clap::Args)]
pub struct RunArgs {
    #[command(flatten)]
    flags: SpecFlags,
    /// Run it on this machine, in this folder, with no server
    #[arg(long, conflicts_with = "detach")]
    pub local: bool,
    #[command(flatten)]
    pub common: GlobalFlags,
}

impl RunArgs {
    pub fn build_draft(&self) -> Result<MessageDraft> {
        let mut draft = self.flags.build_draft(TaskKind::Job)?;
        if self.local && !draft.message.matrix.is_empty() {
            return Err(draft.field_error("matrix", "--local runs one job; for a sweep, start `yard serve`"));
        }
        // The server's own folder goes when the job ends, and would take the results with it.
        if self.local {
            let code = draft.message.code.take();
            let named = code.as_deref().unwrap_or(".");
            let folder = std::fs::canonicalize(named)
                .map_err(|error| CliError::Message(format!("cannot find the folder {named}: {error}")))?;
            let folder = folder.to_string_lossy().into_owned();
            draft.message.env.extend(code.map(|_| (CODE_DIR_VARIABLE.into(), folder.clone())));
            draft.message.working_dir.get_or_insert(folder);
        }
        draft.validate(TaskKind::Job)?;
        // So would a TensorBoard.
        if let Some(folder) = draft.message.log_dir.take_if(|_| self.local) {
            draft.message.env.insert(LOG_DIR_VARIABLE.into(), folder);
            draft.message.tensorboard = None;
        }
        Ok(draft)
    }

    pub async fn execute(&self, draft: MessageDraft, endpoint: &ConnectionSettings) -> Result<ExitCode> {
        let (client, mut interrupts) = (ApiClient::new(endpoint)?, InterruptSignals::listen()?);
        if !draft.message.matrix.is_empty() {
            return self.run_sweep(&client, &draft, &mut interrupts).await;
        }
        let call = async |spec, request_id, validate_only| {
            client.jobs().submit_job(SubmitJobRequest { spec, request_id, validate_only }).await
        };
        let reply = tokio::select! {
            reply = self.flags.submit_with_retries(&client, &draft, call) => reply?,
            () = interrupts.wait_for_signal(), if !self.local => {
                print::stderr_line("Interrupted. The job may have been submitted; see `yard list`.");
                return Ok(INTERRUPTED_EXIT_CODE.into());
            }
        };
        let task = reply.job.clone().and_then(|job| job.task).unwrap_or_default();
        if self.flags.print_if_dry_run_or_detached(&client, &self.common, &reply, &task).await? {
            return Ok(ExitCode::SUCCESS);
        }
        if !task.tensorboard_id.is_empty() {
            print::stderr_line(format_args!(
                "Once the job runs, see its TensorBoard: yard open {}",
                abbreviate_id(&task.tensorboard_id)
            ));
        }
        self.attach_to_job(&client, &task.id, &mut interrupts).await
    }

    async fn run_sweep(
        &self,
        client: &ApiClient,
        draft: &MessageDraft,
        interrupts: &mut InterruptSignals,
    ) -> Result<ExitCode> {
        let call = async |spec, request_id, validate_only| {
            client
                .jobs()
                .submit_jobs(SubmitJobsRequest { specs: Vec::from_iter(spec), request_id, validate_only })
                .await
        };
        let reply = tokio::select! {
            reply = self.flags.submit_with_retries(client, draft, call) => reply?,
            () = interrupts.wait_for_signal() => {
                print::stderr_line("Interrupted. The sweep may have been submitted; see `yard list`.");
                return Ok(INTERRUPTED_EXIT_CODE.into());
            }
        };
        let (id, count) = (abbreviate_id(&reply.sweep_id), reply.count);
        print::stderr_line(if self.flags.dry_run {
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
        if self.flags.print_if_dry_run_or_detached(client, &self.common, &reply, &summary).await? {
            return Ok(ExitCode::SUCCESS);
        }
        tokio::select! {
            code = sweep::wait_for_sweep(client, &self.common, &reply.sweep_id) => code,
            () = interrupts.wait_for_signal() => {
                let ways = format!("  Come back: yard wait {id}\n  Kill it:   yard kill {id}");
                print::stderr_line(format_args!("\nDetached; it runs on.\n{ways}"));
                Ok(INTERRUPTED_EXIT_CODE.into())
            }
        }
    }

    async fn attach_to_job(&self, client: &ApiClient, id: &str, interrupts: &mut InterruptSignals) -> Result<ExitCode> {
        let mut shown = pin!(print_job_until_end(client, id, &self.common));
        let cut_short = tokio::select! {
            shown = &mut shown => match shown {
                Err(failure) => Some(failure),
                code => return code,
            },
            () = interrupts.wait_for_signal() => None,
        };
        if self.local {
            // No server will be left to come back to.
            print::stderr_line(
                "Stopping the job, which may take its grace period. Ctrl-C again leaves without waiting.",
            );
            client.check_reply(client.jobs().kill_job(KillJobRequest { id: id.to_owned() }).await)?;
            tokio::select! {
                _ = &mut shown, if cut_short.is_none() => {}
                _ = resumable_streams::wait_for_task_end(client, id, |_| {}), if cut_short.is_some() => {}
                () = interrupts.wait_for_signal() => {}
            }
        } else {
            let id = abbreviate_id(id);
            print::stderr_line(format_args!(
                "\nDetached; the job runs on.\n  Come back: yard logs -f {id}\n  Kill it:   yard kill {id}"
            ));
        }
        cut_short.map_or(Ok(INTERRUPTED_EXIT_CODE.into()), Err)
    }
}

/// News of an exit waits for the log, so that it follows the job's last words.
pub async fn print_job_until_end(client: &ApiClient, id: &str, common: &GlobalFlags) -> Result<ExitCode> {
    let mut held = Vec::new();
    let progress = |event: &Event| {
        // For a job these say no more than the states around them.
        held.extend((event.r#type() != EventType::Readiness).then(|| event.clone()));
        let has_exited = held.first().is_some_and(|first| first.replica_state() == ReplicaState::Exited);
        if !has_exited || !event.state().is_live() {
            held.drain(..).for_each(|event| print::event_to_stderr(&event));
        }
    };
    let log = async {
        let request = StreamLogsRequest { task_id: id.to_owned(), follow: true, ..StreamLogsRequest::default() };
        if common.is_json() { Ok(()) } else { copy_log_to_stdout(client, &client.get_task(id).await?, request).await }
    };
    let (end, ()) = tokio::try_join!(resumable_streams::wait_for_task_end(client, id, progress), log)?;
    held.iter().chain([&end]).for_each(print::event_to_stderr);
    if common.is_json() {
        print::pretty_json(&GetJobResponse { job: Some(Job { task: Some(client.get_task(id).await?) }) })?;
    }
    Ok(print::task_exit_code(end.state(), end.exit_code))
}
