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
            .map(|(id, entry)| format!("{id} to {}", if entry.accepts_any_end { "end" } else { "succeed" }))
            .collect();
        if self.task.awaited.len() > MAX_NAMED_DEPENDENCIES {
            phrases.push(format!("{} more", self.task.awaited.len() - MAX_NAMED_DEPENDENCIES));
        }

        let message = format!("Waiting for {}.", phrases.join(", and for "));
        self.enter_state(LifecycleState::Queued, Reason::AwaitingDependency, message);
    }

    /// Stops waiting for a dependency whose outcome is known. The task fails if it needed a success and did not get it.
    pub(super) fn resolve_dependency(&mut self, dependency_id: TaskId, outcome: DependencyOutcome, approval: Approval) {
        if self.task.state().has_ended() {
            return;
        }
        let found = dependency::parse_stored_dependencies(&self.task.awaited).find(|(id, _)| *id == dependency_id);
        let Some((_, entry)) = found else { return };

        if let Some(failure) = outcome.failure_message(dependency_id)
            && !entry.accepts_any_end
        {
            let message = format!("The job did not run, because its dependency had to succeed, and {failure}.");
            return self.enter_state(LifecycleState::Ended(FinalState::Failed), Reason::DependencyFailed, message);
        }

        let resolved = entry.to_string();
        self.task.awaited.retain(|text| *text != resolved);
        if self.task.reason() == Reason::AwaitingDependency {
            self.enqueue(approval);
        }
    }
}
