//! Takes an OpenID Connect provider's groups from users who have stopped presenting tokens that list them.
//! A provider does not tell when it deletes a user, so that silence is the only sign.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::{sleep, timeout};

use super::{Controller, RetryBackoff};
use crate::domain::{Result, base::time, tenancy::audit::AuditEntry};

/// The least time between two passes over all users.
const MIN_SCAN_INTERVAL: Duration = Duration::from_secs(1);

/// Runs until it is dropped.
pub async fn run(control: &Controller) {
    let mut directories = control.store.watch_directory();
    let mut retry = RetryBackoff::default();
    loop {
        match remove_expired_groups(control).await {
            Ok(until_next) => {
                retry = RetryBackoff::default();
                let _ = timeout(until_next, directories.changed()).await;
                sleep(MIN_SCAN_INTERVAL).await;
            }
            Err(error) => sleep(retry.delay_after_failure("take lapsed groups from users", &error)).await,
        }
    }
}

/// Returns how long it is until the next user's groups lapse.
async fn remove_expired_groups(control: &Controller) -> Result<Duration> {
    let lifetime = control.session_lifetime;
    let directory = control.store.watch_directory().borrow().clone();
    let mut until_next = Duration::MAX;
    for user in directory.all_users() {
        match user.provider_groups_expiry(lifetime).map(|end| time::duration_until(end, Timestamp::now())) {
            Some(Duration::ZERO) => {
                let name = user.name.clone();
                let deed = AuditEntry::for_operator("LapseGroups", format!("user {name}"));
                control
                    .store
                    .edit_directory(Some(deed), move |edit| edit.expire_provider_groups(&name, lifetime))
                    .await?;
            }
            left => until_next = until_next.min(left.unwrap_or(Duration::MAX)),
        }
    }
    Ok(until_next)
}
