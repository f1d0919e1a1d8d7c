//! This module measures how long an event takes from its commit in the database until it arrives on a `WatchEvents`
//! stream, while each queued task has a stream of its own.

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
    environment::{Environment, start_with_busy_gpu},
    figures::{Series, memory_mib, millis, print_figure},
    queue::{submit_sweep, visit_queue_pages},
    support::*,
};

/// The number of connections that the streams are spread over.
const CONNECTIONS: usize = 100;
/// The time between two changes. At full size, the changes go on for longer than the streams' heartbeat interval.
const CHANGE_INTERVAL: Duration = Duration::from_millis(2);

/// Opens a stream for each job of a long queue, changes every job once, and prints how long the events took.
pub async fn run(environment: &Environment) {
    let (server, user, _) = start_with_busy_gpu(json!({})).await;
    let count = environment.full_or_tiny(10_000, 100);
    submit_sweep(&user, count).await;
    let mut ids = Vec::new();
    visit_queue_pages(&user, 1000, |_, page| ids.extend(page)).await;

    // Open a stream for each job. Each watcher then waits for its job's next event.
    let clients = Vec::from_iter((0..CONNECTIONS).map(|_| Client::new(&server.address, user.token())));
    let open_watch = async |(id, client): (&String, &Client)| {
        let request = WatchEventsRequest { task_id: id.clone(), ..Default::default() };
        let mut events = client.tasks().watch_events(request).await.unwrap().into_inner();
        assert_eq!(next_message(&mut events).await.unwrap().unwrap().event.unwrap().state(), TaskState::Queued);
        events
    };
    let streams = stream::iter(ids.iter().zip(clients.iter().cycle())).map(open_watch).buffer_unordered(64);
    let mut watchers = JoinSet::new();
    for mut events in streams.collect::<Vec<_>>().await {
        watchers.spawn(async move {
            loop {
                if let Some(event) = next_message(&mut events).await.unwrap().unwrap().event {
                    // An event's time is when its transaction began. Returning the stream keeps it open.
                    return (time::duration_until(Timestamp::now(), time::from_proto(event.time).unwrap()), events);
                }
            }
        });
    }

    // Change each job's priority once, in random order and at a steady rate.
    fastrand::Rng::with_seed(1).shuffle(&mut ids);
    let started_at = Instant::now();
    let mut changes = JoinSet::new();
    for (id, number) in ids.into_iter().zip(0..) {
        tokio::time::sleep_until(started_at + CHANGE_INTERVAL * number).await;
        let mut tasks = user.tasks();
        let priorities = vec![TaskPriority { id, priority: 101 }];
        changes.spawn(async move {
            drop(tasks.set_task_priorities(SetTaskPrioritiesRequest { priorities }).await.unwrap())
        });
    }
    changes.join_all().await;

    let delays = Series(watchers.join_all().await.iter().map(|(delay, _)| millis(*delay)).collect());
    assert_eq!(delays.0.len(), count);
    print_figure(&format!("commit until delivered, with {count} watchers, p50"), delays.median(), "ms");
    print_figure(&format!("commit until delivered, with {count} watchers, p99"), delays.percentile(99), "ms");
    print_figure("memory, at most", memory_mib(&server, "VmHWM"), "MiB");
}
