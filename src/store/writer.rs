//! The one writer of the task tables. Writes that arrive during a commit share the next one.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use super::{
    Term,
    batch::{Batch, Write},
    directory::Mirror,
    feed::{Feed, Signal},
    on_own_thread,
    pool::{Pool, Transaction},
};
use crate::{
    domain::{Error, Result, lifecycle::RetryRules},
    proto::Task,
};

const MAX_BATCH: usize = 128;

type Outcome = Result<Vec<Task>>;
/// A leader's write counts only in its term.
type Request = (Write, (Option<Term>, oneshot::Sender<Outcome>));

pub struct Writer {
    requests: mpsc::Sender<Request>,
    connection: Pool,
}

impl Writer {
    /// It runs until the last handle to the store is dropped.
    pub fn start(connection: Pool, feed: Arc<Feed>, mirror: Arc<Mirror>, rules: RetryRules) -> Result<Self> {
        let (requests, receiver) = mpsc::channel(4 * MAX_BATCH);
        let worker = Worker { connection: connection.for_own_thread(), feed, mirror, rules };
        // Among the calls, it would wait for its turn again after each statement.
        on_own_thread("writer", worker.run(receiver))?;
        Ok(Self { requests, connection })
    }

    /// For the rare write that concerns no task and makes no event.
    pub fn connection(&self) -> &Pool {
        &self.connection
    }

    /// Returns the task as the write left it, once that is on disk.
    pub async fn write(&self, write: Write) -> Result<Task> {
        only(self.write_many(write).await)
    }

    pub async fn write_many(&self, write: Write) -> Outcome {
        self.write_in(None, write).await
    }

    pub async fn write_in(&self, term: Option<Term>, write: Write) -> Outcome {
        let (reply, outcome) = oneshot::channel();
        self.requests.send((write, (term, reply))).await.map_err(|_| Error::ShuttingDown)?;
        outcome.await.map_err(|_| Error::ShuttingDown)?
    }
}

pub fn only(outcome: Outcome) -> Result<Task> {
    outcome?.pop().ok_or_else(|| Error::internal("a write concerned no task"))
}

struct Worker {
    connection: Pool,
    feed: Arc<Feed>,
    mirror: Arc<Mirror>,
    rules: RetryRules,
}

type Staged = (Transaction, Batch, Vec<Outcome>);

impl Worker {
    async fn run(self, mut receiver: mpsc::Receiver<Request>) {
        let (mut requests, is_sweep) = (Vec::new(), |write: &Write| matches!(write, Write::Sweep(_)));
        while receiver.recv_many(&mut requests, MAX_BATCH).await > 0 {
            let (writes, (terms, replies)): (Vec<_>, (Vec<_>, Vec<oneshot::Sender<_>>)) = requests.drain(..).unzip();
            let (mut terms, mut replies) = (terms.as_slice(), replies.into_iter());
            for writes in writes.chunk_by(|one, next| !is_sweep(one) && !is_sweep(next)) {
                let outcomes = self.write(writes, terms.split_off(..writes.len()).unwrap_or_default()).await;
                // A caller who gave up finds the outcome by its request id.
                outcomes.into_iter().zip(&mut replies).for_each(|(outcome, reply)| _ = reply.send(outcome));
            }
        }
    }

    async fn write(&self, writes: &[Write], terms: &[Option<Term>]) -> Vec<Outcome> {
        match self.stage(writes, terms).await {
            // Nothing was committed, and one write that the database rejects must not fail its neighbours.
            Err(Error::Internal(_) | Error::DiskFull(_)) if writes.len() > 1 => {
                let mut outcomes = Vec::new();
                for (write, term) in writes.chunks(1).zip(terms.chunks(1)) {
                    outcomes.extend(self.commit(self.stage(write, term).await, 1).await);
                }
                outcomes
            }
            staged => self.commit(staged, writes.len()).await,
        }
    }

    async fn stage(&self, writes: &[Write], terms: &[Option<Term>]) -> Result<Staged> {
        let transaction = self.connection.begin().await?;
        let mut batch = Batch::load(&transaction, &self.mirror, self.rules, writes).await?;

        let newest =
            if terms.iter().any(Option::is_some) { Term::newest(&transaction).await? } else { Term::default() };
        let adds_tasks = |write: &Write| matches!(write, Write::Submit(_) | Write::Sweep(_));
        let disk_room = if writes.iter().any(adds_tasks) { self.connection.check_disk_room() } else { Ok(()) };
        let apply = |(write, term): (_, &Option<Term>)| {
            term.map_or(Ok(()), |term| term.check(newest))?;
            if adds_tasks(write) {
                disk_room.clone()?;
            }
            batch.apply(write)
        };
        let outcomes = writes.iter().zip(terms).map(apply).collect();
        batch.save(&transaction).await?;
        Ok((transaction, batch, outcomes))
    }

    async fn commit(&self, staged: Result<Staged>, count: usize) -> Vec<Outcome> {
        let (transaction, batch, outcomes) = match staged {
            Ok(staged) => staged,
            Err(error) => return vec![Err(error); count],
        };
        let committed = transaction.commit().await;
        if committed.is_ok() {
            self.mirror.restore_detector.raise_expected_mark(batch.mark());
        }
        // A commit whose reply was lost may have happened, and a needless ring costs only a read.
        self.feed.tell_of(&Vec::from_iter(batch.changed()));
        if batch.deletes() {
            self.feed.tell(Signal::Deletion);
        }
        if batch.settles_waits() {
            self.feed.tell(Signal::Fate);
        }
        if batch.outgrows_statistics() {
            self.feed.growth.notify_one();
        }
        committed.map_or_else(|error| vec![Err(error.into()); count], |()| outcomes)
    }
}
