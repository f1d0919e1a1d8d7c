//! Jobs as pods, beside bare pods: how soon one exists, how soon many have run, and what running ones cost.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use futures::{Stream, StreamExt, TryStreamExt, future::join_all};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, ResourceExt,
    api::DeleteParams,
    runtime::{WatchStreamExt, watcher},
};
use marshalyard::proto::{TaskState, WatchEventsRequest};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::{
    figures::{Series, cpu_seconds, millis, show},
    rig::{Cluster, Rig, object, serve},
    support::*,
};

const COMMAND: [&str; 2] = ["echo", "trained"];
/// For many pods on a small machine.
const LONG: Duration = Duration::from_secs(900);

fn job() -> Value {
    json!({"command": COMMAND, "resources": {"gpus": 1}})
}

async fn create_bare(cluster: &Cluster, pods: &Api<Pod>) -> String {
    let pod = json!({"metadata": {"generateName": "bare-"}, "spec": cluster.pod_spec(&COMMAND)});
    pods.create(&Default::default(), &object(pod)).await.unwrap().name_any()
}

/// Each change of a pod from now on.
async fn changes(pods: &Api<Pod>) -> impl Stream<Item = Pod> + Unpin + use<> {
    let mut events = watcher(pods.clone(), Default::default()).boxed();
    while !matches!(events.try_next().await.unwrap(), Some(watcher::Event::InitDone)) {}
    events.applied_objects().map(Result::unwrap)
}

fn has_succeeded(pod: &Pod) -> bool {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Succeeded")
}

async fn clear(pods: &Api<Pod>) {
    pods.delete_collection(&DeleteParams::default().grace_period(0), &Default::default()).await.unwrap();
    wait_until("the pods to go", async || pods.list_metadata(&Default::default()).await.unwrap().items.is_empty())
        .await;
}

/// The milliseconds from the call until a watch shows its pod, and until it shows that on a node. Waits for its
/// success.
async fn one_pod<T>(pods: &Api<Pod>, call: impl Future<Output = T>) -> (T, [f64; 2]) {
    let mut changes = changes(pods).await;
    // The watch starts when it is polled, and the kubelet has then finished with the pod before.
    assert!(timeout(Duration::from_millis(500), changes.next()).await.is_err());
    // The watch has taken the client's open connection. Opening another is no part of creating a pod.
    pods.get_opt("none").await.unwrap();
    let began = Instant::now();
    let follow = async {
        let mut times = [None; 2];
        while let Some(pod) = changes.next().await {
            let (now, is_bound) = (millis(began.elapsed()), pod.spec.as_ref().unwrap().node_name.is_some());
            times = [times[0].or(Some(now)), times[1].or(is_bound.then_some(now))];
            if has_succeeded(&pod) || pod.metadata.deletion_timestamp.is_some() {
                break;
            }
        }
        times.map(Option::unwrap)
    };
    tokio::join!(call, with_timeout("a pod to run", follow))
}

pub async fn first_pod(rig: &Rig, cluster: &Cluster) {
    let (mut bare, mut ours): ([Series; 2], [Series; 2]) = Default::default();
    let measure = async |namespace: &str| {
        let ((_server, ana), pods) = (cluster.serve(namespace).await, cluster.pods(namespace));
        for _ in 0..rig.size(15, 1) {
            let (_, times) = one_pod(&pods, create_bare(cluster, &pods)).await;
            bare.iter_mut().zip(times).for_each(|(series, time)| series.add(time));
            clear(&pods).await;
            let (id, times) = one_pod(&pods, ana.submit(job())).await;
            ours.iter_mut().zip(times).for_each(|(series, time)| series.add(time));
            ana.wait_for_state(&id, TaskState::Succeeded).await;
        }
    };
    cluster.with_namespace(measure).await;
    for (what, (bare, ours)) in ["exists", "is on a node"].into_iter().zip(bare.iter().zip(&ours)) {
        show(&format!("create until a bare pod {what}, p50"), bare.median(), "ms");
        show(&format!("submit until the job's pod {what}, p50"), ours.median(), "ms");
        show("  more than the bare pod", ours.median() - bare.median(), "ms");
    }
}

/// Submits them all at once, and returns their ids when all have reached `state`.
async fn run_jobs(client: &Client, job: Value, count: usize, state: TaskState) -> Vec<String> {
    let request = WatchEventsRequest { skip_history: true, ..Default::default() };
    let mut events = client.tasks().watch_events(request).await.unwrap().into_inner();
    let ids = join_all((0..count).map(|_| client.submit(job.clone()))).await;
    let mut left = HashSet::<&String>::from_iter(&ids);
    let follow = async {
        while !left.is_empty() {
            let Some(event) = events.message().await.unwrap().unwrap().event else { continue };
            assert_ne!(event.state(), TaskState::Failed, "{event:?}");
            if event.state() == state {
                left.remove(&event.task_id);
            }
        }
    };
    timeout(LONG, follow).await.expect("the jobs are stuck");
    ids
}

pub async fn drain(rig: &Rig, cluster: &Cluster) {
    let (count, mut bare, mut ours) = (rig.size(100, 2), Series::default(), Series::default());
    let measure = async |namespace: &str| {
        let (pods, rest) = (cluster.pods(namespace), || sleep(Duration::from_secs(rig.size(10, 0) as u64)));
        for _ in 0..rig.size(3, 1) {
            let (server, ana) = cluster.serve(namespace).await;
            rest().await;
            let ids = ours.time(run_jobs(&ana, job(), count, TaskState::Succeeded)).await;
            for id in ids {
                assert_eq!(ana.log(&id).await, "trained\n");
            }
            drop(server);
            rest().await;
            let mut changes = changes(&pods).await;
            let run_bare = async {
                let mut left = HashSet::<_>::from_iter(join_all((0..count).map(|_| create_bare(cluster, &pods))).await);
                while let Some(pod) = changes.next().await {
                    assert_ne!(json!(pod.status)["phase"], "Failed", "{:?}", pod.status);
                    if has_succeeded(&pod) && left.remove(&pod.name_any()) && left.is_empty() {
                        break;
                    }
                }
            };
            bare.time(timeout(LONG, run_bare)).await.expect("the pods are stuck");
            // With their grace period, so that the kubelet has removed them before the next round.
            pods.delete_collection(&DeleteParams::default(), &Default::default()).await.unwrap();
            clear(&pods).await;
        }
    };
    cluster.with_namespace(measure).await;
    let nodes = Api::<Node>::all(cluster.client.clone()).list(&Default::default()).await.unwrap();
    let gpus = |node: Node| node.status?.allocatable?.get("nvidia.com/gpu")?.0.parse::<u32>().ok();
    println!("  through {} GPUs", nodes.into_iter().filter_map(gpus).sum::<u32>());
    show(&format!("{count} bare one-GPU pods, until all have succeeded"), bare.median() / 1000.0, "s");
    show(&format!("{count} one-GPU jobs, until their logs are kept and their pods gone"), ours.median() / 1000.0, "s");
    show("  to bare pods", ours.median() / bare.median(), "times");
}

async fn idle_cpu(rig: &Rig, launcher: &str, (server, ana): (Server, Client)) {
    let (count, time) = (rig.size(200, 2), Duration::from_secs(rig.size(60, 1) as u64));
    let job = json!({"script": "echo training; exec sleep 86400", "grace_period": "1s"});
    run_jobs(&ana, job, count, TaskState::Running).await;
    sleep(time / 6).await;
    let before = cpu_seconds(&server);
    sleep(time).await;
    let share = (cpu_seconds(&server) - before) / time.as_secs_f64();
    show(&format!("CPU with {count} running {launcher}"), share * 100.0, "% of a core");
}

pub async fn idle(rig: &Rig) {
    idle_cpu(rig, "processes", serve(Server::new(json!({}))).await).await;
    if let Some(cluster) = &rig.cluster {
        cluster.with_namespace(async |name| idle_cpu(rig, "pods", cluster.serve(name).await).await).await;
    }
}
