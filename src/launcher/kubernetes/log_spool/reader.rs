//! Reads a pod's spool to its end, and tells the sidecar to exit once all of the output is stored. The spool is the
//! copy of the pod's output that a sidecar container keeps, in files called segments.
//!
//! The server runs `reader.sh` in the sidecar through an exec session. The script prints the spool's content, and
//! learns from its input how much the server has stored. When a session breaks, a new session starts at the position
//! that was reached. If the spool is lost before its end has been read, the log ends with a gap message, which tells
//! the user that output may be missing.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{Stream, StreamExt};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{
    io::AsyncReadExt,
    sync::watch,
    time::{sleep, timeout},
};

use super::frames::{FrameDecoder, SpoolPosition};
use crate::{
    domain::base::{id::AttemptId, time::backoff},
    launcher::{
        LaunchError, ReplicaHandle, ReplicaOutput,
        kubernetes::{
            api::ClusterClient,
            observation,
            pod::{script::minify_script, spool_sidecar::SIDECAR_CONTAINER},
            watch::pod_cache::PodCache,
        },
        session::{SessionInput, SessionInputStream, SessionOutput, SessionOutputStream, SessionTarget, output_reader},
    },
    notify::Subscription,
};

const READER_SCRIPT: &str = include_str!("reader.sh");
const SPOOL_END_SCRIPT: &str = include_str!("spool_end.sh");

/// How many more bytes the server stores before it sends the stored offset to `reader.sh` again. This is about the size
/// of one segment.
const ACKNOWLEDGE_EVERY_BYTES: u64 = 4 << 20;
/// How many sessions in a row may fail, once the program has ended, before the server gives up on the rest of the
/// spool. A failure counts only if the Kubernetes API server still answers, which shows that the pod's node is at
/// fault.
const MAX_FAILURES_AFTER_END: u32 = 20;
const POD_REMOVED_GAP_MESSAGE: &str = "the end of this log may be missing: its pod was removed, or its node was lost";
const NODE_SILENT_GAP_MESSAGE: &str = "the end of this log may be missing: the pod's node did not send the rest";

/// For each spool that is being read, the position up to which the output has been stored in the database.
#[derive(Default)]
pub struct StoredSpoolPositions(Mutex<HashMap<ReplicaHandle, watch::Sender<SpoolPosition>>>);

impl StoredSpoolPositions {
    /// Starts tracking a replica's spool at an encoded position. The receiver sees each later `advance`.
    pub fn subscribe(&self, replica: &ReplicaHandle, stored_position: &[u8]) -> watch::Receiver<SpoolPosition> {
        let (sender, receiver) = watch::channel(SpoolPosition::decode(stored_position));
        self.0.lock().insert(replica.clone(), sender);
        receiver
    }

    /// Records that a replica's output is stored up to an encoded position.
    pub fn advance(&self, replica: &ReplicaHandle, stored_position: &[u8]) {
        if let Some(sender) = self.0.lock().get(replica) {
            sender.send_replace(SpoolPosition::decode(stored_position));
        }
    }

    /// Asks the replica's sidecar where the spool ends now, and waits until the output is stored up to there.
    pub async fn wait_until_caught_up(
        &self,
        cluster: &ClusterClient,
        replica: &ReplicaHandle,
    ) -> Result<(), LaunchError> {
        let not_read = || LaunchError::Transient(format!("the output of {} is not being read", replica.replica));
        let mut stored_position = self.0.lock().get(replica).ok_or_else(not_read)?.subscribe();

        let argv = ["sh", "-c", &minify_script(SPOOL_END_SCRIPT)].map(str::to_owned).into();
        let target = SessionTarget::Command { argv, terminal: None };
        let session =
            cluster.open_session(replica, SIDECAR_CONTAINER, target, futures::stream::empty().boxed()).await?;
        let mut printed = String::new();
        output_reader(session).read_to_string(&mut printed).await?;
        let end: u64 = printed.trim().parse().map_err(|_| not_read())?;
        stored_position.wait_for(|stored| stored.offset >= end).await.map(drop).map_err(|_| not_read())
    }

    pub fn remove(&self, replica: &ReplicaHandle) {
        self.0.lock().remove(replica);
    }
}

/// What a pod's status says about its spool. The states are ordered as a pod passes through them.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
enum SpoolState {
    /// The program has not ended, so it may write more.
    Growing,
    /// The program has ended, and the sidecar still holds its output.
    ProgramEnded,
    /// The sidecar has ended or the pod no longer exists, so no new session can read the spool.
    Gone,
    /// The image's entrypoint has ended without starting the supervisor, so the spool stays empty.
    NeverStarted,
}

/// The reader of one replica's spool.
pub struct SpoolReader {
    pub cluster: ClusterClient,
    pub pods: Arc<PodCache>,
    pub replica: ReplicaHandle,
    /// The subscription that is notified when a pod of the replica's attempt changes.
    pub pod_changed: Subscription<AttemptId>,
    /// The position up to which the output is stored. Reading starts at this channel's initial value.
    pub stored_position: watch::Receiver<SpoolPosition>,
}

impl SpoolReader {
    /// Returns the gap message that ends the log of a replica whose pod no longer exists, or `None` if the encoded
    /// `position` shows that the whole log is stored.
    pub fn gap_for_removed_pod(position: &[u8]) -> Option<ReplicaOutput> {
        let is_complete = SpoolPosition::decode(position).is_end;
        (!is_complete).then(|| gap_output(POD_REMOVED_GAP_MESSAGE, position.to_vec()))
    }

    /// Streams the output that is not stored yet.
    ///
    /// The caller must report what it stores to [`StoredSpoolPositions::advance`]. Unless the spool is lost, the stream
    /// ends only after its last position has been reported as stored.
    pub fn stream_output(mut self) -> impl Stream<Item = ReplicaOutput> + Send {
        async_stream::stream! {
            let mut position = *self.stored_position.borrow();
            // Both counters count sessions that have ended since the position last moved.
            let mut failures = 0;
            let mut failures_after_end = 0;

            // Each iteration of this loop is one exec session.
            let gap_message = loop {
                let mut state = self.current_state().await;
                match state {
                    SpoolState::Gone => break POD_REMOVED_GAP_MESSAGE,
                    SpoolState::NeverStarted => return,
                    SpoolState::Growing | SpoolState::ProgramEnded => {}
                }

                let mut decoder = FrameDecoder::new(position);
                let start_session = start_reader_script(
                    self.cluster.clone(),
                    self.replica.clone(),
                    position,
                    self.stored_position.clone(),
                );
                let started = tokio::select! {
                    started = start_session => started,
                    // The spool is gone. The next iteration sees this and ends the loop.
                    _ = self.wait_for_state_after(SpoolState::ProgramEnded) => continue,
                };

                match started {
                    Err(error) => tracing::debug!(pod = self.replica.object_name(), %error, "cannot read a log spool"),
                    Ok(mut session) => {
                        'session: while let Some(mut chunk) = self.next_chunk(&mut session, &mut state).await {
                            while !chunk.is_empty() {
                                let Ok(decoded) = decoder.decode(&mut chunk, Timestamp::now()) else { break 'session };
                                if let Some(output) = decoded {
                                    position = decoder.position;
                                    failures = 0;
                                    failures_after_end = 0;
                                    yield output;
                                }
                            }
                            if decoder.is_released {
                                return;
                            }
                        }
                    }
                }

                // A failure during an outage of the API server does not count, because the spool outlasts the outage.
                if state == SpoolState::ProgramEnded && self.cluster.get_pod(&self.replica).await.is_ok() {
                    failures_after_end += 1;
                }
                if failures_after_end >= MAX_FAILURES_AFTER_END {
                    break NODE_SILENT_GAP_MESSAGE;
                }

                // A change of the spool's state cuts the pause short.
                failures += 1;
                let pause = backoff(Duration::from_millis(100), Duration::from_secs(10), failures);
                let _ = timeout(pause, self.wait_for_state_after(state)).await;
            };

            if !position.is_end {
                yield gap_output(gap_message, position.encode());
            }
        }
    }

    /// Waits for the next bytes that `reader.sh` prints, and keeps `state` current meanwhile. Returns `None` once the
    /// session has ended or failed, or has been silent for too long.
    async fn next_chunk(&mut self, session: &mut SessionOutputStream, state: &mut SpoolState) -> Option<Bytes> {
        loop {
            // A connection that was dropped without notice looks like a silent program, so every wait has a limit.
            let silence_timeout = match state {
                SpoolState::Growing => self.cluster.watch_timeout * 5,
                SpoolState::ProgramEnded => self.cluster.request_timeout,
                // Only bytes that are already on their way can still arrive.
                SpoolState::Gone | SpoolState::NeverStarted => Duration::from_secs(1),
            };
            tokio::select! {
                received = timeout(silence_timeout, session.next()) => {
                    let Ok(Some(Ok(output))) = received else { return None };
                    match output {
                        SessionOutput::Data(chunk) => return Some(chunk),
                        SessionOutput::Stderr(text) => {
                            tracing::debug!(text = %String::from_utf8_lossy(&text), "reader.sh wrote to stderr");
                        }
                        SessionOutput::Exit(_) | SessionOutput::PortEof => return None,
                    }
                }
                new_state = self.wait_for_state_after(*state) => *state = new_state,
            }
        }
    }

    /// Reads the spool's state from the pod's status. While the pod cannot be read, this method retries every second.
    async fn current_state(&self) -> SpoolState {
        loop {
            match self.pods.get(&self.replica, false).await {
                Ok(Some(cached)) if observation::exit_without_running_args(&cached.pod).is_some() => {
                    return SpoolState::NeverStarted;
                }
                Ok(Some(cached)) if observation::has_spool_ended(&cached.pod) => return SpoolState::Gone,
                Ok(Some(cached)) if observation::has_ended(&cached.pod) => return SpoolState::ProgramEnded,
                Ok(Some(_)) => return SpoolState::Growing,
                Ok(None) => return SpoolState::Gone,
                Err(_) => sleep(Duration::from_secs(1)).await,
            }
        }
    }

    /// Waits until the spool is in a later state than `previous`, and returns the new state.
    async fn wait_for_state_after(&mut self, previous: SpoolState) -> SpoolState {
        loop {
            let state = self.current_state().await;
            if state > previous {
                return state;
            }
            self.pod_changed.notified().await;
        }
    }
}

/// Returns a `ReplicaOutput` that has no text, and says that output is missing at the encoded `position`.
fn gap_output(message: &'static str, position: Vec<u8>) -> ReplicaOutput {
    ReplicaOutput { gap_message: Some(message), position, ..ReplicaOutput::default() }
}

/// Starts `reader.sh` at `position` in the sidecar.
async fn start_reader_script(
    cluster: ClusterClient,
    replica: ReplicaHandle,
    position: SpoolPosition,
    stored_position: watch::Receiver<SpoolPosition>,
) -> Result<SessionOutputStream, LaunchError> {
    let argv = ["sh", "-c", &minify_script(READER_SCRIPT), "sh", &position.offset.to_string()];
    cluster.exec_directly(&replica, SIDECAR_CONTAINER, &argv, acknowledgements(stored_position)).await
}

/// Returns the input of `reader.sh`: a `stored OFFSET` line after every `ACKNOWLEDGE_EVERY_BYTES` that are stored, and
/// `release`, which ends the sidecar, once the end of the output is stored. The stream never ends, because the script
/// stops at the end of its input.
fn acknowledgements(mut stored_position: watch::Receiver<SpoolPosition>) -> SessionInputStream {
    let lines = async_stream::stream! {
        let mut acknowledged_offset = SpoolPosition::START.offset;
        loop {
            let is_worth_reporting = |position: &SpoolPosition| {
                position.is_end || position.offset >= acknowledged_offset + ACKNOWLEDGE_EVERY_BYTES
            };
            let Ok(position) = stored_position.wait_for(is_worth_reporting).await.map(|position| *position) else {
                break;
            };
            if position.is_end {
                yield "release\n".to_owned();
                break;
            }
            acknowledged_offset = position.offset;
            yield format!("stored {acknowledged_offset}\n");
        }
    };
    lines.map(|line| SessionInput::Data(line.into())).chain(futures::stream::pending()).boxed()
}
