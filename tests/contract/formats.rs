//! Databases that earlier versions wrote, in `tests/fixtures`, still give the answers that they gave then.

use std::{fs, path::Path};

use marshalyard::proto::{Reason, TaskState};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{site::Site, support::*};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
const ANSWERS: &str = "answers.json";
const PUBLIC_KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIBERERERERERERERERERERERERERERERERERERERERER";

/// A later version may add fields.
#[track_caller]
fn assert_includes(now: &Value, then: &Value, place: &str) {
    match (now, then) {
        (Value::Object(_), Value::Object(fields)) => {
            fields.iter().for_each(|(key, then)| assert_includes(&now[key], then, &format!("{place}.{key}")))
        }
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            now.iter().zip(then).for_each(|(now, then)| assert_includes(now, then, place))
        }
        // A migration keeps the behaviour of the scripts that may still run.
        (Value::String(now), Value::String(then)) if place.ends_with(".script") => {
            assert!(now == then || *now == format!("set +e; {then}"), "{place}: {now}")
        }
        _ => assert_eq!(now, then, "{place}"),
    }
}

async fn replies(client: &Client, rpc: &str, request: &Value) -> Value {
    json!(collect_stream(client.open_stream(rpc, request.clone()).await.map(tonic::Response::new)).await.unwrap())
}

#[tokio::test]
async fn every_stored_format_opens_whole_and_its_queued_work_runs() {
    let formats = Vec::from_iter(fs::read_dir(FIXTURES).unwrap().map(|format| format.unwrap().path()));
    assert!(!formats.is_empty());
    for folder in formats.iter().map(|format| format.join(Site::DATABASE)) {
        let then: Value = serde_json::from_slice(&fs::read(folder.join(ANSWERS)).unwrap()).unwrap();
        let (text, mut site) = (|key: &str| then[key].as_str().unwrap(), Site::new().await);
        site.import(&folder).await;
        site.server.set_token(text("admin_token"));
        let admin = site.server.start().await;
        for call in then["calls"].as_array().unwrap() {
            let rpc = call["rpc"].as_str().unwrap();
            // Read from text as the stored ones are, which may cost a number its last digit.
            let now = replies(&admin, rpc, &call["request"]).await.to_string().parse().unwrap();
            assert_includes(&now, &call["replies"], rpc);
        }
        let (ana, queued) = (admin.with_token(text("user_token")), text("queued"));
        assert_eq!(ana.try_submit(then["queued_spec"].clone(), "queued").await.unwrap().id, queued);
        admin.update_vc(json!({"name": "default"}), "drained").await;
        ana.wait_for_state(text("dependent"), TaskState::Succeeded).await;
        assert_eq!(ana.log(queued).await, "packed\n");
    }
}

#[tokio::test]
async fn the_scripts_that_format_1_stored_go_on_after_a_failed_command_as_they_did() {
    let folder = Path::new(FIXTURES).join("1").join(Site::DATABASE);
    let then: Value = serde_json::from_slice(&fs::read(folder.join(ANSWERS)).unwrap()).unwrap();
    let mut site = Site::new().await;
    site.import(&folder).await;
    site.server.set_token(then["admin_token"].as_str().unwrap());
    let ana = site.server.start().await.with_token(then["user_token"].as_str().unwrap());
    let tasks = ana.list().await;
    let scripts =
        Vec::from_iter(tasks.iter().filter_map(|task| Some((task.state(), task.spec.as_ref()?.script.as_ref()?))));
    assert!(scripts.iter().any(|(state, _)| *state == TaskState::Paused));
    for (state, script) in scripts {
        assert_eq!(script.starts_with("set +e; "), !state.has_ended(), "{script}");
    }
}

/// Returns ana.
async fn fill_directory(admin: &Client) -> Client {
    let ana = admin.add_member("ana", "USER", "default").await;
    admin.add_vc(json!({"name": "vision", "drained": true, "quota": {"gpus": {"any": 4}, "gpusPerUser": 1}})).await;
    admin.call("CreateGroup", json!({"group": {"name": "lab", "members": ["ana"]}})).await;
    let ace = json!({"principal": {"group": "lab"}, "scope": ace_scope("vision"), "level": "LEVEL_COLLABORATOR"});
    admin.call("SetAce", json!({"ace": ace})).await;
    admin.add_storage("vision", "sets", "/srv/sets").await;
    let template = json!({"name": "long", "virtualCluster": "vision", "spec": {"maxRunTime": "12h"}});
    admin.call("PutTemplate", json!({"template": template})).await;
    admin.call("SetSecret", json!({"name": "word", "value": "said"})).await;
    admin.call("AddSshKey", json!({"publicKey": PUBLIC_KEY})).await;
    ana
}

/// Returns the job that has reported.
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
    // A local replica's definition has these.
    site.server.env.extend([
        ("PATH", "/usr/bin:/bin".into()),
        ("LD_LIBRARY_PATH", "/usr/lib".into()),
        ("USER", "yard".into()),
    ]);
    let admin = site.server.start().await;
    let ana = fill_directory(&admin).await;
    let trained = run_jobs(&ana).await;
    admin.grant("ana", "ADMIN", &trained).await;

    admin.update_vc(json!({"name": "default", "drained": true}), "").await;
    let queued_spec = json!({"script": "cat note", "code": ana.upload_code(&tar_gz_archive(&[("note", b"packed\n")])).await.unwrap()});
    let queued = ana.try_submit(queued_spec.clone(), "queued").await.unwrap().id;
    let dependent = ana.submit(json!({"script": "true", "after": [queued]})).await;
    let swept = json!({"virtualCluster": "vision", "template": "long", "script": "true", "resources": {"gpus": 1}, "matrix": {"LR": [1, 2]}});
    let sweep = ana.submit_sweep(json!([swept])).await;
    ana.launch("Notebook", json!({"virtualCluster": "vision", "mounts": [{"storage": "sets"}]})).await;
    ana.launch("Tensorboard", json!({"virtualCluster": "vision", "tensorboard": {"sources": [{"storage": "sets"}]}}))
        .await;
    let is_at_rest = async || ana.list().await.iter().all(|task| task.reason() != Reason::AwaitingCapacity);
    wait_until("all to be set aside", is_at_rest).await;

    let lists = ["Users", "Groups", "Tokens", "Secrets", "SshKeys", "Aces", "Storages", "Usage", "AuditRecords"];
    let mut questions = Vec::from_iter(lists.map(|list| (format!("List{list}"), json!({}))));
    let mut ask = |rpc: &str, request: Value| questions.push((rpc.into(), request));
    ask("ListTemplates", json!({"virtualCluster": "vision"}));
    ask("ListVirtualClusters", json!({}));
    ask("GetSweep", json!({"id": sweep}));
    ask("WatchEvents", json!({"replayOnly": true}));
    ask("ListTasks", json!({"filter": {"allOwners": true, "labels": {"team": "a"}}}));
    ask("ListTasks", json!({"filter": {"sweepId": sweep, "states": ["TASK_STATE_UNAPPROVED"]}}));
    ["ListMetrics", "ListCheckpoints", "ListCommands"].iter().for_each(|rpc| ask(rpc, json!({"id": trained})));
    for task in ana.list().await {
        ask("GetTask", json!({"id": task.id}));
        ask("StreamLogs", json!({"taskId": task.id}));
    }
    let mut calls = Vec::new();
    for (rpc, request) in questions {
        calls.push(json!({"replies": replies(&admin, &rpc, &request).await, "rpc": rpc, "request": request}));
    }
    site.server.stop(Signal::SIGTERM).await;
    fs::create_dir_all(&folder).unwrap();
    site.export(&folder).await;
    let answers = json!({
        "admin_token": admin.token(), "user_token": ana.token(), "calls": calls,
        "queued": queued, "queued_spec": queued_spec, "dependent": dependent,
    });
    fs::write(folder.join(ANSWERS), format!("{answers}\n")).unwrap();
}
