//! How long an attempt may take to start, run and stop, and what is done when it takes longer.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::{AttemptReconciler, ReconcilerPhase, map_concurrently};
use crate::{
    control::ControlLoopError,
    domain::{
        base::{time, time::format_duration},
        cluster::node::ClusterNode,
        lifecycle::{Cause, ReplicaObservation, TaskChange},
        spec::ParsedSpec,
    },
    proto::{Reason, Replica, ReplicaState, TaskState},
};

/// Nothing is due: wait for news.
const NO_DEADLINE: Duration = Duration::MAX;

impl AttemptReconciler {
    /// A replica that Kubernetes keeps off the node that it is pinned to.
    pub(super) fn misplaced_replica(&self) -> Option<&Replica> {
        let attempt = self.attempt().filter(|attempt| attempt.pinned)?;
        attempt
            .replicas
            .iter()
            .find(|replica| replica.state() == ReplicaState::Created && replica.reason() != Reason::Unspecified)
    }

    fn pin_time_left(&self) -> Duration {
        self.misplaced_since
            .map_or(NO_DEADLINE, |since| self.control.settings.pin_deadline.saturating_sub(since.elapsed()))
    }

    fn evaluator_time_left(&self) -> Duration {
        let timeout = self.spec.as_ref().map(ParsedSpec::evaluator_timeout).unwrap_or_default();
        self.chief_succeeded_at.map_or(NO_DEADLINE, |since| timeout.saturating_sub(since.elapsed()))
    }

    fn start_deadline(&self) -> Duration {
        let settings = &self.control.settings;
        let is_unplaced = |replica: &Replica| replica.reason() == Reason::Unschedulable;
        let is_split = self.handles.len() > 1 && self.replicas().any(|(_, replica, _)| is_unplaced(replica));
        if is_split { settings.start_deadline.min(settings.placement_deadline) } else { settings.start_deadline }
    }

    /// Until the deadline of the task's present state.
    pub(super) fn time_until_deadline(&self) -> Duration {
        let (settings, (phase, since)) = (&self.control.settings, self.phase);
        let to_stop = settings.stop_deadline + self.spec.as_ref().map(ParsedSpec::grace_period).unwrap_or_default();
        match (self.task.state(), phase) {
            (TaskState::Starting, _) => self.start_deadline().saturating_sub(since.elapsed()).min(self.pin_time_left()),
            (TaskState::Running, _) => {
                let start = time::from_proto(self.attempt().and_then(|attempt| attempt.start_time));
                let limit = self.spec.as_ref().and_then(ParsedSpec::max_run_time);
                let left = start
                    .zip(limit)
                    .map(|(start, limit)| time::duration_until(time::saturating_add(start, limit), Timestamp::now()));
                left.unwrap_or(NO_DEADLINE).min(self.evaluator_time_left())
            }
            // Collecting the rest of a log takes as long as it takes.
            (TaskState::Stopping, ReconcilerPhase::StopSignalled) if self.unexited_replicas().is_empty() => NO_DEADLINE,
            // A pod confirms its end only after its log has been read, so the time for that does not count.
            (TaskState::Stopping, ReconcilerPhase::StopSignalled) => {
                let since_output = self.log_collectors.last_stored_at().map_or(NO_DEADLINE, |stored| stored.elapsed());
                to_stop.saturating_sub(since.elapsed()).max(settings.stop_deadline.saturating_sub(since_output))
            }
            (TaskState::Stopping, ReconcilerPhase::Removing) => to_stop.saturating_sub(since.elapsed()),
            _ => NO_DEADLINE,
        }
    }

    pub(super) async fn handle_missed_deadline(&mut self) -> Result<(), ControlLoopError> {
        let cause = match self.task.state() {
            TaskState::Starting
                if let Some(Replica { assigned_node, message, .. }) =
                    self.misplaced_replica().filter(|_| self.pin_time_left().is_zero()) =>
            {
                Cause::new(
                    Reason::Misplaced,
                    format!("Kubernetes would not use {assigned_node}, so next time it chooses. {message}"),
                )
            }
            TaskState::Starting => {
                let late =
                    self.replicas().map(|(_, replica, _)| replica).filter(|replica| replica.start_time.is_none());
                let (reason, why) = match late
                    .filter(|replica| !replica.message.is_empty())
                    .min_by_key(|replica| replica.reason() != Reason::Unschedulable)
                {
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
                Cause::new(
                    Reason::RunTimeExceeded,
                    format!("It ran past its max_run_time of {limit}. Raise that to give it longer."),
                )
            }
            _ => return self.force_remove_replicas().await,
        };
        Ok(self.commit_change(TaskChange::Interrupt { attempt: self.id.number, cause }).await?)
    }

    /// Removes the replicas of a stopping attempt whose nodes have fallen silent, since those would never confirm a stop.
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
        // The verdict is stored first. Afterwards the replica's absence would look like the stop that was asked for.
        self.record_observations(lost.iter().map(|(position, _, sighting)| (*position, sighting.clone())).collect())
            .await?;
        self.control.store.confirm_term().await?;
        let launcher = &self.control.launcher;
        let removed =
            map_concurrently(lost, |(_, handle, _)| async move { launcher.remove_replica(&handle, true).await }).await;
        Ok(removed.into_iter().try_for_each(|removed| removed.map(drop))?)
    }

    /// A node that is gone never confirms that its pods have stopped.
    async fn force_remove_replicas(&mut self) -> Result<(), ControlLoopError> {
        // To a server that was frozen, every deadline seems to have passed.
        self.control.store.confirm_term().await?;
        let (phase, unended) = (self.phase.0, self.unexited_replicas());
        let stuck: Vec<_> = match phase {
            ReconcilerPhase::Removing => self.handles.iter().collect(),
            _ => unended.iter().map(|(_, handle)| handle).collect(),
        };
        for handle in stuck {
            self.control.launcher.remove_replica(handle, true).await?;
        }
        self.phase = (phase, Instant::now());
        let forced = ReplicaObservation::ended(Cause::new(
            Reason::NodeLost,
            "did not confirm that it had stopped, and was removed by force",
        ));
        Ok(self
            .record_observations(unended.into_iter().map(|(position, _)| (position, forced.clone())).collect())
            .await?)
    }
}
