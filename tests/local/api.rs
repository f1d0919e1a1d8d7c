//! The unary calls: who may make them, what they refuse, and how they say so.

use marshalyard::{auth, proto::*};
use sea_orm::{SqliteTransactionMode, TransactionOptions, TransactionTrait};
use serde_json::json;
use tonic::{Code, Request, Status};
use tonic_types::StatusExt;

use crate::{site::Site, support::*};

fn violation(status: &Status) -> (Code, String) {
    (status.code(), status.get_details_bad_request().unwrap().field_violations[0].field.clone())
}

/// The code of every call that names a task.
async fn codes(client: &Client, id: &str) -> Vec<Code> {
    let (mut jobs, mut tasks, id) = (client.jobs(), client.tasks(), || id.to_owned());
    let outcomes = [
        jobs.get_job(GetJobRequest { id: id(), last_attempt: 0 }).await.err(),
        jobs.pause_job(PauseJobRequest { id: id() }).await.err(),
        jobs.resume_job(ResumeJobRequest { id: id() }).await.err(),
        jobs.kill_job(KillJobRequest { id: id() }).await.err(),
        tasks.get_task(GetTaskRequest { id: id(), last_attempt: 0 }).await.err(),
        tasks.watch_events(WatchEventsRequest { task_id: id(), ..Default::default() }).await.err(),
        tasks.watch_readiness(WatchReadinessRequest { task_id: id() }).await.err(),
        tasks.stream_logs(StreamLogsRequest { task_id: id(), ..Default::default() }).await.err(),
        tasks.delete_task(DeleteTaskRequest { id: id() }).await.err(),
    ];
    outcomes.into_iter().map(|error| error.map_or(Code::Ok, |status| status.code())).collect()
}

#[tokio::test]
async fn no_call_works_without_a_known_token() {
    let (site, client) = Site::started().await;
    let id = client.submit(script_spec("true")).await;
    for token in ["", "yard_wrong", &auth::token_id(&site.server.token())] {
        let stranger = Client::new(&site.server.address, token);
        assert_eq!(codes(&stranger, &id).await, [Code::Unauthenticated; 9]);
        assert_eq!(stranger.try_submit(script_spec("true"), "").await.unwrap_err().code(), Code::Unauthenticated);
    }
    let mut bare = job_service_client::JobServiceClient::new(client.channel.clone());
    assert_contains(bare.list_jobs(ListJobsRequest::default()).await.unwrap_err().message(), "authorization: Bearer");
}

#[tokio::test]
async fn l6_one_request_id_sent_twice_at_once_makes_one_job() {
    let (_site, client) = Site::started().await;
    let (first, second) =
        tokio::join!(client.try_submit(script_spec("true"), "r1"), client.try_submit(script_spec("true"), "r1"));
    assert_eq!(first.unwrap().id, second.unwrap().id);
    assert_eq!(client.try_submit(script_spec("false"), "r1").await.unwrap_err().code(), Code::AlreadyExists);
    assert_eq!(client.list().await.len(), 1);
}

#[tokio::test]
async fn i2_l1_a_bad_spec_is_refused_with_its_field_and_nothing_is_stored() {
    let (_site, client) = Site::started().await;
    for (fields, field, hint) in [
        (json!({"script": "x", "resources": {"memory": "1GB"}}), "spec.resources.memory", "write 1G or 1Gi"),
        (json!({"script": "x", "resources": {"memory": "512m"}}), "spec.resources.memory", "write 512M or 512Mi"),
        (json!({"script": "x", "resources": {"gpus": -1}}), "spec.resources.gpus", "whole number"),
        (json!({"script": "x", "resources": {"cpu": "1E"}}), "spec.resources.cpu", "write cores"),
        (json!({"script": "x", "image": "PyTorch:latest"}), "spec.image", "lower case"),
        (
            json!({"script": "x", "env": {"模".repeat(50_000): ""}}),
            &format!("spec.env.{}…", "模".repeat(60)),
            "variable's name",
        ),
        (json!({"command": vec!["x".repeat(100_000); 3]}), "spec", "limit of 256Ki"),
        (json!({}), "spec.command", "nothing to run"),
    ] {
        let status = client.try_submit(fields, "").await.unwrap_err();
        assert_eq!(violation(&status), (Code::InvalidArgument, field.into()));
        assert_contains(status.message(), hint);
    }
    assert_contains(client.try_submit(script_spec(&"x".repeat(5 << 20)), "").await.unwrap_err().message(), "4194304");
    let crowd = json!({"script": "x", "pytorch": {"nodes": 257}});
    assert_contains(client.call_expecting_error("SubmitJob", json!({"spec": crowd})).await, "raise local.max_replicas");
    assert_eq!((client.list().await, client.events("").await), (vec![], vec![]));
}

#[tokio::test]
async fn validate_only_returns_the_resolved_spec_and_stores_nothing() {
    let (_site, client) = Site::started().await;
    let request = SubmitJobRequest {
        spec: Some(spec_from_json(json!({"command": ["ls"]}))),
        request_id: "r1".into(),
        validate_only: true,
    };
    let task = client.jobs().submit_job(request).await.unwrap().into_inner().job.unwrap().task.unwrap();
    let resolved = spec_from_json(
        json!({"name": "ls", "command": ["ls"], "grace_period": "30s", "max_retries": 0, "virtual_cluster": "default", "priority": 100}),
    );
    assert_eq!((task.id.as_str(), task.spec), ("", Some(resolved)));
    let request = json!({"spec": script_spec("true"), "requestId": "a\nb", "validateOnly": true});
    assert_contains(client.call_expecting_error("SubmitJob", request).await, "request_id");
    assert_eq!(client.list().await, []);
}

#[tokio::test]
async fn a_call_that_the_state_does_not_allow_says_which_state_that_is() {
    let (site, client) = Site::started().await;
    let id = client.submit(script_spec(&format!("echo hi; {WAIT_FOR_GATE}"))).await;
    let task = client.wait_for_state(&id, TaskState::Running).await;
    let status = client.tasks().delete_task(DeleteTaskRequest { id: id.clone() }).await.unwrap_err();
    assert_contains(status.message(), "is RUNNING; kill it");
    site.open_gate(&task).await;
    client.wait_for_state(&id, TaskState::Succeeded).await;
    assert_eq!(client.kill(&id).await.state(), TaskState::Succeeded);

    let (ok, refused) = (Code::Ok, Code::FailedPrecondition);
    assert_eq!(codes(&client, &id).await, [ok, refused, refused, ok, ok, ok, ok, ok, ok]);
    assert_eq!(codes(&client, &id).await, [Code::NotFound; 9]);
    assert_eq!(codes(&client, "abc").await, [Code::InvalidArgument; 9]);
    wait_until("its folder to go", async || !site.server.data_dir().join("work").join(&id).exists()).await;
    let store = site.store().await;
    let permit = read_permit(&store, task_id_of(&task)).await;
    wait_until("its log to go", async || store.log_end_offset(&permit).await == Ok(0)).await;
}

#[tokio::test]
async fn jobs_are_listed_in_pages_of_no_more_than_the_limit() {
    let (_site, client) = Site::started_with(json!({"limits": {"page_rows": 2}})).await;
    let mut ids = Vec::new();
    for _ in 0..3 {
        ids.insert(0, client.submit(script_spec("true")).await);
    }
    let list = async |page_size, page_token: &str| {
        client
            .jobs()
            .list_jobs(ListJobsRequest { page_size, page_token: page_token.into(), filter: None })
            .await
            .map(|page| page.into_inner())
    };
    let first = list(1000, "").await.unwrap();
    let second = list(0, &first.next_page_token).await.unwrap();
    assert_eq!((first.jobs.len(), second.next_page_token.as_str()), (2, ""));
    assert_eq!([first.jobs, second.jobs].concat().into_iter().map(|job| job.task.unwrap().id).collect::<Vec<_>>(), ids);
    assert_eq!(violation(&list(-1, "").await.unwrap_err()).1, "page_size");
    assert_eq!(violation(&list(1, "x").await.unwrap_err()).1, "page_token");
}

async fn lock(site: &Site, file: &str) -> sea_orm::DatabaseTransaction {
    let options =
        TransactionOptions { sqlite_transaction_mode: Some(SqliteTransactionMode::Immediate), ..Default::default() };
    site.connection_to(file).await.begin_with_options(options).await.unwrap()
}

#[tokio::test]
async fn a_call_that_outlasts_its_deadline_says_so_and_can_be_repeated() {
    let (site, client) = Site::started().await;
    let lock = lock(&site, "yard.db").await;
    let mut request = Request::new(SubmitJobRequest {
        spec: Some(spec_from_json(script_spec("true"))),
        request_id: "r1".into(),
        validate_only: false,
    });
    // tonic's client watches the deadline too, and says CANCELLED if it is the first to notice.
    request.set_timeout(std::time::Duration::from_millis(200));
    assert!(matches!(
        client.jobs().submit_job(request).await.unwrap_err().code(),
        Code::DeadlineExceeded | Code::Cancelled
    ));
    lock.rollback().await.unwrap();
    client.try_submit(script_spec("true"), "r1").await.unwrap();
    assert_eq!(client.list().await.len(), 1);
}

#[tokio::test]
async fn a_call_without_a_deadline_gets_the_servers() {
    let (site, client) = Site::started_with(json!({"grpc": {"call_timeout": "300ms"}})).await;
    let _lock = lock(&site, "yard.db").await;
    assert_eq!(client.try_submit(script_spec("true"), "").await.unwrap_err().code(), Code::DeadlineExceeded);
}

#[tokio::test]
async fn a_stalled_log_store_holds_up_no_call_and_loses_no_output() {
    let (site, client) = Site::started().await;
    let lock = lock(&site, "yard.logs.db").await;
    let id = client.submit(script_spec("seq 3")).await;
    client.wait_for_state(&id, TaskState::Stopping).await;
    client.wait_for_state(&client.submit(script_spec("sleep 300")).await, TaskState::Running).await;
    assert_eq!(client.get(&id).await.state(), TaskState::Stopping);
    lock.rollback().await.unwrap();
    client.wait_for_state(&id, TaskState::Succeeded).await;
    assert_eq!(client.log(&id).await, "1\n2\n3\n");
}
