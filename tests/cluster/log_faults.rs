//! Log streams that break.

use std::collections::HashSet;

use kube::api::LogParams;
use marshalyard::proto::{StreamLogsRequest, Task, TaskState};
use nix::sys::signal::Signal;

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

/// A command that writes so many megabytes, in lines that the kubelet serves quickly, and those lines.
fn megabytes(count: usize) -> (String, String) {
    let line = "x".repeat(9999);
    (format!("yes {line} | head -n {count}00"), format!("{line}\n").repeat(count * 100))
}

/// How the newest file of the pod's log begins. A rotation changes it.
async fn head(site: &Site, task: &Task) -> String {
    let first_stamp = LogParams { limit_bytes: Some(30), timestamps: true, ..LogParams::default() };
    // Asked in the midst of a rotation, the kubelet has no file.
    site.pods.logs(&pod_name(task), &first_stamp).await.unwrap_or_default()
}

#[tokio::test]
async fn s2_a_log_is_followed_through_the_kubelets_own_rotation() {
    let (site, client) = Site::started().await;
    let (write, written) = megabytes(11);
    let id = client.submit(script(&format!("echo up; {GATE}; {write}; {GATE}; echo after"))).await;
    client.has_logged(&id, "up").await;
    let task = client.get(&id).await;
    let first = head(&site, &task).await;
    site.open_gate(&task).await;
    until("a rotation", async || head(&site, &task).await != first).await;
    site.open_gate(&task).await;
    client.reaches(&id, TaskState::Succeeded).await;
    assert_eq!(client.log(&id).await.strip_prefix(&format!("up\n{written}")), Some("after\n"));
}

#[tokio::test]
async fn s2_a_file_that_the_kubelet_skips_for_a_slow_reader_is_marked() {
    let (site, client) = Site::started().await;
    // The burst is more than the buffers on its way can hold.
    let (burst, more) = (megabytes(40).0, megabytes(2).0);
    let job = format!("echo up; {GATE}; {burst}; until [ -e gate ]; do {more}; sleep 1; done; echo after; sleep 300");
    let id = client.submit(script(&job)).await;
    client.has_logged(&id, "up").await;
    let task = client.get(&id).await;
    site.server.signal(Signal::SIGSTOP);
    site.open_gate(&task).await;
    let mut files = HashSet::new();
    let three_rotations = async || {
        files.extend(head(&site, &task).await.parse::<jiff::Timestamp>());
        files.len() == 4
    };
    until("three rotations", three_rotations).await;
    site.open_gate(&task).await;
    site.server.signal(Signal::SIGCONT);

    let request = StreamLogsRequest { task_id: id, follow: true, ..Default::default() };
    let (mut log, mut gaps) = (client.tasks().stream_logs(request).await.unwrap().into_inner(), 0);
    while let Some(message) = next(&mut log).await.unwrap().filter(|message| !message.data.ends_with(b"after\n")) {
        gaps += usize::from(message.gap);
    }
    assert!(gaps > 0);
}

#[tokio::test]
async fn a_killed_jobs_log_is_whole_even_if_the_watch_is_slow_to_tell_of_its_end() {
    let mut site = Site::new().await;
    let proxy = site.add_proxy().await;
    let client = site.server.start().await;
    let id = client.submit(script("trap 'echo saved; exit' TERM; echo up; sleep 300 & wait")).await;
    client.has_logged(&id, "up").await;
    proxy.inject(Call::WatchPods, ALWAYS, Fault::Stall(String::new()));
    proxy.break_open(Call::WatchPods);
    proxy.has_hit(1).await;
    client.kill(&id).await;
    until("the log to be asked for again and again", async || proxy.count(Call::Log) >= 5).await;
    proxy.heal();
    proxy.break_open(Call::WatchPods);
    client.reaches(&id, TaskState::Killed).await;
    assert_eq!(client.log(&id).await, "up\nsaved\n");
}
