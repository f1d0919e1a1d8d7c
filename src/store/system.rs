//! What the control loops read and write. They act for no user, so they need no permit.

use std::sync::Arc;

use prost::Message;
use sea_orm::{ColumnTrait, ConnectionTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, QueryTrait};
use tokio::sync::watch;
use uuid::Uuid;

use super::{
    Keys, Presence, Roll, Store, Term,
    batch::Write,
    entities::{attempt, deleted_task, event, task},
    feed::Signal,
    pool::Transaction,
    summary::{self, PAGE, Summary},
    writer::only,
};
use crate::{
    bell::Bell,
    domain::{
        Result,
        id::{AttemptId, ServerId, TaskId},
        lifecycle::Change,
    },
    proto::{Attempt, EventType, Task, TaskState},
    scheduler::Eviction,
};

const EVENTS_PER_PASS: i64 = 100 * PAGE as i64;

/// With a term, it writes only until the next one begins.
#[derive(Clone)]
pub struct System(pub(super) Store, pub(super) Option<Term>);

impl System {
    pub fn server(&self) -> ServerId {
        self.0.server()
    }

    pub fn watch_roll(&self) -> watch::Receiver<Roll> {
        self.0.0.roll.clone()
    }

    pub fn in_term(&self, term: Term) -> Self {
        Self(self.0.clone(), Some(term))
    }

    /// Fails if another term has begun. So whatever this server did before the call, it did as the only leader.
    pub async fn confirm_term(&self) -> Result<()> {
        self.fence(&self.0.0.readers).await
    }

    async fn fence(&self, connection: &impl ConnectionTrait) -> Result<()> {
        match self.1 {
            Some(term) => term.check(Term::newest(connection).await?),
            None => Ok(()),
        }
    }

    pub(super) async fn write(&self, write: Write) -> Result<Vec<Task>> {
        self.0.0.writer.write_in(self.1, write).await
    }

    /// It holds the write lock.
    pub(super) async fn begin_on_tasks(&self) -> Result<Transaction> {
        let transaction = self.0.0.writer.connection().begin().await?;
        self.0.0.mirror.lock(&transaction).await?;
        self.fence(&transaction).await.map(|()| transaction)
    }

    pub(super) async fn begin_on_logs(&self) -> Result<Transaction> {
        let transaction = self.0.0.logs.writer().begin().await?;
        self.fence(&transaction).await.map(|()| transaction)
    }

    /// Rings when the task changes; for `None`, when any does.
    pub fn listen(&self, task: Option<TaskId>) -> Bell<Option<TaskId>> {
        self.0.0.feed.changes.listen(task)
    }

    /// Fails while the database's disk has no room for more attempts or logs.
    pub fn check_disk_room(&self) -> Result<()> {
        self.0.check_disk_room()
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
        only(self.write(Write::Change { id, change }).await)
    }

    /// Approves an unapproved task if that keeps its owner within their quota.
    pub async fn reconsider(&self, id: TaskId) -> Result<()> {
        self.write(Write::Reconsider(id)).await.map(drop)
    }

    /// Stops the victims and keeps their room for the heir, unless that no longer waits.
    pub async fn evict(&self, eviction: Eviction) -> Result<()> {
        self.write(Write::Evict(eviction)).await.map(drop)
    }

    /// Lets a job that waits for its sweep go on.
    pub async fn take_turn(&self, id: TaskId) -> Result<()> {
        self.write(Write::TakeTurn(id)).await.map(drop)
    }

    /// The attempt as it was admitted, with its definitions. `None` if that record is missing or damaged.
    pub async fn intent(&self, id: AttemptId) -> Result<Option<Attempt>> {
        let row = attempt::Entity::find_by_id((id.task.0, id.number)).one(&self.0.0.readers).await?;
        Ok(row.and_then(|row| Attempt::decode(row.intent.as_slice()).ok()))
    }

    pub async fn last_event(&self) -> Result<i64> {
        self.0.last_event().await
    }

    /// Visits all tasks in `states`. One that changes meanwhile may be left out, or visited twice.
    pub async fn visit(&self, states: &[TaskState], visit: impl FnMut(&Summary)) -> Result<()> {
        let (mut states, mut state) = (states.iter(), None);
        let next = |after: Option<i64>| {
            state = after.map_or_else(|| states.next(), |_| state);
            let query = task::Entity::find().filter(task::Column::State.eq(i32::from(*state?)));
            Some(query.filter(task::Column::Seq.gt(after.unwrap_or(0))).order_by_asc(task::Column::Seq).limit(PAGE))
        };
        summary::read(&self.0.0.readers, next, visit).await
    }

    pub async fn in_states(&self, states: &[TaskState]) -> Result<Vec<TaskId>> {
        let mut tasks = Vec::new();
        self.visit(states, |task| tasks.push(task.id)).await.map(|()| tasks)
    }

    /// Moves `cursor` to the newest event, and visits the tasks whose states or priorities have changed, as they are
    /// now. One that was deleted has no summary.
    pub async fn changed(&self, cursor: &mut i64, mut visit: impl FnMut(TaskId, Option<&Summary>)) -> Result<()> {
        loop {
            let (first, last) = (*cursor + 1, self.last_event().await?.min(*cursor + EVENTS_PER_PASS));
            if first <= last {
                self.changed_by(first, last, &mut visit).await?;
                *cursor = last;
            }
            // During a long pass, more may have come.
            if last - first < PAGE as i64 {
                return Ok(());
            }
        }
    }

    async fn changed_by(&self, first: i64, last: i64, mut visit: impl FnMut(TaskId, Option<&Summary>)) -> Result<()> {
        let readers = &self.0.0.readers;
        let events = |from: i64, to: i64, kinds: &[EventType]| {
            let new = event::Entity::find().select_only().filter(event::Column::Seq.between(from, to));
            new.filter(event::Column::Kind.is_in(kinds.iter().map(|kind| *kind as i32)))
        };
        let mut pages = (first..=last).step_by(PAGE as usize).map(|from| {
            let moved = events(from, last.min(from + PAGE as i64 - 1), &[EventType::State, EventType::Priority]);
            task::Entity::find()
                .filter(task::Column::Seq.in_subquery(moved.column(event::Column::TaskSeq).into_query()))
        });
        let moved = summary::read(readers, |_| pages.next(), |task| visit(task.id, Some(task)));
        let deleted = events(first, last, &[EventType::Deleted]).column(event::Column::TaskId).into_tuple::<Uuid>();
        let ((), deleted) = tokio::try_join!(moved, async { Ok(deleted.all(readers).await?) })?;
        deleted.into_iter().for_each(|id| visit(TaskId(id), None));
        Ok(())
    }

    /// Rings after a task is deleted.
    pub fn listen_for_deletions(&self) -> Bell<Signal> {
        self.0.0.feed.others.listen(Signal::Deletion)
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
