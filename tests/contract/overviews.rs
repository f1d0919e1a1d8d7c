//! These tests cover the reads that give an overview: counts of tasks, a queue's order, free GPUs, use over time, and
//! the paging and searching of a log.

use std::time::Duration;

use jiff::Timestamp;
use marshalyard::proto::{StreamLogsResponse, TaskState};
use serde_json::{Value, json};

use crate::{site::Site, support::*};

async fn read_stream(client: &Client, rpc: &str, request: Value) -> Vec<Value> {
    collect_stream(client.open_stream(rpc, request).await.map(tonic::Response::new)).await.unwrap()
}

fn gpu_job(name: &str, gpus: i32) -> Value {
    json!({"name": name, "script": "sleep 300", "resources": {"gpus": gpus}})
}

/// Starts a server whose machine has four GPUs. Returns the site and the admin's client.
async fn start_with_four_gpus() -> (Site, Client) {
    let mut site = Site::new_without_pods().await;
    site.server.config["local"]["gpus"] = json!(4);
    let admin = site.server.start().await;
    (site, admin)
}

#[tokio::test]
async fn a_queue_is_listed_in_the_schedulers_order_and_a_member_sees_only_their_own_places_and_counts() {
    let (_site, admin) = start_with_four_gpus().await;
    let ana = admin.add_member("ana", "USER", "default").await;
    admin.wait_for_state(&admin.submit(gpu_job("running", 3)).await, TaskState::Running).await;
    admin.submit(gpu_job("older", 2)).await;
    ana.submit(gpu_job("of-a-user-who-has-used-less", 2)).await;
    admin.submit(json!({"name": "urgent", "script": "true", "resources": {"gpus": 2}, "priority": 200})).await;

    let places = async |client: &Client| {
        let queue = client.call("ListQueue", json!({})).await;
        let describe = |task: &Value| {
let place = format!("{}/{} {}", task["position"], queue["length"], task["name"]);
place.replace('"', "") };
        Vec::from_iter(queue["tasks"].as_array().into_iter().flatten().map(describe))
    };
    let expected = ["1/3 urgent", "2/3 of-a-user-who-has-used-less", "3/3 older"];
    wait_until("the order of fair share", async || places(&admin).await == expected).await;
    assert_eq!(places(&ana).await, [expected[1]]);

    let filter = json!({"filter": {"allOwners": true, "states": ["TASK_STATE_QUEUED", "TASK_STATE_RUNNING"]}});
    let counts = async |client: &Client| {
        let reply = client.call("CountTasks", filter.clone()).await;
        Vec::from_iter(reply["counts"].as_array().unwrap().iter().map(|count| count["count"].clone()))
    };
    assert_eq!(counts(&admin).await, ["3", "1"]);
    assert_eq!(counts(&ana).await, [json!("1"), Value::Null]);
}

#[tokio::test]
async fn free_gpus_leave_out_another_teams_tasks_and_use_over_time_adds_up_to_the_whole() {
    let (_site, admin) = start_with_four_gpus().await;
    admin.add_vc(json!({"name": "other"})).await;
    let ana = admin.add_member("ana", "USER", "other").await;
    let since = Timestamp::now() - Duration::from_secs(3 * 3600);
    admin.run_and_get_log(json!({"script": "sleep 0.2", "resources": {"gpus": 1}})).await;
    admin.wait_for_state(&admin.submit(gpu_job("running", 3)).await, TaskState::Running).await;

    let node = ana.call("ListNodes", json!({})).await["nodes"][0].take();
    assert_eq!((node.get("usedGpus"), &node["freeGpus"]), (None, &json!("1")));

    let until = Timestamp::now() + Duration::from_secs(3600);
    let request = json!({"since": since.to_string(), "until": until.to_string(), "intervals": 2});
    let record = admin.call("ListUsage", request).await["records"][0].take();
    assert!(record["gpuHours"].as_f64().unwrap() >= 0.2 / 3600.0);
    assert_eq!(record["intervalGpuHours"], json!([0.0, record["gpuHours"]]));
}

#[tokio::test]
async fn a_log_pages_backwards_without_a_gap_and_a_search_leads_to_its_lines() {
    let (_site, client) = Site::started_without_pods().await;
    let id = client.submit(script_spec("seq 1 700; sleep 1; seq 701 1000; printf unfinished")).await;
    client.wait_for_state(&id, TaskState::Succeeded).await;
    let read = async |request: Value| {
        let messages = read_stream(&client, "StreamLogs", request).await;
        let first_cursor = messages[0]["cursor"].clone();
        let data = messages.into_iter().flat_map(|message| message_from_json::<StreamLogsResponse>(message).data);
        (first_cursor, String::from_utf8(data.collect()).unwrap())
    };

    let mut pages = Vec::new();
    let mut end = json!(i64::MAX.to_string());
    while end != "0" {
        let page;
        (end, page) = read(json!({"taskId": id, "tail": 130, "endCursor": end})).await;
        pages.insert(0, page);
    }
    assert_eq!(pages.concat(), client.log(&id).await);
    assert!(pages[1..].iter().all(|page| page.lines().count() == 130), "{pages:?}");

    let found = read_stream(&client, "SearchLog", json!({"taskId": id, "text": "99", "maxMatches": 2})).await.remove(0);
    assert_eq!((&found["matches"][0]["excerpt"], &found["matches"][1]["excerpt"]), (&json!("99"), &json!("199")));
    assert_eq!(found["hasMore"], true);
    let (_, from_match) = read(json!({"taskId": id, "cursor": found["matches"][1]["cursor"]})).await;
    assert!(from_match.starts_with("199\n200\n"), "{from_match}");
}
