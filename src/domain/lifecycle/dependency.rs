//! Keeps a job out of the scheduler's queue until the jobs and sweeps in its spec's `after` have ended. The task's
//! field `awaited` holds the entries of `after` that the job still waits for.

use super::{Approval, FinalState, LifecycleState, TaskTransition};
use crate::{
    domain::{
        base::id::TaskId,
        spec::{dependency, dependency::DependencyOutcome},
    },
    proto::Reason,
};

/// How many dependencies a waiting job's message names. The rest are only counted.
const MAX_NAMED_DEPENDENCIES: usize = 3;

impl TaskTransition<'_> {
    /// Queues the task with a message that names the dependencies which it still waits for.
    pub(super) fn wait_for_dependencies(&mut self) {
        let mut phrases: Vec<_> = dependency::parse_stored_dependencies(&self.task.awaited)
            .take(MAX_NAMED_DEPENDENCIES)
            .map(|(id, entry)| format!("{id} to {}", entry.condition.verb()))
            .collect();
        if self.task.awaited.len() > MAX_NAMED_DEPENDENCIES {
            phrases.push(format!("{} more", self.task.awaited.len() - MAX_NAMED_DEPENDENCIES));
        }

        let message = format!("Waiting for {}.", phrases.join(", and for "));
        self.enter_state(LifecycleState::Queued, Reason::AwaitingDependency, message);
    }

    /// Stops waiting for a dependency whose outcome is known. The task fails if the outcome is not the one it needs.
    pub(super) fn resolve_dependency(&mut self, dependency_id: TaskId, outcome: DependencyOutcome, approval: Approval) {
        if self.task.state().has_ended() {
            return;
        }
        let found = dependency::parse_stored_dependencies(&self.task.awaited).find(|(id, _)| *id == dependency_id);
        let Some((_, entry)) = found else { return };

        if !entry.condition.is_met_by(outcome) {
            let needed = entry.condition.verb();
            let actual = outcome.describe(dependency_id);
            let message = format!("The job did not run, because its dependency had to {needed}, and {actual}.");
            return self.enter_state(LifecycleState::Ended(FinalState::Failed), Reason::DependencyFailed, message);
        }

        let resolved = entry.to_string();
        self.task.awaited.retain(|text| *text != resolved);
        if self.task.reason() == Reason::AwaitingDependency {
            self.enqueue(approval);
        }
    }
}
