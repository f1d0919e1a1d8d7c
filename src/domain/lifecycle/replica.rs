//! Records the launcher's observations of each replica in the task, and emits an event for everything that is new.
//!
//! A replica is one pod or process of a task, and the launcher is the component that runs it. An observation describes
//! a replica as it is now, so it may repeat an earlier observation or skip several steps. For example, a short program
//! may first be observed when it has already exited, and its events must still say "placed", "started" and "exited",
//! once each and in that order. `outcome.rs` decides what the replicas' ends mean for the attempt.

use std::{mem::swap, time::Duration};

use jiff::Timestamp;

use super::{
    Cause, LifecycleState, RetryPolicy, TaskTransition, build_event, join_sentences,
    outcome::ReplicaFailure,
    retry::{StopCategory, categorize_reason},
    state_event,
};
use crate::{
    domain::base::time,
    proto::{Event, EventType, Reason, Replica, ReplicaState, Task, TaskKind, TaskSpec, TaskState},
};

pub const MAX_WARNINGS_PER_REPLICA: usize = 16;

/// A failed program's last output is taken as the time of its failure if the output comes less than this long before
/// the exit, and more than this long after the start.
const FINAL_OUTPUT_WINDOW: Duration = Duration::from_secs(2);
/// If the server learns of an attempt's start at least this late, the run time counts from the replicas' start times.
const LATE_START_THRESHOLD: Duration = Duration::from_secs(5);

/// What the launcher knows about one replica at one moment. The messages are worded to follow the replica's name.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ReplicaObservation {
    pub state: ReplicaState,
    pub node: String,
    /// When the program started. This stays set after the program has exited.
    pub start_time: Option<Timestamp>,
    /// When the program exited, as closely as the launcher knows.
    pub end_time: Option<Timestamp>,
    /// When a program that has failed last wrote output.
    pub last_output_time: Option<Timestamp>,
    /// The code that the program really exited with. The launcher never makes one up.
    pub exit_code: Option<i32>,
    /// Why the replica ended or is bound to end. An eviction, for example, is known while the program still runs.
    pub end_cause: Option<Cause>,
    /// Whether the cluster announced `end_cause` beforehand, as it does for a drain.
    pub is_announced_disruption: bool,
    /// A problem that holds up the replica's start and may yet pass, such as an image that cannot be pulled.
    pub start_obstacle: Option<Cause>,
    pub warnings: Vec<String>,
}

impl ReplicaObservation {
    /// Estimates when the program failed, so that the failures of several replicas can be ordered.
    ///
    /// A program prints its error before it disconnects from its peers, and may then take longer to exit than they do.
    /// So the time of its last output is taken as the time of the failure, unless that output came long before the exit
    /// or just after the start.
    fn failure_time(&self) -> Option<Timestamp> {
        let is_error_output = |written: &Timestamp| {
            self.end_time.is_some_and(|end| end < time::saturating_add(*written, FINAL_OUTPUT_WINDOW))
                && self.start_time.is_some_and(|start| time::saturating_add(start, FINAL_OUTPUT_WINDOW) < *written)
        };
        self.last_output_time.filter(is_error_output).or(self.end_time.max(self.last_output_time))
    }

    pub fn has_failed(&self) -> bool {
        self.end_cause.as_ref().is_some_and(|cause| cause.reason != Reason::Completed)
    }

    /// An observation that says only that the replica has exited, and why.
    pub fn ended(cause: Cause) -> Self {
        Self { state: ReplicaState::Exited, end_cause: Some(cause), ..Self::default() }
    }
}

impl Replica {
    /// Swaps the large fields that never change with those of `other`. The store writes these fields only once, when
    /// the attempt is admitted, and leaves them out of later updates.
    pub fn swap_launch_details(&mut self, other: &mut Self) {
        swap(&mut self.definition, &mut other.definition);
        swap(&mut self.node_selector, &mut other.node_selector);
        swap(&mut self.affinity, &mut other.affinity);
        swap(&mut self.tolerations, &mut other.tolerations);
    }

    fn cause(&self) -> Cause {
        Cause { reason: self.reason(), message: self.message.clone() }
    }

    /// Whether the replica was placed on another node than the scheduler chose for it.
    fn is_on_unassigned_node(&self) -> bool {
        !self.node.is_empty() && !self.assigned_node.is_empty() && self.node != self.assigned_node
    }

    /// Whether the replica's outcome is known. The reason `Stopped`, for a replica that the server itself removes, does
    /// not count, since the replica's node may still turn out to be lost.
    pub(super) fn is_outcome_known(&self) -> bool {
        self.state() == ReplicaState::Exited || (self.has_end_cause() && self.reason() != Reason::Stopped)
    }

    /// Whether the replica has exited, or is bound to end because of a fault of the infrastructure, such as an
    /// eviction.
    pub(super) fn has_end_cause(&self) -> bool {
        self.state() == ReplicaState::Exited || categorize_reason(self.reason()) == StopCategory::Infrastructure
    }
}

impl Task {
    /// The replicas of the latest attempt. There are none before the first attempt.
    pub(super) fn latest_replicas(&self) -> &[Replica] {
        self.attempts.last().map_or(&[], |attempt| &attempt.replicas)
    }

    fn count_replicas_on_unassigned_nodes(&self) -> usize {
        self.latest_replicas().iter().filter(|replica| replica.is_on_unassigned_node()).count()
    }
}

impl TaskTransition<'_> {
    /// Records observations, each with its replica's position in the attempt, and then moves the task to RUNNING or
    /// STOPPING if they call for it.
    pub(super) fn apply_observations(&mut self, observations: Vec<(usize, ReplicaObservation)>, policy: RetryPolicy) {
        let was_provisional = self.task.is_failure_provisional();
        let had_chief_succeeded = self.task.has_chief_succeeded();
        let misplaced_before = self.task.count_replicas_on_unassigned_nodes();

        let mut exited_replicas = Vec::new();
        let mut failures = Vec::new();
        // `Some` if these observations show that the chief, the first replica, has succeeded and so completed the job.
        // The time inside may be unknown.
        let mut chief_end_time = None;
        for (position, observation) in observations {
            let Some(mut replica) = self.task.latest_replicas().get(position).cloned() else { continue };
            if replica.state() == ReplicaState::Exited {
                continue;
            }

            self.record_start_progress(&mut replica, &observation);
            if let Some(cause) = self.new_end_cause(&replica, &observation) {
                replica.set_reason(cause.reason);
                replica.message = format!("Replica {} {}", replica.name, join_sentences(&cause.message, ""));
                if cause.reason != Reason::Completed {
                    failures.push(ReplicaFailure {
                        cause: replica.cause(),
                        is_announced_disruption: observation.is_announced_disruption,
                        exit_code: observation.exit_code,
                        replica: replica.name.clone(),
                        node: replica.node.clone(),
                        failure_time: observation.failure_time(),
                        end_time: observation.end_time,
                    });
                } else if position == 0 && self.task.spec.as_deref().is_some_and(TaskSpec::ends_with_its_chief) {
                    chief_end_time = Some(observation.end_time);
                }
            }
            if observation.state == ReplicaState::Exited {
                replica.set_state(ReplicaState::Exited);
                replica.exit_code = observation.exit_code;
                exited_replicas.push(replica.clone());
            }
            if let Some(attempt) = self.task.attempts.last_mut() {
                attempt.replicas[position] = replica;
            }
        }

        // RUNNING is reported before any exit, even for a short program that was first observed after its exit.
        if LifecycleState::from_task(self.task) == LifecycleState::Starting
            && self.task.latest_replicas().iter().all(|replica| replica.start_time.is_some())
        {
            self.enter_running();
        } else if self.task.count_replicas_on_unassigned_nodes() > misplaced_before {
            // The scheduler still counts the replica on another node. The event makes the scheduler read the task
            // again.
            self.events.push(state_event(self.task, self.now));
        }
        for replica in exited_replicas {
            self.emit_replica_event(&replica, EventType::Replica, replica.cause());
        }

        // Once the chief has succeeded, other replicas fail because it is gone. Only a program's failure that is known
        // to have come before the chief's end still counts.
        if had_chief_succeeded {
            failures.clear();
        } else if let Some(chief_end_time) = chief_end_time {
            failures.retain(|failure| failure.is_program_failure() && failure.end_time < chief_end_time);
        }
        self.decide_outcome(failures, was_provisional, policy);
    }

    pub(super) fn add_replica_warnings(&mut self, name: &str, warnings: Vec<String>) {
        let Some(position) = self.task.latest_replicas().iter().position(|replica| replica.name == name) else {
            return;
        };
        let mut replica = self.task.latest_replicas()[position].clone();
        for warning in warnings {
            self.warn_once(&mut replica, Cause::new(Reason::Unspecified, format!("Replica {name}: {warning}")));
        }
        if let Some(attempt) = self.task.attempts.last_mut() {
            attempt.replicas[position] = replica;
        }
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

    /// Records the replica's new steps towards running, the obstacle to its start if it has one, and its warnings.
    fn record_start_progress(&mut self, replica: &mut Replica, observation: &ReplicaObservation) {
        if observation.state >= ReplicaState::Created && replica.state() < ReplicaState::Created {
            self.enter_replica_state(replica, ReplicaState::Created, None);
        }
        if !observation.node.is_empty() && replica.state() < ReplicaState::Placed {
            replica.node.clone_from(&observation.node);
            self.enter_replica_state(
                replica,
                ReplicaState::Placed,
                Some(format!("was placed on {}", observation.node)),
            );
        }
        if observation.state == ReplicaState::Pulling && replica.state() < ReplicaState::Pulling {
            self.enter_replica_state(replica, ReplicaState::Pulling, Some("is pulling its image".into()));
        }
        if let Some(start) = observation.start_time
            && replica.start_time.is_none()
        {
            replica.start_time = Some(time::to_proto(start));
            self.enter_replica_state(replica, ReplicaState::Running, Some("started".into()));
        }

        if let Some(obstacle) = &observation.start_obstacle
            && LifecycleState::from_task(self.task) == LifecycleState::Starting
            && replica.state() < ReplicaState::Running
        {
            replica.set_reason(obstacle.reason);
            replica.message = format!("Replica {} {}", replica.name, join_sentences(&obstacle.message, ""));
            self.task.reason = replica.reason;
            self.task.message.clone_from(&replica.message);
            self.warn_once(replica, replica.cause());
        }
        for warning in &observation.warnings {
            self.warn_once(replica, Cause::new(Reason::Unspecified, format!("Replica {}: {warning}", replica.name)));
        }
    }

    /// Moves a starting replica to `state`, and clears its start obstacle. `progress` describes the step for an event,
    /// as in "started", and is `None` for a step that gets no event.
    fn enter_replica_state(&mut self, replica: &mut Replica, state: ReplicaState, progress: Option<String>) {
        if !replica.has_end_cause() {
            replica.set_reason(Reason::Unspecified);
            replica.message.clear();
        }
        replica.set_state(state);

        let Some(progress) = progress else { return };
        let cause = Cause::new(Reason::Unspecified, format!("Replica {} {progress}.", replica.name));
        if LifecycleState::from_task(self.task) == LifecycleState::Starting {
            self.task.set_reason(cause.reason);
            self.task.message.clone_from(&cause.message);
        }
        self.emit_replica_event(replica, EventType::Replica, cause);
    }

    /// Emits a warning unless the replica has had the same warning, or too many. Clusters repeat their warnings, so
    /// each replica stores the warnings that it has had. That also prevents repeated events after the server restarts.
    fn warn_once(&mut self, replica: &mut Replica, cause: Cause) {
        if replica.warnings.len() < MAX_WARNINGS_PER_REPLICA && !replica.warnings.contains(&cause.message) {
            replica.warnings.push(cause.message.clone());
            self.emit_replica_event(replica, EventType::Warning, cause);
        }
    }

    /// Returns the end cause that `observation` adds, if any. A replica keeps its first end cause, except that
    /// `NodeLost` replaces `Stopped`.
    fn new_end_cause(&self, replica: &Replica, observation: &ReplicaObservation) -> Option<Cause> {
        let is_stopping = LifecycleState::from_task(self.task).after_release().is_some();
        match &observation.end_cause {
            Some(cause) if cause.reason == Reason::NodeLost && !replica.is_outcome_known() => Some(cause.clone()),
            _ if replica.has_end_cause() => None,
            // The launcher reports every deleted replica as lost, because it cannot tell who deleted the replica.
            Some(cause) if is_stopping && cause.reason == Reason::ReplicaLost => {
                Some(Cause::new(Reason::Stopped, "was stopped"))
            }
            None if observation.state == ReplicaState::Exited => {
                Some(Cause::new(Reason::ReplicaLost, "disappeared without an exit code"))
            }
            cause => cause.clone(),
        }
    }

    /// Makes the task RUNNING, now that all its replicas have started. A job is ready at once, and any other kind of
    /// task once it answers a probe.
    fn enter_running(&mut self) {
        let now = time::to_proto(self.now);
        self.task.start_time.get_or_insert(now);
        if let Some(attempt) = self.task.attempts.last_mut() {
            // A server that was down when the replicas started still counts the run time from their start.
            let last_start = attempt.replicas.iter().filter_map(|replica| time::from_proto(replica.start_time)).max();
            let missed_start =
                last_start.filter(|start| time::duration_until(self.now, *start) >= LATE_START_THRESHOLD);
            let start = missed_start.unwrap_or(self.now);
            attempt.start_time = Some(time::to_proto(start));
            self.count_time_until(start);
            self.task.set_state(TaskState::Running);
        }

        if self.task.kind() == TaskKind::Job {
            self.record_log_folder_node();
            self.enter_state(LifecycleState::Running, Reason::Unspecified, "Running.".into());
            self.become_ready();
            self.announce_kept_replica();
        } else {
            let program = self.task.kind().http_program().map_or("its shell", |program| program.title);
            self.enter_state(LifecycleState::Running, Reason::Unspecified, format!("Waiting for {program} to answer."));
        }
    }

    /// If the job's log folder is on a node's own disk, records which node that is now, and warns if the node has
    /// changed.
    fn record_log_folder_node(&mut self) {
        let node = self.task.latest_replicas().first().map(|replica| replica.node.clone()).unwrap_or_default();
        let Some(folder) = self.task.log_folders.first_mut().filter(|folder| !folder.node_path.is_empty()) else {
            return;
        };

        let previous_node = std::mem::replace(&mut folder.node, node.clone());
        if !previous_node.is_empty() && previous_node != node {
            let message = format!(
                "The job's log_dir starts empty on {node}; what the job wrote before stays on {previous_node}."
            );
            self.emit_event(EventType::Warning, Reason::Unspecified, message);
        }
    }
}
