//! Whether anyone uses a task. It is kept in memory, since a server that was down cannot tell, and starts counting anew.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use crate::{bell::lock, domain::id::TaskId};

#[derive(Default)]
pub struct Presences(Mutex<HashMap<TaskId, Weak<Presence>>>);

#[derive(Default)]
pub struct Presence {
    touched: AtomicBool,
    stays: AtomicUsize,
}

/// Use that lasts until it is dropped, however silent.
pub struct Stay(Arc<Presence>);

impl Presences {
    pub fn of(&self, task: TaskId) -> Arc<Presence> {
        let mut known = lock(&self.0);
        if let Some(presence) = known.get(&task).and_then(Weak::upgrade) {
            return presence;
        }
        if known.len() == known.capacity() {
            known.retain(|_, presence| presence.strong_count() > 0);
        }
        let presence = Arc::default();
        known.insert(task, Arc::downgrade(&presence));
        presence
    }
}

impl Presence {
    pub fn touch(&self) {
        self.touched.store(true, Relaxed);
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
