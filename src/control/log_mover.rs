//! This loop moves the logs of ended attempts to the bucket for logs, and deletes what has expired from that bucket.

use tokio::time::sleep;

use super::Controller;

/// Runs until it is dropped, or returns at once if no bucket is configured.
pub async fn run(Controller { store, .. }: &Controller) {
    let Some(bucket) = store.log_bucket() else { return };
    loop {
        // Deleting comes first, and its failure skips the moves. Otherwise each failed move would add another object
        // to delete.
        let pass = async {
            store.delete_unused_log_objects(bucket).await?;
            store.move_ended_logs(bucket).await
        };
        if let Err(error) = pass.await {
            tracing::warn!(%error, "cannot move logs to the bucket, or delete old logs there; trying again later");
        }
        sleep(bucket.interval).await;
    }
}
