//! These Prometheus gauges are worked out at each scrape. Most are read from the store, so every server reports the
//! same values.

use super::Controller;
use crate::{
    clock,
    domain::{Result, base::time},
    metrics::{METRICS, MetricRegistry},
    proto::TaskState,
};

impl Controller {
    /// Adds the gauges of free GPUs, which only the leader knows.
    pub fn add_scheduler_gauges(&self, registry: &MetricRegistry) {
        if METRICS.is_leader.get() == 0 {
            return;
        }
        let free = registry.add_gauges("gpus_free", "Unused GPUs on nodes that take work", &["gpu_type"]);
        let fragmented = registry.add_gauges("gpus_fragmented", "Free GPUs on partly used nodes", &["gpu_type"]);
        for gpus in self.free_gpus.lock().iter() {
            free.with_label_values(&[&gpus.gpu_type]).set(gpus.free as f64);
            fragmented.with_label_values(&[&gpus.gpu_type]).set(gpus.fragmented as f64);
        }
    }

    /// Adds the gauges of the virtual clusters' waiting tasks, GPUs and quotas, and of the database's size. After an
    /// error it has added none.
    pub async fn add_store_gauges(&self, registry: &MetricRegistry) -> Result<()> {
        let directory = self.store.directory().await?;
        let live_tasks = self.store.live_task_gpus().await?;
        let waiting_groups = self.store.waiting_task_groups().await?;
        let database_bytes = self.store.database_size().await?;
        registry.add_gauge("database_size_bytes", "The size of the database, with the logs").set(database_bytes as f64);

        let by_vc = |name, help, label| registry.add_gauges(name, help, &["virtual_cluster", label]);
        let queue_depth = by_vc("queue_depth", "Tasks that wait, by state", "state");
        let waiting_tasks = by_vc("waiting_tasks", "Tasks that wait, by reason", "reason");
        let longest_wait = by_vc("longest_wait_seconds", "The oldest waiting task's age, less its run time", "reason");
        let gpus_held = by_vc("gpus_held", "GPUs of live tasks", "preemptible");
        let gpus_quota = by_vc("gpus_quota", "GPUs that a virtual cluster is promised", "gpu_type");

        for vc in directory.all_vcs() {
            // `with_label_values` creates each series with the value 0, so that idle virtual clusters appear too.
            METRICS.preemptions.with_label_values(&[vc.name()]);
            for state in ["queued", "unapproved"] {
                queue_depth.with_label_values(&[vc.name(), state]);
            }
            for preemptible in ["false", "true"] {
                gpus_held.with_label_values(&[vc.name(), preemptible]);
            }
            for (gpu_type, gpus) in vc.message().quota.iter().flat_map(|quota| &quota.gpus) {
                gpus_quota.with_label_values(&[vc.name(), gpu_type]).set((*gpus).into());
            }
        }

        for task in live_tasks {
            let Some(vc) = directory.vc_by_id(task.vc).map(|vc| vc.name()) else { continue };
            gpus_held.with_label_values(&[vc, &task.preemptible.to_string()]).add(task.gpus as f64);
        }
        for group in waiting_groups {
            let Some(vc) = directory.vc_by_id(group.vc).map(|vc| vc.name()) else { continue };
            let state = if group.state == TaskState::Queued { "queued" } else { "unapproved" };
            queue_depth.with_label_values(&[vc, state]).add(group.count as f64);

            let labels = [vc, group.reason.as_str()];
            waiting_tasks.with_label_values(&labels).add(group.count as f64);
            let wait = longest_wait.with_label_values(&labels);
            wait.set(wait.get().max(time::duration_until(clock::now(), group.waiting_since).as_secs_f64()));
        }
        Ok(())
    }
}
