//! Defines `SystemStore`, through which the control loops read and write the store. The loops act for no user, so they
//! need no `Permit` (the proof of an access check).
//!
//! Only one server, the leader, runs the control loops. Its period as the leader is a numbered term, and a write that
//! carries an old term is refused. `ha/leader_election.rs` explains terms.

use std::sync::Arc;

use prost::Message;
use sea_orm::{ColumnTrait, ConnectionTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, QueryTrait};
use tokio::sync::watch;
use uuid::Uuid;

use super::{
    Store,
    db::{
        entities::{attempt, deleted_task, event, task},
        padded_list::in_padded_list,
        pool::Transaction,
        row_source::RowSource,
    },
    ha::leader_election::{LeaderTerm, Membership},
    notifications::{change_signal::ChangeSignal, task_activity::TaskActivity},
    rows::task_status::EncodedStatus,
    tasks::{
        summary,
        summary::{SUMMARIES_PER_PAGE, TaskSummary},
    },
    tenancy::keys::InstallationKeys,
    writer::{batch::WriteOperation, single_task},
};
use crate::{
    domain::{
        Result,
        base::id::{AttemptId, ServerId, TaskId, VcId},
        lifecycle::TaskChange,
    },
    notify::Subscription,
    proto::{Attempt, EventType, Task, TaskState},
    scheduler::Preemption,
};

/// How many event numbers `visit_changed_tasks` covers before it moves its cursor.
const MAX_EVENTS_PER_SCAN: i64 = 100 * SUMMARIES_PER_PAGE as i64;

/// A handle to the store that needs no permits, for the control loops.
#[derive(Clone)]
pub struct SystemStore {
    pub(super) store: Store,
    /// If set, writes through the task writer and this handle's transactions fail once a later term has begun.
    pub(super) term: Option<LeaderTerm>,
}

impl SystemStore {
    pub fn server_id(&self) -> ServerId {
        self.store.server_id()
    }

    /// Watches which servers share the database, and whether this server leads.
    pub fn watch_membership(&self) -> watch::Receiver<Membership> {
        self.store.inner.membership.clone()
    }

    /// Returns a handle for the leader of `term`, whose writes are refused once a later term has begun.
    pub fn fenced_by_term(&self, term: LeaderTerm) -> Self {
        Self { store: self.store.clone(), term: Some(term) }
    }

    /// Fails if a later term has begun. Success shows that this server was still the only leader during everything that
    /// it did before the call.
    pub async fn confirm_term(&self) -> Result<()> {
        self.check_term(&self.store.inner.readers).await
    }

    /// Fails if this handle has a term and a later term has begun.
    async fn check_term(&self, connection: &impl ConnectionTrait) -> Result<()> {
        match self.term {
            Some(term) => term.check_is_newest(LeaderTerm::read_newest(connection).await?),
            None => Ok(()),
        }
    }

    /// Commits `write` through the task writer. The write is refused if a term later than this handle's has begun.
    pub(super) async fn write(&self, write: WriteOperation) -> Result<Vec<Task>> {
        self.store.inner.writer.write_in_term(self.term, write).await
    }

    /// Begins a transaction on the task database, and takes the store's write lock. Fails if a term later than this
    /// handle's has begun.
    pub(super) async fn begin_task_transaction(&self) -> Result<Transaction> {
        let transaction = self.store.inner.writer.pool().begin_write().await?;
        self.store.inner.directory_cache.take_write_lock(&transaction).await?;
        self.check_term(&transaction).await?;
        Ok(transaction)
    }

    /// Begins a transaction on the log database. Fails if a term later than this handle's has begun.
    pub(super) async fn begin_log_transaction(&self) -> Result<Transaction> {
        let transaction = self.store.inner.logs.writer().begin_write().await?;
        self.check_term(&transaction).await?;
        Ok(transaction)
    }

    /// Returns a subscription that is notified whenever output is added to the task's log.
    pub fn subscribe_to_log(&self, task: TaskId) -> Subscription<TaskId> {
        self.store.inner.notifications.log_appends.subscribe(task)
    }

    /// Subscribes to the changes of one task, or to the changes of every task if `task` is `None`.
    pub fn subscribe_to_task_changes(&self, task: Option<TaskId>) -> Subscription<Option<TaskId>> {
        self.store.inner.notifications.task_changes.subscribe(task)
    }

    /// Fails while the database's disk has no room for more attempts or logs.
    pub fn check_disk_space(&self) -> Result<()> {
        self.store.check_disk_space()
    }

    pub fn keys(&self) -> &InstallationKeys {
        self.store.keys()
    }

    /// Returns the shared record of whether anyone is using `task`.
    pub fn task_activity(&self, task: TaskId) -> Arc<TaskActivity> {
        self.store.task_activity(task)
    }

    /// Returns the task with only its latest attempt.
    pub async fn get_task(&self, id: TaskId) -> Result<Task> {
        self.store.load_task(id).await
    }

    /// Commits `change` with its events, and returns the task as the change left it.
    pub async fn apply_change(&self, id: TaskId, change: TaskChange) -> Result<Task> {
        single_task(self.write(WriteOperation::ApplyChange { id, change }).await)
    }

    /// Approves an unapproved task if the task fits within its owner's quota.
    pub async fn approve_if_within_quota(&self, id: TaskId) -> Result<()> {
        self.write(WriteOperation::ApproveIfWithinQuota(id)).await.map(drop)
    }

    /// Stops the victims and keeps their resources for the preemptor, unless the preemptor no longer waits.
    pub async fn preempt(&self, preemption: Preemption) -> Result<()> {
        self.write(WriteOperation::Preempt(preemption)).await.map(drop)
    }

    /// Releases a job that was waiting for its turn under its sweep's `max_parallel`.
    pub async fn take_sweep_turn(&self, id: TaskId) -> Result<()> {
        self.write(WriteOperation::TakeSweepTurn(id)).await.map(drop)
    }

    /// Returns the attempt as it was admitted, with its replicas' launch details (their definitions and placement
    /// rules). Returns `None` if the attempt's row is missing or damaged.
    pub async fn admitted_attempt(&self, id: AttemptId) -> Result<Option<Attempt>> {
        let row = attempt::Entity::find_by_id((id.task.0, id.number)).one(&self.store.inner.readers).await?;
        Ok(row.and_then(|row| Attempt::decode(row.intent.as_slice()).ok()))
    }

    /// Returns the replica whose failure has ended the attempt `id` of `task`, if there is one.
    pub async fn failed_replica(&self, task: &Task, id: AttemptId) -> Result<Option<String>> {
        let name = match task.attempts.last().filter(|latest| latest.number == id.number) {
            Some(latest) => Some(latest.failed_replica.clone()),
            None => {
                let row = attempt::Entity::find_by_id((id.task.0, id.number)).one(&self.store.inner.readers).await?;
                row.and_then(|row| Attempt::decode(&row.outcome?[..]).ok()).map(|attempt| attempt.failed_replica)
            }
        };
        Ok(name.filter(|name| !name.is_empty()))
    }

    /// Returns each task in `state` without its spec, with the task's id and virtual cluster.
    pub async fn task_statuses_in(&self, state: TaskState) -> Result<Vec<(TaskId, VcId, Task)>> {
        let readers = &self.store.inner.readers;
        let query = task::Entity::find().select_only().columns([task::Column::Id, task::Column::Vc]);
        let query = EncodedStatus::select(query.filter(task::Column::State.eq(state)), readers.backend());
        let rows = readers.rows(query, |row| Ok((row.column()?, row.column()?, EncodedStatus::read(row)?))).await?;
        Ok(rows.into_iter().filter_map(|(id, vc, status)| Some((TaskId(id), VcId(vc), status.decode()?))).collect())
    }

    /// Returns the number of the newest event.
    pub async fn last_event_seq(&self) -> Result<i64> {
        self.store.last_event_seq().await
    }

    /// Visits all tasks in `states`. A task that changes meanwhile may be left out, or visited twice.
    pub async fn visit_tasks_in_states(&self, states: &[TaskState], visit: impl FnMut(&TaskSummary)) -> Result<()> {
        let mut remaining_states = states.iter();
        let mut state = None;
        let next_query = |after_seq: Option<i64>| {
            // Each state is read page by page, until a page comes back empty.
            if after_seq.is_none() {
                state = remaining_states.next();
            }
            let query = task::Entity::find()
                .filter(task::Column::State.eq(*state?))
                .filter(task::Column::Seq.gt(after_seq.unwrap_or(0)))
                .order_by_asc(task::Column::Seq)
                .limit(SUMMARIES_PER_PAGE);
            Some(query)
        };
        summary::visit_summary_pages(&self.store.inner.readers, next_query, visit).await
    }

    pub async fn task_ids_in_states(&self, states: &[TaskState]) -> Result<Vec<TaskId>> {
        let mut tasks = Vec::new();
        self.visit_tasks_in_states(states, |task| tasks.push(task.id)).await?;
        Ok(tasks)
    }

    /// Moves `cursor` to the newest event, and visits each task whose state or priority changed after the cursor's old
    /// position. `visit` gets the task's current summary. A deleted task is visited with no summary.
    pub async fn visit_changed_tasks(
        &self,
        cursor: &mut i64,
        mut visit: impl FnMut(TaskId, Option<&TaskSummary>),
    ) -> Result<()> {
        loop {
            let first = *cursor + 1;
            let last = self.last_event_seq().await?.min(*cursor + MAX_EVENTS_PER_SCAN);
            if first <= last {
                self.visit_tasks_in_event_range(first, last, &mut visit).await?;
                *cursor = last;
            }
            // A long scan is followed by another, because more events may have been committed meanwhile.
            if last - first < SUMMARIES_PER_PAGE as i64 {
                return Ok(());
            }
        }
    }

    /// Visits the tasks that the events numbered `first` to `last` changed or deleted, as `visit_changed_tasks`
    /// describes.
    async fn visit_tasks_in_event_range(
        &self,
        first: i64,
        last: i64,
        mut visit: impl FnMut(TaskId, Option<&TaskSummary>),
    ) -> Result<()> {
        let readers = &self.store.inner.readers;
        let events = |from: i64, to: i64, kinds: &[EventType]| {
            event::Entity::find()
                .select_only()
                .filter(event::Column::Seq.between(from, to))
                .filter(event::Column::Kind.is_in(kinds.iter().copied()))
        };

        let mut pages = (first..=last).step_by(SUMMARIES_PER_PAGE as usize).map(|from| {
            let to = last.min(from + SUMMARIES_PER_PAGE as i64 - 1);
            let changes = events(from, to, &[EventType::State, EventType::Priority, EventType::Updated]);
            let changed_task_seqs = changes.column(event::Column::TaskSeq).into_query();
            task::Entity::find().filter(task::Column::Seq.in_subquery(changed_task_seqs))
        });
        let visit_changed = summary::visit_summary_pages(readers, |_| pages.next(), |task| visit(task.id, Some(task)));
        let deletions = events(first, last, &[EventType::Deleted]).column(event::Column::TaskId).into_tuple::<Uuid>();
        let ((), deleted_ids) = tokio::try_join!(visit_changed, async { Ok(deletions.all(readers).await?) })?;

        deleted_ids.into_iter().for_each(|id| visit(TaskId(id), None));
        Ok(())
    }

    /// Returns a subscription that is notified after any task is deleted.
    pub fn subscribe_to_deletions(&self) -> Subscription<ChangeSignal> {
        self.store.inner.notifications.global_signals.subscribe(ChangeSignal::TaskDeleted)
    }

    /// Returns one page of the deleted tasks for which `purge_deleted_tasks` has not finished yet.
    pub async fn unpurged_deleted_tasks(&self) -> Result<Vec<TaskId>> {
        let rows = deleted_task::Entity::find().limit(SUMMARIES_PER_PAGE).all(&self.store.inner.readers).await?;
        Ok(rows.into_iter().map(|row| TaskId(row.id)).collect())
    }

    /// Removes what is left of deleted tasks: their logs, their metrics and checkpoints, and the ACL entries that
    /// shared the tasks. The tasks' rows in `deleted_tasks` go last, so that an interrupted purge is tried again.
    pub async fn purge_deleted_tasks(&self, ids: &[TaskId]) -> Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        for id in ids {
            self.store.inner.logs.remove_log_and_reports(*id).await?;
        }

        let directory = self.directory().await?;
        let shared_ids = Vec::from_iter(ids.iter().map(TaskId::to_string).filter(|id| directory.is_task_shared(id)));
        if !shared_ids.is_empty() {
            self.edit_directory(None, move |edit| {
                shared_ids.iter().for_each(|id| edit.remove_task_shares(id));
                Ok(())
            })
            .await?;
        }

        let is_purged = in_padded_list(deleted_task::Column::Id, &Vec::from_iter(ids.iter().map(|id| id.0)));
        deleted_task::Entity::delete_many().filter(is_purged).exec(self.store.inner.writer.pool()).await?;
        Ok(())
    }
}
