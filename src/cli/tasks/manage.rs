//! Implements `wait`, `pause`, `resume`, `approve` and `delete`, which each take several ids.
//!
//! An id may name a sweep, which is a set of jobs submitted together. The command then applies to each of the sweep's
//! jobs whose state allows it.

use std::{convert::Infallible, process::ExitCode};

use tokio::sync::Notify;

use super::{
    sweep,
    sweep::TaskOrSweep,
    sweep_actions::apply_to_sweep,
    task_action::{TaskAction, wait_until_paused},
};
use crate::{
    cli::{
        ApiClient, CliError, GlobalFlags, Result,
        client::resumable_streams,
        output::{
            print,
            print::{abbreviate_id, sanitize_for_terminal},
        },
        report_error,
    },
    proto::*,
};

/// The arguments of a command that takes one or more ids.
#[derive(clap::Args)]
pub struct TaskIdsArgs {
    /// The names or ids of tasks or sweeps. An id's first four or more characters are enough
    #[arg(required = true, value_name = "ID")]
    pub(super) ids: Vec<String>,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

impl TaskIdsArgs {
    /// Applies `action` to each id in turn. A failure is reported and makes the exit code 1, but the remaining tasks
    /// are still processed.
    pub async fn apply_to_all(&self, client: &ApiClient, action: TaskAction) -> Result<ExitCode> {
        let mut code = ExitCode::SUCCESS;
        for id in &self.ids {
            if let Err(error) = self.apply_to_task_or_sweep(client, action, id).await {
                code = report_error(&error);
            }
        }
        Ok(code)
    }

    async fn apply_to_task_or_sweep(&self, client: &ApiClient, action: TaskAction, id: &str) -> Result<()> {
        let target = match action {
            TaskAction::Delete => sweep::find_task_or_sweep_to_destroy(client, id).await?,
            _ => sweep::find_task_or_sweep(client, id).await?,
        };
        match target {
            TaskOrSweep::Sweep(sweep) => apply_to_sweep(client, &self.global_flags, action, &sweep).await,
            TaskOrSweep::Task(task) => {
                // The server refuses to delete by a name that fits several tasks, so it must get the name.
                let id = if action == TaskAction::Delete { id } else { &task.id };
                self.apply_to_task(client, action, id.to_owned(), &task).await
            }
        }
    }

    /// Applies `action` to `task`, which the server is to find by `id`.
    async fn apply_to_task(&self, client: &ApiClient, action: TaskAction, id: String, task: &Task) -> Result<()> {
        // Calls an RPC that takes only an id, and prints the state of the task in the reply's `$field`.
        macro_rules! call_and_print {
            ($service:ident.$call:ident($request:ident).$field:ident) => {
                self.global_flags
                    .print_reply_line(client.check_reply(client.$service().$call($request { id }).await)?, |reply| {
                        task_status_line(reply.$field.and_then(|wrapper| wrapper.task))
                    })
            };
        }

        if action == TaskAction::Resume {
            wait_until_paused(client, task).await?;
        }
        match (action, task.kind()) {
            (TaskAction::Pause, TaskKind::Job) => call_and_print!(jobs.pause_job(PauseJobRequest).job),
            (TaskAction::Pause, TaskKind::Notebook) => {
                call_and_print!(notebooks.pause_notebook(PauseNotebookRequest).notebook)
            }
            (TaskAction::Pause, kind) => {
                Err(CliError::Message(format!("{id} is a {}; only jobs and notebooks pause and resume", kind.as_str())))
            }
            (TaskAction::Resume, TaskKind::Job) => call_and_print!(jobs.resume_job(ResumeJobRequest).job),
            (TaskAction::Resume, TaskKind::Notebook) => {
                call_and_print!(notebooks.resume_notebook(ResumeNotebookRequest).notebook)
            }
            (TaskAction::Resume, _) => {
                let reply = client.check_reply(client.tasks().resume_task(ResumeTaskRequest { id }).await)?;
                self.global_flags.print_reply_line(reply, |reply| task_status_line(reply.task))
            }
            (TaskAction::Approve, _) => {
                let reply = client.check_reply(client.tasks().approve_task(ApproveTaskRequest { id }).await)?;
                self.global_flags.print_reply_line(reply, |reply| task_status_line(reply.task))
            }
            (TaskAction::Delete, _) => {
                let reply = client.check_reply(client.tasks().delete_task(DeleteTaskRequest { id }).await)?;
                self.global_flags.print_reply_line(reply, |reply| format!("{} deleted", abbreviate_id(&reply.id)))?;
                let job_path = task.spec.as_ref().and_then(|spec| spec.job_path.as_ref());
                if let Some(folder) = job_path.filter(|_| task.start_time.is_some()) {
                    let notice = format!("Its folder {folder} stays on the home storage of {}.", task.virtual_cluster);
                    print::stderr_line(sanitize_for_terminal(&notice));
                }
                Ok(())
            }
        }
    }

    /// Waits for a task to end, prints its result, and returns the exit code for that result.
    async fn wait_for_task(&self, client: &ApiClient, id: &str) -> Result<ExitCode> {
        let pauses = Notify::new();
        let notify_of_pause = |event: &Event| {
            if event.r#type() == EventType::State && event.state() == TaskState::Paused {
                pauses.notify_one();
            }
        };
        let final_event = tokio::select! {
            final_event = resumable_streams::wait_for_task_end(client, id, notify_of_pause) => final_event?,
            never = warn_of_pauses(client, id, &pauses) => match never {},
        };
        if self.global_flags.is_json() {
            print::json_line(&GetTaskResponse { task: Some(client.get_task(id).await?) })?;
        } else {
            print::event_to_stderr(&final_event);
            if final_event.state() == TaskState::Failed {
                super::logs::print_failure_tail(client, &client.get_task(id).await?).await?;
            }
        }
        Ok(print::task_exit_code(final_event.state(), final_event.exit_code))
    }

    /// Waits for each task or sweep in turn, and returns the exit code of the first that did not succeed.
    pub async fn wait_for_all(&self, client: &ApiClient) -> Result<ExitCode> {
        // All ids are looked up first, so that a mistyped last id does not fail after hours of waiting for the first.
        let mut targets = Vec::new();
        for id in &self.ids {
            targets.push(sweep::find_task_or_sweep(client, id).await?);
        }

        let mut code = ExitCode::SUCCESS;
        for target in targets {
            let target_code = match target {
                TaskOrSweep::Task(task) => self.wait_for_task(client, &task.id).await,
                TaskOrSweep::Sweep(sweep) => sweep::wait_for_sweep(client, &self.global_flags, &sweep.id).await,
            }?;
            if code == ExitCode::SUCCESS {
                code = target_code;
            }
        }
        Ok(code)
    }
}

/// Reads the task after each notification of `pauses`, and warns if the task is paused. The task has to be read,
/// because a stream of events begins with past events, and a past pause may have ended.
async fn warn_of_pauses(client: &ApiClient, id: &str, pauses: &Notify) -> Infallible {
    let mut checked_version = None;
    loop {
        pauses.notified().await;
        // A failed read only loses the warning. The stream of events reports the failure, or reconnects.
        let Ok(task) = client.get_task(id).await else { continue };
        if checked_version.replace(task.version) != Some(task.version) {
            print::warn_if_paused(&task);
        }
    }
}

/// Formats a task's id, state and message as one line.
pub(super) fn task_status_line(task: Option<Task>) -> String {
    let task = task.unwrap_or_default();
    format!(
        "{} {} {}",
        abbreviate_id(&task.id),
        print::state_style(task.state()).apply_to(task.state().as_str()),
        sanitize_for_terminal(&task.message)
    )
}
