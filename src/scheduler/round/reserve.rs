//! Keeping quota and nodes for a task that cannot start yet, and who may pass it all the same.

use std::collections::{BTreeMap, BinaryHeap};

use foldhash::HashSet;
use smallvec::SmallVec;

use super::{
    Bid, Round, Stage, Tenant, View,
    team::{QuotaHold, part_against},
};
use crate::{
    proto::TaskKind,
    scheduler::{
        Millis,
        fleet::{Berth, Choice, Spot},
        millis,
        room::Room,
    },
};

/// Holds on the nodes of one GPU type, for each of: firm ones within quota, other ones within quota, and borrowers'.
/// More would leave more GPUs idle.
const HOLDS_PER_TYPE: usize = 2;

/// When there will be room.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Due {
    /// If so, it also waits for a task that has no limit, and `time` is only the earliest.
    pub is_open_ended: bool,
    pub time: Millis,
}

#[derive(Clone, Copy)]
pub struct Hold<'a> {
    pub bid: Bid<'a>,
    pub due: Due,
    /// If not, it binds only preemptible tasks.
    is_firm: bool,
    /// Whether it is preemptible, and would take its team past its quota.
    borrows: bool,
    /// Its team's, when its turn came.
    share: (i64, i64),
    kind: Option<usize>,
}

/// What is free, and what comes free when.
struct Prospect {
    free: Room,
    /// In order.
    dated: SmallVec<[(Millis, Room); 8]>,
    undated: Room,
}

impl Prospect {
    fn new(free: Room, releases: impl Iterator<Item = (Option<Millis>, Room)>) -> Self {
        let mut prospect = Self { free, dated: SmallVec::new(), undated: Room::default() };
        for (time, room) in releases {
            match time {
                Some(time) => prospect.dated.push((time, room)),
                None => prospect.undated += room,
            }
        }
        prospect.dated.sort_by_key(|(time, _)| *time);
        prospect
    }

    fn due(&self, need: Room, now: Millis) -> Option<Due> {
        let from = |start: Room, is_open_ended| {
            let steps = self.dated.iter().scan(start, |sum, (time, room)| {
                *sum += *room;
                Some((*time, *sum))
            });
            let (time, _) = [(now, start)].into_iter().chain(steps).find(|(_, room)| room.covers(need))?;
            Some(Due { is_open_ended, time })
        };
        from(self.free, false).or_else(|| from(self.free + self.undated, true))
    }

    /// What is certainly free by then.
    fn at(&self, time: Millis) -> Room {
        self.free + self.dated.iter().take_while(|(end, _)| *end <= time).map(|(_, room)| *room).sum()
    }
}

impl<'a> Round<'a> {
    /// When a tenant no longer stands in the way of `bid`, if that is known.
    pub fn release(&self, bid: &Bid, tenant: &Tenant) -> Option<Millis> {
        let yields = tenant.preemptible
            && !tenant.is_leaving()
            && tenant.stage != Stage::Coming
            && outranks(bid, tenant.team, tenant.slot.priority.0);
        tenant.end.into_iter().chain(yields.then_some(tenant.ripe.max(self.now))).min()
    }

    pub fn binds(&self, Hold { bid: head, due, is_firm, borrows, share, .. }: &Hold, bid: &Bid) -> bool {
        let preemptible = bid.ask.demand.preemptible;
        // True of all that come later in a round. An explanation also asks for those that came earlier.
        let is_behind = if head.team == bid.team {
            head.order() < bid.order()
        } else {
            !head.ask.demand.preemptible || (preemptible && *share <= self.teams[bid.team].share())
        };
        let ends_in_time = bid.ask.run_time.is_some_and(|limit| self.now + millis(limit) <= due.time);
        let yields_in_time = preemptible
            && outranks(head, bid.team, bid.slot.priority.0)
            && (due.is_open_ended || self.now + self.min_run_time <= due.time);
        // It would only evict the other, once that had started.
        let is_owed = || *borrows && head.team != bid.team && self.teams[bid.team].has_quota_for(bid.ask);
        head.task != bid.task
            && is_behind
            && (*is_firm || preemptible)
            && !ends_in_time
            && !yields_in_time
            && !is_owed()
    }

    /// A bit for each hold on nodes that binds it.
    pub fn binding(&self, bid: &Bid) -> u64 {
        self.holds.iter().enumerate().map(|(index, hold)| u64::from(self.binds(hold, bid)) << index).sum()
    }

    /// The most that those holds leave of a node.
    pub fn spare(&self, node: usize, binding: u64) -> Room {
        let holds = self.sites[node].holds.iter().filter(|(hold, _)| binding >> hold & 1 == 1);
        holds.fold(Room::PLENTY, |least, (_, spare)| least.min(*spare))
    }

    fn binds_quota(&self, kept: &QuotaHold, bid: &Bid) -> bool {
        kept.hold.bid.ask.demand.preemptible == bid.ask.demand.preemptible && self.binds(&kept.hold, bid)
    }

    /// A hold that leaves it too little of its quota or its cap.
    pub fn keeper_of_quota(&self, bid: &Bid, choice: Choice) -> Option<&Hold<'a>> {
        let is_short = |kept: &QuotaHold| !kept.spare.covers(part_against(kept.key, choice.gpu_type, bid.need()));
        self.teams[bid.team]
            .holds
            .iter()
            .find(|kept| is_short(kept) && self.binds_quota(kept, bid))
            .map(|kept| &kept.hold)
    }

    /// For a task that is given room.
    pub(super) fn use_spare(&mut self, bid: &Bid, choice: Choice, berths: &[Berth]) {
        let binding = self.binding(bid);
        for (node, room) in berths {
            let holds = self.sites[*node].holds.iter_mut().filter(|(hold, _)| binding >> *hold & 1 == 1);
            holds.for_each(|(_, spare)| *spare -= *room);
        }
        for index in 0..self.teams[bid.team].holds.len() {
            if self.binds_quota(&self.teams[bid.team].holds[index], bid) {
                let kept = &mut self.teams[bid.team].holds[index];
                kept.spare -= part_against(kept.key, choice.gpu_type, bid.need());
            }
        }
    }

    fn prospect_of_quota(&self, bid: &Bid, choice: Choice) -> Prospect {
        let (team, preemptible) = (&self.teams[bid.team], bid.ask.demand.preemptible);
        let key = team.key(preemptible, choice.gpu_type);
        let peers = team.tenants.iter().map(|index| &self.tenants[*index]).filter(|it| it.preemptible == preemptible);
        let releases = peers.map(|it| (self.release(bid, it), part_against(key, it.gpu_type, it.need)));
        Prospect::new(team.left(bid.ask, choice.gpu_type), releases)
    }

    fn prospect_of_node(&self, bid: &Bid, node: usize) -> Prospect {
        let site = &self.sites[node];
        let releases = site.tenants.iter().map(|(index, room)| (self.release(bid, &self.tenants[*index]), *room));
        Prospect::new(site.free - site.promised - site.reserved, releases)
    }

    /// Smaller is sooner. Where no limit says when, it is the node that lacks the least: that only gets closer, so the
    /// choice lasts. Notebooks and the like may never end, so their nodes come last.
    fn wait_on(&self, bid: &Bid, node: usize, prospect: &Prospect, need: Room) -> Option<(u8, i64, i64)> {
        let due = prospect.due(need, self.now)?;
        if !due.is_open_ended {
            return Some((0, due.time, prospect.free.gpus()));
        }
        let is_lasting = |tenant: &Tenant| tenant.ask.kind != TaskKind::Job && self.release(bid, tenant).is_none();
        let lasting = self.sites[node].tenants.iter().filter(|(index, _)| is_lasting(&self.tenants[*index]));
        let (known, lasting) = (prospect.at(Millis::MAX), lasting.map(|(_, room)| *room).sum());
        Some((
            1 + u8::from(!(known + prospect.undated - lasting).covers(need)),
            (need - known).gpus(),
            (need - known).cpu(),
        ))
    }

    /// Cheaper than a `Prospect`.
    fn has_room_by(&self, bid: &Bid, node: usize, need: Room, time: Millis, outranks_none: bool) -> bool {
        let site = &self.sites[node];
        // Large tasks need whole nodes, which shows without a look at the tenants.
        if need.gpus() >= site.ours.gpus().max(1) && site.cleared[usize::from(outranks_none)] > time {
            return false;
        }
        let gone = site
            .tenants
            .iter()
            .filter(|(index, _)| self.release(bid, &self.tenants[*index]).is_some_and(|end| end <= time));
        gone.fold(site.free - site.promised - site.reserved, |sum, (_, room)| sum + *room).covers(need)
    }

    /// The nodes that have room first.
    fn soonest<'b>(&self, bid: &Bid, choice: Choice<'b>) -> Option<Spot<'b>> {
        let (mut spot, mut taken) = (Spot::blank(&bid.ask.shape, choice), BTreeMap::<usize, Room>::new());
        let own = self.teams[bid.team]
            .tenants
            .iter()
            .flat_map(|index| self.tenants[*index].berths.iter().map(|(node, _)| *node));
        let own = HashSet::from_iter(own.filter(|_| bid.ask.demand.preemptible));
        // With one node, every replica is on it already.
        for (group, sites) in self.fleet.in_turn(&bid.ask.shape, choice).into_iter().filter(|_| self.sites.len() > 1) {
            let (mut best, each, count) = (BinaryHeap::new(), Room::from(group.need), group.ranks.len());
            for (node, appeal) in self.fleet.all.iter().filter_map(|node| Some((*node, sites.appeal(*node)?))) {
                let mut need = taken.get(&node).copied().unwrap_or_default();
                if let Some(&((0, last, _), _, _)) = best.peek().filter(|_| best.len() == count)
                    && !self.has_room_by(
                        bid,
                        node,
                        need + each,
                        last,
                        bid.ask.demand.preemptible && !own.contains(&node),
                    )
                {
                    continue;
                }
                let prospect = self.prospect_of_node(bid, node);
                for _ in 0..count {
                    need += each;
                    let Some(wait) = self.wait_on(bid, node, &prospect, need) else { break };
                    best.push((wait, -appeal, node));
                    if best.len() > count {
                        best.pop();
                    }
                }
            }
            if best.len() < count {
                return None;
            }
            for (rank, (.., node)) in group.ranks.iter().zip(best) {
                spot.nodes[*rank] = node;
                *taken.entry(node).or_default() += each;
            }
        }
        Some(spot)
    }

    fn hold(&self, bid: &Bid<'a>, due: Due, is_firm: bool, choice: Choice) -> Hold<'a> {
        Hold {
            bid: *bid,
            due,
            is_firm,
            borrows: bid.ask.demand.preemptible && !self.may_reclaim(bid, choice),
            share: self.teams[bid.team].share(),
            kind: choice.kind,
        }
    }

    pub(super) fn has_slot(&self, preemptible: bool, is_firm: bool, kind: Option<usize>) -> bool {
        let alike = self
            .holds
            .iter()
            .filter(|it| (it.is_firm, it.kind) == (is_firm, kind) && it.bid.ask.demand.preemptible == preemptible);
        alike.count() < HOLDS_PER_TYPE && self.holds.len() < u64::BITS as usize
    }

    fn plan_hold(
        &self,
        bid: &Bid<'a>,
        choice: Choice<'a>,
        is_firm: bool,
    ) -> Option<(Hold<'a>, Vec<(Berth, Prospect)>)> {
        if !self.has_slot(bid.ask.demand.preemptible, is_firm, choice.kind)
            || !self.has_room(bid, choice, View::Unreserved)
        {
            return None;
        }
        let berths =
            self.soonest(bid, choice).or_else(|| self.find(bid, choice, View::Unreserved, 0))?.berths(&bid.ask.shape);
        let berths = Vec::from_iter(berths.into_iter().map(|berth| (berth, self.prospect_of_node(bid, berth.0))));
        let dues: Vec<_> =
            berths.iter().map(|((_, need), prospect)| prospect.due(*need, self.now)).collect::<Option<_>>()?;
        let due = Due {
            is_open_ended: dues.iter().any(|due| due.is_open_ended),
            time: dues.iter().map(|due| due.time).max()?,
        };
        Some((self.hold(bid, due, is_firm, choice), berths))
    }

    /// Returns when they are free, their GPU type, and the GPUs that this leaves idle.
    fn keep_nodes(&mut self, bid: &Bid<'a>, choices: &[Choice<'a>], is_firm: bool) -> Option<(Due, Choice<'a>, i64)> {
        let plans = choices.iter().filter_map(|choice| Some((self.plan_hold(bid, *choice, is_firm)?, *choice)));
        let ((hold, berths), choice) = plans.min_by_key(|((hold, _), _)| hold.due)?;
        for ((node, need), prospect) in &berths {
            self.sites[*node].holds.push((self.holds.len(), prospect.at(hold.due.time) - *need));
            self.sites[*node].reserved += *need;
        }
        self.holds.push(hold);
        Some((hold.due, choice, berths.iter().map(|(_, prospect)| prospect.free.gpus().max(0)).sum()))
    }

    /// Keeps its quota for it and, once it has that, its nodes. Returns whether that leaves GPUs idle, or `None` if
    /// nothing is kept.
    pub(super) fn reserve(&mut self, bid: &Bid<'a>, is_firm: bool) -> Option<bool> {
        let choices = self.choices(bid);
        let within = Vec::from_iter(choices.iter().copied().filter(|choice| self.is_allowed(bid, *choice)));
        let on_nodes = self.keep_nodes(bid, &within, is_firm);
        if !is_firm {
            return on_nodes.map(|_| false);
        } else if on_nodes.is_none() && !bid.ask.demand.preemptible {
            self.keep_nodes(bid, &within, false);
        }
        let (due, choice, idle) = on_nodes.or_else(|| {
            let possible = choices.into_iter().filter(|choice| self.has_room(bid, *choice, View::Ever));
            let dues = possible
                .filter_map(|choice| Some((self.prospect_of_quota(bid, choice).due(bid.need(), self.now)?, choice)));
            let (due, choice) = dues.min_by_key(|(due, _)| *due)?;
            let left = self.teams[bid.team].left(bid.ask, choice.gpu_type);
            Some((due, choice, if left.covers(bid.need()) { 0 } else { left.gpus() }))
        })?;
        let (hold, spare) =
            (self.hold(bid, due, true, choice), self.prospect_of_quota(bid, choice).at(due.time) - bid.need());
        let team = &mut self.teams[bid.team];
        team.holds.push(QuotaHold { hold, key: team.key(bid.ask.demand.preemptible, choice.gpu_type), spare });
        Some(idle > 0 && bid.need().gpus() > 1)
    }
}

/// Whether `bid` may evict a preemptible task of that team and priority, whatever the quotas are.
pub fn outranks(bid: &Bid, team: usize, priority: i32) -> bool {
    !bid.ask.demand.preemptible || (bid.team == team && bid.slot.priority.0 > priority)
}
