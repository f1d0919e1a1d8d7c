//! This module measures `SubmitJob`, and compares it with creating suspended Kubernetes Jobs.

use std::time::Instant;

use futures::{StreamExt, stream};
use k8s_openapi::api::batch::v1::Job;
use kube::Api;
use marshalyard::proto::{SubmitJobRequest, WhoAmIRequest};
use serde_json::{Value, json};

use crate::{
    environment::{Cluster, Environment, object_from_json, start_with_busy_gpu, training_spec},
    figures::{Series, print_figure},
    support::spec_from_json,
    targets::Target,
};

/// The number of concurrent calls while throughput is measured.
const IN_FLIGHT: usize = 64;

/// How fast one system accepts jobs.
pub struct Performance {
    /// The median latency when calls are made one at a time.
    latency_millis: f64,
    /// The median throughput with `IN_FLIGHT` concurrent calls.
    pub per_second: f64,
}

/// Measures the latency of `call`, and then its throughput.
async fn measure(environment: &Environment, calls_per_round: usize, call: impl AsyncFn()) -> Performance {
    let mut latencies = Series::default();
    let mut rates = Series::default();
    for _ in 0..environment.full_or_tiny(500, 5) {
        latencies.time(call()).await;
    }
    for _ in 0..environment.full_or_tiny(5, 1) {
        let started_at = Instant::now();
        stream::iter(0..calls_per_round).for_each_concurrent(IN_FLIGHT, |_| call()).await;
        rates.add(calls_per_round as f64 / started_at.elapsed().as_secs_f64());
    }
    Performance { latency_millis: latencies.median(), per_second: rates.median() }
}

/// Measures `SubmitJob` on a server with `config`. The server's only GPU is busy, so the jobs stay queued.
async fn measure_yard(environment: &Environment, config: Value) -> Performance {
    let (_server, client, _) = start_with_busy_gpu(config).await;
    let spec = Some(spec_from_json(training_spec()));
    let submit = async || {
        let request_id = uuid::Uuid::new_v4().to_string();
        client
            .jobs()
            .submit_job(SubmitJobRequest { spec: spec.clone(), request_id, validate_only: false })
            .await
            .unwrap();
    };
    measure(environment, environment.full_or_tiny(20_000, 100), submit).await
}

/// Measures `WhoAmI`, which is authenticated and logged like any call but does no other work. No call can be faster.
async fn measure_empty_call(environment: &Environment) -> Performance {
    let (_server, client, _) = start_with_busy_gpu(json!({})).await;
    let call = async || drop(client.identity().who_am_i(WhoAmIRequest::default()).await.unwrap());
    measure(environment, environment.full_or_tiny(20_000, 100), call).await
}

/// Measures the creation of suspended Jobs, for which Kubernetes starts no pods.
pub async fn measure_kubernetes(environment: &Environment, cluster: &Cluster, namespace: &str) -> Performance {
    let template = json!({"spec": cluster.pod_spec(&["sleep", "86400"])});
    let job: Job = object_from_json(json!({"spec": {"suspend": true, "template": template}}));
    let jobs = Api::<Job>::namespaced(cluster.client.clone(), namespace);
    let create = async || {
        let mut job = job.clone();
        job.metadata.name = Some(uuid::Uuid::new_v4().to_string());
        jobs.create(&Default::default(), &job).await.unwrap();
    };
    measure(environment, environment.full_or_tiny(1000, 10), create).await
}

/// Measures SQLite, PostgreSQL, a call that does no work and Kubernetes in turn, and prints how they compare.
pub async fn run(environment: &Environment) {
    let sqlite = measure_yard(environment, json!({})).await;
    let postgres =
        environment.with_database(async |url| measure_yard(environment, json!({"database_url": url})).await).await;
    let empty_call = measure_empty_call(environment).await;

    // Kubernetes goes last, because its controller keeps working on the Jobs long after they are created.
    let baseline = match &environment.cluster {
        Some(cluster) => {
            Some(cluster.with_namespace(async |name| measure_kubernetes(environment, cluster, name).await).await)
        }
        None => None,
    };

    for (name, performance) in [
        ("Kubernetes Jobs", baseline.as_ref()),
        ("SQLite", Some(&sqlite)),
        ("PostgreSQL", postgres.as_ref()),
        ("WhoAmI, as a bound", Some(&empty_call)),
    ] {
        let Some(performance) = performance else {
            println!("  {name}: not measured, since none was given");
            continue;
        };

        print_figure(&format!("{name}, {IN_FLIGHT} in flight"), performance.per_second, "/s");
        print_figure(&format!("{name}, one client, p50"), performance.latency_millis, "ms");
    }

    let Some(baseline) = baseline else { return };
    for (database, performance, ratio) in [("SQLite", Some(&sqlite), 12.0), ("PostgreSQL", postgres.as_ref(), 8.0)] {
        if let Some(performance) = performance {
            environment.targets.add_ratio(
                &format!("SubmitJob on {database}, {IN_FLIGHT} in flight"),
                (performance.per_second, "/s"),
                ("Kubernetes Jobs", baseline.per_second),
                Target::AtLeast(ratio),
            );
        }
    }
    environment.targets.add_ratio(
        "SubmitJob, one client, p50",
        (sqlite.latency_millis, "ms"),
        ("Kubernetes Jobs", baseline.latency_millis),
        Target::AtMost(0.25),
    );
}
