//! One task, for a user: submit, find, read, change, delete.

use std::sync::Arc;

use prost::Message;
use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, QueryTrait, Select};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::{
    Store,
    batch::Write,
    draft::Needs,
    entities::{attempt, task},
    record::{Record, Row},
    rows::request_key,
};
use crate::{
    domain::{
        Error, Result,
        access::{Caller, NewPort, Order, Permit, TaskHead},
        id::{IdPrefix, TaskId},
        lifecycle::Change,
        quoted,
        submit::NewTask,
        vc::VcId,
    },
    proto::{Attempt, Task, TaskKind, TaskSpec},
};

const SHOWN_ATTEMPTS: u64 = 10;
/// Of definitions, and of older attempts without them. The reply must fit a client's usual limit.
const SHOWN_BYTES: usize = 1 << 20;

pub struct Submission {
    pub(super) permit: Permit<NewTask>,
    pub(super) needs: Needs,
    request_id: String,
    pub(super) request: Option<Uuid>,
    pub(super) digest: Vec<u8>,
}

/// Repeats are compared by the spec as it was `sent`, so a change of templates or defaults does not make them differ.
fn digest(kind: TaskKind, sent: &TaskSpec) -> Vec<u8> {
    Sha256::new_with_prefix(kind.as_str_name()).chain_update(sent.encode_to_vec()).finalize().to_vec()
}

impl Submission {
    /// An empty `request_id` is none.
    pub fn new(permit: Permit<NewTask>, request_id: &str, sent: &TaskSpec) -> Self {
        let request = request_key(permit.user(), request_id);
        let digest = request.map(|_| digest(permit.subject().kind, sent)).unwrap_or_default();
        Self { needs: Needs::of(&permit), permit, request_id: request_id.to_owned(), request, digest }
    }

    /// It does not name the other task, which its owner may no longer be allowed to see.
    pub(super) fn conflict(&self) -> Error {
        let request = quoted(&self.request_id);
        Error::AlreadyExists(format!("request_id {request} has made a task from another spec; use a new one"))
    }
}

impl Store {
    pub async fn submit(&self, submission: Submission) -> Result<Task> {
        self.0.writer.write(Write::Submit(Arc::new(submission))).await
    }

    /// The tasks whose ids start with `prefix`, to check a caller's rights by. The shortest matches one in 65,536.
    pub async fn heads(&self, prefix: &IdPrefix, kind: Option<TaskKind>) -> Result<Vec<TaskHead>> {
        let query = task::Entity::find()
            .filter(task::Column::Id.between(*prefix.ids().start(), *prefix.ids().end()))
            .apply_if(kind, |query, kind| query.filter(task::Column::Kind.eq(i32::from(kind))));
        self.heads_of(query).await
    }

    /// The task that the caller has made from the same spec under this request id.
    pub async fn repeated(
        &self,
        caller: &Caller,
        request_id: &str,
        kind: TaskKind,
        sent: &TaskSpec,
    ) -> Result<Option<TaskHead>> {
        let Some(request) = request_key(caller.user(), request_id) else { return Ok(None) };
        let query = task::Entity::find()
            .filter(task::Column::RequestKey.eq(request))
            .filter(task::Column::RequestDigest.eq(digest(kind, sent)));
        Ok(self.heads_of(query).await?.pop())
    }

    async fn heads_of(&self, query: Select<task::Entity>) -> Result<Vec<TaskHead>> {
        let query =
            query.select_only().columns([task::Column::Id, task::Column::Kind, task::Column::Owner, task::Column::Vc]);
        let rows: Vec<(Uuid, i32, String, i64)> = query.into_tuple().all(&self.0.readers).await?;
        let head = |(id, kind, owner, vc): (_, i32, _, _)| TaskHead {
            id: TaskId(id),
            kind: kind.try_into().unwrap_or_default(),
            owner,
            vc: VcId(vc),
        };
        Ok(rows.into_iter().map(head).collect())
    }

    /// The task with its latest attempt.
    pub async fn task(&self, permit: &Permit<TaskId>) -> Result<Task> {
        self.load(*permit.subject()).await
    }

    /// The task with its attempts up to `last`, or its newest ones, and their definitions.
    pub async fn task_in_full(&self, permit: &Permit<TaskId>, last: Option<i32>) -> Result<Task> {
        let mut task = self.task(permit).await?;
        task.submitted_spec = self.submitted_spec(*permit.subject()).await?.or_else(|| task.spec_without_own_folders());
        if task.attempts.is_empty() {
            return Ok(task);
        }
        let rows = attempt::Entity::find()
            .filter(attempt::Column::TaskId.eq(permit.subject().0))
            .filter(attempt::Column::Number.lte(last.unwrap_or(i32::MAX).min(task.attempt_number())))
            .order_by_desc(attempt::Column::Number)
            .limit(SHOWN_ATTEMPTS)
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
            if older_bytes > SHOWN_BYTES {
                break;
            }
            if defined_bytes < SHOWN_BYTES {
                let intent = Attempt::decode(row.intent.as_slice()).unwrap_or_default();
                for (replica, mut intent) in attempt.replicas.iter_mut().zip(intent.replicas) {
                    if defined_bytes < SHOWN_BYTES {
                        defined_bytes += intent.encoded_len();
                        replica.swap_details(&mut intent);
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
    pub async fn obey(&self, orders: Vec<Permit<Order>>) -> Result<Vec<Task>> {
        self.0.writer.write_many(Write::Orders(orders)).await
    }

    /// Obeys orders to kill, all or none. Returns how many of their tasks had not ended.
    pub async fn kill(&self, orders: Vec<Permit<Order>>) -> Result<usize> {
        Ok(self.0.writer.write_many(Write::Kill(orders)).await?.len())
    }

    pub async fn add_port(&self, permit: Permit<NewPort>) -> Result<Task> {
        self.0.writer.write(Write::AddPort(permit)).await
    }

    pub(super) async fn load(&self, id: TaskId) -> Result<Task> {
        let row =
            task::Entity::find().filter(task::Column::Id.eq(id.0)).into_partial_model().one(&self.0.readers).await?;
        self.settle(row.ok_or_else(|| Error::no_task(id))?).await
    }

    /// Decodes a row. If that shows damage, the task's failure is committed before anyone is told of it.
    pub(super) async fn settle(&self, row: Row) -> Result<Task> {
        let id = TaskId(row.id);
        match Record::from(row) {
            // The writer fails any damaged task that it loads; the change itself does nothing.
            record if record.newly_damaged => {
                self.0.writer.write(Write::Change { id, change: Change::Hold(None) }).await
            }
            record => Ok(record.task),
        }
    }
}
