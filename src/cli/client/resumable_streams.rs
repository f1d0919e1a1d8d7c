//! Streams that outlast their connection: after a break they go on from the last cursor.

use std::time::Duration;

use futures::Stream;
use tonic::{Response, Status, Streaming};

use super::is_retryable;
use crate::{
    cli::{ApiClient, Result, output::print},
    domain::base::time::backoff,
    proto::{Event, StreamLogsRequest, StreamLogsResponse, WatchEventsRequest, WatchEventsResponse},
};

/// Whether a server has answered already. If so, we wait for it to come back; if not, the address may be wrong.
#[derive(Clone, Copy, PartialEq)]
pub enum ServerContact {
    Established,
    NotEstablished,
}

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

pub fn stream_logs(client: &ApiClient, request: StreamLogsRequest) -> impl Stream<Item = Result<StreamLogsResponse>> {
    let open = move |cursor: Option<String>| {
        let request = StreamLogsRequest { cursor: cursor.unwrap_or_else(|| request.cursor.clone()), ..request.clone() };
        async move { client.tasks().stream_logs(request).await }
    };
    reconnecting_stream(client, ServerContact::Established, open, |message| (&message.cursor, message.heartbeat))
}

/// Passes each of a task's events but the last to `each`, and returns the last.
pub async fn wait_for_task_end(client: &ApiClient, id: &str, each: impl FnMut(&Event)) -> Result<Event> {
    wait_for_event(client, id, |_| false, each).await
}

/// As `to_end`, but it stops sooner at an event that `is_awaited`.
pub async fn wait_for_event(
    client: &ApiClient,
    id: &str,
    is_awaited: impl Fn(&Event) -> bool,
    mut each: impl FnMut(&Event),
) -> Result<Event> {
    let request = WatchEventsRequest { task_id: id.to_owned(), ..WatchEventsRequest::default() };
    let mut messages = std::pin::pin!(watch_events(client, request, ServerContact::Established));
    while let Some(message) = futures::TryStreamExt::try_next(&mut messages).await? {
        match message.event {
            Some(event) if event.state().has_ended() || is_awaited(&event) => return Ok(event),
            event => event.iter().for_each(&mut each),
        }
    }
    Err(client
        .rpc_error(Status::data_loss(format!("the events of task {id} stop before its end; see `yard get {id}`"))))
}

/// `mark` gives a message's cursor and whether it is only a heartbeat, which is not passed on.
fn reconnecting_stream<M, F>(
    client: &ApiClient,
    mut contact: ServerContact,
    open: impl Fn(Option<String>) -> F,
    mark: impl Fn(&M) -> (&String, bool),
) -> impl Stream<Item = Result<M>>
where
    F: Future<Output = std::result::Result<Response<Streaming<M>>, Status>>,
{
    async_stream::try_stream! {
        let (mut cursor, mut failures) = (None, 0);
        'calls: loop {
            let status = match open(cursor.clone()).await.map(Response::into_inner) {
                Ok(mut messages) => {
                    contact = ServerContact::Established;
                    print::report_connection_state(true);
                    loop {
                        match messages.message().await {
                            Ok(Some(message)) => {
                                let (position, heartbeat) = mark(&message);
                                (cursor, failures) = (Some(position.clone()), 0);
                                if !heartbeat {
                                    yield message;
                                }
                            }
                            Ok(None) => break 'calls,
                            // A stream that a proxy cuts inside a message looks like this too, but only once.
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
