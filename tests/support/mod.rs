//! What both suites drive the product with: a real server process, and real clients.

mod client;
mod server;

use std::time::Duration;

pub use client::{Client, collect, next};
use marshalyard::{
    domain::{access::Caller, id::TaskId, lifecycle::RetryRules, spec::Spec},
    proto::{Task, TaskKind, TaskSpec, descriptor},
    store::{Store, Submission},
};
use prost_reflect::DynamicMessage;
use serde_json::{Value, json};
pub use server::{Ran, Server, YARD};

/// Longer than anything takes on a slow, busy machine.
pub const PATIENCE: Duration = Duration::from_secs(90);
pub const RULES: RetryRules = RetryRules { max_faults: 5, backoff: Duration::from_millis(10) };
/// Holds a script up until `Site::open_gate`.
pub const GATE: &str = "until [ -e gate ]; do sleep 0.1; done; rm gate";

pub fn spec(fields: Value) -> TaskSpec {
    DynamicMessage::deserialize(descriptor::<TaskSpec>(), fields).unwrap().transcode_to().unwrap()
}

pub fn script(script: &str) -> Value {
    json!({"script": script})
}

pub fn user(name: &str) -> Caller {
    Caller { user: name.into(), is_admin: name == "admin" }
}

pub fn submission(fields: Value) -> Submission {
    Submission::new(TaskKind::Job, Spec::parse(spec(fields)).unwrap())
}

/// Submits past the API, as a server did that then died.
pub async fn store_task(store: &Store, owner: &str, fields: Value) -> Task {
    store.submit(&user(owner).may_submit(), submission(fields)).await.unwrap()
}

pub fn id_of(task: &Task) -> TaskId {
    task.id.parse().unwrap()
}

pub async fn in_time<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(30)).await;
        }
    };
    in_time(what, poll).await;
}

#[track_caller]
pub fn assert_contains(text: impl AsRef<str>, part: &str) {
    assert!(text.as_ref().contains(part), "{part:?} is not in {:?}", text.as_ref());
}
