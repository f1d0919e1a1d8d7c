//! Tests the streaming RPCs from a client's side: WatchEvents, WatchReadiness, StreamLogs and Tunnel.

use marshalyard::proto::*;
use serde_json::json;
use tonic::{Code, Streaming};
use tonic_types::StatusExt;

use crate::{site::Site, support::*};

async fn open_events(client: &Client, request: WatchEventsRequest) -> Streaming<WatchEventsResponse> {
    client.tasks().watch_events(request).await.unwrap().into_inner()
}

async fn open_readiness(client: &Client, id: &str) -> Streaming<WatchReadinessResponse> {
    client.tasks().watch_readiness(WatchReadinessRequest { task_id: id.into() }).await.unwrap().into_inner()
}

#[tokio::test]
async fn idle_streams_carry_heartbeats() {
    let (_site, client) =
        Site::started_with(json!({"grpc": {"heartbeat": "50ms"}, "local": {"max_replicas": 1}})).await;

    // The first job takes the only slot, so nothing happens to the second job.
    client.submit(script_spec("sleep 300")).await;
    let id = client.submit(script_spec("true")).await;

    let mut events = open_events(&client, WatchEventsRequest { task_id: id.clone(), ..Default::default() }).await;
    let queued = next_message(&mut events).await.unwrap().unwrap();
    let heartbeat = next_message(&mut events).await.unwrap().unwrap();
    assert_eq!(heartbeat, WatchEventsResponse { event: None, cursor: queued.cursor, heartbeat: true });

    let mut ready = open_readiness(&client, &id).await;
    let status = next_message(&mut ready).await.unwrap().unwrap();
    let heartbeat = next_message(&mut ready).await.unwrap().unwrap();
    assert_eq!(heartbeat, WatchReadinessResponse { heartbeat: true, ..status });

    let log = client.tasks().stream_logs(StreamLogsRequest { task_id: id, follow: true, ..Default::default() }).await;
    let heartbeat = next_message(&mut log.unwrap().into_inner()).await.unwrap().unwrap();
    assert!(heartbeat.heartbeat && heartbeat.data.is_empty());
}

#[tokio::test]
async fn a_watch_resumed_after_a_crash_has_no_gap_and_no_repeat() {
    let (mut site, client) = Site::started().await;
    let mut stream = open_events(&client, WatchEventsRequest::default()).await;
    let mut ids = Vec::new();
    for _ in 0..30 {
        ids.push(client.submit(script_spec("echo $YARD_ATTEMPT")).await);
    }

    site.server.crash().await;
    let mut before_crash = Vec::new();
    while let Ok(Some(message)) = next_message(&mut stream).await {
        before_crash.push(message);
    }

    let client = site.server.start().await;
    let mut stream = open_events(
        &client,
        WatchEventsRequest { cursor: before_crash.last().unwrap().cursor.clone(), ..Default::default() },
    )
    .await;
    let mut events: Vec<_> = before_crash.into_iter().filter_map(|message| message.event).collect();
    while events.iter().filter(|event| event.state().has_ended()).count() < ids.len() {
        events.extend(next_message(&mut stream).await.unwrap().unwrap().event);
    }

    assert!(events.len() > 256, "the replay must take more than one page");
    assert_eq!(events, client.events("").await);
    for id in ids {
        assert_eq!(client.log(&id).await, "1\n");
    }
}

#[tokio::test]
async fn a_reader_that_never_reads_holds_up_nobody_and_misses_nothing() {
    let (site, client) = Site::started().await;
    let id = client.submit(script_spec("head -c 30000000 /dev/zero")).await;
    let request = StreamLogsRequest { task_id: id.clone(), follow: true, ..Default::default() };
    let stalled = Client::new(&site.server.address, &site.server.token()).tasks().stream_logs(request.clone()).await;

    assert_eq!(client.log_bytes(request).await.len(), 30_000_000);
    assert_eq!(client.run_and_get_log(script_spec("echo another")).await, "another\n");

    let messages = collect_stream(stalled).await.unwrap();
    assert_eq!(messages.iter().map(|message| message.data.len()).sum::<usize>(), 30_000_000);
}

#[tokio::test]
async fn a_watch_can_skip_history_and_ends_at_once_after_a_tasks_last_event() {
    let (_site, client) = Site::started().await;
    let old = client.submit(script_spec("true")).await;
    client.wait_for_state(&old, TaskState::Succeeded).await;

    let mut stream = open_events(&client, WatchEventsRequest { skip_history: true, ..Default::default() }).await;
    let first_message = next_message(&mut stream).await.unwrap().unwrap();
    let new = client.submit(script_spec("true")).await;
    assert_eq!(next_message(&mut stream).await.unwrap().unwrap().event.unwrap().task_id, new);

    let old_events_after = async |cursor: &str| {
        let request = WatchEventsRequest { task_id: old.clone(), cursor: cursor.into(), ..Default::default() };
        collect_stream(client.tasks().watch_events(request).await).await
    };
    assert_eq!(old_events_after(&first_message.cursor).await.unwrap(), []);
    assert_eq!(old_events_after("999999").await.unwrap_err().code(), Code::OutOfRange);
    assert_eq!(old_events_after("yesterday").await.unwrap_err().code(), Code::InvalidArgument);
}

#[tokio::test]
async fn readiness_reports_progress_and_tells_a_late_caller_at_once() {
    let (_site, client) = Site::started_with(json!({"local": {"max_replicas": 1}})).await;
    let blocker = client.submit(script_spec("sleep 300")).await;
    let id = client.submit(script_spec("sleep 300")).await;

    let mut early = open_readiness(&client, &id).await;
    let first = next_message(&mut early).await.unwrap().unwrap();
    assert_eq!((first.ready, first.state(), first.reason()), (false, TaskState::Queued, Reason::AwaitingCapacity));

    client.kill(&blocker).await;
    let rest = collect_stream(Ok(early.into())).await.unwrap();
    assert_eq!(rest.iter().position(|status| status.ready), Some(rest.len() - 1));

    let late = collect_stream(Ok(open_readiness(&client, &id).await.into())).await.unwrap();
    assert_eq!(late, rest[rest.len() - 1..]);
}

#[tokio::test]
async fn a_task_that_dies_before_it_is_ready_gives_its_reason() {
    let (_site, client) = Site::started().await;
    let id = client.submit(json!({"command": ["no-such-program"]})).await;
    for _early_and_late in 0..2 {
        let status = collect_stream(Ok(open_readiness(&client, &id).await.into())).await.unwrap_err();
        assert_eq!(status.code(), Code::FailedPrecondition);
        assert_eq!(status.get_details_error_info().unwrap().reason, "REASON_COMMAND_NOT_STARTED");
        assert_contains(status.message(), "no-such-program");
        client.wait_for_state(&id, TaskState::Failed).await;
    }
}

#[tokio::test]
async fn a_log_is_streamed_by_tail_time_and_cursor() {
    let (site, client) = Site::started().await;
    let id = client.submit(script_spec(&format!("printf 'a\\nb\\n'; {WAIT_FOR_GATE}; printf 'c\\nd\\n'"))).await;
    client.wait_for_log_text(&id, "b").await;
    let whole_log = StreamLogsRequest { task_id: id.clone(), ..Default::default() };
    let cursor =
        collect_stream(client.tasks().stream_logs(whole_log.clone()).await).await.unwrap().pop().unwrap().cursor;
    let following =
        client.tasks().stream_logs(StreamLogsRequest { tail: Some(1), follow: true, ..whole_log.clone() }).await;
    let since = Some(std::time::SystemTime::now().into());
    site.open_gate(&client.get(&id).await).await;

    let messages = collect_stream(following).await.unwrap();
    assert_eq!(messages.into_iter().flat_map(|message| message.data).collect::<Vec<_>>(), b"b\nc\nd\n");
    assert_eq!(client.log_bytes(StreamLogsRequest { since, ..whole_log.clone() }).await, b"c\nd\n");
    assert_eq!(client.log_bytes(StreamLogsRequest { cursor, tail: Some(1), ..whole_log.clone() }).await, b"c\nd\n");

    for (request, code) in [
        (StreamLogsRequest { attempt: 2, ..whole_log.clone() }, Code::NotFound),
        (StreamLogsRequest { replica: "main-1".into(), ..whole_log.clone() }, Code::NotFound),
        (StreamLogsRequest { tail: Some(-1), ..whole_log.clone() }, Code::InvalidArgument),
        (StreamLogsRequest { cursor: "99".into(), ..whole_log.clone() }, Code::OutOfRange),
    ] {
        assert_eq!(client.tasks().stream_logs(request).await.unwrap_err().code(), code);
    }
}

#[tokio::test]
async fn a_log_past_the_limit_keeps_its_first_and_last_lines() {
    let (_site, client) = Site::started_with(json!({"limits": {"log_size_per_task": "1Mi"}})).await;
    let log = client.run_and_get_log(script_spec("seq 1000000")).await;
    assert!(log.starts_with("1\n2\n") && log.ends_with("\n1000000\n") && log.len() < 2 << 20);
    assert_eq!(log.matches("of output were dropped here").count(), 1);
}

#[tokio::test]
async fn a_user_has_a_limited_number_of_streams() {
    let (_site, client) = Site::started_with(json!({"limits": {"streams_per_user": 1}})).await;
    let open = async || client.tasks().watch_events(WatchEventsRequest::default()).await;
    let first = open().await.unwrap();
    assert_eq!(open().await.unwrap_err().code(), Code::ResourceExhausted);

    drop(first);
    wait_until("the slot to be free", async || open().await.is_ok()).await;
}

#[tokio::test]
async fn a_port_that_has_finished_sending_still_gets_its_input_and_steady_output_does_not_outlast_the_job() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let (_site, client) = Site::started().await;
    let id = client.wait_for_state(&client.submit(script_spec("sleep 300")).await, TaskState::Running).await.id;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let open_request = json!({"taskId": id, "port": listener.local_addr().unwrap().port()});

    // The job's side closes its output first, and must still receive `hi` (`aGk=` in base64).
    let (sender, requests) = futures::channel::mpsc::unbounded();
    sender.unbounded_send(open_request.clone()).unwrap();
    let mut tunnel = client.open_stream_with_requests("Tunnel", requests).await.unwrap();
    let mut socket = listener.accept().await.unwrap().0;
    let mut received = String::new();
    socket.shutdown().await.unwrap();
    while next_message(&mut tunnel).await.unwrap().unwrap()["finished"] != true {}
    sender.unbounded_send(json!({"data": "aGk="})).unwrap();
    drop(sender);
    with_timeout("the input", socket.read_to_string(&mut received)).await.unwrap();
    assert_eq!((received.as_str(), next_message(&mut tunnel).await.unwrap()), ("hi", None));

    // A tunnel ends with its job, even while the port keeps sending.
    let mut tunnel = client.open_stream("Tunnel", open_request).await.unwrap();
    let mut socket = listener.accept().await.unwrap().0;
    tokio::spawn(async move { while socket.write_all(&[0; 4096]).await.is_ok() {} });
    client.kill(&id).await;
    let final_status = async {
        loop {
            if let Err(status) = next_message(&mut tunnel).await {
                break status;
            }
        }
    };
    assert_contains(with_timeout("the tunnel to end", final_status).await.message(), "its replica has stopped");
}
