//! These tests check that readers of a log get exactly what the job wrote.

use marshalyard::proto::{StreamLogsRequest, TaskState};
use serde_json::json;

use crate::{site::Site, support::*};

#[tokio::test]
async fn a_log_streams_while_the_job_runs_and_ends_with_it() {
    let (site, client) = Site::started().await;
    let id = client.submit(script_spec(&format!("echo first; {WAIT_FOR_GATE}; echo second >/dev/stderr"))).await;
    let request = StreamLogsRequest { task_id: id.clone(), follow: true, ..Default::default() };
    let mut log = client.tasks().stream_logs(request).await.unwrap().into_inner();
    let mut next_data = async || loop {
        match next_message(&mut log).await.unwrap() {
            Some(message) if message.heartbeat => {}
            message => break message.map(|message| String::from_utf8(message.data).unwrap()),
        }
    };

    assert_eq!(next_data().await.unwrap(), "first\n");

    site.open_gate(&client.wait_for_state(&id, TaskState::Running).await).await;
    assert_eq!(next_data().await.unwrap(), "second\n");
    assert_eq!(next_data().await, None);
    assert_eq!(client.get(&id).await.state(), TaskState::Succeeded);
}

#[tokio::test]
async fn the_log_of_a_short_job_outlives_its_replicas_and_is_read_by_attempt_and_replica() {
    let (site, client) = Site::started().await;
    let id = client.submit(json!({"script": "echo try $YARD_ATTEMPT; [ $YARD_ATTEMPT = 2 ]", "max_retries": 1})).await;
    client.wait_for_state(&id, TaskState::Succeeded).await;
    assert_eq!(site.replicas().await, Vec::<String>::new());

    for (attempt, expected) in [(1, "try 1\n"), (2, "try 2\n"), (0, "try 1\ntry 2\n")] {
        let request =
            StreamLogsRequest { task_id: id.clone(), attempt, replica: "main-0".into(), ..Default::default() };
        assert_eq!(client.log_bytes(request).await, expected.as_bytes());
    }
}

#[tokio::test]
async fn logs_are_bytes_that_a_default_client_can_read() {
    let (_site, client) = Site::started().await;
    let progress = format!("{:>98}%\r", 50);
    let long_line = "模".repeat(1_700_000);
    let progress_bars = progress.repeat(100_000);

    // The cases are invalid UTF-8 with a character split between writes, a 5 MB line, and 10 MB without a newline.
    for (script, expected) in [
        (r"printf 'a\377\000b\346'; sleep 0.3; printf '\250\241'".into(), b"a\xff\0b\xe6\xa8\xa1".to_vec()),
        (r"yes 模模模模模模模模模模 | head -n 170000 | tr -d '\n'; echo".into(), format!("{long_line}\n").into_bytes()),
        (format!(r"yes '{}' | head -n 100000 | tr '\n' '\r'", progress.trim_end()), progress_bars.into_bytes()),
    ] {
        let id = client.submit(json!({"script": script})).await;
        let request = StreamLogsRequest { task_id: id, follow: true, ..Default::default() };
        let messages = collect_stream(client.tasks().stream_logs(request).await).await.unwrap();

        assert!(messages.iter().all(|message| message.data.len() <= 1 << 20 && !message.gap));
        let log = messages.into_iter().map(|message| message.data).collect::<Vec<_>>().concat();
        assert!(log == expected, "{script}: got {} bytes of {}", log.len(), expected.len());
    }
}
