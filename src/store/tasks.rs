//! One task, for a user: submit, find, read, change, delete.

use std::sync::Arc;

use prost::Message;
use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, QueryTrait};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::{
    Store,
    batch::Write,
    entities::{attempt, task},
    record::Record,
};
use crate::{
    domain::{
        Error, Result,
        access::{NewTasks, Permit, Visible},
        id::{IdPrefix, TaskId},
        lifecycle::Change,
        spec::Spec,
    },
    proto::{Attempt, Task, TaskKind, TaskSpec},
};

const SHOWN_ATTEMPTS: u64 = 10;
/// Older attempts are shown without definitions once these have come to so many bytes.
const SHOWN_DEFINITION_BYTES: usize = 1 << 20;

pub struct Submission {
    pub(super) kind: TaskKind,
    pub(super) spec: Spec,
    pub(super) request_id: Option<String>,
    pub(super) digest: Vec<u8>,
}

impl Submission {
    pub fn new(kind: TaskKind, spec: Spec) -> Self {
        Self { kind, spec, request_id: None, digest: Vec::new() }
    }

    /// Repeats are compared by the spec as it was `sent`, so a change of defaults does not make them differ.
    pub fn with_request_id(self, request_id: &str, sent: &TaskSpec) -> Self {
        if request_id.is_empty() {
            return self;
        }
        let digest = Sha256::new_with_prefix(self.kind.as_str_name()).chain_update(sent.encode_to_vec()).finalize();
        Self { request_id: Some(request_id.to_owned()), digest: digest.to_vec(), ..self }
    }
}

impl Store {
    pub async fn submit(&self, permit: &Permit<NewTasks>, submission: Submission) -> Result<Task> {
        let (id, owner) = (TaskId(Uuid::new_v4()), permit.user().to_owned());
        self.0.writer.write(Write::Submit { id, owner, submission: Arc::new(submission) }).await
    }

    /// The id and the owner of the one visible task that starts with `prefix`; `None` if there are several.
    pub async fn find(
        &self,
        permit: &Permit<Visible>,
        prefix: &IdPrefix,
        kind: Option<TaskKind>,
    ) -> Result<Option<(TaskId, String)>> {
        let found: Vec<(Uuid, String)> = task::Entity::find()
            .select_only()
            .columns([task::Column::Id, task::Column::Owner])
            .filter(task::Column::Id.between(*prefix.ids().start(), *prefix.ids().end()))
            .apply_if(kind, |query, kind| query.filter(task::Column::Kind.eq(i32::from(kind))))
            .into_tuple()
            .all(&self.0.readers)
            .await?;
        // Filtering by owner in SQL would invite a plan that reads all of the owner's tasks.
        // The shortest prefix matches one task in 65,536.
        let visible = |(_, owner): &(Uuid, String)| permit.subject().owner.as_ref().is_none_or(|only| only == owner);
        let mut found = found.into_iter().filter(visible);
        let (id, owner) = found.next().ok_or_else(|| Error::no_task(prefix))?;
        Ok(found.next().is_none().then_some((TaskId(id), owner)))
    }

    /// The task with its latest attempt.
    pub async fn task(&self, permit: &Permit<TaskId>) -> Result<Task> {
        self.load(*permit.subject()).await
    }

    /// The task with its attempts up to `last`, or its newest ones, and their definitions.
    pub async fn task_in_full(&self, permit: &Permit<TaskId>, last: Option<i32>) -> Result<Task> {
        let mut task = self.task(permit).await?;
        let rows = attempt::Entity::find()
            .filter(attempt::Column::TaskId.eq(permit.subject().0))
            .filter(attempt::Column::Number.lte(last.unwrap_or(i32::MAX).min(task.attempt_number())))
            .order_by_desc(attempt::Column::Number)
            .limit(SHOWN_ATTEMPTS)
            .all(&self.0.readers)
            .await?;
        let mut latest = task.attempts.pop();
        let mut shown_bytes = 0;
        for row in rows {
            let stored = || Attempt::decode(row.outcome.as_deref()?).ok();
            let Some(mut attempt) = latest.take_if(|latest| latest.number == row.number).or_else(stored) else {
                continue;
            };
            if shown_bytes < SHOWN_DEFINITION_BYTES {
                shown_bytes += row.intent.len();
                let intent = Attempt::decode(row.intent.as_slice()).unwrap_or_default();
                for (replica, intent) in attempt.replicas.iter_mut().zip(intent.replicas) {
                    replica.definition = intent.definition;
                }
            }
            task.attempts.insert(0, attempt);
        }
        Ok(task)
    }

    pub async fn apply(&self, permit: &Permit<TaskId>, change: Change) -> Result<Task> {
        self.0.writer.write(Write::Change { id: *permit.subject(), change }).await
    }

    pub async fn delete(&self, permit: &Permit<TaskId>) -> Result<Task> {
        self.0.writer.write(Write::Delete { id: *permit.subject(), by: permit.user().to_owned() }).await
    }

    pub(super) async fn load(&self, id: TaskId) -> Result<Task> {
        let row = task::Entity::find().filter(task::Column::Id.eq(id.0)).one(&self.0.readers).await?;
        self.settle(row.ok_or_else(|| Error::no_task(id))?).await
    }

    /// Decodes a row. If that shows damage, the task's failure is committed before anyone is told of it.
    pub(super) async fn settle(&self, row: task::Model) -> Result<Task> {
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
