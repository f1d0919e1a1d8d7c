//! The release index keeps the nodes in the order in which their GPUs come free, so that planning a reservation reads
//! only the few nodes that come free first.
//!
//! The index knows nothing of any waiting task. It gives a lower bound on each node's `NodeWaitRank`, from the number
//! of GPUs that a replica needs. A search visits the nodes in the order of those bounds, and works out each node's real
//! rank. It stops once the next bound is worse than the nodes that it has found.
//!
//! For example, a replica needs 4 GPUs and 32 CPUs. Node A has 4 GPUs free at 12:00, B at 12:30 and C at 14:00. The
//! search finds that A has enough CPUs only at 13:00, and that B has enough at 12:30. It never reads C.

use std::{cmp::Reverse, collections::BTreeSet};

use super::forecast::ResourceForecast;
use crate::scheduler::{Millis, indexes::NodePosition, resources::Resources};

/// How long a replica would wait for a node. The smaller rank is the better node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum NodeWaitRank {
    /// Run-time limits say when the node has room. `free_gpus` counts the GPUs that are free now.
    KnownTime { time: Millis, free_gpus: i64 },
    /// The node has room only once tasks without a `max_run_time` end.
    OpenEnded {
        /// Whether a notebook, a shell or a TensorBoard must end, which may never happen.
        waits_for_interactive_tasks: bool,
        /// The GPUs and the CPU that the node will still lack once all its run-time limits have passed.
        lacking_gpus: i64,
        lacking_cpu_millis: i64,
    },
}

/// The index keeps one sorted set of nodes for each number of GPUs up to this limit. Larger replicas use the set for
/// this limit.
const MAX_INDEXED_GPUS: usize = 8;

/// What the index knows about one node.
#[derive(PartialEq)]
struct NodeReleases {
    free_gpus: i64,
    /// At each index `n`, the time at which `n + 1` GPUs are free, if such a time is known.
    gpus_free_at: [Option<Millis>; MAX_INDEXED_GPUS],
    /// The GPUs and the CPU millicores that are free after the last release whose time is known.
    certainly_free: (i64, i64),
}

impl NodeReleases {
    fn from_forecast(forecast: &ResourceForecast) -> Self {
        let certainly_free = forecast.free_at(Millis::MAX);
        Self {
            free_gpus: forecast.free_now.gpus(),
            gpus_free_at: std::array::from_fn(|index| forecast.time_with_free_gpus(index as i64 + 1)),
            certainly_free: (certainly_free.gpus(), certainly_free.cpu_millis()),
        }
    }
}

/// The nodes that have GPUs, in the order in which those GPUs come free.
#[derive(Default)]
pub struct ReleaseIndex {
    /// The entry of each node, by the node's position. A node without GPUs has none.
    entries: Vec<Option<NodeReleases>>,
    /// At each index `n`, the nodes that have `n + 1` GPUs free at a known time, by that time and by their free GPUs.
    nodes_by_time: [BTreeSet<(Millis, i64, NodePosition)>; MAX_INDEXED_GPUS],
    /// All nodes of the index, by their `certainly_free` resources, the largest first.
    nodes_by_certainly_free: BTreeSet<(Reverse<(i64, i64)>, NodePosition)>,
}

impl ReleaseIndex {
    /// Replaces a node's entry. `forecast` is `None` if the node has no GPUs.
    pub fn set_node(&mut self, node: NodePosition, forecast: Option<&ResourceForecast>) {
        if self.entries.len() <= node {
            self.entries.resize_with(node + 1, || None);
        }
        let new_entry = forecast.map(NodeReleases::from_forecast);
        if self.entries[node] == new_entry {
            return;
        }

        if let Some(old) = &self.entries[node] {
            for (nodes, time) in self.nodes_by_time.iter_mut().zip(old.gpus_free_at.into_iter().flatten()) {
                nodes.remove(&(time, old.free_gpus, node));
            }
            self.nodes_by_certainly_free.remove(&(Reverse(old.certainly_free), node));
        }
        if let Some(new) = &new_entry {
            for (nodes, time) in self.nodes_by_time.iter_mut().zip(new.gpus_free_at.into_iter().flatten()) {
                nodes.insert((time, new.free_gpus, node));
            }
            self.nodes_by_certainly_free.insert((Reverse(new.certainly_free), node));
        }
        self.entries[node] = new_entry;
    }

    /// Yields each node of the index once, with a lower bound on its `NodeWaitRank` for a replica that needs `need`.
    /// The pairs come in ascending order. `need` must include a GPU.
    pub fn nodes_by_wait_bound(&self, need: Resources) -> impl Iterator<Item = (NodeWaitRank, NodePosition)> {
        let indexed_gpus = need.gpus().clamp(1, MAX_INDEXED_GPUS as i64);
        let nodes_with_known_time = self.nodes_by_time[indexed_gpus as usize - 1]
            .iter()
            .map(|&(time, free_gpus, node)| (NodeWaitRank::KnownTime { time, free_gpus }, node));

        let first_with_too_few_gpus = (Reverse((indexed_gpus - 1, i64::MAX)), 0);
        let other_nodes =
            self.nodes_by_certainly_free.range(first_with_too_few_gpus..).map(move |&(Reverse((gpus, cpu)), node)| {
                let lower_bound = NodeWaitRank::OpenEnded {
                    waits_for_interactive_tasks: false,
                    lacking_gpus: need.gpus().saturating_sub(gpus),
                    lacking_cpu_millis: need.cpu_millis().saturating_sub(cpu),
                };
                (lower_bound, node)
            });
        nodes_with_known_time.chain(other_nodes)
    }
}
