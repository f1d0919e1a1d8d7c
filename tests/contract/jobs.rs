//! These tests check that a job runs as its spec says, and that its outcome is reported correctly.

use marshalyard::proto::{EventType, Reason, ReplicaState, TaskState, WatchEventsRequest};
use serde_json::json;

use crate::{site::Site, support::*};

#[tokio::test]
async fn a_job_emits_an_event_for_every_step_of_its_life_and_leaves_nothing_behind() {
    let (site, client) = Site::started().await;
    let id = client.submit(json!({"command": ["echo", "hi"]})).await;
    let watch = client.tasks().watch_events(WatchEventsRequest { task_id: id[..6].into(), ..Default::default() }).await;
    let events: Vec<_> = collect_stream(watch).await.unwrap().into_iter().filter_map(|message| message.event).collect();

    let steps = events.iter().filter_map(|event| match event.r#type() {
        EventType::State => Some(event.state().as_str()),
        EventType::Readiness => Some(if event.ready { "ready" } else { "unready" }),
        EventType::Replica if event.replica_state() != ReplicaState::Pulling => {
            Some(event.replica_state().as_str_name())
        }
        _ => None,
    });
    let placed = "REPLICA_STATE_PLACED";
    let started = "REPLICA_STATE_RUNNING";
    let exited = "REPLICA_STATE_EXITED";
    let expected =
        ["QUEUED", "STARTING", placed, started, "RUNNING", "ready", exited, "unready", "STOPPING", "SUCCEEDED"];
    assert_eq!(steps.collect::<Vec<_>>(), expected);
    assert_eq!(events, client.events(&id).await);
    assert_eq!(site.replicas().await, Vec::<String>::new());

    let task = client.get(&id).await;
    assert_eq!((task.name.as_str(), task.reason(), task.exit_code), ("echo", Reason::Completed, Some(0)));
    assert_eq!(task.attempts[0].namespace, site.namespace());
    assert_contains(&task.attempts[0].replicas[0].definition, r#""echo","hi"]"#);
    assert_eq!(client.log(&id).await, "hi\n");
}

#[tokio::test]
async fn a_lost_replica_runs_again_without_spending_a_retry_until_the_faults_run_out() {
    let mut site = Site::new().await;
    site.server.config["tasks"]["max_faults"] = json!(1);
    let client = site.server.start().await;
    let id = client.submit(script_spec("sleep 300")).await;

    for attempt in [1, 2] {
        site.destroy(&client.wait_for_ready_attempt(&id, attempt).await).await;
    }

    let task = client.wait_for_state(&id, TaskState::Failed).await;
    assert_eq!((task.reason(), task.exit_code, task.retries, task.faults), (Reason::ReplicaLost, None, 0, 2));
    assert_eq!(site.replicas().await, Vec::<String>::new());
}

#[tokio::test]
async fn a_program_that_does_not_exist_is_named_and_has_no_exit_code() {
    let (_site, client) = Site::started().await;
    let id = client.submit(json!({"command": ["no-such-program"], "max_retries": 3})).await;
    let task = client.wait_for_state(&id, TaskState::Failed).await;
    assert_eq!((task.reason(), task.exit_code, task.attempts.len()), (Reason::CommandNotStarted, None, 1));
    assert_contains(task.message, "no-such-program");
    assert_eq!(client.log(&id).await, "");
}

#[tokio::test]
async fn a_job_starts_in_its_working_folder_with_its_identity_in_its_environment() {
    let (_site, client) = Site::started().await;
    let script = "pwd; echo $YARD_OWNER $YARD_ATTEMPT $YARD_ROLE $YARD_INDEX $# $YARD_TASK_ID";
    let id = client.submit(json!({"script": script, "working_dir": "/usr"})).await;
    client.wait_for_state(&id, TaskState::Succeeded).await;
    assert_eq!(client.log(&id).await, format!("/usr\nadmin 1 main 0 0 {id}\n"));
}

#[tokio::test]
async fn a_job_without_gpus_sees_none_whatever_it_asks_for() {
    let (_site, client) = Site::started().await;
    let id = client
        .submit(json!({"script": "echo $NVIDIA_VISIBLE_DEVICES", "env": {"NVIDIA_VISIBLE_DEVICES": "all"}}))
        .await;
    client.wait_for_state(&id, TaskState::Succeeded).await;
    assert_eq!(client.log(&id).await, "void\n");
    assert_contains(client.warnings(&id).await.concat(), "env.NVIDIA_VISIBLE_DEVICES is ignored");
}

#[tokio::test]
async fn any_name_and_any_owner_work_and_never_collide() {
    let mut site = Site::new().await;
    let store = site.store().await;
    let long_name = "n".repeat(200);
    let mut tasks = Vec::new();
    for (name, owner) in
        [("1st.run", "a.b"), ("1st.run", "a-b@example.com"), ("My_Run", "a.b"), ("模型", "a.b"), (&long_name, "a.b")]
    {
        let task = store_task(&store, owner, json!({"name": name, "script": "echo $YARD_OWNER"})).await;
        tasks.push((task.id, name, owner));
    }

    let client = site.server.start().await;
    for (id, name, owner) in tasks {
        assert_eq!(client.wait_for_state(&id, TaskState::Succeeded).await.name, name);
        assert_eq!(client.log(&id).await, format!("{owner}\n"));
    }
}

#[tokio::test]
async fn values_and_arguments_arrive_unchanged() {
    let (_site, client) = Site::started().await;
    let env =
        json!({"A": "x,y=z", "B": r#"{"k":1}"#, "C": "$(A)", "D": "two\nlines", "E": "$$ $ $$(A) `id` é", "F": ""});
    let values = "[x,y=z][{\"k\":1}][$(A)][two\nlines][$$ $ $$(A) `id` é][]";
    let print = r#"printf '[%s]' "$A" "$B" "$C" "$D" "$E" "$F" "$@" '$(A)$$'"#;

    let command = json!({"command": ["sh", "-c", print, "sh", "with  spaces", "$(A)", "", "*"], "env": env});
    assert_eq!(client.run_and_get_log(command).await, format!("{values}[with  spaces][$(A)][][*][$(A)$$]"));
    assert_eq!(client.run_and_get_log(json!({"script": print, "env": env})).await, format!("{values}[$(A)$$]"));
}
