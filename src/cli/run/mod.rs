//! Implements `yard run`, which submits a job or a sweep and follows it until it ends.
//!
//! A sweep is a set of jobs submitted together. A spec with a `matrix`, `parameter_sets` or a `search` makes a sweep.
//! With `--local`, `main` starts a temporary server in this process, and the job runs on that server.

pub(crate) mod code_files;
pub(crate) mod code_upload;
mod git_version;
pub(crate) mod interactive;
pub(crate) mod rerun;
pub(crate) mod submit;
pub(crate) mod upload;

use std::{pin::pin, process::ExitCode};

use super::{
    ApiClient, CliError, ConnectionSettings, GlobalFlags, Result,
    client::resumable_streams,
    error::INTERRUPTED_EXIT_CODE,
    input::draft::MessageDraft,
    output::{print, print::abbreviate_id},
    tasks::{
        logs::{copy_log_to_stdout, print_failure_tail},
        sweep,
    },
};
use crate::{
    domain::{
        artifacts::{code::CODE_DIR_VARIABLE, log_folders::LOG_DIR_VARIABLE},
        base::amount::format_count,
    },
    proto::{
        Event, EventType, GetJobResponse, Job, KillJobRequest, ReplicaState, StreamLogsRequest, SubmitJobRequest,
        SubmitJobResponse, SubmitJobsRequest, SubmitJobsResponse, Task, TaskKind, TaskSpec, TaskState,
    },
};
use submit::{InterruptSignals, RpcReply, SpecFlags};

/// The arguments of `yard run`.
#[derive(clap::Args)]
pub struct RunArgs {
    #[command(flatten)]
    flags: SpecFlags,
    /// Run the job on this machine, in the current folder, with no need for a server
    #[arg(long, conflicts_with = "detach")]
    pub local: bool,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

impl RunArgs {
    /// Builds the job's spec from the file and the flags, adapts it for `--local`, and validates it.
    pub fn build_draft(&self) -> Result<MessageDraft> {
        let mut draft = self.flags.build_draft(TaskKind::Job)?;
        if let Some(field) = draft.message.sweep_field().filter(|_| self.local) {
            return Err(draft.field_error(field, "--local runs one job; for a sweep, start `yard serve`"));
        }

        // A local job runs in the user's own folder, and not in a copy. A copy would be in the temporary server's
        // folder, which is deleted when the job ends, and the job's results would be deleted with it.
        if self.local {
            let code = draft.message.code.take();
            draft.message.git = None;
            let given_path = code.as_deref().unwrap_or(".");
            let folder = std::fs::canonicalize(given_path)
                .map_err(|error| CliError::Message(format!("cannot find the folder {given_path}: {error}")))?;
            let folder = folder.to_string_lossy().into_owned();
            draft.message.env.extend(code.map(|_| (CODE_DIR_VARIABLE.into(), folder.clone())));
            draft.message.working_dir.get_or_insert(folder);
        }
        draft.validate(TaskKind::Job)?;

        // A TensorBoard would end with the temporary server, so a local job gets none. The job gets only the
        // environment variable that names its log folder.
        if let Some(folder) = draft.message.log_dir.take_if(|_| self.local) {
            draft.message.env.insert(LOG_DIR_VARIABLE.into(), folder);
            draft.message.tensorboard = None;
        }
        Ok(draft)
    }

    /// Submits the job or sweep and, unless the flags say otherwise, follows it until it ends or the user interrupts.
    pub async fn execute(&self, draft: MessageDraft, connection: &ConnectionSettings) -> Result<ExitCode> {
        let client = ApiClient::new(connection)?;
        let mut interrupts = InterruptSignals::listen()?;
        if draft.message.sweep_field().is_some() {
            let submit = async |spec, request_id, validate_only| {
                let request = SubmitJobsRequest { specs: Vec::from_iter(spec), request_id, validate_only };
                client.jobs().submit_jobs(request).await
            };
            return self.run_sweep(&client, &draft, &mut interrupts, submit).await;
        }

        let submit = async |spec, request_id, validate_only| {
            client.jobs().submit_job(SubmitJobRequest { spec, request_id, validate_only }).await
        };
        self.run_job(&client, &draft, &mut interrupts, submit).await
    }

    /// Submits a job with `submit`, which is as for `submit_with_retries`. Unless the flags say otherwise, then follows
    /// the job until it ends or the user interrupts.
    async fn run_job(
        &self,
        client: &ApiClient,
        draft: &MessageDraft,
        interrupts: &mut InterruptSignals,
        submit: impl AsyncFn(Option<TaskSpec>, String, bool) -> RpcReply<SubmitJobResponse>,
    ) -> Result<ExitCode> {
        let reply = tokio::select! {
            reply = self.flags.submit_with_retries(client, draft, submit) => reply?,
            () = interrupts.wait_for_signal(), if !self.local => {
                print::stderr_line("Interrupted. The job may have been submitted; see `yard list`.");
                return Ok(INTERRUPTED_EXIT_CODE.into());
            }
        };

        let task = reply.job.clone().and_then(|job| job.task).unwrap_or_default();
        if self.flags.print_if_dry_run_or_detached(client, &self.global_flags, &reply, &task).await? {
            return Ok(ExitCode::SUCCESS);
        }
        if !task.tensorboard_id.is_empty() {
            print::stderr_line(format_args!(
                "Once the job runs, see its TensorBoard: yard open {}",
                abbreviate_id(&task.tensorboard_id)
            ));
        }
        self.attach_to_job(client, &task.id, interrupts).await
    }

    /// Works as `run_job` does, but for a sweep, whose progress it prints.
    async fn run_sweep(
        &self,
        client: &ApiClient,
        draft: &MessageDraft,
        interrupts: &mut InterruptSignals,
        submit: impl AsyncFn(Option<TaskSpec>, String, bool) -> RpcReply<SubmitJobsResponse>,
    ) -> Result<ExitCode> {
        let reply = tokio::select! {
            reply = self.flags.submit_with_retries(client, draft, submit) => reply?,
            () = interrupts.wait_for_signal() => {
                print::stderr_line("Interrupted. The sweep may have been submitted; see `yard list`.");
                return Ok(INTERRUPTED_EXIT_CODE.into());
            }
        };

        let id = abbreviate_id(&reply.sweep_id);
        let jobs = format_count(reply.count.unsigned_abs().into(), "job");
        print::stderr_line(if self.flags.dry_run {
            format!("{jobs}, of which this is the first:")
        } else {
            format!("Sweep {id} has {jobs}: yard list --sweep {id}")
        });

        // `print_if_dry_run_or_detached` takes a task, so the sweep is described as a task whose id is the sweep's id.
        let sweep_as_task = Task {
            id: reply.sweep_id.clone(),
            sweep_id: reply.sweep_id.clone(),
            spec: reply.first_spec.clone().map(Box::new),
            explanation: reply.first_explanation.clone().map(Box::new),
            ..Task::default()
        };
        if self.flags.print_if_dry_run_or_detached(client, &self.global_flags, &reply, &sweep_as_task).await? {
            return Ok(ExitCode::SUCCESS);
        }

        tokio::select! {
            code = sweep::wait_for_sweep(client, &self.global_flags, &reply.sweep_id) => code,
            () = interrupts.wait_for_signal() => {
                let next_steps = format!("  Come back: yard wait {id}\n  Kill it:   yard kill {id}");
                print::stderr_line(format_args!("\nDetached; the sweep keeps running.\n{next_steps}"));
                Ok(INTERRUPTED_EXIT_CODE.into())
            }
        }
    }

    /// Prints a job's output and events until it ends. After an interrupt or an error, a job on a real server is left
    /// running, and a `--local` job is killed.
    async fn attach_to_job(&self, client: &ApiClient, id: &str, interrupts: &mut InterruptSignals) -> Result<ExitCode> {
        let mut printing = pin!(print_job_until_end(client, id, &self.global_flags));
        let printing_error = tokio::select! {
            outcome = &mut printing => match outcome {
                Ok(code) => return Ok(code),
                Err(error) => Some(error),
            },
            () = interrupts.wait_for_signal() => None,
        };

        if self.local {
            // The temporary server stops with this process, so the user could not come back to the job.
            print::stderr_line(
                "Stopping the job, which may take its grace period. Press Ctrl-C again to exit without waiting.",
            );
            client.check_reply(client.jobs().kill_job(KillJobRequest { id: id.to_owned() }).await)?;
            tokio::select! {
                _ = &mut printing, if printing_error.is_none() => {}
                _ = resumable_streams::wait_for_task_end(client, id, |_| {}), if printing_error.is_some() => {}
                () = interrupts.wait_for_signal() => {}
            }
        } else {
            let id = abbreviate_id(id);
            print::stderr_line(format_args!(
                "\nDetached; the job keeps running.\n  Come back: yard logs -f {id}\n  Kill it:   yard kill {id}"
            ));
        }
        printing_error.map_or(Ok(INTERRUPTED_EXIT_CODE.into()), Err)
    }
}

/// Prints a job's events on stderr and its log on stdout until the job ends, and returns the job's exit code.
///
/// When a replica (one pod or process of the job) exits, that event and the later ones are held back for as long as the
/// job is starting, running or stopping, so that they appear after the end of the log.
pub async fn print_job_until_end(client: &ApiClient, id: &str, global_flags: &GlobalFlags) -> Result<ExitCode> {
    let mut held_events = Vec::new();
    let on_event = |event: &Event| {
        // A job's readiness events say no more than the changes of state around them.
        if event.r#type() != EventType::Readiness {
            held_events.push(event.clone());
        }
        let holds_replica_exit = held_events.first().is_some_and(|first| first.replica_state() == ReplicaState::Exited);
        if !holds_replica_exit || !event.state().is_live() {
            held_events.drain(..).for_each(|event| print::event_to_stderr(&event));
        }
    };
    let copy_log = async {
        let request = StreamLogsRequest { task_id: id.to_owned(), follow: true, ..StreamLogsRequest::default() };
        if global_flags.is_json() {
            Ok(())
        } else {
            copy_log_to_stdout(client, &client.get_task(id).await?, request).await
        }
    };
    let (final_event, ()) = tokio::try_join!(resumable_streams::wait_for_task_end(client, id, on_event), copy_log)?;

    held_events.iter().chain([&final_event]).for_each(print::event_to_stderr);
    if global_flags.is_json() {
        print::pretty_json(&GetJobResponse { job: Some(Job { task: Some(client.get_task(id).await?) }) })?;
    } else if final_event.state() == TaskState::Failed {
        // The log of a single replica already ends with the lines in question.
        let task = client.get_task(id).await?;
        if task.attempts.last().is_some_and(|attempt| attempt.replicas.len() > 1) {
            print_failure_tail(client, &task).await?;
        }
    }
    Ok(print::task_exit_code(final_event.state(), final_event.exit_code))
}
