//! The metrics that are read off the store when they are asked for. Every server gives the same.

use prometheus_client::{
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};

use super::Controller;
use crate::{domain::Result, metrics::MetricLabels, proto::TaskState};

impl Controller {
    pub async fn add_gauges(&self, registry: &mut Registry) -> Result<()> {
        let [depths, held, quotas] = <[Family<MetricLabels, Gauge>; 3]>::default();
        let (directory, holdings) = (self.store.directory().await?, self.store.live_task_gpus().await?);
        for vc in directory.all_vcs() {
            let labels = |name, value: &str| vec![("virtual_cluster", vc.name().to_owned()), (name, value.to_owned())];
            for (word, state) in [("queued", TaskState::Queued), ("unapproved", TaskState::Unapproved)] {
                let count = self.store.count_tasks_in_state(vc.id(), state).await?;
                depths.get_or_create(&labels("state", word)).set(count as i64);
            }
            for preemptible in [false, true] {
                let theirs = holdings.iter().filter(|it| it.vc == vc.id() && it.preemptible == preemptible);
                held.get_or_create(&labels("preemptible", &preemptible.to_string()))
                    .set(theirs.map(|it| it.gpus).sum());
            }
            for (gpu_type, gpus) in vc.message().quota.iter().flat_map(|quota| &quota.gpus) {
                quotas.get_or_create(&labels("gpu_type", gpu_type)).set((*gpus).into());
            }
        }
        registry.register("queue_depth", "Tasks that wait", depths);
        registry.register("gpus_held", "GPUs of live tasks", held);
        registry.register("gpus_quota", "GPUs that a virtual cluster is promised", quotas);
        Ok(())
    }
}
