//! Implements `wait`, `pause`, `resume`, `approve`, `priority` and `delete`, which each take several ids.
//!
//! An id may name a sweep, which is a set of jobs submitted together. The command then applies to each of the sweep's
//! jobs whose state allows it.

use std::process::ExitCode;

use super::{sweep, sweep::TaskOrSweep};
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
    domain::{
        base::amount::format_count,
        lifecycle::{LifecycleState, NextState},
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

/// What a command does to each task that it names.
#[derive(Clone, Copy, PartialEq)]
pub enum TaskAction {
    Pause,
    Resume,
    Approve,
    Delete,
}

fn is_pausing(task: &Task) -> bool {
    LifecycleState::from_task(task) == LifecycleState::Stopping(NextState::Pause)
}

impl TaskAction {
    /// Whether the action has something to do for this job of a sweep.
    fn applies_to(self, job: &Task) -> bool {
        match self {
            Self::Pause => LifecycleState::from_task(job).after_pause().is_some(),
            Self::Resume => job.state() == TaskState::Paused || is_pausing(job),
            Self::Approve => job.state() == TaskState::Unapproved,
            Self::Delete => job.state().has_ended(),
        }
    }

    fn past_participle(self) -> &'static str {
        match self {
            Self::Pause => "paused",
            Self::Resume => "resumed",
            Self::Approve => "approved",
            Self::Delete => "deleted",
        }
    }
}

impl TaskIdsArgs {
    /// Applies `action` to each id in turn. A failure is reported and makes the exit code 1, but the remaining tasks
    /// are still processed.
    pub async fn apply_to_all(&self, client: &ApiClient, action: TaskAction) -> Result<ExitCode> {
        let mut code = ExitCode::SUCCESS;
        for id in &self.ids {
            let tasks = find_tasks_for_action(client, action, id).await.unwrap_or_else(|error| {
                code = report_error(&error);
                Vec::new()
            });
            for (id, task) in tasks {
                if let Err(error) = self.apply_to_one(client, action, id, &task).await {
                    code = report_error(&error);
                }
            }
        }
        Ok(code)
    }

    /// Applies `action` to `task`, which the server is to find by `id`.
    async fn apply_to_one(&self, client: &ApiClient, action: TaskAction, id: String, task: &Task) -> Result<()> {
        // Calls an RPC that takes only an id, and prints the state of the task in the reply's `$field`.
        macro_rules! call_and_print {
            ($service:ident.$call:ident($request:ident).$field:ident) => {
                self.print_reply_line(client.check_reply(client.$service().$call($request { id }).await)?, |reply| {
                    task_status_line(reply.$field.and_then(|wrapper| wrapper.task))
                })
            };
        }

        if action == TaskAction::Resume && is_pausing(task) {
            print::stderr_line(format_args!("Waiting for {} to finish pausing.", abbreviate_id(&task.id)));
            client.poll_task_until(&task.id, |task| !is_pausing(task)).await?;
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
                self.print_reply_line(reply, |reply| task_status_line(reply.task))
            }
            (TaskAction::Approve, _) => {
                let reply = client.check_reply(client.tasks().approve_task(ApproveTaskRequest { id }).await)?;
                self.print_reply_line(reply, |reply| task_status_line(reply.task))
            }
            (TaskAction::Delete, _) => {
                let reply = client.check_reply(client.tasks().delete_task(DeleteTaskRequest { id }).await)?;
                self.print_reply_line(reply, |reply| format!("{} deleted", abbreviate_id(&reply.id)))?;
                let job_path = task.spec.as_ref().and_then(|spec| spec.job_path.as_ref());
                if let Some(folder) = job_path.filter(|_| task.start_time.is_some()) {
                    let notice = format!("Its folder {folder} stays on the home storage of {}.", task.virtual_cluster);
                    print::stderr_line(sanitize_for_terminal(&notice));
                }
                Ok(())
            }
        }
    }

    /// Prints a reply on one line, as JSON or as `format_text` formats it.
    pub(super) fn print_reply_line<M: prost::Name>(&self, reply: M, format_text: impl Fn(M) -> String) -> Result<()> {
        if self.global_flags.is_json() {
            print::json_line(&reply)?;
        } else {
            print::stdout_line(format_text(reply))?;
        }
        Ok(())
    }

    /// Waits for a task to end, prints its result, and returns the exit code for that result.
    async fn wait_for_task(&self, client: &ApiClient, id: &str) -> Result<ExitCode> {
        let final_event = resumable_streams::wait_for_task_end(client, id, |_| {}).await?;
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
            let target = sweep::find_task_or_sweep(client, id).await?;
            if let TaskOrSweep::Task(task) = &target {
                print::warn_if_paused(task);
            }
            targets.push(target);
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

/// Returns the tasks that `action` applies to for the user's `id`, each with the text to send to the server as its id.
async fn find_tasks_for_action(client: &ApiClient, action: TaskAction, id: &str) -> Result<Vec<(String, Task)>> {
    let target = match action {
        TaskAction::Delete => sweep::find_task_or_sweep_to_destroy(client, id).await?,
        _ => sweep::find_task_or_sweep(client, id).await?,
    };
    let sweep = match target {
        // The server refuses to delete by a name that fits several tasks, so it must get the name.
        TaskOrSweep::Task(task) if action == TaskAction::Delete => return Ok(vec![(id.to_owned(), *task)]),
        TaskOrSweep::Task(task) => return Ok(vec![(task.id.clone(), *task)]),
        TaskOrSweep::Sweep(sweep) => sweep,
    };
    if action == TaskAction::Delete && !sweep.has_ended() {
        let unfinished = format_count((sweep.count - sweep.ended_count()) as u64, "unfinished job");
        return Err(CliError::Message(format!("sweep {id} has {unfinished}; kill it before you delete it")));
    }

    // Queued jobs are paused before the running jobs make room for them. All else goes in the order of the queue.
    let mut jobs = sweep::list_jobs(client, &sweep).await?;
    jobs.retain(|job| action.applies_to(job));
    if action != TaskAction::Pause {
        jobs.reverse();
    }
    if jobs.is_empty() {
        return Err(CliError::Message(format!("sweep {id} has no job that can be {}", action.past_participle())));
    }
    Ok(jobs.into_iter().map(|job| (job.id.clone(), job)).collect())
}

/// The arguments of `yard priority`.
#[derive(clap::Args)]
pub struct PriorityArgs {
    /// The new priority; a larger number starts sooner. The range is 100 to 200, or 1 to 1000 for an admin of the
    /// virtual cluster
    #[arg(allow_negative_numbers = true)]
    priority: i32,
    #[command(flatten)]
    pub ids: TaskIdsArgs,
}

impl PriorityArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let mut tasks = Vec::new();
        for id in &self.ids.ids {
            match sweep::find_task_or_sweep(client, id).await? {
                TaskOrSweep::Task(task) => tasks.push(*task),
                TaskOrSweep::Sweep(sweep) => {
                    let jobs = sweep::list_jobs(client, &sweep).await?;
                    tasks.extend(jobs.into_iter().rev().filter(|job| !job.state().has_ended()));
                }
            }
        }
        if tasks.is_empty() {
            return Err(CliError::Message("the sweep has ended, so its jobs keep their priorities".into()));
        }

        let mut reply = SetTaskPrioritiesResponse::default();
        for tasks in tasks.chunks(sweep::MAX_IDS_PER_CALL) {
            let priorities = tasks.iter().map(|task| TaskPriority { id: task.id.clone(), priority: self.priority });
            let request = SetTaskPrioritiesRequest { priorities: priorities.collect() };
            reply.priorities.extend(client.check_reply(client.tasks().set_task_priorities(request).await)?.priorities);
        }

        let format_line = |(task, TaskPriority { id, priority }): (&Task, &TaskPriority)| {
            let remark = match *priority {
                actual if actual == self.priority => "",
                _ if task.state().has_ended() => " (a task that has ended keeps its priority)",
                1 | 1000 => " (the range is 1 to 1000)",
                _ => " (the range is 100 to 200 unless you are an admin)",
            };
            format!("{} has priority {priority}{remark}", abbreviate_id(id))
        };
        let lines = Vec::from_iter(tasks.iter().zip(&reply.priorities).map(format_line));
        self.ids.global_flags.print_reply(&reply, |_| lines.join("\n"))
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
