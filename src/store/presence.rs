//! Whether anyone uses a task, through any server. It is kept in memory, since a server that was down cannot tell, and
//! starts counting anew.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use super::feed::{Outbox, Signal};
use crate::{bell::lock, domain::id::TaskId};

/// How often the other servers hear of use that goes on.
const TELL_EVERY: Duration = Duration::from_millis(500);

pub struct Presences {
    known: Mutex<HashMap<TaskId, Weak<Presence>>>,
    outbox: Outbox,
}

pub struct Presence {
    task: TaskId,
    outbox: Outbox,
    touched: AtomicBool,
    /// The other servers have heard of it lately.
    told: AtomicBool,
    stays: AtomicUsize,
}

/// Use that lasts until it is dropped, however silent.
pub struct Stay(Arc<Presence>);

impl Presences {
    pub(super) fn new(outbox: Outbox) -> Self {
        Self { known: Mutex::default(), outbox }
    }

    pub fn of(&self, task: TaskId) -> Arc<Presence> {
        let mut known = lock(&self.known);
        if let Some(presence) = known.get(&task).and_then(Weak::upgrade) {
            return presence;
        }
        if known.len() == known.capacity() {
            known.retain(|_, presence| presence.strong_count() > 0);
        }
        let (touched, told, stays) = Default::default();
        let presence = Arc::new(Presence { task, outbox: self.outbox.clone(), touched, told, stays });
        known.insert(task, Arc::downgrade(&presence));
        presence
    }

    pub(super) fn used_elsewhere(&self, task: TaskId) {
        self.of(task).touched.store(true, Relaxed);
    }

    /// Never returns.
    pub(super) async fn tell_of_stays(&self) {
        loop {
            tokio::time::sleep(TELL_EVERY).await;
            for presence in Vec::from_iter(lock(&self.known).values().filter_map(Weak::upgrade)) {
                presence.told.store(false, Relaxed);
                if presence.stays.load(Relaxed) > 0 {
                    presence.touch();
                }
            }
        }
    }
}

impl Presence {
    pub fn touch(&self) {
        self.touched.store(true, Relaxed);
        if let Some(outbox) = self.outbox.as_ref().filter(|_| !self.told.swap(true, Relaxed)) {
            outbox.add(Signal::Used(self.task));
        }
    }

    pub fn stay(self: Arc<Self>) -> Stay {
        self.stays.fetch_add(1, Relaxed);
        Stay(self)
    }

    /// Since the last call.
    pub fn was_used(&self) -> bool {
        let stays = self.stays.load(Relaxed);
        self.touched.swap(false, Relaxed) || stays > 0
    }
}

impl Drop for Stay {
    fn drop(&mut self) {
        self.0.touch();
        self.0.stays.fetch_sub(1, Relaxed);
    }
}
