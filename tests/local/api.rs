//! Tests the unary RPCs for jobs: who may call them, what they refuse, and how they report a refusal.

use marshalyard::{auth, proto::*};
use sea_orm::{SqliteTransactionMode, TransactionOptions, TransactionTrait};
use serde_json::json;
use tonic::{Code, Request, Status};
use tonic_types::StatusExt;

use crate::{site::Site, support::*};

/// Returns the code of `status`, and the first field that its details blame.
fn code_and_field(status: &Status) -> (Code, String) {
    (status.code(), status.get_details_bad_request().unwrap().field_violations[0].field.clone())
}

/// Makes nine calls about the task `id`, and returns their status codes in order. The last call deletes the task.
async fn codes_of_task_calls(client: &Client, id: &str) -> Vec<Code> {
    let mut jobs = client.jobs();
    let mut tasks = client.tasks();
    let id = || id.to_owned();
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
        let unauthenticated = Client::new(&site.server.address, token);
        assert_eq!(codes_of_task_calls(&unauthenticated, &id).await, [Code::Unauthenticated; 9]);
        assert_eq!(
            unauthenticated.try_submit(script_spec("true"), "").await.unwrap_err().code(),
            Code::Unauthenticated
        );
    }

    let mut without_header = job_service_client::JobServiceClient::new(client.channel.clone());
    assert_contains(
        without_header.list_jobs(ListJobsRequest::default()).await.unwrap_err().message(),
        "authorization: Bearer",
    );
}

#[tokio::test]
async fn one_request_id_sent_twice_at_once_makes_one_job() {
    let (_site, client) = Site::started().await;
    let (first, second) =
        tokio::join!(client.try_submit(script_spec("true"), "r1"), client.try_submit(script_spec("true"), "r1"));

    assert_eq!(first.unwrap().id, second.unwrap().id);
    assert_eq!(client.try_submit(script_spec("false"), "r1").await.unwrap_err().code(), Code::AlreadyExists);
    assert_eq!(client.list().await.len(), 1);
}

#[tokio::test]
async fn a_bad_spec_is_refused_with_its_field_and_nothing_is_stored() {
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
        assert_eq!(code_and_field(&status), (Code::InvalidArgument, field.into()));
        assert_contains(status.message(), hint);
    }

    assert_contains(client.try_submit(script_spec(&"x".repeat(5 << 20)), "").await.unwrap_err().message(), "4194304");
    let too_many_replicas = json!({"script": "x", "pytorch": {"nodes": 257}});
    assert_contains(
        client.call_expecting_error("SubmitJob", json!({"spec": too_many_replicas})).await,
        "raise local.max_replicas",
    );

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
    let resolved = spec_from_json(json!({
        "name": "ls", "command": ["ls"],
        "grace_period": "30s", "max_retries": 0, "virtual_cluster": "default", "priority": 100,
    }));
    assert_eq!((task.id.as_str(), task.spec), ("", Some(resolved.into())));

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

    // The first round of calls ends by deleting the task.
    let ok = Code::Ok;
    let refused = Code::FailedPrecondition;
    assert_eq!(codes_of_task_calls(&client, &id).await, [ok, refused, refused, ok, ok, ok, ok, ok, ok]);
    assert_eq!(codes_of_task_calls(&client, &id).await, [Code::NotFound; 9]);
    assert_eq!(codes_of_task_calls(&client, "abc").await, [Code::NotFound; 9]);
    assert_eq!(codes_of_task_calls(&client, "a\nb").await, [Code::InvalidArgument; 9]);

    wait_until("the task's folder to be deleted", async || !site.server.data_dir().join("work").join(&id).exists())
        .await;
    let store = site.store().await;
    let permit = read_permit(&store, task_id_of(&task)).await;
    wait_until("the task's log to be deleted", async || store.log_end_offset(&permit).await == Ok(0)).await;
}

#[tokio::test]
async fn jobs_are_listed_in_pages_of_no_more_than_the_limit() {
    let (_site, client) = Site::started_with(json!({"limits": {"page_rows": 2}})).await;
    let mut ids = Vec::new();
    for _ in 0..3 {
        ids.insert(0, client.submit(script_spec("true")).await);
    }
    let list = async |page_size, page_token: &str| {
        let request = ListJobsRequest { page_size, page_token: page_token.into(), filter: None };
        client.jobs().list_jobs(request).await.map(|page| page.into_inner())
    };

    let first = list(1000, "").await.unwrap();
    let second = list(0, &first.next_page_token).await.unwrap();
    assert_eq!((first.jobs.len(), second.next_page_token.as_str()), (2, ""));
    assert_eq!([first.jobs, second.jobs].concat().into_iter().map(|job| job.task.unwrap().id).collect::<Vec<_>>(), ids);

    assert_eq!(code_and_field(&list(-1, "").await.unwrap_err()).1, "page_size");
    assert_eq!(code_and_field(&list(1, "x").await.unwrap_err()).1, "page_token");
}

/// Takes the write lock of the SQLite database `file`, and holds it until the returned transaction ends.
async fn lock_database(site: &Site, file: &str) -> sea_orm::DatabaseTransaction {
    let options =
        TransactionOptions { sqlite_transaction_mode: Some(SqliteTransactionMode::Immediate), ..Default::default() };
    site.connection_to(file).await.begin_with_options(options).await.unwrap()
}

#[tokio::test]
async fn a_call_that_outlasts_its_deadline_says_so_and_can_be_repeated() {
    let (site, client) = Site::started().await;
    let lock = lock_database(&site, "yard.db").await;
    let mut request = Request::new(SubmitJobRequest {
        spec: Some(spec_from_json(script_spec("true"))),
        request_id: "r1".into(),
        validate_only: false,
    });

    // tonic's client watches the deadline too, and reports CANCELLED if it notices before the server does.
    request.set_timeout(std::time::Duration::from_millis(200));
    let status = client.jobs().submit_job(request).await.unwrap_err();
    assert!(matches!(status.code(), Code::DeadlineExceeded | Code::Cancelled));

    lock.rollback().await.unwrap();
    client.try_submit(script_spec("true"), "r1").await.unwrap();
    assert_eq!(client.list().await.len(), 1);
}

#[tokio::test]
async fn a_call_without_a_deadline_gets_the_servers_timeout() {
    let (site, client) = Site::started_with(json!({"grpc": {"call_timeout": "300ms"}})).await;
    let _lock = lock_database(&site, "yard.db").await;
    assert_eq!(client.try_submit(script_spec("true"), "").await.unwrap_err().code(), Code::DeadlineExceeded);
}

#[tokio::test]
async fn a_stalled_log_store_holds_up_no_call_and_loses_no_output() {
    let (site, client) = Site::started().await;
    let lock = lock_database(&site, "yard.logs.db").await;

    // The job cannot end until its output is stored, but another job can start.
    let id = client.submit(script_spec("seq 3")).await;
    client.wait_for_state(&id, TaskState::Stopping).await;
    client.wait_for_state(&client.submit(script_spec("sleep 300")).await, TaskState::Running).await;
    assert_eq!(client.get(&id).await.state(), TaskState::Stopping);

    lock.rollback().await.unwrap();
    client.wait_for_state(&id, TaskState::Succeeded).await;
    assert_eq!(client.log(&id).await, "1\n2\n3\n");
}
