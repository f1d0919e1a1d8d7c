//! Choosing the victims for one task: enough that all of it fits, none that it could do without, and cheap ones.
//!
//! On one node the cheapest set is searched for. Across nodes, each replica in turn takes the node that is cheapest.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
};

use super::{Bid, Round, Tenant, reserve::outranks};
use crate::scheduler::{
    fleet::{Choice, Spot},
    room::Room,
};

/// Sets that are tried on one node. All of eight tasks make 256.
const MAX_TRIES: usize = 1024;

pub struct Plan<'b> {
    pub cost: u64,
    pub spot: Spot<'b>,
    pub victims: Vec<usize>,
}

pub struct Hunt<'r, 'a, 'b> {
    pub round: &'r Round<'a>,
    pub bid: &'r Bid<'b>,
    pub choice: Choice<'b>,
    pub binding: u64,
    /// Whether a preemptible task may also take what other virtual clusters hold past their quotas.
    pub reclaims: bool,
}

/// The victims so far.
#[derive(Default)]
struct Bag<'a> {
    victims: BTreeSet<usize>,
    /// By node.
    freed: BTreeMap<usize, Room>,
    /// GPUs, by team and key of its quota.
    taken: BTreeMap<(usize, &'a str), i64>,
}

/// A tenant of one node.
#[derive(Clone, Copy)]
struct Prey {
    cost: u64,
    tenant: usize,
    room: Room,
}

impl<'a, 'b> Hunt<'_, 'a, 'b> {
    pub fn is_prey(&self, tenant: &Tenant) -> bool {
        self.round.is_evictable(tenant)
            && (outranks(self.bid, tenant.team, tenant.slot.priority.0) || self.is_borrower(tenant, 0))
    }

    /// Whether its team is still past its quota without `taken` GPUs.
    fn is_borrower(&self, tenant: &Tenant, taken: i64) -> bool {
        let is_of_another = self.reclaims && tenant.team != self.bid.team && tenant.need.gpus() > 0;
        is_of_another && self.round.teams[tenant.team].borrowed(tenant.gpu_type, false) > taken
    }

    fn account(&self, tenant: &Tenant<'a>) -> (usize, &'a str) {
        (tenant.team, self.round.teams[tenant.team].key(false, tenant.gpu_type))
    }

    fn may_take(&self, index: usize, bag: &Bag, beside: &[Prey]) -> bool {
        let tenant = &self.round.tenants[index];
        outranks(self.bid, tenant.team, tenant.slot.priority.0) || {
            let alike = beside
                .iter()
                .map(|prey| &self.round.tenants[prey.tenant])
                .filter(|it| self.account(it) == self.account(tenant));
            let taken =
                bag.taken.get(&self.account(tenant)).unwrap_or(&0) + alike.map(|it| it.need.gpus()).sum::<i64>();
            self.is_borrower(tenant, taken)
        }
    }

    /// Puts it in, or takes it out if it is.
    fn toggle(&self, bag: &mut Bag<'a>, index: usize) {
        let (tenant, is_in) = (&self.round.tenants[index], !bag.victims.remove(&index) && bag.victims.insert(index));
        for (node, room) in tenant.berths.iter() {
            *bag.freed.entry(*node).or_default() += if is_in { *room } else { Room::default() - *room };
        }
        *bag.taken.entry(self.account(tenant)).or_default() +=
            if is_in { tenant.need.gpus() } else { -tenant.need.gpus() };
    }

    fn freed(&self, bag: &Bag, node: usize) -> Room {
        self.round.sites[node].soon() + bag.freed.get(&node).copied().unwrap_or_default()
    }

    fn room(&self, bag: &Bag, node: usize) -> Room {
        self.freed(bag, node).min(self.round.spare(node, self.binding))
    }

    /// With `shared`, a victim on several nodes costs each only its part.
    fn prey(&self, bag: &Bag, node: usize, shared: bool) -> impl Iterator<Item = Prey> {
        let tenants = self.round.sites[node].tenants.iter();
        tenants.filter(move |(index, _)| self.is_prey(&self.round.tenants[*index]) && !bag.victims.contains(index)).map(
            move |&(tenant, room)| {
                let it = &self.round.tenants[tenant];
                Prey {
                    cost: self.round.cost(self.bid, it).div_ceil(if shared { it.berths.len() as u64 } else { 1 }),
                    tenant,
                    room,
                }
            },
        )
    }

    /// No more than `cheapest` finds; `None` if that would find nothing.
    fn bound(&self, bag: &Bag, node: usize, need: Room, shared: bool) -> Option<u64> {
        let (have, mut all, mut least) = (self.freed(bag, node), Room::default(), u64::MAX);
        let lacking = (need - have).gpus().max(0).unsigned_abs();
        for prey in self.prey(bag, node, shared) {
            all += prey.room;
            least = least.min(prey.cost.checked_div(prey.room.gpus().unsigned_abs()).unwrap_or(u64::MAX));
        }
        (have + all).covers(need).then_some(least.saturating_mul(lacking))
    }

    fn cheapest(&self, bag: &Bag, node: usize, need: Room, shared: bool) -> Option<(u64, Vec<Prey>)> {
        if !self.round.spare(node, self.binding).covers(need) {
            return None;
        }
        let mut prey = Vec::from_iter(self.prey(bag, node, shared));
        prey.sort_by_key(|prey| (prey.cost, Reverse(self.round.tenants[prey.tenant].slot.place)));
        let mut search = Subsets { need, chosen: Vec::new(), best: None, tries: MAX_TRIES + prey.len() };
        search.descend(&prey, self.freed(bag, node), 0, &|prey, beside| self.may_take(prey.tenant, bag, beside));
        search.best
    }

    fn gather(&self, with_gpus: &[usize], shared: bool) -> Option<Plan<'b>> {
        let shape = &self.bid.ask.shape;
        let (mut bag, mut spot, mut placed) =
            (Bag::default(), Spot::blank(shape, self.choice), BTreeMap::<usize, Room>::new());
        for (group, sites) in self.round.fleet.in_turn(shape, self.choice) {
            let each = Room::from(group.need);
            let need = |placed: &BTreeMap<_, Room>, node| each + placed.get(&node).copied().unwrap_or_default();
            let bounded = |&node: &usize| {
                let appeal = sites.appeal(node)?;
                Some(Reverse((self.bound(&bag, node, need(&placed, node), shared)?, Reverse(appeal), node)))
            };
            let nodes = if each.gpus() > 0 { with_gpus } else { &self.round.fleet.all };
            let mut nodes = BinaryHeap::from_iter(nodes.iter().filter_map(bounded));
            for rank in &group.ranks {
                let (node, victims) = loop {
                    let Reverse((bound, appeal, node)) = nodes.pop()?;
                    match self.cheapest(&bag, node, need(&placed, node), shared) {
                        Some((cost, victims)) if cost <= bound => break (node, victims),
                        Some((cost, _)) => nodes.push(Reverse((cost, appeal, node))),
                        None => {}
                    }
                };
                victims.iter().for_each(|victim| self.toggle(&mut bag, victim.tenant));
                let berths = victims.iter().flat_map(|victim| self.round.tenants[victim.tenant].berths.iter());
                let changed = BTreeSet::from_iter(berths.map(|(node, _)| *node).chain([node]));
                nodes.extend(
                    changed.into_iter().filter_map(|node| Some(Reverse((0, Reverse(sites.appeal(node)?), node)))),
                );
                *placed.entry(node).or_default() += each;
                spot.nodes[*rank] = node;
            }
        }
        self.trim(bag, spot)
    }

    /// The GPUs by which it would still exceed its cap.
    fn over_cap(&self, bag: &Bag) -> i64 {
        let own = bag.taken.iter().filter(|((team, _), _)| *team == self.bid.team).map(|(_, gpus)| gpus).sum::<i64>();
        let left = self.round.teams[self.bid.team].left_soon(self.bid.ask, self.choice.gpu_type).gpus();
        if self.bid.need().gpus() == 0 { 0 } else { (self.bid.need().gpus() - own).saturating_sub(left) }
    }

    /// Adds the victims that the cap needs, and then spares each that the task can do without, the dearest first.
    fn trim(&self, mut bag: Bag<'a>, mut spot: Spot<'b>) -> Option<Plan<'b>> {
        let (round, shape) = (self.round, &self.bid.ask.shape);
        let dearness =
            |index: &usize| (round.cost(self.bid, &round.tenants[*index]), Reverse(round.tenants[*index].slot.place));
        if self.over_cap(&bag) > 0 {
            let mut own = round.teams[self.bid.team].tenants.to_vec();
            own.retain(|index| self.is_prey(&round.tenants[*index]) && !bag.victims.contains(index));
            own.sort_by_cached_key(|index| Reverse(dearness(index)));
            while self.over_cap(&bag) > 0 {
                self.toggle(&mut bag, own.pop()?);
            }
        }
        let nodes = Vec::from_iter(BTreeSet::from_iter(round.open.iter().chain(bag.freed.keys()).copied()));
        let (mut victims, mut berths) = (Vec::from_iter(bag.victims.iter().copied()), spot.berths(shape));
        victims.sort_by_cached_key(|index| Reverse(dearness(index)));
        for victim in victims {
            self.toggle(&mut bag, victim);
            if self.over_cap(&bag) > 0 {
                self.toggle(&mut bag, victim);
            } else if !berths.iter().all(|(node, need)| self.room(&bag, *node).covers(*need)) {
                match round.fleet.fit(shape, self.choice, &nodes, |node| self.room(&bag, node)) {
                    Ok(elsewhere) => (berths, spot) = (elsewhere.berths(shape), elsewhere),
                    Err(_) => self.toggle(&mut bag, victim),
                }
            }
        }
        let cost = bag.victims.iter().map(|index| dearness(index).0).fold(0, u64::saturating_add);
        (!bag.victims.is_empty()).then(|| Plan { cost, spot, victims: bag.victims.into_iter().collect() })
    }

    /// `with_gpus` has at least the nodes where it could have a GPU.
    pub fn plan(&self, with_gpus: &[usize]) -> Option<Plan<'b>> {
        let ways: &[bool] = if self.bid.ask.shape.need.replicas > 1 { &[false, true] } else { &[false] };
        ways.iter().filter_map(|shared| self.gather(with_gpus, *shared)).min_by_key(|plan| plan.cost)
    }

    /// For replicas so unlike that the cheapest node for one is the only one for another.
    pub fn clear(&self, spot: Spot<'b>) -> Option<Plan<'b>> {
        let mut bag = Bag::default();
        for node in &spot.nodes {
            Vec::from_iter(self.prey(&bag, *node, false)).iter().for_each(|prey| self.toggle(&mut bag, prey.tenant));
        }
        self.trim(bag, spot)
    }
}

/// A search for the cheapest set that leaves room for `need`.
struct Subsets {
    need: Room,
    chosen: Vec<Prey>,
    best: Option<(u64, Vec<Prey>)>,
    tries: usize,
}

impl Subsets {
    /// `rest` is by cost.
    fn descend(&mut self, rest: &[Prey], have: Room, cost: u64, may_take: &impl Fn(&Prey, &[Prey]) -> bool) {
        if have.covers(self.need) {
            self.best = Some((cost, self.chosen.clone()));
            return;
        }
        let mut within_reach = have + rest.iter().map(|prey| prey.room).sum();
        for (index, prey) in rest.iter().enumerate() {
            let cost = cost.saturating_add(prey.cost);
            if self.tries == 0
                || !within_reach.covers(self.need)
                || self.best.as_ref().is_some_and(|(best, _)| *best <= cost)
            {
                return;
            }
            within_reach -= prey.room;
            if have.gains_by(prey.room, self.need) && may_take(prey, &self.chosen) {
                self.tries -= 1;
                self.chosen.push(*prey);
                self.descend(&rest[index + 1..], have + prey.room, cost, may_take);
                self.chosen.pop();
            }
        }
    }
}
