//! Keeping quota and nodes for a task that cannot start yet, and who may pass it all the same.

use std::collections::{BTreeMap, BinaryHeap};

use foldhash::HashSet;
use smallvec::SmallVec;

use super::{
    AdmissionStage, AdmittedTask, Candidate, CapacityView, SchedulingCycle,
    vc_usage::{QuotaReservation, part_counted_against_quota},
};
use crate::{
    proto::TaskKind,
    scheduler::{
        Millis, duration_to_millis,
        placement::{GangPlacement, GpuTypeChoice, NodeAllocation},
        resources::Resources,
    },
};

/// Holds on the nodes of one GPU type, for each of: firm ones within quota, other ones within quota, and borrowers'.
/// More would leave more GPUs idle.
const MAX_RESERVATIONS_PER_GPU_TYPE: usize = 2;

/// When there will be room.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ExpectedStart {
    /// If so, it also waits for a task that has no limit, and `time` is only the earliest.
    pub is_open_ended: bool,
    pub time: Millis,
}

#[derive(Clone, Copy)]
pub struct Reservation<'a> {
    pub candidate: Candidate<'a>,
    pub expected_start: ExpectedStart,
    /// If not, it binds only preemptible tasks.
    is_firm: bool,
    /// Whether it is preemptible, and would take its team past its quota.
    is_borrowing: bool,
    /// Its team's, when its turn came.
    vc_fair_share_ratio: (i64, i64),
    gpu_type_index: Option<usize>,
}

/// What is free, and what comes free when.
struct ResourceForecast {
    free_now: Resources,
    /// In order.
    timed_releases: SmallVec<[(Millis, Resources); 8]>,
    open_ended_releases: Resources,
}

impl ResourceForecast {
    fn new(free: Resources, releases: impl Iterator<Item = (Option<Millis>, Resources)>) -> Self {
        let mut prospect =
            Self { free_now: free, timed_releases: SmallVec::new(), open_ended_releases: Resources::default() };
        for (time, room) in releases {
            match time {
                Some(time) => prospect.timed_releases.push((time, room)),
                None => prospect.open_ended_releases += room,
            }
        }
        prospect.timed_releases.sort_by_key(|(time, _)| *time);
        prospect
    }

    fn earliest_start(&self, need: Resources, now: Millis) -> Option<ExpectedStart> {
        let from = |start: Resources, is_open_ended| {
            let steps = self.timed_releases.iter().scan(start, |sum, (time, room)| {
                *sum += *room;
                Some((*time, *sum))
            });
            let (time, _) = [(now, start)].into_iter().chain(steps).find(|(_, room)| room.covers(need))?;
            Some(ExpectedStart { is_open_ended, time })
        };
        from(self.free_now, false).or_else(|| from(self.free_now + self.open_ended_releases, true))
    }

    /// What is certainly free by then.
    fn free_at(&self, time: Millis) -> Resources {
        self.free_now + self.timed_releases.iter().take_while(|(end, _)| *end <= time).map(|(_, room)| *room).sum()
    }
}

impl<'a> SchedulingCycle<'a> {
    /// When a tenant no longer stands in the way of `bid`, if that is known.
    pub fn release_time(&self, bid: &Candidate, tenant: &AdmittedTask) -> Option<Millis> {
        let yields = tenant.preemptible
            && !tenant.is_releasing_resources()
            && tenant.stage != AdmissionStage::AwaitingResources
            && may_preempt_by_priority(bid, tenant.vc_index, tenant.queue_key.priority.0);
        tenant.latest_end.into_iter().chain(yields.then_some(tenant.evictable_at.max(self.now))).min()
    }

    pub fn blocks_backfill(
        &self,
        Reservation {
            candidate: head,
            expected_start: due,
            is_firm,
            is_borrowing: borrows,
            vc_fair_share_ratio: share,
            ..
        }: &Reservation,
        bid: &Candidate,
    ) -> bool {
        let preemptible = bid.request.demand.is_preemptible;
        // True of all that come later in a round. An explanation also asks for those that came earlier.
        let is_behind = if head.vc_index == bid.vc_index {
            head.fair_share_key() < bid.fair_share_key()
        } else {
            !head.request.demand.is_preemptible
                || (preemptible && *share <= self.vc_usage[bid.vc_index].fair_share_ratio())
        };
        let ends_in_time =
            bid.request.max_run_time.is_some_and(|limit| self.now + duration_to_millis(limit) <= due.time);
        let yields_in_time = preemptible
            && may_preempt_by_priority(head, bid.vc_index, bid.queue_key.priority.0)
            && (due.is_open_ended || self.now + self.min_run_time <= due.time);
        // It would only evict the other, once that had started.
        let is_owed = || {
            *borrows && head.vc_index != bid.vc_index && self.vc_usage[bid.vc_index].has_unused_quota_for(bid.request)
        };
        head.task != bid.task
            && is_behind
            && (*is_firm || preemptible)
            && !ends_in_time
            && !yields_in_time
            && !is_owed()
    }

    /// A bit for each hold on nodes that binds it.
    pub fn blocking_reservations(&self, bid: &Candidate) -> u64 {
        self.node_reservations
            .iter()
            .enumerate()
            .map(|(index, hold)| u64::from(self.blocks_backfill(hold, bid)) << index)
            .sum()
    }

    /// The most that those holds leave of a node.
    pub fn node_backfill_limit(&self, node: usize, binding: u64) -> Resources {
        let holds = self.node_usage[node].backfill_limits.iter().filter(|(hold, _)| binding >> hold & 1 == 1);
        holds.fold(Resources::UNLIMITED, |least, (_, spare)| least.min(*spare))
    }

    fn blocks_quota_backfill(&self, kept: &QuotaReservation, bid: &Candidate) -> bool {
        kept.reservation.candidate.request.demand.is_preemptible == bid.request.demand.is_preemptible
            && self.blocks_backfill(&kept.reservation, bid)
    }

    /// A hold that leaves it too little of its quota or its cap.
    pub fn blocking_quota_reservation(&self, bid: &Candidate, choice: GpuTypeChoice) -> Option<&Reservation<'a>> {
        let is_short = |kept: &QuotaReservation| {
            !kept.backfill_limit.covers(part_counted_against_quota(kept.quota_key, choice.gpu_type, bid.resources()))
        };
        self.vc_usage[bid.vc_index]
            .quota_reservations
            .iter()
            .find(|kept| is_short(kept) && self.blocks_quota_backfill(kept, bid))
            .map(|kept| &kept.reservation)
    }

    /// For a task that is given room.
    pub(super) fn consume_backfill_limits(
        &mut self,
        bid: &Candidate,
        choice: GpuTypeChoice,
        berths: &[NodeAllocation],
    ) {
        let binding = self.blocking_reservations(bid);
        for (node, room) in berths {
            let holds = self.node_usage[*node].backfill_limits.iter_mut().filter(|(hold, _)| binding >> *hold & 1 == 1);
            holds.for_each(|(_, spare)| *spare -= *room);
        }
        for index in 0..self.vc_usage[bid.vc_index].quota_reservations.len() {
            if self.blocks_quota_backfill(&self.vc_usage[bid.vc_index].quota_reservations[index], bid) {
                let kept = &mut self.vc_usage[bid.vc_index].quota_reservations[index];
                kept.backfill_limit -= part_counted_against_quota(kept.quota_key, choice.gpu_type, bid.resources());
            }
        }
    }

    fn forecast_quota(&self, bid: &Candidate, choice: GpuTypeChoice) -> ResourceForecast {
        let (team, preemptible) = (&self.vc_usage[bid.vc_index], bid.request.demand.is_preemptible);
        let key = team.quota_key(preemptible, choice.gpu_type);
        let peers = team
            .admitted_tasks
            .iter()
            .map(|index| &self.admitted_tasks[*index])
            .filter(|it| it.preemptible == preemptible);
        let releases =
            peers.map(|it| (self.release_time(bid, it), part_counted_against_quota(key, it.gpu_type, it.resources)));
        ResourceForecast::new(team.remaining_quota(bid.request, choice.gpu_type), releases)
    }

    fn forecast_node(&self, bid: &Candidate, node: usize) -> ResourceForecast {
        let site = &self.node_usage[node];
        let releases = site
            .task_allocations
            .iter()
            .map(|(index, room)| (self.release_time(bid, &self.admitted_tasks[*index]), *room));
        ResourceForecast::new(site.free - site.promised - site.reserved, releases)
    }

    /// Smaller is sooner. Where no limit says when, it is the node that lacks the least: that only gets closer, so the
    /// choice lasts. Notebooks and the like may never end, so their nodes come last.
    fn node_wait_rank(
        &self,
        bid: &Candidate,
        node: usize,
        prospect: &ResourceForecast,
        need: Resources,
    ) -> Option<(u8, i64, i64)> {
        let due = prospect.earliest_start(need, self.now)?;
        if !due.is_open_ended {
            return Some((0, due.time, prospect.free_now.gpus()));
        }
        let is_lasting =
            |tenant: &AdmittedTask| tenant.request.kind != TaskKind::Job && self.release_time(bid, tenant).is_none();
        let lasting =
            self.node_usage[node].task_allocations.iter().filter(|(index, _)| is_lasting(&self.admitted_tasks[*index]));
        let (known, lasting) = (prospect.free_at(Millis::MAX), lasting.map(|(_, room)| *room).sum());
        Some((
            1 + u8::from(!(known + prospect.open_ended_releases - lasting).covers(need)),
            (need - known).gpus(),
            (need - known).cpu_millis(),
        ))
    }

    /// Cheaper than a `Prospect`.
    fn node_fits_by_time(
        &self,
        bid: &Candidate,
        node: usize,
        need: Resources,
        time: Millis,
        outranks_none: bool,
    ) -> bool {
        let site = &self.node_usage[node];
        // Large tasks need whole nodes, which shows without a look at the tenants.
        if need.gpus() >= site.schedulable.gpus().max(1) && site.all_gpus_free_at[usize::from(outranks_none)] > time {
            return false;
        }
        let gone = site
            .task_allocations
            .iter()
            .filter(|(index, _)| self.release_time(bid, &self.admitted_tasks[*index]).is_some_and(|end| end <= time));
        gone.fold(site.free - site.promised - site.reserved, |sum, (_, room)| sum + *room).covers(need)
    }

    /// The nodes that have room first.
    fn earliest_gang_placement<'b>(&self, bid: &Candidate, choice: GpuTypeChoice<'b>) -> Option<GangPlacement<'b>> {
        let (mut spot, mut taken) =
            (GangPlacement::unassigned(&bid.request.shape, choice), BTreeMap::<usize, Resources>::new());
        let own = self.vc_usage[bid.vc_index]
            .admitted_tasks
            .iter()
            .flat_map(|index| self.admitted_tasks[*index].allocations.iter().map(|(node, _)| *node));
        let own = HashSet::from_iter(own.filter(|_| bid.request.demand.is_preemptible));
        // With one node, every replica is on it already.
        for (group, sites) in self
            .node_index
            .groups_in_placement_order(&bid.request.shape, choice)
            .into_iter()
            .filter(|_| self.node_usage.len() > 1)
        {
            let (mut best, each, count) = (BinaryHeap::new(), Resources::from(group.requested), group.ranks.len());
            for (node, appeal) in self.node_index.all_nodes.iter().filter_map(|node| Some((*node, sites.score(*node)?)))
            {
                let mut need = taken.get(&node).copied().unwrap_or_default();
                if let Some(&((0, last, _), _, _)) = best.peek().filter(|_| best.len() == count)
                    && !self.node_fits_by_time(
                        bid,
                        node,
                        need + each,
                        last,
                        bid.request.demand.is_preemptible && !own.contains(&node),
                    )
                {
                    continue;
                }
                let prospect = self.forecast_node(bid, node);
                for _ in 0..count {
                    need += each;
                    let Some(wait) = self.node_wait_rank(bid, node, &prospect, need) else { break };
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

    fn new_reservation(
        &self,
        bid: &Candidate<'a>,
        due: ExpectedStart,
        is_firm: bool,
        choice: GpuTypeChoice,
    ) -> Reservation<'a> {
        Reservation {
            candidate: *bid,
            expected_start: due,
            is_firm,
            is_borrowing: bid.request.demand.is_preemptible && !self.may_reclaim(bid, choice),
            vc_fair_share_ratio: self.vc_usage[bid.vc_index].fair_share_ratio(),
            gpu_type_index: choice.type_index,
        }
    }

    pub(super) fn may_add_reservation(&self, preemptible: bool, is_firm: bool, kind: Option<usize>) -> bool {
        let alike = self.node_reservations.iter().filter(|it| {
            (it.is_firm, it.gpu_type_index) == (is_firm, kind)
                && it.candidate.request.demand.is_preemptible == preemptible
        });
        alike.count() < MAX_RESERVATIONS_PER_GPU_TYPE && self.node_reservations.len() < u64::BITS as usize
    }

    fn plan_node_reservation(
        &self,
        bid: &Candidate<'a>,
        choice: GpuTypeChoice<'a>,
        is_firm: bool,
    ) -> Option<(Reservation<'a>, Vec<(NodeAllocation, ResourceForecast)>)> {
        if !self.may_add_reservation(bid.request.demand.is_preemptible, is_firm, choice.type_index)
            || !self.fits_ignoring_reservations(bid, choice, CapacityView::Unreserved)
        {
            return None;
        }
        let berths = self
            .earliest_gang_placement(bid, choice)
            .or_else(|| self.find_gang_placement(bid, choice, CapacityView::Unreserved, 0))?
            .allocations(&bid.request.shape);
        let berths = Vec::from_iter(berths.into_iter().map(|berth| (berth, self.forecast_node(bid, berth.0))));
        let dues: Vec<_> = berths
            .iter()
            .map(|((_, need), prospect)| prospect.earliest_start(*need, self.now))
            .collect::<Option<_>>()?;
        let due = ExpectedStart {
            is_open_ended: dues.iter().any(|due| due.is_open_ended),
            time: dues.iter().map(|due| due.time).max()?,
        };
        Some((self.new_reservation(bid, due, is_firm, choice), berths))
    }

    /// Returns when they are free, their GPU type, and the GPUs that this leaves idle.
    fn reserve_nodes(
        &mut self,
        bid: &Candidate<'a>,
        choices: &[GpuTypeChoice<'a>],
        is_firm: bool,
    ) -> Option<(ExpectedStart, GpuTypeChoice<'a>, i64)> {
        let plans =
            choices.iter().filter_map(|choice| Some((self.plan_node_reservation(bid, *choice, is_firm)?, *choice)));
        let ((hold, berths), choice) = plans.min_by_key(|((hold, _), _)| hold.expected_start)?;
        for ((node, need), prospect) in &berths {
            self.node_usage[*node]
                .backfill_limits
                .push((self.node_reservations.len(), prospect.free_at(hold.expected_start.time) - *need));
            self.node_usage[*node].reserved += *need;
        }
        self.node_reservations.push(hold);
        Some((hold.expected_start, choice, berths.iter().map(|(_, prospect)| prospect.free_now.gpus().max(0)).sum()))
    }

    /// Keeps its quota for it and, once it has that, its nodes. Returns whether that leaves GPUs idle, or `None` if
    /// nothing is kept.
    pub(super) fn reserve_quota_and_nodes(&mut self, bid: &Candidate<'a>, is_firm: bool) -> Option<bool> {
        let choices = self.gpu_choices(bid);
        let within = Vec::from_iter(choices.iter().copied().filter(|choice| self.is_allowed_by_quota(bid, *choice)));
        let on_nodes = self.reserve_nodes(bid, &within, is_firm);
        if !is_firm {
            return on_nodes.map(|_| false);
        } else if on_nodes.is_none() && !bid.request.demand.is_preemptible {
            self.reserve_nodes(bid, &within, false);
        }
        let (due, choice, idle) = on_nodes.or_else(|| {
            let possible = choices
                .into_iter()
                .filter(|choice| self.fits_ignoring_reservations(bid, *choice, CapacityView::AfterAllTasksEnd));
            let dues = possible.filter_map(|choice| {
                Some((self.forecast_quota(bid, choice).earliest_start(bid.resources(), self.now)?, choice))
            });
            let (due, choice) = dues.min_by_key(|(due, _)| *due)?;
            let left = self.vc_usage[bid.vc_index].remaining_quota(bid.request, choice.gpu_type);
            Some((due, choice, if left.covers(bid.resources()) { 0 } else { left.gpus() }))
        })?;
        let (hold, spare) = (
            self.new_reservation(bid, due, true, choice),
            self.forecast_quota(bid, choice).free_at(due.time) - bid.resources(),
        );
        let team = &mut self.vc_usage[bid.vc_index];
        team.quota_reservations.push(QuotaReservation {
            reservation: hold,
            quota_key: team.quota_key(bid.request.demand.is_preemptible, choice.gpu_type),
            backfill_limit: spare,
        });
        Some(idle > 0 && bid.resources().gpus() > 1)
    }
}

/// Whether `bid` may evict a preemptible task of that team and priority, whatever the quotas are.
pub fn may_preempt_by_priority(bid: &Candidate, team: usize, priority: i32) -> bool {
    !bid.request.demand.is_preemptible || (bid.vc_index == team && bid.queue_key.priority.0 > priority)
}
