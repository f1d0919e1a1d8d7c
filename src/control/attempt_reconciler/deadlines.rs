//! This module sets how long an attempt may take to start, to run and to stop, and acts when it takes longer.
//!
//! An attempt that starts or runs for too long is interrupted, which stops its replicas and records the cause. Replicas
//! that take too long to stop are removed by force.

use std::time::Duration;

use super::{AttemptReconciler, ReconcilerPhase, map_concurrently};
use crate::{
    clock,
    control::ControlLoopError,
    domain::{
        base::{time, time::format_duration},
        cluster::node::ClusterNode,
        lifecycle::{Cause, ReplicaObservation, TaskChange},
        spec::ParsedSpec,
    },
    proto::{Reason, Replica, ReplicaState, Task, TaskState},
};

/// The time left when no deadline applies.
const NO_DEADLINE: Duration = Duration::MAX;

/// The time limits in a task's spec. A reconciler keeps only these, because a whole `ParsedSpec` takes kilobytes.
#[derive(Default)]
pub(super) struct SpecTimeLimits {
    max_run_time: Option<Duration>,
    grace_period: Duration,
    evaluator_timeout: Duration,
    pub stall_timeout: Option<Duration>,
}

impl SpecTimeLimits {
    /// Reads the limits from the task's spec. If the stored spec cannot be parsed, the task has no limit on its run
    /// time and no stall timeout, and the other two durations are zero.
    pub(super) fn from_task(task: &Task) -> Self {
        let Ok(spec) = ParsedSpec::parse_partial(*task.spec.clone().unwrap_or_default()) else {
            return Self::default();
        };
        Self {
            max_run_time: spec.max_run_time(),
            grace_period: spec.grace_period(),
            evaluator_timeout: spec.evaluator_timeout(),
            stall_timeout: spec.stall_timeout(),
        }
    }
}

impl AttemptReconciler {
    /// Finds a replica that is pinned to a node, and that Kubernetes says it cannot place there. A pinned replica may
    /// run only on the node that Marshalyard's scheduler assigned to it.
    pub(super) fn unplaceable_pinned_replica(&self) -> Option<&Replica> {
        let attempt = self.attempt().filter(|attempt| attempt.pinned)?;
        attempt
            .replicas
            .iter()
            .find(|replica| replica.state() == ReplicaState::Created && replica.reason() != Reason::Unspecified)
    }

    /// How much longer a pinned replica that Kubernetes cannot place may wait for its node.
    fn pin_time_left(&self) -> Duration {
        self.unplaceable_since
            .map_or(NO_DEADLINE, |since| self.control.settings.pin_deadline.saturating_sub(since.elapsed()))
    }

    /// How much longer a TensorFlow job whose chief replica has succeeded waits for its evaluator replica.
    fn evaluator_time_left(&self) -> Duration {
        let timeout = self.time_limits.evaluator_timeout;
        self.chief_succeeded_at.map_or(NO_DEADLINE, |since| timeout.saturating_sub(since.elapsed()))
    }

    /// How long the attempt may take to start. An attempt with several replicas may get less time while one of them has
    /// no node, because the other replicas hold their resources meanwhile.
    fn start_deadline(&self) -> Duration {
        let settings = &self.control.settings;
        let is_partly_placed =
            self.handles.len() > 1 && self.replicas().any(|(_, replica, _)| replica.reason() == Reason::Unschedulable);
        if is_partly_placed {
            settings.start_deadline.min(settings.placement_deadline)
        } else {
            settings.start_deadline
        }
    }

    /// How much longer the attempt may run before it reaches its `max_run_time`.
    fn run_time_left(&self) -> Duration {
        let started_at = time::from_proto(self.attempt().and_then(|attempt| attempt.start_time));
        match started_at.zip(self.time_limits.max_run_time) {
            Some((started_at, limit)) => time::duration_until(time::saturating_add(started_at, limit), clock::now()),
            None => NO_DEADLINE,
        }
    }

    /// The time until the deadline that applies in the task's current state. It is zero once the deadline has passed.
    pub(super) fn time_until_deadline(&self) -> Duration {
        let stop_deadline = self.control.settings.stop_deadline;
        let grace_period = self.time_limits.grace_period;
        let time_in_phase = self.phase_started_at.elapsed();
        let stop_time_left = (stop_deadline + grace_period).saturating_sub(time_in_phase);
        match (self.task.state(), self.phase) {
            (TaskState::Starting, _) => self.start_deadline().saturating_sub(time_in_phase).min(self.pin_time_left()),
            (TaskState::Running, _) => self.run_time_left().min(self.evaluator_time_left()),
            // All replicas have exited, and collecting the rest of their logs has no deadline.
            (TaskState::Stopping, ReconcilerPhase::StopSignalled) if self.unexited_replicas().is_empty() => NO_DEADLINE,
            // A pod confirms its end only after its log has been read, so the deadline is extended while output still
            // arrives.
            (TaskState::Stopping, ReconcilerPhase::StopSignalled) => {
                let since_output = self.log_collectors.last_stored_at().map_or(NO_DEADLINE, |stored| stored.elapsed());
                stop_time_left.max(stop_deadline.saturating_sub(since_output))
            }
            (TaskState::Stopping, ReconcilerPhase::Removing) => stop_time_left,
            _ => NO_DEADLINE,
        }
    }

    /// Interrupts an attempt that is starting or running, or removes the replicas of a stopping attempt by force.
    pub(super) async fn handle_missed_deadline(&mut self) -> Result<(), ControlLoopError> {
        let cause = match self.task.state() {
            TaskState::Starting
                if let Some(Replica { assigned_node, message, .. }) =
                    self.unplaceable_pinned_replica().filter(|_| self.pin_time_left().is_zero()) =>
            {
                Cause::new(
                    Reason::Misplaced,
                    format!("Kubernetes would not use {assigned_node}, so it picks the node next time. {message}"),
                )
            }
            TaskState::Starting => {
                // The cause comes from a replica that has not started and whose message says why. A replica without a
                // node is preferred.
                let late_replica = self
                    .replicas()
                    .map(|(_, replica, _)| replica)
                    .filter(|replica| replica.start_time.is_none() && !replica.message.is_empty())
                    .min_by_key(|replica| replica.reason() != Reason::Unschedulable);
                let (reason, why) = match late_replica {
                    Some(replica) => (replica.reason(), replica.message.as_str()),
                    None => (Reason::Unspecified, "The cluster gave no reason; tell an admin."),
                };
                let reason = if reason == Reason::Unspecified { Reason::StartDeadline } else { reason };
                let deadline = format_duration(self.start_deadline());
                Cause::new(reason, format!("It did not start within {deadline}. {why}"))
            }
            TaskState::Running if self.evaluator_time_left().is_zero() => Cause::new(
                Reason::Completed,
                "The evaluator was stopped, since it did not finish within tensorflow.evaluator_timeout.",
            ),
            TaskState::Running => {
                let limit = self.task.spec.as_ref().map_or("", |spec| spec.max_run_time());
                Cause::new(Reason::RunTimeExceeded, format!("It ran past its max_run_time of {limit}."))
            }
            _ => return self.force_remove_replicas().await,
        };
        Ok(self.commit_change(TaskChange::Interrupt { attempt: self.id.number, cause }).await?)
    }

    /// Removes the replicas of a stopping attempt whose nodes are unreachable, because such a node would never confirm
    /// a stop.
    pub(super) async fn abandon_unreachable_replicas(&mut self) -> Result<(), ControlLoopError> {
        let Some(nodes) = self.control.launcher.capacity().borrow().clone() else { return Ok(()) };
        let is_unreachable = |replica: &Replica| nodes.node(&replica.node).is_some_and(ClusterNode::is_unreachable);
        let mut lost = Vec::new();
        for (position, replica, handle) in self.replicas().filter(|(_, replica, _)| is_unreachable(replica)) {
            let cause =
                Cause::new(Reason::NodeLost, format!("lost its node {}, which has stopped answering", replica.node));
            lost.push((position, handle.clone(), ReplicaObservation::ended(cause)));
        }
        if lost.is_empty() {
            return Ok(());
        }

        // The loss is stored before the removal, because after the removal a replica's absence would look like an
        // ordinary stop.
        let observations = lost.iter().map(|(position, _, observation)| (*position, observation.clone())).collect();
        self.record_observations(observations).await?;
        self.control.store.confirm_term().await?;
        let launcher = &self.control.launcher;
        let force_remove = |(_, handle, _)| async move { launcher.remove_replica(&handle, true).await };
        for outcome in map_concurrently(lost, force_remove).await {
            outcome?;
        }
        Ok(())
    }

    /// Removes the replicas that have missed the stop deadline without waiting for their nodes, because a node that is
    /// gone never confirms that its pods have stopped.
    async fn force_remove_replicas(&mut self) -> Result<(), ControlLoopError> {
        // To a server that was frozen, every deadline seems to have passed. So the server first checks that it is still
        // the leader.
        self.control.store.confirm_term().await?;
        let unexited = self.unexited_replicas();
        let stuck: Vec<_> = match self.phase {
            ReconcilerPhase::Removing => self.handles.iter().collect(),
            _ => unexited.iter().map(|(_, handle)| handle).collect(),
        };
        for handle in stuck {
            self.control.launcher.remove_replica(handle, true).await?;
        }
        // Entering the same phase again restarts its deadline.
        self.begin_phase(self.phase);

        let forced_end = ReplicaObservation::ended(Cause::new(
            Reason::NodeLost,
            "did not confirm that it had stopped, and was removed by force",
        ));
        let observations = unexited.into_iter().map(|(position, _)| (position, forced_end.clone())).collect();
        Ok(self.record_observations(observations).await?)
    }
}
