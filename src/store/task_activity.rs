//! Whether anyone uses a task, through any server. It is kept in memory, since a server that was down cannot tell, and
//! starts counting anew.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;

use super::notifications::{ChangeSignal, SignalOutbox};
use crate::domain::base::id::TaskId;

/// How often the other servers hear of use that goes on.
const ACTIVITY_BROADCAST_INTERVAL: Duration = Duration::from_millis(500);

pub struct ActivityTracker {
    by_task: Mutex<HashMap<TaskId, Weak<TaskActivity>>>,
    outbox: SignalOutbox,
}

pub struct TaskActivity {
    task: TaskId,
    outbox: SignalOutbox,
    has_recent_use: AtomicBool,
    /// The other servers have heard of it lately.
    is_broadcast: AtomicBool,
    open_uses: AtomicUsize,
}

/// Use that lasts until it is dropped, however silent.
pub struct TaskUseGuard(Arc<TaskActivity>);

impl ActivityTracker {
    pub(super) fn new(outbox: SignalOutbox) -> Self {
        Self { by_task: Mutex::default(), outbox }
    }

    pub fn for_task(&self, task: TaskId) -> Arc<TaskActivity> {
        let mut known = self.by_task.lock();
        if let Some(presence) = known.get(&task).and_then(Weak::upgrade) {
            return presence;
        }
        if known.len() == known.capacity() {
            known.retain(|_, presence| presence.strong_count() > 0);
        }
        let (touched, told, stays) = Default::default();
        let presence = Arc::new(TaskActivity {
            task,
            outbox: self.outbox.clone(),
            has_recent_use: touched,
            is_broadcast: told,
            open_uses: stays,
        });
        known.insert(task, Arc::downgrade(&presence));
        presence
    }

    pub(super) fn record_remote_use(&self, task: TaskId) {
        self.for_task(task).has_recent_use.store(true, Relaxed);
    }

    /// Never returns.
    pub(super) async fn broadcast_open_uses(&self) {
        loop {
            tokio::time::sleep(ACTIVITY_BROADCAST_INTERVAL).await;
            for presence in Vec::from_iter(self.by_task.lock().values().filter_map(Weak::upgrade)) {
                presence.is_broadcast.store(false, Relaxed);
                if presence.open_uses.load(Relaxed) > 0 {
                    presence.record_use();
                }
            }
        }
    }
}

impl TaskActivity {
    pub fn record_use(&self) {
        self.has_recent_use.store(true, Relaxed);
        if let Some(outbox) = self.outbox.as_ref().filter(|_| !self.is_broadcast.swap(true, Relaxed)) {
            outbox.add(ChangeSignal::TaskUsed(self.task));
        }
    }

    pub fn begin_use(self: Arc<Self>) -> TaskUseGuard {
        self.open_uses.fetch_add(1, Relaxed);
        TaskUseGuard(self)
    }

    /// Since the last call.
    pub fn was_used_since_last_check(&self) -> bool {
        let stays = self.open_uses.load(Relaxed);
        self.has_recent_use.swap(false, Relaxed) || stays > 0
    }
}

impl Drop for TaskUseGuard {
    fn drop(&mut self) {
        self.0.record_use();
        self.0.open_uses.fetch_sub(1, Relaxed);
    }
}
