//! These tests cover the metrics that jobs report, with a log line or with a call, and how they are read back.

use marshalyard::proto::{ListMetricsRequest, TaskState};
use serde_json::json;

use crate::{site::Site, support::*};

#[tokio::test]
async fn the_values_of_several_replicas_are_combined_by_each_metrics_reducer() {
    let (_site, client) = Site::started().await;
    let script = with_report_functions(
        r#"value=$((YARD_INDEX * 3 + 1))
        report 1 "\"metrics\": {\"mean\": $value, \"all\": $value, \"least\": $value, \"most\": $value}, \"batches\": $YARD_INDEX,
          \"reduce\": {\"all\": \"sum\", \"least\": \"minimum\", \"most\": \"max\"}" | tr -d '\n'; echo
        [ $YARD_INDEX = 1 ] && loss 2 NaN || loss 2 1
        loss 3 Infinity"#,
    );
    let id = client.submit(json!({"script": script, "jax": {"processes": 3}})).await;
    client.wait_for_state(&id, TaskState::Succeeded).await;

    for (name, expected) in
        [("mean", "1=6"), ("all", "1=12"), ("least", "1=1"), ("most", "1=7"), ("loss", "2=NaN 3=inf")]
    {
        let series = client.metric_series(&id, name).await;
        assert_eq!((&*format_points(&series), series.points[0].replicas), (expected, 3), "{name}");
    }
}

#[tokio::test]
async fn a_repeat_is_harmless_a_step_backwards_warns_and_a_new_attempt_supersedes_what_followed() {
    let (mut site, client) = Site::started_without_pods().await;
    let script = with_report_functions(&format!(
        r#"if [ $YARD_ATTEMPT = 2 ]; then report 0 '"metrics": {{"size": 1}}'; loss 5 50; loss 6 60; exit; fi
        loss 1 1; loss 2 2; loss 2 9; report 2 '"metrics": {{"other": 2}}'; loss 3 3; {WAIT_FOR_GATE}
        report 3 '"checkpoint": "c"'; loss 2 9; echo 'YARD_REPORT {{oops'; loss 4 4; loss 5 5
        report 6 '"metrics": {{"other": 6}}'; exit 1"#
    ));
    let id = client.submit(json!({"script": script, "maxRetries": 1})).await;
    wait_until("the first points", async || format_points(&client.metric_series(&id, "loss").await) == "1=1 2=2 3=3")
        .await;

    // The gate opens while the server is down, so the first attempt goes on reporting during the restart.
    let task = client.get(&id).await;
    site.server.crash().await;
    site.open_gate(&task).await;
    let client = site.server.start().await;
    client.wait_for_state(&id, TaskState::Succeeded).await;

    let loss = client.metric_series(&id, "loss").await;
    let other = client.metric_series(&id, "other").await;
    assert_eq!(
        (&*format_points(&loss), loss.total_points, &*format_points(&other)),
        ("1=1 2=2 3=3 5=50 6=60", 5, "2=2")
    );
    assert!(loss.points.iter().all(|point| point.replicas == 1));

    let warnings = client.warnings(&id).await;
    assert_eq!(warnings.len(), 2, "{warnings:?}");
    assert_contains(warnings.concat(), r#"Replica main-0: step 2 of "loss" was refused, since it came after step 3"#);
    assert_contains(warnings.concat(), "a YARD_REPORT line was left out");
}

#[tokio::test]
async fn with_no_checkpoint_a_new_attempt_supersedes_each_metric_from_its_first_reported_step() {
    let (_site, client) = Site::started_without_pods().await;
    let script =
        with_report_functions("[ $YARD_ATTEMPT = 1 ] || { loss 2 20; exit; }; loss 1 1; loss 2 2; loss 3 3; exit 1");
    let id = client.submit(json!({"script": script, "maxRetries": 1})).await;
    client.wait_for_state(&id, TaskState::Succeeded).await;
    assert_eq!(format_points(&client.metric_series(&id, "loss").await), "1=1 2=20");
}

#[tokio::test]
async fn an_attempt_that_resumes_from_later_than_its_checkpoint_loses_no_point() {
    let (_site, client) = Site::started_without_pods().await;
    let first_attempt = r#"loss 1 1; report 1 '"checkpoint": "last.pt"'; loss 2 2; loss 3 3; exit 1"#;
    let script = with_report_functions(&format!("[ $YARD_ATTEMPT = 1 ] || {{ loss 4 40; exit; }}; {first_attempt}"));
    let id = client.submit(json!({"script": script, "maxRetries": 1})).await;
    client.wait_for_state(&id, TaskState::Succeeded).await;
    assert_eq!(format_points(&client.metric_series(&id, "loss").await), "1=1 2=2 3=3 4=40");
}

#[tokio::test]
async fn a_token_reports_for_its_replica_and_only_while_its_attempt_lives() {
    let (site, client) = Site::started().await;
    let id = client.submit(script_spec("echo \"$YARD_REPORT_TOKEN\"; sleep 300")).await;
    client.wait_for_log_text(&id, "\n").await;
    let token = client.log(&id).await.trim().to_owned();
    let job_client = client.with_token(&token);
    let report = |step, loss| json!({"report": {"step": step, "metrics": {"loss": loss}}});

    for request in [report(5, 0.5), report(5, 0.5), json!({"report": {"step": 4, "checkpoint": "/late"}})] {
        job_client.call("ReportProgress", request).await;
    }
    assert_contains(
        job_client.call_expecting_error("ReportProgress", report(4, 0.4)).await,
        r#"FailedPrecondition: step 4 of "loss" was refused"#,
    );
    assert_contains(
        job_client.call_expecting_error("ReportProgress", report(-1, 0.4)).await,
        "InvalidArgument: report.step",
    );
    assert_contains(client.warnings(&id).await.concat(), r#"step 4 of "loss" was refused"#);
    assert_eq!(
        (&*format_points(&client.metric_series(&id, "loss").await), &*client.checkpoint_summary(&id).await),
        ("5=0.5", "late@4")
    );

    // The token allows nothing but reporting, and the task does not show it.
    assert_contains(job_client.call_expecting_error("GetTask", json!({"id": id})).await, "Unauthenticated");
    assert!(!format!("{:?}", client.get(&id).await).contains(&token));

    client.pause(&id).await;
    client.wait_for_state(&id, TaskState::Paused).await;
    client.resume(&id).await;
    assert_eq!(client.wait_for_ready_attempt(&id, 2).await.attempts[1].latest_checkpoint(), "/late");

    // The first attempt's token, a user's token and a token edited to name the second attempt are all refused.
    for refused_client in [&job_client, &client, &client.with_token(&token.replace("_1_", "_2_"))] {
        assert_contains(refused_client.call_expecting_error("ReportProgress", report(6, 0.6)).await, "Unauthenticated");
    }
    assert_contains(site.server.run_yard(&["checkpoints", &id]).await.expect_success(), "/late");
}

#[tokio::test]
async fn pages_hold_every_point_once_and_a_thinned_series_keeps_its_spike_and_its_end() {
    let (site, client) = Site::started_without_pods().await;
    let script = with_report_functions(
        r#"for step in $(seq 0 2499); do
          case $step in 7) a=NaN ;; 1234) a=9 ;; *) a=1 ;; esac
          report $step "\"metrics\": {\"a\": $a, \"b\": $step}"
        done"#,
    );
    let id = client.submit(json!({"script": script})).await;
    client.wait_for_state(&id, TaskState::Succeeded).await;

    let mut request = message_from_json::<ListMetricsRequest>(json!({"id": id, "pageSize": 625}));
    let mut seen = Vec::new();
    loop {
        let page = client.jobs().list_metrics(request.clone()).await.unwrap().into_inner();
        seen.extend(
            page.series.iter().flat_map(|series| series.points.iter().map(|point| (series.name.clone(), point.step))),
        );
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            break;
        }
    }
    let expected = ["a", "b"].into_iter().flat_map(|name| (0..2500).map(move |step| (name.to_owned(), step)));
    assert!(seen == Vec::from_iter(expected));

    let thinned =
        client.jobs().list_metrics(ListMetricsRequest { max_points: 5, ..request }).await.unwrap().into_inner().series;
    assert_eq!(format_points(&thinned[1]), "499=499 999=999 1499=1499 1999=1999 2499=2499");
    assert_eq!(Vec::from_iter(thinned[0].points.iter().map(|point| point.high)), [1.0, 1.0, 9.0, 1.0, 1.0]);
    assert_eq!(thinned[0].points.iter().rposition(|point| point.has_nan), Some(0));

    let chart = site.server.run_yard(&["metrics", &id, "b"]).await.expect_success();
    assert!(chart.contains("2499 │") && chart.contains("   0 │⣠") && chart.contains("2500"), "{chart}");
    assert_contains(site.server.run_yard(&["metrics", &id, "c"]).await.expect_failure(), "name one of a, b");
}
