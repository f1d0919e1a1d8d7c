//! Who may be evicted for whom, and at what cost.

use std::collections::BTreeSet;

use super::{
    Bid, Hold, Round, Stage, Tenant, View,
    reserve::outranks,
    victims::{Hunt, Plan},
};
use crate::{
    domain::lifecycle::Cause,
    proto::Reason,
    scheduler::{
        Decision, Eviction, Victim,
        fleet::{Choice, Spot},
        room::Room,
    },
};

/// More than any lost work.
pub const LAST_RESORT: u64 = 1 << 50;

impl<'a> Round<'a> {
    /// The GPU-milliseconds that are lost. A task that could in turn evict another is a last resort, since then both
    /// would lose theirs.
    pub(super) fn cost(&self, bid: &Bid, tenant: &Tenant) -> u64 {
        let (team, ran) = (&self.teams[tenant.team], tenant.started.map_or(0, |start| (self.now - start).max(0)));
        let work = if tenant.need.gpus() > 0 { ran.saturating_mul(tenant.need.gpus()) } else { ran / 16 };
        let is_within_quota =
            tenant.team != bid.team && tenant.need.gpus() > 0 && team.borrowed(tenant.gpu_type, false) <= 0;
        let could_evict = is_within_quota || team.lowest.is_some_and(|lowest| lowest < tenant.slot.priority.0);
        1 + work.unsigned_abs().min(LAST_RESORT / 2) + if could_evict { LAST_RESORT } else { 0 }
    }

    /// Whether its team would still be within its quota with it, counting all its tasks.
    pub(super) fn may_reclaim(&self, bid: &Bid, choice: Choice) -> bool {
        let gpus = bid.need().gpus();
        gpus > 0 && self.teams[bid.team].borrowed(choice.gpu_type, true) + gpus <= 0
    }

    /// By how many GPUs a preemptible task's team may grow through evicting its own. While another team waits for its
    /// quota, not past its own: that team would take it back, and the two could evict for ever.
    pub(super) fn leeway(&self, bid: &Bid, choice: Choice) -> i64 {
        let contenders = self.contenders.get_or_init(|| {
            let lanes = self.scheduler.queue.lanes.keys().filter(|key| key.preemptible);
            let owed = lanes.filter_map(|key| Some((self.team_of(key.vc), key.gpu_type.as_ref()?)));
            let mut teams = Vec::from_iter(
                owed.filter(|(team, gpu_type)| self.teams[*team].unused(gpu_type) > 0).map(|(team, _)| team).take(16),
            );
            teams.dedup();
            teams
        });
        let is_contested = bid.ask.demand.preemptible && contenders.iter().any(|team| *team != bid.team);
        if is_contested { (-self.teams[bid.team].borrowed(choice.gpu_type, false)).max(0) } else { i64::MAX }
    }

    pub(super) fn has_failed_to_reclaim(&self, bid: &Bid, choice: Choice) -> bool {
        self.failures.borrow().contains(&(bid.ask.shape.id, choice.kind, None, self.binding(bid)))
    }

    pub(super) fn borrowed(&self) -> &[Room] {
        self.borrowed.get_or_init(|| {
            let mut borrowed = vec![Room::default(); self.sites.len()];
            let evictable = self.tenants.iter().filter(|it| self.is_evictable(it) && it.need.gpus() > 0);
            for tenant in evictable.filter(|it| self.teams[it.team].borrowed(it.gpu_type, false) > 0) {
                tenant.berths.iter().for_each(|(node, room)| borrowed[*node] += *room);
            }
            borrowed
        })
    }

    pub(super) fn plan_eviction<'b>(&self, bid: &Bid<'b>, choice: Choice<'b>, binding: u64) -> Option<Plan<'b>> {
        let (team, gpus) = (&self.teams[bid.team], bid.need().gpus());
        let has_lower = team.lowest.is_some_and(|lowest| outranks(bid, bid.team, lowest));
        let may_reclaim = self.may_reclaim(bid, choice);
        if !bid.ask.shape.may_evict || (bid.ask.demand.preemptible && !has_lower && !may_reclaim) {
            return None;
        }

        let is_lenient = |hold: &Hold| hold.bid.ask.demand.preemptible && hold.bid.team != bid.team;
        let lenient = binding
            & self.holds.iter().enumerate().map(|(index, hold)| u64::from(is_lenient(hold)) << index).sum::<u64>();
        let hunt = |reclaims| Hunt { round: self, bid, choice, binding: binding & !lenient, lenient, reclaims };
        if !bid.ask.demand.preemptible {
            let with_all = self.find(bid, choice, View::Evicted, binding)?;
            return hunt(false).plan(&self.fleet.all).or_else(|| hunt(false).clear(with_all));
        }
        // What fails with its own lower priorities among the victims fails for other teams without. Then only the
        // nodes of their own are worth a look.
        let search = (bid.ask.shape.id, choice.kind, None, binding);
        let could_reclaim = may_reclaim
            && team.left_soon(bid.ask, choice.gpu_type).covers(bid.need())
            && self.has_room(bid, choice, View::Reclaimed);
        let reclaimed = could_reclaim.then(|| self.remembering(search, || hunt(true).plan(&self.fleet.all))).flatten();
        reclaimed.or_else(|| {
            let own = team.tenants.iter().map(|index| &self.tenants[*index]).filter(|it| hunt(false).is_prey(it));
            let (mut nodes, mut within_reach) = (Vec::new(), 0);
            for tenant in own {
                nodes.extend(tenant.berths.iter().map(|(node, _)| *node));
                within_reach += tenant.need.gpus();
            }
            let free =
                || self.open.iter().map(|node| self.sites[*node].soon().gpus().max(0)).fold(0, i64::saturating_add);
            if nodes.is_empty() || (!may_reclaim && within_reach < gpus && free() < gpus - within_reach) {
                return None;
            }
            nodes.extend(&self.open);
            nodes.sort_unstable();
            nodes.dedup();
            hunt(may_reclaim).plan(&nodes)
        })
    }

    pub(super) fn evict(&mut self, bid: &Bid<'a>, spot: &Spot<'a>, victims: &[usize]) {
        let mut told = Vec::new();
        for index in victims {
            let tenant = &mut self.tenants[*index];
            (tenant.stage, tenant.end) = (Stage::Stopping, Some(self.now));
            for &(node, room) in tenant.berths.iter() {
                self.sites[node].evictable -= room;
                self.sites[node].cleared[1] = 0;
                self.sites[node].leaving += room;
                if let Err(place) = self.open.binary_search(&node) {
                    self.open.insert(place, node);
                }
            }
            self.teams[tenant.team].let_go(tenant);
            // Its owner may have no right to know of the other task, or of its virtual cluster.
            let why = match (tenant.team == bid.team, bid.ask.demand.preemptible) {
                (true, true) => {
                    format!("a task of its virtual cluster with priority {} needs the room", bid.slot.priority.0)
                }
                (true, false) => "a task within its virtual cluster's quota needs the room".to_owned(),
                (false, _) => "another virtual cluster needs its quota back".to_owned(),
            };
            let cause = Cause::new(Reason::Preempted, format!("Preempted: {why}"));
            told.push(Victim { task: tenant.task, attempt: tenant.attempt, cause });
        }
        for team in BTreeSet::from_iter(victims.iter().map(|index| self.tenants[*index].team)) {
            let left =
                self.teams[team].tenants.iter().map(|index| &self.tenants[*index]).filter(|it| self.is_evictable(it));
            self.teams[team].lowest = left.map(|tenant| tenant.slot.priority.0).min();
        }
        self.failures.get_mut().clear();
        self.borrowed.take();
        self.seat(bid, spot, Stage::Coming);
        self.decisions.push(Decision::Evict(Eviction {
            heir: bid.task,
            assignment: self.fleet.assignment(spot),
            victims: told,
        }));
    }
}
