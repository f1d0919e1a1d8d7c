//! Reads the log that the kubelet keeps of a pod, through broken connections and rotation.
//!
//! A task's pod has a spool, from which its output is read instead. This log serves for a pod that has none: a helper
//! that reads a task's folders, and a pod that an earlier release defined and that still runs.

mod lines;

use std::{pin::pin, sync::Arc, time::Duration};

use futures::{AsyncReadExt, Stream};
use jiff::Timestamp;
use kube::api::LogParams;
use tokio::time::{sleep, timeout};

use self::lines::{Decoder, Position, ROTATED};
use super::{api::Cluster, errors::describe, pod::CONTAINER, pods::Pods, sighting};
use crate::{
    bell::Bell,
    domain::{id::AttemptId, time::backoff},
    launcher::{Handle, Output},
};

const READ_BYTES: usize = 64 << 10;
/// A stream that has carried less is not in the midst of a file that has been rotated away.
const LITTLE: usize = 1 << 20;
/// The longest stamp: with nanoseconds and a zone's offset.
const STAMP_BYTES: i64 = 35;
/// How often a node may fail to give the log of an ended container.
const LAST_TRIES: u32 = 5;
const LOST: &str = "the end of this log may be missing: the node no longer had it";

#[derive(Debug, Clone, Copy, PartialEq)]
enum Stage {
    Running,
    Ended,
    /// Ended and deleted. The node drops the log at once, and only a stream that is already open gets the rest.
    Deleted,
    Gone,
}

/// `None` while the API is out of reach.
async fn stage(pods: &Pods, replica: &Handle) -> Option<Stage> {
    Some(match pods.get(replica, false).await.ok()? {
        None => Stage::Gone,
        Some(known) if !sighting::has_ended(&known.pod) => Stage::Running,
        Some(known) if sighting::is_deleted(&known.pod) => Stage::Deleted,
        Some(_) => Stage::Ended,
    })
}

async fn end(pods: &Pods, replica: &Handle, bell: &mut Bell<AttemptId>) -> Stage {
    loop {
        match stage(pods, replica).await {
            Some(Stage::Running) => bell.rung().await,
            Some(ended) => return ended,
            None => sleep(Duration::from_secs(1)).await,
        }
    }
}

/// Whether the newest file of the log reaches back to `time`. If so, there has been no rotation since.
async fn still_has(cluster: &Cluster, replica: &Handle, time: Timestamp) -> bool {
    first_stamp(cluster, replica, None).await.is_some_and(|first| first <= time)
}

/// When the first line was written: of the newest file, or of so many last lines.
pub async fn first_stamp(cluster: &Cluster, replica: &Handle, tail_lines: Option<i64>) -> Option<Timestamp> {
    let first = LogParams {
        container: Some(CONTAINER.into()),
        timestamps: true,
        tail_lines,
        limit_bytes: Some(STAMP_BYTES),
        ..LogParams::default()
    };
    let mut head = Vec::new();
    let read = async {
        let response = cluster.pods(&replica.namespace).log_stream(&replica.object_name(), &first).await?;
        pin!(response).read_to_end(&mut head).await.map_err(kube::Error::ReadEvents)
    };
    // With no answer there is no stamp, and so no assurance.
    let _ = cluster.call(read).await;
    String::from_utf8_lossy(&head).split(' ').next().and_then(|stamp| stamp.parse().ok())
}

pub fn collect(
    cluster: Cluster,
    pods: Arc<Pods>,
    replica: Handle,
    mut position: Position,
    mut bell: Bell<AttemptId>,
) -> impl Stream<Item = Output> + Send {
    async_stream::stream! {
        let (api, name) = (cluster.pods(&replica.namespace), replica.object_name());
        let mut buffer = vec![0; READ_BYTES];
        // Whether the last stream that followed the container was in order up to its own end.
        let mut followed_to_end = false;
        let (mut failures, mut last_tries) = (0, 0);
        let whole = loop {
            let now = stage(&pods, &replica).await.unwrap_or(Stage::Running);
            if now == Stage::Gone {
                break followed_to_end;
            }
            let follow = now == Stage::Running;
            let options = LogParams {
                container: Some(CONTAINER.into()),
                follow,
                since_time: position.since(),
                timestamps: true,
                ..LogParams::default()
            };
            let mut decoder = Decoder::new(position, Timestamp::now());
            let (mut answered, mut finished, mut refused, mut carried) = (true, false, false, 0);
            match cluster.call(api.log_stream(&name, &options)).await {
                Ok(response) => {
                    let (mut response, mut ended) = (pin!(response), pin!(end(&pods, &replica, &mut bell)));
                    let mut running = follow;
                    loop {
                        // A connection that was dropped without a word looks like a silent job.
                        let patience = if running { cluster.watch_timeout * 5 } else { cluster.request_timeout };
                        let read = tokio::select! {
                            read = timeout(patience, response.read(&mut buffer)) => read,
                            stage = &mut ended, if running => {
                                running = false;
                                // The kubelet takes up to a second to end the stream. A new read is quicker.
                                if stage == Stage::Ended && carried < LITTLE { break } else { continue }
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
                            let output = decoder.feed(&mut bytes, Timestamp::now());
                            if output.gap.is_some() || !output.text.data().is_empty() {
                                failures = 0;
                                yield output;
                            }
                            // A response that does not follow stays in one file.
                            if let Some(before) = decoder.leap.take().filter(|_| follow)
                                && !still_has(&cluster, &replica, before).await
                            {
                                let position = decoder.position.encode();
                                yield Output { gap: Some(ROTATED), position, ..Output::default() };
                            }
                        }
                    }
                }
                Err(error) => {
                    tracing::debug!(pod = name, error = describe(&error), "cannot read a log");
                    refused = matches!(&error, kube::Error::Api(status) if matches!(status.code, 400 | 404));
                    // An outage of the API says nothing about the log; the pod waits for us.
                    answered = matches!(&error, kube::Error::Api(status) if status.code <= 500 && status.code != 429)
                        || cluster.get(&replica).await.is_ok();
                }
            }
            let nothing_left = refused || (finished && decoder.position == position);
            position = decoder.position;
            tracing::debug!(pod = name, ?now, finished, carried, failed = decoder.has_failed(), "a log response ended");
            let in_order = finished && decoder.has_caught_up();
            failures += 1;
            let pause = backoff(Duration::from_millis(200), Duration::from_secs(10), failures);
            if follow {
                let sound = in_order && !decoder.is_behind && (!decoder.has_failed() || decoder.lost_its_container());
                // A slow watch makes us ask again when the container is gone. That casts no doubt on the stream before.
                followed_to_end = sound || (followed_to_end && nothing_left);
                // A stream usually ends because its container has, which the watch tells a moment later.
                let _ = timeout(pause.max(Duration::from_secs(finished.into())), end(&pods, &replica, &mut bell)).await;
                continue;
            }
            last_tries += u32::from(answered);
            if in_order && !decoder.has_failed() {
                break true;
            } else if (finished && (now == Stage::Deleted || !decoder.has_failed())) || last_tries >= LAST_TRIES {
                break followed_to_end;
            }
            sleep(pause).await;
        };
        if !whole {
            yield Output { gap: Some(LOST), position: position.encode(), ..Output::default() };
        }
    }
}
