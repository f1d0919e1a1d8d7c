//! Keeps the queue of deliveries, each of which is one notification for one channel.
//!
//! New deliveries commit together with the position in the event log up to which they were made. So a crash or a
//! change of leader neither loses a notification nor queues one twice.

use std::collections::HashSet;

use jiff::Timestamp;
use prost::Message;
use sea_orm::{ActiveModelTrait, ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, QueryTrait, Set};
use uuid::Uuid;

use crate::{
    domain::{
        Result,
        base::{
            id::{TaskId, VcId},
            time,
        },
        notification::{delivery::QueuedDelivery, recipients::DeliveryListAccess},
        tenancy::access::{Permit, TaskIdentity},
    },
    proto::{Delivery, DeliveryState, Event, EventType, Notification, Sweep, TaskKind, TaskState},
    store::{
        Store, SystemStore,
        db::{
            bulk_insert::insert_rows,
            entities::{delivery, delivery::Column, event, installation, sweep, task},
        },
    },
};

/// How many event numbers one read of the event log covers.
const EVENTS_PER_READ: i64 = 2000;

/// The position in the event log and in the quarantines up to which deliveries have been queued.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct NotificationCursor {
    /// The number of the last event that has been considered.
    pub event: i64,
    /// When the newest quarantine that has been considered began.
    pub quarantine_time: Timestamp,
}

/// An entry of the event log, with its number and the task that it belongs to.
pub struct LoggedEvent {
    pub seq: i64,
    pub task: TaskIdentity,
    pub event: Event,
}

impl SystemStore {
    pub async fn notification_cursor(&self) -> Result<NotificationCursor> {
        let row = installation::Entity::find().require_one(&self.store.inner.readers).await?;
        let quarantine_time = Timestamp::from_nanosecond(row.notified_quarantine_nanos.into()).unwrap_or_default();
        Ok(NotificationCursor { event: row.notified_event, quarantine_time })
    }

    /// Reads some of the events after the number `after` that may be worth a notification, up to the number `last`.
    /// Returns them with the number up to which the log has been read.
    pub async fn read_notifiable_events(&self, after: i64, last: i64) -> Result<(Vec<LoggedEvent>, i64)> {
        let readers = &self.store.inner.readers;
        let later = event::Entity::find().filter(event::Column::Seq.gt(after)).order_by_asc(event::Column::Seq);
        // A restore skips many numbers, so the range starts at the next event that exists.
        let first = later.clone().select_only().column(event::Column::Seq).into_tuple::<i64>().one(readers).await?;
        let end = first.map_or(last, |first| last.min(first + EVENTS_PER_READ));

        let kinds = [EventType::State, EventType::Warning, EventType::Readiness];
        let rows =
            later.filter(event::Column::Seq.lte(end)).filter(event::Column::Kind.is_in(kinds)).all(readers).await?;
        let decode = |event::Model { seq, task_id, vc, owner, body, .. }| {
            let task = TaskIdentity { id: TaskId(task_id), kind: TaskKind::Unspecified, owner, vc: VcId(vc) };
            Some(LoggedEvent { seq, task, event: Event::decode(&body[..]).ok()? })
        };
        Ok((rows.into_iter().filter_map(decode).collect(), end))
    }

    /// Returns a sweep, unless it has been deleted.
    pub async fn find_sweep(&self, id: TaskId) -> Result<Option<Sweep>> {
        let Some(row) = sweep::Entity::find_by_id(id.0).one(&self.store.inner.readers).await? else { return Ok(None) };
        self.store.sweep_with_vc_name(&row).await.map(Some)
    }

    /// Returns the first of a sweep's jobs that has failed, if any has.
    pub async fn first_failed_job(&self, sweep: TaskId) -> Result<Option<TaskId>> {
        let readers = &self.store.inner.readers;
        let Some(sweep) = sweep::Entity::find_by_id(sweep.0).one(readers).await? else { return Ok(None) };
        let failed_jobs = task::Entity::find()
            .select_only()
            .column(task::Column::Id)
            .filter(task::Column::Seq.between(sweep.first_seq, sweep.last_seq))
            .filter(task::Column::State.eq(TaskState::Failed))
            .order_by_asc(task::Column::Seq);
        Ok(failed_jobs.into_tuple().one(readers).await?.map(TaskId))
    }

    pub async fn has_delivery(&self, id: Uuid) -> Result<bool> {
        let query = delivery::Entity::find_by_id(id).select_only().column(Column::Id);
        Ok(query.into_tuple::<Uuid>().one(&self.store.inner.readers).await?.is_some())
    }

    /// Queues `deliveries`, none of which may be stored yet, and moves the stored cursor to `cursor`.
    pub async fn queue_deliveries(&self, deliveries: Vec<QueuedDelivery>, cursor: NotificationCursor) -> Result<()> {
        let transaction = self.begin_task_transaction().await?;
        let last_delivery = installation::Entity::find().require_one(&transaction).await?.last_delivery;
        let counters = installation::ActiveModel {
            notified_event: Set(cursor.event),
            notified_quarantine_nanos: Set(cursor.quarantine_time.as_nanosecond() as i64),
            last_delivery: Set(last_delivery + deliveries.len() as i64),
            ..Default::default()
        };
        installation::Entity::update_many().set(counters).exec(&transaction).await?;

        let to_row = |(seq, queued): (i64, QueuedDelivery)| delivery::Model {
            id: queued.id,
            seq,
            channel: queued.channel_key,
            channel_owner: queued.owner_key,
            is_pending: true,
            has_error: false,
            create_time: time::from_proto(queued.status.create_time).unwrap_or_default().as_millisecond(),
            task_id: queued.related_task.as_ref().map(|task| task.id.0),
            task_vc: queued.related_task.map_or(0, |task| task.vc.0),
            status: queued.status.encode_to_vec(),
            notification: queued.notification.encode_to_vec(),
        };
        insert_rows(&transaction, (last_delivery + 1..).zip(deliveries).map(to_row).collect()).await?;
        Ok(transaction.commit().await?)
    }

    /// The keys of the channels that have a pending delivery.
    pub async fn channels_with_pending_deliveries(&self) -> Result<HashSet<String>> {
        let query = delivery::Entity::find().select_only().column(Column::Channel).distinct();
        let keys = query.filter(Column::IsPending.eq(true)).into_tuple().all(&self.store.inner.readers).await?;
        Ok(keys.into_iter().collect())
    }

    pub async fn oldest_pending_delivery(&self, channel_key: &str) -> Result<Option<QueuedDelivery>> {
        let pending =
            delivery::Entity::find().filter(Column::IsPending.eq(true)).filter(Column::Channel.eq(channel_key));
        let row = pending.order_by_asc(Column::Seq).one(&self.store.inner.readers).await?;
        Ok(row.map(|row| {
            let notification = Notification::decode(&row.notification[..]).unwrap_or_default();
            let owner = notification.owner.clone();
            let identity =
                |id| TaskIdentity { id: TaskId(id), kind: TaskKind::Unspecified, owner, vc: VcId(row.task_vc) };
            QueuedDelivery {
                id: row.id,
                channel_key: row.channel,
                owner_key: row.channel_owner,
                related_task: row.task_id.map(identity),
                notification,
                status: Delivery::decode(&row.status[..]).unwrap_or_default(),
            }
        }))
    }

    /// Stores the status of the delivery `id` after a try. Once the delivery has succeeded or failed, its notification
    /// is erased, because it quotes the task's log.
    pub async fn save_delivery_status(&self, id: Uuid, status: &Delivery) -> Result<()> {
        let is_pending = status.state() == DeliveryState::Pending;
        let mut row = delivery::ActiveModel {
            is_pending: Set(is_pending),
            has_error: Set(!status.error.is_empty()),
            status: Set(status.encode_to_vec()),
            ..ActiveModelTrait::default()
        };
        if !is_pending {
            row.notification = Set(Vec::new());
        }
        let transaction = self.begin_task_transaction().await?;
        delivery::Entity::update_many().set(row).filter(Column::Id.eq(id)).exec(&transaction).await?;
        Ok(transaction.commit().await?)
    }

    /// Removes the deliveries that were queued before `cutoff` and are over.
    pub async fn remove_old_deliveries(&self, cutoff: Timestamp) -> Result<()> {
        let old = delivery::Entity::delete_many().filter(Column::CreateTime.lt(cutoff.as_millisecond()));
        Ok(old.filter(Column::IsPending.eq(false)).exec(self.store.inner.writer.pool()).await.map(drop)?)
    }
}

impl Store {
    /// Lists the deliveries whose numbers are below `before`, newest first. Also returns the value of `before` for the
    /// next page, or `None` on the last page.
    pub async fn list_deliveries(
        &self,
        permit: &Permit<DeliveryListAccess>,
        is_limited_to_failures: bool,
        before: Option<i64>,
        max_rows: u64,
    ) -> Result<(Vec<Delivery>, Option<i64>)> {
        let query = delivery::Entity::find()
            .select_only()
            .columns([Column::Seq, Column::Status])
            .filter(Column::ChannelOwner.eq(&permit.subject().0))
            .apply_if(is_limited_to_failures.then_some(true), |query, has_error| {
                query.filter(Column::HasError.eq(has_error))
            })
            .apply_if(before, |query, before| query.filter(Column::Seq.lt(before)))
            .order_by_desc(Column::Seq)
            .limit(max_rows + 1);
        let mut rows: Vec<(i64, Vec<u8>)> = query.into_tuple().all(&self.inner.readers).await?;
        let has_more = rows.len() as u64 > max_rows;
        rows.truncate(max_rows as usize);
        let next_before = rows.last().filter(|_| has_more).map(|(seq, _)| *seq);
        Ok((rows.into_iter().filter_map(|(_, status)| Delivery::decode(&status[..]).ok()).collect(), next_before))
    }
}
