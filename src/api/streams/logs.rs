//! Implements StreamLogs: a task's stored output and, with `follow`, new output as it arrives.
//!
//! The output of all of a task's attempts and replicas forms one log, and a cursor is an offset into it. Every message
//! carries the offset of its end. For example, a client whose connection breaks after a message with the cursor 4096
//! asks any server for the log from 4096, and misses no byte and gets none twice.
//!
//! With `follow`, a stream that has caught up waits until the log grows or the task changes. The stream ends when the
//! task, or the requested attempt, has ended and all output has been sent.

use std::sync::Arc;

use futures::Stream;

use super::HeartbeatTimer;
use crate::{
    api::{
        Api,
        task_queries::{parse_attempt_number, parse_timestamp},
    },
    auth::{MAX_FRAME_BYTES, OutputAccount},
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            id::{TaskId, parse_cursor},
            text::check_single_line,
            time,
        },
        quoted,
        spec::replicas::canonical_name,
        tenancy::access::Permit,
    },
    proto::{StreamLogsRequest, StreamLogsResponse, Task},
    store::{DecodedLogChunk, LogFilter},
};

/// The maximum number of output bytes in one message. Together with its other fields, a message then fits one frame of
/// the transport.
const MAX_MESSAGE_BYTES: usize = MAX_FRAME_BYTES - 256;

/// Validates the request, finds where to start, and returns the stream of output and heartbeats.
pub async fn stream_logs(
    api: Arc<Api>,
    permit: Permit<TaskId>,
    output: OutputAccount,
    request: StreamLogsRequest,
) -> Result<impl Stream<Item = Result<StreamLogsResponse>> + use<>> {
    let requested_cursor = parse_cursor(&request.cursor).at_field("cursor")?;
    require(request.tail() >= 0, || "must not be negative".into()).at_field("tail")?;

    let end_cursor = parse_cursor(&request.end_cursor).at_field("end_cursor")?;
    require(end_cursor.is_none() || !request.follow, || "cannot be combined with `follow`".into())
        .at_field("end_cursor")?;
    let filter = LogFilter {
        since: parse_timestamp(request.since).at_field("since")?.map(|since| since.as_millisecond()),
        ..parse_log_filter(request.attempt, &request.replica)?
    };

    let mut log_appends = api.store.subscribe_to_log(&permit);
    let mut task_changes = api.store.subscribe_to_task(&permit);
    let task = api.store.get_task(&permit).await?;
    check_attempt_and_replica_exist(&task, &filter, request.follow)?;

    let log_end = api.store.log_end_offset(&permit).await?;
    let mut cursor = match (requested_cursor, request.tail) {
        (Some(cursor), _) if cursor > log_end => {
            return Err(Error::OutOfRange(format!(
                "cursor {cursor} is not in this task's log; start again without a cursor"
            )));
        }
        (Some(cursor), _) => cursor,
        (None, Some(lines)) => {
            api.store.log_tail_offset(&permit, &filter, lines, end_cursor.unwrap_or(i64::MAX)).await?
        }
        (None, None) => 0,
    };
    if let Some(since) = filter.since {
        cursor = cursor.max(api.store.log_offset_since(&permit, since).await?.unwrap_or(log_end));
    }

    Ok(async_stream::try_stream! {
        let mut heartbeat_timer = HeartbeatTimer::new(api.heartbeat_interval);
        // All output is stored before its attempt ends. So once the stream has seen the attempt's end, reading the log
        // again misses nothing.
        let mut is_complete = is_log_complete(&task, &filter);
        if (request.follow || end_cursor.is_some()) && requested_cursor.is_none() && request.tail.is_some() {
            // The client needs a cursor to reconnect with, because `tail` would select other lines at a reconnect.
            yield heartbeat_at(cursor);
        }

        // Without `follow`, a job that writes faster than its client reads must not keep the stream open.
        while request.follow || cursor < log_end.min(end_cursor.unwrap_or(i64::MAX)) {
            let mut chunks = api.store.read_log(&permit, &filter, cursor).await?;
            if let Some(end_cursor) = end_cursor {
                chunks.retain_mut(|chunk| chunk.cut_at(end_cursor));
            }
            if chunks.is_empty() {
                if is_complete || !request.follow {
                    break;
                }
                let mut task_changed = false;
                let notification = async {
                    tokio::select! {
                        () = log_appends.notified() => {}
                        () = task_changes.notified() => task_changed = true,
                    }
                };
                let heartbeat_due = heartbeat_timer.wait_or_heartbeat(notification).await;
                if heartbeat_due {
                    yield heartbeat_at(cursor);
                }
                if heartbeat_due || task_changed {
                    is_complete = is_log_complete(&api.store.get_task(&permit).await?, &filter);
                }
            }

            let _page_charge = output.charge(chunks.iter().map(|chunk| chunk.data.len()).sum());
            for DecodedLogChunk { data, attempt, replica, end_offset, is_gap, times } in chunks {
                let mut unsent_bytes = data.len();
                // A chunk is either real output or a notice that output is missing. A notice is too short to be split,
                // and each byte of real output has an offset, so the cursor of every part is valid.
                for (part, time) in split_into_messages(&data, request.timestamps.then_some(times.as_slice())) {
                    unsent_bytes -= part.len();
                    yield StreamLogsResponse {
                        data: part.to_vec(),
                        attempt,
                        replica: replica.clone(),
                        cursor: (end_offset - unsent_bytes as i64).to_string(),
                        gap: is_gap,
                        heartbeat: false,
                        time,
                    };
                    heartbeat_timer.reset();
                }
                cursor = end_offset;
            }
        }
    })
}

/// Checks a request's attempt and replica, and returns the filter that selects their output.
pub fn parse_log_filter(attempt: i32, replica: &str) -> Result<LogFilter> {
    check_single_line(replica, 63).at_field("replica")?;
    Ok(LogFilter {
        attempt: parse_attempt_number(attempt).at_field("attempt")?,
        replica: Some(canonical_name(replica)).filter(|replica| !replica.is_empty()),
        since: None,
    })
}

/// Splits a chunk's `data` into the parts that each fit a message. With the chunk's `times`, it also splits wherever
/// the time of writing changes, and gives each part's time.
fn split_into_messages<'a>(
    data: &'a [u8],
    times: Option<&[(usize, i64)]>,
) -> Vec<(&'a [u8], Option<prost_types::Timestamp>)> {
    let Some(times) = times else { return data.chunks(MAX_MESSAGE_BYTES).map(|part| (part, None)).collect() };
    let mut parts = Vec::new();
    let mut rest = data;
    for &(length, millis) in times {
        let (written_together, later) = rest.split_at(length.min(rest.len()));
        let time = jiff::Timestamp::from_millisecond(millis).ok().map(time::to_proto);
        parts.extend(written_together.chunks(MAX_MESSAGE_BYTES).map(|part| (part, time)));
        rest = later;
    }
    parts
}

fn heartbeat_at(cursor: i64) -> StreamLogsResponse {
    StreamLogsResponse { cursor: cursor.to_string(), heartbeat: true, ..Default::default() }
}

/// Returns whether no more output can come that matches `filter`.
fn is_log_complete(task: &Task, filter: &LogFilter) -> bool {
    task.state().has_ended()
        || filter.attempt.is_some_and(|attempt| attempt <= task.attempt_number() && !task.is_live_attempt(attempt))
}

/// Refuses an attempt or a replica that does not exist, because an empty log would hide the typing mistake. With
/// `follow`, the attempt may be one that has not started yet.
fn check_attempt_and_replica_exist(task: &Task, filter: &LogFilter, follow: bool) -> Result<()> {
    let attempt_count = task.attempt_number();
    let may_start_later = follow && !task.state().has_ended();
    if let Some(attempt) = filter.attempt.filter(|attempt| *attempt > attempt_count && !may_start_later) {
        return Err(Error::NotFound(format!("task {} has no attempt {attempt}; it has had {attempt_count}", task.id)));
    }
    match (&filter.replica, task.attempts.last()) {
        (Some(name), Some(latest)) if !latest.replicas.iter().any(|replica| replica.name == *name) => {
            let names: Vec<_> = latest.replicas.iter().take(8).map(|replica| replica.name.as_str()).collect();
            Err(Error::NotFound(format!(
                "task {} has no replica {}; it has {}",
                task.id,
                quoted(name),
                names.join(", ")
            )))
        }
        _ => Ok(()),
    }
}
