//! One round of decisions: who holds what now, and the waiting tasks in their order against that.

mod evict;
mod judge;
mod looks;
mod order;
mod reserve;
mod subsets;
mod team;
mod victims;

use std::{
    borrow::Cow,
    cell::{OnceCell, RefCell},
};

use foldhash::HashSet;
pub use judge::{Verdict, View};
pub use looks::Looks;
pub use order::{Bid, order};
pub use reserve::Hold;
use smallvec::SmallVec;
pub use team::Team;

use super::{
    Ask, Decision, Holder, Mark, Millis, Scheduler,
    fleet::{Berth, Fleet, Spot},
    millis,
    queue::Slot,
    room::Room,
    team_of,
};
use crate::domain::{id::TaskId, node::Node, vc::VcId};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stage {
    /// It waits for those that leave, and what they free is its own.
    Coming,
    /// Admitted in this round.
    Fresh,
    Staying,
    /// Its `max_run_time` ends so soon that it is waited for, and not evicted.
    Ending,
    Stopping,
}

/// A task that has room on the nodes, or is promised some.
pub struct Tenant<'a> {
    pub task: TaskId,
    pub ask: &'a Ask,
    pub team: usize,
    pub slot: Slot,
    pub attempt: i32,
    pub preemptible: bool,
    pub gpu_type: &'a str,
    pub need: Room,
    pub berths: Cow<'a, [Berth]>,
    pub stage: Stage,
    pub admitted: Millis,
    pub started: Option<Millis>,
    /// When it is to be gone at the latest.
    pub end: Option<Millis>,
    /// When it has had its minimum run time.
    pub ripe: Millis,
}

impl Tenant<'_> {
    pub fn is_leaving(&self) -> bool {
        matches!(self.stage, Stage::Ending | Stage::Stopping)
    }
}

#[derive(Default)]
pub struct Site {
    /// What other people's pods leave.
    ours: Room,
    pub free: Room,
    leaving: Room,
    pub promised: Room,
    /// What tasks hold that could be evicted now.
    evictable: Room,
    /// By all holds together.
    reserved: Room,
    pub tenants: SmallVec<[(usize, Room); 4]>,
    /// Its last GPU is not free before this: if all preemptible tasks yield and if none does.
    cleared: [Millis; 2],
    /// For each hold on it, what those whom that binds may still take.
    pub holds: Vec<(usize, Room)>,
}

impl Site {
    /// Once those have gone that leave, and those have come that wait for them.
    fn soon(&self) -> Room {
        self.free + self.leaving - self.promised
    }

    pub fn usable(&self) -> Room {
        self.free.min(self.soon())
    }
}

pub struct Round<'a> {
    pub scheduler: &'a Scheduler,
    pub fleet: &'a Fleet,
    pub now: Millis,
    min_run_time: Millis,
    pub sites: Vec<Site>,
    /// At least the nodes that have a GPU free now or soon.
    open: Vec<usize>,
    pub tenants: Vec<Tenant<'a>>,
    /// By virtual cluster.
    pub teams: Vec<Team<'a>>,
    /// Those on nodes.
    pub holds: Vec<Hold<'a>>,
    /// Searches that have failed, so that tasks of one shape cost one.
    failures: RefCell<HashSet<judge::Search>>,
    /// By node: what could be evicted now of virtual clusters that are past their quotas.
    borrowed: OnceCell<Vec<Room>>,
    /// Some of the teams that have preemptible tasks waiting, and quota unused.
    contenders: OnceCell<Vec<usize>>,
    /// When the next reservation falls due.
    next_due: Millis,
    /// For the next round: by team and class, what a look has found.
    pub looks: Vec<(usize, bool, Option<looks::Look>)>,
    pub decisions: Vec<Decision>,
}

impl<'a> Round<'a> {
    pub fn play(scheduler: &'a Scheduler) -> Self {
        let site = |node: &Node| {
            let ours = Room::from(node.offer) - node.taken.into();
            Site { ours, free: ours, ..Site::default() }
        };
        let mut round = Self {
            scheduler,
            fleet: &scheduler.fleet,
            now: scheduler.now.as_millisecond(),
            min_run_time: millis(scheduler.settings.min_run_time),
            sites: scheduler.fleet.nodes().iter().map(site).collect(),
            open: Vec::new(),
            tenants: Vec::with_capacity(scheduler.holders.len() + 16),
            teams: Team::all(scheduler),
            holds: Vec::new(),
            failures: RefCell::default(),
            borrowed: OnceCell::new(),
            contenders: OnceCell::new(),
            next_due: Millis::MAX,
            looks: Vec::new(),
            decisions: Vec::new(),
        };
        let mut team = 0;
        for ((vc, _), holder) in &scheduler.holders {
            team = if round.teams[team].vc == *vc { team } else { round.team_of(*vc) };
            round.add_holder(team, holder);
        }
        round.open = round.fleet.all.iter().copied().filter(|node| round.sites[*node].soon().gpus() > 0).collect();
        round.serve_heirs();
        round.serve(false);
        round.serve(true);
        round
    }

    /// When a task that is too young to evict no longer is, or one that waits is old enough for a reservation.
    pub fn wake(&self) -> Option<Millis> {
        let young = self.tenants.iter().filter(|it| it.preemptible && it.stage == Stage::Staying && it.ripe > self.now);
        young
            .map(|tenant| tenant.ripe)
            .chain([self.next_due])
            .min()
            .filter(|time| *time < Millis::MAX && !self.scheduler.queue.lanes.is_empty())
    }

    pub fn team_of(&self, vc: VcId) -> usize {
        team_of(&self.scheduler.rules, vc)
    }

    pub fn is_evictable(&self, tenant: &Tenant) -> bool {
        tenant.preemptible && tenant.stage == Stage::Staying && tenant.ripe <= self.now
    }

    fn add_holder(&mut self, team: usize, holder: &'a Holder) {
        let Holder { task, tenure, berths, need, preemptible, gpu_type, run_time } = holder;
        let (ask, started) = (&*tenure.ask, tenure.started.map(|time| time.as_millisecond()));
        let end = run_time.map(|limit| (started.unwrap_or(self.now) + limit).max(self.now));
        let stage = match end {
            _ if tenure.stopping => Stage::Stopping,
            Some(end) if started.is_some() && end <= self.now + self.min_run_time => Stage::Ending,
            _ => Stage::Staying,
        };
        let admitted = tenure.admitted.as_millisecond();
        let tenant = Tenant {
            task: *task,
            ask,
            team,
            slot: Slot { priority: tenure.rank.priority, reserved: Default::default(), place: tenure.rank.place },
            attempt: tenure.attempt,
            preemptible: *preemptible,
            gpu_type,
            need: *need,
            berths: berths[..].into(),
            admitted,
            stage,
            started,
            end: if tenure.stopping { Some(self.now) } else { end },
            ripe: started.unwrap_or(admitted) + self.min_run_time,
        };
        self.add(tenant);
    }

    fn add(&mut self, tenant: Tenant<'a>) {
        let (index, is_evictable) = (self.tenants.len(), self.is_evictable(&tenant));
        let end = tenant.end.unwrap_or(Millis::MAX);
        let yields = if tenant.preemptible { end.min(tenant.ripe) } else { end };
        for &(node, room) in tenant.berths.iter() {
            let site = &mut self.sites[node];
            site.tenants.push((index, room));
            if room.gpus() > 0 {
                site.cleared = [site.cleared[0].max(yields), site.cleared[1].max(end)];
            }
            if tenant.stage == Stage::Coming {
                site.promised += room;
            } else {
                site.free -= room;
            }
            if tenant.is_leaving() {
                site.leaving += room;
            } else if is_evictable {
                site.evictable += room;
            }
        }

        self.teams[tenant.team].add(index, &tenant, is_evictable);
        self.tenants.push(tenant);
    }

    /// Gives a waiting task its room, now or once that is free.
    fn seat(&mut self, bid: &Bid<'a>, spot: &Spot<'a>, stage: Stage) {
        let (ask, berths) = (bid.ask, spot.berths(&bid.ask.shape));
        self.use_spare(bid, spot.choice, &berths);
        let tenant = Tenant {
            task: bid.task,
            ask,
            team: bid.team,
            slot: bid.slot,
            attempt: 0,
            preemptible: ask.demand.preemptible,
            gpu_type: spot.choice.gpu_type,
            need: ask.demand.need.into(),
            berths: berths.into_vec().into(),
            stage,
            admitted: self.now,
            started: None,
            end: ask.run_time.map(|limit| self.now + millis(limit)),
            ripe: self.now + self.min_run_time,
        };
        if let Some(uses) = self.teams[bid.team].uses.get_mut() {
            *uses.entry(&ask.owner).or_default() += self.scheduler.recent.of_live(ask.demand.need.gpus, 0);
        }
        self.add(tenant);
    }

    /// Tasks for which others were evicted keep their room, unless that is gone or no longer allowed.
    fn serve_heirs(&mut self) {
        let mut waiting = Vec::new();
        for (task, claim) in self.scheduler.heirs.values() {
            let (Mark::Heir(assignment), bid) = (&claim.mark, self.bid_of(*task, claim)) else { continue };
            let is_due = |spot: &Spot| {
                let team = &self.teams[bid.team];
                team.quota().is_some()
                    && team.left_soon(bid.ask, spot.choice.gpu_type).covers(bid.need())
                    && spot.berths(&bid.ask.shape).iter().all(|(node, need)| self.sites[*node].soon().covers(*need))
            };
            match self.fleet.spot(&bid.ask.shape, assignment).filter(is_due) {
                Some(spot) => {
                    waiting.push((self.tenants.len(), assignment));
                    self.seat(&bid, &spot, Stage::Coming);
                }
                None => self.decisions.push(Decision::Restore(*task)),
            }
        }
        for (index, assignment) in waiting {
            let heir = &mut self.tenants[index];
            let is_within_limit =
                self.teams[heir.team].left(heir.ask, heir.gpu_type).gpus() >= 0 || heir.need.gpus() == 0;
            if is_within_limit && heir.berths.iter().all(|(node, need)| self.sites[*node].free.covers(*need)) {
                for &(node, room) in heir.berths.iter() {
                    self.sites[node].promised -= room;
                    self.sites[node].free -= room;
                }
                heir.stage = Stage::Fresh;
                self.decisions.push(Decision::Admit(heir.task, (**assignment).clone()));
            }
        }
    }
}
