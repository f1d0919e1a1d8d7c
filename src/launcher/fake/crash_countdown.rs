//! A `CrashCountdown` lets a test crash the control loops at a chosen step.
//!
//! A step is a commit to the store, or the moment just before or just after a call that changes the fake cluster.

use parking_lot::Mutex;
use tokio::sync::Notify;

/// Counts the steps of the control loops down to a planned crash.
#[derive(Default)]
pub struct CrashCountdown {
    /// How many more steps pass before the crash. It is `None` if no crash is planned.
    steps_left: Mutex<Option<usize>>,
    crash: Notify,
}

impl CrashCountdown {
    /// Plans a crash at the step that follows the next `steps_to_pass` steps.
    pub fn arm(&self, steps_to_pass: usize) {
        *self.steps_left.lock() = Some(steps_to_pass);
    }

    /// Cancels the planned crash. Returns whether the crash was still pending.
    pub fn disarm(&self) -> bool {
        self.steps_left.lock().take().is_some()
    }

    /// Counts one step. If the crash is due, this method wakes `wait_for_crash` and never returns, so that the caller
    /// does nothing more.
    pub async fn count_step(&self) {
        let is_crash_due = {
            let mut steps_left = self.steps_left.lock();
            let is_crash_due = *steps_left == Some(0);
            *steps_left = steps_left.and_then(|steps| steps.checked_sub(1));
            is_crash_due
        };
        if is_crash_due {
            self.crash.notify_one();
            std::future::pending().await
        }
    }

    pub async fn wait_for_crash(&self) {
        self.crash.notified().await;
    }
}
