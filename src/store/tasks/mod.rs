//! One task, for a user: submit, find, read, change, delete.

pub(crate) mod commands;
pub(crate) mod dependencies;
pub(crate) mod events;
pub(crate) mod list;
pub(crate) mod record;
pub(crate) mod retention;
pub(crate) mod rows;
pub(crate) mod summary;
pub(crate) mod sweeps;
pub(crate) mod visibility;

use std::sync::Arc;

use prost::Message;
use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, QueryTrait, Select};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::{
    Store,
    db::entities::{attempt, task},
    writer::{batch::WriteOperation, prepared_task::SubmissionPrerequisites},
};
use crate::{
    domain::{
        Error, Result,
        base::id::{IdPrefix, TaskId},
        lifecycle::TaskChange,
        quoted,
        submit::NewTask,
        tenancy::{
            access::{AddPortAccess, Caller, Permit, TaskIdentity, TaskOperationAccess},
            vc::VcId,
        },
    },
    proto::{Attempt, Task, TaskKind, TaskSpec},
};
use record::{TaskRecord, TaskRecordRow};
use rows::request_key;

const MAX_SHOWN_ATTEMPTS: u64 = 10;
/// Of definitions, and of older attempts without them. The reply must fit a client's usual limit.
const MAX_SHOWN_BYTES: usize = 1 << 20;

pub struct TaskSubmission {
    pub(super) permit: Permit<NewTask>,
    pub(super) prerequisites: SubmissionPrerequisites,
    request_id: String,
    pub(super) request_key: Option<Uuid>,
    pub(super) request_digest: Vec<u8>,
}

/// Repeats are compared by the spec as it was `sent`, so a change of templates or defaults does not make them differ.
fn digest_spec(kind: TaskKind, sent: &TaskSpec) -> Vec<u8> {
    Sha256::new_with_prefix(kind.as_str_name()).chain_update(sent.encode_to_vec()).finalize().to_vec()
}

impl TaskSubmission {
    /// An empty `request_id` is none.
    pub fn new(permit: Permit<NewTask>, request_id: &str, sent: &TaskSpec) -> Self {
        let request = request_key(permit.user(), request_id);
        let digest = request.map(|_| digest_spec(permit.subject().kind, sent)).unwrap_or_default();
        Self {
            prerequisites: SubmissionPrerequisites::for_task(&permit),
            permit,
            request_id: request_id.to_owned(),
            request_key: request,
            request_digest: digest,
        }
    }

    /// It does not name the other task, which its owner may no longer be allowed to see.
    pub(super) fn request_id_conflict(&self) -> Error {
        let request = quoted(&self.request_id);
        Error::AlreadyExists(format!("request_id {request} has made a task from another spec; use a new one"))
    }
}

impl Store {
    pub async fn submit_task(&self, submission: TaskSubmission) -> Result<Task> {
        self.0.writer.write_one_task(WriteOperation::Submit(Arc::new(submission))).await
    }

    /// The tasks whose ids start with `prefix`, to check a caller's rights by. The shortest matches one in 65,536.
    pub async fn find_tasks_by_prefix(&self, prefix: &IdPrefix, kind: Option<TaskKind>) -> Result<Vec<TaskIdentity>> {
        let query = task::Entity::find()
            .filter(task::Column::Id.between(*prefix.id_range().start(), *prefix.id_range().end()))
            .apply_if(kind, |query, kind| query.filter(task::Column::Kind.eq(i32::from(kind))));
        self.query_task_identities(query).await
    }

    /// The task that the caller has made from the same spec under this request id.
    pub async fn find_repeated_task(
        &self,
        caller: &Caller,
        request_id: &str,
        kind: TaskKind,
        sent: &TaskSpec,
    ) -> Result<Option<TaskIdentity>> {
        let Some(request) = request_key(caller.user(), request_id) else { return Ok(None) };
        let query = task::Entity::find()
            .filter(task::Column::RequestKey.eq(request))
            .filter(task::Column::RequestDigest.eq(digest_spec(kind, sent)));
        Ok(self.query_task_identities(query).await?.pop())
    }

    async fn query_task_identities(&self, query: Select<task::Entity>) -> Result<Vec<TaskIdentity>> {
        let query =
            query.select_only().columns([task::Column::Id, task::Column::Kind, task::Column::Owner, task::Column::Vc]);
        let rows: Vec<(Uuid, i32, String, i64)> = query.into_tuple().all(&self.0.readers).await?;
        let head = |(id, kind, owner, vc): (_, i32, _, _)| TaskIdentity {
            id: TaskId(id),
            kind: kind.try_into().unwrap_or_default(),
            owner,
            vc: VcId(vc),
        };
        Ok(rows.into_iter().map(head).collect())
    }

    /// The task with its latest attempt.
    pub async fn get_task(&self, permit: &Permit<TaskId>) -> Result<Task> {
        self.load_task(*permit.subject()).await
    }

    /// The task with its attempts up to `last`, or its newest ones, and their definitions.
    pub async fn get_task_with_attempts(&self, permit: &Permit<TaskId>, last: Option<i32>) -> Result<Task> {
        let mut task = self.get_task(permit).await?;
        task.submitted_spec = self.submitted_spec(*permit.subject()).await?.or_else(|| task.spec_without_own_folders());
        if task.attempts.is_empty() {
            return Ok(task);
        }
        let rows = attempt::Entity::find()
            .filter(attempt::Column::TaskId.eq(permit.subject().0))
            .filter(attempt::Column::Number.lte(last.unwrap_or(i32::MAX).min(task.attempt_number())))
            .order_by_desc(attempt::Column::Number)
            .limit(MAX_SHOWN_ATTEMPTS)
            .all(&self.0.readers)
            .await?;
        let mut latest = task.attempts.pop();
        let (mut defined_bytes, mut older_bytes) = (0, 0);
        for row in rows {
            let stored = || Attempt::decode(row.outcome.as_deref()?).ok();
            let Some(mut attempt) = latest.take_if(|latest| latest.number == row.number).or_else(stored) else {
                continue;
            };
            older_bytes += if task.attempts.is_empty() { 0 } else { attempt.encoded_len() };
            if older_bytes > MAX_SHOWN_BYTES {
                break;
            }
            if defined_bytes < MAX_SHOWN_BYTES {
                let intent = Attempt::decode(row.intent.as_slice()).unwrap_or_default();
                for (replica, mut intent) in attempt.replicas.iter_mut().zip(intent.replicas) {
                    if defined_bytes < MAX_SHOWN_BYTES {
                        defined_bytes += intent.encoded_len();
                        replica.swap_launch_details(&mut intent);
                    }
                }
            }
            task.attempts.insert(0, attempt);
        }
        Ok(task)
    }

    async fn submitted_spec(&self, id: TaskId) -> Result<Option<TaskSpec>> {
        let query = task::Entity::find().select_only().column(task::Column::SubmittedSpec);
        let stored =
            query.filter(task::Column::Id.eq(id.0)).into_tuple::<Option<Vec<u8>>>().one(&self.0.readers).await?;
        Ok(stored.flatten().and_then(|bytes| TaskSpec::decode(bytes.as_slice()).ok()))
    }

    /// Returns the tasks in the same order. Several, which must all set priorities, are obeyed all or none.
    pub async fn apply_user_operations(&self, orders: Vec<Permit<TaskOperationAccess>>) -> Result<Vec<Task>> {
        self.0.writer.write_tasks(WriteOperation::UserOperations(orders)).await
    }

    /// Obeys orders to kill, all or none. Returns how many of their tasks had not ended.
    pub async fn kill_tasks(&self, orders: Vec<Permit<TaskOperationAccess>>) -> Result<usize> {
        Ok(self.0.writer.write_tasks(WriteOperation::Kill(orders)).await?.len())
    }

    pub async fn add_port(&self, permit: Permit<AddPortAccess>) -> Result<Task> {
        self.0.writer.write_one_task(WriteOperation::AddPort(permit)).await
    }

    pub(super) async fn load_task(&self, id: TaskId) -> Result<Task> {
        let row =
            task::Entity::find().filter(task::Column::Id.eq(id.0)).into_partial_model().one(&self.0.readers).await?;
        self.decode_or_fail_task(row.ok_or_else(|| Error::task_not_found(id))?).await
    }

    /// Decodes a row. If that shows damage, the task's failure is committed before anyone is told of it.
    pub(super) async fn decode_or_fail_task(&self, row: TaskRecordRow) -> Result<Task> {
        let id = TaskId(row.id);
        match TaskRecord::from(row) {
            // The writer fails any damaged task that it loads; the change itself does nothing.
            record if record.is_newly_damaged => {
                self.0
                    .writer
                    .write_one_task(WriteOperation::ApplyChange { id, change: TaskChange::SetWaitReason(None) })
                    .await
            }
            record => Ok(record.task),
        }
    }
}
