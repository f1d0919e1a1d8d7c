//! An admitted task is a task that holds resources on the nodes, or is promised some, as a scheduling cycle sees it.

use std::sync::Arc;

use crate::{
    domain::base::id::TaskId,
    scheduler::{
        LiveTaskRecord, Millis, SchedulingRequest, duration_to_millis, indexes::VcIndex, placement::NodeAllocations,
        queue::QueueKey, resources::StandardResources,
    },
};

/// The stage of an `AdmittedTask`, from the promise of resources to their release.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum AdmissionStage {
    /// The task waits for other tasks to stop, and is promised the resources that they release.
    AwaitingResources,
    /// The task was admitted in this cycle.
    JustAdmitted,
    /// The task is starting or running.
    Active,
    /// The task's `max_run_time` ends so soon that the scheduler waits for the task instead of preempting it.
    EndingSoon,
    Stopping,
}

/// A task that holds resources on the nodes, or is promised some.
pub struct AdmittedTask {
    pub task: TaskId,
    pub request: Arc<SchedulingRequest>,
    /// The index of the task's virtual cluster in `SchedulingCycle::vc_usage`.
    pub vc_index: VcIndex,
    pub queue_key: QueueKey,
    /// The number of the live attempt, or 0 if the task got its resources in this cycle.
    pub attempt: i32,
    pub preemptible: bool,
    pub gpu_type: Arc<str>,
    pub resources: StandardResources,
    pub allocations: NodeAllocations,
    pub stage: AdmissionStage,
    pub admitted_at: Millis,
    pub started_at: Option<Millis>,
    /// When the task ends at the latest, or `None` if it may run for ever.
    pub latest_end: Option<Millis>,
    /// When the task will have run for `min_run_time`. It cannot be preempted before then.
    pub preemptible_at: Millis,
}

impl AdmittedTask {
    /// Describes a live task as it is at the time `now`.
    pub(super) fn from_live_task(
        record: &LiveTaskRecord,
        vc_index: VcIndex,
        allocations: NodeAllocations,
        now: Millis,
        min_run_time: Millis,
    ) -> Self {
        let attempt = &record.live_attempt;
        let request = &attempt.request;
        let preemptible = request.demand.is_preemptible;
        let admitted_at = attempt.admitted_at.as_millisecond();
        // A failed gang that keeps its nodes releases nothing, and its run time starts again.
        let keeps_nodes = attempt.keeps_nodes && !preemptible;
        let started_at = attempt.started_at.map(|time| time.as_millisecond()).filter(|_| !keeps_nodes);
        let run_time_end =
            request.max_run_time.map(|limit| (started_at.unwrap_or(now) + duration_to_millis(limit)).max(now));
        let stage = match run_time_end {
            _ if keeps_nodes => AdmissionStage::Active,
            _ if attempt.is_stopping => AdmissionStage::Stopping,
            Some(end) if started_at.is_some() && end <= now + min_run_time => AdmissionStage::EndingSoon,
            _ => AdmissionStage::Active,
        };
        Self {
            task: record.task,
            request: request.clone(),
            vc_index,
            queue_key: QueueKey {
                priority: attempt.rank.priority,
                has_reservation: Default::default(),
                submission_order: attempt.rank.submission_order,
            },
            attempt: attempt.attempt,
            preemptible,
            gpu_type: attempt.assignment.gpu_type.as_str().into(),
            resources: request.demand.requested.into(),
            allocations,
            stage,
            admitted_at,
            started_at,
            latest_end: if stage == AdmissionStage::Stopping { Some(now) } else { run_time_end },
            preemptible_at: started_at.unwrap_or(admitted_at) + min_run_time,
        }
    }

    /// For a live task that was described at the time `now`, returns when the description will be out of date although
    /// the task has not changed. Returns `None` if that never happens.
    pub(super) fn outdated_at(&self, now: Millis, min_run_time: Millis) -> Option<Millis> {
        // These tasks have a `latest_end`, or an age, that is worked out from the current time.
        let follows_clock = self.is_releasing_resources()
            || (self.latest_end.is_some() && self.started_at.is_none())
            || self.admitted_at > now;
        if follows_clock {
            return Some(now + 1);
        }
        let ending_soon_at = self.latest_end.map(|end| end - min_run_time);
        let preemptible_at = self.is_too_young_to_preempt(now).then_some(self.preemptible_at);
        ending_soon_at.into_iter().chain(preemptible_at).min()
    }

    /// A lower bound on when the task's resources come free, if the task is preempted as soon as it may be. Returns
    /// `None` if the task is not preemptible and may run for ever.
    pub fn earliest_end_by_preemption(&self) -> Option<Millis> {
        self.latest_end.into_iter().chain(self.preemptible.then_some(self.preemptible_at)).min()
    }

    pub fn is_releasing_resources(&self) -> bool {
        matches!(self.stage, AdmissionStage::EndingSoon | AdmissionStage::Stopping)
    }

    /// Whether the task is preemptible, has had its minimum run time by `now`, and is not about to end anyway.
    pub fn is_preemptible_at(&self, now: Millis) -> bool {
        self.preemptible && self.stage == AdmissionStage::Active && self.preemptible_at <= now
    }

    /// Whether only its minimum run time keeps the task from being preempted at the time `now`.
    pub fn is_too_young_to_preempt(&self, now: Millis) -> bool {
        self.preemptible && self.stage == AdmissionStage::Active && self.preemptible_at > now
    }

    /// The key by which tasks are ordered wherever their order could change a decision. A task's index would not do,
    /// because the index depends on the order in which changes arrived.
    pub fn stable_order(&self) -> (VcIndex, i64) {
        (self.vc_index, self.queue_key.submission_order)
    }
}
