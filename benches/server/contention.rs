//! This module measures how much slow work delays quick calls. SubmitJob and GetJob are timed while the server is
//! quiet, while other users list tasks in an order that no index serves, and while another user submits a large sweep.
//!
//! The quick calls start at a fixed rate, whether or not earlier calls have been answered. A client that waited for
//! each answer would make only one call during a stall, and that call would not show in a percentile.

use std::{pin::pin, time::Duration};

use futures::{StreamExt, future::join_all, stream::FuturesUnordered};
use marshalyard::proto::GetJobRequest;
use serde_json::json;
use tokio::time::{Instant, interval, sleep};

use crate::{
    environment::{Environment, start_with_busy_gpu, training_spec},
    figures::{Series, millis, print_figure},
    queue::submit_sweep,
    support::Client,
    targets::Target,
};

const CALL_INTERVAL: Duration = Duration::from_millis(10);
/// How many users list at once. They are more than the server has connections for lists.
const LISTING_USERS: usize = 8;

/// Starts `call` every `CALL_INTERVAL` until `load` has finished, and returns the p99 of the calls in milliseconds.
async fn p99_during(load: impl Future, call: impl AsyncFn()) -> f64 {
    let mut load = pin!(load);
    let mut ticks = interval(CALL_INTERVAL);
    let mut calls = FuturesUnordered::new();
    let mut times = Series::default();
    let timed_call = async || {
        let started_at = Instant::now();
        call().await;
        millis(started_at.elapsed())
    };
    calls.push(timed_call());
    loop {
        tokio::select! {
            _ = &mut load => break,
            _ = ticks.tick() => calls.push(timed_call()),
            Some(time) = calls.next() => times.add(time),
        }
    }
    times.0.extend(calls.collect::<Vec<_>>().await);
    times.percentile(99)
}

/// Has each of `users` list all tasks by name again and again, for `duration`.
async fn list_slowly(users: &[Client], duration: Duration) {
    let end = Instant::now() + duration;
    let list = async |user: &Client| {
        while Instant::now() < end {
            user.call("ListTasks", json!({"filter": {"allOwners": true, "order": "TASK_ORDER_NAME"}})).await;
        }
    };
    join_all(users.iter().map(list)).await;
}

pub async fn run(environment: &Environment) {
    let sweep_size = environment.full_or_tiny(100_000, 100);
    let duration = Duration::from_millis(environment.full_or_tiny(10_000, 100) as u64);
    let (server, client, running_job) = start_with_busy_gpu(json!({})).await;
    let admin = Client::new(&server.address, &server.token());
    let mut others = Vec::new();
    for number in 0..LISTING_USERS {
        others.push(admin.add_member(&format!("user-{number}"), "COLLABORATOR", "default").await);
    }
    submit_sweep(&others[0], sweep_size).await;

    let submit = async || drop(client.submit(training_spec()).await);
    let get = async || {
        drop(client.jobs().get_job(GetJobRequest { id: running_job.clone(), ..Default::default() }).await.unwrap())
    };
    for name in ["SubmitJob", "GetJob"] {
        let call = async || if name == "SubmitJob" { submit().await } else { get().await };
        // The server may still be feeding the last sweep to its scheduler.
        sleep(duration / 2).await;
        let quiet = p99_during(sleep(duration), &call).await;
        print_figure(&format!("{name} when quiet, p99"), quiet, "ms");

        let during_lists = p99_during(list_slowly(&others, duration), &call).await;
        let during_sweep = p99_during(submit_sweep(&others[0], sweep_size), &call).await;
        for (load, p99) in [("slow lists".to_owned(), during_lists), (format!("a sweep of {sweep_size}"), during_sweep)]
        {
            let work = format!("{name} during {load}, p99");
            print_figure(&work, p99, "ms");
            environment.targets.add_ratio(&work, (p99, "ms"), ("When quiet", quiet), Target::AtMost(10.0));
        }
    }
}
