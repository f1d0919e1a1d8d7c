//! Amounts of resources: what a task needs, and what there is.

use std::sync::Arc;

use super::{
    quantity::{format_bytes, format_cores},
    quota::Demand,
};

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

    pub fn times(self, count: u64) -> Option<Self> {
        self.zip(self, |each, _| each.checked_mul(count))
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
    pub(super) fn shortfall(self, available: Self) -> Option<(String, String)> {
        let short = |need, have, words: fn(u64) -> String| (need > have).then(|| (words(need), words(have)));

        short(self.gpus, available.gpus, gpu_words)
            .or(short(self.cpu_millis, available.cpu_millis, |millis| format!("{} CPUs", format_cores(millis))))
            .or(short(self.memory_bytes, available.memory_bytes, |bytes| format!("{} of memory", format_bytes(bytes))))
            .or(short(self.replicas, available.replicas, |count| format!("room for {count} replicas")))
    }
}

pub fn gpu_words(count: u64) -> String {
    if count == 1 { "1 GPU".to_owned() } else { format!("{count} GPUs") }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Node {
    pub name: String,
    /// `None` if the launcher knows no types, so that it passes for any.
    pub gpu_type: Option<String>,
    /// What it has when nothing runs on it.
    pub offer: Amount,
    pub ready: bool,
    pub cordoned: bool,
    /// Where it is best reached from outside the cluster.
    pub address: Option<String>,
}

impl Node {
    pub fn takes_work(&self) -> bool {
        self.ready && !self.cordoned
    }

    /// Every node is of the type `""`.
    pub fn is_of_type(&self, gpu_type: &str) -> bool {
        gpu_type.is_empty() || self.gpu_type.as_ref().is_none_or(|own| own == gpu_type)
    }
}

/// The launcher's machines.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Capacity {
    /// By name.
    nodes: Arc<[Node]>,
    /// One node of each type and size that takes work, and how many such there are. Fewest GPUs first.
    shapes: Vec<(Node, u64)>,
    total: Amount,
}

impl Capacity {
    pub fn of(nodes: impl IntoIterator<Item = Node>) -> Self {
        let mut nodes: Vec<_> = nodes.into_iter().collect();
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        let (mut shapes, mut total) = (Vec::<(Node, u64)>::new(), Amount::default());
        for node in nodes.iter().filter(|node| node.takes_work()) {
            total = total.checked_add(node.offer).unwrap_or(Amount::UNLIMITED);
            match shapes.iter_mut().find(|(like, _)| like.offer == node.offer && like.gpu_type == node.gpu_type) {
                Some((_, count)) => *count += 1,
                None => shapes.push((node.clone(), 1)),
            }
        }
        shapes
            .sort_by_key(|(Node { offer, .. }, _)| (offer.gpus, offer.cpu_millis, offer.memory_bytes, offer.replicas));
        Self { nodes: nodes.into(), shapes, total }
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Of the nodes that take work.
    pub fn total(&self) -> Amount {
        self.total
    }

    pub fn gpus_of_type(&self, gpu_type: &str) -> u64 {
        let shapes = self.shapes.iter().filter(|(node, _)| node.is_of_type(gpu_type));
        shapes.fold(0, |sum, (node, count)| sum.saturating_add(node.offer.gpus.saturating_mul(*count)))
    }

    /// Why `demand` would not fit the nodes of that type even if they were empty, with both numbers.
    pub fn excess(&self, demand: &Demand, gpu_type: &str) -> Option<String> {
        let Some(largest) = demand.largest else { return self.excess_on_a_node("it", demand.need, gpu_type) };
        self.excess_on_a_node("one of its replicas", largest, gpu_type).or_else(|| {
            let (need, have) = demand.need.shortfall(Amount { gpus: self.gpus_of_type(gpu_type), ..self.total })?;
            Some(format!("its replicas need {need}, and all nodes together have {have}"))
        })
    }

    fn excess_on_a_node(&self, who: &str, need: Amount, gpu_type: &str) -> Option<String> {
        let mut offers = self.shapes.iter().filter(|(node, _)| node.is_of_type(gpu_type)).map(|(node, _)| node.offer);
        if offers.clone().any(|offer| offer.checked_sub(need).is_some()) {
            return None;
        }
        let node = if gpu_type.is_empty() { "node".to_owned() } else { format!("node with GPU type {gpu_type}") };
        Some(match offers.next_back().and_then(|largest| need.shortfall(largest)) {
            Some((need, have)) => format!("{who} needs {need}, and the largest {node} has {have}"),
            None => format!("no {node} is ready to take work"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::fixtures::{gpus, node};

    #[test]
    fn a_need_that_only_several_nodes_together_could_meet_is_an_excess() {
        let cordoned = Node { cordoned: true, ..node("d", "a100", 8) };
        let capacity = Capacity::of([node("a", "a100", 4), node("b", "t4", 2), node("c", "a100", 4), cordoned]);
        assert_eq!((capacity.total(), capacity.gpus_of_type("a100")), (gpus(10), 8));
        assert_eq!(capacity.excess(&Demand { need: gpus(4), ..Demand::default() }, ""), None);
        assert_eq!(
            capacity.excess(&Demand { need: gpus(8), ..Demand::default() }, "").unwrap(),
            "it needs 8 GPUs, and the largest node has 4 GPUs"
        );
        assert!(
            capacity
                .excess(&Demand { need: gpus(4), ..Demand::default() }, "t4")
                .unwrap()
                .ends_with("the largest node with GPU type t4 has 2 GPUs")
        );
        let spread = |all, each| {
            capacity.excess(&Demand { need: gpus(all), largest: Some(gpus(each)), ..Demand::default() }, "a100")
        };
        assert_eq!(spread(8, 4), None);
        assert_eq!(spread(9, 3).unwrap(), "its replicas need 9 GPUs, and all nodes together have 8 GPUs");
        assert!(spread(6, 5).unwrap().starts_with("one of its replicas needs 5 GPUs"));
        assert_eq!(
            Capacity::of([]).excess(&Demand { need: gpus(0), ..Demand::default() }, "").unwrap(),
            "no node is ready to take work"
        );
    }
}
