//! Implements the commands that take several ids: `wait`, `kill`, `pause`, `resume`, `approve`, `priority` and
//! `delete`.
//!
//! `wait` and `kill` also take the id of a sweep, which is a set of jobs submitted together.

use std::process::ExitCode;

use clap::builder::NonEmptyStringValueParser;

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
    domain::base::amount::format_count,
    proto::*,
};

/// The arguments of a command that takes one or more ids.
#[derive(clap::Args)]
pub struct TaskIdsArgs {
    /// Task ids, or the first four or more characters of each
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

/// The arguments of `yard kill`.
#[derive(clap::Args)]
#[command(mut_arg("ids", |ids| ids.required(false).required_unless_present("owner")))]
pub struct KillArgs {
    /// Kill every unfinished task of this user
    #[arg(long, value_name = "USER", conflicts_with = "ids", value_parser = NonEmptyStringValueParser::new())]
    owner: Option<String>,
    /// With --owner, kill only the tasks in this virtual cluster
    #[arg(long, requires = "owner", conflicts_with = "ids", value_parser = NonEmptyStringValueParser::new())]
    vc: Option<String>,
    #[command(flatten)]
    pub ids: TaskIdsArgs,
}

impl KillArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let Some(owner) = &self.owner else { return self.ids.apply_to_all(client, TaskAction::Kill).await };
        let virtual_cluster = self.vc.clone().unwrap_or_default();
        let request = KillTasksRequest { owner: owner.clone(), virtual_cluster, ..KillTasksRequest::default() };
        let reply = client.check_reply(client.tasks().kill_tasks(request).await)?;
        self.ids.global_flags.print_reply(&reply, |reply| {
            let tasks = format_count(reply.killed_count.unsigned_abs().into(), "task");
            sanitize_for_terminal(&format!("Killed {tasks} of {owner}."))
        })
    }
}

/// What a command does to each task that it names.
#[derive(Clone, Copy)]
pub enum TaskAction {
    Kill,
    Pause,
    Resume,
    Approve,
    Delete,
}

impl TaskIdsArgs {
    /// Applies `action` to each id in turn. A failure is reported and makes the exit code 1, but the remaining ids are
    /// still processed.
    pub async fn apply_to_all(&self, client: &ApiClient, action: TaskAction) -> Result<ExitCode> {
        let mut code = ExitCode::SUCCESS;
        for id in &self.ids {
            let outcome = self.apply_to_one(client, action, id.clone()).await;
            if let Err(error) = sweep::with_sweep_hint(client, id, outcome).await {
                code = report_error(&error);
            }
        }
        Ok(code)
    }

    async fn apply_to_one(&self, client: &ApiClient, action: TaskAction, id: String) -> Result<()> {
        // Calls an RPC that takes only an id, and prints the state of the task in the reply's `$field`.
        macro_rules! call_and_print {
            ($service:ident.$call:ident($request:ident).$field:ident) => {
                self.print_reply_line(client.check_reply(client.$service().$call($request { id }).await)?, |reply| {
                    task_status_line(reply.$field.and_then(|wrapper| wrapper.task))
                })
            };
        }

        // Each kind of task has its own service for killing, pausing and resuming, so the kind is looked up first.
        let kind = if matches!(action, TaskAction::Kill | TaskAction::Pause | TaskAction::Resume) {
            match sweep::find_task_or_sweep(client, &id).await? {
                TaskOrSweep::Task(task) => task.kind(),
                TaskOrSweep::Sweep(sweep) if matches!(action, TaskAction::Kill) => {
                    return self.kill_sweep(client, &sweep.id).await;
                }
                TaskOrSweep::Sweep(_) => return Err(sweep::id_is_a_sweep_error(&id)),
            }
        } else {
            TaskKind::Unspecified
        };

        match (action, kind) {
            (TaskAction::Kill, TaskKind::Notebook) => {
                call_and_print!(notebooks.kill_notebook(KillNotebookRequest).notebook)
            }
            (TaskAction::Kill, TaskKind::Shell) => call_and_print!(shells.kill_shell(KillShellRequest).shell),
            (TaskAction::Kill, TaskKind::Tensorboard) => {
                call_and_print!(tensorboards.kill_tensorboard(KillTensorboardRequest).tensorboard)
            }
            (TaskAction::Kill, _) => call_and_print!(jobs.kill_job(KillJobRequest).job),
            (TaskAction::Pause, TaskKind::Job) => call_and_print!(jobs.pause_job(PauseJobRequest).job),
            (TaskAction::Pause, TaskKind::Notebook) => {
                call_and_print!(notebooks.pause_notebook(PauseNotebookRequest).notebook)
            }
            (TaskAction::Resume, TaskKind::Job) => call_and_print!(jobs.resume_job(ResumeJobRequest).job),
            (TaskAction::Resume, TaskKind::Notebook) => {
                call_and_print!(notebooks.resume_notebook(ResumeNotebookRequest).notebook)
            }
            (TaskAction::Resume, _) => {
                let reply = client.check_reply(client.tasks().resume_task(ResumeTaskRequest { id }).await)?;
                self.print_reply_line(reply, |reply| task_status_line(reply.task))
            }
            (TaskAction::Pause, _) => {
                Err(CliError::Message(format!("{id} is a {}; only jobs and notebooks pause and resume", kind.as_str())))
            }
            (TaskAction::Approve, _) => {
                let reply = client.check_reply(client.tasks().approve_task(ApproveTaskRequest { id }).await)?;
                self.print_reply_line(reply, |reply| task_status_line(reply.task))
            }
            (TaskAction::Delete, _) => {
                let reply = client.check_reply(client.tasks().delete_task(DeleteTaskRequest { id }).await)?;
                self.print_reply_line(reply, |reply| format!("{} deleted", abbreviate_id(&reply.id)))
            }
        }
    }

    async fn kill_sweep(&self, client: &ApiClient, sweep_id: &str) -> Result<()> {
        let request = KillTasksRequest { sweep_id: sweep_id.to_owned(), ..Default::default() };
        let reply = client.check_reply(client.tasks().kill_tasks(request).await)?;
        self.print_reply_line(reply, |reply| {
            format!("{} Killed the sweep's unfinished jobs: {}.", abbreviate_id(sweep_id), reply.killed_count)
        })
    }

    /// Prints a reply on one line, as JSON or as `format_text` formats it.
    fn print_reply_line<M: prost::Name>(&self, reply: M, format_text: impl Fn(M) -> String) -> Result<()> {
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
        let priorities =
            self.ids.ids.iter().map(|id| TaskPriority { id: id.clone(), priority: self.priority }).collect();
        let reply =
            client.check_reply(client.tasks().set_task_priorities(SetTaskPrioritiesRequest { priorities }).await)?;

        let format_line = |TaskPriority { id, priority }: &TaskPriority| {
            let remark = match *priority {
                actual if actual == self.priority => "",
                1 | 1000 => " (the range is 1 to 1000, and a task that has ended keeps its priority)",
                _ => " (the range is 100 to 200 unless you are an admin, and a task that has ended keeps its priority)",
            };
            format!("{} has priority {priority}{remark}", abbreviate_id(id))
        };
        self.ids
            .global_flags
            .print_reply(&reply, |reply| Vec::from_iter(reply.priorities.iter().map(format_line)).join("\n"))
    }
}

fn task_status_line(task: Option<Task>) -> String {
    let task = task.unwrap_or_default();
    format!(
        "{} {} {}",
        abbreviate_id(&task.id),
        print::state_style(task.state()).apply_to(task.state().as_str()),
        sanitize_for_terminal(&task.message)
    )
}
