//! The commands that take several ids: `wait`, `kill`, `pause`, `resume`, `approve`, `priority` and `delete`.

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

#[derive(clap::Args)]
pub struct TaskIdsArgs {
    /// Task ids, or the first four or more characters of each
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
    #[command(flatten)]
    pub common: GlobalFlags,
}

#[derive(clap::Args)]
#[command(mut_arg("ids", |ids| ids.required(false).required_unless_present("owner")))]
pub struct KillArgs {
    /// Kill every unfinished task of this user
    #[arg(long, value_name = "USER", conflicts_with = "ids", value_parser = NonEmptyStringValueParser::new())]
    owner: Option<String>,
    /// With --owner: only the tasks in this virtual cluster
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
        self.ids.common.print_reply(&client.check_reply(client.tasks().kill_tasks(request).await)?, |reply| {
            sanitize_for_terminal(&format!(
                "Killed {} of {owner}.",
                format_count(reply.killed_count.unsigned_abs().into(), "task")
            ))
        })
    }
}

#[derive(Clone, Copy)]
pub enum TaskAction {
    Kill,
    Pause,
    Resume,
    Approve,
    Delete,
}

impl TaskIdsArgs {
    /// One id's failure does not keep the others from their turn.
    pub async fn apply_to_all(&self, client: &ApiClient, action: TaskAction) -> Result<ExitCode> {
        let mut code = ExitCode::SUCCESS;
        for id in &self.ids {
            if let Err(failure) =
                sweep::with_sweep_hint(client, id, self.apply_to_one(client, action, id.clone()).await).await
            {
                code = report_error(&failure);
            }
        }
        Ok(code)
    }

    async fn apply_to_one(&self, client: &ApiClient, action: TaskAction, id: String) -> Result<()> {
        macro_rules! order {
            ($service:ident.$call:ident($request:ident).$field:ident) => {
                self.print_reply_line(client.check_reply(client.$service().$call($request { id }).await)?, |reply| {
                    task_status_line(reply.$field.and_then(|it| it.task))
                })
            };
        }
        // Each kind has a service of its own for these.
        let by_kind = matches!(action, TaskAction::Kill | TaskAction::Pause | TaskAction::Resume);
        let kind = match if by_kind { Some(sweep::find_task_or_sweep(client, &id).await?) } else { None } {
            Some(TaskOrSweep::Sweep(Sweep { id: sweep_id, .. })) if matches!(action, TaskAction::Kill) => {
                let reply = client.check_reply(
                    client
                        .tasks()
                        .kill_tasks(KillTasksRequest { sweep_id: sweep_id.clone(), ..Default::default() })
                        .await,
                )?;
                return self.print_reply_line(reply, |reply| {
                    format!(
                        "{} Killed the {} of its jobs that had not ended.",
                        abbreviate_id(&sweep_id),
                        reply.killed_count
                    )
                });
            }
            Some(TaskOrSweep::Sweep(_)) => return Err(sweep::id_is_a_sweep_error(&id)),
            Some(TaskOrSweep::Task(task)) => task.kind(),
            None => TaskKind::Unspecified,
        };
        match (action, kind) {
            (TaskAction::Kill, TaskKind::Notebook) => order!(notebooks.kill_notebook(KillNotebookRequest).notebook),
            (TaskAction::Kill, TaskKind::Shell) => order!(shells.kill_shell(KillShellRequest).shell),
            (TaskAction::Kill, TaskKind::Tensorboard) => {
                order!(tensorboards.kill_tensorboard(KillTensorboardRequest).tensorboard)
            }
            (TaskAction::Kill, _) => order!(jobs.kill_job(KillJobRequest).job),
            (TaskAction::Pause, TaskKind::Job) => order!(jobs.pause_job(PauseJobRequest).job),
            (TaskAction::Pause, TaskKind::Notebook) => order!(notebooks.pause_notebook(PauseNotebookRequest).notebook),
            (TaskAction::Resume, TaskKind::Job) => order!(jobs.resume_job(ResumeJobRequest).job),
            (TaskAction::Resume, TaskKind::Notebook) => {
                order!(notebooks.resume_notebook(ResumeNotebookRequest).notebook)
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

    fn print_reply_line<M: prost::Name>(&self, reply: M, text: impl Fn(M) -> String) -> Result<()> {
        if self.common.is_json() { print::json_line(&reply) } else { print::stdout_line(text(reply)) }
            .map_err(CliError::Output)
    }

    async fn wait_for_task(&self, client: &ApiClient, id: &str) -> Result<ExitCode> {
        let end = resumable_streams::wait_for_task_end(client, id, |_| {}).await?;
        if self.common.is_json() {
            print::json_line(&GetTaskResponse { task: Some(client.get_task(id).await?) })?;
        } else {
            print::event_to_stderr(&end);
        }
        Ok(print::task_exit_code(end.state(), end.exit_code))
    }

    pub async fn wait_for_all(&self, client: &ApiClient) -> Result<ExitCode> {
        // A mistyped last id must not show only after hours of waiting for the first.
        let mut ids = Vec::new();
        for id in &self.ids {
            let named = sweep::find_task_or_sweep(client, id).await?;
            if let TaskOrSweep::Task(task) = &named {
                print::warn_if_paused(task);
            }
            ids.push(named);
        }
        let mut code = ExitCode::SUCCESS;
        for named in ids {
            let own = match named {
                TaskOrSweep::Task(task) => self.wait_for_task(client, &task.id).await,
                TaskOrSweep::Sweep(it) => sweep::wait_for_sweep(client, &self.common, &it.id).await,
            }?;
            if code == ExitCode::SUCCESS {
                code = own;
            }
        }
        Ok(code)
    }
}

#[derive(clap::Args)]
pub struct PriorityArgs {
    /// Larger starts sooner: from 100 to 200, or for an admin of the virtual cluster from 1 to 1000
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
        let line = |TaskPriority { id, priority }: &TaskPriority| {
            let why = match *priority {
                same if same == self.priority => "",
                1 | 1000 => " (the range is 1 to 1000, and a task that has ended keeps its own)",
                _ => " (all but admins have the range 100 to 200, and a task that has ended keeps its own)",
            };
            format!("{} has priority {priority}{why}", abbreviate_id(id))
        };
        self.ids.common.print_reply(&reply, |reply| Vec::from_iter(reply.priorities.iter().map(line)).join("\n"))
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
