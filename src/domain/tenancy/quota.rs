//! What a virtual cluster's tasks may hold together, and what they hold.

use std::collections::BTreeMap;

use super::vc::VcId;
use crate::{
    domain::{
        Result,
        base::{
            amount::{ResourceAmount, format_gpus},
            error::{AtField, require},
            quantity,
        },
        excerpt,
        lifecycle::Approval,
        spec::{check_count, check_gpu_type},
        summarize_names,
    },
    proto,
};

/// The key of a GPU quota that is not by type.
pub const ANY_GPU_TYPE: &str = "any";

/// What a task asks of the cluster, or holds of it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct TaskDemand {
    pub vc: VcId,
    /// Of all its replicas.
    pub requested: ResourceAmount,
    /// Empty if any will do.
    pub gpu_type: String,
    pub is_preemptible: bool,
}

/// The GPUs of a task that count towards its owner's quota.
pub fn gpus_charged_to_owner(gpus: u64, preemptible: bool) -> u64 {
    if preemptible { 0 } else { gpus }
}

impl TaskDemand {
    pub fn charged_gpus(&self) -> u64 {
        gpus_charged_to_owner(self.requested.gpus, self.is_preemptible)
    }
}

/// The GPUs of some demands, by type.
#[derive(Debug, Clone, Default)]
pub struct GpusByType {
    pub gpus: BTreeMap<String, u64>,
}

impl GpusByType {
    pub fn add(&mut self, demand: &TaskDemand) {
        let gpus = self.gpus.entry(demand.gpu_type.clone()).or_default();
        *gpus = gpus.saturating_add(demand.requested.gpus);
    }

    /// Against the quota with this key.
    pub fn counted_against(&self, key: &str) -> u64 {
        self.gpus
            .iter()
            .filter(|(held, _)| counts_against(key, held))
            .fold(0, |sum, (_, gpus)| sum.saturating_add(*gpus))
    }
}

/// Whether GPUs of the type `held` count against the quota with this key. Those of no known type could be of any.
pub fn counts_against(key: &str, held: &str) -> bool {
    key == ANY_GPU_TYPE || key == held || held.is_empty()
}

#[derive(Debug, Clone, PartialEq)]
pub struct VcQuota {
    /// By type, or under `ANY_GPU` alone. Empty for no limit.
    pub gpus: BTreeMap<String, u64>,
    /// These two follow from `gpus`, and every decision reads them.
    is_by_type: bool,
    total_gpus: u64,
    /// CPU and memory.
    cpu_and_memory: ResourceAmount,
    pub gpus_per_user: Option<u64>,
    preemptible_gpus: Option<u64>,
}

impl VcQuota {
    pub fn parse(quota: &proto::Quota) -> Result<Self> {
        let entry = |(key, count): (&String, &i32)| {
            let count = check_gpu_type(key).and_then(|()| check_count(*count, i32::MAX));
            Ok((key.clone(), count.at_field(format_args!("gpus.{}", excerpt(key, 60)))?))
        };
        let gpus: BTreeMap<_, _> = quota.gpus.iter().map(entry).collect::<Result<_>>()?;
        require(gpus.len() < 2 || !gpus.contains_key(ANY_GPU_TYPE), || {
            "give one count for any type, or one for each".into()
        })
        .at_field("gpus")?;
        let others = ResourceAmount {
            cpu_millis: quota.cpu.as_deref().map_or(Ok(u64::MAX), quantity::parse_cpu_millis).at_field("cpu")?,
            memory_bytes: quota.memory.as_deref().map_or(Ok(u64::MAX), quantity::parse_bytes).at_field("memory")?,
            ..ResourceAmount::UNLIMITED
        };
        let count = |count: Option<i32>| count.map(|count| check_count(count, i32::MAX)).transpose();
        let gpus_per_user = count(quota.gpus_per_user).at_field("gpus_per_user")?;
        let (is_by_type, promised) = (!gpus.is_empty() && !gpus.contains_key(ANY_GPU_TYPE), gpus.values().sum());
        Ok(Self {
            gpus,
            is_by_type,
            total_gpus: promised,
            cpu_and_memory: others,
            gpus_per_user,
            preemptible_gpus: count(quota.preemptible_gpus).at_field("preemptible_gpus")?,
        })
    }

    pub fn is_by_type(&self) -> bool {
        self.is_by_type
    }

    /// Whether it sets no limit on what the virtual cluster's tasks hold together.
    pub fn is_unlimited(&self) -> bool {
        self.gpus.is_empty() && self.cpu_and_memory == ResourceAmount::UNLIMITED && self.preemptible_gpus.is_none()
    }

    /// All the GPUs that it promises, of any type.
    pub fn total_gpus(&self) -> u64 {
        self.total_gpus
    }

    /// Those that a task of this type could have.
    pub fn gpus_of_type(&self, gpu_type: &str) -> u64 {
        if self.is_by_type { self.gpus.get(gpu_type).copied().unwrap_or(0) } else { self.total_gpus }
    }

    /// The key that tasks of this type count against.
    pub fn quota_key<'a>(&self, preemptible: bool, gpu_type: &'a str) -> &'a str {
        if self.is_by_type() && !preemptible { gpu_type } else { ANY_GPU_TYPE }
    }

    /// What the preemptible tasks, or the others, may hold together, as a task of this type sees it.
    pub fn limit(&self, preemptible: bool, gpu_type: &str) -> ResourceAmount {
        if preemptible {
            return ResourceAmount { gpus: self.preemptible_gpus.unwrap_or(u64::MAX), ..ResourceAmount::UNLIMITED };
        }
        ResourceAmount {
            gpus: if self.gpus.is_empty() { u64::MAX } else { self.gpus_of_type(gpu_type) },
            ..self.cpu_and_memory
        }
    }

    /// Why the task would not fit even if nothing else ran, with both numbers.
    pub fn describe_excess(&self, demand: &TaskDemand) -> Option<String> {
        let roomiest = self.gpus.iter().max_by_key(|(_, gpus)| **gpus).map_or("", |(key, _)| key);
        let gpu_type = if demand.gpu_type.is_empty() { roomiest } else { &demand.gpu_type };
        let limit = self.limit(demand.is_preemptible, gpu_type);
        let (need, have) = demand.requested.describe_shortfall(limit)?;
        let is_of_type =
            self.quota_key(demand.is_preemptible, gpu_type) != ANY_GPU_TYPE && demand.requested.gpus > limit.gpus;
        let of_type = match (is_of_type, self.gpus.contains_key(gpu_type)) {
            (false, _) => String::new(),
            (true, true) => format!(" of type {gpu_type}"),
            (true, false) => format!(" of type {gpu_type} (its types: {})", summarize_names(self.gpus.keys())),
        };
        Some(format!(
            "it needs {need}, and its virtual cluster's {} is {have}{of_type}",
            limit_name(demand.is_preemptible)
        ))
    }

    /// For a task that is charged `asked` GPUs, when its owner's approved tasks have `charged`.
    pub fn decide_approval(&self, owner: &str, charged: u64, asked: u64) -> Approval {
        let is_passed = |most: &u64| asked > 0 && charged.saturating_add(asked) > *most;
        let Some(most) = self.gpus_per_user.filter(is_passed) else { return Approval::Given };
        let until = if asked <= most { "until that drops, or " } else { "" };
        Approval::Needed(format!(
            "It needs {}; {owner} had {charged} queued or running, of a per-user quota of {most}. \
             It waits {until}for an admin's approval.",
            format_gpus(asked)
        ))
    }
}

pub fn limit_name(preemptible: bool) -> &'static str {
    if preemptible { "cap for preemptible tasks" } else { "quota" }
}
