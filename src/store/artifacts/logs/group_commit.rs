//! Commits the appends to all logs in batches.
//!
//! A commit costs far more than a chunk of a log does, and thousands of replicas may print at once. So all the appends
//! that arrive during one commit share the next commit, as the writes to tasks do. One Tokio task makes these commits,
//! so it can also give each chunk its offset in its task's log.

use std::{collections::HashMap, sync::Arc};

use sea_orm::{
    ConnectionTrait,
    sea_query::{Expr, Query},
};
use tokio::sync::{mpsc, oneshot};
use uuid::Uuid;

use super::size_limit::drop_middle_of_log;
use crate::{
    domain::{Error, Result, base::id::TaskId},
    proto::Report,
    store::{
        artifacts::{replica_log_id::ReplicaLogId, reports::store_reports},
        db::{
            bulk_insert::{insert_rows, upsert_rows},
            entities::{log_chunk, log_source},
            pool::{DatabasePool, Transaction},
            row_source::RowSource,
        },
        ha::leader_election::LeaderTerm,
        notifications::{StoreNotifications, change_signal::ChangeSignal},
    },
};

const MAX_APPENDS_PER_COMMIT: usize = 128;

/// Selects the end of a task's log. `wanted` is a `VALUES` list, whose columns are a task, an attempt and a replica.
const SELECT_END_OFFSET: &str = "(SELECT MAX(end_offset) FROM log_chunks WHERE task_id = wanted.column1)";
/// Finds the row of a replica in the same list.
const FROM_SOURCE: &str =
    "FROM log_sources WHERE task_id = wanted.column1 AND attempt = wanted.column2 AND replica = wanted.column3";

/// Output of one replica that is ready to be committed.
pub struct PreparedAppend {
    pub source: ReplicaLogId,
    /// The position that must be stored for the replica. If it differs, another collector has stored this output.
    pub expected_position: Vec<u8>,
    /// The replica's row after the append.
    pub source_row: log_source::Model,
    pub chunks: Vec<log_chunk::Model>,
    pub reports: Vec<Result<Report, String>>,
    /// The size in bytes that the task's log is kept within.
    pub size_limit: i64,
    /// If set, the append is refused once a later term has begun.
    pub term: Option<LeaderTerm>,
}

/// The result of one append: the reason for each of its reports that was refused.
type AppendOutcome = Result<Vec<String>>;
type QueuedAppend = (PreparedAppend, oneshot::Sender<AppendOutcome>);

/// The handle through which appends are queued.
pub struct LogCommitter {
    appends: mpsc::Sender<Box<QueuedAppend>>,
}

impl LogCommitter {
    /// Starts the Tokio task that commits, which runs until the handle is dropped.
    pub fn start(pool: DatabasePool, notifications: Arc<StoreNotifications>) -> Self {
        let (appends, receiver) = mpsc::channel(2 * MAX_APPENDS_PER_COMMIT);
        tokio::spawn(commit_queued_appends(pool, notifications, receiver));
        Self { appends }
    }

    /// Returns once the append is on disk. It may still be committed if the caller stops waiting.
    pub async fn commit(&self, append: PreparedAppend) -> AppendOutcome {
        let (reply, outcome) = oneshot::channel();
        self.appends.send(Box::new((append, reply))).await.map_err(|_| Error::ShuttingDown)?;
        outcome.await.map_err(|_| Error::ShuttingDown)?
    }
}

async fn commit_queued_appends(
    pool: DatabasePool,
    notifications: Arc<StoreNotifications>,
    mut receiver: mpsc::Receiver<Box<QueuedAppend>>,
) {
    let mut queued = Vec::new();
    while receiver.recv_many(&mut queued, MAX_APPENDS_PER_COMMIT).await > 0 {
        let (appends, replies): (Vec<_>, Vec<_>) = queued.drain(..).map(|queued| *queued).unzip();
        let tasks = Vec::from_iter(appends.iter().map(|append| append.source.attempt.task));
        let outcomes = commit_batch(&pool, appends).await.unwrap_or_else(|error| vec![Err(error); replies.len()]);
        // Readers are woken even after an error, because a commit whose reply was lost may have happened.
        tasks.into_iter().for_each(|task| notifications.notify_all_servers(ChangeSignal::LogAppended(task)));
        for (reply, outcome) in replies.into_iter().zip(outcomes) {
            let _ = reply.send(outcome);
        }
    }
}

/// The key of a replica's row in `log_source`.
type SourceKey = (Uuid, i32, String);

/// Where the logs of one batch end, as the batch's appends so far leave them.
#[derive(Default)]
struct LogEnds {
    /// The size of each task's log.
    end_offsets: HashMap<Uuid, i64>,
    /// The position at which each replica's output continues. A replica whose output is complete has no entry.
    positions: HashMap<SourceKey, Vec<u8>>,
}

impl LogEnds {
    async fn load(transaction: &Transaction, appends: &[PreparedAppend]) -> Result<Self> {
        // With only a few lengths of the list, a connection can usually reuse a prepared statement.
        let keys = appends.iter().cycle().take(appends.len().next_power_of_two());
        let mut query = Query::select();
        query
            .columns(["column1", "column2", "column3"])
            .expr(Expr::cust(SELECT_END_OFFSET))
            .exprs(["position", "complete"].map(|column| Expr::cust(format!("(SELECT {column} {FROM_SOURCE})"))))
            .from_values(keys.map(|append| append.source.primary_key()), "wanted");
        let rows = transaction.statement_rows(transaction.get_database_backend().build(&query), |row| {
            let key: SourceKey = (row.column()?, row.column()?, row.column()?);
            Ok((key, row.column::<Option<i64>>()?, row.column::<Option<Vec<u8>>>()?, row.column::<Option<bool>>()?))
        });
        let rows = rows.await?;

        let mut ends = Self::default();
        for (key, end_offset, position, is_complete) in rows {
            ends.end_offsets.insert(key.0, end_offset.unwrap_or(0));
            if is_complete != Some(true) {
                ends.positions.insert(key, position.unwrap_or_default());
            }
        }
        Ok(ends)
    }

    /// Gives the append's chunks their offsets. Fails if the append does not continue where its replica's stored output
    /// ends. That happens if a collector was stopped while its append was queued, and another collector has begun
    /// since.
    fn place_append(&mut self, append: &mut PreparedAppend) -> Result<()> {
        let key = append.source.primary_key();
        if self.positions.get(&key) != Some(&append.expected_position) {
            return Err(Error::internal("another collector has stored this replica's output meanwhile"));
        }
        let end_offset = self.end_offsets.entry(key.0).or_default();
        for chunk in &mut append.chunks {
            *end_offset += chunk.size;
            chunk.end_offset = *end_offset;
        }
        if append.source_row.complete {
            self.positions.remove(&key);
        } else {
            self.positions.insert(key, append.source_row.position.clone());
        }
        Ok(())
    }
}

/// Commits `appends` in one transaction, and returns the outcome of each. A refused append does not affect the others.
async fn commit_batch(pool: &DatabasePool, appends: Vec<PreparedAppend>) -> Result<Vec<AppendOutcome>> {
    let transaction = pool.begin_write().await?;
    let terms = Vec::from_iter(appends.iter().map(|append| append.term));
    let newest_term = LeaderTerm::read_newest_for(&transaction, &terms).await?;
    let mut ends = LogEnds::load(&transaction, &appends).await?;

    let mut chunks = Vec::new();
    let mut source_rows = HashMap::new();
    let mut size_limits = HashMap::new();
    let mut outcomes = Vec::new();
    for mut append in appends {
        let is_in_term = append.term.map_or(Ok(()), |term| term.check_is_newest(newest_term));
        if let Err(refusal) = is_in_term.and_then(|()| ends.place_append(&mut append)) {
            outcomes.push(Err(refusal));
            continue;
        }
        chunks.extend(append.chunks);
        size_limits.insert(append.source_row.task_id, append.size_limit);
        source_rows.insert(append.source.primary_key(), append.source_row);
        outcomes.push(Ok(store_reports(&transaction, &append.source, append.reports).await?));
    }

    insert_rows(&transaction, chunks).await?;
    upsert_rows(&transaction, source_rows.into_values().collect()).await?;
    for (task, size_limit) in size_limits {
        if let Some(&size) = ends.end_offsets.get(&task).filter(|size| **size > size_limit) {
            drop_middle_of_log(&transaction, TaskId(task), size, size_limit).await?;
        }
    }
    transaction.commit().await?;
    Ok(outcomes)
}
