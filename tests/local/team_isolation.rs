//! Tests that a user outside a virtual cluster (one team's share of the cluster) can learn nothing about its tasks, not
//! even that they exist.

use marshalyard::proto::TaskState;
use serde_json::{Value, json};

use crate::{site::Site, support::*};

/// Asks about task `id` and virtual cluster `vc` in many ways, and returns the answers with both names replaced by `*`.
async fn masked_answers(client: &Client, id: &str, vc: &str) -> Vec<String> {
    let mut calls = vec![
        ("GetVirtualCluster", json!({"name": vc})),
        ("ListTasks", json!({"filter": {"virtualCluster": vc}})),
        ("ListTasks", json!({"filter": {"allOwners": true}})),
        ("ListJobs", json!({"filter": {"owner": "ana", "labels": {"project": "hidden"}}})),
        ("WatchEvents", json!({"replayOnly": true})),
        ("SubmitJob", json!({"spec": {"script": "true", "virtualCluster": vc}})),
        ("ListAuditRecords", json!({"virtualCluster": vc})),
        ("ListAces", json!({"scope": {"virtualCluster": vc}})),
        ("CheckAccess", json!({"scope": {"virtualCluster": vc}})),
        ("CountTasks", json!({"filter": {"allOwners": true}})),
        ("ListQueue", json!({"virtualCluster": vc})),
    ];

    // Call every RPC that can name a task, with the whole id and with two prefixes.
    let mut calls_by_id = Vec::new();
    for id in [id, &id[..4], &id[..13]] {
        for rpc in all_rpcs() {
            let task_fields = [
                ("id", json!(id)),
                ("task_id", json!(id)),
                ("scope", json!({"taskId": id})),
                ("priorities", json!([{"id": id, "priority": 200}])),
                ("ace", json!({"scope": {"taskId": id}, "principal": {"user": "eve"}, "level": "LEVEL_ADMIN"})),
            ];
            let has_field = |field: &str| {
                rpc.input().get_field_by_name(field).is_some_and(|field| field.kind().as_enum().is_none())
            };
            let requests = task_fields
                .into_iter()
                .filter(|(field, _)| has_field(field))
                .map(|(field, value)| json!({field: value}));
            calls_by_id.extend(requests.map(|request| (rpc.name().to_owned(), request)));
        }
        calls.push(("StreamLogs", json!({"taskId": id, "cursor": "999999", "attempt": 9, "replica": "x"})));
    }
    assert!(calls_by_id.len() >= 3 * 17);
    calls.extend(calls_by_id.iter().map(|(rpc, request)| (rpc.as_str(), request.clone())));

    let mut answers = Vec::new();
    for (rpc, request) in calls {
        let answer = client.try_call(rpc, request).await.map_err(|status| (status.code(), status.message().to_owned()));
        let mut text = format!("{rpc} {answer:?}");
        for name in [id, &id[..13], &id[..4], vc] {
            text = text.replace(name, "*");
        }
        answers.push(text);
    }
    answers
}

/// Starts a server, and returns the clients of the admin, of `ana` (a user of `vision`) and of `eve` (admin of
/// `speech`).
async fn start_with_two_teams() -> (Site, Client, Client, Client) {
    let (site, admin) = Site::started_with(json!({"local": {"gpus": 2}})).await;
    for name in ["vision", "speech"] {
        admin.add_vc(json!({"name": name})).await;
    }
    let ana = admin.add_member("ana", "USER", "vision").await;
    let eve = admin.add_member("eve", "ADMIN", "speech").await;
    (site, admin, ana, eve)
}

/// Returns the spec of a job whose name, label and output are all `hidden`.
fn hidden_job() -> Value {
    json!({
        "name": "hidden",
        "labels": {"project": "hidden"},
        "script": "echo hidden; sleep 300",
        "resources": {"gpus": 1},
    })
}

#[tokio::test]
async fn an_outsider_is_answered_the_same_whether_or_not_a_task_exists() {
    let (_site, admin, ana, eve) = start_with_two_teams().await;
    let answers_without_task = masked_answers(&eve, "fedcba98-7654-4321-8fed-cba987654321", "nowhere").await;

    let id = ana.submit(hidden_job()).await;
    ana.wait_for_log_text(&id, "hidden").await;
    assert_eq!(masked_answers(&eve, &id, "vision").await, answers_without_task);
    assert_eq!(ana.get(&id).await.state(), TaskState::Running);
    // Of a node, Eve learns only how many GPUs are free.
    let node = json!({"name": "localhost", "gpus": "2", "freeGpus": "1", "ready": true});
    assert_eq!(eve.call("ListNodes", json!({})).await, json!({"nodes": [node]}));

    // Eve's attempts are audited in `vision`, and the records that she can read do not reveal the id.
    assert!(!eve.call("ListAuditRecords", json!({"pageSize": 1000})).await.to_string().contains(&id[..13]));
    let vision_records = admin.audit_lines(json!({"virtualCluster": "vision", "user": "eve"})).await;
    assert!(vision_records.contains(&"eve KillJob NOT_FOUND".to_owned()), "{vision_records:?}");
}

#[tokio::test]
async fn a_stream_of_all_events_carries_only_those_of_visible_tasks() {
    let (_site, _, ana, eve) = start_with_two_teams().await;
    let mut stream = eve.open_stream("WatchEvents", json!({})).await.unwrap();

    ana.run_and_get_log(script_spec("true")).await;
    let own = eve.submit(script_spec("true")).await;

    assert_eq!(next_message(&mut stream).await.unwrap().unwrap()["event"]["taskId"], own);
}

#[tokio::test]
async fn a_request_id_leads_to_no_task_that_its_sender_cannot_see() {
    let (_site, admin, ana, eve) = start_with_two_teams().await;
    let first = ana.try_submit(hidden_job(), "r1").await.unwrap();
    assert_ne!(eve.try_submit(hidden_job(), "r1").await.unwrap().id, first.id);

    admin.revoke("ana", "vision").await;
    admin.grant("ana", "USER", "speech").await;
    for spec in [hidden_job(), script_spec("false")] {
        let refusal = ana.call_expecting_error("SubmitJob", json!({"spec": spec, "requestId": "r1"})).await;
        assert!(refusal.starts_with("AlreadyExists") && !refusal.contains(&first.id[..8]), "{refusal}");
    }
}

#[tokio::test]
async fn a_new_team_inherits_nothing_from_one_that_had_its_name() {
    let (_site, admin, ana, eve) = start_with_two_teams().await;
    let id = ana.submit(hidden_job()).await;
    admin.add_storage("vision", "sets", "/srv/sets").await;
    admin.call("PutTemplate", json!({"template": {"name": "hidden", "virtualCluster": "vision"}})).await;

    let refusal = admin.call_expecting_error("DeleteVirtualCluster", json!({"name": "vision"})).await;
    assert_contains(refusal, "have not ended (1)");
    ana.kill(&id).await;
    admin.wait_for_state(&id, TaskState::Killed).await;
    admin.call("DeleteVirtualCluster", json!({"name": "vision"})).await;
    admin.add_vc(json!({"name": "vision"})).await;
    admin.grant("eve", "ADMIN", "vision").await;

    assert_contains(eve.call_expecting_error("GetTask", json!({"id": id})).await, "NotFound");
    assert_eq!((eve.list_task_ids(json!({"allOwners": true})).await, eve.events("").await), (vec![], vec![]));
    assert_eq!(
        eve.audit_lines(json!({"virtualCluster": "vision"})).await,
        ["admin CreateVirtualCluster OK", "admin SetAce OK"]
    );
    for list in ["ListStorages", "ListTemplates"] {
        assert_eq!(eve.call(list, json!({})).await, json!({}));
    }
    assert_contains(ana.call_expecting_error("GetVirtualCluster", json!({"name": "vision"})).await, "PermissionDenied");
    assert_eq!(admin.get(&id).await.virtual_cluster, "vision");
}
