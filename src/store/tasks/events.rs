//! Reading the event log, and being woken when it grows.

use std::collections::BTreeMap;

use prost::Message;
use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, QueryTrait, Select, sea_query::Expr};

use super::visibility::{VisibilityPartition, visible_partitions};
use crate::{
    domain::{
        Error, Result,
        base::id::TaskId,
        tenancy::access::{Permit, VisibleTasks},
    },
    notify::Subscription,
    proto::{Event, EventType, Reason},
    store::{
        Store,
        db::entities::{event, installation, task},
    },
};

const EVENTS_PER_PAGE: usize = 256;

pub struct EventPage {
    /// With their numbers.
    pub events: Vec<(i64, Event)>,
    /// Where to go on from. It may lie past the last of them, behind events that are not the subject's.
    pub next_cursor: i64,
    /// Whether more are stored already.
    pub has_more: bool,
    /// Up to this number, events that would have been among them may have expired.
    pub expired_up_to: i64,
}

/// A task as the event log knows it, also after it is deleted.
pub struct EventTaskKey {
    id: TaskId,
    seq: i64,
}

/// Whose events.
pub enum EventScope {
    Task(EventTaskKey),
    AllVisible(Permit<VisibleTasks>),
}

impl Store {
    pub fn subscribe_to_events(&self, subject: &EventScope) -> Subscription<Option<TaskId>> {
        self.0.notifications.task_changes.subscribe(if let EventScope::Task(task) = subject {
            Some(task.id)
        } else {
            None
        })
    }

    pub fn subscribe_to_task(&self, permit: &Permit<TaskId>) -> Subscription<Option<TaskId>> {
        self.0.notifications.task_changes.subscribe(Some(*permit.subject()))
    }

    pub async fn task_event_scope(&self, permit: &Permit<TaskId>) -> Result<EventScope> {
        let id = *permit.subject();
        let seq = task::Entity::find().select_only().column(task::Column::Seq).filter(task::Column::Id.eq(id.0));
        let seq = seq.into_tuple().one(&self.0.readers).await?.ok_or_else(|| Error::task_not_found(id))?;
        Ok(EventScope::Task(EventTaskKey { id, seq }))
    }

    /// The number of the newest event.
    pub async fn last_event_seq(&self) -> Result<i64> {
        Ok(self.read_installation_row().await?.last_event)
    }

    /// Up to this number, events may have expired.
    async fn last_expired_event_seq(&self) -> Result<i64> {
        Ok(self.read_installation_row().await?.pruned_event)
    }

    async fn read_installation_row(&self) -> Result<installation::Model> {
        Ok(installation::Entity::find().require_one(&self.0.readers).await?)
    }

    /// Some of the events that follow `after`.
    pub async fn read_events(&self, subject: &EventScope, after: i64) -> Result<EventPage> {
        let (parts, last) = match subject {
            EventScope::Task(task) => (vec![vec![event::Column::TaskSeq.eq(task.seq)]], None),
            EventScope::AllVisible(permit) if *permit.subject() == VisibleTasks::All => (vec![Vec::new()], None),
            // The parts are read one after another, and a later one must not see what an earlier one could not.
            EventScope::AllVisible(permit) => (
                visible_partitions(permit, None, None).iter().map(partition_conditions).collect(),
                Some(self.last_event_seq().await?),
            ),
        };
        let (mut rows, mut more) = (BTreeMap::new(), false);
        for part in parts {
            let found = event_page_query(part, after, last).all(&self.0.readers).await?;
            rows.extend(found.into_iter().map(|row| (row.seq, row)));
            more |= rows.len() >= EVENTS_PER_PAGE;
            rows = rows.into_iter().take(EVENTS_PER_PAGE).collect();
        }
        let reached = last.filter(|_| !more).or(rows.last_key_value().map(|(seq, _)| *seq)).unwrap_or(after);
        let events = Vec::from_iter(rows.into_iter().map(|(seq, row)| (seq, decode_event(&row))));
        // Asked after the page, which then cannot lack more. Of one task, only what came before its end expires.
        let pruned = match (subject, events.first()) {
            (EventScope::AllVisible(_), _) => self.last_expired_event_seq().await?,
            (_, Some((seq, first))) if first.state().has_ended() && *seq <= self.last_expired_event_seq().await? => {
                seq - 1
            }
            _ => 0,
        };
        Ok(EventPage { events, next_cursor: reached, has_more: more, expired_up_to: pruned })
    }
}

fn partition_conditions(part: &VisibilityPartition) -> Vec<Expr> {
    part.indexed_condition("events").into_iter().chain(part.unindexed_conditions("events")).collect()
}

fn event_page_query(conditions: Vec<Expr>, after: i64, last: Option<i64>) -> Select<event::Entity> {
    (conditions.into_iter().fold(event::Entity::find(), QueryFilter::filter))
        .filter(event::Column::Seq.gt(after))
        .apply_if(last, |query, last| query.filter(event::Column::Seq.lte(last)))
        .order_by_asc(event::Column::Seq)
        .limit(EVENTS_PER_PAGE as u64)
}

fn decode_event(row: &event::Model) -> Event {
    Event::decode(row.body.as_slice()).unwrap_or_else(|_| Event {
        task_id: row.task_id.to_string(),
        r#type: EventType::Warning.into(),
        reason: Reason::Unreadable.into(),
        message: "A stored event is damaged.".into(),
        ..Event::default()
    })
}

#[cfg(test)]
mod tests {
    use sea_orm::{ConnectionTrait, DbBackend};

    use super::*;
    use crate::{domain::tenancy::vc::VcId, store::Database};

    #[tokio::test]
    async fn each_part_of_what_a_caller_sees_is_read_from_its_own_index() {
        let folder = tempfile::tempdir().unwrap();
        let database =
            Database::Sqlite(folder.path().join("yard.db")).connect_task_database(None).await.unwrap().readers;
        for (part, guide) in [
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
            let mut statement = event_page_query(partition_conditions(&part), 1, Some(9)).build(DbBackend::Sqlite);
            statement.sql.insert_str(0, "EXPLAIN QUERY PLAN ");
            let step: String = database.query_one_raw(statement).await.unwrap().unwrap().try_get("", "detail").unwrap();
            assert!(step.contains(guide), "{step}");
        }
    }
}
