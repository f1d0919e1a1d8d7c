//! Pauses an unfinished task after the database has been restored from a backup, or adopts an attempt of the task that
//! began after the backup and whose replicas still exist.

use super::{LifecycleState, NextState, TaskTransition};
use crate::proto::{Attempt, Reason, ReplicaState};

const PAUSED_AFTER_RESTORE_MESSAGE: &str = "The database was restored from a backup, and the task may have run since \
    then. Resume it to run it, or kill it.";
const ADOPTED_MESSAGE: &str =
    "This attempt began after the backup from which the database was restored, and was adopted.";

impl TaskTransition<'_> {
    /// Pauses the task with the reason RESTORED, so that work which finished after the backup does not run again.
    pub(super) fn pause_after_restore(&mut self) {
        let state = LifecycleState::from_task(self.task);
        let next = match state {
            // A RESTORED task has been paused already, and a TensorBoard that waits for its job starts only when the
            // job does.
            _ if matches!(self.task.reason(), Reason::Restored | Reason::AwaitingJob) => None,
            // A paused task gets the reason too, because it may have been resumed after the backup.
            LifecycleState::Paused | LifecycleState::Stopping(NextState::Pause) => Some(state),
            _ => state.after_pause(),
        };
        let Some(next) = next else { return };

        self.task.exit_code = None;
        let earlier_pause =
            if next == state { format!(" At the time of the backup: {}", self.task.message) } else { String::new() };
        self.enter_state(next, Reason::Restored, format!("{PAUSED_AFTER_RESTORE_MESSAGE}{earlier_pause}"));
    }

    /// Makes `attempt`, whose replicas exist already, the task's live attempt.
    pub(super) fn adopt_attempt(&mut self, mut attempt: Attempt) {
        for replica in &mut attempt.replicas {
            replica.set_state(ReplicaState::Created);
        }
        // The replicas exist already, so no checkpoint has to be found for them. An empty string means "no checkpoint",
        // while `None` in a later attempt would mean "not known yet".
        attempt.latest_checkpoint = (attempt.number > 1).then(String::new);
        self.task.awaited.clear();
        self.admit(attempt, vec![ADOPTED_MESSAGE.into()]);
    }
}
