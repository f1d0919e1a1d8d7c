//! WatchEvents, WatchReadiness and StreamLogs, as clients meet them.

use marshalyard::proto::*;
use serde_json::json;
use tonic::{Code, Streaming};
use tonic_types::StatusExt;

use crate::{site::Site, support::*};

async fn watch(client: &Client, request: WatchEventsRequest) -> Streaming<WatchEventsResponse> {
    client.tasks().watch_events(request).await.unwrap().into_inner()
}

async fn readiness(client: &Client, id: &str) -> Streaming<WatchReadinessResponse> {
    client.tasks().watch_readiness(WatchReadinessRequest { task_id: id.into() }).await.unwrap().into_inner()
}

#[tokio::test]
async fn s4_idle_streams_carry_heartbeats() {
    let (_site, client) =
        Site::started_with(json!({"grpc": {"heartbeat": "50ms"}, "local": {"max_replicas": 1}})).await;
    client.submit(script_spec("sleep 300")).await;
    let id = client.submit(script_spec("true")).await;

    let mut events = watch(&client, WatchEventsRequest { task_id: id.clone(), ..Default::default() }).await;
    let (queued, beat) =
        (next_message(&mut events).await.unwrap().unwrap(), next_message(&mut events).await.unwrap().unwrap());
    assert_eq!(beat, WatchEventsResponse { event: None, cursor: queued.cursor, heartbeat: true });

    let mut ready = readiness(&client, &id).await;
    let (status, beat) =
        (next_message(&mut ready).await.unwrap().unwrap(), next_message(&mut ready).await.unwrap().unwrap());
    assert_eq!(beat, WatchReadinessResponse { heartbeat: true, ..status });

    let log = client.tasks().stream_logs(StreamLogsRequest { task_id: id, follow: true, ..Default::default() }).await;
    let beat = next_message(&mut log.unwrap().into_inner()).await.unwrap().unwrap();
    assert!(beat.heartbeat && beat.data.is_empty());
}

#[tokio::test]
async fn s4_a_watch_resumed_after_a_crash_has_no_gap_and_no_repeat() {
    let (mut site, client) = Site::started().await;
    let mut stream = watch(&client, WatchEventsRequest::default()).await;
    let mut ids = Vec::new();
    for _ in 0..30 {
        ids.push(client.submit(script_spec("echo $YARD_ATTEMPT")).await);
    }
    site.server.crash().await;
    let mut seen = Vec::new();
    while let Ok(Some(message)) = next_message(&mut stream).await {
        seen.push(message);
    }

    let client = site.server.start().await;
    let mut stream =
        watch(&client, WatchEventsRequest { cursor: seen.last().unwrap().cursor.clone(), ..Default::default() }).await;
    let mut events: Vec<_> = seen.into_iter().filter_map(|message| message.event).collect();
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
async fn s4_a_reader_that_never_reads_holds_up_nobody_and_misses_nothing() {
    let (site, client) = Site::started().await;
    let id = client.submit(script_spec("head -c 30000000 /dev/zero")).await;
    let request = StreamLogsRequest { task_id: id.clone(), follow: true, ..Default::default() };
    let stalled = Client::new(&site.server.address, &site.server.token()).tasks().stream_logs(request.clone()).await;

    assert_eq!(client.log_bytes(request).await.len(), 30_000_000);
    assert_eq!(client.run_and_get_log(script_spec("echo another")).await, "another\n");
    assert_eq!(
        collect_stream(stalled).await.unwrap().iter().map(|message| message.data.len()).sum::<usize>(),
        30_000_000
    );
}

#[tokio::test]
async fn a_watch_can_skip_history_and_ends_at_once_after_a_tasks_last_event() {
    let (_site, client) = Site::started().await;
    let old = client.submit(script_spec("true")).await;
    client.wait_for_state(&old, TaskState::Succeeded).await;
    let mut stream = watch(&client, WatchEventsRequest { skip_history: true, ..Default::default() }).await;
    let now = next_message(&mut stream).await.unwrap().unwrap();
    let new = client.submit(script_spec("true")).await;
    assert_eq!(next_message(&mut stream).await.unwrap().unwrap().event.unwrap().task_id, new);

    let after = async |cursor: &str| {
        collect_stream(
            client
                .tasks()
                .watch_events(WatchEventsRequest { task_id: old.clone(), cursor: cursor.into(), ..Default::default() })
                .await,
        )
        .await
    };
    assert_eq!(after(&now.cursor).await.unwrap(), []);
    assert_eq!(after("999999").await.unwrap_err().code(), Code::OutOfRange);
    assert_eq!(after("yesterday").await.unwrap_err().code(), Code::InvalidArgument);
}

#[tokio::test]
async fn s5_readiness_reports_progress_and_tells_a_late_caller_at_once() {
    let (_site, client) = Site::started_with(json!({"local": {"max_replicas": 1}})).await;
    let (blocker, id) = (client.submit(script_spec("sleep 300")).await, client.submit(script_spec("sleep 300")).await);
    let mut early = readiness(&client, &id).await;
    let first = next_message(&mut early).await.unwrap().unwrap();
    assert_eq!((first.ready, first.state(), first.reason()), (false, TaskState::Queued, Reason::AwaitingCapacity));
    client.kill(&blocker).await;
    let rest = collect_stream(Ok(early.into())).await.unwrap();
    assert_eq!(rest.iter().position(|status| status.ready), Some(rest.len() - 1));

    let late = collect_stream(Ok(readiness(&client, &id).await.into())).await.unwrap();
    assert_eq!(late, rest[rest.len() - 1..]);
}

#[tokio::test]
async fn s5_a_task_that_dies_before_it_is_ready_gives_its_reason() {
    let (_site, client) = Site::started().await;
    let id = client.submit(json!({"command": ["no-such-program"]})).await;
    for _early_and_late in 0..2 {
        let status = collect_stream(Ok(readiness(&client, &id).await.into())).await.unwrap_err();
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
    let all = StreamLogsRequest { task_id: id.clone(), ..Default::default() };
    let cursor = collect_stream(client.tasks().stream_logs(all.clone()).await).await.unwrap().pop().unwrap().cursor;
    let following = client.tasks().stream_logs(StreamLogsRequest { tail: Some(1), follow: true, ..all.clone() }).await;
    let since = Some(std::time::SystemTime::now().into());
    site.open_gate(&client.get(&id).await).await;

    assert_eq!(
        collect_stream(following).await.unwrap().into_iter().flat_map(|message| message.data).collect::<Vec<_>>(),
        b"b\nc\nd\n"
    );
    assert_eq!(client.log_bytes(StreamLogsRequest { since, ..all.clone() }).await, b"c\nd\n");
    assert_eq!(client.log_bytes(StreamLogsRequest { cursor, tail: Some(1), ..all.clone() }).await, b"c\nd\n");
    for (request, code) in [
        (StreamLogsRequest { attempt: 2, ..all.clone() }, Code::NotFound),
        (StreamLogsRequest { replica: "main-1".into(), ..all.clone() }, Code::NotFound),
        (StreamLogsRequest { tail: Some(-1), ..all.clone() }, Code::InvalidArgument),
        (StreamLogsRequest { cursor: "99".into(), ..all.clone() }, Code::OutOfRange),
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
    let first = json!({"taskId": id, "port": listener.local_addr().unwrap().port()});
    let (send, requests) = futures::channel::mpsc::unbounded();
    send.unbounded_send(first.clone()).unwrap();
    let mut tunnel = client.open_stream_with_requests("Tunnel", requests).await.unwrap();
    let (mut port, mut received) = (listener.accept().await.unwrap().0, String::new());
    port.shutdown().await.unwrap();
    while next_message(&mut tunnel).await.unwrap().unwrap()["finished"] != true {}
    send.unbounded_send(json!({"data": "aGk="})).unwrap();
    drop(send);
    with_timeout("the input", port.read_to_string(&mut received)).await.unwrap();
    assert_eq!((received.as_str(), next_message(&mut tunnel).await.unwrap()), ("hi", None));

    let mut tunnel = client.open_stream("Tunnel", first).await.unwrap();
    let mut port = listener.accept().await.unwrap().0;
    tokio::spawn(async move { while port.write_all(&[0; 4096]).await.is_ok() {} });
    client.kill(&id).await;
    let end = async {
        loop {
            if let Err(status) = next_message(&mut tunnel).await {
                break status;
            }
        }
    };
    assert_contains(with_timeout("the tunnel to end", end).await.message(), "its replica has stopped");
}
