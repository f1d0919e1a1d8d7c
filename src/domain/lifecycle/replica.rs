//! What the launcher sees of each replica, and what that means for the task.

use std::{mem::swap, time::Duration};

use jiff::Timestamp;

use super::{
    Cause, FinalState, LifecycleState, NextState, RetryPolicy, StopCategory, TaskTransition, build_event,
    categorize_reason, cause::join_sentences,
};
use crate::{
    domain::{base::time, spec::replicas::EVALUATOR_ROLE},
    proto::{Event, EventType, Reason, Replica, ReplicaState, Task, TaskKind, TaskSpec},
};

/// Per replica.
pub const MAX_WARNINGS_PER_REPLICA: usize = 16;

const FINAL_OUTPUT_WINDOW: Duration = Duration::from_secs(2);

/// One look at a replica. Its messages are worded to follow the replica's name.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ReplicaObservation {
    pub state: ReplicaState,
    pub node: String,
    /// Set once the program has started, even if it has exited since.
    pub start_time: Option<Timestamp>,
    /// When the program exited, as closely as the launcher knows.
    pub end_time: Option<Timestamp>,
    /// When a program that has failed last wrote something.
    pub last_output_time: Option<Timestamp>,
    /// Only a code that the program really exited with.
    pub exit_code: Option<i32>,
    /// How it ended or is bound to end: an eviction is known while the program still runs.
    pub end_cause: Option<Cause>,
    /// Whether the cluster announced the end in `verdict`, as it does for a drain.
    pub is_announced_disruption: bool,
    /// What holds up its start, and may yet pass.
    pub start_obstacle: Option<Cause>,
    pub warnings: Vec<String>,
}

impl ReplicaObservation {
    /// A program says why it fails before it lets go of its peers, and may then take longer to exit than they do.
    /// What it wrote long before its end, or as it started, is not that.
    fn failure_time(&self) -> Option<Timestamp> {
        let is_last_words = |written: &Timestamp| {
            self.end_time.is_some_and(|end| end < time::saturating_add(*written, FINAL_OUTPUT_WINDOW))
                && self.start_time.is_some_and(|start| time::saturating_add(start, FINAL_OUTPUT_WINDOW) < *written)
        };
        self.last_output_time.filter(is_last_words).or(self.end_time.max(self.last_output_time))
    }

    pub fn has_failed(&self) -> bool {
        self.end_cause.as_ref().is_some_and(|verdict| verdict.reason != Reason::Completed)
    }

    pub fn ended(verdict: Cause) -> Self {
        Self { state: ReplicaState::Exited, end_cause: Some(verdict), ..Self::default() }
    }
}

/// A replica that has just failed.
struct ReplicaFailure {
    cause: Cause,
    is_announced_disruption: bool,
    exit_code: Option<i32>,
    node: String,
    failure_time: Option<Timestamp>,
    end_time: Option<Timestamp>,
}
impl ReplicaFailure {
    /// Smaller came first. A fault of the cluster makes the others' programs fail, and never the other way round.
    fn root_cause_order(&self) -> (bool, Option<Timestamp>) {
        (categorize_reason(self.cause.reason) == StopCategory::Program, self.failure_time)
    }
}

impl Replica {
    /// The bulky fields that never change, and that only an attempt's intent stores.
    pub fn swap_launch_details(&mut self, other: &mut Self) {
        swap(&mut self.definition, &mut other.definition);
        swap(&mut self.node_selector, &mut other.node_selector);
        swap(&mut self.affinity, &mut other.affinity);
        swap(&mut self.tolerations, &mut other.tolerations);
    }

    fn cause(&self) -> Cause {
        Cause { reason: self.reason(), message: self.message.clone() }
    }

    fn is_on_unassigned_node(&self) -> bool {
        !self.node.is_empty() && !self.assigned_node.is_empty() && self.node != self.assigned_node
    }

    /// Whether the replica's outcome is known. `Stopped` does not count, since its node may still turn out to be lost.
    fn is_outcome_known(&self) -> bool {
        self.state() == ReplicaState::Exited || (self.has_end_cause() && self.reason() != Reason::Stopped)
    }

    fn has_end_cause(&self) -> bool {
        self.state() == ReplicaState::Exited || categorize_reason(self.reason()) == StopCategory::Infrastructure
    }
}

impl Task {
    fn latest_replicas(&self) -> &[Replica] {
        self.attempts.last().map_or(&[], |attempt| &attempt.replicas)
    }

    /// Whether the task has done its work because its chief has, although other replicas may still run.
    pub fn has_chief_succeeded(&self) -> bool {
        self.spec.as_ref().is_some_and(TaskSpec::ends_with_its_chief)
            && self.latest_replicas().first().is_some_and(|chief| chief.reason() == Reason::Completed)
    }

    /// Whether a program's failure is stopping the task while another replica is not accounted for. That replica's node
    /// may have been lost first: a collective fails within seconds, and Kubernetes takes most of a minute to miss a node.
    pub(super) fn is_failure_provisional(&self) -> bool {
        matches!(
            LifecycleState::from_task(self),
            LifecycleState::Stopping(NextState::Requeue | NextState::End(FinalState::Failed))
        ) && categorize_reason(self.reason()) == StopCategory::Program
            && self.latest_replicas().iter().any(|replica| !replica.is_outcome_known())
    }
}

impl TaskTransition<'_> {
    pub(super) fn apply_observations(&mut self, sightings: Vec<(usize, ReplicaObservation)>, rules: RetryPolicy) {
        let was_provisional = self.task.is_failure_provisional();
        let had_chief_succeeded = self.task.has_chief_succeeded();
        let strays = |replicas: &[Replica]| replicas.iter().filter(|it| it.is_on_unassigned_node()).count();
        let (mut exits, astray) = (Vec::new(), strays(self.replicas()));
        let (mut failures, mut chief_done) = (Vec::new(), None);
        for (position, sighting) in sightings {
            let Some(mut replica) = self.replicas().get(position).cloned() else { continue };
            if replica.state() == ReplicaState::Exited {
                continue;
            }
            self.record_start_progress(&mut replica, &sighting);
            if let Some(verdict) = self.new_end_cause(&replica, &sighting) {
                replica.set_reason(verdict.reason);
                replica.message = format!("Replica {} {}", replica.name, join_sentences(&verdict.message, ""));
                let (ReplicaObservation { exit_code, end_time, .. }, node, time) =
                    (&sighting, replica.node.clone(), sighting.failure_time());
                if verdict.reason != Reason::Completed {
                    failures.push(ReplicaFailure {
                        cause: replica.cause(),
                        is_announced_disruption: sighting.is_announced_disruption,
                        exit_code: *exit_code,
                        node,
                        failure_time: time,
                        end_time: *end_time,
                    });
                } else if position == 0 && self.task.spec.as_ref().is_some_and(TaskSpec::ends_with_its_chief) {
                    chief_done = Some(*end_time);
                }
            }
            if sighting.state == ReplicaState::Exited {
                replica.set_state(ReplicaState::Exited);
                replica.exit_code = sighting.exit_code;
                exits.push(replica.clone());
            }
            if let Some(attempt) = self.task.attempts.last_mut() {
                attempt.replicas[position] = replica;
            }
        }

        // A short program is first seen when it has already exited. Its events still come in order.
        if LifecycleState::from_task(self.task) == LifecycleState::Starting
            && self.replicas().iter().all(|replica| replica.start_time.is_some())
        {
            self.enter_running();
        } else if strays(self.replicas()) > astray {
            // The scheduler counts on another node.
            self.events.push(super::state_event(self.task, self.now));
        }
        for replica in exits {
            self.emit_replica_event(&replica, EventType::Replica, replica.cause());
        }
        // What fails once the chief has gone fails for that reason.
        failures.retain(|failure| {
            !had_chief_succeeded
                && chief_done.is_none_or(|done| failure.root_cause_order().0 && failure.end_time < done)
        });
        if was_provisional {
            // Only a fault of the cluster replaces the provisional failure. Our own stop and another program's failure
            // do not.
            failures.retain(|failure| {
                failure.cause.reason != Reason::Stopped
                    && categorize_reason(failure.cause.reason) == StopCategory::Infrastructure
            });
        }
        match failures.into_iter().min_by_key(ReplicaFailure::root_cause_order) {
            Some(failure) if was_provisional => {
                self.withdraw_program_failure();
                self.stop_for_failure(failure, rules);
            }
            failure => self.stop_if_failed_or_complete(failure, rules),
        }
    }

    pub(super) fn add_replica_warnings(&mut self, name: &str, warnings: Vec<String>) {
        let Some(position) = self.replicas().iter().position(|replica| replica.name == name) else { return };
        let mut replica = self.replicas()[position].clone();
        for warning in warnings {
            self.warn_once(&mut replica, Cause::new(Reason::Unspecified, format!("Replica {name}: {warning}")));
        }
        if let Some(attempt) = self.task.attempts.last_mut() {
            attempt.replicas[position] = replica;
        }
    }

    fn replicas(&self) -> &[Replica] {
        self.task.latest_replicas()
    }

    fn emit_replica_event(&mut self, replica: &Replica, kind: EventType, cause: Cause) {
        self.events.push(Event {
            replica: replica.name.clone(),
            replica_state: replica.state,
            node: replica.node.clone(),
            exit_code: replica.exit_code,
            ..build_event(self.task, kind, cause.reason, cause.message, self.now)
        });
    }

    /// Records the steps up to running that are news, and what stands in their way.
    fn record_start_progress(&mut self, replica: &mut Replica, seen: &ReplicaObservation) {
        if seen.state >= ReplicaState::Created && replica.state() < ReplicaState::Created {
            self.enter_replica_state(replica, ReplicaState::Created, None);
        }
        if !seen.node.is_empty() && replica.state() < ReplicaState::Placed {
            replica.node.clone_from(&seen.node);
            self.enter_replica_state(replica, ReplicaState::Placed, Some(format!("was placed on {}", seen.node)));
        }
        if seen.state == ReplicaState::Pulling && replica.state() < ReplicaState::Pulling {
            self.enter_replica_state(replica, ReplicaState::Pulling, Some("is pulling its image".into()));
        }
        if let (Some(start), None) = (seen.start_time, replica.start_time) {
            replica.start_time = Some(time::to_proto(start));
            self.enter_replica_state(replica, ReplicaState::Running, Some("started".into()));
        }
        if let Some(obstacle) = &seen.start_obstacle
            && LifecycleState::from_task(self.task) == LifecycleState::Starting
            && replica.state() < ReplicaState::Running
        {
            replica.set_reason(obstacle.reason);
            replica.message = format!("Replica {} {}", replica.name, join_sentences(&obstacle.message, ""));
            self.task.reason = replica.reason;
            self.task.message.clone_from(&replica.message);
            self.warn_once(replica, replica.cause());
        }
        for warning in &seen.warnings {
            self.warn_once(replica, Cause::new(Reason::Unspecified, format!("Replica {}: {warning}", replica.name)));
        }
    }

    fn enter_replica_state(&mut self, replica: &mut Replica, state: ReplicaState, news: Option<String>) {
        if !replica.has_end_cause() {
            replica.set_reason(Reason::Unspecified);
            replica.message.clear();
        }
        replica.set_state(state);
        let Some(news) = news else { return };
        let cause = Cause::new(Reason::Unspecified, format!("Replica {} {news}.", replica.name));
        if LifecycleState::from_task(self.task) == LifecycleState::Starting {
            self.task.set_reason(cause.reason);
            self.task.message.clone_from(&cause.message);
        }
        self.emit_replica_event(replica, EventType::Replica, cause);
    }

    /// Clusters repeat themselves. The stored list makes each warning one event, across restarts too.
    fn warn_once(&mut self, replica: &mut Replica, cause: Cause) {
        if replica.warnings.len() < MAX_WARNINGS_PER_REPLICA && !replica.warnings.contains(&cause.message) {
            replica.warnings.push(cause.message.clone());
            self.emit_replica_event(replica, EventType::Warning, cause);
        }
    }

    /// The verdict that `seen` adds, if any. A replica keeps its first verdict, except that `NodeLost` replaces
    /// `Stopped`.
    fn new_end_cause(&self, replica: &Replica, seen: &ReplicaObservation) -> Option<Cause> {
        let stopping = LifecycleState::from_task(self.task).after_release().is_some();
        match &seen.end_cause {
            Some(verdict) if verdict.reason == Reason::NodeLost && !replica.is_outcome_known() => Some(verdict.clone()),
            _ if replica.has_end_cause() => None,
            // The launcher cannot tell our own deletion from someone else's.
            Some(verdict) if stopping && verdict.reason == Reason::ReplicaLost => {
                Some(Cause::new(Reason::Stopped, "was stopped"))
            }
            None if seen.state == ReplicaState::Exited => {
                Some(Cause::new(Reason::ReplicaLost, "ended without a trace"))
            }
            verdict => verdict.clone(),
        }
    }

    fn enter_running(&mut self) {
        let now = time::to_proto(self.now);
        self.task.start_time.get_or_insert(now);
        if let Some(attempt) = self.task.attempts.last_mut() {
            // A server that was down for the start still counts run time from it.
            let last = attempt.replicas.iter().filter_map(|replica| time::from_proto(replica.start_time)).max();
            let missed = last.filter(|last| time::duration_until(self.now, *last).as_secs() >= 5);
            attempt.start_time = Some(missed.map_or(now, time::to_proto));
        }
        let node = self.replicas().first().map(|replica| replica.node.clone()).unwrap_or_default();
        if self.task.kind() == TaskKind::Job {
            let on_node = self.task.log_folders.first_mut().filter(|folder| !folder.node_path.is_empty());
            let earlier = on_node.map(|folder| std::mem::replace(&mut folder.node, node.clone())).unwrap_or_default();
            if !earlier.is_empty() && earlier != node {
                let message = format!("Its log_dir starts empty on {node}; what it wrote before stays on {earlier}.");
                self.emit_event(EventType::Warning, Reason::Unspecified, message);
            }
            self.enter_state(LifecycleState::Running, Reason::Unspecified, "Running.".into());
            self.become_ready();
        } else {
            let awaited = self.task.kind().http_program().map_or("its shell", |service| service.title);
            self.enter_state(LifecycleState::Running, Reason::Unspecified, format!("Waiting for {awaited} to answer."));
        }
    }

    /// Stops the attempt for the failure of one of its replicas.
    fn stop_for_failure(&mut self, failure: ReplicaFailure, rules: RetryPolicy) {
        let ReplicaFailure { cause, is_announced_disruption: is_announced, exit_code, node, end_time, .. } = failure;
        if let Some(attempt) = self.task.attempts.last_mut() {
            attempt.failed_node = node;
            attempt.announced_disruption = is_announced;
        }
        self.reset_faults_after_long_run(end_time.unwrap_or(self.now), rules);
        // A program that was told to stop did not choose its exit code.
        self.stop_attempt(
            &cause,
            exit_code.filter(|_| categorize_reason(cause.reason) == StopCategory::Program),
            rules,
        );
    }

    fn stop_if_failed_or_complete(&mut self, failure: Option<ReplicaFailure>, rules: RetryPolicy) {
        let state = LifecycleState::from_task(self.task);
        // Once another has failed, the chief may only have given up.
        let has_failed = state == LifecycleState::Stopping(NextState::Requeue)
            && categorize_reason(self.task.reason()) != StopCategory::Scheduler;
        let is_complete = (self.task.has_chief_succeeded() && !has_failed)
            || self.replicas().iter().all(|replica| replica.reason() == Reason::Completed);
        let evaluator_runs =
            self.replicas().iter().any(|replica| replica.role == EVALUATOR_ROLE && !replica.has_end_cause());
        match (state, failure) {
            (LifecycleState::Starting | LifecycleState::Running, Some(failure)) => {
                self.stop_for_failure(failure, rules)
            }
            // The evaluator may still be scoring the last checkpoint. Its time is bounded by a deadline.
            (LifecycleState::Starting | LifecycleState::Running, None) if is_complete && evaluator_runs => {
                self.task.message = "The chief exited with code 0. Waiting for the evaluator to finish.".into();
            }
            // Work that finished before a pause or preemption reached it must not run again.
            (
                LifecycleState::Starting
                | LifecycleState::Running
                | LifecycleState::Stopping(NextState::Pause | NextState::Requeue),
                None,
            ) if is_complete => {
                self.stop_as_succeeded("Exited with code 0.");
            }
            _ => {}
        }
    }
}
