//! These tests check that a hung job goes on from its checkpoint, and that broken nodes get no work, on real nodes.

use marshalyard::proto::{Reason, Task, TaskState};
use serde_json::{Value, json};

use crate::{
    examples::{assert_has_trained, submit_example},
    mailpit::Mailpit,
    proxy::{ALWAYS, ApiCall, Fault},
    site::{Site, kubectl},
    support::*,
    workers::WorkerNodes,
};

fn nodes_of_attempt(task: &Task, index: usize) -> Vec<&str> {
    task.attempts[index].replicas.iter().map(|replica| replica.node.as_str()).collect()
}

async fn add_email_channel(client: &Client, address: &str, on: Value) {
    let channel = json!({"name": "email", "type": "CHANNEL_TYPE_EMAIL", "address": address, "on": on});
    client.call("PutChannel", json!({"channel": channel})).await;
}

#[tokio::test]
async fn the_frozen_pod_of_a_stalled_job_is_named_and_the_job_runs_again() {
    let (_site, admin) = Site::started().await;
    let script = "echo working; case $YARD_ATTEMPT$YARD_RANK in 10) sleep 600 ;; 11) kill -STOP $$ ;; esac";
    let id = admin.submit(json!({"script": script, "pytorch": {"nodes": 2}, "gracePeriod": "0"})).await;
    wait_until("both programs to start", async || admin.log(&id).await.matches("working").count() == 2).await;
    admin.call("UpdateTask", json!({"id": id, "spec": {"stallTimeout": "10s"}})).await;

    let stalled = &admin.wait_for_state(&id, TaskState::Succeeded).await.attempts[0];
    assert_eq!((stalled.reason(), stalled.failed_replica.as_str()), (Reason::Stalled, "worker-1"));
    assert_contains(&stalled.replicas[0].stacks, ", state S, sleep");
}

#[tokio::test]
#[ignore = "loads PyTorch into four nodes"]
async fn pytorch_in_one_rack_is_found_stalled_and_trains_on_to_the_loss_of_an_undisturbed_run() {
    let mut site = Site::new().await;
    site.server.config["scheduler"]["topology"] = json!([{"name": "rack", "label": "example.com/rack"}]);
    let mailpit = Mailpit::start_for(&mut site.server).await;
    let (site, admin, ana) = site.start_with_user_ana().await;
    let undisturbed = submit_example(&site, &ana, "pytorch/job.yaml", "ml", &[]).await;
    let workers = WorkerNodes::boot(&site, &admin, 4, &["ml"]).await;
    workers.put_in_racks(&["east", "west", "east", "west"]).await;
    add_email_channel(&ana, "ana@example.com", json!([])).await;

    let cpu = format!("resources.cpu={}", workers.whole_node()["cpu"].as_str().unwrap());
    let settings = [&cpu, "env.SECONDS_PER_STEP=0.2", "grace_period=2s", "notify={on: [failed, stalled], to: [email]}"];
    let id = submit_example(&site, &ana, "pytorch/job.yaml", "ml", &settings.map(|one| ["--set", one]).concat()).await;
    ana.wait_for_log_text(&id, "{\"step\": 25,").await;
    // PyTorch may load in silence for a long time on a busy machine, so the short timeout applies only from here on.
    let set_timeout =
        async |timeout| ana.call("UpdateTask", json!({"id": id, "spec": {"stallTimeout": timeout}})).await;
    let freeze = "for p in /proc/[0-9]*; do grep -qa LOCAL_RANK=0 $p/environ \
                  && grep -qa '[p]ython.*-u.train' $p/cmdline && kill -STOP ${p#/proc/}; done; true";
    site.server.run_yard(&["exec", &id, "--replica", "worker-1", "--", "sh", "-c", freeze]).await.expect_success();
    set_timeout("8s").await;
    ana.wait_for_task(&id, "stalled", |task| task.stalls == 1).await;
    set_timeout("15m").await;

    let task = ana.wait_for_state(&id, TaskState::Succeeded).await;
    let names = workers.names();
    for attempt in 0..2 {
        let racks = nodes_of_attempt(&task, attempt).into_iter().map(|node| names.iter().position(|name| name == node));
        let [Some(first), Some(second)] = Vec::from_iter(racks)[..] else { panic!("{task:?}") };
        assert!(first != second && first % 2 == second % 2, "{:?}", nodes_of_attempt(&task, attempt));
    }
    let stalled = &task.attempts[0];
    assert_eq!((stalled.reason(), stalled.failed_replica.as_str(), task.retries), (Reason::Stalled, "worker-1", 0));
    assert_contains(&stalled.replicas[1].stacks, ", state T, ");
    assert_contains(task.attempts[1].latest_checkpoint(), "/checkpoints/step-");

    let email = mailpit.wait_for_email("has stalled").await;
    assert_eq!(email["To"][0]["Address"], "ana@example.com");
    assert_contains(email["Text"].as_str().unwrap(), &format!("Replica worker-1 on {}", stalled.replicas[1].node));
    ana.wait_for_state(&undisturbed, TaskState::Succeeded).await;
    assert_eq!(assert_has_trained(&ana, &id, 100, 2).await, assert_has_trained(&ana, &undisturbed, 100, 2).await);
}

#[tokio::test]
async fn time_in_which_the_server_cannot_read_a_jobs_output_is_no_stall() {
    let mut site = Site::new().await;
    let proxy = site.add_proxy().await;
    let client = site.server.start().await;
    let id = client.submit(json!({"script": "while sleep 0.2; do echo working; done", "stallTimeout": "5s"})).await;
    client.wait_for_log_text(&id, "working").await;

    proxy.inject(ApiCall::Spool, ALWAYS, Fault::refuse(500, "the kubelet is away"));
    proxy.break_responses(ApiCall::Spool);
    // The server checks at most ten times in a timeout, so these failures span more than two timeouts.
    wait_until("failed checks", async || site.server.log().matches("stall_timeout starts again").count() > 20).await;
    proxy.clear_faults();

    let log_size = client.log(&id).await.len();
    wait_until("more output", async || client.log(&id).await.len() > log_size).await;
    let task = client.get(&id).await;
    assert_eq!((task.state(), task.attempt_number()), (TaskState::Running, 1));
}

#[tokio::test]
async fn a_node_that_fails_every_job_is_quarantined_and_returns_and_closed_nodes_get_no_pods() {
    let mut site = Site::new().await;
    site.server.config["scheduler"]["quarantine"] = json!({"duration": "25s"});
    let mailpit = Mailpit::start_for(&mut site.server).await;
    let (mut site, admin, ana) = site.start_with_user_ana().await;
    let workers = WorkerNodes::boot(&site, &admin, 2, &[]).await;
    // Of two empty nodes, the scheduler takes the one whose name comes first.
    let mut names = workers.names();
    names.sort();
    let [sick, healthy] = &names[..] else { panic!() };
    add_email_channel(&admin, "root@example.com", json!(["node_quarantined"])).await;
    let node = async |name: &str| {
        let nodes = admin.call("ListNodes", json!({})).await["nodes"].as_array().unwrap().clone();
        nodes.into_iter().find(|node| node["name"] == name).unwrap()
    };

    // The pods of each node have addresses of their own range, by which a program can tell that it is on the sick node.
    let subnet = 100 + sick.rsplit('-').next().unwrap().parse::<u8>().unwrap();
    let script = format!("case $(hostname -i) in 10.240.{subnet}.*) echo no GPU; exit 1 ;; esac");
    let job = json!({"script": script, "maxRetries": 1});
    let run_job =
        async |user: &Client| user.wait_for_state(&user.submit(job.clone()).await, TaskState::Succeeded).await;
    for user in [&ana, &ana, &admin] {
        assert!(node(sick).await["quarantined"].is_null());
        assert_eq!(nodes_of_attempt(&run_job(user).await, 0), [sick]);
    }

    assert_eq!(node(sick).await["quarantined"], true);
    assert_eq!(nodes_of_attempt(&run_job(&ana).await, 0), [healthy]);
    assert_contains(site.server.run_yard(&["node", "list"]).await.expect_success(), "3 jobs of 2 users failed on it");
    let email = mailpit.wait_for_email(&format!("Node {sick} is quarantined")).await;
    assert_contains(email["Text"].as_str().unwrap(), "then ran well on other nodes");
    wait_until("the quarantine to end", async || node(sick).await["quarantined"].is_null()).await;

    // Kubernetes knows neither of a cordon in Marshalyard, nor what a problem detector's condition means.
    site.server.crash().await;
    site.disable_node_fit();
    site.server.start().await;
    let gang = json!({"script": "true", "pytorch": {"nodes": 2}});
    let run_gang = async || admin.wait_for_state(&admin.submit(gang.clone()).await, TaskState::Succeeded).await;
    admin.call("CordonNode", json!({"name": healthy})).await;
    assert_eq!(nodes_of_attempt(&run_gang().await, 0), [sick; 2]);
    admin.call("ReleaseNode", json!({"name": healthy})).await;

    let condition = json!({"type": "KernelDeadlock", "status": "True", "message": "task docker:7 blocked"});
    let patch = json!({"status": {"conditions": [condition]}}).to_string();
    kubectl(&["patch", "node", sick, "--subresource", "status", "-p", &patch]).await;
    wait_until("the condition", async || node(sick).await["unhealthyCondition"].to_string().contains("docker:7")).await;
    assert_eq!(nodes_of_attempt(&run_gang().await, 0), [healthy; 2]);
}
