//! Takes an OpenID Connect provider's groups from users who have stopped presenting tokens that list them.
//! A provider does not tell when it deletes a user, so that silence is the only sign.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::{sleep, timeout};

use super::{Control, Retry};
use crate::domain::{Result, audit::Deed, time};

/// The least time between two passes over all users.
const PASS_INTERVAL: Duration = Duration::from_secs(1);

/// Runs until it is dropped.
pub async fn run(control: &Control) {
    let mut directories = control.store.watch_directory();
    let mut retry = Retry::default();
    loop {
        match lapse_due_groups(control).await {
            Ok(until_next) => {
                retry = Retry::default();
                let _ = timeout(until_next, directories.changed()).await;
                sleep(PASS_INTERVAL).await;
            }
            Err(error) => sleep(retry.after("take lapsed groups from users", &error)).await,
        }
    }
}

/// Returns how long it is until the next user's groups lapse.
async fn lapse_due_groups(control: &Control) -> Result<Duration> {
    let lifetime = control.session_lifetime;
    let directory = control.store.watch_directory().borrow().clone();
    let mut until_next = Duration::MAX;
    for user in directory.all_users() {
        match user.groups_lapse_time(lifetime).map(|end| time::until(end, Timestamp::now())) {
            Some(Duration::ZERO) => {
                let name = user.name.clone();
                let deed = Deed::of_operator("LapseGroups", format!("user {name}"));
                control.store.edit(Some(deed), move |edit| edit.lapse_groups(&name, lifetime)).await?;
            }
            left => until_next = until_next.min(left.unwrap_or(Duration::MAX)),
        }
    }
    Ok(until_next)
}
