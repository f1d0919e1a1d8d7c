//! Reads the event log in pages, in such a way that an event stream has no gaps.
//!
//! A client follows the log with a cursor, which is the number of the last event that it has seen. That is safe only if
//! no event with a lower number can appear later. A database sequence would not ensure this order: one transaction
//! could take the number 41, and another could take 42 and commit first. A reader would move on to 42, and never see
//! 41.
//!
//! So the numbers come from `last_event` in the one `installation` row. Every transaction that adds events locks that
//! row first, on whichever server it runs, and holds the lock until it commits (see `writer`). Event 42 cannot be
//! numbered until event 41 has committed. A reader that sees an event can therefore see all earlier ones, and asking
//! for the events after a cursor misses none and repeats none, across restarts and servers.
//!
//! Three more rules keep that true:
//!
//! - Notifications carry no events. A stream that wakes reads the log from its cursor, so a lost notification only
//!   delays the stream until the stream's next heartbeat.
//! - A caller who sees only some tasks is served by several queries, one for each `VisibilityPartition`. All of them
//!   stop at the same number, so the cursor cannot pass an event that committed between two queries.
//! - Deleting a task keeps its events. Only retention removes events, and `EventPage::expired_up_to` tells a stream
//!   when it may have missed events for that reason.
//!
//! The numbers that one reader sees need not be consecutive: the reader skips the events of tasks outside its scope,
//! and both staging a large sweep and restoring a backup skip numbers.

use std::collections::BTreeMap;

use prost::Message;
use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, QueryTrait, Select, sea_query::Expr};

use super::visibility::{VisibilityPartition, visible_partitions};
use crate::{
    domain::{
        Error, Result,
        base::id::{TaskId, VcId},
        tenancy::{
            access::{Permit, VisibleTasks},
            directory::Directory,
        },
    },
    notify::Subscription,
    proto::{Event, EventType, Reason},
    store::{
        Store,
        db::entities::{event, installation, task},
    },
};

const EVENTS_PER_PAGE: usize = 256;

/// The events that follow a cursor, oldest first.
pub struct EventPage {
    /// Each event with its number.
    pub events: Vec<(i64, Event)>,
    /// The cursor for the next read. It may lie past the last of `events`, if the events in between are out of scope.
    pub next_cursor: i64,
    /// Whether the page is full, in which case more events may be stored already.
    pub has_more: bool,
    /// Events in scope may have expired up to this number. A reader whose cursor is below it may have missed events.
    pub expired_up_to: i64,
}

/// Identifies a task in the event log, even after the task is deleted.
pub struct EventTaskKey {
    id: TaskId,
    /// The task's number in the order of submission, which every event of the task has as its `task_seq`.
    seq: i64,
}

/// Which tasks' events a stream reads.
pub enum EventScope {
    Task(EventTaskKey),
    AllVisible(Permit<VisibleTasks>),
}

impl Store {
    /// Returns a subscription that is notified when `scope` may have new events. Subscribe before reading, so that a
    /// commit between the read and the wait is not missed.
    pub fn subscribe_to_events(&self, scope: &EventScope) -> Subscription<Option<TaskId>> {
        let task_id = match scope {
            EventScope::Task(task) => Some(task.id),
            EventScope::AllVisible(_) => None,
        };
        self.inner.notifications.task_changes.subscribe(task_id)
    }

    /// Returns a subscription that is notified when the task may have changed.
    pub fn subscribe_to_task(&self, permit: &Permit<TaskId>) -> Subscription<Option<TaskId>> {
        self.inner.notifications.task_changes.subscribe(Some(*permit.subject()))
    }

    /// Returns the scope of one task's events. Fails if the task does not exist.
    pub async fn task_event_scope(&self, permit: &Permit<TaskId>) -> Result<EventScope> {
        let id = *permit.subject();
        let seq = task::Entity::find().select_only().column(task::Column::Seq).filter(task::Column::Id.eq(id.0));
        let seq = seq.into_tuple().one(&self.inner.readers).await?.ok_or_else(|| Error::task_not_found(id))?;
        Ok(EventScope::Task(EventTaskKey { id, seq }))
    }

    /// Returns the number of the newest event.
    pub async fn last_event_seq(&self) -> Result<i64> {
        Ok(self.read_installation_row().await?.last_event)
    }

    /// Returns the number up to which events may have expired.
    async fn last_expired_event_seq(&self) -> Result<i64> {
        Ok(self.read_installation_row().await?.pruned_event)
    }

    async fn read_installation_row(&self) -> Result<installation::Model> {
        Ok(installation::Entity::find().require_one(&self.inner.readers).await?)
    }

    /// Reads one page of the events in `scope` whose numbers are above `after`.
    pub async fn read_events(&self, scope: &EventScope, after: i64) -> Result<EventPage> {
        let (partitions, upper_bound) = match scope {
            EventScope::Task(task) => (vec![vec![event::Column::TaskSeq.eq(task.seq)]], None),
            EventScope::AllVisible(permit) if *permit.subject() == VisibleTasks::All => (vec![Vec::new()], None),
            // The partitions are read one after another, and a later query must not see events that an earlier query
            // could not. So all the queries stop at the event that is the newest now.
            EventScope::AllVisible(permit) => (
                visible_partitions(permit, None, None).iter().map(partition_conditions).collect(),
                Some(self.last_event_seq().await?),
            ),
        };

        // Merge the partitions by number, and keep the oldest page of events.
        let mut rows = BTreeMap::new();
        let mut has_more = false;
        for partition in partitions {
            let found = event_page_query(partition, after, upper_bound).all(&self.inner.readers).await?;
            rows.extend(found.into_iter().map(|row| (row.seq, row)));
            has_more |= rows.len() >= EVENTS_PER_PAGE;
            rows = rows.into_iter().take(EVENTS_PER_PAGE).collect();
        }

        let next_cursor = match upper_bound {
            Some(upper_bound) if !has_more => upper_bound,
            _ => rows.last_key_value().map_or(after, |(seq, _)| *seq),
        };
        let directory = self.inner.directory_cache.cached();
        let directory = match rows.values().all(|row| row.vc <= directory.revision()) {
            true => directory,
            // A uid above the cached revision belongs to a virtual cluster that another server has just created.
            false => self.newest_directory().await?,
        };
        let events = Vec::from_iter(rows.into_iter().map(|(seq, row)| (seq, decode_event(row, &directory))));

        // The number of the last expired event is read after the page, so that number covers every event that had
        // expired when the page was read. Expiry removes only the events that come before a task's end. So a single
        // task's page can lack events only if the page starts with the event that ended the task.
        let expired_up_to = match (scope, events.first()) {
            (EventScope::AllVisible(_), _) => self.last_expired_event_seq().await?,
            (_, Some((seq, first))) if first.state().has_ended() && *seq <= self.last_expired_event_seq().await? => {
                seq - 1
            }
            _ => 0,
        };
        Ok(EventPage { events, next_cursor, has_more, expired_up_to })
    }
}

fn partition_conditions(partition: &VisibilityPartition) -> Vec<Expr> {
    partition.indexed_condition("events").into_iter().chain(partition.unindexed_conditions("events")).collect()
}

/// Builds the query for one page of the events that meet `conditions`, above `after` and up to `upper_bound`.
fn event_page_query(conditions: Vec<Expr>, after: i64, upper_bound: Option<i64>) -> Select<event::Entity> {
    (conditions.into_iter().fold(event::Entity::find(), QueryFilter::filter))
        .filter(event::Column::Seq.gt(after))
        .apply_if(upper_bound, |query, upper_bound| query.filter(event::Column::Seq.lte(upper_bound)))
        .order_by_asc(event::Column::Seq)
        .limit(EVENTS_PER_PAGE as u64)
}

/// Decodes an event's row. A damaged row reads as a warning event.
fn decode_event(row: event::Model, directory: &Directory) -> Event {
    let event = Event::decode(row.body.as_slice()).unwrap_or_else(|_| Event {
        task_id: row.task_id.to_string(),
        r#type: EventType::Warning.into(),
        reason: Reason::Unreadable.into(),
        message: "A stored event is damaged.".into(),
        ..Event::default()
    });
    let virtual_cluster = directory.vc_by_id(VcId(row.vc)).map_or("", |vc| vc.name()).to_owned();
    Event { owner: row.owner, virtual_cluster, ..event }
}

#[cfg(test)]
mod tests {
    use sea_orm::{ConnectionTrait, DbBackend};

    use super::*;
    use crate::{domain::base::id::VcId, store::Database};

    #[tokio::test]
    async fn each_partition_of_visible_events_is_read_from_its_own_index() {
        let folder = tempfile::tempdir().unwrap();
        let database =
            Database::Sqlite(folder.path().join("yard.db")).connect_task_database(None).await.unwrap().readers;
        for (partition, expected_index) in [
            (
                VisibilityPartition {
                    owner: Some("ana".into()),
                    allowed_vcs: Some(vec![VcId(2)]),
                    ..VisibilityPartition::default()
                },
                "(owner=? AND seq>?",
            ),
            (VisibilityPartition { vc: Some(VcId(2)), ..VisibilityPartition::default() }, "(vc=? AND seq>?"),
            (
                VisibilityPartition {
                    task_ids: Some((0..1000).map(uuid::Uuid::from_u128).collect()),
                    ..VisibilityPartition::default()
                },
                "(task_seq=? AND seq>?",
            ),
        ] {
            let mut statement = event_page_query(partition_conditions(&partition), 1, Some(9)).build(DbBackend::Sqlite);
            statement.sql.insert_str(0, "EXPLAIN QUERY PLAN ");
            let step: String = database.query_one_raw(statement).await.unwrap().unwrap().try_get("", "detail").unwrap();
            assert!(step.contains(expected_index), "{step}");
        }
    }
}
