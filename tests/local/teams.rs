//! Tests a virtual cluster's quotas, approvals, priorities and drains, with tasks that really run. A virtual cluster is
//! one team's share of the cluster. While it is drained, it starts no task.

use futures::future::join_all;
use marshalyard::proto::{Reason, TaskState};
use serde_json::{Value, json};

use crate::{site::Site, support::*};

/// Starts a server with 8 GPUs and the virtual cluster `team`. Returns the clients of the admin and of its user `ana`.
async fn start_with_team(mut settings: Value) -> (Site, Client, Client) {
    let (site, admin) = Site::started_with(json!({"local": {"gpus": 8}})).await;
    settings["name"] = json!("team");
    admin.add_vc(settings).await;
    let ana = admin.add_member("ana", "USER", "team").await;
    (site, admin, ana)
}

/// Returns the spec of a job that holds `gpus` GPUs and sleeps.
fn gpu_job(gpus: i32) -> Value {
    json!({"script": "sleep 300", "resources": {"gpus": gpus}})
}

/// Waits until the task has `reason`, checks that the task is queued, and returns its message.
async fn wait_for_queued_reason(client: &Client, id: &str, reason: Reason) -> String {
    let task = client.wait_for_task(id, reason.as_str_name(), |task| task.reason() == reason).await;
    assert_eq!(task.state(), TaskState::Queued);
    task.message
}

#[tokio::test]
async fn a_task_past_the_per_user_quota_shows_the_numbers_and_starts_when_use_drops() {
    let (mut site, admin, ana) = start_with_team(json!({"quota": {"gpusPerUser": 3}})).await;
    let first = ana.submit(gpu_job(2)).await;
    let second = ana.try_submit(gpu_job(2), "").await.unwrap();
    let expected_message = "The task needs 2 GPUs, and the other tasks of ana take 2 of the 3 allowed per user. \
                            The task waits until enough of those tasks end, or for an admin's approval.";
    assert_eq!(
        (second.state(), second.reason(), second.message.as_str()),
        (TaskState::Unapproved, Reason::AwaitingApproval, expected_message)
    );

    // A job without GPUs, a preemptible job and a job that fits the remaining quota all start without approval.
    let mut preemptible = gpu_job(4);
    preemptible["preemptible"] = json!(true);
    for spec in [gpu_job(0), preemptible, gpu_job(1)] {
        ana.wait_for_state(&ana.submit(spec).await, TaskState::Running).await;
    }

    site.server.crash().await;
    let ana = site.server.start().await.with_token(ana.token());
    assert_eq!(ana.get(&second.id).await.state(), TaskState::Unapproved);
    ana.kill(&first).await;
    ana.wait_for_state(&second.id, TaskState::Running).await;

    // Removing the per-user quota also releases a job that waits for approval.
    let third = ana.submit(gpu_job(1)).await;
    ana.with_token(admin.token()).update_vc(json!({"name": "team"}), "quota.gpusPerUser").await;
    ana.wait_for_state(&third, TaskState::Running).await;
}

#[tokio::test]
async fn an_admins_approval_lasts_through_a_retry_but_not_through_a_pause() {
    let (_site, admin, ana) = start_with_team(json!({"quota": {"gpusPerUser": 1}})).await;
    let script = "[ $YARD_ATTEMPT = 1 ] && exit 1; sleep 300";
    let id = ana.submit(json!({"script": script, "resources": {"gpus": 2}, "maxRetries": 1})).await;
    assert_contains(ana.get(&id).await.message, "The task waits for an admin's approval.");

    assert_contains(admin.call("ApproveJob", json!({"id": id})).await.to_string(), "Approved by admin.");
    ana.wait_for_ready_attempt(&id, 2).await;
    assert_contains(admin.call_expecting_error("ApproveJob", json!({"id": id})).await, "only an UNAPPROVED task");

    ana.pause(&id).await;
    ana.wait_for_state(&id, TaskState::Paused).await;
    admin.resume(&id).await;
    assert_eq!(ana.get(&id).await.state(), TaskState::Unapproved);
}

#[tokio::test]
async fn priorities_order_the_queue_and_change_all_or_not_at_all() {
    let (_site, admin, ana) = start_with_team(json!({"quota": {"gpus": {"any": 1}}})).await;
    let blocker = ana.wait_for_state(&ana.submit(gpu_job(1)).await, TaskState::Running).await.id;
    let job =
        |name: &str, priority| json!({"name": name, "script": "true", "resources": {"gpus": 1}, "priority": priority});
    let a = ana.submit(job("a", 1)).await;
    let b = ana.submit(job("b", 150)).await;
    let c = ana.submit(job("c", 100)).await;
    let ben = admin.add_member("ben", "COLLABORATOR", "team").await;
    let bens_job = ben.submit(job("d", 120)).await;
    let unknown_id = "0000ffff".to_owned();

    let priorities = |ids: &[&String], priority: i32| {
        let entries = Vec::from_iter(ids.iter().map(|id| json!({"id": id, "priority": priority})));
        json!({"priorities": entries})
    };

    // One bad id fails the whole request.
    assert_contains(
        ana.call_expecting_error("SetJobPriorities", priorities(&[&a, &unknown_id], 200)).await,
        "NotFound",
    );
    assert_contains(
        ben.call_expecting_error("SetJobPriorities", priorities(&[&bens_job, &a], 200)).await,
        "PermissionDenied",
    );
    assert_eq!((ana.get(&a).await.priority, ben.get(&bens_job).await.priority), (100, 120));

    // A priority is clamped to the range that the caller may use.
    assert_eq!(ana.call("SetJobPriorities", priorities(&[&c], 999)).await, priorities(&[&c], 200));
    assert_eq!(admin.call("SetTaskPriorities", priorities(&[&b], -5)).await, priorities(&[&b], 1));
    assert_eq!(ana.get(&b).await.spec.unwrap().priority, Some(1));
    assert_eq!(ana.events(&b).await.pop().unwrap().message, "Priority set to 1 by admin.");

    ana.kill(&blocker).await;
    ana.wait_for_state(&b, TaskState::Succeeded).await;
    let mut jobs = join_all([&a, &b, &c, &bens_job].map(|id| admin.get(id))).await;
    jobs.sort_by_key(|job| job.start_time.map(|time| (time.seconds, time.nanos)));
    assert_eq!(Vec::from_iter(jobs.iter().map(|job| &*job.name)), ["c", "d", "a", "b"]);
}

#[tokio::test]
async fn a_drained_team_keeps_its_running_tasks_and_starts_none_while_other_teams_do() {
    let (_site, admin, ana) = start_with_team(json!({})).await;
    let running = ana.wait_for_state(&ana.submit(gpu_job(1)).await, TaskState::Running).await.id;

    admin.update_vc(json!({"name": "team", "drained": true}), "").await;
    let waiting = ana.submit(script_spec("echo $YARD_VIRTUAL_CLUSTER")).await;
    wait_for_queued_reason(&ana, &waiting, Reason::Drained).await;
    assert_eq!(admin.run_and_get_log(script_spec("echo $YARD_VIRTUAL_CLUSTER")).await, "default\n");
    assert_eq!(
        (ana.get(&running).await.state(), ana.get(&waiting).await.state()),
        (TaskState::Running, TaskState::Queued)
    );

    admin.update_vc(json!({"name": "team"}), "drained").await;
    ana.wait_for_state(&waiting, TaskState::Succeeded).await;
    assert_eq!(ana.log(&waiting).await, "team\n");
}

#[tokio::test]
async fn a_queued_task_starts_only_when_its_owner_has_regained_everything_that_it_needs() {
    let (site, admin, ana) = start_with_team(json!({"drained": true})).await;
    let folder = site.server.folder.path().to_str().unwrap();
    admin.add_storage("team", "sets", folder).await;
    ana.call("SetSecret", json!({"name": "hf", "value": "first"})).await;
    let id =
        ana.submit(json!({"script": "echo $HF", "secretEnv": {"HF": "hf"}, "mounts": [{"storage": "sets"}]})).await;

    // Take away everything that the queued task needs, then end the drain.
    ana.call("DeleteSecret", json!({"name": "hf"})).await;
    admin.call("DeleteStorage", json!({"name": "sets", "virtualCluster": "team"})).await;
    admin.revoke("ana", "team").await;
    admin.call("UpdateUser", json!({"user": {"name": "ana", "disabled": true}})).await;
    admin.update_vc(json!({"name": "team"}), "drained").await;

    // Give the things back one at a time. Each time, the task's message names the next thing that is missing.
    let wait_for_message = async |words: &str| {
        admin
            .wait_for_task(&id, words, |task| task.reason() == Reason::NotAllowed && task.message.contains(words))
            .await;
    };
    wait_for_message("its owner ana is disabled").await;
    admin.call("UpdateUser", json!({"user": {"name": "ana"}, "updateMask": "disabled"})).await;
    wait_for_message("no longer a user of team").await;
    admin.grant("ana", "USER", "team").await;
    wait_for_message("there is no storage \"sets\"").await;
    admin.add_storage("team", "sets", folder).await;
    wait_for_message("secret_env.HF: ana has no personal secret").await;
    ana.call("SetSecret", json!({"name": "hf", "value": "second"})).await;
    assert_eq!(ana.wait_for_state(&id, TaskState::Succeeded).await.attempts.len(), 1);
    assert_eq!(ana.log(&id).await, "second\n");
}

#[tokio::test]
async fn get_shows_what_a_team_uses_and_a_lowered_quota_preempts_nobody() {
    let (_site, admin, ana) = start_with_team(json!({"quota": {"gpus": {"a100": 4}}})).await;
    let ben = admin.add_member("ben", "USER", "team").await;
    let mut borrowing = gpu_job(2);
    borrowing["preemptible"] = json!(true);
    for (client, job) in [(&ana, gpu_job(3)), (&ben, borrowing), (&admin, gpu_job(1))] {
        let task = client.wait_for_state(&client.submit(job).await, TaskState::Running).await;
        // Only the admin's job runs outside `team`, whose quota names a GPU type.
        assert_eq!(task.attempts[0].gpu_type.is_empty(), client.token() == admin.token());
    }
    let queued = ben.submit(gpu_job(3)).await;

    let expected = json!({
        "gpus": [{"gpuType": "a100", "capacity": "4", "used": "3", "preemptible": "2", "available": "1"}],
        "activeTasks": "3",
        "users": [{"user": "ana", "gpus": "3"}, {"user": "ben", "preemptibleGpus": "2"}],
        "nodes": [{"name": "localhost", "gpus": "8", "usedGpus": "5", "ready": true}],
    });
    let reply = ben.call("GetVirtualCluster", json!({})).await;
    assert_eq!((&reply["usage"], &reply["virtualCluster"]["callerLevel"]), (&expected, &json!("LEVEL_USER")));
    assert_eq!(admin.call("ListNodes", json!({})).await["nodes"][0]["usedGpus"], "6");

    admin.update_vc(json!({"name": "team", "quota": {"gpus": {"a100": 2}}}), "").await;
    let message = wait_for_queued_reason(&ben, &queued, Reason::ExceedsCapacity).await;
    assert_contains(message, "it needs 3 GPUs, and its virtual cluster's quota is 2");
    let row = ben.call("GetVirtualCluster", json!({})).await["usage"]["gpus"][0].take();
    assert_eq!(row, json!({"gpuType": "a100", "capacity": "2", "used": "3", "preemptible": "2"}));
}

#[tokio::test]
async fn a_list_shows_only_the_callers_tasks_unless_it_asks_for_more() {
    let (_site, admin, ana) = start_with_team(json!({"drained": true})).await;
    let ben = admin.add_member("ben", "COLLABORATOR", "team").await;
    let anas_job = ana.submit(script_spec("true")).await;
    let bens_job = ben.submit(script_spec("true")).await;
    let admins_job = admin.submit(script_spec("true")).await;
    let since = json!(ben.call("GetTask", json!({"id": bens_job})).await["task"]["createTime"]);

    for (client, filter, expected) in [
        (&ben, json!({}), vec![&bens_job]),
        (&ben, json!({"allOwners": true, "kind": "TASK_KIND_JOB"}), vec![&bens_job, &anas_job]),
        (&ben, json!({"owner": "ana"}), vec![&anas_job]),
        (&ana, json!({"allOwners": true}), vec![&anas_job]),
        (&admin, json!({}), vec![&admins_job]),
        (&admin, json!({"allOwners": true, "virtualCluster": "team", "since": since}), vec![&bens_job]),
        (&admin, json!({"allOwners": true, "until": since}), vec![&anas_job]),
    ] {
        assert_eq!(Vec::from_iter(&client.list_task_ids(filter.clone()).await), expected, "{filter}");
    }

    let refusal = admin.call_expecting_error("ListTasks", json!({"filter": {"virtualCluster": "taem"}})).await;
    assert_contains(refusal, "no virtual cluster \"taem\"");
}

#[tokio::test]
async fn a_repeated_request_finds_its_task_although_the_rules_have_changed() {
    let (_site, admin, ana) = start_with_team(json!({"drained": true, "maximums": {"activeTasksPerUser": 1}})).await;
    ana.call("PutTemplate", json!({"template": {"name": "t", "spec": gpu_job(2)}})).await;
    let submit = async || ana.try_submit(json!({"template": "t"}), "r1").await.unwrap().id;
    let first = submit().await;
    assert_eq!(submit().await, first);

    ana.call("DeleteTemplate", json!({"name": "t"})).await;
    admin.update_vc(json!({"name": "team", "maximums": {"gpus": 1}}), "").await;
    assert_eq!(submit().await, first);
}

#[tokio::test]
async fn a_grace_period_cannot_outlast_a_kill_by_more_than_the_limit() {
    let (_site, _, ana) = start_with_team(json!({})).await;
    let refusal =
        ana.call_expecting_error("SubmitJob", json!({"spec": {"script": "true", "gracePeriod": "61m"}})).await;
    assert_eq!(refusal, "InvalidArgument: spec.grace_period: is more than the limit of 1h");
}

#[tokio::test]
async fn a_burst_of_secrets_stops_at_the_limit_and_leaves_no_value_without_a_name() {
    let (site, _, ana) = start_with_team(json!({})).await;
    let set_secret =
        async |number: i32| ana.try_call("SetSecret", json!({"name": number.to_string(), "value": "x"})).await;

    let accepted = join_all((0..120).map(set_secret)).await.into_iter().flatten().count();
    let stored_values = std::fs::read_dir(site.server.data_dir().join("secrets")).unwrap().count();
    assert_eq!((accepted, stored_values), (100, 100));
}

#[tokio::test]
async fn the_local_launcher_refuses_what_only_a_pod_can_have() {
    let (_site, admin, ana) = start_with_team(json!({"allowedSecrets": ["wandb"]})).await;
    admin.add_storage("team", "claim", "pvc://claim").await;

    for (field, value, words) in [
        ("mounts", json!([{"storage": "claim"}]), "storage claim is of type PVC, which needs --launcher kubernetes"),
        ("secretEnv", json!({"K": "wandb/key"}), "this server runs no pods"),
    ] {
        let refusal = ana.call_expecting_error("SubmitJob", json!({"spec": {"script": "true", field: value}})).await;
        assert_contains(refusal, words);
    }
}
