//! What happens to an unfinished task after the database has been restored from a backup.

use super::{LifecycleState, NextState, TaskTransition};
use crate::proto::{Attempt, Reason, ReplicaState};

const PAUSED_AFTER_RESTORE_MESSAGE: &str = "The database was restored from a backup, and the task may have run since then. \
                    Resume it to run it, or kill it.";
const ADOPTED_MESSAGE: &str =
    "This attempt began after the backup from which the database was restored, and was adopted.";

impl TaskTransition<'_> {
    pub(super) fn pause_after_restore(&mut self) {
        let state = LifecycleState::from_task(self.task);
        let next = match state {
            // A job's own TensorBoard starts only with its job.
            _ if matches!(self.task.reason(), Reason::Restored | Reason::AwaitingJob) => None,
            // It may have been resumed since.
            LifecycleState::Paused | LifecycleState::Stopping(NextState::Pause) => Some(state),
            _ => state.after_pause(),
        };
        if let Some(next) = next {
            self.task.exit_code = None;
            let earlier_pause = if next == state {
                format!(" At the time of the backup: {}", self.task.message)
            } else {
                String::new()
            };
            self.enter_state(next, Reason::Restored, format!("{PAUSED_AFTER_RESTORE_MESSAGE}{earlier_pause}"));
        }
    }

    /// Makes `attempt`, whose replicas exist already, the live one.
    pub(super) fn adopt_attempt(&mut self, mut attempt: Attempt) {
        attempt.replicas.iter_mut().for_each(|replica| replica.set_state(ReplicaState::Created));
        // Nothing is launched, so no checkpoint has to be found.
        attempt.latest_checkpoint = (attempt.number > 1).then(String::new);
        self.task.awaited.clear();
        self.admit(attempt, vec![ADOPTED_MESSAGE.into()]);
    }
}
