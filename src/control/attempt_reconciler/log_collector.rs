//! The log collector copies each started replica's output into the store, so that the log outlives the replica.
//!
//! A write for every line would swamp the database, and a server that restarts must neither lose nor repeat a line. So
//! output is gathered into chunks, and each chunk is stored in one transaction with the position in the replica's
//! output at which the chunk ends. A collector always resumes from the stored position, and tells the launcher to
//! discard output only once that output is stored.
//!
//! For example, a replica prints 1,000 short lines a second. A chunk closes 100 ms after its first output, or earlier
//! if it is full, so the store gets about 10 writes a second, of 100 lines each. If the server crashes while it holds
//! lines 301 to 350, the stored position is the end of line 300, and the next collector reads on from line 301.
//!
//! Where output is missing, because the launcher lost it or the server's disk was full, the log gets a gap notice: a
//! line that says what is missing and why.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::StreamExt;
use parking_lot::Mutex;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout_at},
};
use tracing::Instrument;

use crate::{
    clock,
    control::{Controller, DISK_CHECK_INTERVAL, RetryBackoff},
    domain::{
        Result,
        artifacts::log_text::LogText,
        lifecycle::{MAX_WARNINGS_PER_REPLICA, TaskChange, keep_on_failure::KeptNoticeScanner},
    },
    launcher::{MAX_OUTPUT_BYTES, ReplicaHandle},
    metrics::METRICS,
    proto::TaskState,
    store::{LogAppend, ReplicaLogId},
};

/// How long a chunk waits for more output after its first output has arrived.
const LOG_FLUSH_DELAY: Duration = Duration::from_millis(100);

const DISK_FULL_MESSAGE: &str = "the rest of this log is missing: the server's disk was full";

/// The log collectors of one attempt, one for each started replica. Dropping this value stops them.
#[derive(Default)]
pub struct LogCollectors {
    started_replicas: HashSet<ReplicaHandle>,
    running: JoinSet<()>,
    /// When any of the collectors last stored output.
    last_stored_at: Arc<Mutex<Option<Instant>>>,
}

impl LogCollectors {
    /// Starts a collector for the replica, unless one was started before. The collector retries until the whole log is
    /// stored.
    pub fn ensure_started(&mut self, control: &Arc<Controller>, replica: ReplicaHandle) {
        if !self.started_replicas.insert(replica.clone()) {
            return;
        }
        let control = control.clone();
        let last_stored_at = self.last_stored_at.clone();
        let collector = async move {
            let mut retry = RetryBackoff::default();
            while let Err(error) = collect_replica_log(&control, &replica, &last_stored_at).await {
                sleep(retry.delay_after_failure("store a log", &error)).await;
            }
        };
        self.running.spawn(collector.in_current_span());
    }

    /// When some of the attempt's output was last stored.
    pub fn last_stored_at(&self) -> Option<Instant> {
        *self.last_stored_at.lock()
    }

    /// Returns when the last running collector finishes. It never returns while none is running.
    ///
    /// The reconciler's pass looks at every replica, so a pass after each collector would take quadratic time.
    pub async fn wait_for_all_to_finish(&mut self) {
        if self.running.is_empty() {
            return std::future::pending().await;
        }
        while let Some(outcome) = self.running.join_next().await {
            if let Err(error) = outcome {
                tracing::error!(%error, "a log collector failed");
            }
        }
    }

    /// Whether `wait_for_all_to_finish` has seen every collector finish.
    pub fn is_done(&self) -> bool {
        self.running.is_empty()
    }
}

/// Stores a replica's output until the output ends. Reading starts from the stored position, so nothing is stored twice
/// after an error or a restart.
async fn collect_replica_log(
    control: &Controller,
    replica: &ReplicaHandle,
    last_stored_at: &Mutex<Option<Instant>>,
) -> Result<()> {
    // A collector spends its life waiting for output. Its calls to the store are boxed, so that their large futures
    // take no memory meanwhile.
    let log_id = ReplicaLogId { attempt: replica.attempt, replica: replica.replica.clone() };
    let mut log = Box::pin(control.store.open_replica_log(&log_id, control.log_limit_bytes)).await?;
    if log.is_complete() {
        return Ok(());
    }

    let mut position = log.resume_position().to_vec();
    let mut outputs = control.launcher.stream_output(replica, &position).fuse();
    // A gap notice can only stand before a chunk, so an output that follows a gap is kept here to open the next chunk.
    let mut output_after_gap = None;
    let mut recorded_warnings = HashSet::new();
    let mut kept_notice_scanner = KeptNoticeScanner::default();
    // A log that exceeds its limit loses whole chunks, so a small limit needs small chunks.
    let full_chunk_bytes = MAX_OUTPUT_BYTES.min(control.log_limit_bytes as usize / 16);
    while !log.is_complete() {
        // Gather one chunk, until it is full, its time is up, a gap comes, or the output ends.
        let mut gap_notice = LogText::default();
        let mut chunk = LogText::default();
        let mut next = if output_after_gap.is_some() { output_after_gap.take() } else { outputs.next().await };
        if let Some(message) = next.as_mut().and_then(|first| first.gap_message.take()) {
            gap_notice = LogText::gap_notice(clock::now().as_millisecond(), message);
        }
        let flush_at = Instant::now() + LOG_FLUSH_DELAY;
        while let Some(output) = next.take() {
            if output.gap_message.is_some() {
                output_after_gap = Some(output);
                break;
            }
            chunk.append(&output.text);
            position = output.position;
            if !output.is_last && chunk.data().len() < full_chunk_bytes && Instant::now() < flush_at {
                next = timeout_at(flush_at, outputs.next()).await.unwrap_or_default();
            }
        }
        let mut is_complete = outputs.is_done();

        if !chunk.data().is_empty() && !Box::pin(wait_for_disk_space(control, &log_id)).await? {
            gap_notice = LogText::gap_notice(clock::now().as_millisecond(), DISK_FULL_MESSAGE);
            chunk = LogText::default();
            // The rest is read and dropped, because a launcher keeps a replica until its last output is acknowledged.
            control.launcher.acknowledge_stored_output(replica, &position).await;
            while let Some(dropped) = outputs.next().await {
                control.launcher.acknowledge_stored_output(replica, &dropped.position).await;
            }
            is_complete = true;
        }

        // The change comes before the chunk is stored, so that a collector that starts again still finds the notice.
        if let Some(exit_code) = kept_notice_scanner.find_exit_code(chunk.data()) {
            let attempt = replica.attempt.number;
            let change = TaskChange::KeepFailedReplica { attempt, replica: replica.replica.clone(), exit_code };
            Box::pin(control.store.apply_change(replica.attempt.task, change)).await?;
        }

        let first_write_millis = chunk.times().next().map(|(_, millis)| millis);
        let append = LogAppend { gap_notice, text: chunk, resume_position: position.clone(), is_complete };
        let mut warnings = Box::pin(log.append(append)).await?;
        *last_stored_at.lock() = Some(Instant::now());
        if let Some(written_at) = first_write_millis {
            METRICS.log_lags.observe((clock::now().as_millisecond() - written_at).max(0) as f64 / 1000.0);
        }

        // A job can print any number of malformed reports, so only the first few distinct warnings are recorded.
        warnings.retain(|warning| {
            recorded_warnings.len() < MAX_WARNINGS_PER_REPLICA && recorded_warnings.insert(warning.clone())
        });
        if !warnings.is_empty() {
            Box::pin(control.record_warnings(log_id.attempt, &log_id.replica, warnings)).await?;
        }
        control.launcher.acknowledge_stored_output(replica, &position).await;
    }
    Ok(())
}

/// Waits until the database's disk has space for more output, and returns `true`.
///
/// It gives up, and returns `false`, once the task is killed, or has been stopping for `tasks.stop_deadline`. A task
/// must be able to end on a full disk, because only an ended task can be deleted to free space.
async fn wait_for_disk_space(control: &Controller, log_id: &ReplicaLogId) -> Result<bool> {
    let mut stopping_since = None;
    while control.store.check_disk_space().is_err() {
        let task = control.store.get_task(log_id.attempt.task).await?;
        if task.state() == TaskState::Stopping {
            let waited = stopping_since.get_or_insert_with(Instant::now).elapsed();
            if task.next_state() == TaskState::Killed || waited >= control.settings.stop_deadline {
                return Ok(false);
            }
        }
        sleep(DISK_CHECK_INTERVAL).await;
    }
    Ok(true)
}
