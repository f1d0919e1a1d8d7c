//! Reading the event log, and being woken when it grows.

use std::collections::BTreeMap;

use prost::Message;
use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, QueryTrait, Select, sea_query::Expr};

use super::{
    Store,
    entities::{event, installation, task},
    sight::{Part, parts},
};
use crate::{
    bell::Bell,
    domain::{
        Error, Result,
        access::{Permit, Visible},
        id::TaskId,
    },
    proto::{Event, EventType, Reason},
};

const PAGE: usize = 256;

pub struct Events {
    /// With their numbers.
    pub events: Vec<(i64, Event)>,
    /// Where to go on from. It may lie past the last of them, behind events that are not the subject's.
    pub reached: i64,
    /// Whether more are stored already.
    pub more: bool,
    /// Up to this number, events that would have been among them may have expired.
    pub pruned: i64,
}

/// A task as the event log knows it, also after it is deleted.
pub struct Named {
    id: TaskId,
    seq: i64,
}

/// Whose events.
pub enum Subject {
    Task(Named),
    All(Permit<Visible>),
}

impl Store {
    pub fn listen(&self, subject: &Subject) -> Bell<Option<TaskId>> {
        self.0.feed.changes.listen(if let Subject::Task(task) = subject { Some(task.id) } else { None })
    }

    pub fn listen_to_task(&self, permit: &Permit<TaskId>) -> Bell<Option<TaskId>> {
        self.0.feed.changes.listen(Some(*permit.subject()))
    }

    pub async fn subject(&self, permit: &Permit<TaskId>) -> Result<Subject> {
        let id = *permit.subject();
        let seq = task::Entity::find().select_only().column(task::Column::Seq).filter(task::Column::Id.eq(id.0));
        let seq = seq.into_tuple().one(&self.0.readers).await?.ok_or_else(|| Error::no_task(id))?;
        Ok(Subject::Task(Named { id, seq }))
    }

    /// The number of the newest event.
    pub async fn last_event(&self) -> Result<i64> {
        Ok(self.head().await?.last_event)
    }

    /// Up to this number, events may have expired.
    async fn pruned_event(&self) -> Result<i64> {
        Ok(self.head().await?.pruned_event)
    }

    async fn head(&self) -> Result<installation::Model> {
        Ok(installation::Entity::find().require_one(&self.0.readers).await?)
    }

    /// Some of the events that follow `after`.
    pub async fn events(&self, subject: &Subject, after: i64) -> Result<Events> {
        let (parts, last) = match subject {
            Subject::Task(task) => (vec![vec![event::Column::TaskSeq.eq(task.seq)]], None),
            Subject::All(permit) if *permit.subject() == Visible::Everything => (vec![Vec::new()], None),
            // The parts are read one after another, and a later one must not see what an earlier one could not.
            Subject::All(permit) => {
                (parts(permit, None, None).iter().map(conditions).collect(), Some(self.last_event().await?))
            }
        };
        let (mut rows, mut more) = (BTreeMap::new(), false);
        for part in parts {
            let found = page(part, after, last).all(&self.0.readers).await?;
            rows.extend(found.into_iter().map(|row| (row.seq, row)));
            more |= rows.len() >= PAGE;
            rows = rows.into_iter().take(PAGE).collect();
        }
        let reached = last.filter(|_| !more).or(rows.last_key_value().map(|(seq, _)| *seq)).unwrap_or(after);
        let events = Vec::from_iter(rows.into_iter().map(|(seq, row)| (seq, decode(&row))));
        // Asked after the page, which then cannot lack more. Of one task, only what came before its end expires.
        let pruned = match (subject, events.first()) {
            (Subject::All(_), _) => self.pruned_event().await?,
            (_, Some((seq, first))) if first.state().has_ended() && *seq <= self.pruned_event().await? => seq - 1,
            _ => 0,
        };
        Ok(Events { events, reached, more, pruned })
    }
}

fn conditions(part: &Part) -> Vec<Expr> {
    part.guide("events").into_iter().chain(part.rest("events")).collect()
}

fn page(conditions: Vec<Expr>, after: i64, last: Option<i64>) -> Select<event::Entity> {
    (conditions.into_iter().fold(event::Entity::find(), QueryFilter::filter))
        .filter(event::Column::Seq.gt(after))
        .apply_if(last, |query, last| query.filter(event::Column::Seq.lte(last)))
        .order_by_asc(event::Column::Seq)
        .limit(PAGE as u64)
}

fn decode(row: &event::Model) -> Event {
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
    use crate::{domain::vc::VcId, store::Database};

    #[tokio::test]
    async fn each_part_of_what_a_caller_sees_is_read_from_its_own_index() {
        let folder = tempfile::tempdir().unwrap();
        let database = Database::Sqlite(folder.path().join("yard.db")).tasks(None).await.unwrap().readers;
        for (part, guide) in [
            (Part { owner: Some("ana".into()), among: Some(vec![VcId(2)]), ..Part::default() }, "(owner=? AND seq>?"),
            (Part { vc: Some(VcId(2)), ..Part::default() }, "(vc=? AND seq>?"),
            (
                Part { tasks: Some((0..1000).map(uuid::Uuid::from_u128).collect()), ..Part::default() },
                "(task_seq=? AND seq>?",
            ),
        ] {
            let mut statement = page(conditions(&part), 1, Some(9)).build(DbBackend::Sqlite);
            statement.sql.insert_str(0, "EXPLAIN QUERY PLAN ");
            let step: String = database.query_one_raw(statement).await.unwrap().unwrap().try_get("", "detail").unwrap();
            assert!(step.contains(guide), "{step}");
        }
    }
}
