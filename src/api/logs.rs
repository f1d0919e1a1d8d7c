//! StreamLogs.

use std::sync::Arc;

use futures::Stream;

use super::{
    Api,
    reads::{attempt_number, moment},
    streams::Pulse,
};
use crate::{
    auth::{MAX_FRAME_BYTES, OutputAccount},
    domain::{
        Error, Result,
        access::Permit,
        error::{AtField, require},
        id::{TaskId, position},
        quoted,
        spec::{check_line, replicas::canonical},
    },
    proto::{StreamLogsRequest, StreamLogsResponse, Task},
    store::{Chunk, LogFilter},
};

/// The most output in one message. With its other fields, a message then fits one frame of the transport.
const MAX_MESSAGE_BYTES: usize = MAX_FRAME_BYTES - 256;

pub async fn stream(
    api: Arc<Api>,
    permit: Permit<TaskId>,
    output: OutputAccount,
    request: StreamLogsRequest,
) -> Result<impl Stream<Item = Result<StreamLogsResponse>> + use<>> {
    let given = position(&request.cursor).at("cursor")?;
    require(request.tail() >= 0, || "must not be negative".into()).at("tail")?;

    check_line(&request.replica, 63).at("replica")?;
    let filter = LogFilter {
        attempt: attempt_number(request.attempt).at("attempt")?,
        replica: Some(canonical(&request.replica)).filter(|replica| !replica.is_empty()),
        since: moment(request.since).at("since")?.map(|since| since.as_millisecond()),
    };

    let (mut grown, mut changed) = (api.store.listen_to_log(&permit), api.store.listen_to_task(&permit));
    let task = api.store.task(&permit).await?;
    check_exists(&task, &filter, request.follow)?;

    let end = api.store.log_end(&permit).await?;
    let mut cursor = match (given, request.tail) {
        (Some(cursor), _) if cursor > end => {
            return Err(Error::OutOfRange(format!(
                "cursor {cursor} is not in this task's log; start again without one"
            )));
        }
        (Some(cursor), _) => cursor,
        (None, Some(lines)) => api.store.log_tail(&permit, &filter, lines).await?,
        (None, None) => 0,
    };
    if let Some(since) = filter.since {
        cursor = cursor.max(api.store.log_since(&permit, since).await?.unwrap_or(end));
    }

    Ok(async_stream::try_stream! {
        let mut pulse = Pulse::new(api.heartbeat);
        let heartbeat = |cursor: i64| StreamLogsResponse { cursor: cursor.to_string(), heartbeat: true, ..Default::default() };
        // A log is whole before its attempt ends. So what is read after seeing that end is all there is.
        let mut whole = is_whole(&task, &filter);
        if request.follow && given.is_none() && request.tail.is_some() {
            // Gives the client a cursor to come back with; by then the tail would be another.
            yield heartbeat(cursor);
        }
        // Without `follow`, a job that writes faster than its client reads must not keep the stream open.
        while request.follow || cursor < end {
            let chunks = api.store.log(&permit, &filter, cursor).await?;
            if chunks.is_empty() {
                if whole || !request.follow {
                    break;
                }
                let mut task_changed = false;
                let news = async { tokio::select! { () = grown.rung() => {}, () = changed.rung() => task_changed = true } };
                let heartbeat_due = pulse.wait(news).await;
                if heartbeat_due {
                    yield heartbeat(cursor);
                }
                if heartbeat_due || task_changed {
                    whole = is_whole(&api.store.task(&permit).await?, &filter);
                }
            }
            let _page_charge = output.charge(chunks.iter().map(|chunk| chunk.data.len()).sum());
            for Chunk { data, attempt, replica, end, gap } in chunks {
                let mut unsent = data.len();
                // The note of a gap is short, so only output is ever split, and each byte of output has a cursor.
                for part in data.chunks(MAX_MESSAGE_BYTES) {
                    unsent -= part.len();
                    let cursor = (end - unsent as i64).to_string();
                    let replica = replica.clone();
                    yield StreamLogsResponse { data: part.to_vec(), attempt, replica, cursor, gap, heartbeat: false };
                    pulse.sent();
                }
                cursor = end;
            }
        }
    })
}

fn is_whole(task: &Task, filter: &LogFilter) -> bool {
    task.state().has_ended()
        || filter.attempt.is_some_and(|attempt| attempt <= task.attempt_number() && !task.runs(attempt))
}

/// An empty log would hide a mistyped attempt or replica.
fn check_exists(task: &Task, filter: &LogFilter, follow: bool) -> Result<()> {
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
