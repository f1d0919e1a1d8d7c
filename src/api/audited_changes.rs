//! Holds the shared steps of all calls that change something.
//!
//! Each such call is recorded in the audit log. If the call succeeds, the store commits its audit entry together with
//! the change. If the call is refused, the code in this file writes the audit entry before the caller gets the error.

use super::Api;
use crate::{
    auth::{LookupMatches, LookupTarget, SelectMatch},
    domain::{
        Error, Result,
        base::{
            amount::format_count,
            error::{AtField, require},
        },
        quoted,
        spec::update::SpecUpdate,
        tenancy::{
            access::{Caller, ON_BEHALF_OF_HEADER, Permit, TaskIdentity, TaskOperation, TaskOperationAccess},
            audit::AuditEntry,
            edit::DirectoryEditor,
        },
    },
    proto::{KillTasksRequest, Task, TaskKind, TaskPriority, UpdateTaskRequest},
};

const MAX_TASKS_PER_REQUEST: usize = 1000;

/// Checks that the request selects its tasks in exactly one way.
fn check_kill_request(request: &KillTasksRequest) -> Result<()> {
    let KillTasksRequest { ids, sweep_id, owner, virtual_cluster } = request;
    let selectors = [!ids.is_empty(), !sweep_id.is_empty(), !owner.is_empty()];
    let has_one_selector = selectors.into_iter().filter(|is_set| *is_set).count() == 1;
    let problem = || format!("give from 1 to {MAX_TASKS_PER_REQUEST} task ids, or else a sweep_id or an owner");
    require(has_one_selector && ids.len() <= MAX_TASKS_PER_REQUEST, problem).at_field("ids")?;
    require(virtual_cluster.is_empty() || !owner.is_empty(), || "needs an owner".into()).at_field("virtual_cluster")
}

impl Api {
    /// Records `audit_entry` if `outcome` is a refusal, and returns `outcome`. A refusal is an error with which the
    /// server decided against the request, as opposed to a failure such as a database outage.
    pub(super) async fn audit_if_refused<T>(&self, audit_entry: AuditEntry, outcome: Result<T>) -> Result<T> {
        if let Some(refusal) = outcome.as_ref().err().filter(|error| error.is_refusal()) {
            self.store.record_audit_entry(audit_entry, Some(refusal.clone())).await?;
        }
        outcome
    }

    /// If the request has the header `yard-on-behalf-of`, returns that user as the caller. Otherwise returns `caller`.
    /// A refusal is audited.
    pub async fn act_on_behalf_if_asked(&self, caller: Caller, headers: &http::HeaderMap) -> Result<Caller> {
        let Some(user) = headers.get(ON_BEHALF_OF_HEADER) else { return Ok(caller) };
        let user = String::from_utf8_lossy(user.as_bytes());
        let audit_entry = caller.audit_entry(format!("a call on behalf of {}", quoted(&user)));
        // The user's call slot is taken only later, so the write of a refusal counts against the delegate's limit.
        let delegate_name = caller.user().to_owned();
        let outcome = caller.on_behalf_of(&user);
        let acquire_slot = || self.access.user_limiter.acquire_user_call_slot(&delegate_name);
        let _call_slot = outcome.is_err().then(acquire_slot).transpose()?;
        self.audit_if_refused(audit_entry, outcome).await
    }

    /// Commits `edit` to the `Directory`, which holds users, virtual clusters and access rights, and audits the change
    /// or its refusal.
    pub(super) async fn edit_directory<T: Send + 'static>(
        &self,
        caller: &Caller,
        audit_entry: AuditEntry,
        edit: impl FnOnce(&mut DirectoryEditor) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.audit_if_refused(audit_entry.clone(), self.store.edit_directory(caller, audit_entry, edit).await).await
    }

    /// Resolves the task that a change applies to, and returns the task with the change's audit entry. A refused lookup
    /// is audited.
    ///
    /// `id` is the task's id, a prefix of the id or a name, and `field` names the request's field that held `id`.
    /// `describe_target` turns the task's id into the text by which the audit entry names the object of the change.
    pub(super) async fn resolve_task_with_audit_entry(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        (field, id): (&str, &str),
        describe_target: impl Fn(String) -> String,
    ) -> Result<(TaskIdentity, AuditEntry)> {
        let matches = self.access.find_matches(caller, LookupTarget::Task(kind), field, id).await;
        self.select_task_and_audit_entry(caller, matches, LookupMatches::only_visible_match, id, describe_target).await
    }

    /// Resolves the task that `operation` applies to, as `resolve_task_with_audit_entry` does.
    async fn resolve_operation_target(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        (field, id): (&str, &str),
        operation: TaskOperation,
    ) -> Result<(TaskIdentity, AuditEntry)> {
        let matches = self.access.find_matches(caller, LookupTarget::Task(kind), field, id).await;
        let select = LookupMatches::selector_for(operation);
        self.select_task_and_audit_entry(caller, matches, select, id, |id| operation.audit_target(id)).await
    }

    /// Picks a task or a sweep among `matches` with `select`, and returns the same as `resolve_task_with_audit_entry`.
    /// `matches` holds everything that `id` may stand for.
    ///
    /// The audit entry goes into the log of the match's virtual cluster, even if the caller cannot see the match.
    pub(super) async fn select_task_and_audit_entry(
        &self,
        caller: &Caller,
        matches: Result<LookupMatches>,
        select: SelectMatch,
        id: &str,
        describe_target: impl Fn(String) -> String,
    ) -> Result<(TaskIdentity, AuditEntry)> {
        let audit_entry = match matches.as_ref().ok().and_then(|matches| matches.audit_target(caller)) {
            Some(task) => {
                caller.audit_entry(describe_target(task.id.to_string())).in_vc(caller.directory().vc_by_id(task.vc))
            }
            None => caller.audit_entry(describe_target(quoted(id))),
        };
        let task = matches.and_then(|matches| select(&matches, caller).cloned());
        Ok((self.audit_if_refused(audit_entry.clone(), task).await?, audit_entry))
    }

    /// Applies an operation, such as pause or kill, to one task, and returns the changed task.
    pub(super) async fn apply_task_operation(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        id: &str,
        operation: TaskOperation,
    ) -> Result<Task> {
        let (task, audit_entry) = self.resolve_operation_target(caller, kind, ("id", id), operation).await?;
        let apply = async {
            let permit = caller.authorize_operation(&task, operation)?;
            self.store.apply_user_operations(vec![permit]).await
        };
        let mut changed_tasks = self.audit_if_refused(audit_entry, apply.await).await?;
        changed_tasks.pop().map(Task::fitted_to_reply).ok_or_else(|| Error::task_not_found(id))
    }

    /// Implements UpdateTask.
    pub(super) async fn update_task(&self, caller: &Caller, request: UpdateTaskRequest) -> Result<Task> {
        let UpdateTaskRequest { id, spec, update_mask } = request;
        let (task, audit_entry) =
            self.resolve_task_with_audit_entry(caller, None, ("id", &id), |id| format!("task {id}")).await?;
        let apply = async {
            let update = SpecUpdate::new(&spec.unwrap_or_default(), update_mask)?;
            self.store.update_spec(caller.authorize_update(&task, update)?).await
        };
        self.audit_if_refused(audit_entry, apply.await).await.map(Task::fitted_to_reply)
    }

    /// Kills tasks by their ids, their sweep or their owner. Returns how many of the tasks had not ended yet.
    pub(super) async fn kill_tasks(&self, caller: &Caller, request: KillTasksRequest) -> Result<usize> {
        let audit_entry = caller.audit_entry(format_count(request.ids.len() as u64, "task"));
        self.audit_if_refused(audit_entry.clone(), check_kill_request(&request)).await?;

        let KillTasksRequest { ids, sweep_id, owner, virtual_cluster } = request;
        if !owner.is_empty() {
            return self.kill_by_owner(caller, &owner, &virtual_cluster).await;
        }
        if ids.is_empty() {
            let outcome = self.apply_sweep_operation(caller, ("sweep_id", &sweep_id), TaskOperation::Kill).await?;
            return Ok(outcome.job_count as usize);
        }

        let kills = ids.into_iter().enumerate().map(|(index, id)| (format!("ids[{index}]"), id, TaskOperation::Kill));
        let permits = self.authorize_task_operations(caller, None, kills.collect()).await?;
        self.audit_if_refused(audit_entry, self.store.kill_tasks(permits).await).await
    }

    /// Authorizes all operations, or fails at the first refusal. Each item of `requested` is `(field, id, operation)`,
    /// where `field` is the name of the request's field that held the task's `id`.
    async fn authorize_task_operations(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        requested: Vec<(String, String, TaskOperation)>,
    ) -> Result<Vec<Permit<TaskOperationAccess>>> {
        let mut permits = Vec::new();
        for (field, id, operation) in requested {
            let (task, audit_entry) = self.resolve_operation_target(caller, kind, (&field, &id), operation).await?;
            permits.push(self.audit_if_refused(audit_entry, caller.authorize_operation(&task, operation)).await?);
        }
        Ok(permits)
    }

    /// Sets the priorities of several tasks in one commit, and returns the stored priorities.
    pub(super) async fn set_priorities(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        requested: Vec<TaskPriority>,
    ) -> Result<Vec<TaskPriority>> {
        let audit_entry = caller.audit_entry(format_count(requested.len() as u64, "task"));
        let problem = || format!("give from 1 to {MAX_TASKS_PER_REQUEST} priorities");
        let count_check =
            require((1..=MAX_TASKS_PER_REQUEST).contains(&requested.len()), problem).at_field("priorities");
        self.audit_if_refused(audit_entry.clone(), count_check).await?;

        let operations = requested.into_iter().enumerate().map(|(index, TaskPriority { id, priority })| {
            (format!("priorities[{index}].id"), id, TaskOperation::SetPriority(priority))
        });
        let permits = self.authorize_task_operations(caller, kind, operations.collect()).await?;

        let tasks = self.audit_if_refused(audit_entry, self.store.apply_user_operations(permits).await).await?;
        Ok(tasks.into_iter().map(|task| TaskPriority { id: task.id, priority: task.priority }).collect())
    }
}
