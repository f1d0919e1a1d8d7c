//! Wakes subscribers after a commit: this server's subscribers at once, and other servers' subscribers through an
//! outbox, whose signals `ha/notification_relay.rs` sends.
//!
//! A signal only says that something may have changed. A subscriber that is woken reads the store, so a needless signal
//! costs one read and does no harm.

pub(in crate::store) mod change_signal;
pub(in crate::store) mod task_activity;

use tokio::sync::Notify;

use crate::{domain::base::id::TaskId, notify::Notifier};
use change_signal::{ChangeSignal, SignalOutbox};
use task_activity::ActivityTracker;

/// If a commit changes more tasks than this, the other servers get one `AnythingChanged` in place of a signal for each
/// task.
const MAX_TASK_SIGNALS_PER_COMMIT: usize = 1000;

/// The notifiers of one server's store, which streams and control loops subscribe to.
pub struct StoreNotifications {
    /// Wakes the subscribers to `Some(task)` when that task changes, and the subscribers to `None` when any task
    /// changes.
    pub task_changes: Notifier<Option<TaskId>>,
    pub log_appends: Notifier<TaskId>,
    /// Wakes the subscribers to the signals that name no task, such as `DirectoryChanged`.
    pub global_signals: Notifier<ChangeSignal>,
    /// Asks `planner_statistics` to analyze the tables.
    pub analyze_requests: Notify,
    pub activity_tracker: ActivityTracker,
    pub outbox: SignalOutbox,
}

impl StoreNotifications {
    pub fn new(outbox: SignalOutbox) -> Self {
        Self {
            task_changes: Notifier::default(),
            log_appends: Notifier::default(),
            global_signals: Notifier::default(),
            analyze_requests: Notify::default(),
            activity_tracker: ActivityTracker::new(outbox.clone()),
            outbox,
        }
    }

    /// Wakes the subscribers to `signal` on this server, and queues the signal for the other servers.
    pub fn notify_all_servers(&self, signal: ChangeSignal) {
        self.notify_locally(signal);
        self.notify_other_servers(signal);
    }

    /// Wakes the subscribers of `tasks` on every server.
    pub fn notify_tasks_changed(&self, tasks: &[TaskId]) {
        tasks.iter().for_each(|task| self.notify_locally(ChangeSignal::TaskChanged(*task)));
        if tasks.len() > MAX_TASK_SIGNALS_PER_COMMIT {
            self.notify_other_servers(ChangeSignal::AnythingChanged);
        } else {
            tasks.iter().for_each(|task| self.notify_other_servers(ChangeSignal::TaskChanged(*task)));
        }
    }

    /// Queues `signal` for the other servers, and wakes nobody on this server.
    pub fn notify_other_servers(&self, signal: ChangeSignal) {
        if let Some(outbox) = &self.outbox {
            outbox.add(signal);
        }
    }

    /// Wakes the subscribers to `signal` on this server only.
    pub fn notify_locally(&self, signal: ChangeSignal) {
        match signal {
            ChangeSignal::TaskChanged(task) => {
                self.task_changes.notify(&Some(task));
                self.task_changes.notify(&None);
            }
            ChangeSignal::LogAppended(task) => _ = self.log_appends.notify(&task),
            ChangeSignal::TaskUsed(task) => self.activity_tracker.record_remote_use(task),
            ChangeSignal::AnythingChanged => {
                self.task_changes.notify_all();
                self.log_appends.notify_all();
                self.global_signals.notify_all();
            }
            other => _ = self.global_signals.notify(&other),
        }
    }
}
