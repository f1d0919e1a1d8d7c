//! Tests the scheduler inside a real server: preemption, explanations of waits, and GPU-hours.

use marshalyard::{
    domain::base::time,
    proto::{EventType, Reason, Task, TaskState},
};
use serde_json::{Value, json};

use crate::{site::Site, support::*};

/// Starts a server with 8 GPUs and the virtual clusters `a` and `b`, which get the GPU `quotas`.
///
/// Returns the clients of the admin, of `ana` (a user of `a`) and of `ben` (a user of `b`).
async fn start_with_two_teams(scheduler: Value, quotas: [u8; 2]) -> (Site, Client, Client, Client) {
    let (site, admin) = Site::started_with(json!({"local": {"gpus": 8}, "scheduler": scheduler})).await;
    for (name, gpus) in ["a", "b"].into_iter().zip(quotas) {
        admin.add_vc(json!({"name": name, "quota": {"gpus": {"any": gpus}}})).await;
    }
    let ana = admin.add_member("ana", "USER", "a").await;
    let ben = admin.add_member("ben", "USER", "b").await;
    (site, admin, ana, ben)
}

/// Returns a spec with `fields` that asks for `gpus` GPUs. The job sleeps unless `fields` has a script.
fn job(gpus: u8, mut fields: Value) -> Value {
    fields["resources"] = json!({"gpus": gpus});
    fields.as_object_mut().unwrap().entry("script").or_insert("sleep 300".into());
    fields
}

/// Submits a job, and waits until it runs.
async fn start_job(client: &Client, spec: Value) -> Task {
    client.wait_for_state(&client.submit(spec).await, TaskState::Running).await
}

async fn explain(client: &Client, id: &str) -> Value {
    client.call("ExplainTask", json!({"id": id})).await["explanation"].take()
}

async fn run_yard_as(site: &Site, client: &Client, arguments: &[&str]) -> FinishedCommand {
    FinishedCommand::run(site.server.yard_command(arguments).env("YARD_TOKEN", client.token())).await
}

#[tokio::test]
async fn freed_gpus_stay_held_for_the_preemptor_across_a_restart_and_victims_keep_their_retries() {
    let (mut site, admin, ana, ben) = start_with_two_teams(json!({"min_run_time": "0"}), [4, 8]).await;
    let slow_to_stop = format!("trap '{WAIT_FOR_GATE}; exit' TERM; echo up; sleep 300 & wait");
    let quick = start_job(&ana, job(4, json!({"preemptible": true}))).await;
    let slow = start_job(&ana, job(4, json!({"preemptible": true, "script": slow_to_stop, "gracePeriod": "5m"}))).await;
    ana.wait_for_log_text(&slow.id, "up").await;

    let preemptor = ben.submit(job(8, json!({"script": WAIT_FOR_GATE}))).await;
    let requeued = ana.wait_for_state(&quick.id, TaskState::Queued).await;
    assert_eq!((requeued.reason(), requeued.retry_time), (Reason::Preempted, None));
    assert_contains(requeued.message, "another virtual cluster needs its quota back");

    // While the slow victim is still stopping, a small job may not take the GPUs that the quick victim has freed.
    site.server.crash().await;
    site.server.start().await;
    wait_until("the server", async || admin.try_get(&preemptor).await.is_ok()).await;
    let small = ana.submit(job(1, json!({}))).await;
    assert_eq!(
        (&explain(&ana, &small).await["wait"], ben.get(&preemptor).await.reason()),
        (&json!("WAIT_NODES"), Reason::MakingRoom)
    );
    let explanation = explain(&ben, &preemptor).await;
    assert_eq!(
        (&explanation["wait"], &explanation["blockers"], &explanation["otherGpus"]),
        (&json!("WAIT_STOPPING_TASKS"), &Value::Null, &json!("4"))
    );

    ana.kill(&small).await;
    site.open_gate(&slow).await;
    site.open_gate(&ben.wait_for_state(&preemptor, TaskState::Running).await).await;
    for victim in [quick, slow] {
        let task = ana.wait_for_ready_attempt(&victim.id, 2).await;
        assert_eq!((task.retries, task.faults, task.attempts[0].reason()), (0, 0, Reason::Preempted));
        site.open_gate(&task).await;
    }
}

#[tokio::test]
async fn nobody_is_preempted_for_a_task_that_its_owner_may_no_longer_run() {
    let (_site, admin, ana, ben) = start_with_two_teams(json!({"min_run_time": "0"}), [0, 8]).await;
    let borrower = start_job(&ana, job(8, json!({"preemptible": true}))).await;

    admin.update_vc(json!({"name": "b", "drained": true}), "").await;
    let barred = ben.submit(job(8, json!({}))).await;
    admin.revoke("ben", "b").await;
    admin.update_vc(json!({"name": "b"}), "drained").await;

    admin.wait_for_task(&barred, "barred", |task| task.reason() == Reason::NotAllowed).await;
    assert_eq!(
        (ana.get(&borrower.id).await.version, &explain(&admin, &barred).await["wait"]),
        (borrower.version, &json!("WAIT_OUTSIDE_QUEUE"))
    );
}

#[tokio::test]
async fn a_job_that_a_reservation_blocks_is_told_so_and_a_short_job_backfills() {
    let (site, _admin, ana, ben) = start_with_two_teams(json!({"reserve_after": "0"}), [16, 8]).await;
    let first = start_job(&ana, job(1, json!({"maxRunTime": "1h"}))).await;
    let large = ana.submit(job(8, json!({}))).await;
    ana.wait_for_task(&large, "reserved", |task| task.reason() == Reason::Reserved).await;

    let small = ben.submit(job(1, json!({}))).await;
    let output = run_yard_as(&site, &ben, &["explain", &small[..8]]).await.expect_success();
    assert!(
        output.starts_with("The free capacity is held for a task ahead of it that needs 8 GPUs.\n")
            && !output.contains(&large[..8]),
        "{output}"
    );
    assert_contains(&output, "With a max_run_time of 58m or less it would start now.");
    assert_contains(output, "It waits for 1 task with 8 GPUs that you may not see.");

    ben.run_and_get_log(job(1, json!({"script": "true", "maxRunTime": "58m"}))).await;

    ana.kill(&first.id).await;
    ana.wait_for_state(&large, TaskState::Running).await;
    assert_eq!(ben.get(&small).await.state(), TaskState::Queued);
}

#[tokio::test]
async fn a_wait_is_explained_alike_before_and_after_submitting_and_in_a_list_and_asking_writes_nothing() {
    let (site, admin, ana, _) = start_with_two_teams(json!({}), [4, 4]).await;
    let holder = start_job(&ana, job(3, json!({"maxRunTime": "2h"}))).await;

    let request = json!({"spec": job(2, json!({})), "validateOnly": true});
    let before = ana.call("SubmitJob", request).await["job"]["task"]["explanation"].take();
    let dry_run = run_yard_as(&site, &ana, &["run", "--dry-run", "--gpus", "2", "--", "true"]).await;
    let id = ana.submit(job(2, json!({}))).await;
    let others = futures::future::join_all((0..30).map(|_| ana.submit(job(4, json!({}))))).await;

    // The two explanations differ only in the length of the queue.
    let mut after = explain(&ana, &id).await;
    assert_eq!((after["queueLength"].take(), &after["blockers"][0]["taskId"]), (json!("31"), &json!(holder.id)));
    after["queueLength"] = json!("1");
    assert_eq!(after, before);

    let summary = "It needs 2 GPUs, and the quota of a has 1 left of 4.";
    let output = run_yard_as(&site, &ana, &["explain", &id]).await.expect_success();
    for part in [
        summary,
        "Position:  1 of 31",
        "Start:     in about 1h59m",
        "Hint:      As a preemptible task it would start now.",
        &holder.id[..8],
    ] {
        assert_contains(&output, part);
    }
    assert_contains(dry_run.stderr, summary);
    assert_contains(run_yard_as(&site, &ana, &["list"]).await.expect_success(), summary);

    // Every task still has its first version, so asking for an explanation has changed no task.
    for id in others.iter().chain([&id]) {
        assert_eq!(ana.get(id).await.version, 1);
    }
    assert_eq!(explain(&ana, &holder.id).await, json!({"wait": "WAIT_NOTHING", "summary": "It is RUNNING."}));

    // A wait for approval is also explained alike before and after submitting.
    admin.update_vc(json!({"name": "a", "quota": {"gpusPerUser": 1}}), "quota.gpusPerUser").await;
    let sweep = json!({"specs": [job(1, json!({"matrix": {"X": ["1", "2"]}}))], "validateOnly": true});
    let before = ana.call("SubmitJobs", sweep).await["firstExplanation"].take();
    assert_eq!(before["remedies"], json!(["As a preemptible task it would need no approval, and would start now."]));
    let unapproved = ana.submit(job(1, json!({}))).await;
    assert_eq!(explain(&ana, &unapproved).await, before);

    admin.update_vc(json!({"name": "a", "quota": {"preemptibleGpus": 0}}), "quota.preemptibleGpus").await;
    assert_eq!(explain(&ana, &unapproved).await["remedies"], Value::Null);
}

#[tokio::test]
async fn recent_use_orders_the_queue_also_after_a_restart() {
    let (mut site, admin, ana, _) = start_with_two_teams(json!({}), [8, 0]).await;
    let cy = admin.add_member("cy", "USER", "a").await;

    // Ana has used GPUs and cy has not, so cy's newer job must start first.
    ana.run_and_get_log(job(8, json!({"script": "sleep 0.2"}))).await;
    admin.update_vc(json!({"name": "a", "drained": true}), "").await;
    let older = ana.submit(job(8, json!({}))).await;
    let newer = cy.submit(job(8, json!({}))).await;

    site.server.crash().await;
    let admin = site.server.start().await;
    admin.update_vc(json!({"name": "a"}), "drained").await;

    admin.wait_for_state(&newer, TaskState::Running).await;
    let events = admin.events(&older).await;
    assert!(events.iter().all(|event| event.r#type() == EventType::State && event.state() == TaskState::Queued));
}

#[tokio::test]
async fn gpu_hours_are_exact_for_any_period_and_outlast_their_tasks_and_their_virtual_cluster() {
    let (site, admin, ana, ben) = start_with_two_teams(json!({}), [4, 4]).await;
    let user_007 = admin.add_member("007", "USER", "a").await;

    // Run two jobs, note when their attempts began and ended, and delete them. A third job keeps running.
    let mut run_periods = Vec::new();
    for (client, gpus, fields) in
        [(&ana, 3, json!({"script": "sleep 0.3"})), (&user_007, 2, json!({"script": "sleep 0.1", "preemptible": true}))]
    {
        let task = client.wait_for_state(&client.submit(job(gpus, fields)).await, TaskState::Succeeded).await;
        run_periods.push(
            [task.attempts[0].create_time, task.attempts[0].end_time].map(|time| time::from_proto(time).unwrap()),
        );
        client.call("DeleteTask", json!({"id": task.id})).await;
    }
    start_job(&ben, job(1, json!({}))).await;

    // Lists usage as (user, GPU-milliseconds, preemptible GPU-milliseconds).
    let rows = async |client: &Client, request| {
        let millis = |hours: &Value| (hours.as_f64().unwrap_or(0.0) * 3_600_000.0).round() as i64;
        let row = |row: &Value| {
            (row["user"].as_str().unwrap().to_owned(), millis(&row["gpuHours"]), millis(&row["preemptibleGpuHours"]))
        };
        Vec::from_iter(client.call("ListUsage", request).await["records"].as_array().into_iter().flatten().map(row))
    };

    let [anas_millis, millis_of_007] =
        [0, 1].map(|index| run_periods[index][1].as_millisecond() - run_periods[index][0].as_millisecond());
    let all_rows =
        vec![("007".to_owned(), 2 * millis_of_007, 2 * millis_of_007), ("ana".to_owned(), 3 * anas_millis, 0)];
    assert_eq!(rows(&ana, json!({})).await, all_rows);
    let [since, until] =
        [100, 250].map(|millis| (run_periods[0][0] + std::time::Duration::from_millis(millis)).to_string());
    assert_eq!(rows(&ana, json!({"since": since, "until": until})).await, [("ana".to_owned(), 450, 0)]);
    assert_eq!(rows(&ana, json!({"user": "007"})).await, all_rows[..1]);
    assert!(matches!(&rows(&ben, json!({})).await[..], [(user, 1.., 0)] if user == "ben"));
    assert_contains(ben.call_expecting_error("ListUsage", json!({"virtualCluster": "a"})).await, "PermissionDenied");
    let refusal = ana.call_expecting_error("ListUsage", json!({"since": until, "until": since})).await;
    assert_contains(refusal, "until: must be later");

    let hours = 2.0 * millis_of_007 as f64 / 3_600_000.0;
    let csv = run_yard_as(&site, &ana, &["usage", "--csv", "--user", "007", "--since", "1d"]).await.expect_success();
    let header = "virtual_cluster,user,gpu_type,gpu_hours,preemptible_gpu_hours,cpu_hours,memory_gib_hours";
    assert_eq!(csv, format!("{header}\na,'007,,{hours:.6},{hours:.6},0.000000,0.000000\n"));

    // The usage outlasts its virtual cluster, and a new virtual cluster of the same name does not inherit it.
    admin.call("DeleteVirtualCluster", json!({"name": "a"})).await;
    admin.add_vc(json!({"name": "a"})).await;
    admin.grant("ben", "USER", "a").await;
    assert_eq!(
        (&rows(&admin, json!({})).await[..2], rows(&ben, json!({"virtualCluster": "a"})).await),
        (&all_rows[..], vec![])
    );

    let table = site.server.run_yard(&["usage", "--by", "vc"]).await.expect_success();
    assert_eq!(Vec::from_iter(table.lines().map(|line| line.split("  ").next().unwrap())), ["VC", "a (deleted)", "b"]);
    let error = site.server.run_yard(&["usage", "--since", "2030-02-30"]).await.stderr;
    assert_contains(error, "write it like 2030-01-31");
}
