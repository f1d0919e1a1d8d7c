//! This module holds what the local suite, the cluster suite and the server's benchmark use to drive the product: a
//! real server process, real clients, and waits with a deadline.

mod authority;
pub mod browser_sessions;
mod calls;
mod client;
pub mod hostile;
mod research;
mod server;
mod stored;
mod web;
mod webhook_receiver;
pub mod world;

use std::time::{Duration, Instant};

pub use authority::CertificateAuthority;
pub use calls::{ace_scope, all_rpcs};
pub use client::{Client, collect_stream, next_message};
use marshalyard::{
    domain::{base::id::TaskId, lifecycle::RetryPolicy},
    proto::{Task, TaskSpec, descriptor},
};
use prost_reflect::DynamicMessage;
pub use research::{format_points, tar_gz_archive, with_report_functions};
use serde_json::{Value, json};
pub use server::{FinishedCommand, Server, YARD_BINARY};
pub use stored::{edit_as_admin, ensure_user, new_submission, plan_next_attempt, read_permit, store_task};
pub use web::HttpTestClient;
pub use webhook_receiver::{PlannedAnswer, ReceivedPost, WebhookReceiver};

/// The deadline of every wait, which is longer than anything takes on a slow, busy machine. The cluster suite gets more
/// time, because one of its waits may span two attempts of real training.
pub const WAIT_TIMEOUT: Duration =
    Duration::from_secs(if matches!(env!("CARGO_CRATE_NAME").as_bytes(), b"cluster") { 240 } else { 90 });

/// The retry policy of a store that a test opens directly, without a server.
pub const RETRY_RULES: RetryPolicy = RetryPolicy {
    max_faults: 5,
    initial_backoff: Duration::from_millis(10),
    fault_reset_after: Duration::from_secs(3600),
    max_stalls: 3,
};

/// A shell snippet that blocks a job's script until a file named `gate` appears in its working folder. A test creates
/// the file with `Site::open_gate`.
pub const WAIT_FOR_GATE: &str = "until [ -e gate ]; do sleep 0.1; done; rm gate";

/// Builds a protobuf message from its JSON form.
pub fn message_from_json<M: prost::Name + Default>(fields: Value) -> M {
    DynamicMessage::deserialize(descriptor::<M>(), fields).unwrap().transcode_to().unwrap()
}

/// Removes `lastSeenTime` from each user in a reply of ListUsers, and leaves any other reply as it is. The server
/// stores that time in the background, so it may change between two calls.
pub fn without_last_seen_times(mut reply: Value) -> Value {
    for user in reply.get_mut("users").and_then(Value::as_array_mut).into_iter().flatten() {
        user.as_object_mut().unwrap().remove("lastSeenTime");
    }
    reply
}

/// Builds a task's spec from its JSON form.
pub fn spec_from_json(fields: Value) -> TaskSpec {
    message_from_json(fields)
}

/// Returns the JSON spec of a job that runs `script` and sets nothing else.
pub fn script_spec(script: &str) -> Value {
    json!({"script": script})
}

pub fn task_id_of(task: &Task) -> TaskId {
    task.id.parse().unwrap()
}

/// Awaits `future`, and panics with `description` if it takes longer than `WAIT_TIMEOUT`.
pub async fn with_timeout<T>(description: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(WAIT_TIMEOUT, future).await.unwrap_or_else(|_| panic!("gave up waiting for {description}"))
}

/// Polls `condition` until it is true, and panics with `description` if that takes longer than `WAIT_TIMEOUT`.
///
/// The polls become rarer as the wait goes on. Frequent polls would take the CPU from the work that is waited for.
pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let started_at = Instant::now();
    let poll = async {
        while !condition().await {
            let pause = (started_at.elapsed() / 4).clamp(Duration::from_millis(30), Duration::from_millis(300));
            tokio::time::sleep(pause).await;
        }
    };
    with_timeout(description, poll).await;
}

/// Returns the contents of each `language` code block in the Markdown file at the path `page`.
pub fn doc_code_blocks(page: &str, language: &str) -> Vec<String> {
    let markdown = std::fs::read_to_string(page).unwrap();
    let opening_fence = format!("```{language}\n");
    markdown.split(&opening_fence).skip(1).map(|block| block.split_once("```").unwrap().0.to_owned()).collect()
}

#[track_caller]
pub fn assert_contains(text: impl AsRef<str>, part: &str) {
    assert!(text.as_ref().contains(part), "{part:?} is not in {:?}", text.as_ref());
}
