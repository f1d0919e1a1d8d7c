//! These tests check that a log on Kubernetes stays complete, whatever happens to the server or to its connections.
//!
//! A sidecar container keeps a copy of each pod's output, called the spool, which the server reads through `exec`.

use kube::api::{DeleteParams, LogParams};
use marshalyard::proto::{Reason, StreamLogsRequest, TaskState};
use serde_json::{Value, json};

use crate::{
    proxy::{ALWAYS, ApiCall, Fault},
    site::{Site, kubectl, pod_name},
    support::*,
};

/// Returns what `seq LAST` prints.
fn numbers(last: usize) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

/// Compares two logs, and prints only their sizes and the end of `log` if they differ.
#[track_caller]
fn assert_same_log(log: &str, expected: &str) {
    let end = &log[log.len().saturating_sub(200)..];
    assert!(log == expected, "the log has {} bytes of {}, and ends with {end:?}", log.len(), expected.len());
}

#[tokio::test]
async fn a_burst_before_the_exit_and_a_million_lines_arrive_whole() {
    let (site, _client) = Site::started().await;
    for last in [30_000, 1_000_000] {
        let log = site.server.run_yard(&["run", "--", "seq", &last.to_string()]).await.expect_success();
        assert_same_log(&log, &numbers(last));
    }
}

#[tokio::test]
async fn forty_megabytes_that_are_written_while_no_server_runs_arrive_whole() {
    let (mut site, client) = Site::started().await;
    let filler = "x".repeat(4000);
    let write = format!(r#"awk 'BEGIN {{ for (n = 1; n <= 10000; n++) print n, "{filler}" }}'"#);
    let id =
        client.submit(script_spec(&format!("echo up; {WAIT_FOR_GATE}; {write}; printf 'a\\r\\nend'; exit 3"))).await;
    client.wait_for_log_text(&id, "up").await;
    let task = client.get(&id).await;

    site.server.crash().await;
    site.open_gate(&task).await;
    site.wait_for_program_end(&task).await;

    let client = site.server.start().await;
    assert_eq!(client.wait_for_state(&id, TaskState::Failed).await.exit_code, Some(3));
    let lines: String = (1..=10_000).map(|number| format!("{number} {filler}\n")).collect();
    assert_same_log(&client.log(&id).await, &format!("up\n{lines}a\r\nend"));
}

#[tokio::test]
async fn a_line_with_no_end_shows_while_the_job_runs_and_kubectl_shows_the_output_too() {
    let (site, client) = Site::started().await;
    let id = client.submit(script_spec("echo up; printf '10%%\\r20%%'; sleep 300")).await;

    client.wait_for_log_text(&id, "up\n10%\r20%").await;
    let pod = pod_name(&client.get(&id).await);
    wait_until("kubectl's log", async || kubectl(&["logs", "--namespace", site.namespace(), &pod]).await == "up\n")
        .await;
}

#[tokio::test]
async fn a_connection_that_keeps_breaking_is_resumed_with_no_repeat() {
    let mut site = Site::new().await;
    let proxy = site.add_proxy().await;
    proxy.inject(ApiCall::Spool, 1, Fault::refuse(503, "no route to the node"));
    for bytes in [10, 1000, 20_001, 20_001, 50_003] {
        proxy.inject(ApiCall::Spool, 1, Fault::Cut(bytes));
    }
    let client = site.server.start().await;

    let id = client.submit(script_spec(&format!("seq 40000; {WAIT_FOR_GATE}; printf end"))).await;
    client.wait_for_log_text(&id, "\n40000\n").await;
    proxy.break_responses(ApiCall::Spool);
    site.open_gate(&client.get(&id).await).await;
    client.wait_for_state(&id, TaskState::Succeeded).await;

    assert_same_log(&client.log(&id).await, &format!("{}end", numbers(40_000)));
    assert_eq!(proxy.fault_hits(), 6);
}

#[tokio::test]
async fn a_connection_that_falls_silent_is_opened_again() {
    let mut site = Site::new().await;
    site.server.config["kubernetes"]["watch_timeout"] = "1s".into();
    let proxy = site.add_proxy().await;
    proxy.inject(ApiCall::Spool, 1, Fault::FallSilent);
    let client = site.server.start().await;

    client.wait_for_log_text(&client.submit(script_spec("echo live; sleep 300")).await, "live\n").await;
    assert_eq!(proxy.fault_hits(), 1);
}

#[tokio::test]
async fn a_job_that_outlasts_its_grace_period_keeps_its_last_output_across_a_restart_of_the_server() {
    let mut site = Site::new().await;
    let proxy = site.add_proxy().await;
    let client = site.server.start().await;
    let ignore_sigterm = "trap 'seq 1000' TERM; echo up; while :; do sleep 0.1; done";
    let id = client.submit(json!({"command": ["sh", "-c", ignore_sigterm], "grace_period": "5s"})).await;
    client.wait_for_log_text(&id, "up").await;

    // The server cannot read the spool while the job is being killed.
    proxy.inject(ApiCall::Spool, ALWAYS, Fault::refuse(503, "no route to the node"));
    proxy.break_responses(ApiCall::Spool);
    let pod = pod_name(&client.kill(&id).await);
    let options = LogParams { container: Some("main".into()), follow: true, ..LogParams::default() };
    // Following the kubelet's log returns only when the program's container has ended.
    assert_contains(with_timeout("the program to be killed", site.pods.logs(&pod, &options)).await.unwrap(), "1000");

    site.server.crash().await;
    proxy.clear_faults();
    let client = site.server.start().await;
    let task = client.wait_for_state(&id, TaskState::Killed).await;
    let replica = &task.attempts[0].replicas[0];
    assert_eq!((replica.reason(), replica.exit_code), (Reason::Stopped, Some(137)));
    assert_same_log(&client.log(&id).await, &format!("up\n{}", numbers(1000)));
}

#[tokio::test]
async fn output_that_is_lost_with_a_pod_that_someone_removed_is_marked() {
    let (mut site, client) = Site::started().await;
    let job = "[ $YARD_ATTEMPT = 1 ] || exit 0; trap 'echo unread; exit 1' TERM; echo up; sleep 300 & wait";
    let id = client.submit(json!({"script": job, "grace_period": "1s"})).await;
    client.wait_for_log_text(&id, "up").await;
    let task = client.get(&id).await;
    site.server.crash().await;
    site.pods.delete(&pod_name(&task), &DeleteParams::default()).await.unwrap();
    site.wait_for_program_end(&task).await;

    let client = site.server.start().await;
    client.wait_for_state(&id, TaskState::Succeeded).await;
    let request = StreamLogsRequest { task_id: id, ..Default::default() };
    let messages = collect_stream(client.tasks().stream_logs(request).await).await.unwrap();
    let chunks = Vec::from_iter(messages.iter().map(|message| if message.gap { &b"gap"[..] } else { &message.data }));
    assert_eq!(chunks, [&b"up\n"[..], b"gap"]);
}

/// Rewrites a pod to have one container and no log spool, like a pod that an older server launched before an upgrade.
fn remove_log_spool(pod: &mut Value) {
    pod["metadata"]["annotations"].as_object_mut().unwrap().remove("marshalyard.io/log-spool");
    pod["spec"]["containers"].as_array_mut().unwrap().remove(0);
    pod["spec"]["containers"][0]["command"] =
        json!(["sh", "-c", format!("seq 2000; {WAIT_FOR_GATE}; printf end; sleep 1")]);
}

#[tokio::test]
async fn a_pod_from_before_an_upgrade_is_followed_through_the_kubelets_log() {
    let mut site = Site::new().await;
    let proxy = site.add_proxy().await;
    proxy.inject(ApiCall::CreatePod, ALWAYS, Fault::Rewrite(remove_log_spool));
    for bytes in [10, 1000, 20_001] {
        proxy.inject(ApiCall::Log, 1, Fault::Cut(bytes));
    }
    let client = site.server.start().await;

    let id = client.submit(script_spec("true")).await;
    client.wait_for_log_text(&id, "\n2000\n").await;
    site.server.crash().await;
    let client = site.server.start().await;
    site.open_gate(&client.get(&id).await).await;

    client.wait_for_state(&id, TaskState::Succeeded).await;
    assert_same_log(&client.log(&id).await, &format!("{}end", numbers(2000)));
}

#[tokio::test]
async fn a_killed_jobs_log_is_whole_even_if_the_watch_reports_its_end_late() {
    let mut site = Site::new().await;
    let proxy = site.add_proxy().await;
    let client = site.server.start().await;
    let id = client.submit(script_spec("trap 'echo saved; exit' TERM; echo up; sleep 300 & wait")).await;
    client.wait_for_log_text(&id, "up").await;

    proxy.inject(ApiCall::WatchPods, ALWAYS, Fault::Stall(String::new()));
    proxy.break_responses(ApiCall::WatchPods);
    proxy.wait_for_fault_hits(1).await;

    let task = client.kill(&id).await;
    site.wait_for_program_end(&task).await;
    proxy.clear_faults();
    proxy.break_responses(ApiCall::WatchPods);
    client.wait_for_state(&id, TaskState::Killed).await;
    assert_eq!(client.log(&id).await, "up\nsaved\n");
}
