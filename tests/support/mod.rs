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

pub use authority::Authority;
pub use calls::{rpcs, scope};
pub use client::{Client, collect, next};
use marshalyard::{
    domain::{id::TaskId, lifecycle::RetryRules},
    proto::{Task, TaskSpec, descriptor},
};
use prost_reflect::DynamicMessage;
pub use research::{archive, points, reporting};
use serde_json::{Value, json};
pub use server::{Ran, Server, YARD};
pub use stored::{as_admin, next_plan, reader, store_task, submission, user};

pub use web::Visitor;

/// Longer than anything takes on a slow, busy machine. With pods, one wait may span two attempts of real training.
pub const PATIENCE: Duration =
    Duration::from_secs(if matches!(env!("CARGO_CRATE_NAME").as_bytes(), b"cluster") { 240 } else { 90 });
pub const RULES: RetryRules =
    RetryRules { max_faults: 5, backoff: Duration::from_millis(10), fault_reset_after: Duration::from_secs(3600) };
/// Holds a script up until `Site::open_gate`.
pub const GATE: &str = "until [ -e gate ]; do sleep 0.1; done; rm gate";

pub fn message<M: prost::Name + Default>(fields: Value) -> M {
    DynamicMessage::deserialize(descriptor::<M>(), fields).unwrap().transcode_to().unwrap()
}

pub fn spec(fields: Value) -> TaskSpec {
    message(fields)
}

pub fn script(script: &str) -> Value {
    json!({"script": script})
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

/// The contents of each block of that language on a page of the manual.
pub fn blocks(page: &str, language: &str) -> Vec<String> {
    let (page, start) = (std::fs::read_to_string(page).unwrap(), format!("```{language}\n"));
    page.split(&start).skip(1).map(|block| block.split_once("```").unwrap().0.to_owned()).collect()
}

#[track_caller]
pub fn assert_contains(text: impl AsRef<str>, part: &str) {
    assert!(text.as_ref().contains(part), "{part:?} is not in {:?}", text.as_ref());
}
