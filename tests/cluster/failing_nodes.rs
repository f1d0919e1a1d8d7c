//! These tests run jobs on real nodes that lose power, are cut off or are drained, with the server's default settings.
//! They print how long each recovery took.

use std::time::{Duration, Instant};

use marshalyard::proto::{Reason, StreamLogsRequest, Task, TaskState};
use serde_json::json;

use crate::{
    site::{Site, named_image},
    support::*,
    workers::WorkerNodes,
};

/// A script for two replicas that call each other. A replica exits with 1 when its peer stops answering, as a
/// collective operation does. `nc -w` bounds only the connecting, so `timeout` covers a peer that is lost in mid-call.
const COLLECTIVE: &str = r#"trap 'echo saved; exit 0' TERM
nc -ll -p 7000 -e true &
peer=$(echo "$YARD_PEERS" | cut -d , -f $((2 - YARD_RANK)) | cut -d : -f 1)
until nc -w 2 "$peer" 7000 </dev/null; do sleep 0.2; done 2>/dev/null
echo "joined in attempt $YARD_ATTEMPT"
while sleep 1; do timeout 10 nc -w 5 "$peer" 7000 </dev/null 2>/dev/null || exit 1; done"#;

/// Returns the node of a replica in the task's latest attempt.
fn node_of(task: &Task, replica: usize) -> String {
    task.attempts.last().unwrap().replicas[replica].node.clone()
}

async fn log_of(client: &Client, id: &str, attempt: i32, replica: &str) -> String {
    let request = StreamLogsRequest { task_id: id.into(), attempt, replica: replica.into(), ..Default::default() };
    String::from_utf8(client.log_bytes(request).await).unwrap()
}

/// Waits until both workers of the attempt have logged `text`, and checks that they are on different nodes.
async fn wait_for_both_workers_to_log(client: &Client, id: &str, attempt: i32, text: &str) -> Task {
    let task = client.wait_for_ready_attempt(id, attempt).await;
    for replica in ["worker-0", "worker-1"] {
        wait_until(text, async || log_of(client, id, attempt, replica).await.contains(text)).await;
    }
    assert_ne!(node_of(&task, 0), node_of(&task, 1));
    task
}

#[tokio::test]
async fn a_job_on_two_nodes_survives_six_drains_and_blames_a_power_cut_on_the_node() {
    let (site, client) = Site::started().await;
    let workers = WorkerNodes::boot(&site, &client, 3, &[]).await;
    let job = json!({"script": COLLECTIVE, "roles": {"worker": {"count": 2}}, "resources": workers.whole_node()});
    let id = client.submit(job).await;

    for attempt in 1..=6 {
        let task = wait_for_both_workers_to_log(&client, &id, attempt, "joined").await;
        assert_eq!((task.retries, task.faults), (0, 0));
        workers.drain(&node_of(&task, 0)).await;
        assert_eq!(
            log_of(&client, &id, attempt, "worker-0").await.replace("Terminated\n", ""),
            format!("joined in attempt {attempt}\nsaved\n")
        );
    }

    let lost_node = node_of(&wait_for_both_workers_to_log(&client, &id, 7, "joined").await, 1);
    let power_cut = Instant::now();
    workers.power_off(&lost_node).await;
    let task = client.wait_for_ready_attempt(&id, 8).await;
    println!("the job ran again {:.0?} after the power cut", power_cut.elapsed());

    let lost = task.attempts.iter().find(|attempt| attempt.number == 7).unwrap();
    assert_eq!((lost.reason(), lost.replicas[0].exit_code), (Reason::NodeLost, Some(1)));
    assert_contains(&lost.message, &lost_node);
    assert_eq!((task.retries, task.faults), (0, 1));
    assert_contains(log_of(&client, &id, 7, "worker-1").await, "the end of this log may be missing");
}

#[tokio::test]
async fn a_job_goes_on_if_its_node_returns_within_a_minute_and_otherwise_runs_elsewhere() {
    let (site, client) = Site::started().await;
    site.add_start_record_storage(&client).await;
    let workers = WorkerNodes::boot(&site, &client, 3, &[]).await;
    let count = r#"trap 'echo "YARD_REPORT {\"step\": 1, \"metrics\": {\"late\": 1}}"; touch /mnt/notes/stopped; exit 0' TERM
        n=0; until [ -e /mnt/notes/finish ]; do echo $((n += 1)); sleep 1; done"#;
    let job = json!({"script": count, "resources": workers.whole_node(), "mounts": [{"storage": "notes"}]});
    let returning = client.wait_for_ready_attempt(&client.submit(job.clone()).await, 1).await;
    let lost = client.wait_for_ready_attempt(&client.submit(job).await, 1).await;

    let unplugged_at = Instant::now();
    workers.unplug(&node_of(&lost, 0)).await;
    workers.unplug(&node_of(&returning, 0)).await;
    // The length of the outage is what is being tested.
    tokio::time::sleep(Duration::from_secs(58)).await;
    workers.plug_in(&node_of(&returning, 0)).await;
    let moved = client.wait_for_ready_attempt(&lost.id, 2).await;
    println!("the job ran again {:.0?} after its node was cut off", unplugged_at.elapsed());
    assert_eq!((moved.attempts[0].reason(), moved.retries, moved.faults), (Reason::NodeLost, 0, 1));

    workers.plug_in(&node_of(&lost, 0)).await;
    wait_until("the old attempt to be stopped", async || site.server.folder.path().join("stopped").exists()).await;
    assert_eq!(client.get(&lost.id).await.state(), TaskState::Running);
    std::fs::write(site.server.folder.path().join("finish"), "").unwrap();
    let moved = client.wait_for_state(&lost.id, TaskState::Succeeded).await;
    assert_eq!((moved.attempts.len(), moved.attempts[0].replicas[0].exit_code), (2, None));
    // The metric that the old attempt reported as it was stopped has not been stored.
    assert_eq!(client.call("ListMetrics", json!({"id": lost.id})).await, json!({}));

    assert_eq!(client.wait_for_state(&returning.id, TaskState::Succeeded).await.attempts.len(), 1);
    let log = client.log(&returning.id).await;
    assert!(log.lines().count() > 60 && log.lines().zip(1..).all(|(line, number)| line == number.to_string()), "{log}");
}

/// A program that trains with two processes and saves after each step. It ends once a file named `finish` appears
/// beside its checkpoints.
const TRAINING: &str = r#"#!/usr/bin/env python
import json, os, time, torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
folder, latest, step = os.environ["YARD_CHECKPOINT_DIR"], os.environ.get("YARD_LATEST_CHECKPOINT"), 0
if latest:
    step, weights = torch.load(latest)
    model.load_state_dict(weights)
print("resumed at", step)
while True:
    step += 1
    inputs = torch.randn(32, 4)
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).pow(2).mean()
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.05 * parameter.grad
    print("step", step)
    if dist.get_rank() == 0:
        path = f"{folder}/step-{step}.pt"
        torch.save((step, model.state_dict()), path)
        print("YARD_REPORT", json.dumps({"step": step, "metrics": {"loss": loss.item()}, "checkpoint": path}))
    is_done = torch.tensor(float(os.path.exists(f"{folder}/finish")))
    dist.all_reduce(is_done)
    if is_done:
        break
    time.sleep(0.5)
"#;

#[tokio::test]
#[ignore = "it takes too long for the suite; docs/reference/testing.md has its command"]
async fn pytorch_on_three_nodes_survives_a_power_cut_and_six_drains_with_a_whole_log() {
    let (site, client) = Site::started().await;
    site.add_start_record_storage(&client).await;
    let workers = WorkerNodes::boot(&site, &client, 3, &["ml"]).await;
    let job = json!({
        "image": named_image("ml"), "script": TRAINING, "pytorch": {"nodes": 2}, "resources": workers.whole_node(),
        "mounts": [{"storage": "notes"}], "checkpoint_dir": "/mnt/notes/checkpoints",
    });
    let id = client.submit(job).await;

    let lost_node = node_of(&wait_for_both_workers_to_log(&client, &id, 1, "step 3\n").await, 1);
    let power_cut = Instant::now();
    workers.power_off(&lost_node).await;
    client.wait_for_ready_attempt(&id, 2).await;
    println!("the job ran again {:.0?} after the power cut", power_cut.elapsed());
    workers.power_on(&lost_node).await;

    for attempt in 2..=7 {
        let task = wait_for_both_workers_to_log(&client, &id, attempt, "step ").await;
        workers.drain(&node_of(&task, attempt as usize % 2)).await;
    }

    wait_for_both_workers_to_log(&client, &id, 8, "step ").await;
    std::fs::write(site.server.folder.path().join("checkpoints/finish"), "").unwrap();
    let task = client.wait_for_state(&id, TaskState::Succeeded).await;
    assert_eq!(
        (task.attempts[0].reason(), task.attempts.len(), task.retries, task.faults),
        (Reason::NodeLost, 8, 0, 1)
    );

    // Each attempt resumes from the last checkpoint that the previous attempt reported, and logs every step once.
    let mut last_reported = 0;
    for attempt in 1..=8 {
        let log = log_of(&client, &id, attempt, "worker-0").await;
        let numbers_after = |prefix: &str| {
            Vec::from_iter(log.lines().filter_map(|line| line.strip_prefix(prefix)?.parse::<usize>().ok()))
        };
        let steps = numbers_after("step ");
        assert_eq!(numbers_after("resumed at "), [last_reported], "{log}");
        assert_eq!(steps, Vec::from_iter(last_reported + 1..=last_reported + steps.len()));
        last_reported += log.matches("YARD_REPORT").count();
    }
    assert_eq!(client.log(&id).await.matches("[yard: ").count(), 1, "only the lost node's output has a gap");
    println!("it trained for {last_reported} steps");
}
