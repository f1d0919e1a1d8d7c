//! Preemption stops running preemptible tasks, the victims, to make room for a waiting task, the preemptor.
//!
//! A virtual cluster (VC) may borrow idle GPUs only because the lending VCs can take the GPUs back. This module decides
//! when a waiting task may preempt, and applies the result to the scheduling cycle. `victim_selection.rs` chooses the
//! victims.
//!
//! - A task within quota may preempt the preemptible tasks of any VC.
//! - A preemptible task may preempt the preemptible tasks of its own VC that have a lower priority.
//! - A preemptible task whose VC would still be within its GPU quota may also reclaim: it may preempt the preemptible
//!   tasks of other VCs, for as long as those VCs hold more than their quotas.
//!
//! For example, the VCs `speech` and `vision` each have a quota of 8 of the cluster's 16 GPUs. All tasks are
//! preemptible and need 4 GPUs; `speech` runs three of them, and `vision` one. A second task of `vision` brings that VC
//! to 8 GPUs, so it preempts one task of `speech`. A third would take `vision` past its quota, so it may replace only a
//! task of `vision` that has a lower priority.
//!
//! Nothing is preempted unless the whole preemptor then fits. While the victims stop, their resources are promised to
//! the preemptor, and a later cycle admits it.

use std::collections::BTreeSet;

use super::{
    AdmissionStage, AdmittedTask, Candidate, CapacityView, SchedulingCycle,
    candidate::may_preempt_by_priority,
    feasibility::PlacementSearchKey,
    reservation::ReservationMask,
    victim_selection::{PreemptionPlan, VictimSearch},
};
use crate::{
    domain::lifecycle::Cause,
    proto::Reason,
    scheduler::{
        Preemption, PreemptionVictim, SchedulingDecision,
        indexes::{AdmittedTaskIndex, NodePosition},
        placement::{GangPlacement, GpuTypeChoice},
        resources::Resources,
    },
};

impl<'a> SchedulingCycle<'a> {
    /// Finds victims that make room for the candidate on one GPU type, within the backfill limits of the reservations
    /// in `blocking`. Returns `None` if the candidate may not preempt, or would not fit even after preempting.
    pub(super) fn plan_preemption<'b>(
        &self,
        candidate: &Candidate<'b>,
        choice: GpuTypeChoice<'b>,
        blocking: ReservationMask,
    ) -> Option<PreemptionPlan<'b>> {
        let vc = &self.vc_usage[candidate.vc_index];
        let is_preemptible = candidate.request.demand.is_preemptible;
        let outranks_own_task = vc
            .lowest_victim_priority
            .is_some_and(|lowest| may_preempt_by_priority(candidate, candidate.vc_index, lowest));
        let may_reclaim = self.may_reclaim(candidate, choice);
        if !candidate.request.shape.may_preempt || (is_preemptible && !outranks_own_task && !may_reclaim) {
            return None;
        }

        let other_vcs_preemptible_reservations = self.node_reservations_where(|reservation| {
            reservation.candidate.request.demand.is_preemptible && reservation.candidate.vc_index != candidate.vc_index
        });
        let free_gpu_only_reservations = blocking & other_vcs_preemptible_reservations;
        let search_by_priority = VictimSearch {
            cycle: self,
            preemptor: candidate,
            gpu_choice: choice,
            blocking_reservations: blocking & !free_gpu_only_reservations,
            free_gpu_only_reservations,
            may_reclaim: false,
            excluded_node: None,
        };
        let all_nodes = &self.node_index.all_nodes;

        if !is_preemptible {
            let placement_if_all_preempted =
                self.find_gang_placement(candidate, choice, CapacityView::AfterPreemption, blocking)?;
            return search_by_priority
                .find_cheapest_plan(all_nodes)
                .or_else(|| search_by_priority.plan_for_placement(placement_if_all_preempted));
        }

        // If the search of all nodes fails, this cycle skips it for every later task whose replicas have the same needs
        // (the same shape), in any VC. A task of another VC could do better only by preempting its own VC's tasks of
        // lower priority. The last search below covers that case, and reads only the nodes where those tasks run or
        // GPUs are free.
        let search = VictimSearch { may_reclaim, ..search_by_priority };
        let could_reclaim = may_reclaim
            && vc.remaining_quota_soon(candidate.request, choice.gpu_type).covers(candidate.resources())
            && self.fits_without_backfill_limits(candidate, choice, CapacityView::AfterReclaim);
        if could_reclaim {
            let key = PlacementSearchKey::new(candidate, choice, None, blocking);
            if let Some(plan) = self.search_unless_failed(key, || search.find_cheapest_plan(all_nodes)) {
                return Some(plan);
            }
        }
        search.find_cheapest_plan(&self.nodes_for_preemption_within_vc(&search_by_priority, may_reclaim)?)
    }

    /// Finds victims that make room for a task within quota on the nodes other than `excluded_node`, whatever is
    /// reserved there.
    pub(super) fn plan_preemption_avoiding<'b>(
        &self,
        candidate: &Candidate<'b>,
        choice: GpuTypeChoice<'b>,
        excluded_node: NodePosition,
    ) -> Option<PreemptionPlan<'b>> {
        if !candidate.request.shape.may_preempt {
            return None;
        }
        let search = VictimSearch {
            cycle: self,
            preemptor: candidate,
            gpu_choice: choice,
            blocking_reservations: 0,
            free_gpu_only_reservations: 0,
            may_reclaim: false,
            excluded_node: Some(excluded_node),
        };
        let all_nodes = &self.node_index.all_nodes;
        // The search for the cheapest victims can miss a fit for a gang whose replicas differ. The gang is then placed
        // as if every eligible victim were gone, and victims are chosen for that placement.
        search.find_cheapest_plan(all_nodes).or_else(|| {
            let available_on = |node| match node == excluded_node {
                true => Resources::default(),
                false => self.available_on_node(node, CapacityView::AfterPreemption),
            };
            search.plan_for_placement(self.node_index.place_gang(
                &candidate.request.shape,
                choice,
                all_nodes,
                available_on,
            )?)
        })
    }

    /// The nodes that have a free GPU, or that run a task which the preemptor outranks in its own VC. Returns `None` if
    /// there is no such task. Unless the preemptor may reclaim, it also returns `None` if the GPUs of those tasks and
    /// the free GPUs together are too few.
    fn nodes_for_preemption_within_vc(&self, search: &VictimSearch, may_reclaim: bool) -> Option<Vec<NodePosition>> {
        let mut nodes = Vec::new();
        let mut victim_gpus = 0;
        for task in self.admitted_tasks_of(search.preemptor.vc_index).filter(|task| search.is_eligible_victim(task)) {
            nodes.extend(task.allocations.iter().map(|(node, _)| *node));
            victim_gpus += task.resources.gpus();
        }

        let needed_gpus = search.preemptor.resources().gpus();
        let free_gpus = || {
            self.nodes_with_free_gpus
                .iter()
                .map(|node| self.node_usage[*node].free_soon().gpus().max(0))
                .fold(0, i64::saturating_add)
        };
        if nodes.is_empty() || (!may_reclaim && victim_gpus < needed_gpus && free_gpus() < needed_gpus - victim_gpus) {
            return None;
        }

        nodes.extend(&self.nodes_with_free_gpus);
        nodes.sort_unstable();
        nodes.dedup();
        Some(nodes)
    }

    /// Whether the candidate may take GPUs back from VCs that have borrowed them. It may if it needs GPUs, and if the
    /// candidate and all the other tasks of its VC, preemptible or not, together fit the VC's GPU quota.
    pub(super) fn may_reclaim(&self, candidate: &Candidate, choice: GpuTypeChoice) -> bool {
        let gpus = candidate.resources().gpus();
        gpus > 0 && self.vc_usage[candidate.vc_index].borrowed_gpus(choice.gpu_type, true) + gpus <= 0
    }

    /// How many more GPUs a preemptible candidate's VC may hold after the candidate has preempted others than before.
    ///
    /// While another VC has unused quota and preemptible tasks in the queue, the candidate's VC may not grow past its
    /// own quota. The other VC would reclaim the excess, and the two could preempt each other for ever.
    pub(super) fn max_growth_by_preemption(&self, candidate: &Candidate, choice: GpuTypeChoice) -> i64 {
        let vcs_awaiting_quota = self.vcs_awaiting_quota.get_or_init(|| {
            let preemptible_subqueues = self.scheduler.queue.subqueues.keys().filter(|key| key.preemptible);
            let mut vc_indexes = preemptible_subqueues
                .filter_map(|key| Some((self.vc_index_of(key.vc), key.gpu_type.as_ref()?)))
                .filter(|(vc_index, gpu_type)| self.vc_usage[*vc_index].unused_quota_gpus(gpu_type) > 0)
                .map(|(vc_index, _)| vc_index);
            let first = vc_indexes.next();
            let second = vc_indexes.find(|vc_index| Some(*vc_index) != first);
            Vec::from_iter(first.into_iter().chain(second))
        });
        let is_contested = candidate.request.demand.is_preemptible
            && vcs_awaiting_quota.iter().any(|vc_index| *vc_index != candidate.vc_index);
        if is_contested {
            (-self.vc_usage[candidate.vc_index].borrowed_gpus(choice.gpu_type, false)).max(0)
        } else {
            i64::MAX
        }
    }

    /// Whether this cycle has already failed to reclaim GPUs for a task like the candidate.
    pub(super) fn has_failed_to_reclaim(&self, candidate: &Candidate, choice: GpuTypeChoice) -> bool {
        let key = PlacementSearchKey::new(candidate, choice, None, self.blocking_reservations(candidate));
        self.failed_searches.borrow().contains(&key)
    }

    /// For each node, the resources of the GPU tasks that could be preempted now and whose VCs are past their quotas.
    pub(super) fn reclaimable_by_node(&self) -> &[Resources] {
        self.reclaimable_cache.get_or_init(|| {
            let is_reclaimable = |task: &&AdmittedTask| {
                task.is_preemptible_at(self.now)
                    && task.resources.gpus() > 0
                    && self.vc_usage[task.vc_index].borrowed_gpus(&task.gpu_type, false) > 0
            };
            let mut reclaimable = vec![Resources::default(); self.node_usage.len()];
            for task in self.admitted_tasks.iter().map(|(_, task)| task).filter(is_reclaimable) {
                for (node, resources) in task.allocations.iter() {
                    reclaimable[*node] += *resources;
                }
            }
            reclaimable
        })
    }

    /// Decides a preemption: marks the victims as stopping, and promises `placement` to the preemptor.
    pub(super) fn preempt_victims(
        &mut self,
        preemptor: &Candidate<'a>,
        placement: &GangPlacement<'a>,
        victim_indexes: &[AdmittedTaskIndex],
    ) {
        let mut victims = Vec::new();
        let mut victim_indexes = victim_indexes.to_vec();
        victim_indexes.sort_by_key(|index| self.admitted_tasks[*index].stable_order());
        for index in &victim_indexes {
            let victim = &mut self.admitted_tasks[*index];
            self.victims.push((*index, victim.latest_end));
            victim.stage = AdmissionStage::Stopping;
            victim.latest_end = Some(self.now);
            for &(node, resources) in victim.allocations.iter() {
                let usage = &mut self.node_usage[node];
                usage.preemptible_now -= resources;
                usage.pending_resources_mut().releasing += resources;
                // This bound assumes that no task is preempted, so it no longer holds.
                usage.all_gpus_free_without_preemption_at = 0;
                if let Err(position) = self.nodes_with_free_gpus.binary_search(&node) {
                    self.nodes_with_free_gpus.insert(position, node);
                }
            }
            self.vc_usage[victim.vc_index].count_as_releasing(victim);
            let cause = preemption_cause(preemptor, victim);
            victims.push(PreemptionVictim { task: victim.task, attempt: victim.attempt, cause });
        }

        for vc_index in BTreeSet::from_iter(victim_indexes.iter().map(|index| self.admitted_tasks[*index].vc_index)) {
            let vc = &mut self.vc_usage[vc_index];
            let mut candidates = vc.live.preemptible_tasks.iter();
            let lowest = candidates.find(|(_, index)| self.admitted_tasks[*index].is_preemptible_at(self.now));
            vc.lowest_victim_priority = lowest.map(|(priority, _)| *priority);
        }
        // The victims may free more than the preemptor needs, so a search that has failed could now succeed.
        self.failed_searches.get_mut().clear();
        self.reclaimable_cache.take();

        self.allocate_to_candidate(preemptor, placement, AdmissionStage::AwaitingResources);
        self.decisions.push(SchedulingDecision::Preempt(Preemption {
            preemptor: preemptor.task,
            assignment: self.node_index.placement_to_assignment(&preemptor.request.shape, placement),
            victims,
        }));
    }
}

/// The cause that a victim's owner is shown. It names neither the preemptor nor the preemptor's VC, because the owner
/// may have no right to know of them.
fn preemption_cause(preemptor: &Candidate, victim: &AdmittedTask) -> Cause {
    let why = if victim.vc_index != preemptor.vc_index {
        "another virtual cluster needs its quota back".to_owned()
    } else if preemptor.request.demand.is_preemptible {
        format!("a task of its virtual cluster with priority {} needs the resources", preemptor.queue_key.priority.0)
    } else {
        "a task within its virtual cluster's quota needs the resources".to_owned()
    };
    Cause::new(Reason::Preempted, format!("Preempted: {why}"))
}
