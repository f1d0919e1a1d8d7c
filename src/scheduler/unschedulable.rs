//! This module finds the tasks that could not start even if nothing else ran, and sets them aside so that they block no
//! other task.

use super::{Scheduler, SchedulingDecision, SchedulingRequest, VcPolicy, find_vc_policy, placement::NodeIndex};
use crate::{
    domain::{lifecycle::Cause, summarize_names, tenancy::quota::VcQuota},
    proto::Reason,
};

// These two limits bound the work that a change of the nodes adds to one scheduling cycle. Later cycles do the rest.
const CLASS_RECHECKS_PER_CYCLE: usize = 256;
const SET_ASIDE_DECISIONS_PER_CYCLE: usize = 256;

impl Scheduler {
    /// Rechecks a batch of the queue, and returns the decisions that set tasks aside or return them to the queue.
    pub(super) fn recheck_unschedulable_tasks(&mut self) -> Vec<SchedulingDecision> {
        let find_cause =
            |request: &SchedulingRequest| find_unschedulable_cause(&self.node_index, &self.vc_policies, request);
        self.queue.recheck_classes(CLASS_RECHECKS_PER_CYCLE, find_cause);
        self.queue.take_set_aside_decisions(SET_ASIDE_DECISIONS_PER_CYCLE, find_cause)
    }
}

/// Why a task could not start even if nothing else ran: its virtual cluster is drained, or it is too large for its
/// quota or for the nodes.
pub(super) fn find_unschedulable_cause(
    node_index: &NodeIndex,
    policies: &[VcPolicy],
    request: &SchedulingRequest,
) -> Option<Cause> {
    let VcPolicy { quota, is_drained, .. } = find_vc_policy(policies, request.demand.vc)?;
    if *is_drained {
        return Some(Cause::new(Reason::Drained, "Its virtual cluster is drained. It starts when an admin ends that."));
    }
    let excess =
        quota.describe_excess(&request.demand).or_else(|| describe_excess_over_nodes(node_index, quota, request))?;
    let message = format!("It cannot start: {excess}. Wait for that to change, or kill the task and change its spec.");
    Some(Cause::new(Reason::ExceedsCapacity, message))
}

/// Says why a request would not fit even if the nodes were empty, for the GPU type on which the request comes closest
/// to fitting. Returns `None` if the request would fit.
fn describe_excess_over_nodes(node_index: &NodeIndex, quota: &VcQuota, request: &SchedulingRequest) -> Option<String> {
    let SchedulingRequest { demand, shape, .. } = request;
    let mut choices = node_index.gpu_choices(request, quota);
    if choices.is_empty() {
        return Some("its virtual cluster has only GPU types that a task must name in `resources.gpu_type`".into());
    }
    choices.retain(|choice| {
        demand.requested.first_lacking_resource(quota.limit(demand.is_preemptible, choice.gpu_type)).is_none()
    });
    if choices.iter().any(|choice| node_index.fits_empty_cluster(shape, *choice)) {
        return None;
    }

    let shortfalls: Vec<_> = choices
        .into_iter()
        .map(|choice| node_index.find_shortfall(shape, choice, |node| node_index.allocatable[node]))
        .collect::<Option<_>>()?;
    let closest = shortfalls.into_iter().max_by_key(|shortfall| shortfall.closeness_to_fitting())?;
    Some(if node_index.is_single_pool() {
        let pool_gpus = node_index.allocatable[0].gpus();
        format!("it needs {} GPUs, and all quotas together have {}", demand.requested.gpus, pool_gpus)
    } else {
        closest.exceeds_capacity_message() + &known_gpu_types_hint(&closest.gpu_type, node_index)
    })
}

/// A clause that lists the nodes' GPU types. It is empty unless no node has `gpu_type`, which is then most likely a
/// typing mistake.
fn known_gpu_types_hint(gpu_type: &str, node_index: &NodeIndex) -> String {
    let named_types = node_index.gpu_types().into_iter().filter(|(name, has_gpus)| *has_gpus && !name.is_empty());
    let names = Vec::from_iter(named_types.map(|(name, _)| name));
    if gpu_type.is_empty() || names.is_empty() || names.iter().any(|name| name == gpu_type) {
        return String::new();
    }
    format!("; the nodes' types are {}", summarize_names(&names))
}
