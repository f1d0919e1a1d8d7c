//! The steps that every call which changes something shares. Each leaves one audit record: the store commits that of a
//! change with the change, and that of a refusal is written here before the caller is told.

use super::Api;
use crate::{
    auth::IdMatches,
    domain::{
        Error, Result,
        base::error::{AtField, require},
        quoted,
        tenancy::{
            access::{Caller, Permit, TaskIdentity, TaskOperation, TaskOperationAccess},
            audit::AuditEntry,
            edit::DirectoryEditor,
        },
    },
    proto::{KillTasksRequest, Task, TaskKind, TaskPriority},
};

const MAX_TASKS_PER_REQUEST: usize = 1000;

impl Api {
    pub(super) async fn audit_if_refused<T>(&self, deed: AuditEntry, outcome: Result<T>) -> Result<T> {
        if let Some(refusal) = outcome.as_ref().err().filter(|error| error.is_refusal()) {
            self.store.record_audit_entry(deed, Some(refusal.clone())).await?;
        }
        outcome
    }

    pub(super) async fn edit_directory<T: Send + 'static>(
        &self,
        caller: &Caller,
        deed: AuditEntry,
        rule: impl FnOnce(&mut DirectoryEditor) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.audit_if_refused(deed.clone(), self.store.edit_directory(caller, deed, rule).await).await
    }

    /// The task that a change is for, and the deed in the log of its virtual cluster. `target` gets the task's id.
    pub(super) async fn resolve_task_for_change(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        (field, id): (&str, &str),
        target: impl Fn(String) -> String,
    ) -> Result<(TaskIdentity, AuditEntry)> {
        self.pick_candidate_for_change(caller, self.access.find_task_matches(kind, field, id).await, id, target).await
    }

    pub(super) async fn pick_candidate_for_change(
        &self,
        caller: &Caller,
        candidates: Result<IdMatches>,
        id: &str,
        target: impl Fn(String) -> String,
    ) -> Result<(TaskIdentity, AuditEntry)> {
        let deed = match candidates.as_ref().ok().and_then(|candidates| candidates.audit_target(caller)) {
            Some(task) => caller.audit_entry(target(task.id.to_string())).in_vc(caller.directory().vc_by_id(task.vc)),
            None => caller.audit_entry(target(quoted(id))),
        };
        let task = candidates.and_then(|candidates| candidates.only_visible_match(caller).cloned());
        Ok((self.audit_if_refused(deed.clone(), task).await?, deed))
    }

    pub(super) async fn apply_task_command(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        id: &str,
        command: TaskOperation,
    ) -> Result<Task> {
        let (task, deed) =
            self.resolve_task_for_change(caller, kind, ("id", id), |id| command.audit_target(id)).await?;
        let obeyed =
            async { self.store.apply_user_operations(vec![caller.authorize_operation(&task, command)?]).await };
        self.audit_if_refused(deed, obeyed.await)
            .await?
            .pop()
            .map(Task::fitted_to_reply)
            .ok_or_else(|| Error::task_not_found(id))
    }

    /// Returns how many had not ended.
    pub(super) async fn kill_tasks(
        &self,
        caller: &Caller,
        KillTasksRequest { ids, sweep_id, owner, virtual_cluster }: KillTasksRequest,
    ) -> Result<usize> {
        let all = caller.audit_entry(format!("{} tasks", ids.len()));
        let given_count =
            [ids.is_empty(), sweep_id.is_empty(), owner.is_empty()].iter().filter(|is_empty| !**is_empty).count();
        let problem = || format!("give from 1 to {MAX_TASKS_PER_REQUEST}, or else a sweep_id or an owner");
        let checked = require(given_count == 1 && ids.len() <= MAX_TASKS_PER_REQUEST, problem).at_field("ids").and(
            require(virtual_cluster.is_empty() || !owner.is_empty(), || "needs an owner".into())
                .at_field("virtual_cluster"),
        );
        self.audit_if_refused(all.clone(), checked).await?;
        if !owner.is_empty() {
            return self.kill_by_owner(caller, &owner, &virtual_cluster).await;
        } else if ids.is_empty() {
            return self.kill_sweep(caller, &sweep_id).await;
        }
        let orders = ids.into_iter().enumerate().map(|(index, id)| (format!("ids[{index}]"), id, TaskOperation::Kill));
        let orders = self.authorize_task_commands(caller, None, orders.collect()).await?;
        self.audit_if_refused(all, self.store.kill_tasks(orders).await).await
    }

    /// All of them or none. Each has the field that names its task, and that text.
    async fn authorize_task_commands(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        wanted: Vec<(String, String, TaskOperation)>,
    ) -> Result<Vec<Permit<TaskOperationAccess>>> {
        let mut orders = Vec::new();
        for (field, id, command) in wanted {
            let (task, deed) =
                self.resolve_task_for_change(caller, kind, (&field, &id), |id| command.audit_target(id)).await?;
            orders.push(self.audit_if_refused(deed, caller.authorize_operation(&task, command)).await?);
        }
        Ok(orders)
    }

    pub(super) async fn set_priorities(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        wanted: Vec<TaskPriority>,
    ) -> Result<Vec<TaskPriority>> {
        let all = caller.audit_entry(format!("{} tasks", wanted.len()));
        let few = require((1..=MAX_TASKS_PER_REQUEST).contains(&wanted.len()), || {
            format!("give from 1 to {MAX_TASKS_PER_REQUEST}")
        });
        self.audit_if_refused(all.clone(), few.at_field("priorities")).await?;
        let order = |(index, it): (_, TaskPriority)| {
            (format!("priorities[{index}].id"), it.id, TaskOperation::SetPriority(it.priority))
        };
        let orders =
            self.authorize_task_commands(caller, kind, wanted.into_iter().enumerate().map(order).collect()).await?;
        let tasks = self.audit_if_refused(all, self.store.apply_user_operations(orders).await).await?;
        Ok(tasks.into_iter().map(|task| TaskPriority { id: task.id, priority: task.priority }).collect())
    }
}
