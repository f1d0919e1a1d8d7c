//! Tests that a client that stops reading a stream, as behind a pager or on a closed laptop, delays nobody else.

use marshalyard::proto::{StreamLogsRequest, TaskState, WatchEventsRequest};
use serde_json::json;
use tonic::{Code, transport::Channel};

use crate::{site::Site, support::*};

/// Copies `client` onto a new connection whose small HTTP/2 window makes a stream stall after a few unread messages.
fn with_small_window(site: &Site, client: &Client) -> Client {
    let endpoint = Channel::from_shared(format!("http://{}", site.server.address)).unwrap();
    let mut reader = client.clone();
    reader.channel = endpoint.initial_stream_window_size(4096).connect_lazy();
    reader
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
    wait_until("the sweep to succeed", async || {
        client.call("GetSweep", json!({"id": sweep})).await["sweep"]["succeeded"] == 150
    })
    .await;
}

#[tokio::test]
async fn log_readers_that_stop_reading_do_not_keep_other_jobs_from_ending() {
    let (site, client) = Site::started().await;
    // After a small message, gRPC at once asks the stream for another one, and so begins the next read of the store.
    let chatty = client.submit(script_spec("while :; do head -c 2000 /dev/zero; sleep 0.1; done")).await;
    let mut stalled = Vec::new();
    for _ in 0..24 {
        let request = StreamLogsRequest { task_id: chatty.clone(), follow: true, ..Default::default() };
        stalled.push(with_small_window(&site, &client).tasks().stream_logs(request).await.unwrap());
    }

    let log_size = async || {
        let from_the_end =
            StreamLogsRequest { task_id: chatty.clone(), tail: Some(0), follow: true, ..Default::default() };
        let mut stream = client.tasks().stream_logs(from_the_end).await.unwrap().into_inner();
        next_message(&mut stream).await.unwrap().unwrap().cursor.parse::<u64>().unwrap()
    };

    // Once the log is this long, every stalled reader's window is full.
    wait_until("a long log", async || log_size().await > 50_000).await;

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
    let request_from =
        |cursor: &str| StreamLogsRequest { task_id: id.clone(), cursor: cursor.into(), ..Default::default() };

    // Stall 41 streams, whose buffered output together exceeds the budget.
    let reader = with_small_window(&site, &admin);
    let mut oldest = reader.tasks().stream_logs(request_from("")).await.unwrap().into_inner();
    let first = next_message(&mut oldest).await.unwrap().unwrap();
    let mut others = Vec::new();
    for _ in 0..40 {
        let mut stream = reader.tasks().stream_logs(request_from("")).await.unwrap().into_inner();
        next_message(&mut stream).await.unwrap();
        others.push(stream);
    }

    // Read the oldest stream up to its reset, then fetch the rest of the log from the last cursor.
    let mut received = first.data.len();
    let mut cursor = first.cursor;
    let reset = loop {
        match next_message(&mut oldest).await {
            Ok(Some(message)) => {
                received += message.data.len();
                cursor = message.cursor;
            }
            Ok(None) => panic!("the oldest stream was not reset"),
            Err(status) => break status,
        }
    };
    assert_eq!(reset.code(), Code::Cancelled);
    assert_eq!(received + admin.log_bytes(request_from(&cursor)).await.len(), LOG_BYTES);
}
