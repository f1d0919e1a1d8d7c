//! Tests the commands that find and compare tasks, and the commands that act on a whole sweep or on a filter.

use std::process::Stdio;

use marshalyard::proto::TaskState;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::{
    mock_endpoint::{MockEndpoint, stand_in_command},
    site::Site,
    support::*,
};

async fn states_of_sweep(client: &Client, sweep: &str) -> Vec<TaskState> {
    client.sweep_jobs(sweep).await.iter().map(|job| job.state()).collect()
}

#[tokio::test]
async fn a_list_shows_starts_and_run_times_and_a_date_means_the_whole_day() {
    let (site, admin) = Site::started().await;
    let slow = admin.submit(json!({"script": "sleep 2", "name": "slow"})).await;
    admin.wait_for_state(&slow, TaskState::Succeeded).await;
    let sweep = admin.submit_sweep(json!([{"script": "true", "name": "grid", "matrix": {"X": [1]}}])).await;
    let yard = async |arguments: &[&str]| {
        FinishedCommand::run(site.server.yard_command(arguments).env("TZ", "UTC")).await.expect_success()
    };
    yard(&["wait", "grid"]).await;

    let task = admin.get(&slow).await;
    let [submitted, started] = [task.create_time, task.start_time].map(marshalyard::domain::base::time::from_proto);
    let table = yard(&["list", "--name", "SLO"]).await;
    let run_seconds = task.run_time(jiff::Timestamp::now()).unwrap().as_secs();
    assert_contains(&table, &format!("{}  {run_seconds}s", started.unwrap().strftime("%m-%d %H:%M")));
    assert!(run_seconds >= 1 && table.lines().count() == 2, "{table}");

    let day = submitted.unwrap().strftime("%F").to_string();
    assert_eq!(yard(&["list", "-q", "--name", "slow", "--since", &day, "--until", &day]).await, format!("{slow}\n"));
    assert_eq!(yard(&["list", "-q", "--sort", "ended"]).await.lines().last(), Some(slow.as_str()));
    assert_eq!(yard(&["list", "-q", "--param", "X=1"]).await.trim(), admin.sweep_jobs(&sweep).await[0].id);
    assert_eq!(yard(&["list", "--sweeps", "-q"]).await.trim(), sweep);
    assert_contains(yard(&["list", "--sweeps"]).await, "1 succeeded");
}

#[tokio::test]
async fn kill_takes_filters_and_on_a_terminal_asks_before_it_ends_many_tasks() {
    let (site, admin) = Site::started().await;
    admin.update_vc(json!({"name": "default", "drained": true}), "").await;
    let sweep = admin.submit_sweep(json!([{"script": "true", "matrix": {"X": Vec::from_iter(0..8)}}])).await;
    let spared = admin.submit(json!({"script": "true", "name": "other"})).await;

    assert_eq!(site.server.run_yard(&["kill", "--param", "X=0"]).await.expect_success(), "Killed 1 task.\n");
    for arguments in [&["kill"][..], &["kill", "--yes"], &["kill", "--name", ""], &["kill", "other", "--name", "x"]] {
        assert_eq!(site.server.run_yard(arguments).await.exit_code, Some(2), "{arguments:?}");
    }

    for (answer, exit_code, state) in [("\n", 1, TaskState::Queued), ("y\n", 0, TaskState::Killed)] {
        let (mut pty, pts) = pty_process::open().unwrap();
        let kill = pty_process::Command::new(YARD_BINARY).args(["kill", "--name", "script"]);
        let mut kill =
            kill.env("YARD_ADDRESS", &site.server.address).env("YARD_TOKEN", admin.token()).spawn(pts).unwrap();
        pty.write_all(answer.as_bytes()).await.unwrap();
        assert_eq!(with_timeout("the exit", kill.wait()).await.unwrap().code(), Some(exit_code));
        assert_eq!(states_of_sweep(&admin, &sweep).await[1..], [state; 7]);
    }
    assert_eq!(admin.get(&spared).await.state(), TaskState::Queued);
}

#[tokio::test]
async fn a_sweep_is_paused_resumed_shared_copied_and_deleted_as_a_whole() {
    let (site, admin) = Site::started().await;
    admin.add_folder_storages(&site.server).await;
    let ana = admin.add_member("ana", "USER", "default").await;
    let script = "[ $YARD_ATTEMPT = 1 ] || { echo $X >\"$YARD_JOB_DIR/result\"; exit; }
        trap 'sleep 2; exit' TERM; echo up; sleep 300 & wait";
    let sweep = admin.submit_sweep(json!([{"script": script, "name": "grid", "matrix": {"X": [1, 2]}}])).await;
    let jobs = admin.sweep_jobs(&sweep).await;
    for job in &jobs {
        admin.wait_for_log_text(&job.id, "up").await;
    }
    let yard = async |arguments: &[&str]| site.server.run_yard(arguments).await;

    yard(&["priority", "150", "grid"]).await.expect_success();
    let granted = yard(&["acl", "grant", "collaborator", "--user", "ana", "--task", "grid"]).await.expect_success();
    assert_eq!(granted, format!("Granted the level collaborator for user ana on 2 jobs of sweep {sweep}.\n"));
    assert_eq!(ana.get(&jobs[0].id).await.priority, 150);

    // A job that is no longer shared does not keep the other job shared.
    yard(&["acl", "revoke", "--user", "ana", "--task", &jobs[0].id]).await.expect_success();
    let revoke = ["acl", "revoke", "--user", "ana", "--task", "grid"];
    assert_contains(yard(&revoke).await.expect_success(), "Revoked access for user ana on 1 job of sweep");
    assert!(ana.try_get(&jobs[1].id).await.is_err());
    assert_contains(yard(&revoke).await.expect_failure(), "has no such entry on any job of the sweep");
    assert_contains(yard(&["delete", "grid"]).await.expect_failure(), "has 2 unfinished jobs");
    assert_contains(yard(&["ssh", "grid"]).await.stderr, "grid is a sweep");

    // The jobs take two seconds to pause, so `resume` has to wait for them.
    yard(&["pause", "grid"]).await.expect_success();
    yard(&["resume", "grid"]).await.expect_success();
    yard(&["wait", "grid"]).await.expect_success();

    yard(&["cp", "grid:/job/result", "results"]).await.expect_success();
    for (job, result) in jobs.iter().zip(["1\n", "2\n"]) {
        let copy = site.server.folder.path().join("results").join(&job.id[..8]).join("result");
        assert_eq!(std::fs::read_to_string(copy).unwrap(), result);
    }

    let twin = admin.submit_sweep(json!([{"script": "true", "name": "grid", "matrix": {"X": [1]}}])).await;
    yard(&["wait", &twin]).await.expect_success();
    assert_contains(yard(&["delete", "grid"]).await.expect_failure(), "several tasks or sweeps named \"grid\"");
    let deleted = yard(&["delete", &sweep]).await;
    assert_contains(&deleted.stderr, "The jobs' folders stay on the home storage of default.");
    assert_eq!(deleted.expect_success(), format!("2 jobs of sweep {} deleted.\n", &sweep[..8]));
}

#[tokio::test]
async fn kill_and_delete_count_every_task_that_has_the_name_of_a_sweep() {
    let (site, admin) = Site::started().await;
    admin.call("CreateVirtualCluster", json!({"virtualCluster": {"name": "closed", "drained": true}})).await;
    let spec = json!({"script": "true", "virtualCluster": "closed", "name": "train"});
    let expect_refusal = async |command: &str| {
        let refusal = site.server.run_yard(&[command, "train"]).await.expect_failure();
        assert_contains(refusal, "several tasks or sweeps named \"train\"");
    };

    // The newest task has ended, and two older tasks are as unfinished as the sweep.
    let mut tasks = Vec::new();
    for _ in 0..3 {
        tasks.push(admin.submit(spec.clone()).await);
    }
    admin.kill(&tasks[2]).await;
    let sweep = admin.submit_sweep(json!([spec, spec])).await;
    expect_refusal("kill").await;

    // The sweep's two jobs have the name too, but they count as a part of the sweep.
    admin.kill(&tasks[0]).await;
    admin.kill(&tasks[1]).await;
    let killed = site.server.run_yard(&["kill", "train"]).await.expect_success();
    assert_eq!(killed, format!("2 jobs of sweep {} killed.\n", &sweep[..8]));
    expect_refusal("delete").await;
}

#[tokio::test]
async fn get_and_wait_say_how_many_jobs_of_a_sweep_are_paused() {
    let (site, admin) = Site::started().await;
    admin.call("CreateVirtualCluster", json!({"virtualCluster": {"name": "closed", "drained": true}})).await;
    let spec = json!({"script": "true", "virtualCluster": "closed", "matrix": {"X": [1, 2]}});
    let sweep = admin.submit_sweep(json!([spec])).await;
    let paused_line = async || {
        let output = site.server.run_yard(&["get", &sweep]).await.expect_success();
        output.lines().find(|line| line.starts_with("Paused")).map(str::to_owned)
    };
    assert_eq!(paused_line().await, None);

    let job = admin.sweep_jobs(&sweep).await.remove(0).id;
    let start_waits = || {
        [(&sweep, "has 2 jobs PAUSED, so it will not end until"), (&job, "is PAUSED")].map(|(id, warning)| {
            let mut command = site.server.yard_command(&["wait", id]);
            (command.stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap(), warning)
        })
    };
    let waits_before_pause = start_waits();
    site.server.run_yard(&["pause", &sweep]).await.expect_success();
    assert_contains(paused_line().await.unwrap(), " 2 jobs");

    for (mut wait, warning) in waits_before_pause.into_iter().chain(start_waits()) {
        let mut lines = BufReader::new(wait.stderr.take().unwrap()).lines();
        while !with_timeout(warning, lines.next_line()).await.unwrap().unwrap().contains(warning) {}
    }
}

#[tokio::test]
async fn open_waits_for_a_notebook_that_was_just_resumed() {
    let (site, admin) = Site::started().await;
    let id = admin.launch("Notebook", json!({"command": stand_in_command()})).await;

    site.server.run_yard(&["pause", "notebook"]).await.expect_success();
    site.server.run_yard(&["resume", "notebook"]).await.expect_success();
    let mut open = site.server.yard_command(&["open", "notebook", "--print"]).spawn().unwrap();
    let mut messages = BufReader::new(open.stderr.take().unwrap()).lines();
    assert_contains(messages.next_line().await.unwrap().unwrap(), "Waiting for");

    let _jupyter = MockEndpoint::for_task(&admin, &id).await;
    assert_contains(FinishedCommand::wait_for(open).await.expect_success(), &id);
}

#[tokio::test]
async fn runs_are_drawn_together_followed_exported_and_ranked_by_their_best_value() {
    let (site, admin) = Site::started().await;
    let script = with_report_functions("loss 1 $FIRST; loss 2 $LAST");
    let sets = json!([{"FIRST": 1, "LAST": 4}, {"FIRST": 3, "LAST": 2}]);
    let sweep = admin.submit_sweep(json!([{"script": script, "name": "=x", "parameterSets": sets}])).await;
    let jobs = admin.sweep_jobs(&sweep).await;
    let metrics = async |arguments: &[&str]| site.server.run_yard(&[&["metrics"], arguments].concat()).await;

    let followed = metrics(&["--follow", &jobs[0].id, &jobs[1].id, "loss"]).await.expect_success();
    let legend = Vec::from_iter(followed.trim_end().lines().rev().take(2));
    assert!(legend[1].starts_with(&format!("1     {}", &jobs[0].id[..8])), "{followed}");
    assert!(legend[0].starts_with("2 ") && legend.iter().all(|line| line.contains("SUCCEEDED")), "{followed}");
    assert_contains(metrics(&[&jobs[0].id, &jobs[1].id]).await.expect_failure(), "name the metric after the jobs");

    let csv = metrics(&[&jobs[0].id, "--csv"]).await.expect_success();
    assert!(csv.starts_with(&format!("id,name,metric,step,value,time\n{},'=x FIRST=1 LAST=4,loss,1,1,2", jobs[0].id)));
    assert_eq!(csv.lines().count(), 3);

    for (flags, best) in [(&[][..], "FIRST=3"), (&["--best"], "FIRST=1"), (&["--best", "--highest"], "FIRST=1")] {
        assert_contains(
            metrics(&[&[sweep.as_str()], flags].concat()).await.expect_success(),
            &format!("Best: =x {best}"),
        );
    }
}

#[tokio::test]
async fn killing_the_tasks_of_all_users_needs_a_filter_or_a_yes() {
    let (site, client) = Site::started().await;
    let id = client.submit(script_spec("sleep 300")).await;
    assert_contains(site.server.run_yard(&["kill", "--all"]).await.expect_failure(), "the tasks of every user");
    site.server.run_yard(&["kill", "--all", "--yes"]).await.expect_success();
    client.wait_for_state(&id, TaskState::Killed).await;
}
