//! Tracks whether anyone is using a task, through any server, so that idle tasks can be stopped.
//!
//! Activity is kept only in memory: a server that was down cannot tell what happened meanwhile, so it starts to count a
//! task's idle time anew.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;

use super::change_signal::{ChangeSignal, SignalOutbox};
use crate::domain::base::id::TaskId;

/// How often the other servers are told that a task is still in use.
const ACTIVITY_BROADCAST_INTERVAL: Duration = Duration::from_millis(500);

/// Hands out one shared `TaskActivity` for each task. A `TaskActivity` lives for as long as someone holds a reference
/// to it.
pub struct ActivityTracker {
    by_task: Mutex<HashMap<TaskId, Weak<TaskActivity>>>,
    outbox: SignalOutbox,
}

/// Records whether one task is in use, or was used recently.
pub struct TaskActivity {
    task: TaskId,
    outbox: SignalOutbox,
    /// Whether the task was used since the last `was_used_since_last_check`.
    has_recent_use: AtomicBool,
    /// Whether the other servers have been told of a use in the current `ACTIVITY_BROADCAST_INTERVAL`.
    is_broadcast: AtomicBool,
    /// The number of `TaskUseGuard`s that exist for the task.
    open_uses: AtomicUsize,
}

/// Keeps a task in use until the guard is dropped, even if no traffic flows.
pub struct TaskUseGuard {
    activity: Arc<TaskActivity>,
}

impl ActivityTracker {
    pub(super) fn new(outbox: SignalOutbox) -> Self {
        Self { by_task: Mutex::default(), outbox }
    }

    /// Returns the task's `TaskActivity`, which is created if nobody holds one.
    pub fn for_task(&self, task: TaskId) -> Arc<TaskActivity> {
        let mut by_task = self.by_task.lock();
        if let Some(activity) = by_task.get(&task).and_then(Weak::upgrade) {
            return activity;
        }

        if by_task.len() == by_task.capacity() {
            by_task.retain(|_, activity| activity.strong_count() > 0);
        }
        let activity = Arc::new(TaskActivity {
            task,
            outbox: self.outbox.clone(),
            has_recent_use: AtomicBool::new(false),
            is_broadcast: AtomicBool::new(false),
            open_uses: AtomicUsize::new(0),
        });
        by_task.insert(task, Arc::downgrade(&activity));
        activity
    }

    /// Records a use that another server has reported, without broadcasting it again.
    pub(super) fn record_remote_use(&self, task: TaskId) {
        self.for_task(task).has_recent_use.store(true, Relaxed);
    }

    /// Tells the other servers, once in each interval, of every task for which a `TaskUseGuard` exists. Never returns.
    pub async fn broadcast_open_uses(&self) {
        loop {
            tokio::time::sleep(ACTIVITY_BROADCAST_INTERVAL).await;
            for activity in Vec::from_iter(self.by_task.lock().values().filter_map(Weak::upgrade)) {
                activity.is_broadcast.store(false, Relaxed);
                if activity.open_uses.load(Relaxed) > 0 {
                    activity.record_use();
                }
            }
        }
    }
}

impl TaskActivity {
    /// Records that the task was just used. The other servers are told at most once in each interval.
    pub fn record_use(&self) {
        self.has_recent_use.store(true, Relaxed);
        if let Some(outbox) = &self.outbox
            && !self.is_broadcast.swap(true, Relaxed)
        {
            outbox.add(ChangeSignal::TaskUsed(self.task));
        }
    }

    /// Marks the task as in use until the returned guard is dropped.
    pub fn begin_use(self: Arc<Self>) -> TaskUseGuard {
        self.open_uses.fetch_add(1, Relaxed);
        TaskUseGuard { activity: self }
    }

    /// Returns whether the task is in use or was used since the last call, and clears the record of past use.
    pub fn was_used_since_last_check(&self) -> bool {
        let open_uses = self.open_uses.load(Relaxed);
        self.has_recent_use.swap(false, Relaxed) || open_uses > 0
    }
}

impl Drop for TaskUseGuard {
    fn drop(&mut self) {
        self.activity.record_use();
        self.activity.open_uses.fetch_sub(1, Relaxed);
    }
}
