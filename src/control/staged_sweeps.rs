//! This loop creates the rest of a large sweep's jobs, if the server that stored the sweep did not get to them all.

use std::time::Duration;

use tokio::time::sleep;

use super::{Controller, RetryBackoff};

/// How long the server that has stored a sweep is given to create the sweep's jobs itself.
const CREATION_GRACE_PERIOD: Duration = Duration::from_secs(5);

/// Runs until it is dropped.
pub async fn run(control: &Controller) {
    let mut staged_sweeps = control.store.subscribe_to_staged_sweeps();
    loop {
        let mut retry = RetryBackoff::default();
        while let Err(error) = control.store.create_all_staged_jobs().await {
            sleep(retry.delay_after_failure("create the rest of a sweep's jobs", &error)).await;
        }
        staged_sweeps.notified().await;
        sleep(CREATION_GRACE_PERIOD).await;
    }
}
