//! Reads the log that the kubelet keeps of a pod, through broken connections and rotation.
//!
//! A task's pod has a spool, from which its output is read instead. This log serves for a pod that has none: a helper
//! that reads a task's folders, and a pod that an earlier release defined and that still runs.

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
/// A stream that has carried less is not in the midst of a file that has been rotated away.
const MAX_BYTES_FOR_EARLY_REOPEN: usize = 1 << 20;
/// The longest stamp: with nanoseconds and a zone's offset.
const LONGEST_TIMESTAMP_BYTES: i64 = 35;
/// How often a node may fail to give the log of an ended container.
const MAX_TRIES_AFTER_END: u32 = 5;
const LOST_END_GAP_MESSAGE: &str = "the end of this log may be missing: the node no longer had it";

#[derive(Debug, Clone, Copy, PartialEq)]
enum PodStage {
    Running,
    Ended,
    /// Ended and deleted. The node drops the log at once, and only a stream that is already open gets the rest.
    Deleted,
    Gone,
}

/// `None` while the API is out of reach.
async fn pod_stage(pods: &PodCache, replica: &ReplicaHandle) -> Option<PodStage> {
    Some(match pods.get(replica, false).await.ok()? {
        None => PodStage::Gone,
        Some(known) if !observation::has_ended(&known.pod) => PodStage::Running,
        Some(known) if observation::is_deleted(&known.pod) => PodStage::Deleted,
        Some(_) => PodStage::Ended,
    })
}

async fn wait_for_pod_end(pods: &PodCache, replica: &ReplicaHandle, bell: &mut Subscription<AttemptId>) -> PodStage {
    loop {
        match pod_stage(pods, replica).await {
            Some(PodStage::Running) => bell.notified().await,
            Some(ended) => return ended,
            None => sleep(Duration::from_secs(1)).await,
        }
    }
}

/// Whether the newest file of the log reaches back to `time`. If so, there has been no rotation since.
async fn log_reaches_back_to(cluster: &ClusterClient, replica: &ReplicaHandle, time: Timestamp) -> bool {
    first_line_timestamp(cluster, replica, None).await.is_some_and(|first| first <= time)
}

/// When the first line was written: of the newest file, or of so many last lines.
pub async fn first_line_timestamp(
    cluster: &ClusterClient,
    replica: &ReplicaHandle,
    tail_lines: Option<i64>,
) -> Option<Timestamp> {
    let first = LogParams {
        container: Some(MAIN_CONTAINER.into()),
        timestamps: true,
        tail_lines,
        limit_bytes: Some(LONGEST_TIMESTAMP_BYTES),
        ..LogParams::default()
    };
    let mut head = Vec::new();
    let read = async {
        let response = cluster.pod_api(&replica.namespace).log_stream(&replica.object_name(), &first).await?;
        pin!(response).read_to_end(&mut head).await.map_err(kube::Error::ReadEvents)
    };
    // With no answer there is no stamp, and so no assurance.
    let _ = cluster.call_with_timeout(read).await;
    String::from_utf8_lossy(&head).split(' ').next().and_then(|stamp| stamp.parse().ok())
}

pub fn stream_log(
    cluster: ClusterClient,
    pods: Arc<PodCache>,
    replica: ReplicaHandle,
    mut position: KubeletLogPosition,
    mut bell: Subscription<AttemptId>,
) -> impl Stream<Item = ReplicaOutput> + Send {
    async_stream::stream! {
        let (api, name) = (cluster.pod_api(&replica.namespace), replica.object_name());
        let mut buffer = vec![0; READ_BUFFER_BYTES];
        // Whether the last stream that followed the container was in order up to its own end.
        let mut followed_to_end = false;
        let (mut failures, mut last_tries) = (0, 0);
        let whole = loop {
            let now = pod_stage(&pods, &replica).await.unwrap_or(PodStage::Running);
            if now == PodStage::Gone {
                break followed_to_end;
            }
            let follow = now == PodStage::Running;
            let options = LogParams {
                container: Some(MAIN_CONTAINER.into()),
                follow,
                since_time: position.since_time(),
                timestamps: true,
                ..LogParams::default()
            };
            let mut decoder = KubeletLogDecoder::new(position, Timestamp::now());
            let (mut answered, mut finished, mut refused, mut carried) = (true, false, false, 0);
            match cluster.call_with_timeout(api.log_stream(&name, &options)).await {
                Ok(response) => {
                    let (mut response, mut ended) = (pin!(response), pin!(wait_for_pod_end(&pods, &replica, &mut bell)));
                    let mut running = follow;
                    loop {
                        // A connection that was dropped without a word looks like a silent job.
                        let patience = if running { cluster.watch_timeout * 5 } else { cluster.request_timeout };
                        let read = tokio::select! {
                            read = timeout(patience, response.read(&mut buffer)) => read,
                            stage = &mut ended, if running => {
                                running = false;
                                // The kubelet takes up to a second to end the stream. A new read is quicker.
                                if stage == PodStage::Ended && carried < MAX_BYTES_FOR_EARLY_REOPEN { break } else { continue }
                            }
                        };
                        let Ok(Ok(count @ 1..)) = read else {
                            finished = matches!(read, Ok(Ok(_)));
                            if read.is_err() {
                                failures = 0;
                            }
                            break;
                        };
                        carried += count;
                        let mut bytes = &buffer[..count];
                        while !bytes.is_empty() {
                            let output = decoder.decode(&mut bytes, Timestamp::now());
                            if output.gap_message.is_some() || !output.text.data().is_empty() {
                                failures = 0;
                                yield output;
                            }
                            // A response that does not follow stays in one file.
                            if let Some(before) = decoder.time_before_jump.take().filter(|_| follow)
                                && !log_reaches_back_to(&cluster, &replica, before).await
                            {
                                let position = decoder.position.encode();
                                yield ReplicaOutput { gap_message: Some(ROTATED_GAP_MESSAGE), position, ..ReplicaOutput::default() };
                            }
                        }
                    }
                }
                Err(error) => {
                    tracing::debug!(pod = name, error = describe_kube_error(&error), "cannot read a log");
                    refused = matches!(&error, kube::Error::Api(status) if matches!(status.code, 400 | 404));
                    // An outage of the API says nothing about the log; the pod waits for us.
                    answered = matches!(&error, kube::Error::Api(status) if status.code <= 500 && status.code != 429)
                        || cluster.get_pod(&replica).await.is_ok();
                }
            }
            let nothing_left = refused || (finished && decoder.position == position);
            position = decoder.position;
            tracing::debug!(pod = name, ?now, finished, carried, failed = decoder.has_failed(), "a log response ended");
            let in_order = finished && decoder.has_caught_up();
            failures += 1;
            let pause = backoff(Duration::from_millis(200), Duration::from_secs(10), failures);
            if follow {
                let sound = in_order && !decoder.is_behind && (!decoder.has_failed() || decoder.has_runtime_error());
                // A slow watch makes us ask again when the container is gone. That casts no doubt on the stream before.
                followed_to_end = sound || (followed_to_end && nothing_left);
                // A stream usually ends because its container has, which the watch tells a moment later.
                let _ = timeout(pause.max(Duration::from_secs(finished.into())), wait_for_pod_end(&pods, &replica, &mut bell)).await;
                continue;
            }
            last_tries += u32::from(answered);
            if in_order && !decoder.has_failed() {
                break true;
            } else if (finished && (now == PodStage::Deleted || !decoder.has_failed())) || last_tries >= MAX_TRIES_AFTER_END {
                break followed_to_end;
            }
            sleep(pause).await;
        };
        if !whole {
            yield ReplicaOutput { gap_message: Some(LOST_END_GAP_MESSAGE), position: position.encode(), ..ReplicaOutput::default() };
        }
    }
}
