//! One job after another, each with a crash at the next write of its life, ends as one with no crash does.

use marshalyard::proto::{EventType, TaskState};
use serde_json::{Value, json};

use crate::{
    postgres::tap,
    site::{Site, start_recording_spec},
    support::*,
    tripwire::Side,
};

#[derive(PartialEq)]
enum Writes {
    ToTheStore,
    ToTheCluster,
}

/// Returns its id.
async fn live(client: &Client, job: &Value, request_id: &str) -> String {
    let mut id = String::new();
    wait_until("a submission", async || {
        client.try_submit(job.clone(), request_id).await.map(|task| id = task.id).is_ok()
    })
    .await;
    wait_until("its end", async || client.try_get(&id).await.is_ok_and(|task| task.state().has_ended())).await;
    id
}

/// All that must not depend on a crash. Whether it was seen to run may.
async fn outcome(site: &Site, client: &Client, id: &str) -> String {
    wait_until("its objects to go", async || site.task_object_names().await.is_empty()).await;
    let (task, log) = (client.get(id).await, client.log(id).await);
    let changes = client.events(id).await.into_iter().filter(|event| event.r#type() == EventType::State);
    let states = Vec::from_iter(changes.map(|event| event.state()).filter(|state| *state != TaskState::Running));
    let counts = (task.exit_code, task.attempts.len(), task.retries, task.faults);
    format!("{states:?} {:?} {counts:?} {:?} {log:?}", task.reason(), site.recorded_starts(id))
}

async fn crash_at_each(writes: Writes, side: Side, replicas: u32) {
    let mut site = Site::new().await;
    let tripwire = if writes == Writes::ToTheCluster { Some(site.add_proxy().await) } else { None };
    let (tripwire, _proxy) = (tripwire.as_ref().map(|proxy| proxy.tripwire()).unwrap_or_default(), tripwire);
    if writes == Writes::ToTheStore {
        site.server.config["database_url"] = json!(tap(&site.database_url, tripwire.clone()).await);
    }
    site.server.config["kubernetes"]["network_policies"] = json!(true);
    let client = site.server.start().await;
    site.add_start_record_storage(&client).await;
    client.call("SetSecret", json!({"name": "word", "value": "said"})).await;
    let mut job = start_recording_spec("echo $WORD");
    (job["secretEnv"], job["pytorch"]) =
        (json!({"WORD": "word"}), json!((replicas > 1).then(|| json!({"nodes": replicas}))));

    let calm = outcome(&site, &client, &live(&client, &job, "calm").await).await;
    assert_contains(&calm, "Succeeded] Completed (Some(0), 1, 0, 0) [\"1/0\"");
    for write in 0.. {
        tripwire.arm(write, side, site.server.pid());
        let request_id = write.to_string();
        let mut life = std::pin::pin!(live(&client, &job, &request_id));
        let ended = tokio::select! { id = &mut life => Some(id), () = tripwire.tripped() => None };
        if tripwire.disarm() {
            assert!(write >= 6, "a job's life had only {write} writes");
            return assert_eq!(client.list().await.len(), write + 2);
        }
        tripwire.tripped().await;
        site.server.crash().await;
        site.server.start().await;
        let id = if let Some(id) = ended { id } else { life.await };
        assert_eq!(outcome(&site, &client, &id).await, calm, "{side:?} write {write}");
    }
}

#[tokio::test]
async fn before_and_after_each_commit() {
    tokio::join!(crash_at_each(Writes::ToTheStore, Side::Before, 1), crash_at_each(Writes::ToTheStore, Side::After, 1));
}

#[tokio::test]
async fn before_and_after_each_write_to_the_cluster_for_two_replicas() {
    tokio::join!(
        crash_at_each(Writes::ToTheCluster, Side::Before, 2),
        crash_at_each(Writes::ToTheCluster, Side::After, 2)
    );
}
