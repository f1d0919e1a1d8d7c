//! These tests cover searches, which are sweeps that draw their parameters and stop their worse trials early.

use marshalyard::proto::{Reason, TaskState};
use serde_json::{Value, json};

use crate::{site::Site, support::*};

/// Returns a search whose trials run one at a time, and report the given qualities at the steps 1 and 2. A trial whose
/// quality is `bad` then waits to be stopped. A trial of the quality 0 fails at once, unless `FIXED` is set.
fn search_spec(qualities: &[i32], bad: &str) -> Value {
    let script = format!(
        r#"[ "$Q$FIXED" != 0 ]; loss 1 $Q; loss 2 $Q; case $Q in {bad}) sleep 300 ;; esac; [ $Q != 7 ] || {{ {WAIT_FOR_GATE}; }}"#
    );
    json!({
        "name": "tune",
        "script": with_report_functions(&script),
        "parameterSets": Vec::from_iter(qualities.iter().map(|quality| json!({"Q": quality}))),
        "maxParallel": 1,
        "search": {"metric": "loss", "earlyStopping": {"minStep": 1, "reductionFactor": 2}},
    })
}

#[tokio::test]
async fn worse_trials_are_stopped_early_across_a_restart_and_the_sweep_succeeds() {
    let (mut site, client) = Site::started_without_pods().await;
    let sweep = client.submit_sweep(json!([search_spec(&[7, 8, 5, 9], "8|9")])).await;
    let dependent = client.submit(json!({"script": "true", "after": ["tune"]})).await;
    let trials = client.sweep_jobs(&sweep).await;

    // The first trial ends while no server runs, and later trials must still be compared with it.
    let first = client.wait_for_state(&trials[0].id, TaskState::Running).await;
    site.server.crash().await;
    site.open_gate(&first).await;
    let client = site.server.start().await;
    client.wait_for_state(&dependent, TaskState::Succeeded).await;

    let trials = client.sweep_jobs(&sweep).await;
    let reasons = Vec::from_iter(trials.iter().map(|trial| trial.reason()));
    assert_eq!(reasons, [Reason::Completed, Reason::StoppedEarly, Reason::Completed, Reason::StoppedEarly]);
    assert_eq!(trials[3].message, "Stopped early: \"loss\" was 9 at step 1, which is place 4 of 4.");
    let waited = site.server.run_yard(&["wait", "tune"]).await;
    assert_contains(&waited.stderr, "2 succeeded, 2 stopped early.");
    waited.expect_success();
}

#[tokio::test]
async fn the_end_of_a_search_warns_only_if_no_trial_reported_its_metric() {
    let (site, client) = Site::started_without_pods().await;
    for (metric, is_warned) in [("loss", false), ("val_loss", true)] {
        let mut spec = search_spec(&[2, 1], "none");
        spec["search"]["metric"] = json!(metric);
        let sweep = client.submit_sweep(json!([spec])).await;

        let waited = site.server.run_yard(&["wait", &sweep]).await;
        let warning = "warning: no trial reported search.metric: there is no metric \"val_loss\"; name one of loss";
        assert_eq!(waited.stderr.lines().find(|line| line.starts_with("warning")), is_warned.then_some(warning));
    }
}

#[tokio::test]
async fn reruns_of_failed_trials_join_the_ranking_and_a_trial_is_rerun_only_once() {
    let (site, client) = Site::started_without_pods().await;
    let sweep = client.submit_sweep(json!([search_spec(&[3, 0], "none")])).await;
    assert_eq!(site.server.run_yard(&["wait", &sweep]).await.exit_code, Some(1));

    let rerun = ["rerun", &sweep, "--failed", "--env", "FIXED=yes", "--request-id", "once"];
    assert_contains(&site.server.run_yard(&rerun).await.stderr, "1 succeeded");
    site.server.run_yard(&rerun).await.expect_success();
    let refusal = site.server.run_yard(&["rerun", "tune", "--failed"]).await.expect_failure();
    assert_contains(refusal, "has no failed job that has not been rerun");

    let csv = site.server.run_yard(&["metrics", &sweep, "--csv"]).await.expect_success();
    let without_id = |line: &str| {
        let mut cells = Vec::from_iter(line.split(','));
        cells.remove(1);
        cells.join(",")
    };
    let expected = [
        "rank,name,state,metric,step,last,low,high,Q",
        "1,tune Q=0,SUCCEEDED,loss,2,0,0,0,0",
        "2,tune Q=3,SUCCEEDED,loss,2,3,3,3,3",
        ",tune Q=0,FAILED,loss,,,,,0",
    ];
    assert_eq!(Vec::from_iter(csv.lines().map(without_id)), expected);

    let mut names = Vec::new();
    let mut request = json!({"sweepId": sweep, "pageSize": 1, "pageToken": ""});
    while !request["pageToken"].is_null() {
        let mut page = client.call("ListTrials", request.clone()).await;
        names.push(page["trials"][0]["name"].take());
        request["pageToken"] = page["nextPageToken"].take();
    }
    assert_eq!(names, ["tune Q=0", "tune Q=0", "tune Q=3"]);

    // Without `--failed`, each trial runs once more, in a sweep with a ranking of its own.
    let again = site.server.run_yard(&["rerun", &sweep, "--detach"]).await.expect_success();
    assert_eq!(client.sweep_jobs(again.trim()).await.len(), 2);
    assert_eq!(site.server.run_yard(&["metrics", &sweep, "--csv"]).await.expect_success(), csv);
}

#[tokio::test]
async fn the_rerun_of_a_failed_trial_is_not_compared_with_the_run_that_it_replaces() {
    let (_site, client) = Site::started_without_pods().await;
    let script = with_report_functions(r#"loss 1 "${LOSS:-0.5}"; [ "$LOSS" ]; sleep 2"#);
    let search = json!({"metric": "loss", "earlyStopping": {"minStep": 1}});
    let sweep = client.submit_sweep(json!([{"script": script, "matrix": {"X": [1]}, "search": search}])).await;
    client.wait_for_state(&client.sweep_jobs(&sweep).await[0].id, TaskState::Failed).await;

    let request = json!({"id": sweep, "onlyFailed": true, "spec": {"env": {"LOSS": "0.6"}}});
    let rerun = client.call("RerunSweep", request).await;
    let rerun_jobs = client.sweep_jobs(rerun["submitted"]["sweepId"].as_str().unwrap()).await;
    client.wait_for_state(&rerun_jobs[0].id, TaskState::Succeeded).await;
}
