//! Applies a user's update of a task's name, labels or limits.

use super::{LifecycleState, NextState, TaskTransition, wrong_state_error};
use crate::{
    domain::{Result, spec::update::SpecUpdate},
    proto::{EventType, Reason},
};

impl TaskTransition<'_> {
    /// Changes the task's spec on behalf of the user `by`. A limit can change only until the task's end is decided.
    pub(super) fn update_spec(&mut self, update: &SpecUpdate, by: &str) -> Result<()> {
        let is_end_decided = matches!(
            LifecycleState::from_task(self.task),
            LifecycleState::Ended(_) | LifecycleState::Stopping(NextState::End(_))
        );
        if is_end_decided && update.changes_limits() {
            return Err(wrong_state_error(self.task, "only its name and labels can change now"));
        }
        let Some(spec) = self.task.spec.as_ref().filter(|_| self.task.reason() != Reason::Unreadable) else {
            return Err(wrong_state_error(self.task, "its stored record is damaged, so it cannot change"));
        };

        let updated = update.applied_to(spec)?;
        if updated != **spec {
            self.task.name = updated.name().to_owned();
            self.task.spec = Some(updated.into());
            self.emit_event(EventType::Updated, Reason::Unspecified, format!("{by} set {}.", update.describe()));
        }
        Ok(())
    }
}
