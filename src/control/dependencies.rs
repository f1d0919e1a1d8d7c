//! Tells waiting jobs what has become of those in their `after`.

use tokio::time::sleep;

use super::{Controller, RetryBackoff};

pub async fn run(control: &Controller) {
    let (mut fates, mut retry) = (control.store.subscribe_to_resolved_dependencies(), RetryBackoff::default());
    loop {
        let told = match control.store.unapplied_dependency_outcomes().await {
            Ok(untold) if untold.is_empty() => {
                fates.notified().await;
                continue;
            }
            Ok(untold) => control.store.apply_dependency_outcomes(&untold).await,
            Err(error) => Err(error),
        };
        match told {
            Ok(()) => retry = RetryBackoff::default(),
            Err(error) => sleep(retry.delay_after_failure("release waiting jobs", &error)).await,
        }
    }
}
