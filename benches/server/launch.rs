//! This module compares Marshalyard's jobs with bare pods, which are created directly in Kubernetes. It measures how
//! soon one pod exists. It also measures how much CPU the server uses while jobs are running.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use futures::{Stream, StreamExt, TryStreamExt, future::join_all};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::DeleteParams,
    runtime::{WatchStreamExt, watcher},
};
use marshalyard::proto::{TaskState, WatchEventsRequest};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::{
    environment::{Cluster, Environment, object_from_json, start_with_user},
    figures::{Series, cpu_seconds, millis, print_figure},
    support::*,
};

pub const COMMAND: [&str; 2] = ["echo", "trained"];
/// The deadline for many pods to run on a small machine.
pub const MANY_PODS_TIMEOUT: Duration = Duration::from_secs(900);

pub fn job_spec() -> Value {
    json!({"command": COMMAND, "resources": {"gpus": 1}})
}

/// Creates a pod directly in Kubernetes, and returns its name.
pub async fn create_bare_pod(cluster: &Cluster, pods: &Api<Pod>) -> String {
    let pod = json!({"metadata": {"generateName": "bare-"}, "spec": cluster.pod_spec(&COMMAND)});
    pods.create(&Default::default(), &object_from_json(pod)).await.unwrap().name_any()
}

/// Returns a stream of every change to a pod from now on.
pub async fn watch_pods(pods: &Api<Pod>) -> impl Stream<Item = Pod> + Unpin + use<> {
    let mut events = watcher(pods.clone(), Default::default()).boxed();
    while !matches!(events.try_next().await.unwrap(), Some(watcher::Event::InitDone)) {}
    events.applied_objects().map(Result::unwrap)
}

pub fn has_succeeded(pod: &Pod) -> bool {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Succeeded")
}

/// Deletes all pods with no grace period, and waits until they are gone.
pub async fn force_delete_pods(pods: &Api<Pod>) {
    pods.delete_collection(&DeleteParams::default().grace_period(0), &Default::default()).await.unwrap();
    wait_until("the pods to go", async || pods.list_metadata(&Default::default()).await.unwrap().items.is_empty())
        .await;
}

/// Awaits `call`, which must cause one pod to be created, and waits for that pod to succeed. Returns the call's result
/// and two times, in milliseconds from the start of the call: until a watch shows the pod, and until the watch shows
/// the pod bound to a node.
async fn time_one_pod<T>(pods: &Api<Pod>, call: impl Future<Output = T>) -> (T, [f64; 2]) {
    let mut changes = watch_pods(pods).await;

    // The watch starts only when it is polled. This pause also lets the kubelet finish with the previous pod.
    assert!(timeout(Duration::from_millis(500), changes.next()).await.is_err());

    // The watch has taken the client's open connection. Open another connection now, so that connecting is not timed.
    pods.get_opt("none").await.unwrap();

    let started_at = Instant::now();
    let follow = async {
        let mut created_after = None;
        let mut bound_after = None;
        while let Some(pod) = changes.next().await {
            let elapsed = millis(started_at.elapsed());
            created_after.get_or_insert(elapsed);
            if pod.spec.as_ref().unwrap().node_name.is_some() {
                bound_after.get_or_insert(elapsed);
            }
            if has_succeeded(&pod) || pod.metadata.deletion_timestamp.is_some() {
                break;
            }
        }
        [created_after, bound_after].map(Option::unwrap)
    };
    tokio::join!(call, with_timeout("a pod to run", follow))
}

/// Measures the time from a submit until the job's pod exists and is bound, and the same for a bare pod.
pub async fn time_to_first_pod(environment: &Environment, cluster: &Cluster) {
    let mut bare_times = <[Series; 2]>::default();
    let mut job_times = <[Series; 2]>::default();
    let measure = async |namespace: &str| {
        let (_server, client) = cluster.start_server(namespace).await;
        let pods = cluster.pods(namespace);
        for _ in 0..environment.full_or_tiny(15, 1) {
            let (_, times) = time_one_pod(&pods, create_bare_pod(cluster, &pods)).await;
            bare_times.iter_mut().zip(times).for_each(|(series, time)| series.add(time));
            force_delete_pods(&pods).await;

            let (id, times) = time_one_pod(&pods, client.submit(job_spec())).await;
            job_times.iter_mut().zip(times).for_each(|(series, time)| series.add(time));
            client.wait_for_state(&id, TaskState::Succeeded).await;
        }
    };
    cluster.with_namespace(measure).await;

    for (milestone, (bare_times, job_times)) in
        ["exists", "is on a node"].into_iter().zip(bare_times.iter().zip(&job_times))
    {
        print_figure(&format!("create until a bare pod {milestone}, p50"), bare_times.median(), "ms");
        print_figure(&format!("submit until the job's pod {milestone}, p50"), job_times.median(), "ms");
        print_figure("  more than the bare pod", job_times.median() - bare_times.median(), "ms");
    }
}

/// Submits `count` copies of `job` at once, and returns their ids when all of them have reached `state`.
pub async fn run_jobs(client: &Client, job: Value, count: usize, state: TaskState) -> Vec<String> {
    let request = WatchEventsRequest { skip_history: true, ..Default::default() };
    let mut events = client.tasks().watch_events(request).await.unwrap().into_inner();
    let ids = join_all((0..count).map(|_| client.submit(job.clone()))).await;

    let mut remaining = HashSet::<&String>::from_iter(&ids);
    let follow = async {
        while !remaining.is_empty() {
            let Some(event) = events.message().await.unwrap().unwrap().event else { continue };
            assert_ne!(event.state(), TaskState::Failed, "{event:?}");
            if event.state() == state {
                remaining.remove(&event.task_id);
            }
        }
    };
    timeout(MANY_PODS_TIMEOUT, follow).await.expect("the jobs are stuck");
    ids
}

/// Measures the server's CPU use while many silent jobs run. `replica_kind` is the word for their replicas in the
/// printed label: processes or pods.
async fn idle_cpu(environment: &Environment, replica_kind: &str, (server, client): (Server, Client)) {
    let count = environment.full_or_tiny(200, 2);
    let duration = Duration::from_secs(environment.full_or_tiny(60, 1) as u64);
    let job = json!({"script": "echo training; exec sleep 86400", "grace_period": "1s"});
    run_jobs(&client, job, count, TaskState::Running).await;
    sleep(duration / 6).await;

    let cpu_before = cpu_seconds(&server);
    sleep(duration).await;
    let share = (cpu_seconds(&server) - cpu_before) / duration.as_secs_f64();
    print_figure(&format!("CPU with {count} running {replica_kind}"), share * 100.0, "% of a core");
}

/// Measures the server's idle CPU use with local processes, and with pods if there is a cluster.
pub async fn idle(environment: &Environment) {
    idle_cpu(environment, "processes", start_with_user(Server::new(json!({}))).await).await;
    if let Some(cluster) = &environment.cluster {
        cluster
            .with_namespace(async |name| idle_cpu(environment, "pods", cluster.start_server(name).await).await)
            .await;
    }
}
