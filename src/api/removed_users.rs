//! Deals with users who lose access: lists their jobs that still run, kills all tasks of one owner, and off-boards a
//! user.

use std::collections::BTreeSet;

use super::Api;
use crate::{
    domain::{
        Error, Result,
        base::{error::AtField, text::check_single_line},
        tenancy::{
            access::{Caller, TaskIdentity, TaskOperation},
            edit::{DirectoryEditor, UnfinishedTask},
            task_inputs::require_owner_in_vc,
        },
    },
    proto::{Level, OffboardUserRequest, RunningJob, TaskKind, TaskState, UserObjects},
    store::{TaskListQuery, TaskSummary},
};

/// The maximum number of jobs that a reply lists, and of tasks that one commit kills.
const MAX_TASKS_PER_BATCH: usize = 1000;

impl Api {
    /// Returns each starting or running job whose owner lost access to the job's virtual cluster through the change
    /// that the caller has just made. Only jobs that the caller may read are listed.
    pub(super) async fn running_jobs_of_removed_users(&self, caller: &Caller) -> Result<Vec<RunningJob>> {
        // `caller` still holds the directory (the users, virtual clusters and access rights) from before the change.
        let before = caller.directory();
        let after = self.store.directory().await?;

        let mut jobs = Vec::new();
        let collect = |task: &TaskSummary| {
            let identity = TaskIdentity {
                id: task.id,
                kind: task.request.kind,
                owner: task.request.owner.clone(),
                vc: task.request.demand.vc,
            };
            let Some(vc) = before.vc_by_id(identity.vc).map(|vc| vc.name()) else { return };
            let has_lost_access = require_owner_in_vc(before, vc, &identity.owner).is_ok()
                && require_owner_in_vc(&after, vc, &identity.owner).is_err();
            if has_lost_access
                && identity.kind == TaskKind::Job
                && jobs.len() < MAX_TASKS_PER_BATCH
                && caller.authorize_read(&identity).is_ok()
            {
                jobs.push(RunningJob {
                    id: identity.id.to_string(),
                    owner: identity.owner,
                    virtual_cluster: vc.to_owned(),
                });
            }
        };
        self.control.store.visit_tasks_in_states(&[TaskState::Starting, TaskState::Running], collect).await?;
        Ok(jobs)
    }

    /// Kills the unfinished tasks of `owner` that the caller can see, and returns their number.
    /// An empty `vc` stands for every virtual cluster.
    pub(super) async fn kill_by_owner(&self, caller: &Caller, owner: &str, vc: &str) -> Result<usize> {
        let audit_entry = caller.audit_entry(format!("the tasks of {owner}"));
        let kill = async {
            check_single_line(owner, 256).at_field("owner")?;
            // Only a cluster admin is told that the owner does not exist. The empty name stands for the whole cluster.
            if caller.level_on("") == Level::Admin && caller.directory().user(owner).is_none() {
                return Err(Error::user_not_found(owner));
            }
            self.kill_all(caller, &self.unfinished_tasks_of(caller, owner, vc).await?).await
        };

        let killed = self.audit_if_refused(audit_entry.clone(), kill.await).await?;
        // The store audits each kill. A call that killed nothing would otherwise leave no entry.
        if killed == 0 {
            self.store.record_audit_entry(audit_entry, None).await?;
        }
        Ok(killed)
    }

    /// Implements OffboardUser, and returns what the user had.
    ///
    /// The user is locked out first, since that step must not wait for Kubernetes. Each later step can be repeated.
    pub(super) async fn offboard_user(
        &self,
        caller: &Caller,
        request: OffboardUserRequest,
    ) -> Result<Vec<UserObjects>> {
        let OffboardUserRequest { name, successor, validate_only } = request.clone();
        let tasks = match caller.find_user_to_offboard(&name) {
            Ok(_) => self.unfinished_tasks_of(caller, &name, "").await?,
            // The edit fails in the same way, and is audited.
            Err(_) => Vec::new(),
        };
        let edit = move |editor: &mut DirectoryEditor| editor.offboard_user(&name, &successor, &tasks);
        if validate_only {
            return Ok(self.store.preview_directory_edit(caller, edit).await?.0);
        }

        let audit_entry = caller.audit_entry(format!("user {}", request.name)).with_detail(&request);
        let objects = self.edit_directory(caller, audit_entry, edit).await?;
        let mut tasks_to_kill = self.unfinished_tasks_of(caller, &request.name, "").await?;
        tasks_to_kill.retain(|task| request.successor.is_empty() || task.is_waiting());
        self.kill_all(caller, &tasks_to_kill).await?;
        self.delete_secrets_of(caller, request.name).await?;
        Ok(objects)
    }

    /// Deletes the values of an off-boarded user's secrets, and then their names.
    async fn delete_secrets_of(&self, caller: &Caller, user: String) -> Result<()> {
        let names = self.store.directory().await?.secret_names_of(&user);
        if names.is_empty() {
            return Ok(());
        }
        for name in &names {
            let deleted = self.launcher.set_personal_secret(&user, name, None).await;
            deleted.map_err(|error| Error::LauncherFailed(error.to_string()))?;
        }
        let audit_entry = caller.audit_entry(format!("the personal secrets of {user}"));
        self.edit_directory(caller, audit_entry, move |editor| editor.forget_secrets_of(&user)).await
    }

    /// Kills `tasks`, and returns their number. Kills nothing unless the caller may kill each of the tasks.
    async fn kill_all(&self, caller: &Caller, tasks: &[UnfinishedTask]) -> Result<usize> {
        let permits = tasks
            .iter()
            .map(|task| caller.authorize_operation(&task.identity, TaskOperation::Kill))
            .collect::<Result<Vec<_>>>()?;

        let mut killed = 0;
        for batch in permits.chunks(MAX_TASKS_PER_BATCH) {
            killed += self.store.kill_tasks(batch.to_vec()).await?;
        }
        Ok(killed)
    }

    /// Lists the owner's unfinished tasks. The newest come first, so that no queued task starts in the place of a task
    /// that was killed.
    async fn unfinished_tasks_of(&self, caller: &Caller, owner: &str, vc: &str) -> Result<Vec<UnfinishedTask>> {
        let waiting = [TaskState::Unapproved, TaskState::Queued, TaskState::Paused];
        let mut query = TaskListQuery {
            owner: Some(owner.to_owned()),
            vc: (!vc.is_empty()).then(|| caller.resolve_vc(vc)).transpose()?.map(|vc| vc.id()),
            states: BTreeSet::from_iter(waiting.into_iter().chain(TaskState::LIVE)),
            max_rows: MAX_TASKS_PER_BATCH as u64,
            max_bytes: self.limits.page_bytes,
            ..TaskListQuery::default()
        };

        let permit = caller.authorize_search();
        self.store.wait_for_staged_sweeps(&permit).await?;
        let mut tasks = Vec::new();
        loop {
            let page = self.store.list_tasks(&permit, &query).await?;
            for task in page.tasks {
                // A virtual cluster cannot be deleted while it has unfinished tasks.
                let vc = caller.directory().vc(&task.virtual_cluster).map(|vc| vc.id()).unwrap_or_default();
                let id = task.id.parse().map_err(Error::internal)?;
                tasks.push(UnfinishedTask {
                    state: task.state(),
                    identity: TaskIdentity { id, kind: task.kind(), owner: task.owner, vc },
                    name: task.name,
                    virtual_cluster: task.virtual_cluster,
                });
            }
            query.before_seq = page.next_cursor;
            if page.next_cursor.is_none() {
                return Ok(tasks);
            }
        }
    }
}
