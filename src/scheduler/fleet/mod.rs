//! The nodes as the scheduler sees them: numbered, by GPU type, and with how much each kind of replica likes each.

mod fit;
mod lack;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub use fit::Spot;
use foldhash::HashMap;
pub use lack::Lack;
use smallvec::SmallVec;

use super::{Ask, Tenure, room::Room};
use crate::{
    domain::{
        amount::Amount,
        node::{Capacity, Node, Refusal},
        quota::Quota,
        shape::{Group, Shape},
    },
    proto::Assignment,
};

/// Likings that are kept, and shapes.
const MAX_LIKINGS: usize = 2048;
const MAX_SHAPES: usize = 4096;

/// A node, and what a task has of it.
pub type Berth = (usize, Room);
pub type Berths = SmallVec<[Berth; 1]>;

/// A GPU type that a task could start on.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Choice<'a> {
    pub gpu_type: &'a str,
    /// The number of that type; `None` if any node will do.
    pub kind: Option<usize>,
}

/// A shape, and the number of a GPU type.
type Typed = (Arc<Shape>, Option<usize>);

struct Liking {
    /// By node. `None` where it may not go.
    appeals: Vec<Option<i16>>,
    usable: usize,
    refusals: BTreeMap<Refusal, u64>,
}

/// The nodes of one `Choice` as one group sees them.
pub struct Sites<'a> {
    liking: Arc<Liking>,
    kinds: &'a [Option<usize>],
    kind: Option<usize>,
}

impl Sites<'_> {
    pub fn appeal(&self, node: usize) -> Option<i16> {
        self.liking.appeals[node].filter(|_| self.kind.zip(self.kinds[node]).is_none_or(|(wanted, own)| wanted == own))
    }
}

#[derive(Default)]
pub struct Fleet {
    pub capacity: Capacity,
    /// One node with no name stands for all.
    is_pool: bool,
    pub offers: Vec<Room>,
    /// Every node's number.
    pub all: Vec<usize>,
    /// In order. A type's number is its place here.
    types: Vec<String>,
    /// By node. `None` passes for any.
    kinds: Vec<Option<usize>>,
    kinds_with_gpus: BTreeSet<usize>,
    likings: RefCell<HashMap<u128, Arc<Liking>>>,
    /// By shape and type: whether the empty nodes could hold it. It has all that were asked about, unless it is full.
    fitting: RefCell<HashMap<Typed, bool>>,
}

impl Fleet {
    pub fn nodes(&self) -> &[Node] {
        self.capacity.nodes()
    }

    /// In the order of their numbers, each with whether it has GPUs.
    pub fn types(&self) -> Vec<(String, bool)> {
        self.types.iter().enumerate().map(|(kind, name)| (name.clone(), self.kinds_with_gpus.contains(&kind))).collect()
    }

    pub fn is_pool(&self) -> bool {
        self.is_pool
    }

    /// Returns whether more has changed than other people's pods.
    pub fn update(&mut self, capacity: &Capacity) -> bool {
        let (before, nodes) = (std::mem::replace(&mut self.capacity, capacity.clone()), capacity.nodes());
        let are_alike =
            || before.nodes().len() == nodes.len() && before.nodes().iter().zip(nodes).all(|(a, b)| a.is_like(b));
        if before.is_copy_of(capacity) || are_alike() {
            return false;
        }
        let types = BTreeSet::from_iter(nodes.iter().filter_map(|node| node.gpu_type.as_ref()));
        let types = Vec::from_iter(types.into_iter().cloned());
        let kinds = Vec::from_iter(nodes.iter().map(|node| types.binary_search(node.gpu_type.as_ref()?).ok()));
        *self = Self {
            capacity: capacity.clone(),
            is_pool: self.is_pool,
            offers: nodes.iter().map(|node| node.offer.into()).collect(),
            all: (0..nodes.len()).collect(),
            kinds_with_gpus: nodes
                .iter()
                .zip(&kinds)
                .filter(|(node, _)| node.offer.gpus > 0)
                .filter_map(|(_, kind)| *kind)
                .collect(),
            types,
            kinds,
            likings: RefCell::default(),
            fitting: self.fitting.take().into(),
        };
        true
    }

    /// A cluster that grows on demand is taken to have all that the quotas promise; with no quota, no bound.
    pub fn update_pool<'a>(&mut self, capacity: &Capacity, quotas: impl Iterator<Item = &'a Quota>) -> bool {
        let promised = quotas.filter(|quota| !quota.gpus.is_empty()).map(Quota::promised).reduce(u64::saturating_add);
        let working = capacity.nodes().iter().filter(|node| node.takes_work());
        let present = working.map(|node| node.offer.gpus.saturating_sub(node.taken.gpus)).fold(0, u64::saturating_add);
        let offer = Amount { gpus: promised.unwrap_or(u64::MAX).max(present), ..Amount::UNLIMITED };
        self.is_pool = true;
        self.update(&Capacity::of([Node { offer, ready: true, ..Node::default() }]))
    }

    pub fn choice<'a>(&self, gpu_type: &'a str) -> Choice<'a> {
        let kind = || self.types.binary_search_by(|known| known.as_str().cmp(gpu_type)).unwrap_or(usize::MAX);
        Choice { gpu_type, kind: (!gpu_type.is_empty()).then(kind) }
    }

    /// All GPUs of a task are of one type.
    pub fn choices<'a>(&'a self, ask: &'a Ask, quota: &'a Quota) -> Vec<Choice<'a>> {
        if ask.demand.need.gpus == 0 || !ask.demand.gpu_type.is_empty() {
            vec![self.choice(&ask.demand.gpu_type)]
        } else if quota.is_by_type() {
            quota
                .gpus
                .iter()
                .filter(|(_, gpus)| **gpus > 0 || ask.demand.preemptible)
                .map(|(gpu_type, _)| self.choice(gpu_type))
                .collect()
        } else if self.kinds_with_gpus.is_empty() {
            vec![self.choice("")]
        } else {
            self.kinds_with_gpus.iter().map(|kind| Choice { gpu_type: &self.types[*kind], kind: Some(*kind) }).collect()
        }
    }

    pub fn sites(&self, shape: &Shape, group: &Group, choice: Choice) -> Sites<'_> {
        let mut likings = self.likings.borrow_mut();
        if likings.len() > MAX_LIKINGS {
            likings.clear();
        }
        let liking = likings.entry(group.taste).or_insert_with(|| {
            let (mut appeals, mut refusals) = (Vec::new(), BTreeMap::new());
            for appeal in self.nodes().iter().map(|node| group.appeal(node)) {
                appeals.push(appeal.ok().map(|appeal| appeal.clamp(-30_000, 30_000) as i16));
                appeal.err().into_iter().for_each(|refusal| *refusals.entry(refusal).or_default() += 1);
            }
            Liking { usable: appeals.iter().flatten().count(), appeals, refusals }.into()
        });
        Sites { liking: liking.clone(), kinds: &self.kinds, kind: choice.kind.filter(|_| shape.is_typed(group)) }
    }

    /// The groups in the order that they are placed: those with the fewest nodes first, and then the largest.
    pub fn in_turn<'a>(&'a self, shape: &'a Shape, choice: Choice) -> Vec<(&'a Group, Sites<'a>)> {
        let mut groups = Vec::from_iter(shape.groups.iter().map(|group| (group, self.sites(shape, group, choice))));
        groups.sort_by_key(|(Group { need, .. }, sites)| {
            (sites.liking.usable, std::cmp::Reverse((need.gpus, need.cpu_millis, need.memory_bytes)))
        });
        groups
    }

    /// If nothing ran.
    pub fn could_hold(&self, shape: &Arc<Shape>, choice: Choice) -> bool {
        let (mut fitting, key) = (self.fitting.borrow_mut(), (shape.clone(), choice.kind));
        let fits = fitting
            .get(&key)
            .copied()
            .unwrap_or_else(|| self.has_room(shape, choice, &self.all, |node| self.offers[node]));
        if fitting.len() < MAX_SHAPES {
            fitting.insert(key, fits);
        }
        fits
    }

    /// After an update: whether `could_hold` would answer all as before. If not, or with `has_new_types`, it starts
    /// anew.
    pub fn holds_the_same(&mut self, has_new_types: bool) -> bool {
        let known = self.fitting.take();
        let is_same = |((shape, kind), fits): (&Typed, &bool)| {
            self.could_hold(shape, Choice { gpu_type: "", kind: *kind }) == *fits
        };
        !has_new_types && known.len() < MAX_SHAPES && known.iter().all(is_same)
    }

    fn number(&self, name: &str) -> Option<usize> {
        if self.is_pool { Some(0) } else { self.nodes().binary_search_by(|node| node.name.as_str().cmp(name)).ok() }
    }

    /// On the nodes that still exist.
    pub fn berths_of(&self, Tenure { ask, assignment, .. }: &Tenure) -> Berths {
        berths(&ask.shape, |rank| self.number(assignment.nodes.get(rank)?))
    }

    pub fn assignment(&self, spot: &Spot) -> Assignment {
        let nodes = spot.nodes.iter().map(|node| self.nodes()[*node].name.clone()).collect();
        Assignment { gpu_type: spot.choice.gpu_type.to_owned(), nodes }
    }

    /// `None` if a replica may no longer use its node.
    pub fn spot<'a>(&self, shape: &Shape, assignment: &'a Assignment) -> Option<Spot<'a>> {
        let nodes: Vec<_> = assignment.nodes.iter().map(|name| self.number(name)).collect::<Option<_>>()?;
        let choice = self.choice(&assignment.gpu_type);
        let may_stay = |(group, sites): (&Group, Sites)| {
            group.ranks.iter().all(|rank| nodes.get(*rank).is_some_and(|node| sites.appeal(*node).is_some()))
        };
        self.in_turn(shape, choice).into_iter().all(may_stay).then_some(Spot { choice, nodes })
    }
}

fn berths(shape: &Shape, node_of: impl Fn(usize) -> Option<usize>) -> Berths {
    let mut sums = BTreeMap::<_, Room>::new();
    for group in &shape.groups {
        for node in group.ranks.iter().filter_map(|rank| node_of(*rank)) {
            *sums.entry(node).or_default() += group.need.into();
        }
    }
    sums.into_iter().collect()
}
