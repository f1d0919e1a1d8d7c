//! StreamLogs.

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
        },
        quoted,
        spec::{check_single_line, replicas::canonical_name},
        tenancy::access::Permit,
    },
    proto::{StreamLogsRequest, StreamLogsResponse, Task},
    store::{DecodedLogChunk, LogFilter},
};

/// The most output in one message. With its other fields, a message then fits one frame of the transport.
const MAX_MESSAGE_BYTES: usize = MAX_FRAME_BYTES - 256;

pub async fn stream_logs(
    api: Arc<Api>,
    permit: Permit<TaskId>,
    output: OutputAccount,
    request: StreamLogsRequest,
) -> Result<impl Stream<Item = Result<StreamLogsResponse>> + use<>> {
    let given = parse_cursor(&request.cursor).at_field("cursor")?;
    require(request.tail() >= 0, || "must not be negative".into()).at_field("tail")?;

    check_single_line(&request.replica, 63).at_field("replica")?;
    let filter = LogFilter {
        attempt: parse_attempt_number(request.attempt).at_field("attempt")?,
        replica: Some(canonical_name(&request.replica)).filter(|replica| !replica.is_empty()),
        since: parse_timestamp(request.since).at_field("since")?.map(|since| since.as_millisecond()),
    };

    let (mut grown, mut changed) = (api.store.subscribe_to_log(&permit), api.store.subscribe_to_task(&permit));
    let task = api.store.get_task(&permit).await?;
    check_attempt_and_replica_exist(&task, &filter, request.follow)?;

    let end = api.store.log_end_offset(&permit).await?;
    let mut cursor = match (given, request.tail) {
        (Some(cursor), _) if cursor > end => {
            return Err(Error::OutOfRange(format!(
                "cursor {cursor} is not in this task's log; start again without one"
            )));
        }
        (Some(cursor), _) => cursor,
        (None, Some(lines)) => api.store.log_tail_offset(&permit, &filter, lines).await?,
        (None, None) => 0,
    };
    if let Some(since) = filter.since {
        cursor = cursor.max(api.store.log_offset_since(&permit, since).await?.unwrap_or(end));
    }

    Ok(async_stream::try_stream! {
        let mut pulse = HeartbeatTimer::new(api.heartbeat_interval);
        let heartbeat = |cursor: i64| StreamLogsResponse { cursor: cursor.to_string(), heartbeat: true, ..Default::default() };
        // A log is whole before its attempt ends. So what is read after seeing that end is all there is.
        let mut whole = is_log_complete(&task, &filter);
        if request.follow && given.is_none() && request.tail.is_some() {
            // Gives the client a cursor to come back with; by then the tail would be another.
            yield heartbeat(cursor);
        }
        // Without `follow`, a job that writes faster than its client reads must not keep the stream open.
        while request.follow || cursor < end {
            let chunks = api.store.read_log(&permit, &filter, cursor).await?;
            if chunks.is_empty() {
                if whole || !request.follow {
                    break;
                }
                let mut task_changed = false;
                let news = async { tokio::select! { () = grown.notified() => {}, () = changed.notified() => task_changed = true } };
                let heartbeat_due = pulse.wait_or_heartbeat(news).await;
                if heartbeat_due {
                    yield heartbeat(cursor);
                }
                if heartbeat_due || task_changed {
                    whole = is_log_complete(&api.store.get_task(&permit).await?, &filter);
                }
            }
            let _page_charge = output.charge(chunks.iter().map(|chunk| chunk.data.len()).sum());
            for DecodedLogChunk { data, attempt, replica, end_offset: end, is_gap: gap } in chunks {
                let mut unsent = data.len();
                // The note of a gap is short, so only output is ever split, and each byte of output has a cursor.
                for part in data.chunks(MAX_MESSAGE_BYTES) {
                    unsent -= part.len();
                    let cursor = (end - unsent as i64).to_string();
                    let replica = replica.clone();
                    yield StreamLogsResponse { data: part.to_vec(), attempt, replica, cursor, gap, heartbeat: false };
                    pulse.reset();
                }
                cursor = end;
            }
        }
    })
}

fn is_log_complete(task: &Task, filter: &LogFilter) -> bool {
    task.state().has_ended()
        || filter.attempt.is_some_and(|attempt| attempt <= task.attempt_number() && !task.is_live_attempt(attempt))
}

/// An empty log would hide a mistyped attempt or replica.
fn check_attempt_and_replica_exist(task: &Task, filter: &LogFilter, follow: bool) -> Result<()> {
    let (attempts, may_come) = (task.attempt_number(), follow && !task.state().has_ended());
    if let Some(attempt) = filter.attempt.filter(|attempt| *attempt > attempts && !may_come) {
        return Err(Error::NotFound(format!("task {} has no attempt {attempt}; it has had {attempts}", task.id)));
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
