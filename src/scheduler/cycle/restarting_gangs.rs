//! This module restarts a failed gang ahead of the queue, on the nodes that the gang has kept.
//!
//! Without this step, smaller tasks would take the gang's nodes between two attempts, and the gang would wait until
//! they had ended. The gang is placed anew among its own nodes and the free ones, so a free node replaces the node that
//! has failed. If the gang no longer fits, it goes to the queue with a reservation.

use super::{AdmissionStage, SchedulingCycle};
use crate::{
    proto::Assignment,
    scheduler::{LastDecision, SchedulingDecision, WaitingTask, placement::NodeAllocations},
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
                self.node_usage[node].promised += resources;
            }
        }
    }

    /// Admits each restarting gang whose backoff is over, and promises the others the nodes that they will start on.
    pub(super) fn schedule_restarting_gangs(&mut self) {
        for (task, gang) in self.scheduler.restarting_gangs.values() {
            let Some((assignment, kept)) = self.kept_nodes(gang) else { continue };
            let candidate = self.candidate_for_task(*task, gang);
            let choice = self.node_index.gpu_choice_for(&assignment.gpu_type);
            let is_allowed = self.vc_usage[candidate.vc_index].active_quota().is_some()
                && self.is_allowed_by_quota(&candidate, choice);

            kept.iter().for_each(|(node, resources)| self.node_usage[*node].promised -= *resources);
            let previous_nodes = Vec::from_iter(kept.iter().map(|(node, _)| *node));
            let usable_on = |node: usize| self.node_usage[node].usable_now();
            let placement = self.node_index.place_gang_again(&gang.request.shape, choice, &previous_nodes, usable_on);

            let start_time = gang.not_before.map_or(self.now, |time| time.as_millisecond());
            match placement.filter(|_| is_allowed) {
                Some(placement) if start_time > self.now => {
                    self.allocate_to_candidate(&candidate, &placement, AdmissionStage::AwaitingResources)
                }
                Some(placement) => self.admit(&candidate, &placement),
                // The nodes stay promised during the backoff, and a reservation takes over after it.
                None => {
                    kept.iter().for_each(|(node, resources)| self.node_usage[*node].promised += *resources);
                    self.decisions.extend((start_time <= self.now).then_some(SchedulingDecision::Reserve(*task)));
                }
            }
        }
    }
}
