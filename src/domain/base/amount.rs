//! This module adds, compares and describes amounts of GPUs, CPU, memory and replicas.

use super::quantity::{format_bytes, format_cores};
use crate::proto::ResourceKind;

/// The word for any type of GPU. A GPU quota that is not divided by type is listed under this key.
pub const ANY_GPU_TYPE: &str = "any";

/// An amount of each resource that the scheduler counts: what a task requests, a node offers or a quota allows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct ResourceAmount {
    pub gpus: u64,
    pub cpu_millis: u64,
    pub memory_bytes: u64,
    /// The number of pods, or the number of processes if tasks run on the server's own machine.
    pub replicas: u64,
}

impl ResourceAmount {
    pub const UNLIMITED: Self =
        Self { gpus: u64::MAX, cpu_millis: u64::MAX, memory_bytes: u64::MAX, replicas: u64::MAX };

    /// Applies `combine` to each resource of the two amounts. Returns `None` if `combine` returns `None` for
    /// any resource.
    fn combine_with(self, other: Self, combine: impl Fn(u64, u64) -> Option<u64>) -> Option<Self> {
        Some(Self {
            gpus: combine(self.gpus, other.gpus)?,
            cpu_millis: combine(self.cpu_millis, other.cpu_millis)?,
            memory_bytes: combine(self.memory_bytes, other.memory_bytes)?,
            replicas: combine(self.replicas, other.replicas)?,
        })
    }

    pub fn checked_add(self, other: Self) -> Option<Self> {
        self.combine_with(other, u64::checked_add)
    }

    pub fn checked_mul(self, count: u64) -> Option<Self> {
        self.combine_with(self, |amount, _| amount.checked_mul(count))
    }

    /// Subtracts `other`. Returns `None` if `other` has more of any resource than `self`.
    pub fn checked_sub(self, other: Self) -> Option<Self> {
        self.combine_with(other, u64::checked_sub)
    }

    pub fn saturating_add(self, other: Self) -> Self {
        self.combine_with(other, |left, right| Some(left.saturating_add(right))).unwrap_or_default()
    }

    /// Returns the larger amount of each resource.
    pub fn max(self, other: Self) -> Self {
        self.combine_with(other, |left, right| Some(left.max(right))).unwrap_or_default()
    }

    pub fn get(self, resource: ResourceDimension) -> u64 {
        match resource {
            ResourceDimension::Gpus => self.gpus,
            ResourceDimension::Cpu => self.cpu_millis,
            ResourceDimension::Memory => self.memory_bytes,
            ResourceDimension::Replicas => self.replicas,
        }
    }

    /// Returns the first resource of which `self` needs more than is `available`.
    pub fn first_lacking_resource(self, available: Self) -> Option<ResourceDimension> {
        ResourceDimension::ALL.into_iter().find(|resource| self.get(*resource) > available.get(*resource))
    }

    /// Describes the first lacking resource as the amounts needed and available, such as `("4 GPUs", "2 GPUs")`.
    pub fn describe_shortfall(self, available: Self) -> Option<(String, String)> {
        self.first_lacking_resource(available).map(|resource| {
            (resource.format_with_unit(self.get(resource)), resource.format_with_unit(available.get(resource)))
        })
    }
}

/// One of the resources in a [`ResourceAmount`].
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ResourceDimension {
    Gpus,
    Cpu,
    Memory,
    Replicas,
}

impl ResourceDimension {
    pub const ALL: [Self; 4] = [Self::Gpus, Self::Cpu, Self::Memory, Self::Replicas];

    pub fn to_proto(self) -> ResourceKind {
        match self {
            Self::Gpus => ResourceKind::Gpus,
            Self::Cpu => ResourceKind::CpuMillicores,
            Self::Memory => ResourceKind::MemoryBytes,
            Self::Replicas => ResourceKind::Replicas,
        }
    }

    /// Formats an amount of this resource without naming the resource, such as `0.5` or `16Gi`.
    pub fn format_number(self, count: u64) -> String {
        match self {
            Self::Cpu => format_cores(count),
            Self::Memory => format_bytes(count),
            Self::Gpus | Self::Replicas => count.to_string(),
        }
    }

    /// Formats an amount of this resource for a sentence, such as `2 GPUs` or `16Gi of memory`.
    pub fn format_with_unit(self, count: u64) -> String {
        match self {
            Self::Gpus => format_gpus(count),
            Self::Cpu if count == 1000 => "1 CPU".to_owned(),
            Self::Cpu => format!("{} CPUs", format_cores(count)),
            Self::Memory => format!("{} of memory", format_bytes(count)),
            Self::Replicas => format!("room for {}", format_count(count, "replica")),
        }
    }
}

/// Formats a count with its noun in the singular or plural: `1 node`, `2 nodes`.
pub fn format_count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn format_gpus(count: u64) -> String {
    format_count(count, "GPU")
}
