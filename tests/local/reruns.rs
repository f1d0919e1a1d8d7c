//! Tests `yard rerun`, and the searches and flags that `yard run` reads.

use std::fs;

use marshalyard::proto::TaskState;
use sea_orm::ConnectionTrait;
use serde_json::json;

use crate::{site::Site, support::*};

#[tokio::test]
async fn a_rerun_has_the_same_code_and_spec_but_for_its_flags_and_never_the_same_folder() {
    let (site, admin) = Site::started().await;
    admin.add_folder_storages(&site.server).await;
    let folder = site.server.folder.path();
    fs::create_dir(folder.join("code")).unwrap();
    fs::write(folder.join("code/version"), "old").unwrap();
    let spec = r#"{name: train, code: code, job_path: fixed, env: {LR: 1, SEED: 7},
        script: 'echo $(cat version) $LR $SEED | tee "$YARD_JOB_DIR/result"'}"#;
    fs::write(folder.join("job.yaml"), spec).unwrap();
    let yard = async |arguments: &[&str]| site.server.run_yard(arguments).await.expect_success();
    yard(&["run", "job.yaml"]).await;
    let first = admin.get("train").await;

    fs::write(folder.join("code/version"), "new").unwrap();
    assert_eq!(yard(&["rerun", "train", "--set", "env.LR=2"]).await, "old 2 7\n");
    assert_eq!(admin.get("train").await.rerun_of, first.id);
    assert_contains(yard(&["get", "train"]).await, &format!("Rerun of:  {}", first.id));
    assert_eq!(yard(&["rerun", "train", "--code", "code"]).await, "new 2 7\n");
    assert_eq!(yard(&["rerun", &first.id, "--", "cat", "version"]).await, "old");
    assert_eq!(fs::read_to_string(folder.join("homes/admin/fixed/result")).unwrap(), "old 1 7\n");

    let ana = admin.add_member("ana", "COLLABORATOR", "default").await;
    assert_contains(ana.rerun(json!({"id": first.id})).await.unwrap_err().message(), "code of your own");
}

#[tokio::test]
async fn a_rerun_that_would_lose_or_overwrite_checkpoints_is_refused_or_warned() {
    let (site, admin) = Site::started().await;
    admin.add_storage("default", "sets", site.server.folder.path().to_str().unwrap()).await;
    let mounts = json!([{"storage": "sets"}]);
    let shared = admin.submit(json!({"script": "true", "mounts": mounts, "checkpointDir": "/mnt/sets/saved"})).await;
    let on_no_storage = admin.submit(json!({"script": "true", "checkpointDir": "saved"})).await;
    for id in [&shared, &on_no_storage] {
        admin.wait_for_state(id, TaskState::Succeeded).await;
    }

    assert_contains(
        admin.rerun(json!({"id": shared})).await.unwrap().notices.concat(),
        "may overwrite the checkpoints",
    );
    for (request, message) in [
        (json!({"id": on_no_storage, "continues": true}), "kept its files on no storage"),
        (
            json!({"id": shared, "continues": true, "spec": {"checkpointDir": "/b"}}),
            "spec.checkpoint_dir: cannot change",
        ),
        (json!({"id": shared, "spec": {"matrix": {"X": [1]}}}), "spec.matrix: makes several jobs"),
    ] {
        assert_contains(admin.rerun(request).await.unwrap_err().message(), message);
    }
    assert_eq!(admin.rerun(json!({"id": shared, "continues": true})).await.unwrap().notices, [""; 0]);
}

#[tokio::test]
async fn the_code_of_ended_jobs_makes_room_for_new_uploads_and_the_code_of_unfinished_jobs_does_not() {
    let archive = |byte: u8| tar_gz_archive(&[("data", &Vec::from_iter((0..1500).map(|_| fastrand::u8(..) ^ byte)))]);
    let (site, admin) = Site::started_with(json!({"limits": {"code_size_per_user": "4Ki"}})).await;
    admin.update_vc(json!({"name": "default", "drained": true}), "").await;
    let mut jobs = Vec::new();
    for byte in [1, 2] {
        jobs.push(
            admin.submit(json!({"script": "true", "code": admin.upload_code(&archive(byte)).await.unwrap()})).await,
        );
    }
    let pass_two_hours = async || {
        site.connection().await.execute_unprepared("UPDATE uploads SET use_time = use_time - 7200000").await.unwrap();
    };

    pass_two_hours().await;
    assert_contains(admin.upload_code(&archive(3)).await.unwrap_err().message(), "would pass the limit");
    admin.kill(&jobs[1]).await;
    assert!(admin.upload_code(&archive(3)).await.is_err(), "the time without use counts from the job's end");

    pass_two_hours().await;
    admin.upload_code(&archive(3)).await.unwrap();
    assert_contains(admin.rerun(json!({"id": jobs[1]})).await.unwrap_err().message(), "upload it again with --code");
    admin.rerun(json!({"id": jobs[0]})).await.unwrap();
}

#[tokio::test]
async fn the_search_in_the_docs_draws_the_same_trials_every_time() {
    let (site, admin) = Site::started().await;
    admin.update_vc(json!({"name": "default", "drained": true}), "").await;
    let spec = doc_code_blocks("docs/researchers/search.md", "yaml").remove(0).replace("code: .\n", "");
    fs::write(site.server.folder.path().join("search.yaml"), spec).unwrap();
    let submit_trials = async || {
        let sweep = site.server.run_yard(&["run", "search.yaml", "--detach"]).await.expect_success();
        admin.sweep_jobs(sweep.trim()).await
    };

    let trials = submit_trials().await;
    assert_eq!(trials.len(), 40);
    for (trial, again) in trials.iter().zip(submit_trials().await) {
        assert_eq!(trial.parameters, again.parameters);
        assert_eq!(trial.spec.as_ref().unwrap().env, trial.parameters);
        assert!((1e-5..=1e-2).contains(&trial.parameters["LR"].parse::<f64>().unwrap()));
    }
    let refusal = site.server.run_yard(&["run", "search.yaml", "--env", "LR=1"]).await.expect_failure();
    assert_contains(refusal, "set search.parameters.LR instead");
}

#[tokio::test]
async fn flags_set_variables_labels_time_and_nodes_and_a_list_of_sets_keeps_its_text() {
    let (site, admin) = Site::started().await;
    admin.update_vc(json!({"name": "default", "drained": true}), "").await;
    let file = site.server.folder.path().join("job.yaml");
    fs::write(&file, "script: make\nparameter_sets:\n- {V: 3.10, W: no}\n- V: 007\n").unwrap();

    let flags = ["--env", "A=b=c", "--label", "team.name=x", "--time", "90m", "--nodes", "2", "--detach"];
    let sweep = site.server.run_yard(&[&["run", "job.yaml"], &flags[..]].concat()).await.expect_success();
    let jobs = admin.sweep_jobs(sweep.trim()).await;
    assert_eq!(Vec::from_iter(jobs.iter().map(|job| &job.name)), ["script V=3.10 W=no", "script V=007"]);
    let spec = jobs[0].spec.as_ref().unwrap();
    assert_eq!((&*spec.env["A"], &*spec.labels["team.name"], spec.max_run_time()), ("b=c", "x", "90m"));
    assert_eq!(spec.pytorch.unwrap().nodes(), 2);

    fs::write(&file, "script: make\njax: {processes: 2}\n").unwrap();
    assert_contains(site.server.run_yard(&["run", "job.yaml", "--nodes", "4"]).await.expect_failure(), "pytorch.nodes");
}
