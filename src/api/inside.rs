//! The calls about what a task has inside that are not streams: commands, endpoints, and links to those.

use super::{Api, sessions::to_run, submit::check_request_id};
use crate::{
    domain::{
        Error, Result,
        access::Caller,
        error::{AtField, require},
        id::position,
        spec::check_command,
        supplies::Supplies,
    },
    proto::*,
};

/// A command's output and arguments, at their limits.
const LARGEST_COMMAND_BYTES: u64 = 100 << 10;

impl Api {
    pub(super) async fn add_command(&self, caller: &Caller, request: AddCommandRequest) -> Result<JobCommand> {
        let AddCommandRequest { id, command, replica, request_id } = request;
        let target = |id| format!("task {id}{}", to_run(&command));
        let (job, deed) = self.aim(caller, None, ("id", &id), target).await?;
        let added = async {
            let permit = caller.may_add_command(&job)?;
            require(job.kind == TaskKind::Job, || {
                format!("it is a {}, and only a job takes added commands", job.kind.word())
            })
            .at("id")?;
            check_command(&command).at("command")?;
            check_request_id(&request_id)?;
            self.store.add_command(&permit, &deed, (command, &replica), &request_id).await
        };
        self.audited(deed.clone(), added.await).await
    }

    pub(super) async fn commands(&self, caller: &Caller, request: ListCommandsRequest) -> Result<ListCommandsResponse> {
        let after = position(&request.page_token).at("page_token")?.unwrap_or(0);
        let rows = self.page_rows(request.page_size)?.min(self.limits.page_bytes / LARGEST_COMMAND_BYTES).max(1);
        let permit = self.access.readable(caller, Some(TaskKind::Job), "id", &request.id).await?;
        let mut commands = self.store.commands(&permit, after, rows + 1).await?;
        let more = commands.split_off(commands.len().min(rows as usize));
        let last = commands.last().filter(|_| !more.is_empty()).map(|last| last.number.to_string());
        Ok(ListCommandsResponse { next_page_token: last.unwrap_or_default(), commands })
    }

    pub(super) async fn add_endpoint(&self, caller: &Caller, id: &str, port: Port) -> Result<Endpoint> {
        let (task, deed) = self.aim(caller, None, ("id", id), |id| format!("task {id}")).await?;
        let added = async {
            let permit = caller.may_add_port(&task, port.clone())?;
            let asked = Supplies { exposed: port.expose.is_some(), ..Supplies::default() };
            self.launcher.check(&asked).map_err(Error::refused)?;
            self.store.add_port(permit).await
        };
        let task = self.audited(deed, added.await).await?;
        let stored = task.ports().into_iter().enumerate().find(|(_, each)| each.name == port.name);
        let (place, port) = stored.ok_or_else(|| Error::internal("a port that was added is not among the task's"))?;
        self.gateway.endpoint(&task, place, &port).await
    }

    pub(super) async fn endpoints(&self, caller: &Caller, id: &str) -> Result<Vec<Endpoint>> {
        self.gateway.endpoints(&caller.may_visit(&self.access.task(caller, None, "id", id).await?)?).await
    }

    pub(super) async fn link(&self, caller: &Caller, request: CreateOpenLinkRequest) -> Result<CreateOpenLinkResponse> {
        let (task, deed) = self.aim(caller, None, ("task_id", &request.task_id), |id| format!("task {id}")).await?;
        let link = async { self.gateway.create_link(caller, &caller.may_visit(&task)?, &request.endpoint).await };
        let link = self.audited(deed.clone(), link.await).await?;
        self.store.record(deed.with_detail(&request), None).await.map(|()| link)
    }
}
