//! These tests cover sweeps, which are batches of jobs that are submitted together, and jobs that depend on other jobs.

use futures::future::join_all;
use marshalyard::proto::{Reason, TaskState};
use serde_json::json;

use crate::{site::Site, support::*};

#[tokio::test]
async fn a_batch_is_stored_whole_or_not_at_all_and_once_for_one_request_id() {
    let (_site, client) = Site::started_without_pods().await;
    client.update_vc(json!({"name": "default", "drained": true, "maximums": {"activeTasksPerUser": 8}}), "").await;
    let matrix = json!({"name": "m", "script": "true", "matrix": {"LR": [0.1, "1e-2"], "SEED": [1, 2, 3]}});

    // One bad spec refuses the whole batch.
    for (invalid_spec, expected) in [
        (json!({"script": "true", "resources": {"memory": "1GB"}}), "specs[1].resources.memory"),
        (json!({"script": "true", "matrix": {"A": [1, 2, 3]}}), "ResourceExhausted"),
        (
            json!({"script": "true", "matrix": {"A": vec![1; 400], "B": vec![1; 400]}}),
            "specs[1].matrix: makes more than the limit of 100000",
        ),
    ] {
        assert_contains(
            client.call_expecting_error("SubmitJobs", json!({"specs": [matrix, invalid_spec]})).await,
            expected,
        );
    }
    assert_contains(client.call_expecting_error("SubmitJob", json!({"spec": matrix})).await, "call SubmitJobs");
    assert_eq!(client.call("SubmitJobs", json!({"specs": [matrix], "validateOnly": true})).await["count"], 6);
    assert_eq!(client.list().await, []);

    // Four concurrent calls with the same request id store one sweep.
    let request = json!({"specs": [matrix, {"script": "true"}], "requestId": "once"});
    let replies = join_all((0..4).map(|_| client.call("SubmitJobs", request.clone()))).await;
    assert!(replies.iter().all(|reply| *reply == replies[0] && reply["count"] == 7), "{replies:?}");
    assert_contains(
        client.call_expecting_error("SubmitJobs", json!({"specs": [{"script": "true"}], "requestId": "once"})).await,
        "AlreadyExists",
    );

    let jobs = client.sweep_jobs(replies[0]["sweepId"].as_str().unwrap()).await;
    assert_eq!((jobs.len(), client.list().await.len(), &*jobs[3].name), (7, 7, "m LR=1e-2 SEED=1"));
    assert_eq!(json!(jobs[3].spec.as_ref().unwrap().env), json!({"LR": "1e-2", "SEED": "1"}));
}

#[tokio::test]
async fn a_sweep_that_is_expanded_in_parts_keeps_its_order_and_is_refused_whole_for_its_last_part() {
    let (_site, client) = Site::started_without_pods().await;
    client.update_vc(json!({"name": "default", "drained": true, "maximums": {"activeTasksPerUser": 600}}), "").await;
    client.add_vc(json!({"name": "other", "drained": true})).await;
    // These are exactly the jobs of the first part.
    let first_spec = json!({"name": "m", "script": "true", "matrix": {"N": Vec::from_iter(0..500)}});
    for (last_spec, expected) in [
        (json!({"script": "true", "resources": {"memory": "1GB"}}), "specs[1].resources.memory"),
        (json!({"script": "true", "virtualCluster": "other"}), "must be in one virtual cluster"),
        (json!({"script": "true", "matrix": {"N": Vec::from_iter(0..101)}}), "ResourceExhausted"),
    ] {
        let request = json!({"specs": [first_spec, last_spec]});
        assert_contains(client.call_expecting_error("SubmitJobs", request).await, expected);
    }

    let last_spec = json!({"name": "m", "script": "true", "matrix": {"N": Vec::from_iter(500..600)}});
    let jobs = client.sweep_jobs(&client.submit_sweep(json!([first_spec, last_spec])).await).await;
    let names = Vec::from_iter(jobs.into_iter().map(|job| job.name));
    assert_eq!(names, Vec::from_iter((0..600).map(|number| format!("m N={number}"))));
}

#[tokio::test]
async fn max_parallel_holds_across_a_restart_and_blocks_no_other_job_and_a_kill_ends_the_whole_sweep() {
    let (mut site, client) = Site::started_without_pods().await;
    let sweep = client
        .submit_sweep(json!([{"script": WAIT_FOR_GATE, "matrix": {"N": [1, 2, 3, 4, 5]}, "maxParallel": 2}]))
        .await;
    let jobs = client.sweep_jobs(&sweep).await;
    let dependent = client.submit(json!({"script": "true", "after": [format!("{sweep}:ended")]})).await;
    let first = client.wait_for_state(&jobs[0].id, TaskState::Running).await;

    // The first job is told to finish while the server is down. `maxParallel` then lets the third job start.
    site.server.crash().await;
    site.open_gate(&first).await;
    let client = site.server.start().await;
    client.wait_for_state(&jobs[2].id, TaskState::Running).await;

    // A job outside the sweep does not wait behind the sweep's queued jobs.
    client.run_and_get_log(script_spec("true")).await;
    let states =
        async || Vec::from_iter(client.sweep_jobs(&sweep).await.iter().map(|job| job.state().as_str())).join(" ");
    assert_eq!(states().await, "SUCCEEDED RUNNING RUNNING QUEUED QUEUED");

    for command in ["logs", "events", "explain", "checkpoints"] {
        assert_contains(site.server.run_yard(&[command, &sweep]).await.expect_failure(), "yard list --sweep");
    }

    let killed = site.server.run_yard(&["kill", &sweep[..8]]).await.expect_success();
    assert_eq!(killed, format!("4 jobs of sweep {} killed.\n", &sweep[..8]));
    let waited = site.server.run_yard(&["wait", &sweep]).await;
    assert!(waited.exit_code == Some(1) && waited.stderr.contains("1 succeeded, 4 killed."), "{waited:?}");
    assert_eq!(client.get(&jobs[3].id).await.attempts, []);
    client.wait_for_state(&dependent, TaskState::Succeeded).await;

    // The sweep keeps its counts until its last job is deleted.
    for job in &jobs {
        assert_eq!(client.call("GetSweep", json!({"id": sweep})).await["sweep"]["killed"], 4);
        client.call("DeleteTask", json!({"id": job.id})).await;
    }
    assert_contains(client.call_expecting_error("GetSweep", json!({"id": sweep})).await, "there is no sweep");
}

#[tokio::test]
async fn a_job_waits_for_success_or_for_any_end_and_says_why_it_will_never_run() {
    let (site, client) = Site::started_without_pods().await;
    let submit_after =
        async |dependencies: &[&str]| client.submit(json!({"script": "true", "after": dependencies})).await;
    let succeeding = client.submit(script_spec(WAIT_FOR_GATE)).await;
    let killed = client.submit(script_spec("sleep 300")).await;
    let after_both = submit_after(&[&succeeding[..8], &format!("{killed}:ended")]).await;
    let needs_killed = submit_after(&[&succeeding, &killed]).await;
    let needs_failed = submit_after(&[&needs_killed]).await;
    let after_any_end = submit_after(&[&format!("{needs_killed}:ended")]).await;

    // Killing a job fails the jobs that need its success, directly or through another job.
    client.pause(&after_both).await;
    client.kill(&killed).await;
    for (id, explanation) in
        [(&needs_killed, format!("job {killed} was killed")), (&needs_failed, format!("job {needs_killed} has failed"))]
    {
        let task = client.wait_for_state(id, TaskState::Failed).await;
        assert!(
            task.reason() == Reason::DependencyFailed
                && task.message.contains(&explanation)
                && task.attempts.is_empty(),
            "{task:?}"
        );
    }
    client.wait_for_state(&after_any_end, TaskState::Succeeded).await;
    client.wait_for_state(&submit_after(&[&killed]).await, TaskState::Failed).await;

    // A dependency that has been met stays met when its job is deleted.
    client.call("DeleteTask", json!({"id": killed})).await;
    client.resume(&after_both).await;
    let task = client.get(&after_both).await;
    assert_eq!(
        (task.reason(), task.message),
        (Reason::AwaitingDependency, format!("Waiting for {succeeding} to succeed."))
    );
    site.open_gate(&client.wait_for_state(&succeeding, TaskState::Running).await).await;
    client.wait_for_state(&after_both, TaskState::Succeeded).await;

    // A user cannot depend on a job that they cannot see.
    let ana = client.add_member("ana", "USER", "default").await;
    assert_contains(
        ana.call_expecting_error("SubmitJob", json!({"spec": {"script": "true", "after": [succeeding]}})).await,
        "there is no job or sweep",
    );
    assert_contains(
        client
            .call_expecting_error(
                "SubmitJob",
                json!({"spec": {"script": "true", "after": [format!("{succeeding}:done")]}}),
            )
            .await,
        "spec.after[0]",
    );
}
