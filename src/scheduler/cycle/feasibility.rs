//! This module decides whether one waiting task can start, given what the scheduling cycle has decided so far.
//!
//! `evaluate_candidate` tries three sources in order: resources that are free now, resources that stopping tasks are
//! about to release, and preemption. It allocates nothing and records no decision, so the code that explains why a task
//! waits calls it too.

use super::{Candidate, SchedulingCycle, reservation::ReservationMask};
use crate::scheduler::{
    indexes::{AdmittedTaskIndex, GpuTypeIndex, NodePosition},
    placement::{GangPlacement, GpuTypeChoice, NodeAllocation},
    resources::Resources,
};

/// Whether, where and how a waiting task can start.
pub enum CandidateVerdict<'a> {
    /// The task can start now.
    Start(GangPlacement<'a>),
    /// The task can start once tasks that are ending anyway have stopped.
    AwaitRelease(GangPlacement<'a>),
    /// The task can start once these victims have been preempted. The victims are indexes into `admitted_tasks`.
    Preempt(GangPlacement<'a>, Vec<AdmittedTaskIndex>),
    /// The task cannot start, and is promised nothing.
    Wait,
}

/// Which of a node's resources a placement search counts as available.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum CapacityView {
    /// What is free now, and is promised to no task.
    FreeNow,
    /// What is free once the tasks that are stopping or about to end have stopped, and is promised to no task.
    FreeSoon,
    /// What would be free if every task that can be preempted now were preempted.
    AfterPreemption,
    /// What would be free if only the virtual clusters that are past their quotas had their tasks preempted.
    AfterReclaim,
    /// What would be free if all tasks had ended. Pods outside Marshalyard still count, because they may stay for ever.
    AfterAllTasksEnd,
    /// What would be free if all tasks had ended, and the tasks with a reservation had then started.
    Unreserved,
}

/// Identifies a placement search. Two searches with equal keys have the same result.
#[derive(PartialEq, Eq, Hash)]
pub struct PlacementSearchKey {
    /// The id of the task's shape, which is what its replicas need of the nodes.
    pub shape_id: u128,
    pub gpu_type_index: Option<GpuTypeIndex>,
    /// `None` stands for the search for victims among the tasks of virtual clusters that are past their quotas.
    pub view: Option<CapacityView>,
    /// The reservations that the search respects.
    pub blocking: ReservationMask,
}

impl PlacementSearchKey {
    pub fn new(
        candidate: &Candidate,
        choice: GpuTypeChoice,
        view: Option<CapacityView>,
        blocking: ReservationMask,
    ) -> Self {
        Self { shape_id: candidate.request.shape.id, gpu_type_index: choice.type_index, view, blocking }
    }
}

impl<'a> SchedulingCycle<'a> {
    /// Decides whether the candidate can start now, can start once other tasks have stopped, or must wait.
    pub fn evaluate_candidate<'b>(&self, candidate: &Candidate<'b>) -> CandidateVerdict<'b>
    where
        'a: 'b,
    {
        let request = candidate.request;
        let vc = &self.vc_usage[candidate.vc_index];
        let need = candidate.resources();

        let mut choices = self.gpu_choices(candidate);
        choices.retain(|choice| {
            vc.obtainable_quota(request, choice.gpu_type).covers(need)
                && self.blocking_quota_reservation(candidate, *choice).is_none()
        });
        if choices.is_empty() {
            return CandidateVerdict::Wait;
        }

        // Among the GPU types that fit, the best placement is the one in the fewest domains of the network, and then
        // the one that uses the fewest nodes whose GPUs are all free.
        let blocking = self.blocking_reservations(candidate);
        let best_placement = |view, remaining_quota: &dyn Fn(&str) -> Resources| {
            let allowed = choices.iter().filter(|choice| remaining_quota(choice.gpu_type).covers(need));
            let placements = Vec::from_iter(
                allowed.filter_map(|choice| self.find_gang_placement(candidate, *choice, view, blocking)),
            );
            let is_on_whole_node = |(node, _): &&NodeAllocation| {
                self.node_index.has_all_gpus_free(*node, self.node_usage[*node].usable_now())
            };
            placements.into_iter().min_by_key(|placement| {
                let allocations = self.node_index.allocations(&request.shape, placement);
                let domains = self.node_index.topology.count_domains(&request.shape, &placement.nodes);
                (domains, allocations.iter().filter(is_on_whole_node).count())
            })
        };

        let quota_now = |gpu_type: &str| vc.remaining_quota(request, gpu_type);
        if let Some(placement) = best_placement(CapacityView::FreeNow, &quota_now) {
            return CandidateVerdict::Start(placement);
        }

        let quota_soon = |gpu_type: &str| vc.remaining_quota_soon(request, gpu_type);
        if let Some(placement) = best_placement(CapacityView::FreeSoon, &quota_soon) {
            // A preemptible task is not promised what others release, but it has no need to preempt either.
            return if request.demand.is_preemptible {
                CandidateVerdict::Wait
            } else {
                CandidateVerdict::AwaitRelease(placement)
            };
        }

        let plans = choices.iter().filter_map(|choice| self.plan_preemption(candidate, *choice, blocking));
        match plans.min_by_key(|plan| plan.cost) {
            Some(plan) => CandidateVerdict::Preempt(plan.placement, plan.victims),
            None => CandidateVerdict::Wait,
        }
    }

    /// The GPU types that the candidate may start on. There are none if its virtual cluster is drained or unknown.
    pub fn gpu_choices<'b>(&self, candidate: &Candidate<'b>) -> Vec<GpuTypeChoice<'b>>
    where
        'a: 'b,
    {
        self.vc_usage[candidate.vc_index]
            .active_quota()
            .map(|quota| self.node_index.gpu_choices(candidate.request, quota))
            .unwrap_or_default()
    }

    /// Whether the candidate fits its virtual cluster's remaining quota, and no reservation keeps that quota for
    /// another task.
    pub fn is_allowed_by_quota(&self, candidate: &Candidate, choice: GpuTypeChoice) -> bool {
        let remaining = self.vc_usage[candidate.vc_index].remaining_quota(candidate.request, choice.gpu_type);
        remaining.covers(candidate.resources()) && self.blocking_quota_reservation(candidate, choice).is_none()
    }

    /// Runs `search`, unless a search with the same key has failed in this cycle. Such a search would fail again,
    /// because the available resources only shrink until a preemption, and a preemption clears the record of failures.
    pub(super) fn search_unless_failed<T>(
        &self,
        key: PlacementSearchKey,
        search: impl FnOnce() -> Option<T>,
    ) -> Option<T> {
        if self.failed_searches.borrow().contains(&key) {
            return None;
        }
        let found = search();
        if found.is_none() {
            self.failed_searches.borrow_mut().insert(key);
        }
        found
    }

    pub(super) fn available_on_node(&self, node: NodePosition, view: CapacityView) -> Resources {
        let usage = &self.node_usage[node];
        match view {
            CapacityView::FreeNow => usage.usable_now(),
            CapacityView::FreeSoon => usage.free_soon(),
            CapacityView::AfterPreemption => usage.free_soon() + usage.preemptible_now,
            CapacityView::AfterReclaim => usage.free_soon() + self.reclaimable_by_node()[node],
            CapacityView::AfterAllTasksEnd => self.node_index.schedulable[node],
            CapacityView::Unreserved => usage.subtract_reserved(self.node_index.schedulable[node]),
        }
    }

    /// Whether all the candidate's replicas fit the nodes in `view`, without the backfill limits that reservations put
    /// on the nodes.
    pub fn fits_without_backfill_limits(
        &self,
        candidate: &Candidate,
        choice: GpuTypeChoice,
        view: CapacityView,
    ) -> bool {
        let shape = &candidate.request.shape;
        let available_on = |node| self.available_on_node(node, view);
        let search =
            || self.node_index.gang_fits(shape, choice, self.nodes_with_gpus(view), available_on).then_some(());
        self.search_unless_failed(PlacementSearchKey::new(candidate, choice, Some(view), 0), search).is_some()
    }

    /// A list that has every node with a GPU available in `view`. It may have other nodes too.
    fn nodes_with_gpus(&self, view: CapacityView) -> &[NodePosition] {
        match view {
            CapacityView::FreeNow | CapacityView::FreeSoon => &self.nodes_with_free_gpus,
            CapacityView::AfterPreemption | CapacityView::AfterReclaim => {
                &self.scheduler.live_usage.nodes_with_free_or_preemptible_gpus
            }
            CapacityView::AfterAllTasksEnd | CapacityView::Unreserved => &self.node_index.all_nodes,
        }
    }

    /// Places all the candidate's replicas on the nodes in `view`, within the backfill limits of the reservations in
    /// `blocking`.
    pub fn find_gang_placement<'b>(
        &self,
        candidate: &Candidate,
        choice: GpuTypeChoice<'b>,
        view: CapacityView,
        blocking: ReservationMask,
    ) -> Option<GangPlacement<'b>> {
        let shape = &candidate.request.shape;
        let available_on = |node| self.available_on_node(node, view).min(self.node_backfill_limit(node, blocking));
        self.search_unless_failed(PlacementSearchKey::new(candidate, choice, Some(view), blocking), || {
            self.node_index.place_gang(shape, choice, self.nodes_with_gpus(view), available_on)
        })
    }
}
