//! Who may be evicted for whom, and at what cost.

use std::collections::BTreeSet;

use super::{
    AdmissionStage, AdmittedTask, Candidate, CapacityView, Reservation, SchedulingCycle,
    backfill::may_preempt_by_priority,
    victim_selection::{PreemptionPlan, VictimSearch},
};
use crate::{
    domain::lifecycle::Cause,
    proto::Reason,
    scheduler::{
        Preemption, PreemptionVictim, SchedulingDecision,
        placement::{GangPlacement, GpuTypeChoice},
        resources::Resources,
    },
};

/// More than any lost work.
pub const LAST_RESORT_COST: u64 = 1 << 50;

impl<'a> SchedulingCycle<'a> {
    /// The GPU-milliseconds that are lost. A task that could in turn evict another is a last resort, since then both
    /// would lose theirs.
    pub(super) fn preemption_cost(&self, bid: &Candidate, tenant: &AdmittedTask) -> u64 {
        let (team, ran) =
            (&self.vc_usage[tenant.vc_index], tenant.started_at.map_or(0, |start| (self.now - start).max(0)));
        let work = if tenant.resources.gpus() > 0 { ran.saturating_mul(tenant.resources.gpus()) } else { ran / 16 };
        let is_within_quota = tenant.vc_index != bid.vc_index
            && tenant.resources.gpus() > 0
            && team.borrowed_gpus(tenant.gpu_type, false) <= 0;
        let could_evict =
            is_within_quota || team.lowest_victim_priority.is_some_and(|lowest| lowest < tenant.queue_key.priority.0);
        1 + work.unsigned_abs().min(LAST_RESORT_COST / 2) + if could_evict { LAST_RESORT_COST } else { 0 }
    }

    /// Whether its team would still be within its quota with it, counting all its tasks.
    pub(super) fn may_reclaim(&self, bid: &Candidate, choice: GpuTypeChoice) -> bool {
        let gpus = bid.resources().gpus();
        gpus > 0 && self.vc_usage[bid.vc_index].borrowed_gpus(choice.gpu_type, true) + gpus <= 0
    }

    /// By how many GPUs a preemptible task's team may grow through evicting its own. While another team waits for its
    /// quota, not past its own: that team would take it back, and the two could evict for ever.
    pub(super) fn max_growth_by_preemption(&self, bid: &Candidate, choice: GpuTypeChoice) -> i64 {
        let contenders = self.vcs_awaiting_quota.get_or_init(|| {
            let lanes = self.scheduler.queue.subqueues.keys().filter(|key| key.preemptible);
            let owed = lanes.filter_map(|key| Some((self.vc_index_of(key.vc), key.gpu_type.as_ref()?)));
            let mut teams = Vec::from_iter(
                owed.filter(|(team, gpu_type)| self.vc_usage[*team].unused_quota_gpus(gpu_type) > 0)
                    .map(|(team, _)| team)
                    .take(16),
            );
            teams.dedup();
            teams
        });
        let is_contested = bid.request.demand.is_preemptible && contenders.iter().any(|team| *team != bid.vc_index);
        if is_contested {
            (-self.vc_usage[bid.vc_index].borrowed_gpus(choice.gpu_type, false)).max(0)
        } else {
            i64::MAX
        }
    }

    pub(super) fn has_failed_to_reclaim(&self, bid: &Candidate, choice: GpuTypeChoice) -> bool {
        self.failed_searches.borrow().contains(&(
            bid.request.shape.id,
            choice.type_index,
            None,
            self.blocking_reservations(bid),
        ))
    }

    pub(super) fn reclaimable_by_node(&self) -> &[Resources] {
        self.reclaimable_cache.get_or_init(|| {
            let mut borrowed = vec![Resources::default(); self.node_usage.len()];
            let evictable =
                self.admitted_tasks.iter().filter(|it| self.is_preemptible_now(it) && it.resources.gpus() > 0);
            for tenant in evictable.filter(|it| self.vc_usage[it.vc_index].borrowed_gpus(it.gpu_type, false) > 0) {
                tenant.allocations.iter().for_each(|(node, room)| borrowed[*node] += *room);
            }
            borrowed
        })
    }

    pub(super) fn plan_preemption<'b>(
        &self,
        bid: &Candidate<'b>,
        choice: GpuTypeChoice<'b>,
        binding: u64,
    ) -> Option<PreemptionPlan<'b>> {
        let (team, gpus) = (&self.vc_usage[bid.vc_index], bid.resources().gpus());
        let has_lower =
            team.lowest_victim_priority.is_some_and(|lowest| may_preempt_by_priority(bid, bid.vc_index, lowest));
        let may_reclaim = self.may_reclaim(bid, choice);
        if !bid.request.shape.may_preempt || (bid.request.demand.is_preemptible && !has_lower && !may_reclaim) {
            return None;
        }

        let is_lenient = |hold: &Reservation| {
            hold.candidate.request.demand.is_preemptible && hold.candidate.vc_index != bid.vc_index
        };
        let lenient = binding
            & self
                .node_reservations
                .iter()
                .enumerate()
                .map(|(index, hold)| u64::from(is_lenient(hold)) << index)
                .sum::<u64>();
        let hunt = |reclaims| VictimSearch {
            cycle: self,
            preemptor: bid,
            gpu_choice: choice,
            blocking_reservations: binding & !lenient,
            lenient_reservations: lenient,
            may_reclaim: reclaims,
        };
        if !bid.request.demand.is_preemptible {
            let with_all = self.find_gang_placement(bid, choice, CapacityView::AfterPreemption, binding)?;
            return hunt(false)
                .find_cheapest_plan(&self.node_index.all_nodes)
                .or_else(|| hunt(false).plan_for_placement(with_all));
        }
        // What fails with its own lower priorities among the victims fails for other teams without. Then only the
        // nodes of their own are worth a look.
        let search = (bid.request.shape.id, choice.type_index, None, binding);
        let could_reclaim = may_reclaim
            && team.remaining_quota_soon(bid.request, choice.gpu_type).covers(bid.resources())
            && self.fits_ignoring_reservations(bid, choice, CapacityView::AfterReclaim);
        let reclaimed = could_reclaim
            .then(|| self.search_unless_failed(search, || hunt(true).find_cheapest_plan(&self.node_index.all_nodes)))
            .flatten();
        reclaimed.or_else(|| {
            let own = team
                .admitted_tasks
                .iter()
                .map(|index| &self.admitted_tasks[*index])
                .filter(|it| hunt(false).is_eligible_victim(it));
            let (mut nodes, mut within_reach) = (Vec::new(), 0);
            for tenant in own {
                nodes.extend(tenant.allocations.iter().map(|(node, _)| *node));
                within_reach += tenant.resources.gpus();
            }
            let free = || {
                self.nodes_with_free_gpus
                    .iter()
                    .map(|node| self.node_usage[*node].free_soon().gpus().max(0))
                    .fold(0, i64::saturating_add)
            };
            if nodes.is_empty() || (!may_reclaim && within_reach < gpus && free() < gpus - within_reach) {
                return None;
            }
            nodes.extend(&self.nodes_with_free_gpus);
            nodes.sort_unstable();
            nodes.dedup();
            hunt(may_reclaim).find_cheapest_plan(&nodes)
        })
    }

    pub(super) fn preempt_victims(&mut self, bid: &Candidate<'a>, spot: &GangPlacement<'a>, victims: &[usize]) {
        let mut told = Vec::new();
        for index in victims {
            let tenant = &mut self.admitted_tasks[*index];
            (tenant.stage, tenant.latest_end) = (AdmissionStage::Stopping, Some(self.now));
            for &(node, room) in tenant.allocations.iter() {
                self.node_usage[node].preemptible_now -= room;
                self.node_usage[node].all_gpus_free_at[1] = 0;
                self.node_usage[node].releasing += room;
                if let Err(place) = self.nodes_with_free_gpus.binary_search(&node) {
                    self.nodes_with_free_gpus.insert(place, node);
                }
            }
            self.vc_usage[tenant.vc_index].count_as_releasing(tenant);
            // Its owner may have no right to know of the other task, or of its virtual cluster.
            let why = match (tenant.vc_index == bid.vc_index, bid.request.demand.is_preemptible) {
                (true, true) => {
                    format!("a task of its virtual cluster with priority {} needs the room", bid.queue_key.priority.0)
                }
                (true, false) => "a task within its virtual cluster's quota needs the room".to_owned(),
                (false, _) => "another virtual cluster needs its quota back".to_owned(),
            };
            let cause = Cause::new(Reason::Preempted, format!("Preempted: {why}"));
            told.push(PreemptionVictim { task: tenant.task, attempt: tenant.attempt, cause });
        }
        for team in BTreeSet::from_iter(victims.iter().map(|index| self.admitted_tasks[*index].vc_index)) {
            let left = self.vc_usage[team]
                .admitted_tasks
                .iter()
                .map(|index| &self.admitted_tasks[*index])
                .filter(|it| self.is_preemptible_now(it));
            self.vc_usage[team].lowest_victim_priority = left.map(|tenant| tenant.queue_key.priority.0).min();
        }
        self.failed_searches.get_mut().clear();
        self.reclaimable_cache.take();
        self.allocate_to_candidate(bid, spot, AdmissionStage::AwaitingResources);
        self.decisions.push(SchedulingDecision::Preempt(Preemption {
            preemptor: bid.task,
            assignment: self.node_index.placement_to_assignment(spot),
            victims: told,
        }));
    }
}
