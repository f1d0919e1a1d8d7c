//! Log streams that break.

use marshalyard::proto::{StreamLogsRequest, TaskState};

use crate::{
    proxy::{ALWAYS, Call, Fault},
    site::Site,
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
