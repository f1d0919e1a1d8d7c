//! The commands that take several ids: `wait`, `kill`, `pause`, `resume`, `approve`, `priority` and `delete`.

use std::process::ExitCode;

use clap::builder::NonEmptyStringValueParser;

use super::{
    Client, Common, Failure, Result, follow,
    print::{self, plain, short},
    report,
    sweep::{self, Named},
};
use crate::{domain::amount::counted, proto::*};

#[derive(clap::Args)]
pub struct Ids {
    /// Task ids, or the first four or more characters of each
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
    #[command(flatten)]
    pub common: Common,
}

#[derive(clap::Args)]
#[command(mut_arg("ids", |ids| ids.required(false).required_unless_present("owner")))]
pub struct Kill {
    /// Kill every unfinished task of this user
    #[arg(long, value_name = "USER", conflicts_with = "ids", value_parser = NonEmptyStringValueParser::new())]
    owner: Option<String>,
    /// With --owner: only the tasks in this virtual cluster
    #[arg(long, requires = "owner", conflicts_with = "ids", value_parser = NonEmptyStringValueParser::new())]
    vc: Option<String>,
    #[command(flatten)]
    pub ids: Ids,
}

impl Kill {
    pub async fn execute(&self, client: &Client) -> Result<ExitCode> {
        let Some(owner) = &self.owner else { return self.ids.act(client, Action::Kill).await };
        let virtual_cluster = self.vc.clone().unwrap_or_default();
        let request = KillTasksRequest { owner: owner.clone(), virtual_cluster, ..KillTasksRequest::default() };
        self.ids.common.show(&client.reply(client.tasks().kill_tasks(request).await)?, |reply| {
            plain(&format!("Killed {} of {owner}.", counted(reply.killed_count.unsigned_abs().into(), "task")))
        })
    }
}

#[derive(Clone, Copy)]
pub enum Action {
    Kill,
    Pause,
    Resume,
    Approve,
    Delete,
}

impl Ids {
    /// One id's failure does not keep the others from their turn.
    pub async fn act(&self, client: &Client, action: Action) -> Result<ExitCode> {
        let mut code = ExitCode::SUCCESS;
        for id in &self.ids {
            if let Err(failure) = sweep::or_hint(client, id, self.act_on(client, action, id.clone()).await).await {
                code = report(&failure);
            }
        }
        Ok(code)
    }

    async fn act_on(&self, client: &Client, action: Action, id: String) -> Result<()> {
        macro_rules! order {
            ($service:ident.$call:ident($request:ident).$field:ident) => {
                self.tell(client.reply(client.$service().$call($request { id }).await)?, |reply| {
                    status(reply.$field.and_then(|it| it.task))
                })
            };
        }
        // Each kind has a service of its own for these.
        let by_kind = matches!(action, Action::Kill | Action::Pause | Action::Resume);
        let kind = match if by_kind { Some(sweep::find(client, &id).await?) } else { None } {
            Some(Named::Sweep(Sweep { id: sweep_id, .. })) if matches!(action, Action::Kill) => {
                let reply = client.reply(
                    client
                        .tasks()
                        .kill_tasks(KillTasksRequest { sweep_id: sweep_id.clone(), ..Default::default() })
                        .await,
                )?;
                return self.tell(reply, |reply| {
                    format!("{} Killed the {} of its jobs that had not ended.", short(&sweep_id), reply.killed_count)
                });
            }
            Some(Named::Sweep(_)) => return Err(sweep::not_a_task(&id)),
            Some(Named::Task(task)) => task.kind(),
            None => TaskKind::Unspecified,
        };
        match (action, kind) {
            (Action::Kill, TaskKind::Notebook) => order!(notebooks.kill_notebook(KillNotebookRequest).notebook),
            (Action::Kill, TaskKind::Shell) => order!(shells.kill_shell(KillShellRequest).shell),
            (Action::Kill, TaskKind::Tensorboard) => {
                order!(tensorboards.kill_tensorboard(KillTensorboardRequest).tensorboard)
            }
            (Action::Kill, _) => order!(jobs.kill_job(KillJobRequest).job),
            (Action::Pause, TaskKind::Job) => order!(jobs.pause_job(PauseJobRequest).job),
            (Action::Pause, TaskKind::Notebook) => order!(notebooks.pause_notebook(PauseNotebookRequest).notebook),
            (Action::Resume, TaskKind::Job) => order!(jobs.resume_job(ResumeJobRequest).job),
            (Action::Resume, TaskKind::Notebook) => order!(notebooks.resume_notebook(ResumeNotebookRequest).notebook),
            (Action::Resume, _) => {
                let reply = client.reply(client.tasks().resume_task(ResumeTaskRequest { id }).await)?;
                self.tell(reply, |reply| status(reply.task))
            }
            (Action::Pause, _) => {
                Err(Failure::Input(format!("{id} is a {}; only jobs and notebooks pause and resume", kind.word())))
            }
            (Action::Approve, _) => {
                let reply = client.reply(client.tasks().approve_task(ApproveTaskRequest { id }).await)?;
                self.tell(reply, |reply| status(reply.task))
            }
            (Action::Delete, _) => {
                let reply = client.reply(client.tasks().delete_task(DeleteTaskRequest { id }).await)?;
                self.tell(reply, |reply| format!("{} deleted", short(&reply.id)))
            }
        }
    }

    fn tell<M: prost::Name>(&self, reply: M, text: impl Fn(M) -> String) -> Result<()> {
        if self.common.is_json() { print::json_line(&reply) } else { print::line(text(reply)) }.map_err(Failure::Output)
    }

    async fn wait_for(&self, client: &Client, id: &str) -> Result<ExitCode> {
        let end = follow::to_end(client, id, |_| {}).await?;
        if self.common.is_json() {
            print::json_line(&GetTaskResponse { task: Some(client.task(id).await?) })?;
        } else {
            print::progress(&end);
        }
        Ok(print::exit_code(end.state(), end.exit_code))
    }

    pub async fn wait(&self, client: &Client) -> Result<ExitCode> {
        // A mistyped last id must not show only after hours of waiting for the first.
        let mut ids = Vec::new();
        for id in &self.ids {
            let named = sweep::find(client, id).await?;
            if let Named::Task(task) = &named {
                print::note_if_paused(task);
            }
            ids.push(named);
        }
        let mut code = ExitCode::SUCCESS;
        for named in ids {
            let own = match named {
                Named::Task(task) => self.wait_for(client, &task.id).await,
                Named::Sweep(it) => sweep::wait(client, &self.common, &it.id).await,
            }?;
            if code == ExitCode::SUCCESS {
                code = own;
            }
        }
        Ok(code)
    }
}

#[derive(clap::Args)]
pub struct Priority {
    /// Larger starts sooner: from 100 to 200, or for an admin of the virtual cluster from 1 to 1000
    #[arg(allow_negative_numbers = true)]
    priority: i32,
    #[command(flatten)]
    pub ids: Ids,
}

impl Priority {
    pub async fn execute(&self, client: &Client) -> Result<ExitCode> {
        let priorities =
            self.ids.ids.iter().map(|id| TaskPriority { id: id.clone(), priority: self.priority }).collect();
        let reply = client.reply(client.tasks().set_task_priorities(SetTaskPrioritiesRequest { priorities }).await)?;
        let line = |TaskPriority { id, priority }: &TaskPriority| {
            let why = match *priority {
                same if same == self.priority => "",
                1 | 1000 => " (the range is 1 to 1000, and a task that has ended keeps its own)",
                _ => " (all but admins have the range 100 to 200, and a task that has ended keeps its own)",
            };
            format!("{} has priority {priority}{why}", short(id))
        };
        self.ids.common.show(&reply, |reply| Vec::from_iter(reply.priorities.iter().map(line)).join("\n"))
    }
}

fn status(task: Option<Task>) -> String {
    let task = task.unwrap_or_default();
    format!(
        "{} {} {}",
        short(&task.id),
        print::colour(task.state()).apply_to(task.state().word()),
        plain(&task.message)
    )
}
