//! Amounts of resources: what a task needs, and what there is.

use super::quantity::{format_bytes, format_cores};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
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

    /// `None` if any part of `other` does not fit.
    pub fn checked_sub(self, other: Self) -> Option<Self> {
        self.zip(other, u64::checked_sub)
    }

    /// A cluster can shrink below what is in use; then nothing of that resource is left.
    pub fn left_after(self, used: Self) -> Self {
        self.zip(used, |have, used| Some(have.saturating_sub(used))).unwrap_or_default()
    }

    /// The first part of `self` that `available` cannot cover, as "needed" and "available" in words.
    fn shortfall(self, available: Self) -> Option<(String, String)> {
        let short = |need, have, words: fn(u64) -> String| (need > have).then(|| (words(need), words(have)));
        let gpus = |count| if count == 1 { "1 GPU".to_owned() } else { format!("{count} GPUs") };
        short(self.gpus, available.gpus, gpus)
            .or(short(self.cpu_millis, available.cpu_millis, |millis| format!("{} CPUs", format_cores(millis))))
            .or(short(self.memory_bytes, available.memory_bytes, |bytes| format!("{} of memory", format_bytes(bytes))))
            .or(short(self.replicas, available.replicas, |count| format!("room for {count} replicas")))
    }
}

/// What the launcher's machines offer when nothing runs on them.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Capacity {
    total: Amount,
    /// The distinct sizes of node, fewest GPUs first.
    shapes: Vec<Amount>,
}

impl Capacity {
    pub fn of(nodes: impl IntoIterator<Item = Amount>) -> Self {
        let mut capacity = Self::default();
        for node in nodes {
            capacity.total = capacity.total.checked_add(node).unwrap_or(Amount::UNLIMITED);
            if !capacity.shapes.contains(&node) {
                capacity.shapes.push(node);
            }
        }
        capacity.shapes.sort_by_key(|node| (node.gpus, node.cpu_millis, node.memory_bytes, node.replicas));
        capacity
    }

    pub fn total(&self) -> Amount {
        self.total
    }

    /// Why `need` fits no node even when that is empty, with both numbers. `None` if it fits one.
    pub fn excess(&self, need: Amount) -> Option<String> {
        if self.shapes.iter().any(|node| node.checked_sub(need).is_some()) {
            return None;
        }
        Some(match self.shapes.last().and_then(|largest| need.shortfall(*largest)) {
            Some((need, have)) => format!("it needs {need}, and the largest node has {have}"),
            None => "no node is ready to take work".to_owned(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_need_that_only_several_nodes_together_could_meet_is_an_excess() {
        let gpus = |gpus| Amount { gpus, ..Amount::default() };
        let capacity = Capacity::of([gpus(4), gpus(2), gpus(4)]);
        assert_eq!(capacity.total(), gpus(10));
        assert_eq!(capacity.excess(gpus(4)), None);
        assert_eq!(capacity.excess(gpus(8)).unwrap(), "it needs 8 GPUs, and the largest node has 4 GPUs");
        assert_eq!(Capacity::of([]).excess(gpus(0)).unwrap(), "no node is ready to take work");
    }
}
