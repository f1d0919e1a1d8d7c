//! SubmitJob, beside creating suspended Kubernetes Jobs.

use std::time::Instant;

use futures::{StreamExt, stream};
use k8s_openapi::api::batch::v1::Job;
use kube::Api;
use marshalyard::proto::SubmitJobRequest;
use serde_json::{Value, json};

use crate::{
    figures::{Series, show},
    rig::{Cluster, Rig, object, serve_full, training},
    support::spec_from_json,
};

const IN_FLIGHT: usize = 64;

struct Figures {
    /// Of one client, in milliseconds.
    latency: f64,
    per_second: f64,
}

async fn measure(rig: &Rig, per_round: usize, call: impl AsyncFn()) -> Figures {
    let (mut latencies, mut rates) = (Series::default(), Series::default());
    for _ in 0..rig.size(500, 5) {
        latencies.time(call()).await;
    }
    for _ in 0..rig.size(5, 1) {
        let began = Instant::now();
        stream::iter(0..per_round).for_each_concurrent(IN_FLIGHT, |_| call()).await;
        rates.add(per_round as f64 / began.elapsed().as_secs_f64());
    }
    Figures { latency: latencies.median(), per_second: rates.median() }
}

async fn ours(rig: &Rig, config: Value) -> Figures {
    let ((_server, ana, _), spec) = (serve_full(config).await, Some(spec_from_json(training())));
    let submit = async || {
        let request_id = uuid::Uuid::new_v4().to_string();
        ana.jobs().submit_job(SubmitJobRequest { spec: spec.clone(), request_id, validate_only: false }).await.unwrap();
    };
    measure(rig, rig.size(20_000, 100), submit).await
}

async fn kubernetes(rig: &Rig, cluster: &Cluster, namespace: &str) -> Figures {
    let template = json!({"spec": cluster.pod_spec(&["sleep", "86400"])});
    let job: Job = object(json!({"spec": {"suspend": true, "template": template}}));
    let jobs = Api::<Job>::namespaced(cluster.client.clone(), namespace);
    let create = async || {
        let mut job = job.clone();
        job.metadata.name = Some(uuid::Uuid::new_v4().to_string());
        jobs.create(&Default::default(), &job).await.unwrap();
    };
    measure(rig, rig.size(1000, 10), create).await
}

pub async fn run(rig: &Rig) {
    let sqlite = Some(ours(rig, json!({})).await);
    let postgres = rig.with_database(async |url| ours(rig, json!({"database_url": url})).await).await;
    // Last, since its controller works on the Jobs for long after they are made.
    let baseline = match &rig.cluster {
        Some(cluster) => Some(cluster.with_namespace(async |name| kubernetes(rig, cluster, name).await).await),
        None => None,
    };
    for (name, figures) in [("Kubernetes Jobs", &baseline), ("SQLite", &sqlite), ("PostgreSQL", &postgres)] {
        let Some(figures) = figures else {
            println!("  {name}: not measured, since none was given");
            continue;
        };
        let baseline = baseline.as_ref().filter(|baseline| !std::ptr::eq(*baseline, figures));
        show(&format!("{name}, {IN_FLIGHT} in flight"), figures.per_second, "/s");
        baseline.inspect(|it| show("  to Kubernetes", figures.per_second / it.per_second, "times"));
        show(&format!("{name}, one client, p50"), figures.latency, "ms");
        baseline.inspect(|it| show("  to Kubernetes", figures.latency / it.latency, "times"));
    }
}
