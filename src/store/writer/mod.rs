//! The task writer commits every change of a task's state, in batches, on a thread of its own.
//!
//! A call is answered only once its change is on disk, and a commit costs far more than the change does. So callers
//! queue their writes, and all the writes that arrive during one commit share the next commit. If 100 users submit at
//! once, the first write may commit alone and the other 99 together: two commits, not 100.
//!
//! Each batch is one transaction:
//!
//! 1. `WriteBatch::load` takes the write lock, which is the lock on the `installation` row, and reads everything that
//!    the writes need.
//! 2. `WriteBatch::apply` runs each write in memory, in the order of arrival. A refused write changes nothing, and does
//!    not affect the other writes. A write from a server that is no longer the leader is refused here.
//! 3. `WriteBatch::save` writes the changed rows, with their events and audit records. In one rare case, which
//!    `save_batch` describes, the writer first creates some jobs of a sweep and repeats the steps above.
//! 4. The writer commits, wakes the subscribers, and only then replies to the callers.
//!
//! While one batch is synced to disk, the callers prepare their writes for the next batch (`prepared_task.rs` and
//! `sweep_pages.rs`).
//!
//! Each server has its own writer, and the write lock makes the writers take turns. `tasks/events.rs` explains how that
//! lock also orders the events.

pub(in crate::store) mod batch;
pub(in crate::store) mod prepared_task;
pub(in crate::store) mod submission;
pub(in crate::store) mod sweep_pages;
pub(in crate::store) mod task_tree;

use std::{sync::Arc, time::Duration};

use sea_orm::EntityTrait;
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};

use super::{
    db::{
        entities::staged_page,
        pool::DatabasePool,
        row_source::RowSource,
        writer_connection::{WriterConnection, WriterTransaction},
    },
    directory_cache::DirectoryCache,
    ha::leader_election::LeaderTerm,
    notifications::{StoreNotifications, change_signal::ChangeSignal},
    rows::staged_jobs::pages_referring_to,
    spawn_on_own_thread,
};
use crate::{
    domain::{Error, Result, lifecycle::RetryPolicy},
    metrics::METRICS,
    proto::Task,
};
use batch::{WriteBatch, WriteOperation};
use sweep_pages::DecodedStagedPage;

const MAX_WRITES_PER_BATCH: usize = 128;
/// After this long without a write, the writer frees its connection's cache.
const IDLE_TIME_BEFORE_FREEING_CACHE: Duration = Duration::from_secs(2);

/// The result of one write: the tasks that it applied to, as they are after the write.
type WriteOutcome = Result<Vec<Task>>;

/// A write that waits for the writer thread.
struct QueuedWrite {
    operation: WriteOperation,
    /// For a write by the leader, the leader's term (the number of its period as the leader). The write is refused if a
    /// later term has begun.
    term: Option<LeaderTerm>,
    reply: oneshot::Sender<WriteOutcome>,
}

/// The handle through which writes are queued for the writer thread.
pub struct TaskWriter {
    requests: mpsc::Sender<QueuedWrite>,
    pool: DatabasePool,
}

impl TaskWriter {
    /// Starts the writer thread, which runs until the last handle to the store is dropped.
    pub fn start(
        connection: WriterConnection,
        pool: DatabasePool,
        notifications: Arc<StoreNotifications>,
        directory_cache: Arc<DirectoryCache>,
        retry_policy: RetryPolicy,
    ) -> Result<Self> {
        let (requests, receiver) = mpsc::channel(4 * MAX_WRITES_PER_BATCH);
        let thread = WriterThread { connection, pool: pool.clone(), notifications, directory_cache, retry_policy };
        // SQLite's statements block the writer's thread. And on the runtime that serves calls, the writer would queue
        // behind other Tokio tasks again after each of PostgreSQL's statements.
        spawn_on_own_thread("writer", thread.run(receiver))?;
        Ok(Self { requests, pool })
    }

    /// Returns the task database's connection pool for writes. Use it directly only for the rare write that changes no
    /// task's state and makes no event.
    pub fn pool(&self) -> &DatabasePool {
        &self.pool
    }

    /// Commits a write to one task, and returns the task as the write left it, once the change is on disk.
    pub async fn write_one_task(&self, write: WriteOperation) -> Result<Task> {
        single_task(self.write_tasks(write).await)
    }

    /// Commits a write, and returns the tasks as the write left them, once the change is on disk.
    pub async fn write_tasks(&self, write: WriteOperation) -> WriteOutcome {
        self.write_in_term(None, write).await
    }

    /// Commits a write as `write_tasks` does. With a `term`, the write is refused if a later term has begun.
    pub async fn write_in_term(&self, term: Option<LeaderTerm>, write: WriteOperation) -> WriteOutcome {
        let (reply, outcome) = oneshot::channel();
        self.requests.send(QueuedWrite { operation: write, term, reply }).await.map_err(|_| Error::ShuttingDown)?;
        outcome.await.map_err(|_| Error::ShuttingDown)?
    }
}

/// Takes the task out of the outcome of a write to exactly one task.
pub fn single_task(outcome: WriteOutcome) -> Result<Task> {
    outcome?.pop().ok_or_else(|| Error::internal("a write to one task returned no task"))
}

/// The state of the thread that takes writes from the queue and commits them.
struct WriterThread {
    connection: WriterConnection,
    /// The pool of the other writes, which knows whether the disk is full.
    pool: DatabasePool,
    notifications: Arc<StoreNotifications>,
    directory_cache: Arc<DirectoryCache>,
    retry_policy: RetryPolicy,
}

/// A batch that has not been committed yet, with the outcome that each write will have if the commit succeeds.
type PendingBatch<'a> = (WriterTransaction<'a>, WriteBatch, Vec<WriteOutcome>);

impl WriterThread {
    /// Commits the queued writes in batches and replies to their callers, until the `TaskWriter` is dropped.
    async fn run(self, mut receiver: mpsc::Receiver<QueuedWrite>) {
        let is_sweep = |write: &WriteOperation| {
            matches!(write, WriteOperation::SubmitSweep(_) | WriteOperation::CreateStagedJobs(_))
        };
        let mut requests = Vec::new();
        loop {
            let receive = receiver.recv_many(&mut requests, MAX_WRITES_PER_BATCH);
            if timeout(IDLE_TIME_BEFORE_FREEING_CACHE, receive).await.is_err() {
                self.connection.free_cache();
                receiver.recv_many(&mut requests, MAX_WRITES_PER_BATCH).await;
            }
            if requests.is_empty() {
                return;
            }

            let (writes, terms, replies): (Vec<_>, Vec<_>, Vec<_>) =
                requests.drain(..).map(|request| (request.operation, request.term, request.reply)).collect();
            let mut remaining_terms = terms.as_slice();
            let mut replies = replies.into_iter();

            // A write for a sweep (a set of jobs) gets a batch to itself. The writes between two such writes share a
            // batch.
            for batch_writes in writes.chunk_by(|write, next| !is_sweep(write) && !is_sweep(next)) {
                let batch_terms = remaining_terms.split_off(..batch_writes.len()).unwrap_or_default();
                let timer = METRICS.commit_durations.start_timer();
                let outcomes = self.write_batch(batch_writes, batch_terms).await;
                timer.observe_duration();
                for (outcome, reply) in outcomes.into_iter().zip(&mut replies) {
                    // The caller may have stopped waiting. It can find the outcome later by its request id.
                    let _ = reply.send(outcome);
                }
                self.connection.checkpoint_if_due();
            }
        }
    }

    /// Commits `writes` together and returns the outcome of each. `terms` has one entry for each write.
    async fn write_batch(&self, writes: &[WriteOperation], terms: &[Option<LeaderTerm>]) -> Vec<WriteOutcome> {
        match self.save_batch(writes, terms).await {
            // Nothing was committed. A write that the database rejects must not fail the other writes of its batch, so
            // each write is tried again in a transaction of its own.
            Err(Error::Internal(_) | Error::DiskFull(_)) if writes.len() > 1 => {
                let mut outcomes = Vec::new();
                for (write, term) in writes.chunks(1).zip(terms.chunks(1)) {
                    outcomes.extend(self.commit_and_notify(self.save_batch(write, term).await, 1).await);
                }
                outcomes
            }
            saved => self.commit_and_notify(saved, writes.len()).await,
        }
    }

    /// Begins a transaction, and loads, applies and saves `writes` in it. The caller commits that transaction.
    ///
    /// If the writes kill or delete a task that staged jobs refer to, this method first creates and commits those jobs,
    /// while all other writes wait. Otherwise the kill of a parent would miss the staged jobs, and they would never
    /// learn how a deleted dependency had ended.
    async fn save_batch(&self, writes: &[WriteOperation], terms: &[Option<LeaderTerm>]) -> Result<PendingBatch<'_>> {
        loop {
            let (transaction, mut batch, outcomes) = self.apply_batch(writes, terms).await?;
            let page_keys = pages_referring_to(&transaction, &batch.killed_and_deleted_ids()).await?;
            if page_keys.is_empty() {
                batch.save(&transaction).await?;
                return Ok((transaction, batch, outcomes));
            }
            // This rolls the transaction back. The writes are applied again once the jobs exist.
            drop(transaction);
            for key in page_keys {
                Box::pin(self.create_jobs_of_staged_page(key)).await?;
            }
        }
    }

    /// Creates the jobs of one staged page in a commit of their own, unless they exist by now.
    async fn create_jobs_of_staged_page(&self, key: i64) -> Result<()> {
        let Some(row) = self.pool.models(staged_page::Entity::find_by_id(key)).await?.pop() else { return Ok(()) };
        let write = WriteOperation::CreateStagedJobs(Arc::new(DecodedStagedPage::from_row(row)));
        let (transaction, mut batch, outcomes) = self.apply_batch(&[write], &[None]).await?;
        batch.save(&transaction).await?;
        let outcomes = self.commit_and_notify(Ok((transaction, batch, outcomes)), 1).await;
        self.connection.checkpoint_if_due();
        outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))
    }

    /// Begins a transaction, loads what `writes` need, and applies them in memory.
    async fn apply_batch(&self, writes: &[WriteOperation], terms: &[Option<LeaderTerm>]) -> Result<PendingBatch<'_>> {
        let transaction = self.connection.begin().await?;
        let mut batch = WriteBatch::load(&transaction, &self.directory_cache, self.retry_policy, writes).await?;

        let newest_term = LeaderTerm::read_newest_for(&transaction, terms).await?;
        let adds_tasks =
            |write: &WriteOperation| matches!(write, WriteOperation::Submit(_) | WriteOperation::SubmitSweep(_));
        let disk_space = if writes.iter().any(adds_tasks) { self.pool.check_disk_space() } else { Ok(()) };

        let apply = |(write, term): (_, &Option<LeaderTerm>)| {
            if let Some(term) = term {
                term.check_is_newest(newest_term)?;
            }
            if adds_tasks(write) {
                disk_space.clone()?;
            }
            batch.apply(write)
        };
        let outcomes = writes.iter().zip(terms).map(apply).collect();
        Ok((transaction, batch, outcomes))
    }

    /// Commits a saved batch and wakes its subscribers. If saving or the commit failed, every write gets that error.
    async fn commit_and_notify(&self, saved: Result<PendingBatch<'_>>, write_count: usize) -> Vec<WriteOutcome> {
        let (transaction, batch, outcomes) = match saved {
            Ok(saved) => saved,
            Err(error) => return vec![Err(error); write_count],
        };
        let committed = transaction.commit().await;
        if committed.is_ok() {
            self.directory_cache.restore_detector.raise_expected_mark(batch.high_water_mark());
        }

        // Subscribers are woken even after an error: a commit whose reply was lost may have happened, and a needless
        // notification costs only a read.
        self.notifications.notify_tasks_changed(&Vec::from_iter(batch.changed_task_ids()));
        if batch.has_deletions() {
            self.notifications.notify_all_servers(ChangeSignal::TaskDeleted);
        }
        if batch.has_resolved_dependencies() {
            self.notifications.notify_all_servers(ChangeSignal::DependencyResolved);
        }
        if batch.should_analyze_tables() {
            self.notifications.analyze_requests.notify_one();
        }

        match committed {
            Ok(()) => outcomes,
            Err(error) => vec![Err(error); write_count],
        }
    }
}
