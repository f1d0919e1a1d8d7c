//! Tests the parts of code uploads, sweeps and dependencies that need no pod: limits, files, quotas and rankings. A
//! sweep is a batch of jobs that are submitted together.

use std::fs;

use marshalyard::proto::{Reason, TaskState};
use serde_json::json;

use crate::{
    mock_endpoint::{MockEndpoint, stand_in_command},
    site::Site,
    support::*,
};

#[tokio::test]
async fn an_archive_that_leaves_its_folder_or_passes_a_limit_is_refused() {
    let limits = json!({"code_size": "1Mi", "code_size_unpacked": "4Mi", "code_size_per_user": "1Mi"});
    let (site, client) = Site::started_with(json!({"limits": limits})).await;
    let mut noise = vec![0; 2 << 20];
    getrandom::fill(&mut noise).unwrap();
    client.upload_code(&tar_gz_archive(&[("a", &noise[..600_000])])).await.unwrap();

    for (archive, expected) in [
        (tar_gz_archive(&[("../a", b"")]), "leaves the folder"),
        (tar_gz_archive(&[("a", &noise)]), "packed, it is larger than the limit of 1Mi"),
        (tar_gz_archive(&[("a", &vec![0; 5 << 20])]), "unpacked, it is larger than the limit of 4Mi"),
        (tar_gz_archive(&[("b", &noise[..600_000])]), "would pass the limit of 1Mi"),
        (b"not an archive".to_vec(), "not a whole tar archive"),
    ] {
        assert_contains(client.upload_code(&archive).await.unwrap_err().message(), expected);
    }

    // The client refuses a folder that is too large or missing.
    let project = site.server.folder.path().join("project");
    fs::create_dir(&project).unwrap();
    fs::File::create(project.join("data.bin")).unwrap().set_len(1 << 40).unwrap();
    let error = site.server.run_yard(&["run", "--code", "project", "--", "true"]).await.expect_failure();
    assert_contains(error, "the largest file is data.bin");
    let error = site.server.run_yard(&["run", "--code", "nowhere", "--", "true"]).await.expect_failure();
    assert_contains(error, "code: nowhere");
}

#[tokio::test]
async fn a_matrix_keeps_its_text_and_its_jobs_are_ranked_with_nan_and_silence_last() {
    let (site, client) = Site::started().await;
    let spec = format!(
        "name: try\nscript: {}\nmatrix:\n  V: [0.10, NaN, none, -1e-5]\n",
        json!(with_report_functions("[ $V = none ] || loss 2 $V"))
    );
    fs::write(site.server.folder.path().join("sweep.yaml"), spec).unwrap();

    let arguments = ["run", "sweep.yaml", "--set", "matrix.W=[a, b]", "--set", "roles.x.count=2", "--dry-run"];
    let dry_run = site.server.run_yard(&arguments).await;
    assert!(
        dry_run.stderr.contains("8 jobs")
            && dry_run.stdout.contains("try V=0.10 W=a")
            && dry_run.stdout.contains("count: 2"),
        "{dry_run:?}"
    );

    let error = site.server.run_yard(&["run", "sweep.yaml", "--set", "max_parallel=0"]).await.expect_failure();
    assert_contains(error, "max_parallel: must be at least 1");
    assert_contains(site.server.run_yard(&["run", "sweep.yaml"]).await.stderr, "4 succeeded.");

    let sweep = client.list().await.remove(0).sweep_id;

    // Lists the values of V in the order in which the output names them. The output ends by naming the best job, so the
    // first value appears again at the end.
    let matrix_values = |table: &str| {
        Vec::from_iter(table.split("V=").skip(1).map(|rest| rest.split(' ').next().unwrap().to_owned())).join(" ")
    };
    assert_eq!(
        matrix_values(&site.server.run_yard(&["metrics", &sweep]).await.expect_success()),
        "-1e-5 0.10 NaN none -1e-5"
    );
    assert_eq!(
        matrix_values(&site.server.run_yard(&["metrics", &sweep, "loss", "--highest"]).await.expect_success()),
        "0.10 -1e-5 NaN none 0.10"
    );
    assert_eq!(site.server.run_yard(&["list", "--sweep", &sweep[..6]]).await.expect_success().lines().count(), 5);
    assert_contains(site.server.run_yard(&["get", &sweep]).await.expect_success(), "4: 4 succeeded");
}

#[tokio::test]
async fn a_dependent_job_takes_no_quota_from_the_job_that_it_waits_for() {
    let (site, admin) = Site::started_with(json!({"local": {"gpus": 4}})).await;
    admin.update_vc(json!({"name": "default", "quota": {"gpusPerUser": 2}}), "").await;
    let job = |script, gpus, after: &[&String]| json!({"script": script, "resources": {"gpus": gpus}, "after": after});
    let holder = admin.wait_for_state(&admin.submit(job(WAIT_FOR_GATE, 1, &[])).await, TaskState::Running).await;
    let large = admin.submit(job("true", 2, &[])).await;
    let small = admin.submit(job("true", 1, &[&large])).await;
    let too_large = admin.submit(job("true", 3, &[&large])).await;
    assert_eq!(admin.get(&large).await.state(), TaskState::Unapproved);

    site.open_gate(&holder).await;
    admin.wait_for_state(&small, TaskState::Succeeded).await;
    admin.wait_for_state(&too_large, TaskState::Unapproved).await;
}

#[tokio::test]
async fn a_sweeps_first_failure_fails_its_dependents_and_kill_tasks_is_all_or_nothing() {
    let (_site, client) = Site::started().await;
    let sweep = client.submit_sweep(json!([{"script": "exit 1"}, {"script": "sleep 300"}])).await;
    let dependent = client.submit(json!({"script": "true", "after": [sweep]})).await;
    let message = client.wait_for_state(&dependent, TaskState::Failed).await.message;
    assert_contains(message, &format!("a job of sweep {sweep} has failed"));

    let job = client.sweep_jobs(&sweep).await.remove(1).id;
    let shell = client.launch("Shell", json!({})).await;
    let refusal = client.call_expecting_error("KillTasks", json!({"ids": [job, uuid::Uuid::nil().to_string()]})).await;
    assert_contains(refusal, "NotFound");
    client.wait_for_state(&job, TaskState::Running).await;
    assert_eq!(client.call("KillTasks", json!({"ids": [job, shell, job, dependent]})).await["killedCount"], 2);
    client.wait_for_state(&shell, TaskState::Killed).await;
}

#[tokio::test]
async fn a_sweep_opens_in_one_tensorboard_which_ends_when_its_owner_may_no_longer_read_the_jobs() {
    let (site, admin) = Site::started().await;
    admin.add_folder_storages(&site.server).await;
    let ana = admin.add_member("ana", "COLLABORATOR", "default").await;
    let spec = json!({
        "name": "s", "script": "sleep 300", "logDir": "/job/logs", "matrix": {"N": [1, 2, 3]}, "maxParallel": 1,
    });
    let sweep = admin.submit_sweep(json!([spec])).await;
    admin.kill(&admin.sweep_jobs(&sweep).await[2].id).await;
    assert_eq!(admin.list().await.len(), 3);

    let id = ana
        .launch("Tensorboard", json!({"command": stand_in_command(), "tensorboard": {"sources": [{"sweep": sweep}]}}))
        .await;
    MockEndpoint::for_task(&ana, &id).await;
    let tensorboard = ana.wait_for_task(&id, "ready", |task| task.ready).await;
    assert_eq!(Vec::from_iter(tensorboard.log_folders.iter().map(|folder| &*folder.name)), ["s N=1", "s N=2"]);
    assert_contains(tensorboard.notices.concat(), "leaves out 1 of the sweep's 3 jobs");

    admin.grant("ana", "USER", "default").await;
    assert_eq!(ana.wait_for_state(&id, TaskState::Failed).await.reason(), Reason::NotAllowed);
}

#[tokio::test]
async fn run_local_runs_every_replica_in_the_code_folder_itself() {
    let site = Site::new().await;
    let project = site.server.folder.path().join("project");
    fs::create_dir(&project).unwrap();
    let spec = "code: .\nscript: echo $YARD_PORT >port-$RANK\npytorch: {nodes: 3}\nresources: {gpus: 1}";
    fs::write(project.join("job.yaml"), spec).unwrap();

    let mut command = site.server.unconfigured_yard_command(&["run", "--local", "project/job.yaml"]);
    FinishedCommand::run(&mut command).await.expect_success();

    let port_of = |rank| fs::read_to_string(project.join(format!("port-{rank}"))).unwrap();
    let ports = std::collections::HashSet::from([0, 1, 2].map(port_of));
    assert_eq!(ports.len(), 3);
}

#[tokio::test]
async fn the_jobs_that_a_cap_holds_back_take_none_of_their_owners_quota() {
    let (_site, client) = Site::started_with(json!({"local": {"gpus": 4}})).await;
    client.update_vc(json!({"name": "default", "quota": {"gpusPerUser": 4}}), "").await;
    let spec = json!({"script": "sleep 300", "resources": {"gpus": 1}, "matrix": {"N": vec![1; 9]}, "maxParallel": 2});
    let jobs = client.sweep_jobs(&client.submit_sweep(json!([spec])).await).await;
    client.wait_for_state(&jobs[1].id, TaskState::Running).await;

    client.run_and_get_log(json!({"script": "true", "resources": {"gpus": 2}})).await;

    // A paused job gives up its place under `maxParallel`, and waits for a new place when it is resumed.
    client.pause(&jobs[0].id).await;
    client.wait_for_state(&jobs[2].id, TaskState::Running).await;
    client.resume(&jobs[0].id).await;
    assert_eq!(client.get(&jobs[0].id).await.reason(), Reason::AwaitingSweep);
}

#[tokio::test]
async fn a_copy_that_cannot_be_merged_changes_nothing_and_names_what_is_in_the_way() {
    let (site, client) = Site::started().await;
    let id = client.submit(script_spec("mkdir r; touch r/a r/m r/z")).await;
    let id = client.wait_for_state(&id, TaskState::Succeeded).await.id;
    let destination = site.server.folder.path().join("r");
    fs::create_dir_all(destination.join("m")).unwrap();

    let error = site.server.run_yard(&["cp", &format!("{id}:r")]).await.expect_failure();
    assert_contains(error, "r/m is a folder on one side of the copy and a file on the other");
    assert_eq!(fs::read_dir(destination).unwrap().count(), 1);

    let request = json!({"spec": {"script": "true", "checkpointDir": "/job/saved"}});
    assert_contains(client.call_expecting_error("SubmitJob", request).await, "is on no storage");
}
