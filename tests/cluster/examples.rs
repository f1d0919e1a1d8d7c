//! These tests run the jobs in `examples/` on real PyTorch and TensorFlow, from uploaded code, as a user who has a uid.

use marshalyard::{
    domain::base::time::from_proto,
    proto::{Reason, Task, TaskState},
};
use serde_json::{Value, json};

use crate::{
    site::{Site, named_image},
    support::*,
};

/// Runs `yard` as `user`, and returns its output. The command must succeed.
async fn yard(site: &Site, user: &Client, arguments: &[&str]) -> String {
    FinishedCommand::run(site.server.yard_command(arguments).env("YARD_TOKEN", user.token())).await.expect_success()
}

/// Submits a spec file from `examples/`, and returns the id of the job or sweep.
pub async fn submit_example(site: &Site, user: &Client, example: &str, image: &str, flags: &[&str]) -> String {
    let file = format!("{}/examples/{example}", env!("CARGO_MANIFEST_DIR"));
    let image = named_image(image);
    let arguments = [&["run", &file, "--detach", "--image", &image], flags].concat();
    yard(site, user, &arguments).await.trim().to_owned()
}

/// Asserts that the metric `loss` has one point for each step, that `replicas` replicas reported each point, and that
/// the loss falls. Returns the loss values.
pub async fn assert_has_trained(user: &Client, id: &str, steps: i64, replicas: i32) -> Vec<f64> {
    let points = user.metric_series(id, "loss").await.points;
    assert_eq!(
        Vec::from_iter(points.iter().map(|point| (point.step, point.replicas))),
        Vec::from_iter((1..=steps).map(|step| (step, replicas)))
    );
    assert!(points[points.len() - 1].value < points[0].value / 100.0, "{points:?}");
    points.iter().map(|point| point.value).collect()
}

#[tokio::test]
async fn pytorch_trains_in_two_pods_and_after_a_pause_draws_the_curve_of_a_run_that_had_none() {
    let (site, _, ana) = Site::new().await.start_with_user_ana().await;
    let uninterrupted = submit_example(&site, &ana, "pytorch/job.yaml", "ml", &["--", "python", "train.py"]).await;
    ana.wait_for_state(&uninterrupted, TaskState::Succeeded).await;

    let id = submit_example(&site, &ana, "pytorch/job.yaml", "ml", &["--set", "env.SECONDS_PER_STEP=0.2"]).await;
    ana.wait_for_log_text(&id, "{\"step\": 25,").await;
    ana.pause(&id).await;
    ana.wait_for_state(&id, TaskState::Paused).await;
    ana.resume(&id).await;
    let task = ana.wait_for_state(&id, TaskState::Succeeded).await;

    let checkpoint_step = task.attempts[1]
        .latest_checkpoint()
        .strip_prefix("/job/code/checkpoints/step-")
        .unwrap()
        .trim_end_matches(".pt");
    assert_contains(
        yard(&site, &ana, &["logs", &id, "--attempt", "2"]).await,
        &format!("[worker-1] rank 1 of 2 starts after step {checkpoint_step}\n"),
    );
    assert_eq!(assert_has_trained(&ana, &id, 100, 2).await, assert_has_trained(&ana, &uninterrupted, 100, 2).await);
    assert_eq!((task.retries, ana.warnings(&id).await), (0, vec![]));

    yard(&site, &ana, &["cp", &format!("{id}:result.json")]).await;
    let result: Value =
        serde_json::from_slice(&std::fs::read(site.server.folder.path().join("result.json")).unwrap()).unwrap();
    assert!((result["slope"].as_f64().unwrap() - 3.0).abs() < 0.05, "{result}");
}

#[tokio::test]
async fn tensorflow_trains_mirrored_and_a_retry_finds_its_own_checkpoint() {
    let (site, _, ana) = Site::new().await.start_with_user_ana().await;
    let script = "script=python mirrored.py && [ $YARD_ATTEMPT = 2 -o $YARD_ROLE = worker ]";

    let id = submit_example(
        &site,
        &ana,
        "tensorflow/mirrored.yaml",
        "tensorflow",
        &["--set", script, "--set", "max_retries=1"],
    )
    .await;
    ana.wait_for_ready_attempt(&id, 2).await;
    ana.wait_for_state(&id, TaskState::Succeeded).await;

    assert_has_trained(&ana, &id, 60, 2).await;
    assert_contains(ana.log(&id).await, "one of 2 starts after step 60");

    assert_eq!(ana.checkpoint_summary(&id).await, "ckpt-60@60 ckpt-40@40");
}

#[tokio::test]
async fn tensorflow_trains_with_a_parameter_server_that_never_exits() {
    let (site, _, ana) = Site::new().await.start_with_user_ana().await;
    let id = submit_example(&site, &ana, "tensorflow/parameter-server.yaml", "tensorflow", &[]).await;
    let replicas = ana.wait_for_state(&id, TaskState::Succeeded).await.attempts.remove(0).replicas;
    assert_eq!(
        Vec::from_iter(replicas.iter().map(|replica| replica.reason())),
        [Reason::Completed, Reason::Stopped, Reason::Stopped]
    );
    assert_contains(ana.log(&id).await, "the model is on /job:ps");
    assert_has_trained(&ana, &id, 60, 1).await;
}

#[tokio::test]
async fn a_sweep_of_six_runs_two_at_a_time_a_seventh_job_waits_for_it_and_the_best_is_named() {
    let (site, _, ana) = Site::new().await.start_with_user_ana().await;
    let sweep = submit_example(&site, &ana, "pytorch/sweep.yaml", "ml", &[]).await;
    let seventh = ana.submit(json!({"script": "true", "after": [sweep]})).await;

    let mut jobs = Vec::new();
    for job in ana.sweep_jobs(&sweep).await {
        let ended = ana.wait_for_state(&job.id, TaskState::Succeeded).await;
        let final_loss = ana.metric_series(&job.id, "loss").await.points.pop().unwrap().value;
        jobs.push((ended, final_loss));
    }
    yard(&site, &ana, &["wait", &sweep]).await;

    let run_period = |job: &Task| from_proto(job.attempts[0].create_time).unwrap()..from_proto(job.end_time).unwrap();
    let running_at_start_of = |(job, _): &(Task, _)| {
        jobs.iter().filter(|(other, _)| run_period(other).contains(&run_period(job).start)).count()
    };
    assert_eq!((jobs.len(), jobs.iter().map(running_at_start_of).max()), (6, Some(2)));
    let seventh = ana.wait_for_state(&seventh, TaskState::Succeeded).await;
    assert!(jobs.iter().all(|(job, _)| run_period(job).end <= run_period(&seventh).start));

    let (best, _) = jobs.iter().min_by(|(_, loss), (_, other_loss)| loss.total_cmp(other_loss)).unwrap();
    assert!(best.name.starts_with("line LR=0.1 SEED="));
    assert_contains(yard(&site, &ana, &["metrics", &sweep]).await, &format!("Best: {} ({})", best.name, &best.id[..8]));
}
