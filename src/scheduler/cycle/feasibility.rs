//! Whether one waiting task can start, as things stand in a round.

use super::{Candidate, SchedulingCycle};
use crate::scheduler::{
    placement::{GangPlacement, GpuTypeChoice},
    resources::Resources,
};

pub enum CandidateVerdict<'a> {
    Start(GangPlacement<'a>),
    /// There, once tasks that leave anyway have gone.
    AwaitRelease(GangPlacement<'a>),
    /// There, once these tenants have gone.
    Preempt(GangPlacement<'a>, Vec<usize>),
    Wait,
}

/// Which room on a node counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum CapacityView {
    FreeNow,
    FreeSoon,
    /// If all were evicted that could be.
    AfterPreemption,
    /// If those were that other virtual clusters run past their quotas.
    AfterReclaim,
    /// If all of our tasks had ended. Other people's pods may stay for ever.
    AfterAllTasksEnd,
    /// And if those with a hold had then started.
    Unreserved,
}

/// A shape, a GPU type, a view or else the hunt for borrowers, and the holds that bind.
pub type PlacementSearchKey = (u128, Option<usize>, Option<CapacityView>, u64);

impl<'a> SchedulingCycle<'a> {
    pub fn gpu_choices<'b>(&self, bid: &Candidate<'b>) -> Vec<GpuTypeChoice<'b>>
    where
        'a: 'b,
    {
        self.vc_usage[bid.vc_index]
            .active_quota()
            .map(|quota| self.node_index.gpu_choices(bid.request, quota))
            .unwrap_or_default()
    }

    /// By the quota or the cap, and by the holds on it.
    pub fn is_allowed_by_quota(&self, bid: &Candidate, choice: GpuTypeChoice) -> bool {
        self.vc_usage[bid.vc_index].remaining_quota(bid.request, choice.gpu_type).covers(bid.resources())
            && self.blocking_quota_reservation(bid, choice).is_none()
    }

    /// Remembers a failure for the round, in which room only shrinks until something is evicted.
    pub(super) fn search_unless_failed<T>(
        &self,
        search: PlacementSearchKey,
        find: impl FnOnce() -> Option<T>,
    ) -> Option<T> {
        if self.failed_searches.borrow().contains(&search) {
            return None;
        }
        let found = find();
        self.failed_searches.borrow_mut().extend(found.is_none().then_some(search));
        found
    }

    fn available_on_node(&self, node: usize, view: CapacityView) -> Resources {
        let site = &self.node_usage[node];
        match view {
            CapacityView::FreeNow => site.usable_now(),
            CapacityView::FreeSoon => site.free_soon(),
            CapacityView::AfterPreemption => site.free_soon() + site.preemptible_now,
            CapacityView::AfterReclaim => site.free_soon() + self.reclaimable_by_node()[node],
            CapacityView::AfterAllTasksEnd => site.schedulable,
            CapacityView::Unreserved => site.schedulable - site.reserved,
        }
    }

    /// Whatever the holds are.
    pub fn fits_ignoring_reservations(&self, bid: &Candidate, choice: GpuTypeChoice, view: CapacityView) -> bool {
        let has_room = || {
            self.node_index
                .gang_fits(&bid.request.shape, choice, self.nodes_with_gpus(view), |node| {
                    self.available_on_node(node, view)
                })
                .then_some(())
        };
        self.search_unless_failed((bid.request.shape.id, choice.type_index, Some(view), 0), has_room).is_some()
    }

    fn nodes_with_gpus(&self, view: CapacityView) -> &[usize] {
        if matches!(view, CapacityView::FreeNow | CapacityView::FreeSoon) {
            &self.nodes_with_free_gpus
        } else {
            &self.node_index.all_nodes
        }
    }

    /// `binding` is from `binding`.
    pub fn find_gang_placement<'b>(
        &self,
        bid: &Candidate,
        choice: GpuTypeChoice<'b>,
        view: CapacityView,
        binding: u64,
    ) -> Option<GangPlacement<'b>> {
        let (shape, room) = (&bid.request.shape, |node| {
            self.available_on_node(node, view).min(self.node_backfill_limit(node, binding))
        });
        self.search_unless_failed((shape.id, choice.type_index, Some(view), binding), || {
            self.node_index.place_gang(shape, choice, self.nodes_with_gpus(view), room).ok()
        })
    }

    pub fn evaluate_candidate<'b>(&self, bid: &Candidate<'b>) -> CandidateVerdict<'b>
    where
        'a: 'b,
    {
        let (team, need) = (&self.vc_usage[bid.vc_index], bid.resources());
        let mut choices = self.gpu_choices(bid);
        // Under its cap, a preemptible task may make room by evicting others.
        let could_have = |gpu_type| {
            if bid.request.demand.is_preemptible {
                team.quota_limit(bid.request, gpu_type)
            } else {
                team.remaining_quota(bid.request, gpu_type)
            }
        };
        choices.retain(|choice| {
            could_have(choice.gpu_type).covers(need) && self.blocking_quota_reservation(bid, *choice).is_none()
        });
        if choices.is_empty() {
            return CandidateVerdict::Wait;
        }
        let (binding, shape) = (self.blocking_reservations(bid), &bid.request.shape);
        let find_within = |view, left: &dyn Fn(&str) -> Resources| {
            let allowed = choices.iter().filter(|choice| left(choice.gpu_type).covers(need));
            let spots =
                Vec::from_iter(allowed.filter_map(|choice| self.find_gang_placement(bid, *choice, view, binding)));
            let is_whole = |(node, _): &&(usize, Resources)| {
                self.node_index.has_all_gpus_free(*node, self.node_usage[*node].usable_now())
            };
            spots.into_iter().min_by_key(|spot| spot.allocations(shape).iter().filter(is_whole).count())
        };
        if let Some(spot) = find_within(CapacityView::FreeNow, &|gpu_type| team.remaining_quota(bid.request, gpu_type))
        {
            return CandidateVerdict::Start(spot);
        }
        if let Some(spot) =
            find_within(CapacityView::FreeSoon, &|gpu_type| team.remaining_quota_soon(bid.request, gpu_type))
        {
            // A borrower is promised nothing.
            return if bid.request.demand.is_preemptible {
                CandidateVerdict::Wait
            } else {
                CandidateVerdict::AwaitRelease(spot)
            };
        }
        let plans = choices.iter().filter_map(|choice| self.plan_preemption(bid, *choice, binding));
        plans
            .min_by_key(|plan| plan.cost)
            .map_or(CandidateVerdict::Wait, |plan| CandidateVerdict::Preempt(plan.placement, plan.victims))
    }
}
