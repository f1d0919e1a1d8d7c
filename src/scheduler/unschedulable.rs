//! Setting aside the tasks that could not start even if nothing else ran.

use super::{Scheduler, SchedulingDecision, SchedulingRequest, VcPolicy, placement::NodeIndex, vc_index_of};
use crate::{
    domain::{lifecycle::Cause, summarize_names},
    proto::Reason,
};

/// These two bound what a change of the nodes adds to one round. The next rounds do the rest.
const CLASS_RECHECKS_PER_CYCLE: usize = 256;
const SET_ASIDE_DECISIONS_PER_CYCLE: usize = 256;

impl Scheduler {
    pub(super) fn recheck_unschedulable_tasks(&mut self) -> Vec<SchedulingDecision> {
        let obstacle = |ask: &SchedulingRequest| find_unschedulable_cause(&self.node_index, &self.vc_policies, ask);
        self.queue.recheck_classes(CLASS_RECHECKS_PER_CYCLE, obstacle);
        self.queue.take_set_aside_decisions(SET_ASIDE_DECISIONS_PER_CYCLE, obstacle)
    }
}

pub(super) fn find_unschedulable_cause(
    fleet: &NodeIndex,
    rules: &[VcPolicy],
    ask: &SchedulingRequest,
) -> Option<Cause> {
    let VcPolicy { quota, is_drained: drained, .. } = &rules[vc_index_of(rules, ask.demand.vc).checked_sub(1)?];
    if *drained {
        return Some(Cause::new(Reason::Drained, "Its virtual cluster is drained. It starts when an admin ends that."));
    }
    let excess = quota.describe_excess(&ask.demand).or_else(|| {
        let mut choices = fleet.gpu_choices(ask, quota);
        choices.retain(|choice| {
            ask.demand
                .requested
                .first_lacking_resource(quota.limit(ask.demand.is_preemptible, choice.gpu_type))
                .is_none()
        });
        if choices.iter().any(|choice| fleet.fits_empty_cluster(&ask.shape, *choice)) {
            return None;
        }
        let lacks =
            choices.into_iter().map(|choice| fleet.find_shortfall(&ask.shape, choice, |node| fleet.allocatable[node]));
        let closest = lacks.collect::<Option<Vec<_>>>()?.into_iter().max_by_key(|lack| lack.closeness_to_fitting())?;
        Some(if fleet.is_single_pool() {
            format!(
                "it needs {} GPUs, and all quotas together have {}",
                ask.demand.requested.gpus,
                fleet.allocatable[0].gpus()
            )
        } else {
            closest.exceeds_capacity_message() + &known_gpu_types_hint(&closest.gpu_type, fleet)
        })
    })?;
    let message = format!("It cannot start: {excess}. It waits until that changes; or kill it and change its spec.");
    Some(Cause::new(Reason::ExceedsCapacity, message))
}

/// A GPU type that no node has is most likely mistyped.
fn known_gpu_types_hint(gpu_type: &str, fleet: &NodeIndex) -> String {
    let named = fleet.gpu_types().into_iter().filter(|(name, has_gpus)| *has_gpus && !name.is_empty());
    let named = Vec::from_iter(named.map(|(name, _)| name));
    if gpu_type.is_empty() || named.is_empty() || named.iter().any(|name| name == gpu_type) {
        return String::new();
    }
    format!("; the nodes' types are {}", summarize_names(&named))
}
