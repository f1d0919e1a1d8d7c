//! Wake-ups after commits: for this server's listeners at once, and through an outbox for the other servers'.

use std::sync::Arc;

use tokio::sync::Notify;

use super::task_activity::ActivityTracker;
use crate::{
    domain::base::id::TaskId,
    notify::{Notifier, PendingSet},
};

/// Of a commit that changes more tasks, the other servers hear only that anything may have changed.
const MAX_TASK_SIGNALS_PER_COMMIT: usize = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ChangeSignal {
    TaskChanged(TaskId),
    LogAppended(TaskId),
    TaskUsed(TaskId),
    TaskDeleted,
    CommandAdded,
    DependencyResolved,
    DirectoryChanged,
    AnythingChanged,
}

/// `None` on SQLite, which has only one server.
pub type SignalOutbox = Option<Arc<PendingSet<ChangeSignal>>>;

pub struct StoreNotifications {
    /// Rings for a task when it changes, and for `None` when any does.
    pub task_changes: Notifier<Option<TaskId>>,
    pub log_appends: Notifier<TaskId>,
    /// For the signals that name no task.
    pub global_signals: Notifier<ChangeSignal>,
    /// For `statistics`.
    pub analyze_requests: Notify,
    pub activity_tracker: ActivityTracker,
    pub outbox: SignalOutbox,
}

impl StoreNotifications {
    pub fn new(outbox: SignalOutbox) -> Self {
        let (changes, logs, others, growth) = Default::default();
        Self {
            task_changes: changes,
            log_appends: logs,
            global_signals: others,
            analyze_requests: growth,
            activity_tracker: ActivityTracker::new(outbox.clone()),
            outbox,
        }
    }

    pub fn notify_all_servers(&self, signal: ChangeSignal) {
        self.notify_locally(signal);
        self.notify_other_servers(signal);
    }

    pub fn notify_tasks_changed(&self, tasks: &[TaskId]) {
        tasks.iter().for_each(|task| self.notify_locally(ChangeSignal::TaskChanged(*task)));
        if tasks.len() > MAX_TASK_SIGNALS_PER_COMMIT {
            self.notify_other_servers(ChangeSignal::AnythingChanged);
        } else {
            tasks.iter().for_each(|task| self.notify_other_servers(ChangeSignal::TaskChanged(*task)));
        }
    }

    /// Only to the other servers.
    pub fn notify_other_servers(&self, signal: ChangeSignal) {
        self.outbox.iter().for_each(|outbox| outbox.add(signal));
    }

    /// Only here.
    pub fn notify_locally(&self, signal: ChangeSignal) {
        match signal {
            ChangeSignal::TaskChanged(task) => {
                [Some(task), None].iter().for_each(|key| _ = self.task_changes.notify(key))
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

    /// A letter and a task's id.
    pub fn encode(self) -> String {
        let task = if let Self::TaskChanged(task) | Self::LogAppended(task) | Self::TaskUsed(task) = self {
            task
        } else {
            TaskId::default()
        };
        let letter = Self::ENCODINGS.iter().find(|(_, make)| make(task) == self).map_or('*', |(letter, _)| *letter);
        format!("{letter}{}", task.0.simple())
    }

    /// A word of a later version may mean anything.
    pub fn decode(word: &str) -> Self {
        let read = |(letter, make): &SignalEncoding| word.strip_prefix(*letter)?.parse().ok().map(make);
        Self::ENCODINGS.iter().find_map(read).unwrap_or(Self::AnythingChanged)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_signal_survives_its_word() {
        for (_, make) in ChangeSignal::ENCODINGS {
            let signal = make(TaskId(uuid::Uuid::from_u128(7)));
            assert_eq!(ChangeSignal::decode(&signal.encode()), signal);
        }
        assert_eq!(["", "t", "?00", "é"].map(ChangeSignal::decode), [ChangeSignal::AnythingChanged; 4]);
    }
}
