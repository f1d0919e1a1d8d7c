//! Wakes async tasks that wait for something to change.
//!
//! A notification carries no data: the subscriber reads the current state when it wakes. Notifications can therefore be
//! merged, and a slow subscriber costs nothing.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

/// Sends notifications by key. A key takes memory only while it has a subscriber.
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
    /// Subscribes to `key`. No later notification is missed, so subscribe first and read the state afterwards.
    pub fn subscribe(&self, key: K) -> Subscription<K> {
        let receiver = self.0.lock().entry(key.clone()).or_default().subscribe();
        Subscription { notifier: self.clone(), key, receiver: Some(receiver) }
    }

    /// Wakes the subscribers of `key`, and returns whether there are any.
    pub fn notify(&self, key: &K) -> bool {
        self.0.lock().get(key).map(|sender| sender.send_replace(())).is_some()
    }

    /// Wakes all subscribers, at a rate of a thousand keys a second, so that their reads do not hold up other work.
    pub async fn notify_all_gradually(&self) {
        let keys = Vec::from_iter(self.0.lock().keys().cloned());
        for batch in keys.chunks(10) {
            for key in batch {
                self.notify(key);
            }
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    }

    pub fn notify_all(&self) {
        self.0.lock().values().for_each(|sender| sender.send_replace(()));
    }
}

/// Receives the notifications for one key.
pub struct Subscription<K: Hash + Eq> {
    notifier: Notifier<K>,
    key: K,
    /// The receiver is `None` only while the subscription is being dropped.
    receiver: Option<watch::Receiver<()>>,
}

impl<K: Hash + Eq> Subscription<K> {
    /// Waits until there has been a notification since the last call. It is safe to cancel.
    pub async fn notified(&mut self) {
        if let Some(receiver) = &mut self.receiver {
            // The sender lives as long as any receiver does.
            let _ = receiver.changed().await;
        }
    }
}

impl<K: Hash + Eq> Drop for Subscription<K> {
    fn drop(&mut self) {
        let mut senders = self.notifier.0.lock();
        self.receiver = None;
        if senders.get(&self.key).is_some_and(watch::Sender::is_closed) {
            senders.remove(&self.key);
        }
    }
}

/// A set of items that wait for one consumer. An item that is added twice is handed over once.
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

    /// Waits until an item is added, and takes all items. The result is empty if the previous call already took the
    /// added item.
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
    fn a_notification_wakes_only_the_subscribers_of_its_key_and_only_once() {
        let notifier = Notifier::default();
        let mut a = notifier.subscribe("a");
        let mut b = notifier.subscribe("b");
        assert!(notifier.notify(&"a") && notifier.notify(&"a"));
        assert_eq!(a.notified().now_or_never(), Some(()));
        assert_eq!(a.notified().now_or_never(), None);
        assert_eq!(b.notified().now_or_never(), None);
    }

    #[test]
    fn a_key_is_forgotten_with_its_last_subscriber() {
        let notifier = Notifier::default();
        let first = notifier.subscribe(1);
        let second = notifier.subscribe(1);
        drop(first);
        assert!(notifier.notify(&1));
        drop(second);
        assert!(!notifier.notify(&1));
    }
}
