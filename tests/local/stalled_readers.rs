//! Clients that stop reading, as behind a pager or on a laptop that was closed. They must hold up nobody else.

use marshalyard::proto::{StreamLogsRequest, TaskState, WatchEventsRequest};
use serde_json::json;
use tonic::{Code, transport::Channel};

use crate::{site::Site, support::*};

/// A client with a connection of its own, whose streams stall after a few messages that it does not read.
fn with_small_window(site: &Site, client: &Client) -> Client {
    let endpoint = Channel::from_shared(format!("http://{}", site.server.address)).unwrap();
    let mut small = client.clone();
    small.channel = endpoint.initial_stream_window_size(4096).connect_lazy();
    small
}

#[tokio::test]
async fn event_readers_that_stop_reading_do_not_hold_up_a_sweep() {
    let (site, client) = Site::started().await;
    let mut stalled = Vec::new();
    for _ in 0..24 {
        let reader = with_small_window(&site, &client);
        stalled.push(reader.tasks().watch_events(WatchEventsRequest::default()).await.unwrap());
    }
    let spec = json!({"command": ["true"], "matrix": {"N": Vec::from_iter(0..150)}});
    let sweep = client.call("SubmitJobs", json!({"specs": [spec]})).await["sweepId"].clone();
    wait_until("the sweep", async || client.call("GetSweep", json!({"id": sweep})).await["sweep"]["succeeded"] == 150)
        .await;
}

#[tokio::test]
async fn log_readers_that_stop_reading_do_not_keep_other_jobs_from_ending() {
    let (site, client) = Site::started().await;
    let chatty = client.submit(script_spec("while :; do head -c 20000 /dev/zero; sleep 0.1; done")).await;
    let mut stalled = Vec::new();
    for _ in 0..12 {
        let request = StreamLogsRequest { task_id: chatty.clone(), follow: true, ..Default::default() };
        stalled.push(with_small_window(&site, &client).tasks().stream_logs(request).await.unwrap());
    }
    let log_size = async || {
        let last_line =
            StreamLogsRequest { task_id: chatty.clone(), tail: Some(0), follow: true, ..Default::default() };
        let mut stream = client.tasks().stream_logs(last_line).await.unwrap().into_inner();
        next_message(&mut stream).await.unwrap().unwrap().cursor.parse::<u64>().unwrap()
    };
    // By then every reader's window is full.
    wait_until("a long log", async || log_size().await > 500_000).await;
    assert_eq!(client.run_and_get_log(script_spec("echo another")).await, "another\n");
    client.kill(&chatty).await;
    client.wait_for_state(&chatty, TaskState::Killed).await;
}

#[tokio::test]
async fn past_the_output_budget_stalled_streams_are_reset_and_resume_without_a_gap() {
    const LOG_BYTES: usize = 3 << 20;
    let (site, admin) = Site::started_with(json!({"limits": {"buffered_output": "16Mi"}})).await;
    let id = admin.submit(script_spec(&format!("head -c {LOG_BYTES} /dev/zero"))).await;
    admin.wait_for_state(&id, TaskState::Succeeded).await;
    let from = |cursor: &str| StreamLogsRequest { task_id: id.clone(), cursor: cursor.into(), ..Default::default() };

    let reader = with_small_window(&site, &admin);
    let mut oldest = reader.tasks().stream_logs(from("")).await.unwrap().into_inner();
    let first = next_message(&mut oldest).await.unwrap().unwrap();
    let mut others = Vec::new();
    for _ in 0..40 {
        let mut stream = reader.tasks().stream_logs(from("")).await.unwrap().into_inner();
        next_message(&mut stream).await.unwrap();
        others.push(stream);
    }

    let (mut received, mut cursor) = (first.data.len(), first.cursor);
    let reset = loop {
        match next_message(&mut oldest).await {
            Ok(Some(message)) => (received, cursor) = (received + message.data.len(), message.cursor),
            Ok(None) => panic!("the oldest stream was not reset"),
            Err(status) => break status,
        }
    };
    assert_eq!(reset.code(), Code::Cancelled);
    assert_eq!(received + admin.log_bytes(from(&cursor)).await.len(), LOG_BYTES);
}
