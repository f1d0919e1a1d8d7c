//! This loop removes an OpenID Connect provider's groups from a user who has stopped presenting tokens that list those
//! groups.
//!
//! A provider does not announce that it has deleted a user, so the absence of new tokens is the only sign.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::{Controller, RetryBackoff};
use crate::{
    clock,
    domain::{Result, base::time, tenancy::audit::AuditEntry},
};

/// The least time between two passes over all users.
const MIN_SCAN_INTERVAL: Duration = Duration::from_secs(1);

/// Runs until it is dropped.
pub async fn run(control: &Controller) {
    let mut directory_changes = control.store.watch_directory();
    let mut retry = RetryBackoff::default();
    loop {
        match remove_expired_groups(control).await {
            Ok(until_next_expiry) => {
                retry = RetryBackoff::default();
                let _ = timeout(until_next_expiry, directory_changes.changed()).await;
                sleep(MIN_SCAN_INTERVAL).await;
            }
            Err(error) => sleep(retry.delay_after_failure("remove expired group memberships", &error)).await,
        }
    }
}

/// Removes the groups that have expired, and returns how long it is until the next user's groups expire.
async fn remove_expired_groups(control: &Controller) -> Result<Duration> {
    let lifetime = control.session_lifetime;
    let directory = control.store.watch_directory().borrow().clone();
    let mut until_next_expiry = Duration::MAX;
    for user in directory.all_users() {
        let Some(expiry) = user.provider_groups_expiry(lifetime) else { continue };
        let time_left = time::duration_until(expiry, clock::now());
        if time_left.is_zero() {
            let name = user.name.clone();
            let audit_entry = AuditEntry::for_operator("LapseGroups", format!("user {name}"));
            control
                .store
                .edit_directory(Some(audit_entry), move |edit| edit.expire_provider_groups(&name, lifetime))
                .await?;
        } else {
            until_next_expiry = until_next_expiry.min(time_left);
        }
    }
    Ok(until_next_expiry)
}
