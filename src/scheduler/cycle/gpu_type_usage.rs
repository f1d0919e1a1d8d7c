//! This module sums what tasks hold by GPU type, and says how much of that counts against one GPU limit of a quota.
//!
//! A quota may have a separate GPU limit for each GPU type. A quota key names one such limit: it is the type's name, or
//! the key for any type.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::{
    domain::tenancy::quota::counts_against,
    scheduler::resources::{Resources, StandardResources},
};

/// The resources that some tasks hold, by GPU type.
#[derive(Clone, Default)]
pub struct UsageByGpuType(SmallVec<[(Arc<str>, StandardResources); 2]>);

impl UsageByGpuType {
    /// The resources that are recorded for a GPU type. A new type starts at zero.
    pub fn entry_for_type(&mut self, gpu_type: &str) -> &mut StandardResources {
        let index = self.0.iter().position(|(name, _)| **name == *gpu_type).unwrap_or_else(|| {
            self.0.push((gpu_type.into(), StandardResources::default()));
            self.0.len() - 1
        });
        &mut self.0[index].1
    }

    /// The part of these resources that counts against the quota with this key.
    pub fn counted_against_quota(&self, quota_key: &str) -> Resources {
        let parts = self.0.iter().map(|(gpu_type, used)| part_counted_against_quota(quota_key, gpu_type, *used));
        parts.sum::<StandardResources>().into()
    }

    pub fn total_gpus(&self) -> i64 {
        self.0.iter().map(|(_, resources)| resources.gpus()).sum()
    }
}

/// The part of `resources` that counts against the quota with this key. GPUs of another type do not count.
pub fn part_counted_against_quota<const EXTENDED: usize>(
    quota_key: &str,
    gpu_type: &str,
    resources: Resources<EXTENDED>,
) -> Resources<EXTENDED> {
    if counts_against(quota_key, gpu_type) { resources } else { resources.without_gpus() }
}
