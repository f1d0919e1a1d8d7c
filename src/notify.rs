//! Wake-ups by key. A bell carries no data: whoever it wakes reads the current state, so rings merge
//! and a slow listener costs nothing.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

/// One bell per key, kept only while someone listens to it.
pub struct Notifier<K>(Arc<Mutex<HashMap<K, watch::Sender<()>>>>);

impl<K> Default for Notifier<K> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K> Clone for Notifier<K> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K: Hash + Eq + Clone> Notifier<K> {
    /// Listen before reading the state: a ring from now on is never missed.
    pub fn subscribe(&self, key: K) -> Subscription<K> {
        let receiver = self.0.lock().entry(key.clone()).or_default().subscribe();
        Subscription { notifier: self.clone(), key, receiver: Some(receiver) }
    }

    /// Returns whether anyone listens.
    pub fn notify(&self, key: &K) -> bool {
        self.0.lock().get(key).map(|bell| bell.send_replace(())).is_some()
    }

    /// As `ring_all`, a thousand in a second, so that what they then read holds up nobody.
    pub async fn notify_all_gradually(&self) {
        let keys = Vec::from_iter(self.0.lock().keys().cloned());
        for keys in keys.chunks(10) {
            keys.iter().for_each(|key| _ = self.notify(key));
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    }

    pub fn notify_all(&self) {
        self.0.lock().values().for_each(|bell| bell.send_replace(()));
    }
}

pub struct Subscription<K: Hash + Eq> {
    notifier: Notifier<K>,
    key: K,
    /// `None` only while dropping.
    receiver: Option<watch::Receiver<()>>,
}

impl<K: Hash + Eq> Subscription<K> {
    /// Waits for a ring since the last call. Safe to cancel.
    pub async fn notified(&mut self) {
        if let Some(receiver) = &mut self.receiver {
            // The sender lives as long as any receiver does.
            let _ = receiver.changed().await;
        }
    }
}

impl<K: Hash + Eq> Drop for Subscription<K> {
    fn drop(&mut self) {
        let mut bells = self.notifier.0.lock();
        self.receiver = None;
        if bells.get(&self.key).is_some_and(watch::Sender::is_closed) {
            bells.remove(&self.key);
        }
    }
}

/// Things that need a look, for one consumer. A thing added twice is there once.
pub struct PendingSet<T> {
    items: Mutex<HashSet<T>>,
    item_added: Notify,
}

impl<T> Default for PendingSet<T> {
    fn default() -> Self {
        Self { items: Mutex::default(), item_added: Notify::new() }
    }
}

impl<T: Hash + Eq> PendingSet<T> {
    pub fn add(&self, item: T) {
        self.items.lock().insert(item);
        self.item_added.notify_one();
    }

    pub async fn wait_and_take(&self) -> HashSet<T> {
        self.item_added.notified().await;
        std::mem::take(&mut self.items.lock())
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_ring_wakes_only_its_own_listeners_and_only_once() {
        let bells = Notifier::default();
        let (mut a, mut b) = (bells.subscribe("a"), bells.subscribe("b"));
        assert!(bells.notify(&"a") && bells.notify(&"a"));
        assert_eq!(a.notified().now_or_never(), Some(()));
        assert_eq!(a.notified().now_or_never(), None);
        assert_eq!(b.notified().now_or_never(), None);
    }

    #[test]
    fn a_bell_is_forgotten_with_its_last_listener() {
        let bells = Notifier::default();
        let (first, second) = (bells.subscribe(1), bells.subscribe(1));
        drop(first);
        assert!(bells.notify(&1));
        drop(second);
        assert!(!bells.notify(&1));
    }
}
