//! This module measures how long many short one-GPU jobs take to pass through the cluster's GPUs.
//!
//! There are two baselines. The first is bare pods, which are created directly in Kubernetes and have one container.
//! A job's pod also has a sidecar that keeps its log. So the second baseline is pods with a sidecar that does nothing.
//! Those pods cost Kubernetes a second container, a `postStart` hook, an `exec` call and a deletion, as a job does.

use std::{collections::HashSet, time::Duration};

use futures::{StreamExt, future::join_all, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, ResourceExt,
    api::{AttachParams, DeleteParams},
};
use marshalyard::proto::TaskState;
use serde_json::json;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::{
    environment::{Cluster, Environment, object_from_json},
    figures::{Series, print_figure},
    launch::{
        COMMAND, MANY_PODS_TIMEOUT, create_bare_pod, force_delete_pods, has_succeeded, job_spec, run_jobs, watch_pods,
    },
};

/// Runs `count` bare pods, and returns when all have succeeded.
async fn run_bare_pods(cluster: &Cluster, pods: &Api<Pod>, count: usize) {
    let mut changes = watch_pods(pods).await;
    let mut unfinished = HashSet::<_>::from_iter(join_all((0..count).map(|_| create_bare_pod(cluster, pods))).await);
    while let Some(pod) = changes.next().await {
        assert_ne!(json!(pod.status)["phase"], "Failed", "{:?}", pod.status);
        if has_succeeded(&pod) && unfinished.remove(&pod.name_any()) && unfinished.is_empty() {
            break;
        }
    }
}

/// Builds a bare pod with a second container, which only waits until a line is written to the FIFO `/dev/release`.
fn pod_with_sidecar(cluster: &Cluster) -> Pod {
    let await_fifo = "until [ -p /dev/release ]; do usleep 5000; done";
    let sidecar = json!({
        "name": "sidecar",
        "image": cluster.image,
        "command": ["sh", "-c", "mkfifo /dev/release && read -r _ </dev/release"],
        "lifecycle": {"postStart": {"exec": {"command": ["sh", "-c", await_fifo]}}},
    });
    let mut spec = cluster.pod_spec(&COMMAND);
    spec["containers"] = json!([sidecar, spec["containers"][0]]);
    object_from_json(json!({"metadata": {"generateName": "sidecar-"}, "spec": spec}))
}

fn main_container_exit_code(pod: &Pod) -> Option<i32> {
    let main = pod.status.as_ref()?.container_statuses.as_ref()?.iter().find(|status| status.name == "main")?;
    Some(main.state.as_ref()?.terminated.as_ref()?.exit_code)
}

/// Runs `count` pods with a sidecar, as many at a time as there are `gpus`, which is also how the server launches jobs.
/// When a pod's main container has ended, an `exec` call ends the sidecar, and the pod is deleted.
async fn run_pods_with_sidecar(cluster: &Cluster, pods: &Api<Pod>, count: usize, gpus: usize) {
    let ended_pods = watch::Sender::new(HashSet::new());
    let record_ended_pods = watch_pods(pods).await.for_each(async |pod| {
        if let Some(exit_code) = main_container_exit_code(&pod) {
            assert_eq!(exit_code, 0, "{:?}", pod.status);
            ended_pods.send_if_modified(|names| names.insert(pod.name_any()));
        }
    });

    let run_one_pod = async |_| {
        let name = pods.create(&Default::default(), &pod_with_sidecar(cluster)).await.unwrap().name_any();
        ended_pods.subscribe().wait_for(|names| names.contains(&name)).await.unwrap();
        let in_sidecar = AttachParams::default().container("sidecar");
        let mut process = pods.exec(&name, ["sh", "-c", "echo >/dev/release"], &in_sidecar).await.unwrap();
        let status = process.take_status().unwrap().await.unwrap();
        // The end of the sidecar may kill the shell that caused that end.
        assert!(json!(status)["status"] == "Success" || json!(status)["reason"] == "NonZeroExitCode", "{status:?}");
        pods.delete(&name, &DeleteParams::default().grace_period(0)).await.unwrap();
    };
    tokio::select! {
        () = stream::iter(0..count).for_each_concurrent(gpus, run_one_pod) => {}
        () = record_ended_pods => panic!("the watch of the pods has ended"),
    }
}

async fn count_gpus(cluster: &Cluster) -> usize {
    let nodes = Api::<Node>::all(cluster.client.clone()).list(&Default::default()).await.unwrap();
    let gpus_of = |node: Node| node.status?.allocatable?.get("nvidia.com/gpu")?.0.parse::<usize>().ok();
    nodes.into_iter().filter_map(gpus_of).sum()
}

/// Times the jobs and the two baselines in turn, and prints the medians and their ratios.
pub async fn time_many_jobs(environment: &Environment, cluster: &Cluster) {
    let count = environment.full_or_tiny(100, 2);
    let gpus = count_gpus(cluster).await;
    let mut job_times = Series::default();
    let mut sidecar_times = Series::default();
    let mut bare_times = Series::default();
    let measure = async |namespace: &str| {
        let pods = cluster.pods(namespace);
        // The kubelet removes dead containers once a minute. A round that began sooner would pay for the round before.
        let settle = || sleep(Duration::from_secs(environment.full_or_tiny(70, 0) as u64));
        for _ in 0..environment.full_or_tiny(3, 1) {
            let (server, client) = cluster.start_server(namespace).await;
            settle().await;
            let ids = job_times.time(run_jobs(&client, job_spec(), count, TaskState::Succeeded)).await;
            for id in ids {
                assert_eq!(client.log(&id).await, "trained\n");
            }
            drop(server);

            settle().await;
            let with_sidecar = timeout(MANY_PODS_TIMEOUT, run_pods_with_sidecar(cluster, &pods, count, gpus));
            sidecar_times.time(with_sidecar).await.expect("the pods with a sidecar are stuck");

            settle().await;
            let bare = timeout(MANY_PODS_TIMEOUT, run_bare_pods(cluster, &pods, count));
            bare_times.time(bare).await.expect("the bare pods are stuck");

            // Delete the pods with their grace period first, so that the kubelet removes them before the next round.
            pods.delete_collection(&DeleteParams::default(), &Default::default()).await.unwrap();
            force_delete_pods(&pods).await;
        }
    };
    cluster.with_namespace(measure).await;

    let [jobs, with_sidecar, bare] = [job_times, sidecar_times, bare_times].map(|times| times.median() / 1000.0);
    println!("  through {gpus} GPUs");
    print_figure(&format!("{count} bare one-GPU pods, until all have succeeded"), bare, "s");
    print_figure(&format!("{count} one-GPU pods with a sidecar, until they are gone"), with_sidecar, "s");
    print_figure(&format!("{count} one-GPU jobs, until their logs are kept and their pods gone"), jobs, "s");
    print_figure("  ratio of jobs to bare pods", jobs / bare, "times");
    print_figure("  ratio of jobs to pods with a sidecar", jobs / with_sidecar, "times");
}
