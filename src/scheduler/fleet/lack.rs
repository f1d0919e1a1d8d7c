//! What keeps a task off the nodes, in numbers and in words.

use std::{cmp::Reverse, collections::BTreeMap};

use super::{Choice, Fleet};
use crate::{
    domain::{
        amount::{Amount, Resource, counted},
        node::Refusal,
        shape::Shape,
    },
    scheduler::room::Room,
};

/// Of the first group of a task that finds no room.
#[derive(Clone)]
pub struct Lack {
    /// What each of the group needs, and all of it.
    pub each: Amount,
    pub all: Amount,
    /// Of the node that comes closest, and of all that it may use.
    pub best: Amount,
    pub total: Amount,
    /// How many of the group would fit.
    pub fitting: u64,
    /// Those that it may use, and that are large enough. The closest come first.
    pub nodes: Vec<usize>,
    /// How many it may use.
    pub usable: usize,
    /// Empty if any will do.
    pub gpu_type: String,
    pub is_one_of_several: bool,
    pub refusals: BTreeMap<Refusal, u64>,
}

impl Fleet {
    /// `None` if it fits.
    pub fn lack(&self, shape: &Shape, choice: Choice, room: impl Fn(usize) -> Room) -> Option<Lack> {
        let misfit = self.fit(shape, choice, &self.all, &room).err()?;
        let (group, sites) = (misfit.group, self.sites(shape, misfit.group, choice));
        let room = |node: usize| (room(node) - misfit.taken.get(&node).copied().unwrap_or_default()).amount();
        let mut nodes = Vec::from_iter(self.all.iter().copied().filter(|node| sites.appeal(*node).is_some()));
        nodes.sort_by_cached_key(|node| {
            Reverse(
                group.need.lacks(room(*node)).map_or((usize::MAX, 0), |short| (short as usize, room(*node).of(short))),
            )
        });
        let (count, refusals) = (group.ranks.len(), sites.liking.refusals.clone());
        Some(Lack {
            each: group.need,
            all: group.need.times(count as u64).unwrap_or(Amount::UNLIMITED),
            best: nodes.first().map(|node| room(*node)).unwrap_or_default(),
            total: nodes.iter().map(|node| room(*node)).fold(Amount::default(), Amount::saturating_add),
            fitting: nodes.iter().map(|node| Room::from(room(*node)).times(group.need.into(), count) as u64).sum(),
            usable: nodes.len(),
            nodes: nodes.into_iter().filter(|node| self.offers[*node].covers(group.need.into())).collect(),
            gpu_type: if shape.is_typed(group) { choice.gpu_type.to_owned() } else { String::new() },
            is_one_of_several: shape.need.replicas > 1,
            refusals,
        })
    }
}

impl Lack {
    /// Larger is closer to fitting.
    pub fn closeness(&self) -> impl Ord + use<> {
        (self.fitting, self.best.gpus, self.total.gpus, self.usable)
    }

    /// With its verb.
    pub fn who(&self, all: bool) -> &'static str {
        match (self.is_one_of_several, all) {
            (false, _) => "it needs",
            (true, false) => "one of its replicas needs",
            (true, true) => "its replicas need",
        }
    }

    /// What follows "node" or "nodes", where `short` is what they lack.
    pub fn which(&self, short: Resource) -> String {
        match (&self.gpu_type[..], short != Resource::Gpus && self.each.gpus > 0) {
            ("", false) => String::new(),
            ("", true) => " with enough GPUs".into(),
            (gpu_type, false) => format!(" with GPU type {gpu_type}"),
            (gpu_type, true) => format!(" with enough GPUs of type {gpu_type}"),
        }
    }

    /// The nodes that it may not use, as a clause in brackets.
    pub fn refused(&self) -> String {
        let clause = |(refusal, count): (&Refusal, &u64)| {
            let why = match refusal {
                Refusal::NotReady => "not ready",
                Refusal::Cordoned => "cordoned",
                Refusal::NotSelected => "outside its selector or affinity",
                Refusal::Tainted => "with a taint that it does not tolerate",
            };
            format!("{} {why}", counted(*count, "node"))
        };
        let clauses = Vec::from_iter(self.refusals.iter().map(clause));
        if clauses.is_empty() { String::new() } else { format!(" (left out: {})", clauses.join(", ")) }
    }

    /// For a lack on empty nodes.
    pub fn excess(&self) -> String {
        let plain = self.which(Resource::Gpus);
        let excess = match (self.each.lacks(self.best), self.all.shortfall(self.total)) {
            _ if self.usable == 0 => format!("no node{plain} can take it"),
            (Some(short), _) => {
                let (need, have) = (short.words(self.each.of(short)), short.words(self.best.of(short)));
                format!("{} {need}, and the largest node{} has {have}", self.who(false), self.which(short))
            }
            (None, Some((need, have))) => {
                format!("{} {need}, and all nodes{plain} together have {have}", self.who(true))
            }
            (None, None) => {
                format!("the nodes{plain} have room for {} of {} replicas", self.fitting, self.all.replicas)
            }
        };
        excess + &self.refused()
    }
}
