//! Packing a task's replicas onto nodes.

use std::{cmp::Reverse, collections::BTreeMap};

use super::{GpuTypeChoice, NodeAllocations, NodeIndex, sum_allocations_by_node};
use crate::{
    domain::cluster::shape::{ReplicaGroup, TaskShape},
    scheduler::resources::Resources,
};

/// Where a task could start.
#[derive(Debug, Clone)]
pub struct GangPlacement<'a> {
    pub gpu_choice: GpuTypeChoice<'a>,
    /// By replica.
    pub nodes: Vec<usize>,
}

impl<'a> GangPlacement<'a> {
    /// With no node chosen yet.
    pub fn unassigned(shape: &TaskShape, choice: GpuTypeChoice<'a>) -> Self {
        Self { gpu_choice: choice, nodes: vec![0; shape.requested.replicas as usize] }
    }

    pub fn allocations(&self, shape: &TaskShape) -> NodeAllocations {
        sum_allocations_by_node(shape, |rank| self.nodes.get(rank).copied())
    }
}

/// The group that found no room, and what those before it had taken.
pub struct GangPlacementFailure<'a> {
    pub unplaced_group: &'a ReplicaGroup,
    pub taken_by_earlier_groups: BTreeMap<usize, Resources>,
}

impl NodeIndex {
    pub fn has_all_gpus_free(&self, node: usize, room: Resources) -> bool {
        room.gpus() > 0 && room.gpus() >= self.allocatable[node].gpus()
    }

    /// Whether `fit` would find a spot. Replicas that are alike need no packing for that.
    pub fn gang_fits(
        &self,
        shape: &TaskShape,
        choice: GpuTypeChoice,
        with_gpus: &[usize],
        room: impl Fn(usize) -> Resources,
    ) -> bool {
        let [group] = &shape.groups[..] else { return self.place_gang(shape, choice, with_gpus, room).is_ok() };
        let (sites, mut left) = (self.eligible_nodes(shape, group, choice), group.ranks.len());
        let nodes = if group.requested.gpus > 0 { with_gpus } else { &self.all_nodes };
        nodes.iter().filter(|node| sites.score(**node).is_some()).any(|node| {
            left -= room(*node).count_fitting(group.requested.into(), left);
            left == 0
        })
    }

    /// Each replica goes where it would most like to; then where it breaks into no whole node; then where the least is
    /// free. `with_gpus` has at least the nodes whose `room` has a GPU, each once.
    pub fn place_gang<'a, 's>(
        &'s self,
        shape: &'s TaskShape,
        choice: GpuTypeChoice<'a>,
        with_gpus: &[usize],
        room: impl Fn(usize) -> Resources,
    ) -> Result<GangPlacement<'a>, GangPlacementFailure<'s>> {
        let (mut taken, mut placed) = (BTreeMap::<usize, Resources>::new(), Vec::new());
        for (group, sites) in self.groups_in_placement_order(shape, choice) {
            let (need, count) = (Resources::from(group.requested), group.ranks.len());
            let offer = |&node: &usize| {
                let appeal = sites.score(node)?;
                let room = taken.get(&node).map_or_else(|| room(node), |taken| room(node) - *taken);
                let times = Some(room.count_fitting(need, count)).filter(|times| *times > 0)?;
                let has_gpus = self.allocatable[node].gpus() > 0;
                Some((
                    (
                        Reverse(appeal),
                        self.has_all_gpus_free(node, room),
                        room.gpus(),
                        has_gpus,
                        room.cpu_millis(),
                        node,
                    ),
                    times,
                ))
            };
            let offers = if need.gpus() > 0 { with_gpus } else { &self.all_nodes }.iter().filter_map(offer);
            let mut offers = if count == 1 { Vec::from_iter(offers.min()) } else { Vec::from_iter(offers) };
            if offers.iter().map(|(_, times)| times).sum::<usize>() < count {
                return Err(GangPlacementFailure { unplaced_group: group, taken_by_earlier_groups: taken });
            }
            offers.sort_unstable();
            let nodes = offers.into_iter().flat_map(|((.., node), times)| std::iter::repeat_n(node, times));
            for (rank, node) in group.ranks.iter().zip(nodes) {
                *taken.entry(node).or_default() += need;
                placed.push((*rank, node));
            }
        }
        placed.sort_unstable();
        Ok(GangPlacement { gpu_choice: choice, nodes: placed.into_iter().map(|(_, node)| node).collect() })
    }
}
