//! The clients of the chaos test. Like real clients, they repeat a call that fails, and resume a stream from its
//! cursor.

use std::time::Duration;

use fastrand::Rng;
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::{
    control::tests::simulated_server::{SECOND, SimulatedServer},
    domain::{
        Error, Result,
        base::id::TaskId,
        tenancy::access::{Caller, TaskIdentity, TaskOperation},
    },
    launcher::fake::ReplicaScript,
    proto::Event,
    store::{DecodedLogChunk, EventScope, LogFilter},
};

/// How many GPUs each replica takes.
pub const GPUS_PER_REPLICA: usize = 4;
/// How often a stream reads the store although it was not notified.
const HEARTBEAT: Duration = Duration::from_secs(15);

/// What a client expects of a job that it submitted, and what it saw.
pub struct SubmittedJob {
    pub id: TaskId,
    /// Whether the job's first attempt exits with an error.
    pub fails_once: bool,
    pub was_kill_requested: bool,
    /// The log as it was read during the faults.
    pub followed_log: Vec<DecodedLogChunk>,
}

/// Repeats a call until it is answered. Any error that a fault does not explain fails the test.
async fn retry<T>(mut call: impl AsyncFnMut() -> Result<T>) -> T {
    loop {
        match call().await {
            Ok(reply) => return reply,
            Err(Error::DatabaseUnavailable(_) | Error::DiskFull(_)) => sleep(3 * SECOND).await,
            Err(error) => panic!("a call failed: {error}"),
        }
    }
}

pub struct ChaosClient<'a> {
    server: &'a SimulatedServer,
    caller: &'a Caller,
    rng: Rng,
}

impl<'a> ChaosClient<'a> {
    pub fn new(server: &'a SimulatedServer, caller: &'a Caller, rng: Rng) -> Self {
        Self { server, caller, rng }
    }

    /// Submits a job and follows its log to the end. A job has one to three replicas. One job in four needs a retry,
    /// one in four is preemptible, and one in six is killed.
    pub async fn run_job(&mut self) -> SubmittedJob {
        let fails_once = self.rng.u8(..4) == 0;
        let was_kill_requested = self.rng.u8(..6) == 0;
        let spec = json!({
            "roles": {"worker": {"count": self.rng.u8(1..=3)}},
            "resources": {"gpus": GPUS_PER_REPLICA},
            "preemptible": self.rng.u8(..4) == 0,
            "max_retries": 1,
        });
        let after = Duration::from_millis(self.rng.u64(..45_000));
        let script = move |attempt, _: &str| ReplicaScript::Exit { after, code: (fails_once && attempt == 1).into() };
        let request_id = self.rng.u64(..).to_string();

        let Self { server, caller, .. } = *self;
        let store = &server.store;
        let submit = async || {
            store
                .submit_task(server.build_submission(caller, spec.clone(), &Default::default(), &request_id, script))
                .await
        };
        let id: TaskId = retry(submit).await.id.parse().unwrap();
        let prefix = id.to_string().parse().unwrap();
        let identity = retry(async || store.find_tasks_by_prefix(&prefix, None).await).await.remove(0);
        if was_kill_requested {
            sleep(after.mul_f64(self.rng.f64())).await;
            let permit = || caller.authorize_operation(&identity, TaskOperation::Kill).unwrap();
            retry(async || store.kill_tasks(vec![permit()]).await).await;
        }
        SubmittedJob { id, fails_once, was_kill_requested, followed_log: self.follow_log(&identity).await }
    }

    /// Reads a task's log as it grows, until the task has ended.
    async fn follow_log(&self, task: &TaskIdentity) -> Vec<DecodedLogChunk> {
        let store = &self.server.store;
        let permit = self.caller.authorize_read(task).unwrap();
        let mut appends = store.subscribe_to_log(&permit);
        let mut task_changes = store.subscribe_to_task(&permit);
        let mut chunks = Vec::<DecodedLogChunk>::new();
        loop {
            let has_ended = retry(async || store.get_task(&permit).await).await.state().has_ended();
            let cursor = chunks.last().map_or(0, |chunk| chunk.end_offset);
            chunks.extend(retry(async || store.read_log(&permit, &LogFilter::default(), cursor).await).await);
            if has_ended {
                return chunks;
            }
            tokio::select! {
                () = appends.notified() => {}
                () = task_changes.notified() => {}
            }
        }
    }

    /// Adds all events to `events` as they are committed. It never returns.
    pub async fn watch_events(&self, events: &mut Vec<(i64, Event)>) {
        let store = &self.server.store;
        let scope = EventScope::AllVisible(self.caller.authorize_search());
        let mut changes = store.subscribe_to_events(&scope);
        let mut cursor = 0;
        loop {
            let page = retry(async || store.read_events(&scope, cursor).await).await;
            events.extend(page.events);
            cursor = page.next_cursor;
            if !page.has_more {
                let _ = timeout(HEARTBEAT, changes.notified()).await;
            }
        }
    }
}
