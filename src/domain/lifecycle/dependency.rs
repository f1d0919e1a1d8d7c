//! A job that waits for others.

use super::{Approval, FinalState, LifecycleState, TaskTransition};
use crate::{
    domain::{
        base::id::TaskId,
        spec::{dependency, dependency::DependencyOutcome},
    },
    proto::Reason,
};

impl TaskTransition<'_> {
    pub(super) fn wait_for_dependencies(&mut self) {
        let awaited = dependency::parse_stored_dependencies(&self.task.awaited).take(3);
        let mut what = Vec::from_iter(
            awaited.map(|(id, it)| format!("{id} to {}", if it.accepts_any_end { "end" } else { "succeed" })),
        );
        what.extend(self.task.awaited.len().checked_sub(4).map(|more| format!("{} more", more + 1)));
        self.enter_state(
            LifecycleState::Queued,
            Reason::AwaitingDependency,
            format!("Waiting for {}.", what.join(", and for ")),
        );
    }

    pub(super) fn resolve_dependency(&mut self, other: TaskId, fate: DependencyOutcome, approval: Approval) {
        let entry = dependency::parse_stored_dependencies(&self.task.awaited).find(|(id, _)| *id == other);
        let Some((_, entry)) = entry.filter(|_| !self.task.state().has_ended()) else { return };
        if let Some(why) = fate.failure_message(other).filter(|_| !entry.accepts_any_end) {
            let message = format!("It did not run, since it waited for a success and {why}.");
            return self.enter_state(LifecycleState::Ended(FinalState::Failed), Reason::DependencyFailed, message);
        }
        let entry = entry.to_string();
        self.task.awaited.retain(|text| *text != entry);
        if self.task.reason() == Reason::AwaitingDependency {
            self.enqueue(approval);
        }
    }
}
