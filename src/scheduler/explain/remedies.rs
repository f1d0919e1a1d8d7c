//! This module suggests changes that would let a waiting task start.
//!
//! Each change is tried against the finished scheduling cycle, as a candidate that differs from the task in one thing.
//! A change is suggested only if that candidate would start now, or once other tasks have stopped.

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

/// How many smaller GPU counts are tried for one task.
const MAX_GPU_COUNTS_TRIED: usize = 16;

impl WaitExplainer<'_, '_> {
    /// One sentence for each change that would start the candidate. No sentence suggests a priority above
    /// `max_priority`.
    pub(super) fn suggest_remedies(
        &self,
        candidate: &Candidate,
        diagnosis: &WaitDiagnosis,
        max_priority: i32,
    ) -> Vec<String> {
        if matches!(diagnosis.wait, Wait::Nothing | Wait::StoppingTasks) {
            return Vec::new();
        }
        let remedies = [
            self.suggest_other_preemptibility(candidate),
            self.suggest_shorter_run_time(candidate, diagnosis),
            self.suggest_higher_priority(candidate, diagnosis, max_priority),
            self.suggest_preferred_topology(candidate),
            self.suggest_other_gpu_type(candidate),
            self.suggest_fewer_gpus(candidate, diagnosis),
        ];
        remedies.into_iter().flatten().collect()
    }

    /// Tries the task as preemptible if it is not, and as not preemptible if it is.
    fn suggest_other_preemptibility(&self, candidate: &Candidate) -> Option<String> {
        let demand = &candidate.request.demand;
        let quota = self.0.vc_usage[candidate.vc_index].active_quota();
        let change = match quota.and_then(|quota| quota.gpus_per_user) {
            _ if !demand.is_preemptible => "As a preemptible task",
            None => "Within the quota, not as preemptible,",
            Some(_) => "Within the quota, not as preemptible, and if it then needs no approval,",
        };
        let flipped = SchedulingRequest {
            demand: TaskDemand { is_preemptible: !demand.is_preemptible, ..demand.clone() },
            ..candidate.request.clone()
        };
        // A virtual cluster without a quota can only borrow GPUs if any other has a GPU quota. All its GPU tasks are
        // then scheduled as preemptible, so its users cannot choose.
        let only_borrows = quota.is_some_and(VcQuota::is_unlimited)
            && self.0.scheduler.vc_policies.iter().any(|policy| policy.quota.total_gpus() > 0);
        self.try_resubmission(change, candidate, &flipped).filter(|_| !only_borrows)
    }

    /// Tries a `max_run_time` that ends before the reservations in the way are due, so that the task can start ahead of
    /// the tasks that have those reservations.
    fn suggest_shorter_run_time(&self, candidate: &Candidate, diagnosis: &WaitDiagnosis) -> Option<String> {
        let reservations = diagnosis.blocking_reservations.iter();
        let gap_seconds =
            reservations.map(|reservation| (reservation.expected_start.time - self.0.now) / 1000).min()?;
        // The limit is rounded down, so that it is still short enough when the task is submitted again.
        let seconds = if gap_seconds >= 180 { gap_seconds / 60 * 60 - 60 } else { gap_seconds * 2 / 3 };
        if seconds <= 0 {
            return None;
        }
        let limit = Duration::from_secs(seconds.unsigned_abs());
        let request = SchedulingRequest { max_run_time: Some(limit), ..candidate.request.clone() };
        self.try_resubmission(
            &format!("With a max_run_time of {} or less", format_duration(limit)),
            candidate,
            &request,
        )
    }

    /// Tries a priority that outranks the tasks of the candidate's virtual cluster that are in its way, and that either
    /// have a reservation or are preemptible.
    fn suggest_higher_priority(
        &self,
        candidate: &Candidate,
        diagnosis: &WaitDiagnosis,
        max_priority: i32,
    ) -> Option<String> {
        let reserving = diagnosis
            .blocking_reservations
            .iter()
            .map(|reservation| (reservation.candidate.vc_index, reservation.candidate.queue_key));
        let preemptible = diagnosis
            .blocking_tasks
            .iter()
            .map(|index| &self.0.admitted_tasks[*index])
            .filter(|task| task.preemptible)
            .map(|task| (task.vc_index, task.queue_key));
        let in_same_vc = reserving.chain(preemptible).filter(|(vc_index, _)| *vc_index == candidate.vc_index);
        let highest = in_same_vc.map(|(_, queue_key)| queue_key.priority.0).max()?;
        if !(candidate.queue_key.priority.0..max_priority).contains(&highest) {
            return None;
        }
        let queue_key = QueueKey { priority: Reverse(highest.saturating_add(1)), ..candidate.queue_key };
        self.try_candidate(&format!("With a priority above {highest}"), &Candidate { queue_key, ..*candidate })
    }

    /// Tries a task that requires a level of the network without that requirement.
    fn suggest_preferred_topology(&self, candidate: &Candidate) -> Option<String> {
        let shape = &candidate.request.shape;
        let level = Some(shape.topology.required()).filter(|level| !level.is_empty())?;
        let request = SchedulingRequest { shape: shape.without_required_level().into(), ..candidate.request.clone() };
        self.try_resubmission(&format!("If it only preferred one {level},"), candidate, &request)
    }

    /// Finds another GPU type with which a task that names its type would start.
    fn suggest_other_gpu_type(&self, candidate: &Candidate) -> Option<String> {
        let demand = &candidate.request.demand;
        if demand.gpu_type.is_empty() || demand.requested.gpus == 0 {
            return None;
        }
        let gpu_types = self.0.node_index.gpu_types().into_iter().map(|(gpu_type, _)| gpu_type);
        gpu_types
            .filter(|gpu_type| !gpu_type.is_empty() && *gpu_type != demand.gpu_type)
            .find_map(|gpu_type| self.try_other_gpus(&format!("With GPU type {gpu_type}"), candidate, None, &gpu_type))
    }

    /// Finds the largest GPU count with which a task of one replica would start.
    fn suggest_fewer_gpus(&self, candidate: &Candidate, diagnosis: &WaitDiagnosis) -> Option<String> {
        let demand = &candidate.request.demand;
        if demand.requested.replicas != 1 {
            return None;
        }
        let smallest_count_too_large = match &diagnosis.shortage {
            Some(shortage) if shortage.resource() == ResourceKind::Gpus => {
                demand.requested.gpus.min(shortage.available.unsigned_abs() + 1)
            }
            _ => demand.requested.gpus,
        };
        (1..smallest_count_too_large).rev().take(MAX_GPU_COUNTS_TRIED).find_map(|gpus| {
            self.try_other_gpus(&format!("With {}", format_gpus(gpus)), candidate, Some(gpus), &demand.gpu_type)
        })
    }

    /// Tries the task with `gpu_type`, and with another GPU count if one is given.
    fn try_other_gpus(&self, change: &str, candidate: &Candidate, gpus: Option<u64>, gpu_type: &str) -> Option<String> {
        let SchedulingRequest { demand, owner, kind, shape, max_run_time } = candidate.request;
        let shape = Arc::new(shape.with_gpus(gpus, gpu_type));
        let request =
            SchedulingRequest::new((demand.vc, owner.clone()), *kind, demand.is_preemptible, shape, *max_run_time);
        self.try_resubmission(change, candidate, &request)
    }

    /// Tries the task with another request. A changed spec makes a new task, which is the youngest and has no
    /// reservation.
    fn try_resubmission(&self, change: &str, candidate: &Candidate, request: &SchedulingRequest) -> Option<String> {
        let queue_key = QueueKey { has_reservation: Reverse(false), submission_order: i64::MAX, ..candidate.queue_key };
        self.try_candidate(change, &Candidate { request, queue_key, ..*candidate })
    }

    /// A sentence that begins with `change` and says when the changed candidate would start, or `None` if that
    /// candidate would wait.
    fn try_candidate(&self, change: &str, changed: &Candidate) -> Option<String> {
        let when = match self.0.evaluate_candidate(changed) {
            CandidateVerdict::Start(_) => "now",
            CandidateVerdict::AwaitRelease(_) | CandidateVerdict::Preempt(..) => "once other tasks have stopped",
            CandidateVerdict::Wait => return None,
        };
        let obstacle = find_unschedulable_cause(self.0.node_index, &self.0.scheduler.vc_policies, changed.request);
        obstacle.is_none().then(|| format!("{change} it would start {when}."))
    }
}
