//! Wakes subscribers after a commit: those on this server at once, and those on other servers through an outbox.
//!
//! A signal only says that something may have changed. Whoever it wakes reads the store, so a needless signal costs one
//! read and does no harm.

use std::sync::Arc;

use tokio::sync::Notify;

use super::task_activity::ActivityTracker;
use crate::{
    domain::base::id::TaskId,
    notify::{Notifier, PendingSet},
};

/// If a commit changes more tasks than this, the other servers get one `AnythingChanged` in place of a signal for each.
const MAX_TASK_SIGNALS_PER_COMMIT: usize = 1000;

/// What subscribers are woken for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ChangeSignal {
    TaskChanged(TaskId),
    LogAppended(TaskId),
    /// Someone is using the task, so it is not idle.
    TaskUsed(TaskId),
    TaskDeleted,
    CommandAdded,
    DependencyResolved,
    DirectoryChanged,
    /// Wakes every subscriber. It stands in for signals that were lost or were too many to send.
    AnythingChanged,
}

/// The signals that wait to be sent to the other servers. `None` on SQLite, which has only one server.
pub type SignalOutbox = Option<Arc<PendingSet<ChangeSignal>>>;

/// All that can be subscribed to in one server's store.
pub struct StoreNotifications {
    /// Notifies `Some(task)` when that task changes, and `None` when any task does.
    pub task_changes: Notifier<Option<TaskId>>,
    pub log_appends: Notifier<TaskId>,
    /// Notifies the signals that name no task.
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

/// The letter that stands for a kind of signal, and the function that builds such a signal.
type SignalEncoding = (char, fn(TaskId) -> ChangeSignal);

impl ChangeSignal {
    const ENCODINGS: [SignalEncoding; 8] = [
        ('t', Self::TaskChanged),
        ('l', Self::LogAppended),
        ('u', Self::TaskUsed),
        ('x', |_| Self::TaskDeleted),
        ('c', |_| Self::CommandAdded),
        ('f', |_| Self::DependencyResolved),
        ('d', |_| Self::DirectoryChanged),
        ('*', |_| Self::AnythingChanged),
    ];

    /// Encodes the signal as one word: a letter and a task's id, which is nil if the signal names no task.
    pub fn encode(self) -> String {
        let task = match self {
            Self::TaskChanged(task) | Self::LogAppended(task) | Self::TaskUsed(task) => task,
            _ => TaskId::default(),
        };
        let letter = Self::ENCODINGS
            .iter()
            .find(|(_, build_signal)| build_signal(task) == self)
            .map_or('*', |(letter, _)| *letter);
        format!("{letter}{}", task.0.simple())
    }

    /// Decodes a word from `encode`. An unknown word may come from a later version, so it reads as `AnythingChanged`.
    pub fn decode(word: &str) -> Self {
        let try_decode =
            |(letter, build_signal): &SignalEncoding| word.strip_prefix(*letter)?.parse().ok().map(build_signal);
        Self::ENCODINGS.iter().find_map(try_decode).unwrap_or(Self::AnythingChanged)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_signal_survives_encoding_and_an_unknown_word_wakes_everyone() {
        for (_, build_signal) in ChangeSignal::ENCODINGS {
            let signal = build_signal(TaskId(uuid::Uuid::from_u128(7)));
            assert_eq!(ChangeSignal::decode(&signal.encode()), signal);
        }
        assert_eq!(["", "t", "?00", "é"].map(ChangeSignal::decode), [ChangeSignal::AnythingChanged; 4]);
    }
}
