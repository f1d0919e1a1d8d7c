//! Reading the event log, and being woken when it grows.

use prost::Message;
use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, QueryTrait};

use super::{
    Store,
    entities::{event, installation},
};
use crate::{
    bell::{Bell, Bells},
    domain::{
        Result,
        access::{Permit, Visible},
        id::TaskId,
    },
    proto::{Event, EventType, Reason},
};

const PAGE: u64 = 256;

/// Whose events.
pub enum Subject {
    Task(Permit<TaskId>),
    All(Permit<Visible>),
}

/// `changes` rings for a task when it changes, and for `None` when any does.
#[derive(Clone, Default)]
pub struct Feed {
    changes: Bells<Option<TaskId>>,
    pub deletions: Bells<()>,
}

impl Feed {
    pub fn ring(&self, tasks: impl Iterator<Item = TaskId>) {
        if tasks.inspect(|task| _ = self.changes.ring(&Some(*task))).count() > 0 {
            self.changes.ring(&None);
        }
    }

    pub fn listen(&self, task: Option<TaskId>) -> Bell<Option<TaskId>> {
        self.changes.listen(task)
    }
}

impl Store {
    pub fn listen(&self, subject: &Subject) -> Bell<Option<TaskId>> {
        self.0.feed.listen(match subject {
            Subject::Task(permit) => Some(*permit.subject()),
            Subject::All(_) => None,
        })
    }

    /// The number of the newest event.
    pub async fn last_event(&self) -> Result<i64> {
        Ok(installation::Entity::find().require_one(&self.0.readers).await?.last_event)
    }

    /// Some of the events that follow `after`, with their numbers, and whether more are stored already.
    pub async fn events(&self, subject: &Subject, after: i64) -> Result<(Vec<(i64, Event)>, bool)> {
        let query = match subject {
            Subject::Task(permit) => event::Entity::find().filter(event::Column::TaskId.eq(permit.subject().0)),
            Subject::All(permit) => event::Entity::find()
                .apply_if(permit.subject().owner.as_ref(), |query, owner| query.filter(event::Column::Owner.eq(owner))),
        };
        let query = query.filter(event::Column::Seq.gt(after)).order_by_asc(event::Column::Seq).limit(PAGE);
        let rows = query.all(&self.0.readers).await?;
        let more = rows.len() as u64 == PAGE;
        Ok((rows.into_iter().map(|row| (row.seq, decode(&row))).collect(), more))
    }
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
