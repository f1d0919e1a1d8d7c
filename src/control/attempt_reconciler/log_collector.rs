//! Moves each started replica's output into the store, in chunks that are flushed by size and by time.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::StreamExt;
use tokio::{
    sync::Mutex,
    task::JoinSet,
    time::{Instant, sleep, timeout_at},
};
use tracing::Instrument;

use crate::{
    control::{Controller, DISK_CHECK_INTERVAL, RetryBackoff},
    domain::{Result, artifacts::log_text::LogText, lifecycle::MAX_WARNINGS_PER_REPLICA},
    launcher::{MAX_OUTPUT_BYTES, ReplicaHandle},
    proto::TaskState,
    store::{LogCollectionState, ReplicaLogId},
};

const LOG_FLUSH_DELAY: Duration = Duration::from_millis(100);

const DISK_FULL_MESSAGE: &str = "the rest of this log is missing: the server's disk was full";

/// The collectors of one attempt. Dropping it stops them.
#[derive(Default)]
pub struct LogCollectors {
    started_replicas: HashSet<ReplicaHandle>,
    running: JoinSet<()>,
    log: Arc<AttemptLog>,
}

/// What the collectors of one attempt share, since they append to one log.
#[derive(Default)]
struct AttemptLog {
    append_lock: Mutex<()>,
    last_stored_at: parking_lot::Mutex<Option<Instant>>,
}

impl LogCollectors {
    pub fn ensure_started(&mut self, control: &Arc<Controller>, replica: ReplicaHandle) {
        if !self.started_replicas.insert(replica.clone()) {
            return;
        }
        let (control, log) = (control.clone(), self.log.clone());
        let collector = async move {
            let mut retry = RetryBackoff::default();
            while let Err(error) = collect_replica_log(&control, &replica, &log).await {
                sleep(retry.delay_after_failure("store a log", &error)).await;
            }
        };
        self.running.spawn(collector.in_current_span());
    }

    /// When some of the attempt's output was last stored.
    pub fn last_stored_at(&self) -> Option<Instant> {
        *self.log.last_stored_at.lock()
    }

    pub async fn wait_for_any_to_finish(&mut self) {
        match self.running.join_next().await {
            Some(Ok(())) => {}
            Some(Err(error)) => tracing::error!(%error, "a log collector failed"),
            None => std::future::pending().await,
        }
    }

    pub fn is_done(&self) -> bool {
        self.running.is_empty()
    }
}

/// Starts from the stored position, so after an error or a restart nothing is stored twice.
async fn collect_replica_log(control: &Controller, replica: &ReplicaHandle, log: &AttemptLog) -> Result<()> {
    let source = ReplicaLogId { attempt: replica.attempt, replica: replica.replica.clone() };
    let LogCollectionState { resume_position: mut position, is_complete: mut complete } =
        control.store.log_collection_state(&source).await?;
    if complete {
        return Ok(());
    }
    let mut outputs = control.launcher.stream_output(replica, &position).fuse();
    // An output with a gap before it, which must open the next chunk.
    let (mut held, mut told) = (None, HashSet::new());
    // A small limit needs small chunks, since they are dropped whole.
    let full = MAX_OUTPUT_BYTES.min(control.log_limit_bytes as usize / 16);
    while !complete {
        let (mut gap, mut text) = (LogText::default(), LogText::default());
        let mut next = if held.is_some() { held.take() } else { outputs.next().await };
        if let Some(what) = next.as_mut().and_then(|first| first.gap_message.take()) {
            gap = LogText::gap_notice(jiff::Timestamp::now().as_millisecond(), what);
        }
        let flush = Instant::now() + LOG_FLUSH_DELAY;
        while let Some(output) = next.take() {
            if output.gap_message.is_some() {
                held = Some(output);
                break;
            }
            text.append(&output.text);
            position = output.position;
            if text.data().len() < full && Instant::now() < flush {
                next = timeout_at(flush, outputs.next()).await.unwrap_or_default();
            }
        }
        let mut state = LogCollectionState { resume_position: position.clone(), is_complete: outputs.is_done() };
        if !text.data().is_empty() && !wait_for_disk_space(control, &source).await? {
            gap = LogText::gap_notice(jiff::Timestamp::now().as_millisecond(), DISK_FULL_MESSAGE);
            text = LogText::default();
            // A launcher keeps a replica until it has been told that the last output is dealt with.
            control.launcher.acknowledge_stored_output(replica, &position).await;
            while let Some(dropped) = outputs.next().await {
                control.launcher.acknowledge_stored_output(replica, &dropped.position).await;
            }
            state.is_complete = true;
        }
        complete = state.is_complete;
        let turn = log.append_lock.lock().await;
        let mut warnings = control.store.append_log(&source, gap, text, state, control.log_limit_bytes).await?;
        drop(turn);
        *log.last_stored_at.lock() = Some(Instant::now());
        // A job can print any number of bad reports, and only so many are told.
        warnings.retain(|warning| told.len() < MAX_WARNINGS_PER_REPLICA && told.insert(warning.clone()));
        if !warnings.is_empty() {
            control.record_warnings(source.attempt, &source.replica, warnings).await?;
        }
        control.launcher.acknowledge_stored_output(replica, &position).await;
    }
    Ok(())
}

/// Waits until the database's disk has room for more output, and returns whether it has. The wait ends without room
/// once the task is killed or has been stopping for `tasks.stop_deadline`, since only an ended task can be deleted.
async fn wait_for_disk_space(control: &Controller, source: &ReplicaLogId) -> Result<bool> {
    let mut stopping_since = None;
    while control.store.check_disk_space().is_err() {
        let task = control.store.get_task(source.attempt.task).await?;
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
