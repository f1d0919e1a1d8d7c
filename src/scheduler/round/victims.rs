//! Choosing the victims for one task: enough that all of it fits, none that it could do without, and cheap ones.
//!
//! On one node the cheapest set is searched for. Across nodes, each replica in turn takes the node that is cheapest.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
};

use super::{
    Bid, Round, Tenant,
    evict::LAST_RESORT,
    reserve::outranks,
    subsets::{self, Prey},
};
use crate::{
    domain::amount::Amount,
    scheduler::{
        fleet::{Choice, Spot},
        room::Room,
    },
};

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
    /// Holds that keep only free GPUs from it, and not what its victims have: those of other teams' borrowers.
    pub lenient: u64,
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

impl<'a, 'b> Hunt<'_, 'a, 'b> {
    pub fn is_prey(&self, tenant: &Tenant) -> bool {
        self.round.is_evictable(tenant)
            && (outranks(self.bid, tenant.team, tenant.slot.priority.0) || self.is_borrower(tenant))
    }

    fn is_borrower(&self, tenant: &Tenant) -> bool {
        let is_of_another = self.reclaims && tenant.team != self.bid.team && tenant.need.gpus() > 0;
        is_of_another && self.round.teams[tenant.team].borrowed(tenant.gpu_type, false) > 0
    }

    fn account(&self, tenant: &Tenant<'a>) -> (usize, &'a str) {
        (tenant.team, self.round.teams[tenant.team].key(false, tenant.gpu_type))
    }

    /// What it costs on top of its own, beside the other victims. `None` if it may not be taken then.
    fn surcharge(&self, prey: &Prey, bag: &Bag, beside: &[Prey]) -> Option<u64> {
        let tenant = &self.round.tenants[prey.tenant];
        if tenant.team == self.bid.team || tenant.need.gpus() == 0 {
            return Some(0);
        }
        let alike = beside
            .iter()
            .map(|prey| &self.round.tenants[prey.tenant])
            .filter(|it| self.account(it) == self.account(tenant));
        let taken = bag.taken.get(&self.account(tenant)).unwrap_or(&0) + alike.map(|it| it.need.gpus()).sum::<i64>();
        match self.round.teams[tenant.team].borrowed(tenant.gpu_type, false) {
            borrowed if borrowed > taken => Some(0),
            _ if self.reclaims => None,
            borrowed => Some(if borrowed > 0 { LAST_RESORT } else { 0 }),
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
        self.round.sites[node].soon().with_at_most(self.round.spare(node, self.lenient).gpus().max(0))
            + bag.freed.get(&node).copied().unwrap_or_default()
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
        self.choose(bag, self.prey(bag, node, shared).collect(), self.freed(bag, node), need)
    }

    fn choose(&self, bag: &Bag, mut prey: Vec<Prey>, have: Room, need: Room) -> Option<(u64, Vec<Prey>)> {
        prey.sort_by_key(|prey| (prey.cost, Reverse(self.round.tenants[prey.tenant].slot.place)));
        subsets::cheapest(&prey, have, need, |prey, beside| self.surcharge(prey, bag, beside))
    }

    fn gather(&self, with_gpus: &[usize], shared: bool) -> Option<Plan<'b>> {
        let shape = &self.bid.ask.shape;
        let (mut bag, mut spot, mut placed) =
            (Bag::default(), Spot::blank(shape, self.choice), BTreeMap::<usize, Room>::new());
        for (group, sites) in self.round.fleet.in_turn(shape, self.choice) {
            // With one node there is none to choose, and many replicas share a search.
            let together = if self.round.sites.len() == 1 { group.ranks.len().min(64) } else { 1 };
            let mut each = Room::from(group.need);
            let need = |placed: &BTreeMap<_, Room>, each, node| placed.get(&node).copied().unwrap_or_default() + each;
            let bounded = |&node: &usize| {
                let appeal = sites.appeal(node)?;
                Some(Reverse((self.bound(&bag, node, need(&placed, each, node), shared)?, Reverse(appeal), node)))
            };
            let nodes = if each.gpus() > 0 { with_gpus } else { &self.round.fleet.all };
            let mut nodes = BinaryHeap::from_iter(nodes.iter().filter_map(bounded));
            for ranks in group.ranks.chunks(together) {
                each = group.need.times(ranks.len() as u64)?.into();
                let (node, victims) = loop {
                    let Reverse((bound, appeal, node)) = nodes.pop()?;
                    match self.cheapest(&bag, node, need(&placed, each, node), shared) {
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
                ranks.iter().for_each(|rank| spot.nodes[*rank] = node);
            }
        }
        self.trim(bag, spot)
    }

    /// The GPUs by which its team would still exceed its cap, or its leeway.
    fn over_cap(&self, bag: &Bag) -> i64 {
        let own = bag.taken.iter().filter(|((team, _), _)| *team == self.bid.team).map(|(_, gpus)| gpus).sum::<i64>();
        let left = self.round.teams[self.bid.team].left_soon(self.bid.ask, self.choice.gpu_type).gpus();
        let left = left.min(self.round.leeway(self.bid, self.choice));
        if self.bid.need().gpus() == 0 { 0 } else { (self.bid.need().gpus() - own).saturating_sub(left) }
    }

    /// Adds the victims that the cap needs, and then spares each that the task can do without, the dearest first.
    fn trim(&self, mut bag: Bag<'a>, mut spot: Spot<'b>) -> Option<Plan<'b>> {
        let (round, shape) = (self.round, &self.bid.ask.shape);
        let dearness =
            |index: &usize| (round.cost(self.bid, &round.tenants[*index]), Reverse(round.tenants[*index].slot.place));
        if let excess @ 1.. = self.over_cap(&bag) {
            let own = round.teams[self.bid.team]
                .tenants
                .iter()
                .filter(|index| self.is_prey(&round.tenants[**index]) && !bag.victims.contains(index));
            let own = own
                .map(|index| Prey { cost: dearness(index).0, tenant: *index, room: round.tenants[*index].need })
                .collect();
            let need = Amount { gpus: excess.unsigned_abs(), ..Amount::default() };
            self.choose(&bag, own, Room::default(), need.into())?
                .1
                .iter()
                .for_each(|prey| self.toggle(&mut bag, prey.tenant));
        }
        let nodes = Vec::from_iter(BTreeSet::from_iter(round.open.iter().chain(bag.freed.keys()).copied()));
        let (mut victims, mut berths) = (Vec::from_iter(bag.victims.iter().copied()), spot.berths(shape));
        victims.sort_by_cached_key(|index| Reverse(dearness(index)));
        let spare_gpus = nodes.iter().map(|node| round.sites[*node].soon().gpus().clamp(0, 1 << 40)).sum::<i64>();
        for victim in victims {
            self.toggle(&mut bag, victim);
            let is_too_little = spare_gpus + bag.taken.values().sum::<i64>() < self.bid.need().gpus();
            if is_too_little || self.over_cap(&bag) > 0 {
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
