//! These Prometheus gauges are read from the store at each scrape, so every server reports the same values.

use prometheus_client::{
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};

use super::Controller;
use crate::{domain::Result, metrics::MetricLabels, proto::TaskState};

impl Controller {
    /// Registers each virtual cluster's current queue depth, held GPUs and GPU quota.
    pub async fn add_gauges(&self, registry: &mut Registry) -> Result<()> {
        let queue_depth = Family::<MetricLabels, Gauge>::default();
        let gpus_held = Family::<MetricLabels, Gauge>::default();
        let gpus_quota = Family::<MetricLabels, Gauge>::default();
        let directory = self.store.directory().await?;
        let live_tasks = self.store.live_task_gpus().await?;

        for vc in directory.all_vcs() {
            let labels = |name, value: &str| vec![("virtual_cluster", vc.name().to_owned()), (name, value.to_owned())];
            for (state_name, state) in [("queued", TaskState::Queued), ("unapproved", TaskState::Unapproved)] {
                let count = self.store.count_tasks_in_state(vc.id(), state).await?;
                queue_depth.get_or_create(&labels("state", state_name)).set(count as i64);
            }
            for preemptible in [false, true] {
                let tasks = live_tasks.iter().filter(|task| task.vc == vc.id() && task.preemptible == preemptible);
                let gpus = tasks.map(|task| task.gpus).sum();
                gpus_held.get_or_create(&labels("preemptible", &preemptible.to_string())).set(gpus);
            }
            for (gpu_type, gpus) in vc.message().quota.iter().flat_map(|quota| &quota.gpus) {
                gpus_quota.get_or_create(&labels("gpu_type", gpu_type)).set((*gpus).into());
            }
        }

        registry.register("queue_depth", "Tasks that wait", queue_depth);
        registry.register("gpus_held", "GPUs of live tasks", gpus_held);
        registry.register("gpus_quota", "GPUs that a virtual cluster is promised", gpus_quota);
        Ok(())
    }
}
