//! These tests check that a database which an earlier version wrote still gives the same answers. `tests/fixtures` has
//! one folder for each numbered format of the stored data.

use std::{fs, path::Path};

use marshalyard::{
    domain::base::time::from_proto,
    proto::{Reason, TaskState},
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{site::Site, support::*};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
/// The file in each fixture that records calls with their replies, and the tokens and ids needed to repeat them.
const ANSWERS_FILE: &str = "answers.json";
const PUBLIC_KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIBERERERERERERERERERERERERERERERERERERERERER";

/// Asserts that `actual` has everything that `recorded` has. It may have more, since a later version may add fields.
/// `path` says where in the reply the two values are.
#[track_caller]
fn assert_includes(actual: &Value, recorded: &Value, path: &str) {
    match (actual, recorded) {
        (Value::Object(_), Value::Object(fields)) => {
            fields.iter().for_each(|(key, recorded)| assert_includes(&actual[key], recorded, &format!("{path}.{key}")))
        }
        (Value::Array(actual), Value::Array(recorded)) if actual.len() == recorded.len() => {
            actual.iter().zip(recorded).for_each(|(actual, recorded)| assert_includes(actual, recorded, path))
        }
        // A migration prepends `set +e` to the scripts that may still run, so that they behave as before.
        (Value::String(actual), Value::String(recorded)) if path.ends_with(".script") => {
            assert!(actual == recorded || *actual == format!("set +e; {recorded}"), "{path}: {actual}")
        }
        _ => assert_eq!(actual, recorded, "{path}"),
    }
}

/// Calls `rpc`, and returns all of its replies as a JSON array.
async fn collect_replies(client: &Client, rpc: &str, request: &Value) -> Value {
    json!(collect_stream(client.open_stream(rpc, request.clone()).await.map(tonic::Response::new)).await.unwrap())
}

#[tokio::test]
async fn every_stored_format_opens_whole_and_its_queued_work_runs() {
    let formats = Vec::from_iter(fs::read_dir(FIXTURES).unwrap().map(|format| format.unwrap().path()));
    assert!(!formats.is_empty());
    for folder in formats.iter().map(|format| format.join(Site::DATABASE)) {
        let answers: Value = serde_json::from_slice(&fs::read(folder.join(ANSWERS_FILE)).unwrap()).unwrap();
        let recorded_text = |key: &str| answers[key].as_str().unwrap();
        let mut site = Site::new().await;
        site.import(&folder).await;
        site.server.set_token(recorded_text("admin_token"));
        let admin = site.server.start().await;

        for call in answers["calls"].as_array().unwrap() {
            let rpc = call["rpc"].as_str().unwrap();

            // The recorded replies were parsed from text, which may change a number's last digit. So the actual replies
            // make the same round trip.
            let actual = collect_replies(&admin, rpc, &call["request"]).await.to_string().parse().unwrap();
            assert_includes(&actual, &call["replies"], rpc);
        }

        // The stored request id still finds its job. That job runs once its virtual cluster is no longer drained.
        let ana = admin.with_token(recorded_text("user_token"));
        let queued = recorded_text("queued");
        let last_started = ana.list().await.into_iter().max_by_key(|task| from_proto(task.start_time)).unwrap();
        assert_eq!(ana.list_task_ids(json!({"order": "TASK_ORDER_STARTED"})).await[0], last_started.id);
        assert_eq!(ana.get("trained é").await.state(), TaskState::Paused);
        assert_eq!(ana.try_submit(answers["queued_spec"].clone(), "queued").await.unwrap().id, queued);
        admin.update_vc(json!({"name": "default"}), "drained").await;
        ana.wait_for_state(recorded_text("dependent"), TaskState::Succeeded).await;
        assert_eq!(ana.log(queued).await, "packed\n");
    }
}

#[tokio::test]
async fn the_scripts_that_format_1_stored_go_on_after_a_failed_command_as_they_did() {
    let folder = Path::new(FIXTURES).join("1").join(Site::DATABASE);
    let answers: Value = serde_json::from_slice(&fs::read(folder.join(ANSWERS_FILE)).unwrap()).unwrap();
    let mut site = Site::new().await;
    site.import(&folder).await;
    site.server.set_token(answers["admin_token"].as_str().unwrap());
    let ana = site.server.start().await.with_token(answers["user_token"].as_str().unwrap());

    let tasks = ana.list().await;
    let scripts =
        Vec::from_iter(tasks.iter().filter_map(|task| Some((task.state(), task.spec.as_ref()?.script.as_ref()?))));
    assert!(scripts.iter().any(|(state, _)| *state == TaskState::Paused));
    for (state, script) in scripts {
        assert_eq!(script.starts_with("set +e; "), !state.has_ended(), "{script}");
    }
}

/// Creates a user, a virtual cluster, a group, access entries, a storage, a template, a secret and an SSH key. Returns
/// the client of the user ana.
async fn fill_directory(admin: &Client) -> Client {
    let ana = admin.add_member("ana", "USER", "default").await;
    admin.add_vc(json!({"name": "vision", "drained": true, "quota": {"gpus": {"any": 4}, "gpusPerUser": 1}})).await;
    admin.call("CreateGroup", json!({"group": {"name": "lab", "members": ["ana"]}})).await;
    let ace = json!({"principal": {"group": "lab"}, "scope": ace_scope("vision"), "level": "LEVEL_COLLABORATOR"});
    admin.call("SetAce", json!({"ace": ace})).await;
    admin.add_storage("vision", "sets", "/srv/sets").await;
    admin.call("CreateUser", json!({"user": {"name": "portal", "actsForGroups": ["lab"]}})).await;
    let template = json!({"name": "long", "virtualCluster": "vision", "spec": {"maxRunTime": "12h"}});
    admin.call("PutTemplate", json!({"template": template})).await;
    admin.call("SetSecret", json!({"name": "word", "value": "said"})).await;
    admin.call("AddSshKey", json!({"publicKey": PUBLIC_KEY})).await;
    ana
}

/// Runs four tasks, which end up paused, succeeded, failed and killed. Returns the id of the paused job, which has
/// reported metrics and a checkpoint.
async fn run_jobs(ana: &Client) -> String {
    let reports = with_report_functions(r#"loss 1 0.5; loss 2 0.25; report 2 '"checkpoint": "/saved/2"'; sleep 300"#);
    let trained = json!({"name": "trained é", "script": reports, "labels": {"team": "a"}, "resources": {"gpus": 1}});
    let trained = ana.submit(trained).await;
    ana.wait_for_log_text(&trained, "/saved/2").await;
    ana.call("AddCommand", json!({"id": trained, "command": ["echo", "added"]})).await;
    let command = async || ana.call("ListCommands", json!({"id": trained})).await["commands"][0].take();
    wait_until("the command", async || command().await["endTime"].is_string()).await;
    ana.pause(&trained).await;
    ana.wait_for_state(&trained, TaskState::Paused).await;

    ana.run_and_get_log(json!({"script": "echo done", "jax": {"processes": 2}})).await;
    ana.wait_for_state(&ana.submit(json!({"script": "echo no; exit 3", "maxRetries": 1})).await, TaskState::Failed)
        .await;

    let shell = ana.launch("Shell", json!({})).await;
    ana.wait_for_task(&shell, "ready", |task| task.ready).await;
    ana.call("KillShell", json!({"id": shell})).await;
    ana.wait_for_state(&shell, TaskState::Killed).await;
    trained
}

#[tokio::test]
#[ignore = "writes the fixture of the format that YARD_FORMAT names; see docs/reference/testing.md"]
async fn write_a_fixture() {
    let folder = Path::new(FIXTURES).join(std::env::var("YARD_FORMAT").expect("YARD_FORMAT")).join(Site::DATABASE);
    assert!(!folder.exists(), "a fixture is never written again");
    let mut site = Site::new().await;
    site.server.config["local"]["gpus"] = json!(4);
    // A local replica's stored definition includes these variables, so they get values that suit any machine.
    site.server.env.extend([
        ("PATH", "/usr/bin:/bin".into()),
        ("LD_LIBRARY_PATH", "/usr/lib".into()),
        ("USER", "yard".into()),
    ]);
    site.server.config["notifications"] = json!({"allowed_hosts": ["127.0.0.1"]});
    let admin = site.server.start().await;
    let ana = fill_directory(&admin).await;
    let trained = run_jobs(&ana).await;
    let receiver = WebhookReceiver::start().await;
    receiver.add_channel(&admin, "hook", json!({"on": ["failed"]})).await;
    admin
        .wait_for_state(&admin.submit(json!({"script": "false", "stallTimeout": "15m"})).await, TaskState::Failed)
        .await;
    let is_delivered = async || admin.call("ListDeliveries", json!({})).await.to_string().contains("STATE_DELIVERED");
    wait_until("the notification to be delivered", is_delivered).await;
    admin.grant("ana", "ADMIN", &trained).await;

    // A drained virtual cluster starts no task. Both are drained from here on, so the tasks below are stored as
    // waiting.
    admin.update_vc(json!({"name": "default", "drained": true}), "").await;
    let code = ana.upload_code(&tar_gz_archive(&[("note", b"packed\n")])).await.unwrap();
    let queued_spec = json!({"script": "cat note", "code": code});
    let queued = ana.try_submit(queued_spec.clone(), "queued").await.unwrap().id;
    let dependent = ana.submit(json!({"script": "true", "after": [queued]})).await;
    let sweep_spec = json!({
        "virtualCluster": "vision", "template": "long", "script": "true", "resources": {"gpus": 1},
        "matrix": {"LR": [1, 2]},
    });
    let sweep = ana.submit_sweep(json!([sweep_spec])).await;
    ana.launch("Notebook", json!({"virtualCluster": "vision", "mounts": [{"storage": "sets"}]})).await;
    ana.launch("Tensorboard", json!({"virtualCluster": "vision", "tensorboard": {"sources": [{"storage": "sets"}]}}))
        .await;
    let is_settled = async || ana.list().await.iter().all(|task| task.reason() != Reason::AwaitingCapacity);
    wait_until("the scheduler to set every waiting task aside", is_settled).await;

    // Record the replies that later versions must still give.
    let lists = ["Users", "Groups", "Tokens", "Secrets", "SshKeys", "Aces", "Storages", "Usage", "AuditRecords"];
    let mut requests = Vec::from_iter(lists.map(|list| (format!("List{list}"), json!({}))));
    let mut add_request = |rpc: &str, request: Value| requests.push((rpc.into(), request));
    add_request("ListTemplates", json!({"virtualCluster": "vision"}));
    ["ListVirtualClusters", "ListChannels", "ListDeliveries"].iter().for_each(|rpc| add_request(rpc, json!({})));
    add_request("GetSweep", json!({"id": sweep}));
    add_request("ListUsage", json!({"includeTasksWithoutGpus": true, "labelKeys": ["team"]}));
    add_request("WatchEvents", json!({"replayOnly": true}));
    add_request("ListTasks", json!({"filter": {"allOwners": true, "labels": {"team": "a"}}}));
    add_request("ListTasks", json!({"filter": {"sweepId": sweep, "states": ["TASK_STATE_UNAPPROVED"]}}));
    ["ListMetrics", "ListCheckpoints", "ListCommands"].iter().for_each(|rpc| add_request(rpc, json!({"id": trained})));
    for task in ana.list().await {
        add_request("GetTask", json!({"id": task.id}));
        add_request("StreamLogs", json!({"taskId": task.id}));
    }
    let mut calls = Vec::new();
    for (rpc, request) in requests {
        let mut replies = collect_replies(&admin, &rpc, &request).await;
        // Reading the fixture is a call too, so the admin will have been seen later.
        if rpc == "ListUsers" {
            replies[0]["users"][0].as_object_mut().unwrap().remove("lastSeenTime");
        }
        calls.push(json!({"replies": replies, "rpc": rpc, "request": request}));
    }

    site.server.stop(Signal::SIGTERM).await;
    fs::create_dir_all(&folder).unwrap();
    site.export(&folder).await;
    let answers = json!({
        "admin_token": admin.token(), "user_token": ana.token(), "calls": calls,
        "queued": queued, "queued_spec": queued_spec, "dependent": dependent,
    });
    fs::write(folder.join(ANSWERS_FILE), format!("{answers}\n")).unwrap();
}
