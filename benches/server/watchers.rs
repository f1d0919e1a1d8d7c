//! From a commit to the stream that follows its task, among many such streams.

use std::time::Duration;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use marshalyard::{
    domain::base::time,
    proto::{SetTaskPrioritiesRequest, TaskPriority, TaskState, WatchEventsRequest},
};
use serde_json::json;
use tokio::{task::JoinSet, time::Instant};

use crate::{
    figures::{Series, mebibytes, millis, show},
    queue::{submit_sweep, walk},
    rig::{Rig, serve_full},
    support::*,
};

const CONNECTIONS: usize = 100;
/// At full size the changes go on for longer than a heartbeat.
const PACE: Duration = Duration::from_millis(2);

pub async fn run(rig: &Rig) {
    let ((server, ana, _), count) = (serve_full(json!({})).await, rig.size(10_000, 100));
    submit_sweep(&ana, count).await;
    let mut ids = Vec::new();
    walk(&ana, 1000, |_, page| ids.extend(page)).await;

    let clients = Vec::from_iter((0..CONNECTIONS).map(|_| Client::new(&server.address, ana.token())));
    let open = async |(id, client): (&String, &Client)| {
        let request = WatchEventsRequest { task_id: id.clone(), ..Default::default() };
        let mut events = client.tasks().watch_events(request).await.unwrap().into_inner();
        assert_eq!(next_message(&mut events).await.unwrap().unwrap().event.unwrap().state(), TaskState::Queued);
        events
    };
    let opened = stream::iter(ids.iter().zip(clients.iter().cycle())).map(open).buffer_unordered(64);
    let mut watchers = JoinSet::new();
    for mut events in opened.collect::<Vec<_>>().await {
        watchers.spawn(async move {
            loop {
                if let Some(event) = next_message(&mut events).await.unwrap().unwrap().event {
                    // An event has the time at which its transaction began. The stream is returned, to stay open.
                    return (time::duration_until(Timestamp::now(), time::from_proto(event.time).unwrap()), events);
                }
            }
        });
    }

    fastrand::Rng::with_seed(1).shuffle(&mut ids);
    let (began, mut changes) = (Instant::now(), JoinSet::new());
    for (id, number) in ids.into_iter().zip(0..) {
        tokio::time::sleep_until(began + PACE * number).await;
        let (mut tasks, priorities) = (ana.tasks(), vec![TaskPriority { id, priority: 101 }]);
        changes.spawn(async move {
            drop(tasks.set_task_priorities(SetTaskPrioritiesRequest { priorities }).await.unwrap())
        });
    }
    changes.join_all().await;
    let delays = Series(watchers.join_all().await.iter().map(|(delay, _)| millis(*delay)).collect());
    assert_eq!(delays.0.len(), count);
    show(&format!("commit until delivered, with {count} watchers, p50"), delays.median(), "ms");
    show(&format!("commit until delivered, with {count} watchers, p99"), delays.percentile(99), "ms");
    show("memory, at most", mebibytes(&server, "VmHWM"), "MiB");
}
