//! These tests cover finding tasks and sweeps by their names, and changing a task's name and labels.

use marshalyard::proto::TaskState;
use serde_json::{Value, json};

use crate::{site::Site, support::*};

/// Starts a server on which no task starts.
async fn start_drained() -> (Site, Client) {
    let (site, admin) = Site::started_without_pods().await;
    admin.update_vc(json!({"name": "default", "drained": true}), "").await;
    (site, admin)
}

fn named_job(name: &str) -> Value {
    json!({"script": "true", "name": name})
}

#[tokio::test]
async fn a_name_stands_for_the_only_unfinished_task_or_else_the_newest_and_is_never_guessed_to_destroy() {
    let (_site, admin) = start_drained().await;
    let older = admin.submit(named_job("train")).await;
    let newer = admin.submit(named_job("train")).await;
    let ana = admin.add_member("ana", "COLLABORATOR", "default").await;
    assert_contains(ana.try_get("train").await.unwrap_err().message(), "you have no task named \"train\"");
    ana.submit(named_job("train")).await;

    assert_eq!(admin.get("train").await.id, newer);
    for (rpc, request) in [("KillJob", json!({"id": "train"})), ("KillTasks", json!({"ids": ["train"]}))] {
        assert_contains(admin.call_expecting_error(rpc, request).await, "you have several tasks named \"train\"");
    }

    admin.kill(&newer).await;
    assert_eq!(admin.kill("train").await.id, older);
    assert_eq!(admin.get("train").await.id, newer);
    assert_contains(admin.call_expecting_error("DeleteTask", json!({"id": "train"})).await, "several tasks");
    admin.call("DeleteTask", json!({"id": newer})).await;
    assert_eq!(admin.call("DeleteTask", json!({"id": "train"})).await["id"], older);
}

#[tokio::test]
async fn a_name_cannot_hide_an_id_and_a_call_says_what_an_unfit_id_is() {
    let (_site, admin) = start_drained().await;
    let job = admin.submit(named_job("first")).await;
    admin.submit(named_job(&job[..8])).await;
    admin.submit(named_job(&job)).await;
    let sweep = admin.submit_sweep(json!([{"script": "true", "name": "grid", "matrix": {"X": [1]}}])).await;

    assert_eq!(admin.get(&job).await.name, "first");
    assert_contains(admin.try_get(&job[..8]).await.unwrap_err().message(), "both a name and the start of an id");
    for (rpc, id, message) in [
        ("GetTask", sweep.as_str(), "is a sweep; name one of its jobs"),
        ("PauseJob", "grid", "grid is a sweep"),
        ("GetSweep", "first", "first is a job, not a sweep"),
        ("GetNotebook", "first", "first is a job, not a notebook"),
    ] {
        assert_contains(admin.call_expecting_error(rpc, json!({"id": id})).await, message);
    }
}

#[tokio::test]
async fn lists_filter_by_name_and_by_parameter_and_sort_across_pages() {
    let (_site, admin) = start_drained().await;
    for (name, priority) in [("b 100%", 110), ("A_net", 130), ("c", 120)] {
        admin.submit(json!({"script": "true", "name": name, "priority": priority})).await;
    }
    let grid = json!({"script": "true", "name": "grid", "matrix": {"LR": ["0.1", "0.11"], "XLR": ["0.1", "a\"b"]}});
    let sweep = admin.submit_sweep(json!([grid])).await;
    let list_names = async |filter: Value| {
        let mut names = Vec::new();
        let mut request = json!({"filter": filter, "pageSize": 2, "pageToken": ""});
        while !request["pageToken"].is_null() {
            let mut page = admin.call("ListTasks", request.clone()).await;
            let tasks = page["tasks"].as_array().into_iter().flatten();
            names.extend(tasks.map(|task| task["name"].as_str().unwrap().to_owned()));
            request["pageToken"] = page["nextPageToken"].take();
        }
        names
    };

    assert_eq!(list_names(json!({"nameContains": "a_N"})).await, ["A_net"]);
    assert_eq!(list_names(json!({"nameContains": "%"})).await, ["b 100%"]);
    assert_eq!(list_names(json!({"name": "A_net"})).await, ["A_net"]);
    for other_name in ["a_net", "A_ne"] {
        assert_eq!(list_names(json!({"name": other_name})).await, [""; 0]);
    }
    assert_eq!(list_names(json!({"parameters": {"LR": "0.1"}})).await, ["grid LR=0.1 XLR=a\"b", "grid LR=0.1 XLR=0.1"]);
    assert_eq!(list_names(json!({"parameters": {"LR": "0.11", "XLR": "a\"b"}})).await, ["grid LR=0.11 XLR=a\"b"]);
    assert_eq!(list_names(json!({"order": "TASK_ORDER_NAME"})).await[..3], ["A_net", "b 100%", "c"]);
    let by_priority = list_names(json!({"order": "TASK_ORDER_PRIORITY"})).await;
    assert_eq!(by_priority.len(), 7);
    assert_eq!(by_priority[..4], ["A_net", "c", "b 100%", "grid LR=0.11 XLR=a\"b"]);

    let later_sweep = admin.submit_sweep(json!([named_job("other")])).await;
    let first_page = admin.call("ListSweeps", json!({"pageSize": 1})).await;
    let second_page = admin.call("ListSweeps", json!({"pageToken": first_page["nextPageToken"]})).await;
    assert_eq!(first_page["sweeps"][0]["id"], later_sweep);
    assert_eq!(second_page["sweeps"][0]["id"], sweep);
    assert_eq!(admin.call("ListSweeps", json!({"filter": {"nameContains": "GRID"}})).await, second_page);
}

#[tokio::test]
async fn an_update_changes_what_finds_a_task_and_stays_within_the_maximum() {
    let (site, admin) = start_drained().await;
    admin.update_vc(json!({"name": "default", "maximums": {"runTime": "48h"}}), "").await;
    let id = admin.submit(json!({"script": "true", "name": "draft", "labels": {"a": "1", "b": "1"}})).await;
    let update = async |arguments: &[&str]| site.server.run_yard(&[&["update", &id], arguments].concat()).await;

    update(&["--set", "name=final", "--set", "max_run_time=24h", "--set", "max_retries=2"]).await.expect_success();
    let spec = admin.get("final").await.submitted_spec.unwrap();
    assert_eq!((spec.name(), spec.max_run_time(), spec.max_retries()), ("final", "24h", 2));
    assert!(admin.try_get("draft").await.is_err());
    assert_eq!(
        admin.events(&id).await.pop().unwrap().message,
        "admin set max_retries to 2, max_run_time to 24h, name to \"final\"."
    );

    update(&["--unset", "max_run_time"]).await.expect_success();
    assert_eq!(admin.get(&id).await.spec.unwrap().max_run_time(), "48h");
    for (assignment, message) in [
        ("max_run_time=49h", "max_run_time: 49h is more than the maximum of 48h"),
        ("max_retries=-1", "max_retries: -1 is out of range"),
        ("name=", "name: is empty"),
        ("image=other", "\"image\" cannot change"),
    ] {
        assert_contains(update(&["--set", assignment]).await.expect_failure(), message);
    }

    admin.kill(&id).await;
    assert_contains(update(&["--set", "max_retries=3"]).await.expect_failure(), "only its name and labels");
    update(&["--set", "labels.c=1", "--unset", "labels.a"]).await.expect_success();
    for (label, is_found) in [("a", false), ("b", true), ("c", true)] {
        assert_eq!(admin.list_task_ids(json!({"labels": {label: "1"}})).await.len(), usize::from(is_found), "{label}");
    }
    assert_eq!(admin.get(&id).await.state(), TaskState::Killed);
}

#[tokio::test]
async fn lists_sort_by_times_with_a_running_task_counted_until_now_and_a_task_that_never_ran_last() {
    let (_site, client) = Site::started_without_pods().await;
    let running = client.submit(script_spec("sleep 300")).await;
    client.wait_for_state(&running, TaskState::Running).await;
    let slow = client.submit(script_spec("sleep 1")).await;
    client.wait_for_state(&slow, TaskState::Succeeded).await;
    let waiting = client.submit(json!({"script": "true", "after": [running]})).await;

    for (order, expected) in [
        ("STARTED", [&slow, &running, &waiting]),
        ("DURATION", [&running, &slow, &waiting]),
        ("ENDED", [&slow, &waiting, &running]),
        ("GPUS", [&waiting, &slow, &running]),
    ] {
        let ids = client.list_task_ids(json!({"order": format!("TASK_ORDER_{order}")})).await;
        assert_eq!(Vec::from_iter(&ids), expected, "{order}");
    }
}
