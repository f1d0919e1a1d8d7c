//! Serves a user's calls on single tasks: submit, find, read, change and delete.

pub(in crate::store) mod commands;
mod count;
pub(in crate::store) mod deliveries;
pub(in crate::store) mod dependencies;
pub(in crate::store) mod events;
pub(in crate::store) mod list;
pub(in crate::store) mod names;
pub(in crate::store) mod retention;
mod sorted_list;
mod staged_sweeps;
pub(in crate::store) mod summary;
pub(in crate::store) mod sweeps;
pub(in crate::store) mod visibility;

use std::sync::Arc;

use prost::Message;
use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, QueryTrait, Select};
use uuid::Uuid;

use super::{
    Store,
    db::entities::{attempt, task},
    rows::{
        task_record::{TaskRecord, TaskRecordRow},
        tasks::request_key,
    },
    writer::{
        batch::WriteOperation,
        submission::{TaskSubmission, digest_spec},
    },
};
use crate::{
    domain::{
        Error, Result,
        base::id::{AttemptId, IdPrefix, TaskId, VcId},
        lifecycle::TaskChange,
        tenancy::access::{Caller, Permit, PortChangeAccess, TaskIdentity, TaskOperationAccess, UpdateAccess},
    },
    proto::{Attempt, Reason, Task, TaskKind, TaskSpec},
};

const MAX_SHOWN_ATTEMPTS: u64 = 10;
/// Keeps a reply within a client's usual size limit. This limit applies separately to two parts of the reply: the
/// replicas' launch details, which are their definitions and placement rules, and the older attempts without their
/// launch details.
const MAX_SHOWN_BYTES: usize = 1 << 20;

impl Store {
    /// Creates the submitted task. If the request repeats an earlier one, returns the task that the earlier request
    /// created.
    pub async fn submit_task(&self, submission: TaskSubmission) -> Result<Task> {
        self.inner.writer.write_one_task(WriteOperation::Submit(Arc::new(submission))).await
    }

    /// Finds the tasks whose ids start with `prefix`, so that the caller's rights to them can be checked. The query
    /// needs no limit, because even the shortest prefix, of four hex digits, matches only about one task in 65,536.
    pub async fn find_tasks_by_prefix(&self, prefix: &IdPrefix, kind: Option<TaskKind>) -> Result<Vec<TaskIdentity>> {
        let query = task::Entity::find()
            .filter(task::Column::Id.between(*prefix.id_range().start(), *prefix.id_range().end()))
            .apply_if(kind, |query, kind| query.filter(task::Column::Kind.eq(kind)));
        self.query_task_identities(query).await
    }

    /// Finds the task that the caller has already created from the same spec under this request id.
    pub async fn find_repeated_task(
        &self,
        caller: &Caller,
        request_id: &str,
        kind: TaskKind,
        sent_spec: &TaskSpec,
    ) -> Result<Option<TaskIdentity>> {
        let Some(request) = request_key(caller.user(), request_id) else { return Ok(None) };
        let query = task::Entity::find()
            .filter(task::Column::RequestKey.eq(request))
            .filter(task::Column::RequestDigest.eq(digest_spec(kind, sent_spec)));
        Ok(self.query_task_identities(query).await?.pop())
    }

    /// Runs `query`, and reads only the columns that an access check needs.
    async fn query_task_identities(&self, query: Select<task::Entity>) -> Result<Vec<TaskIdentity>> {
        let query =
            query.select_only().columns([task::Column::Id, task::Column::Kind, task::Column::Owner, task::Column::Vc]);
        let rows: Vec<(Uuid, TaskKind, String, i64)> = query.into_tuple().all(&self.inner.readers).await?;
        let to_identity = |(id, kind, owner, vc)| TaskIdentity { id: TaskId(id), kind, owner, vc: VcId(vc) };
        Ok(rows.into_iter().map(to_identity).collect())
    }

    /// Returns the task with only its latest attempt.
    pub async fn get_task(&self, permit: &Permit<TaskId>) -> Result<Task> {
        self.load_task(*permit.subject()).await
    }

    /// Returns the task with its submitted spec, and with only its latest attempt.
    pub async fn get_task_with_submitted_spec(&self, permit: &Permit<TaskId>) -> Result<Task> {
        let mut task = self.get_task(permit).await?;
        task.submitted_spec =
            self.submitted_spec(*permit.subject()).await?.or_else(|| task.spec_without_own_folders()).map(Box::new);
        Ok(task)
    }

    /// Returns the task with its submitted spec and its newest attempts up to the number `last_attempt`. The replicas'
    /// launch details are included, newest attempt first, until they reach `MAX_SHOWN_BYTES`.
    pub async fn get_task_with_attempts(&self, permit: &Permit<TaskId>, last_attempt: Option<i32>) -> Result<Task> {
        let mut task = self.get_task_with_submitted_spec(permit).await?;
        if task.attempts.is_empty() {
            return Ok(task);
        }

        let rows = attempt::Entity::find()
            .filter(attempt::Column::TaskId.eq(permit.subject().0))
            .filter(attempt::Column::Number.lte(last_attempt.unwrap_or(i32::MAX).min(task.attempt_number())))
            .order_by_desc(attempt::Column::Number)
            .limit(MAX_SHOWN_ATTEMPTS)
            .all(&self.inner.readers)
            .await?;

        // The latest attempt comes from the task's status, because an attempt's row has no `outcome` until the attempt
        // ends.
        let mut latest = task.attempts.pop();
        let mut launch_detail_bytes = 0;
        let mut older_attempt_bytes = 0;
        for row in rows {
            let stored = || Attempt::decode(row.outcome.as_deref()?).ok();
            let Some(mut attempt) = latest.take_if(|latest| latest.number == row.number).or_else(stored) else {
                continue;
            };
            older_attempt_bytes += if task.attempts.is_empty() { 0 } else { attempt.encoded_len() };
            if older_attempt_bytes > MAX_SHOWN_BYTES {
                break;
            }

            if launch_detail_bytes < MAX_SHOWN_BYTES {
                // The `intent` column holds the attempt as it was admitted. Only that copy has the launch details.
                let intent = Attempt::decode(row.intent.as_slice()).unwrap_or_default();
                for (replica, mut intent) in attempt.replicas.iter_mut().zip(intent.replicas) {
                    if launch_detail_bytes < MAX_SHOWN_BYTES {
                        launch_detail_bytes += intent.encoded_len();
                        replica.swap_launch_details(&mut intent);
                    }
                }
            }
            task.attempts.insert(0, attempt);
        }
        self.fill_in_replica_health(*permit.subject(), &mut task).await?;
        Ok(task)
    }

    /// Returns the task with only its latest attempt, and with the activity and the usage of that attempt's replicas.
    pub async fn get_task_with_replica_health(&self, permit: &Permit<TaskId>) -> Result<Task> {
        let mut task = self.get_task(permit).await?;
        self.fill_in_replica_health(*permit.subject(), &mut task).await?;
        Ok(task)
    }

    /// Fills in the replicas' activity for the task's last attempt and its stalled attempts, and what a running
    /// attempt's replicas use.
    async fn fill_in_replica_health(&self, id: TaskId, task: &mut Task) -> Result<()> {
        let last_number = task.attempt_number();
        for attempt in task.attempts.iter_mut().filter(|attempt| attempt.start_time.is_some()) {
            let attempt_id = AttemptId { task: id, number: attempt.number };
            if attempt.number == last_number || attempt.reason() == Reason::Stalled {
                self.fill_in_activity(attempt_id, attempt).await?;
            }
            if attempt.reason() == Reason::Unspecified {
                self.fill_in_usage(attempt_id, attempt).await?;
            }
        }
        Ok(())
    }

    /// Reads the spec as the client sent it, or `None` if that spec is not stored or is damaged.
    async fn submitted_spec(&self, id: TaskId) -> Result<Option<TaskSpec>> {
        let query = task::Entity::find().select_only().column(task::Column::SubmittedSpec);
        let stored =
            query.filter(task::Column::Id.eq(id.0)).into_tuple::<Option<Vec<u8>>>().one(&self.inner.readers).await?;
        Ok(stored.flatten().and_then(|bytes| TaskSpec::decode(bytes.as_slice()).ok()))
    }

    /// Applies the operation that each permit names, and returns the tasks in the same order. A call may have several
    /// operations only if all of them set priorities. Then either all of them are applied, or none.
    pub async fn apply_user_operations(&self, permits: Vec<Permit<TaskOperationAccess>>) -> Result<Vec<Task>> {
        self.inner.writer.write_tasks(WriteOperation::UserOperations(permits)).await
    }

    /// Applies each operation whose task still exists and is in a state that allows the operation, all in one commit.
    /// Returns how many operations were applied.
    pub async fn apply_user_operations_where_possible(
        &self,
        permits: Vec<Permit<TaskOperationAccess>>,
    ) -> Result<usize> {
        Ok(self.inner.writer.write_tasks(WriteOperation::UserOperationsWherePossible(permits)).await?.len())
    }

    /// Kills all of the tasks or none. Returns how many of them had not ended.
    pub async fn kill_tasks(&self, permits: Vec<Permit<TaskOperationAccess>>) -> Result<usize> {
        Ok(self.inner.writer.write_tasks(WriteOperation::Kill(permits)).await?.len())
    }

    pub async fn update_spec(&self, permit: Permit<UpdateAccess>) -> Result<Task> {
        self.inner.writer.write_one_task(WriteOperation::UpdateSpec(permit.into())).await
    }

    pub async fn change_port(&self, permit: Permit<PortChangeAccess>) -> Result<Task> {
        self.inner.writer.write_one_task(WriteOperation::ChangePort(permit)).await
    }

    /// Reads the task with only its latest attempt. It checks no permit.
    pub(super) async fn load_task(&self, id: TaskId) -> Result<Task> {
        let row = TaskRecordRow::load(&self.inner.readers, task::Column::Id.eq(id.0)).await?.pop();
        self.decode_or_fail_task(row.ok_or_else(|| Error::task_not_found(id))?).await
    }

    /// Decodes a task's row. If the row is damaged, the task is marked as failed, and that failure is committed before
    /// the task is returned.
    pub(super) async fn decode_or_fail_task(&self, row: TaskRecordRow) -> Result<Task> {
        let id = TaskId(row.id);
        let record = TaskRecord::from(row);
        if !record.is_newly_damaged {
            return Ok(record.task);
        }

        // The task writer marks every damaged task that it loads as failed. This change does nothing but make the
        // writer load the task.
        let change = TaskChange::SetWaitReason(None);
        Box::pin(self.inner.writer.write_one_task(WriteOperation::ApplyChange { id, change })).await
    }
}
