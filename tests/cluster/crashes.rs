//! These tests check that a job ends the same way wherever in its life the server crashes.
//!
//! A first job runs with no crash. Then the same job runs again and again: the server is killed at the first write,
//! then at the second, and so on, until a job ends before the chosen write comes. Each job's outcome must equal the
//! first job's.

use marshalyard::proto::{EventType, TaskState};
use serde_json::{Value, json};

use crate::{
    crash_injector::CrashTiming,
    postgres::start_database_proxy,
    site::{Site, start_recording_spec},
    support::*,
};

/// The kind of write at which a test crashes the server: a commit to the database, or a write to the Kubernetes API.
#[derive(PartialEq)]
enum WriteTarget {
    Store,
    Cluster,
}

/// Submits a job and waits for its end, retrying while the server is down. Returns the job's id.
async fn run_job_to_its_end(client: &Client, job: &Value, request_id: &str) -> String {
    let mut id = String::new();
    wait_until("a submission", async || {
        client.try_submit(job.clone(), request_id).await.map(|task| id = task.id).is_ok()
    })
    .await;
    wait_until("the job to end", async || client.try_get(&id).await.is_ok_and(|task| task.state().has_ended())).await;
    id
}

/// Describes everything about an ended job that must not depend on a crash. The state RUNNING is left out, because a
/// server that was down may never have seen the job run.
async fn describe_outcome(site: &Site, client: &Client, id: &str) -> String {
    wait_until("the job's objects to go", async || site.task_object_names().await.is_empty()).await;

    let task = client.get(id).await;
    let log = client.log(id).await;
    let changes = client.events(id).await.into_iter().filter(|event| event.r#type() == EventType::State);
    let states = Vec::from_iter(changes.map(|event| event.state()).filter(|state| *state != TaskState::Running));
    let counts = (task.exit_code, task.attempts.len(), task.retries, task.faults);
    format!("{states:?} {:?} {counts:?} {:?} {log:?}", task.reason(), site.recorded_starts(id))
}

/// Runs one job for each write in a job's life, crashes the server at that write, and checks the job's outcome.
async fn crash_at_each_write(target: WriteTarget, timing: CrashTiming, replicas: u32) {
    let mut site = Site::new().await;
    let proxy = if target == WriteTarget::Cluster { Some(site.add_proxy().await) } else { None };
    let crash_injector = proxy.as_ref().map(|proxy| proxy.crash_injector()).unwrap_or_default();
    if target == WriteTarget::Store {
        site.server.config["database_url"] =
            json!(start_database_proxy(&site.database_url, crash_injector.clone()).await);
    }
    site.server.config["kubernetes"]["network_policies"] = json!(true);
    let client = site.server.start().await;
    site.add_start_record_storage(&client).await;
    client.call("SetSecret", json!({"name": "word", "value": "said"})).await;

    let mut job = start_recording_spec("echo $WORD");
    job["secretEnv"] = json!({"WORD": "word"});
    job["pytorch"] = json!((replicas > 1).then(|| json!({"nodes": replicas})));

    let outcome_without_crash =
        describe_outcome(&site, &client, &run_job_to_its_end(&client, &job, "calm").await).await;
    assert_contains(&outcome_without_crash, "Succeeded] Completed (Some(0), 1, 0, 0) [\"1/0\"");

    if let Some(proxy) = &proxy {
        // The submission raises the high-water mark, so the server is sure to write the mark.
        let mark_injector = proxy.high_water_mark_crash_injector();
        mark_injector.arm(0, timing, site.server.pid());
        let restart_after_crash = async {
            mark_injector.wait_for_kill().await;
            site.server.crash().await;
            site.server.start().await;
        };
        let (id, ()) = tokio::join!(run_job_to_its_end(&client, &job, "mark"), restart_after_crash);
        assert_eq!(describe_outcome(&site, &client, &id).await, outcome_without_crash, "{timing:?} the mark's write");
    }

    let earlier_jobs = client.list().await.len();
    for write in 0.. {
        crash_injector.arm(write, timing, site.server.pid());
        let request_id = write.to_string();
        let mut job_run = std::pin::pin!(run_job_to_its_end(&client, &job, &request_id));
        let ended_id = tokio::select! {
            id = &mut job_run => Some(id),
            () = crash_injector.wait_for_kill() => None,
        };
        if crash_injector.disarm() {
            // The job ended before the chosen write came, so every write has been covered.
            assert!(write >= 6, "a job's life had only {write} writes");
            return assert_eq!(client.list().await.len(), earlier_jobs + write + 1);
        }

        crash_injector.wait_for_kill().await;
        site.server.crash().await;
        site.server.start().await;
        let id = if let Some(id) = ended_id { id } else { job_run.await };
        assert_eq!(describe_outcome(&site, &client, &id).await, outcome_without_crash, "{timing:?} write {write}");
    }
}

#[tokio::test]
async fn a_crash_before_or_after_any_commit_does_not_change_a_jobs_outcome() {
    tokio::join!(
        crash_at_each_write(WriteTarget::Store, CrashTiming::Before, 1),
        crash_at_each_write(WriteTarget::Store, CrashTiming::After, 1)
    );
}

#[tokio::test]
async fn a_crash_before_or_after_any_write_to_the_cluster_does_not_change_a_two_replica_jobs_outcome() {
    tokio::join!(
        crash_at_each_write(WriteTarget::Cluster, CrashTiming::Before, 2),
        crash_at_each_write(WriteTarget::Cluster, CrashTiming::After, 2)
    );
}
