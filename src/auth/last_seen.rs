//! Notes that a user has made a call, without a write for every call.

use std::time::{Duration, Instant};

use super::AccessControl;

/// The least time between two writes of one user's time by one server.
const WRITE_INTERVAL: Duration = Duration::from_secs(5 * 60);

impl AccessControl {
    /// Stores the present time as when `user` was last seen, unless this server did so recently. The call does not wait
    /// for the write.
    pub fn note_user_seen(&self, user: &str) {
        let mut written_at = self.last_seen_writes.lock();
        if written_at.get(user).is_some_and(|time| time.elapsed() < WRITE_INTERVAL) {
            return;
        }
        written_at.insert(user.to_owned(), Instant::now());

        let store = self.store.clone();
        let user = user.to_owned();
        tokio::spawn(async move {
            if let Err(error) = store.record_user_seen(user).await {
                tracing::debug!(%error, "cannot store when a user was last seen");
            }
        });
    }
}
