//! Reads a pod's spool to its end, through broken connections, and releases the sidecar once all of it is stored.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{Stream, StreamExt};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    SIDECAR_CONTAINER,
    frames::{FrameDecoder, SpoolPosition},
    minify_script,
};
use crate::{
    domain::base::{id::AttemptId, time::backoff},
    launcher::{
        LaunchError, ReplicaHandle, ReplicaOutput,
        kubernetes::{api::ClusterClient, observation, watch::pod_cache::PodCache},
        session::{SessionInput, SessionInputStream, SessionOutput, SessionOutputStream},
    },
    notify::Subscription,
};

/// The sidecar is told what is stored after so many bytes, which is about one segment.
const ACKNOWLEDGE_EVERY_BYTES: u64 = 4 << 20;
/// How often a node may fail to give the spool of a program that has ended, while the API itself answers.
const MAX_FAILURES_AFTER_END: u32 = 20;
const POD_REMOVED_GAP_MESSAGE: &str = "the end of this log may be missing: its pod was removed, or its node was lost";
const NODE_SILENT_GAP_MESSAGE: &str = "the end of this log may be missing: its node did not hand it over";

/// For each spool that is being read, the position up to which the store has its output.
#[derive(Default)]
pub struct StoredSpoolPositions(Mutex<HashMap<ReplicaHandle, watch::Sender<SpoolPosition>>>);

impl StoredSpoolPositions {
    pub fn subscribe(&self, replica: &ReplicaHandle, stored: &[u8]) -> watch::Receiver<SpoolPosition> {
        let (sender, receiver) = watch::channel(SpoolPosition::decode(stored));
        self.0.lock().insert(replica.clone(), sender);
        receiver
    }

    pub fn advance(&self, replica: &ReplicaHandle, stored: &[u8]) {
        if let Some(sender) = self.0.lock().get(replica) {
            sender.send_replace(SpoolPosition::decode(stored));
        }
    }

    pub fn remove(&self, replica: &ReplicaHandle) {
        self.0.lock().remove(replica);
    }
}

/// What a pod's status says of its spool.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
enum SpoolState {
    Growing,
    ProgramEnded,
    Gone,
}

/// The reader of one replica's spool.
pub struct SpoolReader {
    pub cluster: ClusterClient,
    pub pods: Arc<PodCache>,
    pub replica: ReplicaHandle,
    /// Rings when the pod changes.
    pub pod_changed: Subscription<AttemptId>,
    /// Reading starts from its first value.
    pub stored_position: watch::Receiver<SpoolPosition>,
}

impl SpoolReader {
    /// The rest of the log of a replica whose pod no longer exists.
    pub fn gap_for_removed_pod(position: &[u8]) -> Option<ReplicaOutput> {
        let gap = || ReplicaOutput {
            gap_message: Some(POD_REMOVED_GAP_MESSAGE),
            position: position.to_vec(),
            ..ReplicaOutput::default()
        };
        (!SpoolPosition::decode(position).is_end).then(gap)
    }

    /// The output that is not stored yet. The stream ends only after its last position has been reported as stored.
    pub fn stream_output(mut self) -> impl Stream<Item = ReplicaOutput> + Send {
        async_stream::stream! {
            let mut position = *self.stored_position.borrow();
            let mut failures = 0;
            let mut failures_after_end = 0;
            let gap = loop {
                let mut state = self.current_state().await;
                if state == SpoolState::Gone {
                    break POD_REMOVED_GAP_MESSAGE;
                }
                let mut decoder = FrameDecoder::new(position);
                let opened = tokio::select! {
                    opened = start_reader_script(self.cluster.clone(), self.replica.clone(), position, self.stored_position.clone()) => opened,
                    _ = self.wait_for_state_after(SpoolState::ProgramEnded) => continue,
                };
                match opened {
                    Err(error) => tracing::debug!(pod = self.replica.object_name(), %error, "cannot read a spool"),
                    Ok(mut session) => 'session: while let Some(mut printed) = self.next_chunk(&mut session, &mut state).await {
                        while !printed.is_empty() {
                            let Ok(decoded) = decoder.decode(&mut printed, Timestamp::now()) else { break 'session };
                            if let Some(output) = decoded {
                                (position, failures, failures_after_end) = (decoder.position, 0, 0);
                                yield output;
                            }
                        }
                        if decoder.is_released {
                            return;
                        }
                    }
                }

                // An outage of the API says nothing about the spool, which waits for the server.
                if state == SpoolState::ProgramEnded && self.cluster.get_pod(&self.replica).await.is_ok() {
                    failures_after_end += 1;
                }
                if failures_after_end >= MAX_FAILURES_AFTER_END {
                    break NODE_SILENT_GAP_MESSAGE;
                }
                failures += 1;
                let pause = backoff(Duration::from_millis(100), Duration::from_secs(10), failures);
                let _ = timeout(pause, self.wait_for_state_after(state)).await;
            };
            if !position.is_end {
                yield ReplicaOutput { gap_message: Some(gap), position: position.encode(), ..ReplicaOutput::default() };
            }
        }
    }

    /// What the reader prints next. `None` once the session has ended, or has been silent for too long.
    async fn next_chunk(&mut self, session: &mut SessionOutputStream, state: &mut SpoolState) -> Option<bytes::Bytes> {
        loop {
            // A connection that was dropped without a word looks like a silent program.
            let silence_timeout = match state {
                SpoolState::Growing => self.cluster.watch_timeout * 5,
                SpoolState::ProgramEnded => self.cluster.request_timeout,
                // Only what is on its way can still come.
                SpoolState::Gone => Duration::from_secs(1),
            };
            tokio::select! {
                outflow = timeout(silence_timeout, session.next()) => match outflow.ok()??.ok()? {
                    SessionOutput::Data(printed) => return Some(printed),
                    SessionOutput::Stderr(text) => tracing::debug!(text = %String::from_utf8_lossy(&text), "a spool's reader complains"),
                    SessionOutput::Exit(_) | SessionOutput::PortEof => return None,
                },
                later = self.wait_for_state_after(*state) => *state = later,
            }
        }
    }

    /// Waits while the API is out of reach.
    async fn current_state(&self) -> SpoolState {
        loop {
            match self.pods.get(&self.replica, false).await {
                Ok(Some(known)) if observation::has_spool_ended(&known.pod) => return SpoolState::Gone,
                Ok(Some(known)) if observation::has_ended(&known.pod) => return SpoolState::ProgramEnded,
                Ok(Some(_)) => return SpoolState::Growing,
                Ok(None) => return SpoolState::Gone,
                Err(_) => sleep(Duration::from_secs(1)).await,
            }
        }
    }

    /// Waits until the spool is in a later state than `known`.
    async fn wait_for_state_after(&mut self, known: SpoolState) -> SpoolState {
        loop {
            let state = self.current_state().await;
            if state > known {
                return state;
            }
            self.pod_changed.notified().await;
        }
    }
}

/// Starts `reader.sh` at `position` in the sidecar.
async fn start_reader_script(
    cluster: ClusterClient,
    replica: ReplicaHandle,
    position: SpoolPosition,
    stored: watch::Receiver<SpoolPosition>,
) -> Result<SessionOutputStream, LaunchError> {
    let argv = ["sh", "-c", &minify_script(include_str!("reader.sh")), "sh", &position.offset.to_string()];
    cluster.exec_directly(&replica, SIDECAR_CONTAINER, &argv, acknowledgements(stored)).await
}

/// The reader's input: what is stored, and at last the release.
fn acknowledgements(mut stored: watch::Receiver<SpoolPosition>) -> SessionInputStream {
    let lines = async_stream::stream! {
        let mut acknowledged = SpoolPosition::START.offset;
        loop {
            let is_news = |stored: &SpoolPosition| stored.is_end || stored.offset >= acknowledged + ACKNOWLEDGE_EVERY_BYTES;
            let Ok(position) = stored.wait_for(is_news).await.map(|position| *position) else { break };
            if position.is_end {
                yield "release\n".to_owned();
                break;
            }
            acknowledged = position.offset;
            yield format!("stored {acknowledged}\n");
        }
    };
    lines.map(|line| SessionInput::Data(line.into())).chain(futures::stream::pending()).boxed()
}
