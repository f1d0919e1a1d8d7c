//! These tests cover jobs with several replicas. A replica is one pod or process of a job, and is named after its role
//! and index, such as `worker-1`.

use std::collections::{BTreeMap, HashSet};

use marshalyard::proto::{Reason, StreamLogsRequest, Task, TaskState};
use serde_json::{Value, json};

use crate::{site::Site, support::*};

async fn log_of(client: &Client, id: &str, replica: &str) -> String {
    let request = StreamLogsRequest { task_id: id.into(), replica: replica.into(), ..Default::default() };
    String::from_utf8(client.log_bytes(request).await).unwrap()
}

/// Returns the environment of a replica that ran `env`, parsed from its log.
async fn env_of(client: &Client, id: &str, replica: &str) -> BTreeMap<String, String> {
    log_of(client, id, replica)
        .await
        .lines()
        .filter_map(|line| line.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

/// Returns the reason for which each replica ended, in the attempt at the index `attempt`.
fn replica_reasons(task: &Task, attempt: usize) -> Vec<Reason> {
    task.attempts[attempt].replicas.iter().map(|replica| replica.reason()).collect()
}

#[tokio::test]
async fn each_replica_knows_its_role_and_its_peers_and_has_its_own_id_resources_and_log() {
    let mut site = Site::new().await;
    site.server.config["local"]["gpus"] = json!(2);
    let client = site.server.start().await;
    let roles = json!({"worker": {"replicas": [{"index": 1, "resources": {"gpus": 2}}]}});
    let torch =
        client.submit(json!({"script": "env", "pytorch": {"nodes": 2}, "roles": roles, "env": {"RANK": "7"}})).await;
    let jax = client.submit(json!({"script": "env", "jax": {"processes": 2}})).await;
    let custom_roles =
        client.submit(json!({"script": "env", "roles": {"actor": {"count": 2}, "master": {"count": 1}}})).await;

    let replicas = client.wait_for_state(&torch, TaskState::Succeeded).await.attempts.remove(0).replicas;
    let summarize = |replica: &marshalyard::proto::Replica| {
        (replica.name.clone(), replica.resources.clone().unwrap().gpus(), replica.exit_code)
    };
    assert_eq!(
        Vec::from_iter(replicas.iter().map(summarize)),
        [("worker-0".into(), 0, Some(0)), ("worker-1".into(), 2, Some(0))]
    );
    assert!(
        replicas[0].id != replicas[1].id
            && replicas.iter().all(|replica| !replica.node.is_empty() && replica.definition.contains("PET_NNODES"))
    );

    let env = env_of(&client, &torch, "worker-1").await;
    let values = |env: &BTreeMap<_, String>, names: &str| {
        Vec::from_iter(names.split(' ').map(|name| env[name].clone())).join(" ")
    };
    assert_eq!(
        values(&env, "RANK WORLD_SIZE PET_NODE_RANK PET_NNODES PET_NPROC_PER_NODE YARD_ROLE YARD_INDEX"),
        "1 2 1 2 2 worker 1"
    );
    let peers = Vec::from_iter(env["YARD_PEERS"].split(','));
    assert_eq!(format!("{}:{}", env["MASTER_ADDR"], env["PET_MASTER_PORT"]), peers[0]);
    assert!(peers[0] != peers[1] && peers[1].ends_with(&env["YARD_PORT"]));
    assert_contains(client.warnings(&torch).await.concat(), "env.RANK is ignored");

    client.wait_for_state(&jax, TaskState::Succeeded).await;
    let env = env_of(&client, &jax, "worker-1").await;
    assert_eq!(
        values(&env, "JAX_NUM_PROCESSES JAX_PROCESS_ID JAX_COORDINATOR_ADDRESS"),
        format!("2 1 {}", env["YARD_FIRST_PEER"])
    );

    client.wait_for_state(&custom_roles, TaskState::Succeeded).await;
    assert_eq!(
        values(&env_of(&client, &custom_roles, "actor-1").await, "YARD_RANK YARD_REPLICAS YARD_ROLES"),
        "2 3 chief=1,actor=2"
    );

    let merged = site.server.run_yard(&["logs", &jax]).await.expect_success();
    assert!(
        merged.contains("[worker-0] JAX_PROCESS_ID=0\n") && merged.contains("[worker-1] JAX_PROCESS_ID=1\n"),
        "{merged}"
    );
    assert!(
        !site.server.run_yard(&["logs", &jax, "--replica", "worker-1"]).await.expect_success().contains("[worker-")
    );
    assert_eq!(site.replicas().await, [""; 0]);
}

#[tokio::test]
async fn when_one_worker_fails_all_stop_and_start_again_and_the_failed_worker_is_named() {
    let (site, client) = Site::started().await;
    client.add_folder_storages(&site.server).await;
    // Worker 2 fails first, and worker 0 fails as a result. Workers 1 and 3 run until they are stopped.
    // Worker 2 first runs for a few seconds, because output just after a start is not taken as the time of a failure.
    let script = r#"cd "$YARD_JOB_DIR"; touch up-$YARD_INDEX; [ $YARD_ATTEMPT = 1 ] || exit 0
        case $YARD_INDEX in
          2) until [ -e up-0 -a -e up-1 -a -e up-3 ]; do sleep 0.1; done; sleep 3; echo cause; touch failed; exit 7 ;;
          0) until [ -e failed ]; do sleep 0.05; done; sleep 0.3; echo effect; exit 1 ;;
          *) sleep 300 ;;
        esac"#;

    let id = client.submit(json!({"script": script, "pytorch": {"nodes": 4}, "maxRetries": 1})).await;
    let task = client.wait_for_state(&id, TaskState::Succeeded).await;

    assert_eq!(task.attempts[0].message, "Replica worker-2 exited with code 7. Retry 1 of 1 follows.");
    assert_eq!(
        (&replica_reasons(&task, 0)[1..], replica_reasons(&task, 1)),
        (&[Reason::Stopped, Reason::NonzeroExit, Reason::Stopped][..], vec![Reason::Completed; 4])
    );
    assert_eq!((task.retries, &task.attempts[0].failed_node), (1, &task.attempts[0].replicas[2].node));
    let replicas = task.attempts.iter().flat_map(|attempt| &attempt.replicas);
    let replica_ids: HashSet<_> = replicas.map(|replica| &replica.id).collect();
    assert_eq!(replica_ids.len(), 8);
}

#[tokio::test]
async fn a_tensorflow_job_ends_with_its_chief_and_its_parameter_servers_are_stopped() {
    let (site, client) = Site::started().await;
    let script = format!("env; if [ $YARD_ROLE = chief ]; then {WAIT_FOR_GATE}; else sleep 300; fi");
    let cluster = json!({"workers": 1, "ps": 1, "evaluator": true, "evaluatorTimeout": "1s"});
    let id = client
        .submit(json!({"script": script, "tensorflow": cluster, "roles": {"master": {"resources": {"cpu": "1m"}}}}))
        .await;
    let task = client.wait_for_state(&id, TaskState::Running).await;

    let role = site.server.run_yard(&["exec", &id, "--replica", "ps-0", "--", "sh", "-c", "echo $YARD_ROLE"]).await;
    assert_eq!(role.expect_success(), "ps\n");

    // `master` is another name for the role `chief`.
    let port = json!({"name": "web", "port": 8000, "replica": "master-0"});
    assert_eq!(client.call("AddEndpoint", json!({"id": id, "port": port})).await["endpoint"]["replica"], "chief-0");

    site.open_gate(&task).await;
    let task = client.wait_for_state(&id, TaskState::Succeeded).await;
    assert_eq!(
        (task.exit_code, replica_reasons(&task, 0)),
        (Some(0), vec![Reason::Completed, Reason::Stopped, Reason::Stopped, Reason::Stopped])
    );
    assert_eq!(site.replicas().await, [""; 0]);

    for (replica, role) in [("master-0", "chief"), ("evaluator-0", "evaluator")] {
        let env = env_of(&client, &id, replica).await;
        let peers = Vec::from_iter(env["YARD_PEERS"].split(','));
        let expected = json!({
            "cluster": {"chief": [peers[0]], "worker": [peers[1]], "ps": [peers[2]]},
            "task": {"type": role, "index": 0},
        });
        assert_eq!(serde_json::from_str::<Value>(&env["TF_CONFIG"]).unwrap(), expected);
    }
}

#[tokio::test]
async fn an_evaluator_finishes_after_its_chief() {
    let (site, client) = Site::started().await;
    let script = format!("if [ $YARD_ROLE = evaluator ]; then {WAIT_FOR_GATE}; echo scored; fi");
    let id = client.submit(json!({"script": script, "tensorflow": {"evaluator": true}})).await;
    let is_waiting = |task: &Task| task.state() == TaskState::Running && task.message.contains("for the evaluator");
    client.wait_for_task(&id, "waiting", is_waiting).await;

    // The command's outcome is not checked, because the job may end before the command has reported it.
    site.server.run_yard(&["exec", &id, "--replica", "evaluator-0", "--", "touch", "gate"]).await;
    client.wait_for_state(&id, TaskState::Succeeded).await;
    assert_eq!(client.log(&id).await, "scored\n");
}

#[tokio::test]
async fn only_a_pytorch_replica_with_one_process_has_a_local_rank() {
    let (_site, client) = Site::started().await;
    for (processes, expected) in [(1, "0\n"), (2, "none\n")] {
        let job = json!({"script": "echo ${LOCAL_RANK-none}", "pytorch": {"processesPerNode": processes}});
        assert_eq!(client.run_and_get_log(job).await, expected);
    }
}

#[tokio::test]
async fn quota_counts_every_replica_and_a_bad_layout_is_refused() {
    let mut site = Site::new().await;
    site.server.config["local"]["gpus"] = json!(8);
    let client = site.server.start().await;
    client.update_vc(json!({"name": "default", "quota": {"gpus": {"any": 3}}}), "").await;
    let job = |nodes| json!({"script": "sleep 300", "pytorch": {"nodes": nodes}, "resources": {"gpus": 1}});
    assert_contains(client.call_expecting_error("SubmitJob", json!({"spec": job(4)})).await, "it needs 4 GPUs");

    let first = client.submit(job(2)).await;
    let second = client.submit(job(2)).await;
    client.wait_for_state(&first, TaskState::Running).await;
    assert_eq!(client.get(&second).await.state(), TaskState::Queued);
    let listed = client.call("ListNodes", json!({})).await;
    assert_eq!(listed["nodes"].as_array().unwrap().iter().filter(|node| node["usedGpus"] == "2").count(), 1);

    client.kill(&first).await;
    client.wait_for_state(&second, TaskState::Running).await;

    client.update_vc(json!({"name": "default"}), "allowedTolerations").await;
    for (mut spec, expected) in [
        (json!({"pytorch": {"nodes": 4097}}), "spec.pytorch: 4097 replicas are more than the limit of 4096"),
        (json!({"pytorch": {}, "roles": {"ps": {}}}), "spec.roles.ps: the job has no such role; it has worker"),
        (json!({"jax": {}, "roles": {"worker": {"replicas": [{"index": 1}]}}}), "replicas[0].index: 1 is out of range"),
        (json!({"jax": {}, "roles": {"worker": {"tolerations": [{"operator": "Exists"}]}}}), "PermissionDenied"),
    ] {
        spec["script"] = json!("true");
        assert_contains(client.call_expecting_error("SubmitJob", json!({"spec": spec})).await, expected);
    }
}
