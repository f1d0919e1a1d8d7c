//! These tests check how the server copes with a Kubernetes API that fails, is slow, or loses replies.

use marshalyard::proto::{Reason, TaskState};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::{
    proxy::{ALWAYS, ApiCall, Fault, Proxy, failure_status},
    site::Site,
    support::*,
};

/// Starts a server that reaches Kubernetes through a proxy, with `timeouts` in its `kubernetes` settings. Runs one job,
/// so that the namespace is ready and the watches are open.
async fn start_warmed_up(timeouts: &[(&str, &str)]) -> (Site, Proxy, Client) {
    let mut site = Site::new().await;
    for (key, value) in timeouts {
        site.server.config["kubernetes"][key] = json!(value);
    }
    let proxy = site.add_proxy().await;
    let client = site.server.start().await;
    client.run_and_get_log(script_spec("true")).await;
    (site, proxy, client)
}

#[tokio::test]
async fn jobs_share_one_watch_and_nothing_is_listed_again() {
    let (_site, proxy, client) = start_warmed_up(&[("watch_timeout", "290s")]).await;
    let lists = proxy.call_count(ApiCall::ListPods);

    futures::future::join_all([1, 2, 3].map(|_| client.run_and_get_log(script_spec("sleep 2")))).await;

    assert_eq!((proxy.call_count(ApiCall::WatchPods), proxy.call_count(ApiCall::ListPods)), (1, lists));
}

#[tokio::test]
async fn transient_errors_and_a_lost_reply_are_retried_and_make_one_pod() {
    let (_site, proxy, client) = start_warmed_up(&[("request_timeout", "3s")]).await;
    proxy.inject(ApiCall::CreatePod, 2, Fault::refuse(500, "etcd is tired"));
    proxy.inject(ApiCall::CreatePod, 1, Fault::refuse(429, "too many requests"));
    proxy.inject(ApiCall::CreatePod, 1, Fault::LoseReply);
    proxy.inject(ApiCall::CreatePod, ALWAYS, Fault::refuse(500, "a webhook is down"));

    let id = client.submit(script_spec("echo once")).await;
    let task = client.wait_for_state(&id, TaskState::Succeeded).await;

    assert_eq!((task.attempts.len(), client.log(&id).await.as_str(), proxy.fault_hits()), (1, "once\n", 4));
    assert_eq!(client.warnings(&id).await.iter().filter(|warning| warning.contains("etcd is tired")).count(), 1);
}

#[tokio::test]
async fn an_api_that_never_takes_the_pod_does_not_keep_a_task_starting() {
    let mut site = Site::new().await;
    site.server.config["tasks"]["start_deadline"] = json!("1s");
    site.server.config["tasks"]["max_faults"] = json!(1);
    let proxy = site.add_proxy().await;
    proxy.inject(ApiCall::CreatePod, ALWAYS, Fault::refuse(503, "down for repairs"));
    let client = site.server.start().await;

    let task = client.wait_for_state(&client.submit(script_spec("true")).await, TaskState::Failed).await;

    assert_eq!((task.reason(), task.attempts.len(), task.retries), (Reason::LauncherUnavailable, 2, 0));
    assert_contains(task.message, "down for repairs");
}

#[tokio::test]
async fn a_kill_during_a_create_is_stopping_until_the_pod_is_gone() {
    let (site, proxy, client) = start_warmed_up(&[("request_timeout", "5s")]).await;
    let released = CancellationToken::new();
    for (hits, fault) in [(1, Fault::Delay(released.clone())), (2, Fault::LoseReply)] {
        proxy.inject(ApiCall::CreatePod, 1, fault);
        let id = client.submit(script_spec("sleep 300")).await;
        proxy.wait_for_fault_hits(hits).await;

        assert_eq!(client.kill(&id).await.state(), TaskState::Stopping);
        released.cancel();
        client.wait_for_state(&id, TaskState::Killed).await;
        assert_eq!((proxy.pods_created(), site.replicas().await), (1 + hits, vec![]));
    }
}

#[tokio::test]
async fn a_pod_that_arrives_after_its_task_was_killed_is_garbage_collected() {
    let (site, proxy, client) = start_warmed_up(&[("request_timeout", "2s")]).await;
    let released = CancellationToken::new();
    proxy.inject(ApiCall::CreatePod, ALWAYS, Fault::Delay(released.clone()));
    let id = client.submit(script_spec("sleep 300")).await;
    proxy.wait_for_fault_hits(1).await;
    client.kill(&id).await;
    client.wait_for_state(&id, TaskState::Killed).await;

    let created = proxy.pods_created();
    released.cancel();
    wait_until("the pod to arrive", async || proxy.pods_created() > created).await;
    wait_until("garbage collection", async || site.replicas().await.is_empty()).await;
}

#[tokio::test]
async fn a_pod_deleted_in_any_gap_of_the_watch_is_noticed() {
    let (site, proxy, client) = start_warmed_up(&[("watch_timeout", "2s"), ("request_timeout", "3s")]).await;
    let id = client.submit(script_spec("sleep 300")).await;
    let expired_event = json!({"type": "ERROR", "object": failure_status(410, "too old resource version")});
    let expired = Fault::Stall(format!("{expired_event}\n"));
    let gaps = [
        vec![(ApiCall::WatchPods, expired)],
        vec![(ApiCall::WatchPods, Fault::refuse(410, "gone")), (ApiCall::ListPods, Fault::refuse(500, "no"))],
        vec![(ApiCall::WatchPods, Fault::Stall(String::new()))],
        vec![(ApiCall::WatchPods, Fault::refuse(500, "no")), (ApiCall::ListPods, Fault::Stall(String::new()))],
    ];

    // Each attempt's pod is removed while the watch is broken in a different way.
    for (attempt, faults) in (1..).zip(gaps) {
        let task = client.wait_for_ready_attempt(&id, attempt).await;
        let hits = proxy.fault_hits();
        for (call, fault) in faults {
            proxy.inject(call, ALWAYS, fault);
        }
        proxy.break_responses(ApiCall::WatchPods);
        proxy.wait_for_fault_hits(hits + 1).await;
        site.destroy(&task).await;
        proxy.clear_faults();
    }

    let task = client.wait_for_ready_attempt(&id, 5).await;
    assert!(task.attempts[..4].iter().all(|attempt| attempt.reason() == Reason::ReplicaLost));
}
