//! These tests cover the calls and commands that work on a whole sweep, and long results that are printed page by page.

use marshalyard::proto::{EventType, ListMetricsRequest, ListTrialsRequest, TaskState};
use serde_json::{Value, json};

use crate::{site::Site, support::*};

/// The server changes a sweep in pages of 256 jobs, so a sweep of this size takes two commits.
const JOB_COUNT: usize = 300;

#[tokio::test]
async fn one_call_changes_each_job_of_a_sweep_whose_state_allows_it_and_no_other_task() {
    let mut site = Site::new_without_pods().await;
    site.server.config["local"]["gpus"] = json!(1);
    let admin = site.server.start().await;
    admin.update_vc(json!({"name": "default", "drained": true, "quota": {"gpusPerUser": 10}}), "").await;
    let ana = admin.add_member("ana", "USER", "default").await;
    let older = ana.submit(script_spec("true")).await;
    let matrix = json!({"A": [1, 2, 3], "B": Vec::from_iter(0..JOB_COUNT / 3)});
    let spec = json!({"script": "true", "resources": {"gpus": 1}, "labels": {"a": "b"}, "matrix": matrix});
    let sweep = ana.submit_sweep(json!([spec])).await;
    let newer = ana.submit(script_spec("true")).await;
    let first_job = ana.sweep_jobs(&sweep).await.remove(0).id;
    ana.kill(&first_job).await;

    let request = json!({"id": sweep});
    let count_in = async |state| ana.sweep_jobs(&sweep).await.iter().filter(|job| job.state() == state).count();
    assert_eq!(ana.call("PauseSweep", request.clone()).await["jobCount"], JOB_COUNT - 1);
    assert_eq!(count_in(TaskState::Paused).await, JOB_COUNT - 1);
    assert_eq!(ana.call("PauseSweep", request.clone()).await, json!({}));

    let reply = ana.call("SetSweepPriority", json!({"id": sweep, "priority": 900})).await;
    assert_eq!(reply, json!({"jobCount": JOB_COUNT - 1, "priority": 200}));
    assert!(ana.sweep_jobs(&sweep).await.iter().all(|job| (job.priority == 200) == (job.id != first_job)));

    assert_eq!(ana.call("ResumeSweep", request.clone()).await["jobCount"], JOB_COUNT - 1);
    assert_eq!(count_in(TaskState::Paused).await, 0);
    assert_contains(ana.call_expecting_error("ApproveSweep", request.clone()).await, "PermissionDenied");
    // The oldest jobs were resumed first, so they are the ones within the quota.
    assert!(ana.sweep_jobs(&sweep).await[1..=10].iter().all(|job| job.state() == TaskState::Queued));
    assert_eq!(admin.call("ApproveSweep", request.clone()).await["jobCount"], JOB_COUNT - 11);
    assert_eq!(count_in(TaskState::Queued).await, JOB_COUNT - 1);

    assert_contains(ana.call_expecting_error("DeleteSweep", request.clone()).await, "has 299 unfinished jobs");
    assert_eq!(count_in(TaskState::Killed).await, 1);
    assert_eq!(ana.call("KillTasks", json!({"sweepId": sweep})).await["killedCount"], JOB_COUNT - 1);
    let last_job = ana.sweep_jobs(&sweep).await.pop().unwrap().id;
    let events = ana.events(&last_job).await;
    assert_eq!(events.iter().filter(|event| event.r#type() == EventType::Priority).count(), 1);
    assert_eq!(events.last().unwrap().state(), TaskState::Killed);

    assert_eq!(ana.call("DeleteSweep", request.clone()).await["jobCount"], JOB_COUNT);
    assert_contains(ana.call_expecting_error("GetSweep", request).await, "NotFound");
    assert_eq!(ana.list_task_ids(json!({"labels": {"a": "b"}})).await, [""; 0]);
    let remaining = Vec::from_iter(ana.list().await.into_iter().map(|task| (task.state(), task.priority, task.id)));
    assert_eq!(remaining, [(TaskState::Queued, 100, newer), (TaskState::Queued, 100, older)]);
    let newest_records = admin.audit_lines(json!({"pageSize": JOB_COUNT})).await;
    assert_eq!(newest_records, ["ana DeleteSweep OK"; JOB_COUNT]);
}

#[tokio::test]
async fn a_trials_last_point_matches_list_metrics_with_max_points_1() {
    let (_site, client) = Site::started_without_pods().await;
    let scripts = [
        "true",
        "loss 4 2",
        "loss 1 3; loss 2 -1; loss 7 2",
        "loss 1 NaN; loss 2 5",
        "loss 1 1; loss 2 NaN",
        "loss 3 NaN",
        "loss 1 -Infinity; loss 2 Infinity",
        r#"loss 1 1; report 9 '"metrics": {"other": 8}'"#,
        r#"report 9 '"metrics": {"other": 8}'"#,
    ];
    let sweep =
        client.submit_sweep(scripts.iter().map(|script| script_spec(&with_report_functions(script))).collect()).await;
    for job in client.sweep_jobs(&sweep).await {
        client.wait_for_state(&job.id, TaskState::Succeeded).await;
    }

    let request = ListTrialsRequest { sweep_id: sweep, ..Default::default() };
    let reply = client.jobs().list_trials(request).await.unwrap().into_inner();
    assert_eq!((&*reply.metric, reply.trials.iter().filter_map(|trial| trial.last_point).count()), ("loss", 7));
    for trial in reply.trials {
        let request =
            ListMetricsRequest { id: trial.id, names: vec!["loss".into()], max_points: 1, ..Default::default() };
        let series = client.jobs().list_metrics(request).await.unwrap().into_inner().series.pop();
        // The points are compared as text, because NaN equals nothing.
        assert_eq!(format!("{:?}", trial.last_point), format!("{:?}", series.map(|series| series.points[0])));
    }
}

#[tokio::test]
async fn a_result_of_several_pages_is_printed_as_one_reply() {
    let (site, client) = Site::started_without_pods().await;
    let script = r#"seq 1200 | sed 's/.*/YARD_REPORT {"step": &, "metrics": {"a": &, "b": -&}}/'"#;
    let job = client.submit(script_spec(script)).await;
    client.wait_for_state(&job, TaskState::Succeeded).await;
    let yard = async |arguments: &[&str]| site.server.run_yard(arguments).await.expect_success();
    let length = |list: &Value| list.as_array().unwrap().len();

    let reply: Value = serde_json::from_str(&yard(&["metrics", &job, "-o", "json"]).await).unwrap();
    assert_eq!(length(&reply["series"]), 2);
    for (series, name) in reply["series"].as_array().unwrap().iter().zip(["a", "b"]) {
        let steps = series["points"].as_array().unwrap().iter().map(|point| point["step"].as_str().unwrap().to_owned());
        assert_eq!(series["name"], name);
        assert!(steps.eq((1..=1200).map(|step| step.to_string())));
    }
    let csv = yard(&["metrics", &job, "--csv"]).await;
    assert_eq!(csv.lines().count(), 1 + 2 * 1200);
    assert_contains(csv.lines().last().unwrap(), ",b,1200,-1200,");

    client.update_vc(json!({"name": "default", "drained": true}), "").await;
    client
        .submit_sweep(json!([{"script": "true", "matrix": {"A": Vec::from_iter(0..100), "B": Vec::from_iter(0..11)}}]))
        .await;
    let reply: Value = serde_json::from_str(&yard(&["list", "-n", "1050", "-o", "json"]).await).unwrap();
    assert_eq!(length(&reply["tasks"]), 1050);
    let rest = client.call("ListTasks", json!({"pageToken": reply["nextPageToken"]})).await;
    assert_eq!(length(&rest["tasks"]), 51);
}
