//! Implements the unary calls that add a command or an endpoint to a task, list them, remove an endpoint, or make a
//! login link.
//!
//! An added command is an extra command that runs inside a running job. An endpoint is a task's named HTTP port,
//! together with the address at which users reach that port.

use super::{Api, streams::exec_and_tunnel::command_audit_suffix};
use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            id::parse_cursor,
        },
        spec::check_exec_command,
        submit::launch_checks::check_request_id,
        tenancy::{access::Caller, task_inputs::TaskInputs},
    },
    proto::*,
};

/// The size of a command's record when its arguments and its output are both at their limits.
const MAX_COMMAND_RECORD_BYTES: u64 = 100 << 10;

impl Api {
    /// Implements AddCommand. The call returns once the command is stored, and the control loops run the command later.
    pub(super) async fn add_command(&self, caller: &Caller, request: AddCommandRequest) -> Result<JobCommand> {
        let AddCommandRequest { id, command, replica, request_id } = request;
        let describe_target = |id| format!("task {id}{}", command_audit_suffix(&command));
        let (job, audit_entry) = self.resolve_task_with_audit_entry(caller, None, ("id", &id), describe_target).await?;
        let added = async {
            let permit = caller.authorize_add_command(&job)?;
            require(job.kind == TaskKind::Job, || {
                format!("the task is a {}, and only a job takes added commands", job.kind.as_str())
            })
            .at_field("id")?;
            check_exec_command(&command).at_field("command")?;
            check_request_id(&request_id)?;
            self.store.add_command(&permit, &audit_entry, (command, &replica), &request_id).await
        };
        self.audit_if_refused(audit_entry.clone(), added.await).await
    }

    pub(super) async fn list_commands(
        &self,
        caller: &Caller,
        request: ListCommandsRequest,
    ) -> Result<ListCommandsResponse> {
        let after = parse_cursor(&request.page_token).at_field("page_token")?.unwrap_or(0);
        let max_rows =
            self.effective_page_size(request.page_size)?.min(self.limits.page_bytes / MAX_COMMAND_RECORD_BYTES).max(1);
        let permit = self.access.authorize_task_read(caller, Some(TaskKind::Job), "id", &request.id).await?;

        let mut commands = self.store.list_commands(&permit, after, max_rows + 1).await?;
        let has_more = commands.len() > max_rows as usize;
        commands.truncate(max_rows as usize);
        let next_page_token =
            commands.last().filter(|_| has_more).map(|last| last.number.to_string()).unwrap_or_default();
        Ok(ListCommandsResponse { next_page_token, commands })
    }

    /// Implements AddEndpoint: adds `port` to the task `id`, and returns the port's endpoint.
    pub(super) async fn add_endpoint(&self, caller: &Caller, id: &str, port: Port) -> Result<Endpoint> {
        let (task, audit_entry) =
            self.resolve_task_with_audit_entry(caller, None, ("id", id), |id| format!("task {id}")).await?;
        let added = async {
            let permit = caller.authorize_add_port(&task, port.clone())?;
            let inputs = TaskInputs { is_exposed: port.expose.is_some(), ..TaskInputs::default() };
            self.launcher.check_task_inputs(&inputs).map_err(Error::refused)?;
            self.store.change_port(permit).await
        };
        let task = self.audit_if_refused(audit_entry, added.await).await?;

        let stored = task.ports_by_position().find(|(_, stored_port)| stored_port.name == port.name);
        let (port_index, port) =
            stored.ok_or_else(|| Error::internal("a port that was added is not among the task's ports"))?;
        self.gateway.describe_endpoint(&task, port_index, &port).await
    }

    pub(super) async fn remove_endpoint(&self, caller: &Caller, id: &str, name: &str) -> Result<()> {
        let (task, audit_entry) =
            self.resolve_task_with_audit_entry(caller, None, ("id", id), |id| format!("task {id}")).await?;
        let removed = async { self.store.change_port(caller.authorize_remove_port(&task, name)?).await };
        self.audit_if_refused(audit_entry, removed.await).await.map(drop)
    }

    pub(super) async fn list_endpoints(&self, caller: &Caller, id: &str) -> Result<Vec<Endpoint>> {
        let task = self.access.resolve_task(caller, None, "id", id).await?;
        let permit = caller.authorize_endpoint_access(&task)?;
        self.gateway.list_endpoints(&permit).await
    }

    /// Implements CreateOpenLink, which returns a one-time link that logs a browser in to one of a task's endpoints.
    pub(super) async fn create_open_link(
        &self,
        caller: &Caller,
        request: CreateOpenLinkRequest,
    ) -> Result<CreateOpenLinkResponse> {
        let (task, audit_entry) = self
            .resolve_task_with_audit_entry(caller, None, ("task_id", &request.task_id), |id| format!("task {id}"))
            .await?;
        let link = async {
            let permit = caller.authorize_endpoint_access(&task)?;
            self.gateway.create_login_link(caller, &permit, &request.endpoint).await
        };
        let link = self.audit_if_refused(audit_entry.clone(), link.await).await?;
        self.store.record_audit_entry(audit_entry.with_detail(&request), None).await?;
        Ok(link)
    }
}
