//! Removes what has passed its retention period: ended tasks, their events and their logs.
//!
//! Each call does one small batch, and returns whether there may be more to do.

use jiff::Timestamp;
use prost::Message;
use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, Set};
use uuid::Uuid;

use crate::{
    domain::{
        Error, Result,
        base::{id::TaskId, time},
    },
    proto::{Event, EventType},
    store::{
        SystemStore,
        db::entities::{event, installation, task},
        writer::batch::WriteOperation,
    },
};

const TASKS_PER_BATCH: u64 = 128;
const EVENTS_PER_BATCH: u64 = 1000;

impl SystemStore {
    /// Returns one batch of the tasks whose time in `column` is before the cut-off time `horizon`, oldest first.
    async fn task_ids_older_than(&self, column: task::Column, horizon: Timestamp) -> Result<Vec<Uuid>> {
        let old = task::Entity::find().filter(column.lt(horizon.as_millisecond())).order_by_asc(column);
        let ids = old.select_only().column(task::Column::Id).limit(TASKS_PER_BATCH);
        Ok(ids.into_tuple().all(&self.store.inner.readers).await?)
    }

    /// Deletes tasks that ended before `horizon`.
    pub async fn expire_tasks(&self, horizon: Timestamp) -> Result<bool> {
        let old = self.task_ids_older_than(task::Column::EndTime, horizon).await?;
        let deletions = old.iter().map(|id| self.write(WriteOperation::DeleteExpired(TaskId(*id))));
        for outcome in futures::future::join_all(deletions).await {
            match outcome {
                Ok(_) | Err(Error::NotFound(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(!old.is_empty())
    }

    /// Removes the logs of tasks that ended before `horizon`. Their metrics and checkpoints stay.
    pub async fn expire_logs(&self, horizon: Timestamp) -> Result<bool> {
        let old = self.task_ids_older_than(task::Column::LogEndTime, horizon).await?;
        for id in &old {
            self.store.inner.logs.expire_task_log(TaskId(*id)).await?;
        }
        if !old.is_empty() {
            let transaction = self.begin_task_transaction().await?;
            let mark_expired =
                task::Entity::update_many().set(task::ActiveModel { log_end_time: Set(None), ..Default::default() });
            mark_expired.filter(task::Column::Id.is_in(old.clone())).exec(&transaction).await?;
            transaction.commit().await?;
        }
        Ok(!old.is_empty())
    }

    /// Removes old events. A task that ended before `horizon` keeps only the event that ended it, and a task that was
    /// deleted before `horizon` keeps no events. The `pruned_event` column of the `installation` row records how far
    /// through the event log this work has got.
    pub async fn expire_events(&self, horizon: Timestamp) -> Result<bool> {
        let expired_up_to = installation::Entity::find().require_one(&self.store.inner.readers).await?.pruned_event;
        let following =
            event::Entity::find().filter(event::Column::Seq.gt(expired_up_to)).order_by_asc(event::Column::Seq);
        let rows = following.limit(EVENTS_PER_BATCH).all(&self.store.inner.readers).await?;
        let events = rows.iter().map(|row| (row, Event::decode(row.body.as_slice()).unwrap_or_default()));
        let old = Vec::from_iter(events.take_while(|(_, event)| time::from_proto(event.time) < Some(horizon)));
        let Some((last, _)) = old.last() else { return Ok(false) };

        let transaction = self.begin_task_transaction().await?;
        // An update after a task's end must not displace the event that ended the task.
        let is_last_event = |event: &Event| event.state().has_ended() && event.r#type() != EventType::Updated;
        for (row, event) in old.iter().filter(|(_, event)| is_last_event(event)) {
            let first_kept = row.seq + i64::from(event.r#type() == EventType::Deleted);
            let earlier = event::Entity::delete_many().filter(event::Column::TaskSeq.eq(row.task_seq));
            earlier.filter(event::Column::Seq.lt(first_kept)).exec(&transaction).await?;
        }
        let progress = installation::ActiveModel { pruned_event: Set(last.seq), ..Default::default() };
        installation::Entity::update_many().set(progress).exec(&transaction).await?;
        transaction.commit().await?;
        Ok(old.len() as u64 == EVENTS_PER_BATCH)
    }
}
