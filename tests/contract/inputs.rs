//! These tests cover `inputs`, through which a job reads the folders of earlier jobs.

use marshalyard::proto::{Reason, TaskState};
use serde_json::json;
use tonic::Code;

use crate::{site::Site, support::*};

#[tokio::test]
async fn a_job_waits_for_its_inputs_and_finds_the_folder_of_a_job_and_of_each_trial() {
    let (site, client) = Site::started().await;
    client.add_folder_storages(&site.server).await;
    client.submit(json!({"name": "prepare", "script": r#"sleep 1; echo rows >"$YARD_JOB_DIR/table""#})).await;
    let trial = r#"echo $(cat "$YARD_INPUT_RAW_DATA/table") $X >"$YARD_JOB_DIR/score""#;
    let trials = json!([{"script": trial, "inputs": {"raw-data": "prepare"}, "matrix": {"X": [1, 2]}}]);
    let sweep = client.submit_sweep(trials).await;

    let script = r#"cd "$YARD_INPUT_TRIALS"; cat */score | sort; ls | sort"#;
    let summary = client.submit(json!({"script": script, "inputs": {"trials": sweep}})).await;
    client.wait_for_state(&summary, TaskState::Succeeded).await;

    let mut ids = Vec::from_iter(client.sweep_jobs(&sweep).await.into_iter().map(|job| job.id));
    ids.sort();
    assert_eq!(client.log(&summary).await, format!("rows 1\nrows 2\n{}\n", ids.join("\n")));
}

#[tokio::test]
async fn another_users_job_is_an_input_only_for_its_readers_who_can_change_nothing_and_see_no_more_of_the_home() {
    let (site, admin) = Site::started().await;
    admin.add_folder_storages(&site.server).await;
    let ana = admin.add_member("ana", "USER", "default").await;
    let ben = admin.add_member("ben", "USER", "default").await;
    let prepare = r#"echo private >"$YARD_WORK_DIR/diary"; cd "$YARD_JOB_DIR"; echo rows >table; ln -s ../diary link"#;
    let data = ana.submit(json!({"script": prepare, "jobPath": "data"})).await;
    ana.wait_for_state(&data, TaskState::Succeeded).await;

    let script = r#"exec 2>/dev/null; cd "$YARD_INPUT_DATA"; cat table link ../diary || touch new || echo read-only"#;
    let spec = json!({"script": script, "inputs": {"data": data}});
    assert_eq!(ben.try_submit(spec.clone(), "").await.unwrap_err().code(), Code::NotFound);
    admin.grant("ben", "COLLABORATOR", "default").await;
    assert_eq!(ben.run_and_get_log(spec).await, "rows\nread-only\n");
}

#[tokio::test]
async fn neither_a_user_nor_an_admin_can_change_their_own_job_through_an_input() {
    let (site, admin) = Site::started().await;
    admin.add_folder_storages(&site.server).await;
    let ana = admin.add_member("ana", "USER", "default").await;

    for client in [&ana, &admin] {
        let data = client.submit(script_spec(r#"echo rows >"$YARD_JOB_DIR/table""#)).await;
        let with_input = |script: &str| json!({"script": script, "inputs": {"data": data}});
        let change = r#"cd "$YARD_INPUT_DATA"; cat table; (echo more >>table; touch new) 2>/dev/null || true"#;
        assert_eq!(client.run_and_get_log(with_input(change)).await, "rows\n");

        let inspect = r#"cd "$YARD_INPUT_DATA"; cat table; ls"#;
        assert_eq!(client.run_and_get_log(with_input(inspect)).await, "rows\ntable\n");
    }
}

#[tokio::test]
async fn a_sweep_whose_failed_jobs_were_rerun_is_an_input_with_one_folder_for_each_set_of_parameters() {
    let (site, client) = Site::started_without_pods().await;
    client.add_folder_storages(&site.server).await;
    let script = r#"echo $X$FIXED >"$YARD_JOB_DIR/score"; [ "$X$FIXED" != 2 ]"#;
    let sweep = client.submit_sweep(json!([{"name": "grid", "script": script, "matrix": {"X": [1, 2]}}])).await;
    for job in client.sweep_jobs(&sweep).await {
        client.wait_for_task(&job.id, "its end", |task| task.state().has_ended()).await;
    }
    client.call("RerunSweep", json!({"id": sweep, "onlyFailed": true, "spec": {"env": {"FIXED": "b"}}})).await;

    let summary = json!({"script": r#"cat "$YARD_INPUT_TRIALS"/*/score | sort"#, "inputs": {"trials": "grid"}});
    assert_eq!(client.run_and_get_log(summary).await, "1\n2b\n");
}

#[tokio::test]
async fn a_job_after_a_failure_runs_only_if_the_other_job_fails() {
    let (site, client) = Site::started_without_pods().await;
    client.add_folder_storages(&site.server).await;
    let failing = client.submit(script_spec(r#"echo dump >"$YARD_JOB_DIR/core"; false"#)).await;
    let succeeding = client.submit(script_spec("true")).await;

    let handler = json!({"script": r#"cat "$YARD_INPUT_RUN/core""#, "inputs": {"run": format!("{failing}:failed")}});
    assert_eq!(client.run_and_get_log(handler).await, "dump\n");

    let unneeded = client.submit(json!({"script": "true", "after": [format!("{succeeding}:failed")]})).await;
    let unneeded = client.wait_for_state(&unneeded, TaskState::Failed).await;
    assert_eq!((unneeded.reason(), unneeded.attempts.len()), (Reason::DependencyFailed, 0));
    assert_contains(unneeded.message, &format!("had to fail, and {succeeding} has succeeded"));

    for (fields, message) in [
        (json!({"after": [format!("{failing}:failed")], "inputs": {"a": failing}}), "both succeed and fail"),
        (json!({"inputs": {"a b": failing}}), "spec.inputs.a b: the name of an input has"),
        (json!({"inputs": {"a-b": failing, "A_B": failing}}), "has the variable YARD_INPUT_A_B too"),
    ] {
        let mut spec = fields;
        spec["script"] = "true".into();
        assert_contains(client.try_submit(spec, "").await.unwrap_err().message(), message);
    }
}
