//! This module counts the GPUs that a scheduling cycle leaves free, for the server's metrics.

use std::collections::BTreeMap;

use super::SchedulingCycle;
use crate::domain::base::amount::ANY_GPU_TYPE;

/// The GPUs of one type that no task holds or is promised, on the nodes that take new work.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct FreeGpus {
    /// The GPUs' type, or `any` if their nodes name no type.
    pub gpu_type: String,
    pub free: u64,
    /// The part of `free` that is on nodes whose other GPUs of the type are in use. A replica that needs a whole node
    /// cannot use these GPUs.
    pub fragmented: u64,
}

impl SchedulingCycle<'_> {
    /// Counts the free GPUs of each type that the nodes have. The result is empty if `node_fit` is off.
    pub fn count_free_gpus(&self) -> Vec<FreeGpus> {
        let index = self.node_index;
        if index.is_single_pool() {
            return Vec::new();
        }

        // Each entry has the free and the fragmented GPUs.
        let mut counts = BTreeMap::from_iter(index.types_with_gpus().map(|gpu_type| (gpu_type, (0, 0))));
        if counts.is_empty() {
            counts.insert("", (0, 0));
        }
        for &position in &self.nodes_with_free_gpus {
            let node = &index.nodes()[position];
            if !node.is_schedulable() {
                continue;
            }
            let usable = self.node_usage[position].usable_now();
            let typed_gpus = node.gpus_of_each_type().map(|(gpu_type, gpus)| (gpu_type.as_str(), gpus));
            let untyped_gpus = node.gpu_type.is_none().then_some(("", node.allocatable.gpus));
            for (gpu_type, gpus) in typed_gpus.chain(untyped_gpus) {
                let free_on_node = index.gpus_of_type_in(usable, gpu_type);
                let (free, fragmented) = counts.entry(gpu_type).or_default();
                *free += free_on_node;
                if free_on_node < gpus {
                    *fragmented += free_on_node;
                }
            }
        }

        let describe = |(gpu_type, (free, fragmented)): (&str, _)| {
            let gpu_type = if gpu_type.is_empty() { ANY_GPU_TYPE } else { gpu_type };
            FreeGpus { gpu_type: gpu_type.to_owned(), free, fragmented }
        };
        counts.into_iter().map(describe).collect()
    }
}
