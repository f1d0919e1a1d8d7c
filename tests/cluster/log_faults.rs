//! Log streams that break.

use kube::api::LogParams;
use marshalyard::proto::{StreamLogsRequest, TaskState};

use crate::{
    proxy::{ALWAYS, Call, Fault},
    site::{Site, pod_name},
    support::*,
};

#[tokio::test]
async fn s2_a_stream_that_keeps_breaking_is_resumed_with_no_repeat() {
    let mut site = Site::new().await;
    let proxy = site.add_proxy().await;
    for bytes in [10, 1000, 20_001, 20_001, 50_003] {
        proxy.inject(Call::Log, 1, Fault::Cut(bytes));
    }
    let client = site.server.start().await;
    let id = client.submit(script(&format!("yes same | head -n 2000; seq 2000; {GATE}; printf end"))).await;
    client.has_logged(&id, "\n2000\n").await;
    proxy.break_open(Call::Log);
    site.open_gate(&client.get(&id).await).await;
    client.reaches(&id, TaskState::Succeeded).await;
    let numbers: String = (1..=2000).map(|number| format!("{number}\n")).collect();
    assert!(client.log(&id).await == format!("{}{numbers}end", "same\n".repeat(2000)));
    assert_eq!(proxy.hits(), 5);
}

#[tokio::test]
async fn s2_what_was_rotated_away_during_a_break_is_marked() {
    let mut site = Site::new().await;
    let proxy = site.add_proxy().await;
    let client = site.server.start().await;
    let id = client.submit(script(&format!("echo seen; {GATE}; echo rotated away; echo kept"))).await;
    client.has_logged(&id, "seen").await;
    proxy.inject(Call::Log, ALWAYS, Fault::refuse(503, "no route to the node"));
    proxy.break_open(Call::Log);
    site.open_gate(&client.get(&id).await).await;
    client.reaches(&id, TaskState::Stopping).await;
    // After a rotation the kubelet serves only the newest file.
    proxy.replace(Call::Log, Fault::AddQuery("tailLines=1"));

    client.reaches(&id, TaskState::Succeeded).await;
    let messages = collect(client.tasks().stream_logs(StreamLogsRequest { task_id: id, ..Default::default() }).await)
        .await
        .unwrap();
    let told: Vec<_> = messages.iter().map(|message| if message.gap { &b"gap"[..] } else { &message.data }).collect();
    assert_eq!(told, [&b"seen\n"[..], b"gap", b"kept\n"]);
}

#[tokio::test]
async fn s2_a_stream_that_falls_silent_is_opened_again() {
    let mut site = Site::new().await;
    site.server.config["kubernetes"]["watch_timeout"] = "1s".into();
    let proxy = site.add_proxy().await;
    proxy.inject(Call::Log, 1, Fault::Stall(String::new()));
    let client = site.server.start().await;
    client.has_logged(&client.submit(script("echo live; sleep 300")).await, "live\n").await;
    assert_eq!(proxy.hits(), 1);
}

#[tokio::test]
async fn s2_a_log_is_followed_through_the_kubelets_own_rotation() {
    let (site, client) = Site::started().await;
    let line = format!("{}\n", "x".repeat(9999));
    let id =
        client.submit(script(&format!("yes {} | head -n 1200; echo before; {GATE}; echo after", line.trim()))).await;
    let task = client.reaches(&id, TaskState::Running).await;
    let last_line = LogParams { tail_lines: Some(1), ..LogParams::default() };
    let is_empty = async || site.pods.logs(&pod_name(&task), &last_line).await.is_ok_and(|log| log.is_empty());
    client.has_logged(&id, "before").await;
    until("the rotation", is_empty).await;
    site.open_gate(&task).await;
    client.reaches(&id, TaskState::Succeeded).await;
    assert_eq!(client.log(&id).await.strip_prefix(&line.repeat(1200)), Some("before\nafter\n"));
}
