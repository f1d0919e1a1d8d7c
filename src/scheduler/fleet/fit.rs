//! Packing a task's replicas onto nodes.

use std::{cmp::Reverse, collections::BTreeMap};

use super::{Berths, Choice, Fleet, berths};
use crate::{
    domain::shape::{Group, Shape},
    scheduler::room::Room,
};

/// Where a task could start.
#[derive(Debug, Clone)]
pub struct Spot<'a> {
    pub choice: Choice<'a>,
    /// By replica.
    pub nodes: Vec<usize>,
}

impl<'a> Spot<'a> {
    /// With no node chosen yet.
    pub fn blank(shape: &Shape, choice: Choice<'a>) -> Self {
        Self { choice, nodes: vec![0; shape.need.replicas as usize] }
    }

    pub fn berths(&self, shape: &Shape) -> Berths {
        berths(shape, |rank| self.nodes.get(rank).copied())
    }
}

/// The group that found no room, and what those before it had taken.
pub struct Misfit<'a> {
    pub group: &'a Group,
    pub taken: BTreeMap<usize, Room>,
}

impl Fleet {
    pub fn is_whole(&self, node: usize, room: Room) -> bool {
        room.gpus() > 0 && room.gpus() >= self.offers[node].gpus()
    }

    /// Whether `fit` would find a spot. Replicas that are alike need no packing for that.
    pub fn has_room(&self, shape: &Shape, choice: Choice, with_gpus: &[usize], room: impl Fn(usize) -> Room) -> bool {
        let [group] = &shape.groups[..] else { return self.fit(shape, choice, with_gpus, room).is_ok() };
        let (sites, mut left) = (self.sites(shape, group, choice), group.ranks.len());
        let nodes = if group.need.gpus > 0 { with_gpus } else { &self.all };
        nodes.iter().filter(|node| sites.appeal(**node).is_some()).any(|node| {
            left -= room(*node).times(group.need.into(), left);
            left == 0
        })
    }

    /// Each replica goes where it would most like to; then where it breaks into no whole node; then where the least is
    /// free. `with_gpus` has at least the nodes whose `room` has a GPU, each once.
    pub fn fit<'a, 's>(
        &'s self,
        shape: &'s Shape,
        choice: Choice<'a>,
        with_gpus: &[usize],
        room: impl Fn(usize) -> Room,
    ) -> Result<Spot<'a>, Misfit<'s>> {
        let (mut taken, mut placed) = (BTreeMap::<usize, Room>::new(), Vec::new());
        for (group, sites) in self.in_turn(shape, choice) {
            let (need, count) = (Room::from(group.need), group.ranks.len());
            let offer = |&node: &usize| {
                let appeal = sites.appeal(node)?;
                let room = taken.get(&node).map_or_else(|| room(node), |taken| room(node) - *taken);
                let times = Some(room.times(need, count)).filter(|times| *times > 0)?;
                let has_gpus = self.offers[node].gpus() > 0;
                Some(((Reverse(appeal), self.is_whole(node, room), room.gpus(), has_gpus, room.cpu(), node), times))
            };
            let offers = if need.gpus() > 0 { with_gpus } else { &self.all }.iter().filter_map(offer);
            let mut offers = if count == 1 { Vec::from_iter(offers.min()) } else { Vec::from_iter(offers) };
            if offers.iter().map(|(_, times)| times).sum::<usize>() < count {
                return Err(Misfit { group, taken });
            }
            offers.sort_unstable();
            let nodes = offers.into_iter().flat_map(|((.., node), times)| std::iter::repeat_n(node, times));
            for (rank, node) in group.ranks.iter().zip(nodes) {
                *taken.entry(node).or_default() += need;
                placed.push((*rank, node));
            }
        }
        placed.sort_unstable();
        Ok(Spot { choice, nodes: placed.into_iter().map(|(_, node)| node).collect() })
    }
}
