//! This module measures how soon a gang runs again after one of its replicas has failed. It compares that time
//! with starting as many bare pods, and with deleting such pods and creating new ones.
//!
//! Each program prints the node's uptime when it starts and when it fails, so the times do not depend on how soon
//! Kubernetes or Marshalyard reports a change. The cluster's nodes must run on this machine, and so share its uptime.

use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt, runtime::wait::await_condition};
use serde_json::json;

use crate::{
    environment::{Cluster, Environment, object_from_json},
    figures::{Series, print_figure},
    launch::force_delete_pods,
    support::*,
};

const REPLICAS: usize = 4;
/// The start of each program, which stops at once on SIGTERM.
const PRINT_START: &str = "trap exit TERM; read -r now _ </proc/uptime; echo start $now";
const FAIL_AFTER_DELAY: &str = "sleep 8; read -r now _ </proc/uptime; echo fail $now; exit 1";
const WAIT: &str = "sleep 600 & wait";

fn uptime() -> f64 {
    std::fs::read_to_string("/proc/uptime").unwrap().split(' ').next().unwrap().parse().unwrap()
}

/// The latest time that a line of `log` gives after `word`.
fn latest_time(log: &str, word: &str) -> f64 {
    log.lines().filter_map(|line| line.strip_prefix(word)?.trim().parse().ok()).fold(0.0, f64::max)
}

/// Creates a bare pod that runs `script`, and returns the pod's name.
async fn create_bare_pod(cluster: &Cluster, pods: &Api<Pod>, script: &str) -> String {
    let spec = cluster.pod_spec(&["sh", "-c", &format!("{PRINT_START}; {script}")]);
    let pod = object_from_json(json!({"metadata": {"generateName": "bare-"}, "spec": spec}));
    pods.create(&Default::default(), &pod).await.unwrap().name_any()
}

/// Starts a bare pod for each replica, and deletes the pods again. Returns the uptime at which the last one started.
async fn start_bare_pods(cluster: &Cluster, pods: &Api<Pod>) -> f64 {
    let start_time = async || {
        let name = create_bare_pod(cluster, pods, WAIT).await;
        let mut log = String::new();
        let has_started = async || {
            log = pods.logs(&name, &Default::default()).await.unwrap_or_default();
            log.contains("start")
        };
        wait_until("a bare pod to start", has_started).await;
        latest_time(&log, "start")
    };
    let all_started_at = join_all((0..REPLICAS).map(|_| start_time())).await.into_iter().fold(0.0, f64::max);
    force_delete_pods(pods).await;
    all_started_at
}

/// Returns the seconds from creating bare pods until the programs of all of them have started.
async fn time_bare_start(cluster: &Cluster, pods: &Api<Pod>) -> f64 {
    let created_at = uptime();
    start_bare_pods(cluster, pods).await - created_at
}

/// Returns the seconds from the failure of one bare pod until the programs of new pods have started. The old pods are
/// deleted as soon as the failure shows, and the new pods are created as soon as the old ones have gone.
async fn time_bare_replacement(cluster: &Cluster, pods: &Api<Pod>) -> f64 {
    join_all((1..REPLICAS).map(|_| create_bare_pod(cluster, pods, WAIT))).await;
    let failing = create_bare_pod(cluster, pods, FAIL_AFTER_DELAY).await;
    let has_failed = |pod: Option<&Pod>| {
        let statuses = pod.and_then(|pod| pod.status.as_ref()?.container_statuses.as_ref());
        statuses.into_iter().flatten().any(|status| status.state.iter().any(|state| state.terminated.is_some()))
    };
    await_condition(pods.clone(), &failing, has_failed).await.unwrap();
    let failed_at = latest_time(&pods.logs(&failing, &Default::default()).await.unwrap(), "fail");

    pods.delete_collection(&Default::default(), &Default::default()).await.unwrap();
    let have_gone = async || pods.list_metadata(&Default::default()).await.unwrap().items.is_empty();
    wait_until("the pods to go", have_gone).await;
    start_bare_pods(cluster, pods).await - failed_at
}

/// Returns the seconds from the failure of one replica until the programs of all replicas have started again.
async fn time_restart(client: &Client) -> f64 {
    let should_fail = "[ $YARD_ATTEMPT = 1 ] && [ $YARD_RANK = 1 ]";
    let script = format!("{PRINT_START}; if {should_fail}; then {FAIL_AFTER_DELAY}; fi; {WAIT}");
    let spec = json!({"script": script, "pytorch": {"nodes": REPLICAS}, "resources": {"gpus": 1}, "maxRetries": 1});
    let id = client.submit(spec).await;
    client.wait_for_ready_attempt(&id, 2).await;
    wait_until("all programs to start", async || client.log(&id).await.matches("start").count() == 2 * REPLICAS).await;

    let log = client.log(&id).await;
    client.kill(&id).await;
    client.wait_for_task(&id, "ended", |task| task.state().has_ended()).await;
    latest_time(&log, "start") - latest_time(&log, "fail")
}

pub async fn run(environment: &Environment, cluster: &Cluster) {
    let mut bare_times = Series::default();
    let mut replacement_times = Series::default();
    let mut restart_times = Series::default();
    let measure = async |namespace: &str| {
        let (_server, client) = cluster.start_server(namespace).await;
        let pods = cluster.pods(namespace);
        for _ in 0..environment.full_or_tiny(7, 1) {
            // The pause lets the kubelet finish with the previous pods.
            tokio::time::sleep(std::time::Duration::from_secs(environment.full_or_tiny(5, 0) as u64)).await;
            bare_times.add(time_bare_start(cluster, &pods).await);
            replacement_times.add(time_bare_replacement(cluster, &pods).await);
            restart_times.add(time_restart(&client).await);
        }
    };
    cluster.with_namespace(measure).await;

    print_figure(&format!("create until {REPLICAS} bare pods run, p50"), bare_times.median(), "s");
    print_figure(&format!("a bare pod's failure until {REPLICAS} new pods run, p50"), replacement_times.median(), "s");
    print_figure(&format!("a replica's failure until all {REPLICAS} run again, p50"), restart_times.median(), "s");
    print_figure("  ratio to starting bare pods", restart_times.median() / bare_times.median(), "times");
    print_figure("  ratio to replacing bare pods", restart_times.median() / replacement_times.median(), "times");
}
