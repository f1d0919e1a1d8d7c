//! What the control loops read and write. They act for no user, so they need no permit.

use std::sync::Arc;

use prost::Message;
use sea_orm::{ColumnTrait, ConnectionTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, QueryTrait};
use tokio::sync::watch;
use uuid::Uuid;

use super::{
    InstallationKeys, LeaderTerm, Membership, Store, TaskActivity,
    db::{
        entities::{attempt, deleted_task, event, task},
        pool::Transaction,
    },
    notifications::ChangeSignal,
    tasks::{
        summary,
        summary::{SUMMARIES_PER_PAGE, TaskSummary},
    },
    writer::{batch::WriteOperation, single_task},
};
use crate::{
    domain::{
        Result,
        base::id::{AttemptId, ServerId, TaskId},
        lifecycle::TaskChange,
    },
    notify::Subscription,
    proto::{Attempt, EventType, Task, TaskState},
    scheduler::Preemption,
};

const MAX_EVENTS_PER_SCAN: i64 = 100 * SUMMARIES_PER_PAGE as i64;

/// With a term, it writes only until the next one begins.
#[derive(Clone)]
pub struct SystemStore(pub(super) Store, pub(super) Option<LeaderTerm>);

impl SystemStore {
    pub fn server_id(&self) -> ServerId {
        self.0.server_id()
    }

    pub fn watch_membership(&self) -> watch::Receiver<Membership> {
        self.0.0.membership.clone()
    }

    pub fn fenced_by_term(&self, term: LeaderTerm) -> Self {
        Self(self.0.clone(), Some(term))
    }

    /// Fails if another term has begun. So whatever this server did before the call, it did as the only leader.
    pub async fn confirm_term(&self) -> Result<()> {
        self.check_term(&self.0.0.readers).await
    }

    async fn check_term(&self, connection: &impl ConnectionTrait) -> Result<()> {
        match self.1 {
            Some(term) => term.check_is_newest(LeaderTerm::read_newest(connection).await?),
            None => Ok(()),
        }
    }

    pub(super) async fn write(&self, write: WriteOperation) -> Result<Vec<Task>> {
        self.0.0.writer.write_in_term(self.1, write).await
    }

    /// It holds the write lock.
    pub(super) async fn begin_task_transaction(&self) -> Result<Transaction> {
        let transaction = self.0.0.writer.pool().begin_write().await?;
        self.0.0.directory_cache.take_write_lock(&transaction).await?;
        self.check_term(&transaction).await.map(|()| transaction)
    }

    pub(super) async fn begin_log_transaction(&self) -> Result<Transaction> {
        let transaction = self.0.0.logs.writer().begin_write().await?;
        self.check_term(&transaction).await.map(|()| transaction)
    }

    /// Rings when the task changes; for `None`, when any does.
    pub fn subscribe_to_task_changes(&self, task: Option<TaskId>) -> Subscription<Option<TaskId>> {
        self.0.0.notifications.task_changes.subscribe(task)
    }

    /// Fails while the database's disk has no room for more attempts or logs.
    pub fn check_disk_space(&self) -> Result<()> {
        self.0.check_disk_space()
    }

    pub fn keys(&self) -> &InstallationKeys {
        self.0.keys()
    }

    pub fn task_activity(&self, task: TaskId) -> Arc<TaskActivity> {
        self.0.task_activity(task)
    }

    pub async fn get_task(&self, id: TaskId) -> Result<Task> {
        self.0.load_task(id).await
    }

    pub async fn apply_change(&self, id: TaskId, change: TaskChange) -> Result<Task> {
        single_task(self.write(WriteOperation::ApplyChange { id, change }).await)
    }

    /// Approves an unapproved task if that keeps its owner within their quota.
    pub async fn approve_if_within_quota(&self, id: TaskId) -> Result<()> {
        self.write(WriteOperation::ApproveIfWithinQuota(id)).await.map(drop)
    }

    /// Stops the victims and keeps their room for the heir, unless that no longer waits.
    pub async fn preempt(&self, eviction: Preemption) -> Result<()> {
        self.write(WriteOperation::Preempt(eviction)).await.map(drop)
    }

    /// Lets a job that waits for its sweep go on.
    pub async fn take_sweep_turn(&self, id: TaskId) -> Result<()> {
        self.write(WriteOperation::TakeSweepTurn(id)).await.map(drop)
    }

    /// The attempt as it was admitted, with its definitions. `None` if that record is missing or damaged.
    pub async fn admitted_attempt(&self, id: AttemptId) -> Result<Option<Attempt>> {
        let row = attempt::Entity::find_by_id((id.task.0, id.number)).one(&self.0.0.readers).await?;
        Ok(row.and_then(|row| Attempt::decode(row.intent.as_slice()).ok()))
    }

    pub async fn last_event_seq(&self) -> Result<i64> {
        self.0.last_event_seq().await
    }

    /// Visits all tasks in `states`. One that changes meanwhile may be left out, or visited twice.
    pub async fn visit_tasks_in_states(&self, states: &[TaskState], visit: impl FnMut(&TaskSummary)) -> Result<()> {
        let (mut states, mut state) = (states.iter(), None);
        let next = |after: Option<i64>| {
            state = after.map_or_else(|| states.next(), |_| state);
            let query = task::Entity::find().filter(task::Column::State.eq(i32::from(*state?)));
            Some(
                query
                    .filter(task::Column::Seq.gt(after.unwrap_or(0)))
                    .order_by_asc(task::Column::Seq)
                    .limit(SUMMARIES_PER_PAGE),
            )
        };
        summary::visit_summary_pages(&self.0.0.readers, next, visit).await
    }

    pub async fn task_ids_in_states(&self, states: &[TaskState]) -> Result<Vec<TaskId>> {
        let mut tasks = Vec::new();
        self.visit_tasks_in_states(states, |task| tasks.push(task.id)).await.map(|()| tasks)
    }

    /// Moves `cursor` to the newest event, and visits the tasks whose states or priorities have changed, as they are
    /// now. One that was deleted has no summary.
    pub async fn visit_changed_tasks(
        &self,
        cursor: &mut i64,
        mut visit: impl FnMut(TaskId, Option<&TaskSummary>),
    ) -> Result<()> {
        loop {
            let (first, last) = (*cursor + 1, self.last_event_seq().await?.min(*cursor + MAX_EVENTS_PER_SCAN));
            if first <= last {
                self.visit_tasks_in_event_range(first, last, &mut visit).await?;
                *cursor = last;
            }
            // During a long pass, more may have come.
            if last - first < SUMMARIES_PER_PAGE as i64 {
                return Ok(());
            }
        }
    }

    async fn visit_tasks_in_event_range(
        &self,
        first: i64,
        last: i64,
        mut visit: impl FnMut(TaskId, Option<&TaskSummary>),
    ) -> Result<()> {
        let readers = &self.0.0.readers;
        let events = |from: i64, to: i64, kinds: &[EventType]| {
            let new = event::Entity::find().select_only().filter(event::Column::Seq.between(from, to));
            new.filter(event::Column::Kind.is_in(kinds.iter().map(|kind| *kind as i32)))
        };
        let mut pages = (first..=last).step_by(SUMMARIES_PER_PAGE as usize).map(|from| {
            let moved =
                events(from, last.min(from + SUMMARIES_PER_PAGE as i64 - 1), &[EventType::State, EventType::Priority]);
            task::Entity::find()
                .filter(task::Column::Seq.in_subquery(moved.column(event::Column::TaskSeq).into_query()))
        });
        let moved = summary::visit_summary_pages(readers, |_| pages.next(), |task| visit(task.id, Some(task)));
        let deleted = events(first, last, &[EventType::Deleted]).column(event::Column::TaskId).into_tuple::<Uuid>();
        let ((), deleted) = tokio::try_join!(moved, async { Ok(deleted.all(readers).await?) })?;
        deleted.into_iter().for_each(|id| visit(TaskId(id), None));
        Ok(())
    }

    /// Rings after a task is deleted.
    pub fn subscribe_to_deletions(&self) -> Subscription<ChangeSignal> {
        self.0.0.notifications.global_signals.subscribe(ChangeSignal::TaskDeleted)
    }

    /// Some deleted tasks that have not been purged.
    pub async fn unpurged_deleted_tasks(&self) -> Result<Vec<TaskId>> {
        let rows = deleted_task::Entity::find().limit(SUMMARIES_PER_PAGE).all(&self.0.0.readers).await?;
        Ok(rows.into_iter().map(|row| TaskId(row.id)).collect())
    }

    /// Removes a deleted task's log, its reports and the entries that shared it, and then the reminder to do so.
    pub async fn purge_deleted_task(&self, id: TaskId) -> Result<()> {
        self.0.0.logs.remove_log_and_reports(id).await?;
        if self.directory().await?.is_task_shared(&id.to_string()) {
            self.edit_directory(None, move |edit| {
                edit.remove_task_shares(&id.to_string());
                Ok(())
            })
            .await?;
        }
        deleted_task::Entity::delete_by_id(id.0).exec(self.0.0.writer.pool()).await?;
        Ok(())
    }
}
