//! What the control loops read and write. They act for no user, so they need no permit.

use std::{collections::HashMap, sync::Arc};

use jiff::Timestamp;
use prost::Message;
use sea_orm::{ColumnTrait, DerivePartialModel, EntityTrait, QueryFilter, QueryOrder, QuerySelect};
use uuid::Uuid;

use super::{
    Keys, Presence, Store,
    batch::Write,
    entities::{attempt, deleted_task, event, task},
};
use crate::{
    bell::Bell,
    domain::{
        Result,
        amount::Amount,
        id::{AttemptId, TaskId},
        lifecycle::Change,
        quota::Demand,
        vc::VcId,
    },
    proto::{Attempt, EventType, Reason, Task, TaskState},
    scheduler::Cap,
};

const PAGE: u64 = 1000;

#[derive(Clone)]
pub struct System(pub(super) Store);

/// As much of a task as admission needs. Reading it decodes no blob.
#[derive(Debug, Clone)]
pub struct Summary {
    pub id: TaskId,
    pub owner: String,
    pub place: i64,
    pub priority: i32,
    pub state: TaskState,
    pub reason: Reason,
    pub demand: Demand,
    pub retry_time: Option<Timestamp>,
    pub cap: Option<Cap>,
}

#[derive(DerivePartialModel)]
#[sea_orm(entity = "task::Entity")]
struct SummaryRow {
    id: Uuid,
    seq: i64,
    vc: i64,
    owner: String,
    priority: i32,
    preemptible: bool,
    gpu_type: String,
    state: i32,
    reason: i32,
    gpus: i64,
    cpu_millis: i64,
    memory_bytes: i64,
    replicas: i64,
    largest_gpus: i64,
    largest_cpu_millis: i64,
    largest_memory_bytes: i64,
    sweep: Option<Uuid>,
    max_parallel: Option<i32>,
    retry_time: Option<i64>,
}

impl From<SummaryRow> for Summary {
    fn from(row: SummaryRow) -> Self {
        let [gpus, cpu_millis, memory_bytes, replicas] =
            [row.gpus, row.cpu_millis, row.memory_bytes, row.replicas].map(i64::unsigned_abs);
        let largest = Amount {
            gpus: row.largest_gpus.unsigned_abs(),
            cpu_millis: row.largest_cpu_millis.unsigned_abs(),
            memory_bytes: row.largest_memory_bytes.unsigned_abs(),
            replicas: 1,
        };
        Self {
            cap: row.sweep.zip(row.max_parallel).map(|(sweep, most)| Cap { sweep: TaskId(sweep), most: most as usize }),
            id: TaskId(row.id),
            owner: row.owner,
            place: row.seq,
            priority: row.priority,
            state: row.state.try_into().unwrap_or_default(),
            reason: row.reason.try_into().unwrap_or_default(),
            demand: Demand {
                vc: VcId(row.vc),
                need: Amount { gpus, cpu_millis, memory_bytes, replicas },
                largest: (replicas > 1).then_some(largest),
                gpu_type: row.gpu_type,
                preemptible: row.preemptible,
            },
            retry_time: row.retry_time.and_then(|time| Timestamp::from_millisecond(time).ok()),
        }
    }
}

impl System {
    /// Rings when the task changes; for `None`, when any does.
    pub fn listen(&self, task: Option<TaskId>) -> Bell<Option<TaskId>> {
        self.0.0.feed.listen(task)
    }

    pub fn keys(&self) -> &Keys {
        self.0.keys()
    }

    pub fn presence(&self, task: TaskId) -> Arc<Presence> {
        self.0.presence(task)
    }

    pub async fn task(&self, id: TaskId) -> Result<Task> {
        self.0.load(id).await
    }

    pub async fn apply(&self, id: TaskId, change: Change) -> Result<Task> {
        self.0.0.writer.write(Write::Change { id, change }).await
    }

    /// Approves an unapproved task if that keeps its owner within their quota.
    pub async fn reconsider(&self, id: TaskId) -> Result<()> {
        self.0.0.writer.write_many(Write::Reconsider(id)).await.map(drop)
    }

    /// Lets a job that waits for its sweep go on.
    pub async fn take_turn(&self, id: TaskId) -> Result<()> {
        self.0.0.writer.write(Write::TakeTurn(id)).await.map(drop)
    }

    /// The attempt as it was admitted, with its definitions. `None` if that record is missing or damaged.
    pub async fn intent(&self, id: AttemptId) -> Result<Option<Attempt>> {
        let row = attempt::Entity::find_by_id((id.task.0, id.number)).one(&self.0.0.readers).await?;
        Ok(row.and_then(|row| Attempt::decode(row.intent.as_slice()).ok()))
    }

    pub async fn last_event(&self) -> Result<i64> {
        self.0.last_event().await
    }

    /// Some of the tasks in `state` whose place follows `after`, in order. Empty at the end.
    pub async fn in_state(&self, state: TaskState, after: i64) -> Result<Vec<Summary>> {
        let query =
            task::Entity::find().filter(task::Column::State.eq(i32::from(state))).filter(task::Column::Seq.gt(after));
        self.summaries(query.order_by_asc(task::Column::Seq).limit(PAGE)).await
    }

    /// Moves `cursor` over some events. Returns the tasks whose state or priority they changed, as they are now, and
    /// whether more events are stored already. A task that is gone has no summary.
    pub async fn changed(&self, cursor: &mut i64) -> Result<(HashMap<TaskId, Option<Summary>>, bool)> {
        let events: Vec<(i64, Uuid, i32)> = event::Entity::find()
            .select_only()
            .columns([event::Column::Seq, event::Column::TaskId, event::Column::Kind])
            .filter(event::Column::Seq.gt(*cursor))
            .order_by_asc(event::Column::Seq)
            .limit(PAGE)
            .into_tuple()
            .all(&self.0.0.readers)
            .await?;
        let states =
            events.iter().filter(|(.., kind)| [EventType::State, EventType::Priority].map(i32::from).contains(kind));
        let mut changed: HashMap<_, _> = states.map(|(_, id, _)| (TaskId(*id), None)).collect();
        if !changed.is_empty() {
            let query = task::Entity::find().filter(task::Column::Id.is_in(changed.keys().map(|id| id.0)));
            changed.extend(self.summaries(query).await?.into_iter().map(|summary| (summary.id, Some(summary))));
        }
        *cursor = events.last().map_or(*cursor, |(seq, ..)| *seq);
        Ok((changed, events.len() as u64 == PAGE))
    }

    async fn summaries(&self, query: sea_orm::Select<task::Entity>) -> Result<Vec<Summary>> {
        let rows = query.into_partial_model::<SummaryRow>().all(&self.0.0.readers).await?;
        Ok(rows.into_iter().map(Summary::from).collect())
    }

    /// Rings after a task is deleted.
    pub fn listen_for_deletions(&self) -> Bell<()> {
        self.0.0.feed.deletions.listen(())
    }

    /// Some deleted tasks that have not been purged.
    pub async fn deleted(&self) -> Result<Vec<TaskId>> {
        let rows = deleted_task::Entity::find().limit(PAGE).all(&self.0.0.readers).await?;
        Ok(rows.into_iter().map(|row| TaskId(row.id)).collect())
    }

    /// Removes a deleted task's log, its reports and the entries that shared it, and then the reminder to do so.
    pub async fn purge(&self, id: TaskId) -> Result<()> {
        self.0.0.logs.remove(id).await?;
        if self.directory().await?.is_shared(&id.to_string()) {
            self.edit(None, move |edit| {
                edit.unshare(&id.to_string());
                Ok(())
            })
            .await?;
        }
        deleted_task::Entity::delete_by_id(id.0).exec(self.0.0.writer.connection()).await?;
        Ok(())
    }
}
