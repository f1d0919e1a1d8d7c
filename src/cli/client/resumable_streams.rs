//! Keeps event, log and audit streams going across lost connections, by reopening each stream at its last cursor.
//!
//! Each message of a stream carries a cursor, which tells the server where to continue after that message.

use std::time::Duration;

use futures::Stream;
use tonic::{Response, Status, Streaming};

use super::is_retryable;
use crate::{
    cli::{ApiClient, Result, output::print},
    domain::base::time::backoff,
    proto::{
        Event, StreamLogsRequest, StreamLogsResponse, WatchAuditRecordsRequest, WatchAuditRecordsResponse,
        WatchEventsRequest, WatchEventsResponse,
    },
};

/// Whether the server has already answered a call of this command, which decides what a stream does when it fails.
#[derive(Clone, Copy, PartialEq)]
pub enum ServerContact {
    /// The server has answered, so the stream waits for the server to come back.
    Established,
    /// The server has not answered yet. The address may be wrong, so the stream fails at once.
    NotEstablished,
}

/// Streams events, and reconnects when the connection breaks.
pub fn watch_events(
    client: &ApiClient,
    request: WatchEventsRequest,
    contact: ServerContact,
) -> impl Stream<Item = Result<WatchEventsResponse>> {
    let open = move |cursor: Option<String>| {
        let request =
            WatchEventsRequest { cursor: cursor.unwrap_or_else(|| request.cursor.clone()), ..request.clone() };
        async move { client.tasks().watch_events(request).await }
    };
    reconnecting_stream(client, contact, open, |message| (&message.cursor, message.heartbeat))
}

/// Streams a task's log, and reconnects when the connection breaks. The caller must have reached the server before.
pub fn stream_logs(client: &ApiClient, request: StreamLogsRequest) -> impl Stream<Item = Result<StreamLogsResponse>> {
    let open = move |cursor: Option<String>| {
        let request = StreamLogsRequest { cursor: cursor.unwrap_or_else(|| request.cursor.clone()), ..request.clone() };
        async move { client.tasks().stream_logs(request).await }
    };
    reconnecting_stream(client, ServerContact::Established, open, |message| (&message.cursor, message.heartbeat))
}

/// Streams the audit log, and reconnects when the connection breaks.
pub fn watch_audit_records(
    client: &ApiClient,
    request: WatchAuditRecordsRequest,
) -> impl Stream<Item = Result<WatchAuditRecordsResponse>> {
    let open = move |cursor: Option<String>| {
        let request =
            WatchAuditRecordsRequest { cursor: cursor.unwrap_or_else(|| request.cursor.clone()), ..request.clone() };
        async move { client.acl().watch_audit_records(request).await }
    };
    reconnecting_stream(client, ServerContact::NotEstablished, open, |message| (&message.cursor, message.heartbeat))
}

/// Waits for a task to end and returns its final event. Each earlier event is passed to `on_event`.
pub async fn wait_for_task_end(client: &ApiClient, id: &str, on_event: impl FnMut(&Event)) -> Result<Event> {
    wait_for_event(client, id, |_| false, on_event).await
}

/// Returns a task's first event that matches `is_awaited` or ends the task. Each earlier event is passed to `on_event`.
pub async fn wait_for_event(
    client: &ApiClient,
    id: &str,
    is_awaited: impl Fn(&Event) -> bool,
    mut on_event: impl FnMut(&Event),
) -> Result<Event> {
    let request = WatchEventsRequest { task_id: id.to_owned(), ..WatchEventsRequest::default() };
    let mut messages = std::pin::pin!(watch_events(client, request, ServerContact::Established));
    while let Some(message) = futures::TryStreamExt::try_next(&mut messages).await? {
        match message.event {
            Some(event) if event.state().has_ended() || is_awaited(&event) => return Ok(event),
            event => event.iter().for_each(&mut on_event),
        }
    }

    let status = Status::data_loss(format!("the events of task {id} stop before the task's end; see `yard get {id}`"));
    Err(client.rpc_error(status))
}

/// Yields the messages of the stream that `open` starts. After a retryable failure, `open` is called again with the
/// last message's cursor.
///
/// `cursor_and_heartbeat` returns a message's cursor and whether the message is only a heartbeat, which is not yielded.
fn reconnecting_stream<M, F>(
    client: &ApiClient,
    mut contact: ServerContact,
    open: impl Fn(Option<String>) -> F,
    cursor_and_heartbeat: impl Fn(&M) -> (&String, bool),
) -> impl Stream<Item = Result<M>>
where
    F: Future<Output = std::result::Result<Response<Streaming<M>>, Status>>,
{
    async_stream::try_stream! {
        let mut cursor = None;
        let mut failures = 0;
        'calls: loop {
            let status = match open(cursor.clone()).await.map(Response::into_inner) {
                Ok(mut messages) => {
                    contact = ServerContact::Established;
                    print::report_connection_state(true);
                    loop {
                        match messages.message().await {
                            Ok(Some(message)) => {
                                let (message_cursor, is_heartbeat) = cursor_and_heartbeat(&message);
                                cursor = Some(message_cursor.clone());
                                failures = 0;
                                if !is_heartbeat {
                                    yield message;
                                }
                            }
                            Ok(None) => break 'calls,
                            // INTERNAL can mean a fault in the server, or that a proxy cut the stream in mid-message. A
                            // cut does not repeat, so the stream is reopened once.
                            Err(status) if status.code() == tonic::Code::Internal && failures == 0 => {
                                break Status::unavailable(status.message());
                            }
                            Err(status) => break status,
                        }
                    }
                }
                Err(status) => status,
            };

            if contact == ServerContact::NotEstablished || !is_retryable(&status) {
                Err(client.rpc_error(status))?;
            }
            print::report_connection_state(false);
            failures += 1;
            tokio::time::sleep(backoff(Duration::from_millis(100), Duration::from_secs(3), failures)).await;
        }
    }
}
