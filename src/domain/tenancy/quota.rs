//! Defines a virtual cluster's quota, which limits the resources that its tasks may hold together, and says how much of
//! the quota a task uses.
//!
//! A GPU quota is either one count for any type (`any: 8`) or a count for each type (`a100: 4, t4: 2`). A virtual
//! cluster may also have a per-user GPU quota. Preemptible tasks count against neither quota, and have a separate cap.

use std::collections::BTreeMap;

use crate::{
    domain::{
        Result,
        base::{
            amount,
            amount::{ResourceAmount, format_gpus},
            error::{AtField, require},
            id::VcId,
            quantity,
        },
        excerpt,
        lifecycle::Approval,
        spec::{ParsedSpec, check_count, check_gpu_type},
        summarize_names,
    },
    proto,
};

/// The resources that a task asks for or holds, with the facts that decide which quota they count against.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct TaskDemand {
    pub vc: VcId,
    /// The resources of all the task's replicas together.
    pub requested: ResourceAmount,
    /// The type of GPU, or `""` if any type will do.
    pub gpu_type: String,
    pub is_preemptible: bool,
}

impl ParsedSpec {
    /// Returns what a task with this spec asks of the quota of the virtual cluster `vc`.
    pub fn demand(&self, vc: VcId) -> TaskDemand {
        TaskDemand {
            vc,
            requested: self.requested(),
            gpu_type: self.replicas().gpu_type().to_owned(),
            is_preemptible: self.message().preemptible(),
        }
    }
}

/// How many of a task's `gpus` count towards its owner's per-user quota: all of them, or none if the task is
/// preemptible.
pub fn gpus_charged_to_owner(gpus: u64, is_preemptible: bool) -> u64 {
    if is_preemptible { 0 } else { gpus }
}

impl TaskDemand {
    /// The GPUs that count towards the owner's per-user quota. A preemptible task has none.
    pub fn charged_gpus(&self) -> u64 {
        gpus_charged_to_owner(self.requested.gpus, self.is_preemptible)
    }
}

/// The sum of the GPUs of several tasks, by type.
#[derive(Debug, Clone, Default)]
pub struct GpusByType {
    pub gpus: BTreeMap<String, u64>,
}

impl GpusByType {
    pub fn add(&mut self, demand: &TaskDemand) {
        let gpus = self.gpus.entry(demand.gpu_type.clone()).or_default();
        *gpus = gpus.saturating_add(demand.requested.gpus);
    }

    /// How many of the GPUs count against the quota's entry `key`, which is a GPU type or [`amount::ANY_GPU_TYPE`].
    pub fn counted_against(&self, key: &str) -> u64 {
        self.gpus
            .iter()
            .filter(|(gpu_type, _)| counts_against(key, gpu_type))
            .fold(0, |sum, (_, gpus)| sum.saturating_add(*gpus))
    }
}

/// Whether GPUs of this type count against the quota's entry `key`, which is a GPU type or `any`. GPUs of an unknown
/// type could be of any type, so they count against every key.
pub fn counts_against(key: &str, gpu_type: &str) -> bool {
    key == amount::ANY_GPU_TYPE || key == gpu_type || gpu_type.is_empty()
}

/// A virtual cluster's `Quota`, parsed and validated.
#[derive(Debug, Clone, PartialEq)]
pub struct VcQuota {
    /// The GPUs for each type, or a single count under [`amount::ANY_GPU_TYPE`]. Empty if GPUs are not limited.
    pub gpus: BTreeMap<String, u64>,
    /// Whether `gpus` has a count for each type. This field and `total_gpus` are derived from `gpus`, and are cached
    /// because every scheduling decision reads them.
    is_by_type: bool,
    total_gpus: u64,
    /// The limits on CPU and memory. The other resources in this amount are unlimited.
    cpu_and_memory: ResourceAmount,
    /// How many GPUs one user's tasks may have queued or running before the next task needs an approval.
    pub gpus_per_user: Option<u64>,
    /// The cap on the GPUs of all preemptible tasks together.
    preemptible_gpus: Option<u64>,
}

impl VcQuota {
    pub fn parse(quota: &proto::Quota) -> Result<Self> {
        let mut gpus = BTreeMap::new();
        for (key, count) in &quota.gpus {
            let count = check_gpu_type(key).and_then(|()| check_count(*count, i32::MAX));
            gpus.insert(key.clone(), count.at_field(format_args!("gpus.{}", excerpt(key, 60)))?);
        }
        let has_any_type = gpus.contains_key(amount::ANY_GPU_TYPE);
        require(gpus.len() < 2 || !has_any_type, || "give one count for any type, or one for each type".into())
            .at_field("gpus")?;

        let cpu_and_memory = ResourceAmount {
            cpu_millis: quota.cpu.as_deref().map_or(Ok(u64::MAX), quantity::parse_cpu_millis).at_field("cpu")?,
            memory_bytes: quota.memory.as_deref().map_or(Ok(u64::MAX), quantity::parse_bytes).at_field("memory")?,
            ..ResourceAmount::UNLIMITED
        };
        let parse_count = |count: Option<i32>| count.map(|count| check_count(count, i32::MAX)).transpose();
        let gpus_per_user = parse_count(quota.gpus_per_user).at_field("gpus_per_user")?;
        let preemptible_gpus = parse_count(quota.preemptible_gpus).at_field("preemptible_gpus")?;

        let is_by_type = !gpus.is_empty() && !has_any_type;
        let total_gpus = gpus.values().sum();
        Ok(Self { gpus, is_by_type, total_gpus, cpu_and_memory, gpus_per_user, preemptible_gpus })
    }

    /// Whether the quota has a separate count for each type of GPU.
    pub fn is_by_type(&self) -> bool {
        self.is_by_type
    }

    /// Whether the quota sets no limit on what the virtual cluster's tasks hold together.
    pub fn is_unlimited(&self) -> bool {
        self.gpus.is_empty() && self.cpu_and_memory == ResourceAmount::UNLIMITED && self.preemptible_gpus.is_none()
    }

    /// The number of GPUs that the quota promises, summed over all types.
    pub fn total_gpus(&self) -> u64 {
        self.total_gpus
    }

    /// The number of promised GPUs that a task which asks for this type could use.
    pub fn gpus_of_type(&self, gpu_type: &str) -> u64 {
        if self.is_by_type { self.gpus.get(gpu_type).copied().unwrap_or(0) } else { self.total_gpus }
    }

    /// The entry of the quota that a task with this type of GPU counts against: the type itself, or `any`. The cap for
    /// preemptible tasks is never by type.
    pub fn quota_key<'a>(&self, is_preemptible: bool, gpu_type: &'a str) -> &'a str {
        if self.is_by_type() && !is_preemptible { gpu_type } else { amount::ANY_GPU_TYPE }
    }

    /// The limit that applies to a task with this type of GPU: the cap for a preemptible task, and otherwise the quota.
    pub fn limit(&self, is_preemptible: bool, gpu_type: &str) -> ResourceAmount {
        if is_preemptible {
            return ResourceAmount { gpus: self.preemptible_gpus.unwrap_or(u64::MAX), ..ResourceAmount::UNLIMITED };
        }
        ResourceAmount {
            gpus: if self.gpus.is_empty() { u64::MAX } else { self.gpus_of_type(gpu_type) },
            ..self.cpu_and_memory
        }
    }

    /// Explains why a task would exceed its limit even if nothing else ran, giving the requested amount and the limit.
    /// `None` if the task fits.
    pub fn describe_excess(&self, demand: &TaskDemand) -> Option<String> {
        // A task that takes any type of GPU is compared with the type that has the largest quota.
        let largest_type = self.gpus.iter().max_by_key(|(_, gpus)| **gpus).map_or("", |(key, _)| key);
        let gpu_type = if demand.gpu_type.is_empty() { largest_type } else { &demand.gpu_type };
        let limit = self.limit(demand.is_preemptible, gpu_type);
        let (needed, available) = demand.requested.describe_shortfall(limit)?;

        let exceeds_quota_of_type = self.quota_key(demand.is_preemptible, gpu_type) != amount::ANY_GPU_TYPE
            && demand.requested.gpus > limit.gpus;
        let of_type = if !exceeds_quota_of_type {
            String::new()
        } else if self.gpus.contains_key(gpu_type) {
            format!(" of type {gpu_type}")
        } else {
            format!(" of type {gpu_type} (its types: {})", summarize_names(self.gpus.keys()))
        };
        Some(format!(
            "it needs {needed}, and its virtual cluster's {} is {available}{of_type}",
            limit_name(demand.is_preemptible)
        ))
    }

    /// Decides whether a task needs an approval because it would take its owner past the per-user quota.
    ///
    /// `requested_gpus` are the GPUs that the task would add to the owner's use, and `owners_gpus` are the GPUs of the
    /// owner's approved tasks. Neither number includes preemptible tasks.
    pub fn decide_approval(&self, owner: &str, owners_gpus: u64, requested_gpus: u64) -> Approval {
        let Some(limit) = self.gpus_per_user else { return Approval::Given };
        if requested_gpus == 0 || owners_gpus.saturating_add(requested_gpus) <= limit {
            return Approval::Given;
        }

        let until = if requested_gpus <= limit { "until enough of those tasks end, or " } else { "" };
        Approval::Needed(format!(
            "The task needs {}, and the other tasks of {owner} take {owners_gpus} of the {limit} allowed per user. \
             The task waits {until}for an admin's approval.",
            format_gpus(requested_gpus)
        ))
    }
}

/// What messages call the limit that [`VcQuota::limit`] returns.
pub fn limit_name(is_preemptible: bool) -> &'static str {
    if is_preemptible { "cap for preemptible tasks" } else { "quota" }
}
