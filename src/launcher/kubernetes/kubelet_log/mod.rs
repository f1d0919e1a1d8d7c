//! Reads the log that the kubelet keeps of a pod, across broken connections and log rotation.
//!
//! Most pods keep their own copy of their output in a sidecar, and the module `log_spool` reads that copy instead. This
//! module serves the pods that have no such sidecar: the short-lived pods through which the server reads a task's
//! files, and pods that an earlier release defined and that still run.

mod decoder;

use std::{pin::pin, sync::Arc, time::Duration};

use futures::{AsyncReadExt, Stream};
use jiff::Timestamp;
use kube::api::LogParams;
use tokio::time::{sleep, timeout};

use self::decoder::{KubeletLogDecoder, KubeletLogPosition, ROTATED_GAP_MESSAGE};
use super::{
    api::{ClusterClient, errors::describe_kube_error},
    observation,
    pod::MAIN_CONTAINER,
    watch::pod_cache::PodCache,
};
use crate::{
    domain::base::{id::AttemptId, time::backoff},
    launcher::{ReplicaHandle, ReplicaOutput},
    notify::Subscription,
};

const READ_BUFFER_BYTES: usize = 64 << 10;
/// When the container ends, a response that has carried fewer bytes than this is dropped, and the log is requested
/// again. No output is lost, because so short a response cannot be in the middle of a file that has been rotated away.
const MAX_BYTES_FOR_EARLY_REOPEN: usize = 1 << 20;
/// The length of the longest timestamp, which has nanoseconds and a time zone's offset.
const LONGEST_TIMESTAMP_BYTES: i64 = 35;
/// How many times a node may fail to return the log of an ended container before the server gives up.
const MAX_TRIES_AFTER_END: u32 = 5;
const LOST_END_GAP_MESSAGE: &str = "the end of this log may be missing: the node no longer had it";

/// The stages of a pod's life that matter for reading its log.
#[derive(Debug, Clone, Copy, PartialEq)]
enum PodStage {
    /// The container has not ended.
    Running,
    /// The container has ended, and its log can still be read.
    Ended,
    /// The container has ended and the pod is being deleted. The node drops the log at once, and only a response that
    /// is already open gets the rest.
    Deleted,
    /// The pod no longer exists.
    Gone,
}

/// Returns the stage of the replica's pod, or `None` while the API is unreachable.
async fn pod_stage(pods: &PodCache, replica: &ReplicaHandle) -> Option<PodStage> {
    Some(match pods.get(replica, false).await.ok()? {
        None => PodStage::Gone,
        Some(cached) if !observation::has_ended(&cached.pod) => PodStage::Running,
        Some(cached) if observation::is_deleted(&cached.pod) => PodStage::Deleted,
        Some(_) => PodStage::Ended,
    })
}

/// Waits until the pod is past `PodStage::Running`, and returns its stage.
async fn wait_for_pod_end(
    pods: &PodCache,
    replica: &ReplicaHandle,
    pod_changed: &mut Subscription<AttemptId>,
) -> PodStage {
    loop {
        match pod_stage(pods, replica).await {
            Some(PodStage::Running) => pod_changed.notified().await,
            Some(ended) => return ended,
            None => sleep(Duration::from_secs(1)).await,
        }
    }
}

/// Whether the newest file of the log reaches back to `time`. If so, the log has not been rotated since then.
async fn log_reaches_back_to(cluster: &ClusterClient, replica: &ReplicaHandle, time: Timestamp) -> bool {
    first_line_timestamp(cluster, replica, None).await.is_some_and(|first| first <= time)
}

/// Returns when the first line of the log's newest file was written. With `tail_lines`, only that many lines at the end
/// of the file are considered.
pub async fn first_line_timestamp(
    cluster: &ClusterClient,
    replica: &ReplicaHandle,
    tail_lines: Option<i64>,
) -> Option<Timestamp> {
    let options = LogParams {
        container: Some(MAIN_CONTAINER.into()),
        timestamps: true,
        tail_lines,
        limit_bytes: Some(LONGEST_TIMESTAMP_BYTES),
        ..LogParams::default()
    };

    let mut head = Vec::new();
    let read = async {
        let response = cluster.pod_api(&replica.namespace).log_stream(&replica.object_name(), &options).await?;
        pin!(response).read_to_end(&mut head).await.map_err(kube::Error::ReadEvents)
    };
    // If the call fails, there is no timestamp to parse, and the result is `None`.
    let _ = cluster.call_with_timeout(read).await;
    String::from_utf8_lossy(&head).split(' ').next().and_then(|timestamp| timestamp.parse().ok())
}

/// Streams the main container's log from `position` until the container has ended, with as many requests as that takes.
/// Wherever output may have been lost, the stream carries a gap message.
pub fn stream_log(
    cluster: ClusterClient,
    pods: Arc<PodCache>,
    replica: ReplicaHandle,
    mut position: KubeletLogPosition,
    mut pod_changed: Subscription<AttemptId>,
) -> impl Stream<Item = ReplicaOutput> + Send {
    async_stream::stream! {
        let api = cluster.pod_api(&replica.namespace);
        let name = replica.object_name();
        let mut buffer = vec![0; READ_BUFFER_BYTES];
        // Whether the last response that followed the running container ended cleanly, with nothing missing at its end.
        let mut has_followed_to_end = false;
        let mut failures = 0;
        let mut tries_after_container_end = 0;

        // Each pass makes one request, and reads its response.
        let is_log_complete = loop {
            let stage = pod_stage(&pods, &replica).await.unwrap_or(PodStage::Running);
            if stage == PodStage::Gone {
                break has_followed_to_end;
            }
            let follow = stage == PodStage::Running;
            let options = LogParams {
                container: Some(MAIN_CONTAINER.into()),
                follow,
                since_time: position.since_time(),
                timestamps: true,
                ..LogParams::default()
            };

            let mut decoder = KubeletLogDecoder::new(position, Timestamp::now());
            let mut is_api_reachable = true;
            let mut has_reached_eof = false;
            let mut was_refused = false;
            let mut bytes_read = 0;
            match cluster.call_with_timeout(api.log_stream(&name, &options)).await {
                Ok(response) => {
                    let mut response = pin!(response);
                    let mut pod_end = pin!(wait_for_pod_end(&pods, &replica, &mut pod_changed));
                    let mut is_running = follow;
                    loop {
                        // A connection that was dropped silently looks just like a job that writes nothing.
                        let read_timeout = if is_running { cluster.watch_timeout * 5 } else { cluster.request_timeout };
                        let read = tokio::select! {
                            read = timeout(read_timeout, response.read(&mut buffer)) => read,
                            end_stage = &mut pod_end, if is_running => {
                                is_running = false;
                                // The kubelet takes up to a second to end the response. A new request is quicker.
                                if end_stage == PodStage::Ended && bytes_read < MAX_BYTES_FOR_EARLY_REOPEN {
                                    break;
                                }
                                continue;
                            }
                        };
                        let Ok(Ok(count @ 1..)) = read else {
                            has_reached_eof = matches!(read, Ok(Ok(_)));
                            let has_timed_out = read.is_err();
                            if has_timed_out {
                                failures = 0;
                            }
                            break;
                        };

                        bytes_read += count;
                        let mut bytes = &buffer[..count];
                        while !bytes.is_empty() {
                            let output = decoder.decode(&mut bytes, Timestamp::now());
                            if output.gap_message.is_some() || !output.text.data().is_empty() {
                                failures = 0;
                                yield output;
                            }
                            // Without `follow`, a response stays in one file, so it cannot have skipped a file.
                            if let Some(time_before_jump) = decoder.time_before_jump.take().filter(|_| follow)
                                && !log_reaches_back_to(&cluster, &replica, time_before_jump).await
                            {
                                yield gap_at(decoder.position, ROTATED_GAP_MESSAGE);
                            }
                        }
                    }
                }
                Err(error) => {
                    tracing::debug!(pod = name, error = describe_kube_error(&error), "cannot read a log");
                    was_refused = matches!(&error, kube::Error::Api(status) if matches!(status.code, 400 | 404));
                    // An outage of the API says nothing about the log, and the server's finalizer keeps the pod
                    // meanwhile.
                    let is_answer_from_api =
                        matches!(&error, kube::Error::Api(status) if status.code <= 500 && status.code != 429);
                    is_api_reachable = is_answer_from_api || cluster.get_pod(&replica).await.is_ok();
                }
            }

            let had_nothing_new = was_refused || (has_reached_eof && decoder.position == position);
            position = decoder.position;
            tracing::debug!(
                pod = name,
                now = ?stage,
                finished = has_reached_eof,
                carried = bytes_read,
                failed = decoder.has_failed(),
                "a log response ended"
            );
            let has_ended_caught_up = has_reached_eof && decoder.has_caught_up();
            failures += 1;
            let pause = backoff(Duration::from_millis(200), Duration::from_secs(10), failures);

            if follow {
                let has_ended_cleanly =
                    has_ended_caught_up && !decoder.is_behind && (!decoder.has_failed() || decoder.has_runtime_error());
                // If the watch is slow to report the container's end, one more request is made. That request finds
                // nothing new, so the previous response still counts as complete.
                has_followed_to_end = has_ended_cleanly || (has_followed_to_end && had_nothing_new);
                // A response usually ends because its container has ended, which the watch reports a moment later.
                let pause = if has_reached_eof { pause.max(Duration::from_secs(1)) } else { pause };
                let _ = timeout(pause, wait_for_pod_end(&pods, &replica, &mut pod_changed)).await;
                continue;
            }

            tries_after_container_end += u32::from(is_api_reachable);
            if has_ended_caught_up && !decoder.has_failed() {
                break true;
            }
            let is_retry_useless = has_reached_eof && (stage == PodStage::Deleted || !decoder.has_failed());
            if is_retry_useless || tries_after_container_end >= MAX_TRIES_AFTER_END {
                break has_followed_to_end;
            }
            sleep(pause).await;
        };

        if !is_log_complete {
            yield gap_at(position, LOST_END_GAP_MESSAGE);
        }
    }
}

/// A chunk with no text, which only says that output may be missing at `position`.
fn gap_at(position: KubeletLogPosition, message: &'static str) -> ReplicaOutput {
    ReplicaOutput { gap_message: Some(message), position: position.encode(), ..ReplicaOutput::default() }
}
