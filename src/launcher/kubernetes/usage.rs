//! Measures what pods use: their GPUs with NVIDIA's DCGM exporter, and their CPU and memory with the metrics API.
//!
//! Each source is optional. A GPU whose utilization cannot be read is left out of the result, so it never looks idle.

use std::collections::{BTreeMap, HashMap};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, api::ListParams, core::Request};
use prometheus_parse::{Scrape, Value};
use serde::Deserialize;

use super::{
    KubernetesLauncher,
    pod::{INSTALLATION_LABEL, MAIN_CONTAINER},
};
use crate::{domain::base::quantity::Quantity, launcher::ReplicaHandle, proto::MeasuredUsage};

/// The metric with a GPU's utilization in percent.
const UTILIZATION_METRIC: &str = "DCGM_FI_DEV_GPU_UTIL";
/// The metric with a GPU's used memory in MiB.
const MEMORY_METRIC: &str = "DCGM_FI_DEV_FB_USED";
const CONCURRENT_SCRAPES: usize = 64;

type ScrapeError = Box<dyn std::error::Error + Send + Sync>;

/// The metrics API's list of `PodMetrics`.
#[derive(Deserialize)]
struct PodMetricsList {
    items: Vec<PodMetrics>,
}

#[derive(Deserialize)]
struct PodMetrics {
    metadata: kube::api::ObjectMeta,
    containers: Vec<ContainerMetrics>,
}

#[derive(Deserialize)]
struct ContainerMetrics {
    name: String,
    usage: BTreeMap<String, String>,
}

/// Builds the HTTP client for the exporters, which speak no TLS, so that it needs no certificates.
pub fn exporter_client() -> reqwest::Result<reqwest::Client> {
    crate::tls_provider::install_default();
    reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).tls_certs_only([]).build()
}

impl KubernetesLauncher {
    pub(super) async fn measure_pods(&self) -> HashMap<ReplicaHandle, MeasuredUsage> {
        let has_pods = |(namespace, (cache, _)): (&String, &(std::sync::Arc<super::PodCache>, _))| {
            (!cache.is_empty()).then(|| namespace.clone())
        };
        let namespaces = Vec::from_iter(self.pod_watches.lock().iter().filter_map(has_pods));
        let mut measured = HashMap::<_, MeasuredUsage>::new();
        if namespaces.is_empty() {
            return measured;
        }

        let pod_metrics = stream::iter(namespaces).map(|namespace| self.read_pod_metrics(namespace));
        let (gpus, pod_metrics) = tokio::join!(self.scrape_exporters(), pod_metrics.buffer_unordered(8).concat());
        for (replica, usage) in gpus.into_iter().chain(pod_metrics) {
            measured.entry(replica).or_default().add(&usage);
        }
        measured
    }

    /// Returns the CPU and the memory that each of this installation's programs in `namespace` uses.
    async fn read_pod_metrics(&self, namespace: String) -> Vec<(ReplicaHandle, MeasuredUsage)> {
        let own_pods = ListParams::default().labels(&format!("{INSTALLATION_LABEL}={}", self.cluster.installation()));
        let request = Request::new(format!("/apis/metrics.k8s.io/v1beta1/namespaces/{namespace}/pods")).list(&own_pods);
        let list = async { self.cluster.client.request(request.map_err(kube::Error::BuildRequest)?).await };
        match self.cluster.call_with_timeout(list).await {
            Ok(list) => program_usage(&namespace, list),
            Err(error) => {
                tracing::debug!(namespace, %error, "cannot read the metrics API");
                Vec::new()
            }
        }
    }

    /// Returns the usage of each GPU that an exporter says a replica has.
    async fn scrape_exporters(&self) -> Vec<(ReplicaHandle, MeasuredUsage)> {
        let settings = &self.settings.gpu_exporter;
        let running = ListParams::default().labels(&settings.selector).fields("status.phase=Running").match_any();
        let pods = self.cluster.pod_api(&settings.namespace);
        let exporters = match self.cluster.call_with_timeout(pods.list(&running)).await {
            Ok(exporters) => exporters.items,
            Err(error) => {
                tracing::debug!(%error, "cannot list the DCGM exporters");
                return Vec::new();
            }
        };

        let scrape = |exporter: Pod| async move {
            let scraped = tokio::time::timeout(self.cluster.request_timeout, self.scrape(&exporter)).await;
            scraped.unwrap_or_else(|error| Err(error.into())).unwrap_or_else(|error| {
                tracing::debug!(pod = exporter.name_any(), %error, "cannot read a DCGM exporter");
                Vec::new()
            })
        };
        stream::iter(exporters).map(scrape).buffer_unordered(CONCURRENT_SCRAPES).concat().await
    }

    /// Reads one exporter, at its IP address or through the API server as `kubernetes.reach` says.
    async fn scrape(&self, exporter: &Pod) -> Result<Vec<(ReplicaHandle, MeasuredUsage)>, ScrapeError> {
        let port = self.settings.gpu_exporter.port;
        let page = if self.should_connect_directly() {
            let address = exporter.status.as_ref().and_then(|status| status.pod_ip.as_deref()).unwrap_or_default();
            let url = format!("http://{}/metrics", std::net::SocketAddr::new(address.parse()?, port));
            self.exporter_client.get(url).send().await?.error_for_status()?.text().await?
        } else {
            let namespace = &self.settings.gpu_exporter.namespace;
            let path = format!("/api/v1/namespaces/{namespace}/pods/{}:{port}/proxy/metrics", exporter.name_any());
            self.cluster.client.request_text(http::Request::get(path).body(Vec::new())?).await?
        };
        Ok(gpu_usage(&page)?)
    }
}

/// Returns the usage of the container that runs each pod's program.
fn program_usage(namespace: &str, list: PodMetricsList) -> Vec<(ReplicaHandle, MeasuredUsage)> {
    let usage_of = |pod: PodMetrics| {
        let replica = ReplicaHandle::from_object_name(namespace, &pod.metadata.name?)?;
        let usage = &pod.containers.iter().find(|container| container.name == MAIN_CONTAINER)?.usage;
        let quantity = |name: &str| Quantity::parse(usage.get(name)?);
        let cpu_millicores = quantity("cpu").and_then(|cpu| cpu.millis().try_into().ok());
        let memory_bytes = quantity("memory").and_then(|memory| memory.units().try_into().ok());
        Some((replica, MeasuredUsage { cpu_millicores, memory_bytes, ..MeasuredUsage::default() }))
    };
    list.items.into_iter().filter_map(usage_of).collect()
}

/// Finds in an exporter's page the GPUs that belong to replicas. A GPU without a valid utilization is left out.
fn gpu_usage(page: &str) -> std::io::Result<Vec<(ReplicaHandle, MeasuredUsage)>> {
    let is_wanted = |line: &&str| line.starts_with(UTILIZATION_METRIC) || line.starts_with(MEMORY_METRIC);
    let scrape = Scrape::parse(page.lines().filter(is_wanted).map(|line| Ok(line.to_owned())))?;

    let mut values_by_gpu = BTreeMap::<_, (Option<f64>, f64)>::new();
    for sample in &scrape.samples {
        let (Value::Untyped(value) | Value::Gauge(value)) = sample.value else { continue };
        let label = |name| sample.labels.get(name).unwrap_or_default();
        let key = ["namespace", "pod", "gpu", "GPU_I_ID"].map(label);
        let (utilization, memory_mebibytes) = values_by_gpu.entry(key).or_default();
        match sample.metric.as_str() {
            // DCGM has huge values that stand for "unknown".
            UTILIZATION_METRIC => *utilization = Some(value).filter(|percent| (0.0..=100.0).contains(percent)),
            MEMORY_METRIC if (0.0..1e9).contains(&value) => *memory_mebibytes = value,
            _ => {}
        }
    }

    let to_usage = |([namespace, pod, ..], (utilization, mebibytes)): ([&str; 4], (Option<f64>, f64))| {
        Some((
            ReplicaHandle::from_object_name(namespace, pod)?,
            MeasuredUsage::of_gpu(utilization?, (mebibytes as i64) << 20),
        ))
    };
    Ok(values_by_gpu.into_iter().filter_map(to_usage).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    const POD: &str = "yard-0123456789abcdef0123456789abcdef-1-main-0";

    #[test]
    fn only_the_gpus_of_replicas_that_have_a_valid_utilization_count() {
        let line = |metric: &str, gpu: u8, pod: &str, value: &str| {
            let labels = format!(r#"gpu="{gpu}",modelName="NVIDIA H100 80GB HBM3",namespace="team",pod="{pod}""#);
            format!("DCGM_FI_DEV_{metric}{{{labels}}} {value}\n")
        };
        let page = [
            "# HELP DCGM_FI_DEV_GPU_UTIL GPU utilization (in %).\n# TYPE DCGM_FI_DEV_GPU_UTIL gauge\n".to_owned(),
            line("GPU_UTIL", 0, POD, "87"),
            line("GPU_UTIL", 1, POD, "9223372036854775792"),
            line("GPU_UTIL", 2, "someone-else", "5"),
            line("GPU_UTIL", 3, POD, "NaN"),
            line("FB_USED", 0, POD, "2048"),
            line("FB_USED_PERCENT", 0, POD, "0.1"),
            line("FB_USED", 4, POD, "2048"),
        ];
        let replica = ReplicaHandle::from_object_name("team", POD).unwrap();
        assert_eq!(gpu_usage(&page.concat()).unwrap(), [(replica, MeasuredUsage::of_gpu(87.0, 2 << 30))]);
    }

    #[test]
    fn the_usage_of_a_pod_is_that_of_its_programs_container() {
        let containers = [("log-spool", "1", "1Gi"), ("main", "1499999999n", "2048Ki")]
            .map(|(name, cpu, memory)| serde_json::json!({"name": name, "usage": {"cpu": cpu, "memory": memory}}));
        let list =
            serde_json::json!({"items": [{"metadata": {"name": POD}, "window": "15s", "containers": containers}]});
        let [(_, usage)] = program_usage("team", serde_json::from_value(list).unwrap())[..] else { panic!() };
        assert_eq!((usage.gpus, usage.cpu_millicores, usage.memory_bytes), (0, Some(1500), Some(2 << 20)));
    }
}
