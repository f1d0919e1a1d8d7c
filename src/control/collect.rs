//! Moves each started replica's output into the store, in chunks that are flushed by size and by time.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::StreamExt;
use tokio::{
    sync::Mutex,
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout_at},
};
use tracing::Instrument;

use super::{Control, DISK_CHECK_INTERVAL, Retry};
use crate::{
    domain::{Result, lifecycle::MAX_WARNINGS, log::LogText},
    launcher::{Handle, MAX_OUTPUT_BYTES},
    proto::TaskState,
    store::{Source, SourceState},
};

const FLUSH_AFTER: Duration = Duration::from_millis(100);
/// Long enough for a collector to have opened its stream.
const HEAD_START: Duration = Duration::from_millis(300);

const DISK_FULL: &str = "the rest of this log is missing: the server's disk was full";

/// The collectors of one attempt. Dropping it stops them.
#[derive(Default)]
pub struct Collectors {
    began: HashMap<Handle, Instant>,
    running: JoinSet<()>,
    /// The replicas append to one log.
    turn: Arc<Mutex<()>>,
}

impl Collectors {
    pub fn ensure(&mut self, control: &Arc<Control>, replica: Handle) {
        if self.began.contains_key(&replica) {
            return;
        }
        self.began.insert(replica.clone(), Instant::now());
        let (control, turn) = (control.clone(), self.turn.clone());
        let collector = async move {
            let mut retry = Retry::default();
            while let Err(error) = collect(&control, &replica, &turn).await {
                sleep(retry.after("store a log", &error)).await;
            }
        };
        self.running.spawn(collector.in_current_span());
    }

    /// Waits for a collector that has only just begun. A stopped pod's log reaches only a stream that is open by then.
    pub async fn attached(&self, replica: &Handle) {
        if let Some(began) = self.began.get(replica) {
            sleep_until(*began + HEAD_START).await;
        }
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
async fn collect(control: &Control, replica: &Handle, turn: &Mutex<()>) -> Result<()> {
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
            state.complete = true;
        }
        complete = state.complete;
        let turn = turn.lock().await;
        let mut warnings = control.store.append_log(&source, gap, text, state, control.log_limit).await?;
        drop(turn);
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
