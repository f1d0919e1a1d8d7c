//! Tests everyday input that could silently give a wrong result. Each case must give the right result, or a message.

use std::fs;

use marshalyard::proto::TaskState;
use sea_orm::ConnectionTrait;
use serde_json::json;

use crate::{mock_endpoint::stand_in_command, site::Site, support::*};

#[tokio::test]
async fn the_spec_that_get_prints_runs_new_code_in_a_new_folder() {
    let (site, admin) = Site::started().await;
    admin.add_folder_storages(&site.server).await;
    let folder = site.server.folder.path();
    fs::create_dir(folder.join("code")).unwrap();
    fs::write(folder.join("code/version"), "old\n").unwrap();
    let run = ["run", "--detach", "--code", "code", "--", "sh", "-c", "cp version ../result; cat version"];
    let first =
        admin.wait_for_state(site.server.run_yard(&run).await.expect_success().trim(), TaskState::Succeeded).await;

    let spec = site.server.run_yard(&["get", &first.id, "--spec"]).await.expect_success();
    assert!(site.server.run_yard(&["get", &first.id]).await.expect_success().ends_with(&spec));
    assert_contains(&spec, "\n#   job_path:");

    fs::write(folder.join("again.yaml"), spec).unwrap();
    fs::write(folder.join("code/version"), "new\n").unwrap();
    assert_eq!(site.server.run_yard(&["run", "again.yaml", "--code", "code"]).await.expect_success(), "new\n");
    let first_result = folder.join("homes").join(first.spec.unwrap().job_path()).join("result");
    assert_eq!(fs::read_to_string(first_result).unwrap(), "old\n");

    // A task from a database in the first stored format lacks the spec as it was submitted, so the server derives that
    // spec.
    site.connection().await.execute_unprepared("UPDATE tasks SET submitted_spec = NULL").await.unwrap();
    let derived = admin.get(&first.id).await.submitted_spec.unwrap();
    assert!(derived.job_path().ends_with("/{id}") && derived.working_dir.is_none(), "{derived:?}");
}

#[tokio::test]
async fn each_metric_has_its_own_count_of_steps_and_refused_reports_are_shown() {
    let (site, admin) = Site::started().await;
    let reports = r#"for epoch in 1 2 3; do loss ${epoch}00 0.5; report $epoch '"metrics": {"accuracy": 0.9}'; done"#;
    let clean = admin.submit(script_spec(&with_report_functions(reports))).await;
    let clean = admin.wait_for_state(&clean, TaskState::Succeeded).await.id;
    assert_eq!(format_points(&admin.metric_series(&clean, "accuracy").await), "1=0.9 2=0.9 3=0.9");
    assert!(!site.server.run_yard(&["get", &clean]).await.expect_success().contains("Refused"));

    let id = admin.submit(script_spec(&with_report_functions("loss 5 1; loss 4 1; echo 'YARD_REPORT {oops'"))).await;
    admin.wait_for_state(&id, TaskState::Succeeded).await;
    assert_contains(site.server.run_yard(&["get", &id]).await.expect_success(), "Refused reports: 2");
    assert_contains(site.server.run_yard(&["metrics", &id]).await.stderr, "Refused reports: 2");
}

#[tokio::test]
async fn a_retry_from_an_epochs_checkpoint_keeps_the_curve_that_counts_batches() {
    let (_site, admin) = Site::started().await;
    let script = r#"accuracy() { report $1 '"metrics": {"accuracy": 1}'; }
        if [ $YARD_ATTEMPT = 1 ]; then loss 100 3; loss 200 2; accuracy 1; report 1 '"checkpoint": "/a"'; exit 1; fi
        accuracy 2; loss 300 1"#;

    let id = admin.submit(json!({"script": with_report_functions(script), "maxRetries": 1})).await;
    admin.wait_for_state(&id, TaskState::Succeeded).await;
    assert_eq!(format_points(&admin.metric_series(&id, "loss").await), "100=3 200=2 300=1");
}

#[tokio::test]
async fn a_trial_that_crashed_after_a_good_value_is_not_the_best() {
    let (site, admin) = Site::started().await;
    let script = with_report_functions("loss 1 $LOSS; [ $LOSS != 0.1 ]");
    let trial = json!({"name": "t", "script": script, "matrix": {"LOSS": [0.1, 0.5]}});
    let sweep = admin.submit_sweep(json!([trial])).await;
    site.server.run_yard(&["wait", &sweep]).await;

    let ranking = site.server.run_yard(&["metrics", &sweep]).await.expect_success();
    assert_contains(&ranking, "Best: t LOSS=0.5");
    assert!(ranking.lines().any(|line| line.starts_with('-') && line.contains("FAILED")), "{ranking}");
}

#[tokio::test]
async fn pasted_spaces_comments_in_json_and_a_variable_of_the_matrix_are_refused_by_name() {
    let (site, _) = Site::started().await;
    for (text, flags, message) in [
        ("script:\u{a0}make", &[][..], "job:1: there is a no-break space"),
        ("name: a\nscript:\u{a0}make\nimage: b\n", &[], "job:2: there is a no-break space"),
        ("script: make\nenv:\n  A:\u{a0}1\n", &[], "job:3: there is a no-break space"),
        ("{\"script\":\u{a0}\"make\"}", &[], "job:1: there is a no-break space"),
        ("command:\n  -\u{a0}echo\n  -\u{a0}hi\n", &[], "job:2: there is a no-break space"),
        ("command: [echo, hi]\u{a0}\n", &[], "job:1: there is a no-break space"),
        ("// my job\n{\"script\": \"make\"}", &[], "job:1: // and /* */ comments are not allowed"),
        ("{\n\"command\": [ // the program\n\"make\"]}", &[], "job:2: // and /* */ comments are not allowed"),
        ("script: make\nmatrix: {LR: [1, 2]}", &["--set", "env.LR=0.5"], "set matrix.LR instead"),
    ] {
        fs::write(site.server.folder.path().join("job"), text).unwrap();
        assert_contains(site.server.run_yard(&[&["run", "job"], flags].concat()).await.expect_failure(), message);
    }

    // Inside a string, a no-break space and `//` are ordinary text.
    fs::write(site.server.folder.path().join("job"), "{\"script\": \"echo 'a:\u{a0}b' // c\"}").unwrap();
    assert_eq!(site.server.run_yard(&["run", "job"]).await.expect_success(), "a:\u{a0}b // c\n");
}

#[tokio::test]
async fn megabytes_without_a_unit_are_refused_and_a_priority_that_was_not_granted_is_reported() {
    let (_site, admin) = Site::started().await;
    let resources = json!({"memory": "32000"});
    for (mut job, field) in [
        (json!({"resources": resources}), "spec.resources.memory"),
        (json!({"roles": {"worker": {"count": 1, "resources": resources}}}), "spec.roles.worker.resources.memory"),
    ] {
        job["script"] = json!("true");
        let message = format!("{field}: \"32000\" means bytes, which is too small; write a unit, such as 32000Mi");
        assert_eq!(admin.try_submit(job, "").await.unwrap_err().message(), message);
    }
    admin.submit(json!({"script": "true", "resources": {"memory": "1073741824"}})).await;

    let ana = admin.add_member("ana", "USER", "default").await;
    let notices =
        async |priority| ana.try_submit(json!({"script": "true", "priority": priority}), "").await.unwrap().notices;
    assert_eq!(notices(50).await, ["You may not set the priority 50, so the task has the priority 100."]);
    assert_eq!(notices(150).await, [""; 0]);
}

#[tokio::test]
async fn logs_leave_out_the_overwritten_states_of_a_progress_bar_unless_raw() {
    let (site, admin) = Site::started().await;
    let script = format!(r"printf '1%%\r2%%\r3%%\n4%%\r5%%'; {WAIT_FOR_GATE}; printf '\r6%%\n'");
    let id = admin.submit(script_spec(&script)).await;
    admin.wait_for_log_text(&id, "5%").await;
    assert_eq!(site.server.run_yard(&["logs", &id]).await.expect_success(), "3%\n5%");

    // `--follow` prints the stored output without the overwritten states, and new output exactly as it is written.
    let mut follower = site.server.yard_command(&["logs", "--follow", &id]).spawn().unwrap();
    let mut stored = [0; 5];
    tokio::io::AsyncReadExt::read_exact(follower.stdout.as_mut().unwrap(), &mut stored).await.unwrap();
    site.open_gate(&admin.get(&id).await).await;
    assert_eq!((&stored, FinishedCommand::wait_for(follower).await.expect_success().as_str()), (b"3%\n5%", "\r6%\n"));

    assert_eq!(site.server.run_yard(&["logs", "--raw", &id]).await.expect_success(), "1%\r2%\r3%\n4%\r5%\r6%\n");
}

#[tokio::test]
async fn a_job_that_can_only_borrow_its_gpus_is_told_so() {
    let (_site, admin) = Site::started_with(json!({"local": {"gpus": 2}})).await;
    admin.add_vc(json!({"name": "team", "quota": {"gpus": {"any": 2}}})).await;

    let job = admin.try_submit(json!({"script": "true", "resources": {"gpus": 1}}), "").await.unwrap();
    assert_contains(job.notices.concat(), "borrows its GPUs");
}

#[tokio::test]
async fn a_notebook_on_no_storage_keeps_the_admins_idle_limit() {
    let (_site, admin) = Site::started().await;
    admin.update_vc(json!({"name": "default", "maximums": {"idleTimeout": "1h"}}), "").await;

    let notebook = admin.get(&admin.launch("Notebook", json!({"command": stand_in_command()})).await).await;
    assert_eq!(notebook.spec.unwrap().idle_timeout(), "1h");
    let refusal = admin.call_expecting_error("LaunchNotebook", json!({"spec": {"idleTimeout": "0"}})).await;
    assert_contains(refusal, "at most 1h");
}

#[tokio::test]
async fn a_filter_fills_its_page_however_many_tasks_lie_between_those_that_match() {
    let (_site, admin) = Site::started().await;
    admin.update_vc(json!({"name": "default", "drained": true}), "").await;
    let wanted = admin.submit(json!({"script": "true", "labels": {"a": "1", "b": "1"}})).await;
    let values = Vec::from_iter(0..50);
    admin.submit_sweep(json!([{"script": "true", "labels": {"a": "1"}, "matrix": {"X": values, "Y": values}}])).await;

    assert_eq!(admin.list_task_ids(json!({"labels": {"a": "1", "b": "1"}})).await, [wanted]);
}

#[tokio::test]
async fn since_and_until_find_every_task_although_servers_clocks_differ() {
    let (site, admin) = Site::started().await;
    admin.update_vc(json!({"name": "default", "drained": true}), "").await;
    let before = jiff::Timestamp::now();
    let from_fast_clock = admin.submit(script_spec("true")).await;

    // Make the task look as if a server whose clock is an hour ahead had stored it.
    let an_hour_later = "UPDATE tasks SET create_nanos = create_nanos + 3600e9;
        UPDATE installation SET latest_create_nanos = latest_create_nanos + 3600e9";
    site.connection().await.execute_unprepared(&an_hour_later.replace("e9", "000000000")).await.unwrap();
    let later = admin.submit(script_spec("true")).await;

    assert_eq!(admin.list_task_ids(json!({"since": before.to_string()})).await, [later.clone(), from_fast_clock]);
    let soon = before + jiff::SignedDuration::from_mins(30);
    assert_eq!(admin.list_task_ids(json!({"until": soon.to_string()})).await, [later]);
}

#[tokio::test]
async fn following_a_log_outlasts_a_proxys_error_page() {
    let (mut site, admin) = Site::started().await;
    let id = admin.submit(script_spec(&format!("echo before; {WAIT_FOR_GATE}; echo after"))).await;
    let mut follower = site.server.yard_command(&["logs", "--follow", &id]).spawn().unwrap();
    tokio::io::AsyncReadExt::read_exact(follower.stdout.as_mut().unwrap(), &mut [0; 7]).await.unwrap();
    site.server.crash().await;

    // Take the server's address, and answer one connection as nginx does while its backend is down.
    let listener = tokio::net::TcpListener::bind(&site.server.address).await.unwrap();
    let (socket, _) = with_timeout("the client to try again", listener.accept()).await.unwrap();
    drop(listener);
    let (answer_count, mut answer_count_changes) = tokio::sync::watch::channel(0);
    let bad_gateway = hyper::service::service_fn(move |_| {
        answer_count.send_modify(|count| *count += 1);
        let page = axum::body::Body::from("<html>\r\n<head><title>502 Bad Gateway</title></head></html>");
        std::future::ready(http::Response::builder().status(502).header("content-type", "text/html").body(page))
    });
    let proxy = hyper::server::conn::http2::Builder::new(hyper_util::rt::TokioExecutor::new());
    let connection = hyper_util::rt::TokioIo::new(socket);
    tokio::select! {
        _ = proxy.serve_connection(connection, bad_gateway) => panic!("the client has given up"),
        _ = answer_count_changes.wait_for(|count| *count >= 3) => {}
    }

    let admin = site.server.start().await;
    site.open_gate(&admin.get(&id).await).await;
    assert_eq!(FinishedCommand::wait_for(follower).await.expect_success(), "after\n");
}
