//! What would help a waiting task. Each is tried against the round, as a task that differs in one thing.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use super::{WaitDiagnosis, WaitExplainer};
use crate::{
    domain::{
        base::{amount::format_gpus, time::format_duration},
        tenancy::quota::{TaskDemand, VcQuota},
    },
    proto::{ResourceKind, Wait},
    scheduler::{
        SchedulingRequest,
        cycle::{Candidate, CandidateVerdict},
        queue::QueueKey,
        unschedulable::find_unschedulable_cause,
    },
};

/// Smaller counts that are tried.
const MAX_GPU_COUNTS_TRIED: usize = 16;

impl<'a> WaitExplainer<'_, 'a> {
    /// When such a task would start, if soon.
    fn start_time_phrase(&self, bid: &Candidate) -> Option<&'static str> {
        let when = match self.0.evaluate_candidate(bid) {
            CandidateVerdict::Start(_) => "now",
            CandidateVerdict::AwaitRelease(_) | CandidateVerdict::Preempt(..) => "once other tasks have stopped",
            CandidateVerdict::Wait => return None,
        };
        find_unschedulable_cause(self.0.node_index, &self.0.scheduler.vc_policies, bid.request)
            .is_none()
            .then_some(when)
    }

    pub(super) fn suggest_remedies(&self, bid: &Candidate, finding: &WaitDiagnosis, top_priority: i32) -> Vec<String> {
        if matches!(finding.wait, Wait::Nothing | Wait::StoppingTasks) {
            return Vec::new();
        }
        let (round, ask, demand) = (self.0, bid.request, &bid.request.demand);
        let say = |how: String, other: &Candidate| {
            self.start_time_phrase(other).map(|when| format!("{how} it would start {when}."))
        };
        // A changed spec is a new task.
        let slot = QueueKey { has_reservation: Reverse(false), submission_order: i64::MAX, ..bid.queue_key };
        let with =
            |how: String, ask: SchedulingRequest| say(how, &Candidate { request: &ask, queue_key: slot, ..*bid });
        let reshaped = |how: String, gpus, gpu_type: &str| {
            let shape = Arc::new(ask.shape.with_gpus(gpus, gpu_type));
            with(
                how,
                SchedulingRequest::new(
                    (demand.vc, ask.owner.clone()),
                    ask.kind,
                    demand.is_preemptible,
                    shape,
                    ask.max_run_time,
                ),
            )
        };

        let class = match round.vc_usage[bid.vc_index].active_quota().and_then(|quota| quota.gpus_per_user) {
            _ if !demand.is_preemptible => "As preemptible",
            None => "Within the quota, not as preemptible,",
            Some(_) => "Within the quota, not as preemptible, and if it then needs no approval,",
        };
        let flipped = SchedulingRequest {
            demand: TaskDemand { is_preemptible: !demand.is_preemptible, ..demand.clone() },
            ..ask.clone()
        };
        // Where others are promised GPUs, a virtual cluster without a quota has only preemptible GPU tasks.
        let only_borrows = round.vc_usage[bid.vc_index].active_quota().is_some_and(VcQuota::is_unlimited)
            && round.scheduler.vc_policies.iter().any(|rules| rules.quota.total_gpus() > 0);
        let mut remedies = vec![with(class.into(), flipped).filter(|_| !only_borrows)];
        let gap = finding.blocking_reservations.iter().map(|hold| (hold.expected_start.time - round.now) / 1000).min();
        // Rounded down, so that it still holds when the task is sent again.
        let limit = gap
            .map(|seconds| if seconds >= 180 { seconds / 60 * 60 - 60 } else { seconds * 2 / 3 })
            .filter(|seconds| *seconds > 0);
        remedies.extend(limit.map(|seconds| Duration::from_secs(seconds.unsigned_abs())).map(|limit| {
            with(
                format!("With a max_run_time of {} or less", format_duration(limit)),
                SchedulingRequest { max_run_time: Some(limit), ..ask.clone() },
            )
        }));
        let own = finding.blocking_reservations.iter().map(|hold| (hold.candidate.vc_index, hold.candidate.queue_key));
        let evictable =
            finding.blocking_tasks.iter().map(|index| &round.admitted_tasks[*index]).filter(|it| it.preemptible);
        let rivals =
            own.chain(evictable.map(|it| (it.vc_index, it.queue_key))).filter(|(team, _)| *team == bid.vc_index);
        remedies.extend(
            rivals
                .map(|(_, slot)| slot.priority.0)
                .max()
                .filter(|top| (bid.queue_key.priority.0..top_priority).contains(top))
                .map(|top| {
                    let slot = QueueKey { priority: Reverse(top.saturating_add(1)), ..bid.queue_key };
                    say(format!("With a priority above {top}"), &Candidate { queue_key: slot, ..*bid })
                }),
        );
        if !demand.gpu_type.is_empty() && demand.requested.gpus > 0 {
            let other = |(gpu_type, _): (String, _)| reshaped(format!("With GPU type {gpu_type}"), None, &gpu_type);
            remedies.push(
                round
                    .node_index
                    .gpu_types()
                    .into_iter()
                    .filter(|(other, _)| !["", &demand.gpu_type].contains(&other.as_str()))
                    .find_map(other),
            );
        }
        if demand.requested.replicas == 1 {
            let most = finding
                .shortage
                .as_ref()
                .filter(|short| short.resource() == ResourceKind::Gpus)
                .map(|short| short.available.unsigned_abs());
            let fewer = |gpus| reshaped(format!("With {}", format_gpus(gpus)), Some(gpus), &demand.gpu_type);
            remedies.push(
                (1..demand.requested.gpus.min(most.map_or(u64::MAX, |most| most + 1)))
                    .rev()
                    .take(MAX_GPU_COUNTS_TRIED)
                    .find_map(fewer),
            );
        }
        remedies.into_iter().flatten().collect()
    }
}
