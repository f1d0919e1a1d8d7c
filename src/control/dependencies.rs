//! This loop resolves dependencies between jobs. A job's spec can list, in `after`, other jobs to wait for. Once the
//! outcome of such a job is known, the loop applies that outcome to the waiting job.

use tokio::time::sleep;

use super::{Controller, RetryBackoff};

/// Runs until it is dropped.
pub async fn run(control: &Controller) {
    let mut resolved_dependencies = control.store.subscribe_to_resolved_dependencies();
    let mut retry = RetryBackoff::default();
    loop {
        let applied = match control.store.unapplied_dependency_outcomes().await {
            Ok(outcomes) if outcomes.is_empty() => {
                resolved_dependencies.notified().await;
                continue;
            }
            Ok(outcomes) => control.store.apply_dependency_outcomes(&outcomes).await,
            Err(error) => Err(error),
        };
        match applied {
            Ok(()) => retry = RetryBackoff::default(),
            Err(error) => sleep(retry.delay_after_failure("release waiting jobs", &error)).await,
        }
    }
}
