//! What both suites drive the product with: a real server process, and real clients.

mod authority;
mod calls;
mod client;
pub mod hostile;
mod research;
mod server;
mod stored;
mod web;
pub mod world;

use std::time::Duration;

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

/// Longer than anything takes on a slow, busy machine. With pods, one wait may span two attempts of real training.
pub const WAIT_TIMEOUT: Duration =
    Duration::from_secs(if matches!(env!("CARGO_CRATE_NAME").as_bytes(), b"cluster") { 240 } else { 90 });
pub const RETRY_RULES: RetryPolicy = RetryPolicy {
    max_faults: 5,
    initial_backoff: Duration::from_millis(10),
    fault_reset_after: Duration::from_secs(3600),
};
/// Holds a script up until `Site::open_gate`.
pub const WAIT_FOR_GATE: &str = "until [ -e gate ]; do sleep 0.1; done; rm gate";

pub fn message_from_json<M: prost::Name + Default>(fields: Value) -> M {
    DynamicMessage::deserialize(descriptor::<M>(), fields).unwrap().transcode_to().unwrap()
}

pub fn spec_from_json(fields: Value) -> TaskSpec {
    message_from_json(fields)
}

pub fn script_spec(script: &str) -> Value {
    json!({"script": script})
}

pub fn task_id_of(task: &Task) -> TaskId {
    task.id.parse().unwrap()
}

pub async fn with_timeout<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(WAIT_TIMEOUT, future).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

pub async fn wait_until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(30)).await;
        }
    };
    with_timeout(what, poll).await;
}

/// The contents of each block of that language on a page of the manual.
pub fn doc_code_blocks(page: &str, language: &str) -> Vec<String> {
    let (page, start) = (std::fs::read_to_string(page).unwrap(), format!("```{language}\n"));
    page.split(&start).skip(1).map(|block| block.split_once("```").unwrap().0.to_owned()).collect()
}

#[track_caller]
pub fn assert_contains(text: impl AsRef<str>, part: &str) {
    assert!(text.as_ref().contains(part), "{part:?} is not in {:?}", text.as_ref());
}
