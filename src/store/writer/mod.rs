//! The one writer of the task tables. Writes that arrive during a commit share the next one.

pub(crate) mod batch;
pub(crate) mod prepared_task;
pub(crate) mod task_tree;

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use super::{
    LeaderTerm,
    db::pool::{DatabasePool, Transaction},
    notifications::{ChangeSignal, StoreNotifications},
    spawn_on_own_thread,
    tenancy::directory::DirectoryCache,
};
use crate::{
    domain::{Error, Result, lifecycle::RetryPolicy},
    proto::Task,
};
use batch::{WriteBatch, WriteOperation};

const MAX_WRITES_PER_BATCH: usize = 128;

type WriteOutcome = Result<Vec<Task>>;
/// A leader's write counts only in its term.
type QueuedWrite = (WriteOperation, (Option<LeaderTerm>, oneshot::Sender<WriteOutcome>));

pub struct TaskWriter {
    requests: mpsc::Sender<QueuedWrite>,
    pool: DatabasePool,
}

impl TaskWriter {
    /// It runs until the last handle to the store is dropped.
    pub fn start(
        connection: DatabasePool,
        feed: Arc<StoreNotifications>,
        mirror: Arc<DirectoryCache>,
        rules: RetryPolicy,
    ) -> Result<Self> {
        let (requests, receiver) = mpsc::channel(4 * MAX_WRITES_PER_BATCH);
        let worker = WriterThread {
            pool: connection.for_own_thread(),
            notifications: feed,
            directory_cache: mirror,
            retry_rules: rules,
        };
        // Among the calls, it would wait for its turn again after each statement.
        spawn_on_own_thread("writer", worker.run(receiver))?;
        Ok(Self { requests, pool: connection })
    }

    /// For the rare write that concerns no task and makes no event.
    pub fn pool(&self) -> &DatabasePool {
        &self.pool
    }

    /// Returns the task as the write left it, once that is on disk.
    pub async fn write_one_task(&self, write: WriteOperation) -> Result<Task> {
        single_task(self.write_tasks(write).await)
    }

    pub async fn write_tasks(&self, write: WriteOperation) -> WriteOutcome {
        self.write_in_term(None, write).await
    }

    pub async fn write_in_term(&self, term: Option<LeaderTerm>, write: WriteOperation) -> WriteOutcome {
        let (reply, outcome) = oneshot::channel();
        self.requests.send((write, (term, reply))).await.map_err(|_| Error::ShuttingDown)?;
        outcome.await.map_err(|_| Error::ShuttingDown)?
    }
}

pub fn single_task(outcome: WriteOutcome) -> Result<Task> {
    outcome?.pop().ok_or_else(|| Error::internal("a write concerned no task"))
}

struct WriterThread {
    pool: DatabasePool,
    notifications: Arc<StoreNotifications>,
    directory_cache: Arc<DirectoryCache>,
    retry_rules: RetryPolicy,
}

type StagedBatch = (Transaction, WriteBatch, Vec<WriteOutcome>);

impl WriterThread {
    async fn run(self, mut receiver: mpsc::Receiver<QueuedWrite>) {
        let (mut requests, is_sweep) =
            (Vec::new(), |write: &WriteOperation| matches!(write, WriteOperation::SubmitSweep(_)));
        while receiver.recv_many(&mut requests, MAX_WRITES_PER_BATCH).await > 0 {
            let (writes, (terms, replies)): (Vec<_>, (Vec<_>, Vec<oneshot::Sender<_>>)) = requests.drain(..).unzip();
            let (mut terms, mut replies) = (terms.as_slice(), replies.into_iter());
            for writes in writes.chunk_by(|one, next| !is_sweep(one) && !is_sweep(next)) {
                let outcomes = self.write_batch(writes, terms.split_off(..writes.len()).unwrap_or_default()).await;
                // A caller who gave up finds the outcome by its request id.
                outcomes.into_iter().zip(&mut replies).for_each(|(outcome, reply)| _ = reply.send(outcome));
            }
        }
    }

    async fn write_batch(&self, writes: &[WriteOperation], terms: &[Option<LeaderTerm>]) -> Vec<WriteOutcome> {
        match self.stage_batch(writes, terms).await {
            // Nothing was committed, and one write that the database rejects must not fail its neighbours.
            Err(Error::Internal(_) | Error::DiskFull(_)) if writes.len() > 1 => {
                let mut outcomes = Vec::new();
                for (write, term) in writes.chunks(1).zip(terms.chunks(1)) {
                    outcomes.extend(self.commit_and_notify(self.stage_batch(write, term).await, 1).await);
                }
                outcomes
            }
            staged => self.commit_and_notify(staged, writes.len()).await,
        }
    }

    async fn stage_batch(&self, writes: &[WriteOperation], terms: &[Option<LeaderTerm>]) -> Result<StagedBatch> {
        let transaction = self.pool.begin_write().await?;
        let mut batch = WriteBatch::load(&transaction, &self.directory_cache, self.retry_rules, writes).await?;

        let newest = if terms.iter().any(Option::is_some) {
            LeaderTerm::read_newest(&transaction).await?
        } else {
            LeaderTerm::default()
        };
        let adds_tasks =
            |write: &WriteOperation| matches!(write, WriteOperation::Submit(_) | WriteOperation::SubmitSweep(_));
        let disk_room = if writes.iter().any(adds_tasks) { self.pool.check_disk_space() } else { Ok(()) };
        let apply = |(write, term): (_, &Option<LeaderTerm>)| {
            term.map_or(Ok(()), |term| term.check_is_newest(newest))?;
            if adds_tasks(write) {
                disk_room.clone()?;
            }
            batch.apply(write)
        };
        let outcomes = writes.iter().zip(terms).map(apply).collect();
        batch.save(&transaction).await?;
        Ok((transaction, batch, outcomes))
    }

    async fn commit_and_notify(&self, staged: Result<StagedBatch>, count: usize) -> Vec<WriteOutcome> {
        let (transaction, batch, outcomes) = match staged {
            Ok(staged) => staged,
            Err(error) => return vec![Err(error); count],
        };
        let committed = transaction.commit().await;
        if committed.is_ok() {
            self.directory_cache.restore_detector.raise_expected_mark(batch.high_water_mark());
        }
        // A commit whose reply was lost may have happened, and a needless ring costs only a read.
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
        committed.map_or_else(|error| vec![Err(error.into()); count], |()| outcomes)
    }
}
