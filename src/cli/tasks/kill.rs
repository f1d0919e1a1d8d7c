//! Implements `yard kill`, which ends the tasks and sweeps that it names, or all the tasks that a filter selects.

use std::process::ExitCode;

use super::{
    manage::{TaskIdsArgs, task_status_line},
    sweep::{self, TaskOrSweep},
};
use crate::{
    cli::{
        ApiClient, CliError, Result,
        input::{confirmation, task_filter::TaskFilterFlags},
        output::print::{abbreviate_id, sanitize_for_terminal},
        report_error,
    },
    domain::base::amount::format_count,
    proto::*,
};

/// On a terminal, the command asks before it kills more tasks than this by a filter or by a sweep's id.
const MAX_TASKS_WITHOUT_ASKING: usize = 5;

/// The arguments of `yard kill`.
#[derive(clap::Args)]
#[command(mut_arg("ids", |ids| ids.required(false).required_unless_present("filter").conflicts_with("filter")))]
pub struct KillArgs {
    /// Do not ask before killing many tasks
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    filter: TaskFilterFlags,
    #[command(flatten)]
    pub ids: TaskIdsArgs,
}

impl KillArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        if !self.yes && self.filter.to_filter() == (TaskFilter { all_owners: true, ..TaskFilter::default() }) {
            return Err(CliError::Message(
                "--all by itself selects the tasks of every user; add a filter such as --owner, or add --yes".into(),
            ));
        }
        if self.ids.ids.is_empty() {
            return self.kill_by_filter(client).await;
        }
        let mut code = ExitCode::SUCCESS;
        for id in &self.ids.ids {
            if let Err(error) = self.kill_by_id(client, id.clone()).await {
                code = report_error(&error);
            }
        }
        Ok(code)
    }

    /// Asks whether to kill `count` tasks, if they are many and the user is at a terminal. Fails unless the user
    /// agrees.
    fn confirm(&self, count: usize, description: &str) -> Result<()> {
        if self.yes || count <= MAX_TASKS_WITHOUT_ASKING || !confirmation::can_ask() {
            return Ok(());
        }
        match confirmation::ask(&format!("Kill {count} {description}?"))? {
            true => Ok(()),
            false => Err(CliError::Message("nothing was killed".into())),
        }
    }

    /// Kills one task or one sweep. The server gets `id` as it was typed, and refuses a name that fits several tasks.
    async fn kill_by_id(&self, client: &ApiClient, id: String) -> Result<()> {
        // Calls an RPC that takes only an id, and prints the state of the task in the reply's `$field`.
        macro_rules! call_and_print {
            ($service:ident.$call:ident($request:ident).$field:ident) => {
                self.ids
                    .global_flags
                    .print_reply_line(client.check_reply(client.$service().$call($request { id }).await)?, |reply| {
                        task_status_line(reply.$field.and_then(|wrapper| wrapper.task))
                    })
            };
        }

        match sweep::find_task_or_sweep_to_destroy(client, &id).await? {
            TaskOrSweep::Task(task) => match task.kind() {
                TaskKind::Notebook => call_and_print!(notebooks.kill_notebook(KillNotebookRequest).notebook),
                TaskKind::Shell => call_and_print!(shells.kill_shell(KillShellRequest).shell),
                TaskKind::Tensorboard => {
                    call_and_print!(tensorboards.kill_tensorboard(KillTensorboardRequest).tensorboard)
                }
                _ => call_and_print!(jobs.kill_job(KillJobRequest).job),
            },
            TaskOrSweep::Sweep(sweep) => {
                let short_id = abbreviate_id(&sweep.id);
                self.confirm((sweep.count - sweep.ended_count()) as usize, &format!("jobs of sweep {short_id}"))?;
                let request = KillTasksRequest { sweep_id: sweep.id.clone(), ..KillTasksRequest::default() };
                self.ids.global_flags.print_reply_line(
                    client.check_reply(client.tasks().kill_tasks(request).await)?,
                    |reply| {
                        let jobs = format_count(reply.killed_count.unsigned_abs().into(), "job");
                        format!("{jobs} of sweep {short_id} killed.")
                    },
                )
            }
        }
    }

    /// Kills the unfinished tasks that the filter selects, newest first, so that no queued task starts in the place of
    /// a task that was killed.
    async fn kill_by_filter(&self, client: &ApiClient) -> Result<ExitCode> {
        let filter = self.filter.to_filter();
        let states = (1..).map_while(|number| TaskState::try_from(number).ok()).filter(|state| !state.has_ended());
        let is_selected = |state: &i32| filter.states.is_empty() || filter.states.contains(state);
        let states = Vec::from_iter(states.map(i32::from).filter(is_selected));
        if states.is_empty() {
            return Err(CliError::Message("a task in that state has ended; to remove it, use `yard delete`".into()));
        }
        let tasks = client.list_all_tasks(TaskFilter { states, ..filter.clone() }).await?;
        let newest_name = tasks.first().map_or("", |task| &task.name);
        self.confirm(tasks.len(), &format!("tasks, of which the newest is {newest_name}"))?;

        // The server can kill all of one owner's tasks by itself, and then also finds those that were submitted since.
        let TaskFilter { owner, virtual_cluster, .. } = filter.clone();
        let by_owner =
            TaskFilter { owner: owner.clone(), virtual_cluster: virtual_cluster.clone(), ..Default::default() };
        let requests = if !owner.is_empty() && filter == by_owner {
            vec![KillTasksRequest { owner, virtual_cluster, ..KillTasksRequest::default() }]
        } else {
            let to_request = |tasks: &[Task]| KillTasksRequest {
                ids: tasks.iter().map(|task| task.id.clone()).collect(),
                ..KillTasksRequest::default()
            };
            tasks.chunks(sweep::MAX_IDS_PER_CALL).map(to_request).collect()
        };

        let mut total = KillTasksResponse::default();
        for request in requests {
            total.killed_count += client.check_reply(client.tasks().kill_tasks(request).await)?.killed_count;
        }
        self.ids.global_flags.print_reply(&total, |total| {
            let tasks = format_count(total.killed_count.unsigned_abs().into(), "task");
            let of_owner = if filter.owner.is_empty() { String::new() } else { format!(" of {}", filter.owner) };
            sanitize_for_terminal(&format!("Killed {tasks}{of_owner}."))
        })
    }
}
