//! Amounts of resources.

use super::quantity::{format_bytes, format_cores};
use crate::proto::ResourceKind;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Amount {
    pub gpus: u64,
    pub cpu_millis: u64,
    pub memory_bytes: u64,
    /// Pods or processes.
    pub replicas: u64,
}

impl Amount {
    pub const UNLIMITED: Self =
        Self { gpus: u64::MAX, cpu_millis: u64::MAX, memory_bytes: u64::MAX, replicas: u64::MAX };

    fn zip(self, other: Self, combine: impl Fn(u64, u64) -> Option<u64>) -> Option<Self> {
        Some(Self {
            gpus: combine(self.gpus, other.gpus)?,
            cpu_millis: combine(self.cpu_millis, other.cpu_millis)?,
            memory_bytes: combine(self.memory_bytes, other.memory_bytes)?,
            replicas: combine(self.replicas, other.replicas)?,
        })
    }

    pub fn checked_add(self, other: Self) -> Option<Self> {
        self.zip(other, u64::checked_add)
    }

    pub fn times(self, count: u64) -> Option<Self> {
        self.zip(self, |each, _| each.checked_mul(count))
    }

    /// `None` if any part of `other` does not fit.
    pub fn checked_sub(self, other: Self) -> Option<Self> {
        self.zip(other, u64::checked_sub)
    }

    pub fn saturating_add(self, other: Self) -> Self {
        self.zip(other, |one, other| Some(one.saturating_add(other))).unwrap_or_default()
    }

    pub fn max(self, other: Self) -> Self {
        self.zip(other, |one, other| Some(one.max(other))).unwrap_or_default()
    }

    pub fn of(self, resource: Resource) -> u64 {
        match resource {
            Resource::Gpus => self.gpus,
            Resource::Cpu => self.cpu_millis,
            Resource::Memory => self.memory_bytes,
            Resource::Replicas => self.replicas,
        }
    }

    /// The first part of `self` that `available` cannot cover.
    pub fn lacks(self, available: Self) -> Option<Resource> {
        Resource::ALL.into_iter().find(|resource| self.of(*resource) > available.of(*resource))
    }

    /// That part, as "needed" and "available" in words.
    pub fn shortfall(self, available: Self) -> Option<(String, String)> {
        self.lacks(available)
            .map(|resource| (resource.words(self.of(resource)), resource.words(available.of(resource))))
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Resource {
    Gpus,
    Cpu,
    Memory,
    Replicas,
}

impl Resource {
    pub const ALL: [Self; 4] = [Self::Gpus, Self::Cpu, Self::Memory, Self::Replicas];

    pub fn kind(self) -> ResourceKind {
        match self {
            Self::Gpus => ResourceKind::Gpus,
            Self::Cpu => ResourceKind::CpuMillicores,
            Self::Memory => ResourceKind::MemoryBytes,
            Self::Replicas => ResourceKind::Replicas,
        }
    }

    pub fn number(self, count: u64) -> String {
        match self {
            Self::Cpu => format_cores(count),
            Self::Memory => format_bytes(count),
            Self::Gpus | Self::Replicas => count.to_string(),
        }
    }

    pub fn words(self, count: u64) -> String {
        match self {
            Self::Gpus => gpu_words(count),
            Self::Cpu if count == 1000 => "1 CPU".to_owned(),
            Self::Cpu => format!("{} CPUs", format_cores(count)),
            Self::Memory => format!("{} of memory", format_bytes(count)),
            Self::Replicas => format!("room for {}", counted(count, "replica")),
        }
    }
}

/// `1 node`, `2 nodes`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn gpu_words(count: u64) -> String {
    counted(count, "GPU")
}
