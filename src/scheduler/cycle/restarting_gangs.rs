//! This module restarts a failed gang ahead of the queue, on the nodes that the gang has kept.
//!
//! Without this step, smaller tasks would take the gang's nodes between two attempts, and the gang would wait until
//! they had ended. The gang is placed anew among its own nodes and the free ones, so a free node replaces the node that
//! has failed. If the gang no longer fits, it goes to the queue with a reservation.
//!
//! On a full cluster no node is free, so the gang returns to the node that has failed. If it fails there again, it
//! preempts other tasks to get a replacement. Otherwise a sick node could keep the gang in a loop of failures, and no
//! other job would ever run there to get the node quarantined.

use super::{AdmissionStage, Candidate, SchedulingCycle};
use crate::{
    proto::Assignment,
    scheduler::{
        LastDecision, SchedulingDecision, WaitingTask,
        placement::{GangPlacement, NodeAllocations},
    },
};

impl<'a> SchedulingCycle<'a> {
    /// The assignment of a restarting gang's previous attempt, and what that attempt took of the nodes that remain.
    fn kept_nodes(&self, gang: &'a WaitingTask) -> Option<(&'a Assignment, NodeAllocations)> {
        let LastDecision::KeepsNodes(assignment) = &gang.last_decision else { return None };
        Some((assignment, self.node_index.assignment_allocations(&gang.request.shape, assignment)))
    }

    /// Promises each restarting gang its previous nodes, so that no other task is given them.
    pub(super) fn promise_kept_nodes(&mut self) {
        for (_, gang) in self.scheduler.restarting_gangs.values() {
            for (node, resources) in self.kept_nodes(gang).into_iter().flat_map(|(_, allocations)| allocations) {
                self.node_usage[node].pending_resources_mut().promised += resources;
            }
        }
    }

    /// If `placement` has a node on which the gang has failed twice in a row, tries to preempt tasks so that the gang
    /// fits without that node. Returns whether it has decided such a preemption.
    fn preempt_to_replace_node(&mut self, gang: &Candidate<'a>, placement: &GangPlacement<'a>) -> bool {
        let Some(hints) = gang.request.shape.node_hints().filter(|hints| hints.has_failed_twice_on_node) else {
            return false;
        };
        let is_failing = |node: &&usize| self.node_index.nodes()[**node].name == hints.avoided_node;
        let Some(&failing_node) = placement.nodes.iter().find(is_failing) else { return false };

        let Some(plan) = self.plan_preemption_avoiding(gang, placement.gpu_choice, failing_node) else { return false };
        self.preempt_victims(gang, &plan.placement, &plan.victims);
        true
    }

    /// Admits each restarting gang whose backoff is over, and promises the others the nodes that they will start on.
    pub(super) fn schedule_restarting_gangs(&mut self) {
        for (task, gang) in self.scheduler.restarting_gangs.values() {
            let Some((assignment, kept)) = self.kept_nodes(gang) else { continue };
            let candidate = self.candidate_for_task(*task, gang);
            let choice = self.node_index.gpu_choice_for(&assignment.gpu_type);
            let is_allowed = self.vc_usage[candidate.vc_index].active_quota().is_some()
                && self.is_allowed_by_quota(&candidate, choice);

            for (node, resources) in &kept {
                self.node_usage[*node].pending_resources_mut().promised -= *resources;
            }
            let previous_nodes = Vec::from_iter(kept.iter().map(|(node, _)| *node));
            let usable_on = |node: usize| self.node_usage[node].usable_now();
            let placement = self.node_index.place_gang_again(&gang.request.shape, choice, &previous_nodes, usable_on);

            let start_time = gang.not_before.map_or(self.now, |time| time.as_millisecond());
            match placement.filter(|_| is_allowed) {
                Some(placement) if start_time > self.now => {
                    self.allocate_to_candidate(&candidate, &placement, AdmissionStage::AwaitingResources)
                }
                Some(placement) => {
                    if !self.preempt_to_replace_node(&candidate, &placement) {
                        self.admit(&candidate, &placement);
                    }
                }
                // The nodes stay promised during the backoff, and a reservation takes over after it.
                None => {
                    for (node, resources) in kept {
                        self.node_usage[node].pending_resources_mut().promised += resources;
                    }
                    self.decisions.extend((start_time <= self.now).then_some(SchedulingDecision::Reserve(*task)));
                }
            }
        }
    }
}
