//! These tests run the real TensorBoard on event files that real jobs have written.

use std::{fs, os::unix::fs::PermissionsExt};

use marshalyard::proto::{Task, TaskState};
use serde_json::{Value, json};

use crate::{
    site::{Site, named_image, node_command, pod_name},
    support::*,
};

/// A PyTorch program that trains for 50 steps, and writes each step's loss to an event file.
const TRAIN: &str = "
import os, torch
from torch.utils.tensorboard import SummaryWriter
x = torch.linspace(-1, 1, 64)[:, None]
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=float(os.environ['LR']))
with SummaryWriter(os.environ['YARD_LOG_DIR']) as writer:
    for step in range(50):
        optimizer.zero_grad()
        loss = ((model(x) - 3 * x - 2) ** 2).mean()
        loss.backward()
        optimizer.step()
        writer.add_scalar('loss', loss.item(), step)
";

/// A program that writes a single loss value to an event file, and needs no PyTorch.
pub const WRITE_EVENTS: &str = "
import os
from tensorboard.summary import Writer
writer = Writer(os.environ['YARD_LOG_DIR'])
writer.add_scalar('loss', 1.0, 0)
writer.close()
";

/// Returns the spec of a job that runs `TRAIN`.
pub fn training_spec(name: &str, log_dir: &str, learning_rate: f64) -> Value {
    let env = json!({"LR": learning_rate.to_string()});
    json!({"name": name, "image": named_image("ml"), "command": ["python", "-c", TRAIN], "env": env, "logDir": log_dir})
}

/// Returns the spec of a job that runs `WRITE_EVENTS`.
fn event_writer_spec(name: &str, log_dir: &str) -> Value {
    json!({"name": name, "image": named_image("extras"), "command": ["python", "-c", WRITE_EVENTS], "logDir": log_dir})
}

/// Waits until TensorBoard has `count` loss values for the run, and returns them.
async fn wait_for_losses(tensorboard: &HttpTestClient, run: &str, count: usize) -> Vec<f64> {
    let run = String::from_iter(run.bytes().map(|byte| format!("%{byte:02X}")));
    let mut losses = Vec::new();
    let is_complete = async || {
        let page = tensorboard.get(&format!("/data/plugin/scalars/scalars?tag=loss&run={run}")).await;
        let points: Vec<(f64, u64, f64)> = serde_json::from_str(&page.text).unwrap_or_default();
        losses = points.into_iter().map(|(.., loss)| loss).collect();
        losses.len() == count
    };
    wait_until("the loss", is_complete).await;
    losses
}

async fn run_to_success(client: &Client, spec: Value) -> Task {
    client.wait_for_state(&client.submit(spec).await, TaskState::Succeeded).await
}

#[tokio::test]
async fn a_pytorch_job_serves_its_loss_and_a_second_tensorboard_compares_two_jobs_with_the_same_name() {
    let (site, admin, ana) = Site::new().await.start_with_user_ana().await;
    let name = "lr=0.1,bs:32";
    fs::set_permissions(site.server.folder.path().join("sets"), fs::Permissions::from_mode(0o777)).unwrap();
    let mut on_storage = training_spec(name, "/mnt/sets/runs/slow", 0.01);
    on_storage["mounts"] = json!([{"storage": "sets"}]);

    let (fast, slow) =
        tokio::join!(run_to_success(&ana, training_spec(name, "/job/logs", 0.1)), run_to_success(&ana, on_storage));
    let fast_losses = wait_for_losses(&ana.open_in_browser(&site.server, &fast.tensorboard_id).await, name, 50).await;
    assert!(fast_losses[49] < fast_losses[0] / 100.0, "{fast_losses:?}");

    // A collaborator starts a second TensorBoard that shows both jobs.
    let bo = admin.add_member("bo", "COLLABORATOR", "default").await;
    let mut start =
        site.server.yard_command(&["tensorboard", "start", "--print", "--job", &fast.id[..8], "--job", &slow.id]);
    let link = FinishedCommand::run(start.env("YARD_TOKEN", bo.token())).await.expect_success();
    let tensorboard = HttpTestClient::from_link(&site.server, &link).await;
    let [fast_run, slow_run] = [&fast, &slow].map(|job| format!("{name}-{}", &job.id[..8]));
    assert_eq!(wait_for_losses(&tensorboard, &fast_run, 50).await, fast_losses);
    assert!(wait_for_losses(&tensorboard, &slow_run, 50).await[49] > fast_losses[49]);

    // That TensorBoard cannot write to the runs, is not reachable at its pod's address, and has no GPU.
    let id = &bo.list().await[0].id;
    let written = site.server.run_yard(&["exec", id, "sh", "-c", "for run in runs/*; do touch \"$run/x\"; done"]).await;
    assert_eq!(written.stderr.matches("Read-only file system").count(), 2, "{written:?}");
    let pod = site.pods.get(&pod_name(&bo.get(id).await)).await.unwrap();
    let url = format!("http://{}:6006/", pod.status.as_ref().unwrap().pod_ip.as_ref().unwrap());
    let direct = FinishedCommand::run(&mut node_command(&["curl", "--noproxy", "*", "-s", &url])).await;
    assert_eq!(direct.exit_code, Some(7));
    assert!(!json!(pod.spec).to_string().contains("nvidia.com/gpu"));
}

#[tokio::test]
async fn a_tensorboard_sees_only_the_event_files_of_a_home_and_follows_their_changes() {
    let (site, admin, ana) = Site::new().await.start_with_user_ana().await;
    let homes = site.server.folder.path().join("homes");
    fs::create_dir_all(homes.join("eve/logs")).unwrap();
    fs::write(homes.join("eve/logs/events.tfevents.private"), "").unwrap();
    let prepare = "cd /work; mkdir -p run .config/plugins/profile; ln -s ../eve/logs stolen; echo one >run/a.tfevents
                   touch notes .config/plugins/profile/key run/gone.tfevents; echo first >run/tensors.tsv; sleep 300";
    let job = ana
        .submit(json!({"script": prepare, "logDir": "/work", "tensorboard": {"image": named_image("extras")}}))
        .await;
    let tensorboard = ana.get(&job).await.tensorboard_id;
    ana.wait_for_task(&tensorboard, "ready", |task| task.ready).await;

    let list_visible_files = "cd runs/*/; grep '' run/*; find /work /proc/[0-9]*/root/work -type f; find . -name key -o -name notes -o -name '*private' -o -name 'gone*'";
    let visible_files = async || {
        site.server
            .run_yard(&["exec", &tensorboard, "/.yard/tools/busybox", "sh", "-c", list_visible_files])
            .await
            .stdout
    };
    wait_until("the first copies", async || {
        visible_files().await == "run/a.tfevents:one\nrun/tensors.tsv:first\n./run/gone.tfevents\n"
    })
    .await;

    let change = "cd /work/run; echo two >>a.tfevents; echo replaced >tensors.tsv; rm gone.tfevents";
    site.server.run_yard(&["exec", &job, "sh", "-c", change]).await.expect_success();
    wait_until("the changes", async || {
        visible_files().await == "run/a.tfevents:one\nrun/a.tfevents:two\nrun/tensors.tsv:replaced\n"
    })
    .await;

    let through_link = ana.launch("Tensorboard", json!({"logDir": "/work/stolen"})).await;
    let failed = admin.wait_for_state(&through_link, TaskState::Failed).await;
    assert_contains(failed.message, "the home ana has no folder stolen");
}

#[tokio::test]
async fn a_log_dir_on_no_storage_is_refused_or_shared_on_the_jobs_node() {
    let (site, admin, ana) = Site::new().await.start_with_user_ana().await;
    let refusal = ana.call_expecting_error("SubmitJob", json!({"spec": event_writer_spec("near", "/logs")})).await;
    assert_contains(refusal, "Put it in one of /job, /work");

    let root = site.server.folder.path().join("node");
    fs::create_dir(&root).unwrap();
    fs::set_permissions(&root, fs::Permissions::from_mode(0o1777)).unwrap();
    admin.update_vc(json!({"name": "default", "nodeLogRoot": root}), "").await;
    let job = run_to_success(&ana, event_writer_spec("near", "/logs")).await;

    assert_eq!(wait_for_losses(&ana.open_in_browser(&site.server, &job.tensorboard_id).await, "near", 1).await, [1.0]);
    assert_eq!(fs::read_dir(root.join(&job.id)).unwrap().count(), 1);
    let pod = site.pods.get(&pod_name(&ana.get(&job.tensorboard_id).await)).await.unwrap();
    assert_contains(
        json!(pod.spec.unwrap().affinity).to_string(),
        &format!("[\"{}\"]", job.attempts[0].replicas[0].node),
    );
}

#[tokio::test]
async fn a_bucket_shows_beside_a_folder_with_the_credentials_of_its_storage() {
    let (site, admin) = Site::started().await;
    site.add_s3(&admin).await;
    admin.add_folder_storages(&site.server).await;
    site.server
        .run_yard(&["storage", "create", "bucket", "--url", "s3://runs", "--secret", "right"])
        .await
        .expect_success();

    let mut remote = event_writer_spec("far, away", "s3://runs/first");
    // TensorBoard's own writer first creates an object named like a folder, which rclone's server cannot store. So the
    // job writes locally and uploads the files.
    let upload = "import boto3\nfor name in os.listdir('/tmp/l'): boto3.client('s3').upload_file('/tmp/l/' + name, 'runs', 'first/' + name)";
    remote["command"][2] = json!(WRITE_EVENTS.replace("os.environ['YARD_LOG_DIR']", "'/tmp/l'") + upload);
    remote["mounts"] = json!([{"storage": "bucket"}]);
    let (remote, local) =
        tokio::join!(run_to_success(&admin, remote), run_to_success(&admin, event_writer_spec("near", "/job")));

    let both = json!({"tensorboard": {"sources": [{"job": remote.id}, {"job": local.id}]}});
    let tensorboard = admin.open_in_browser(&site.server, &admin.launch("Tensorboard", both).await).await;
    assert_eq!(
        [wait_for_losses(&tensorboard, "far_ away/.", 1).await, wait_for_losses(&tensorboard, "near", 1).await],
        [[1.0], [1.0]]
    );
}
