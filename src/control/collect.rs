//! Moves each started replica's output into the store, in chunks that are flushed by size and by time.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::StreamExt;
use tokio::{
    sync::Mutex,
    task::JoinSet,
    time::{Instant, sleep, timeout_at},
};
use tracing::Instrument;

use super::{Control, DISK_CHECK_INTERVAL, Retry};
use crate::{
    bell::lock,
    domain::{Result, lifecycle::MAX_WARNINGS, log::LogText},
    launcher::{Handle, MAX_OUTPUT_BYTES},
    proto::TaskState,
    store::{Source, SourceState},
};

const FLUSH_AFTER: Duration = Duration::from_millis(100);

const DISK_FULL: &str = "the rest of this log is missing: the server's disk was full";

/// The collectors of one attempt. Dropping it stops them.
#[derive(Default)]
pub struct Collectors {
    begun: HashSet<Handle>,
    running: JoinSet<()>,
    log: Arc<AttemptLog>,
}

/// What the collectors of one attempt share, since they append to one log.
#[derive(Default)]
struct AttemptLog {
    turn: Mutex<()>,
    last_stored: std::sync::Mutex<Option<Instant>>,
}

impl Collectors {
    pub fn ensure(&mut self, control: &Arc<Control>, replica: Handle) {
        if !self.begun.insert(replica.clone()) {
            return;
        }
        let (control, log) = (control.clone(), self.log.clone());
        let collector = async move {
            let mut retry = Retry::default();
            while let Err(error) = collect(&control, &replica, &log).await {
                sleep(retry.after("store a log", &error)).await;
            }
        };
        self.running.spawn(collector.in_current_span());
    }

    /// When some of the attempt's output was last stored.
    pub fn last_stored(&self) -> Option<Instant> {
        *lock(&self.log.last_stored)
    }

    pub async fn one_finished(&mut self) {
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
async fn collect(control: &Control, replica: &Handle, log: &AttemptLog) -> Result<()> {
    let source = Source { attempt: replica.attempt, replica: replica.replica.clone() };
    let SourceState { mut position, mut complete } = control.store.log_source(&source).await?;
    if complete {
        return Ok(());
    }
    let mut outputs = control.launcher.output(replica, &position).fuse();
    // An output with a gap before it, which must open the next chunk.
    let (mut held, mut told) = (None, HashSet::new());
    // A small limit needs small chunks, since they are dropped whole.
    let full = MAX_OUTPUT_BYTES.min(control.log_limit as usize / 16);
    while !complete {
        let (mut gap, mut text) = (LogText::default(), LogText::default());
        let mut next = if held.is_some() { held.take() } else { outputs.next().await };
        if let Some(what) = next.as_mut().and_then(|first| first.gap.take()) {
            gap = LogText::gap(jiff::Timestamp::now().as_millisecond(), what);
        }
        let flush = Instant::now() + FLUSH_AFTER;
        while let Some(output) = next.take() {
            if output.gap.is_some() {
                held = Some(output);
                break;
            }
            text.append(&output.text);
            position = output.position;
            if text.data().len() < full && Instant::now() < flush {
                next = timeout_at(flush, outputs.next()).await.unwrap_or_default();
            }
        }
        let mut state = SourceState { position: position.clone(), complete: outputs.is_done() };
        if !text.data().is_empty() && !wait_for_disk_room(control, &source).await? {
            gap = LogText::gap(jiff::Timestamp::now().as_millisecond(), DISK_FULL);
            text = LogText::default();
            // A launcher keeps a replica until it has been told that the last output is dealt with.
            control.launcher.output_stored(replica, &position).await;
            while let Some(dropped) = outputs.next().await {
                control.launcher.output_stored(replica, &dropped.position).await;
            }
            state.complete = true;
        }
        complete = state.complete;
        let turn = log.turn.lock().await;
        let mut warnings = control.store.append_log(&source, gap, text, state, control.log_limit).await?;
        drop(turn);
        *lock(&log.last_stored) = Some(Instant::now());
        // A job can print any number of bad reports, and only so many are told.
        warnings.retain(|warning| told.len() < MAX_WARNINGS && told.insert(warning.clone()));
        if !warnings.is_empty() {
            control.warn(source.attempt, &source.replica, warnings).await?;
        }
        control.launcher.output_stored(replica, &position).await;
    }
    Ok(())
}

/// Waits until the database's disk has room for more output, and returns whether it has. The wait ends without room
/// once the task is killed or has been stopping for `tasks.stop_deadline`, since only an ended task can be deleted.
async fn wait_for_disk_room(control: &Control, source: &Source) -> Result<bool> {
    let mut stopping_since = None;
    while control.store.check_disk_room().is_err() {
        let task = control.store.task(source.attempt.task).await?;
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
