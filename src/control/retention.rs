//! This loop removes ended tasks, their events, their logs and audit records once they are older than the configuration
//! allows.

use std::time::Duration;

use serde::Deserialize;
use tokio::time::sleep;

use super::Controller;
use crate::{
    clock,
    domain::{Result, base::yaml},
};

/// The longest time between two checks for what has expired.
const MAX_EXPIRY_INTERVAL: Duration = Duration::from_secs(60);

/// The `retention` section of the configuration. Each period counts from a task's end. A period of `None` keeps
/// the records for ever.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RetentionSettings {
    /// How long ended tasks are kept.
    #[serde(deserialize_with = "yaml::some_duration")]
    tasks: Option<Duration>,
    /// How long events are kept. The default is the period for tasks.
    #[serde(deserialize_with = "yaml::some_duration")]
    events: Option<Duration>,
    /// How long the logs of ended tasks are kept.
    #[serde(deserialize_with = "yaml::some_duration")]
    logs: Option<Duration>,
    /// How long an audit record is kept, counted from when it was written.
    #[serde(deserialize_with = "yaml::some_duration")]
    audit: Option<Duration>,
    /// How long uploaded code is kept after the last task that uses it has ended, so that the task can be rerun.
    #[serde(deserialize_with = "yaml::duration")]
    pub(super) code: Duration,
}

impl Default for RetentionSettings {
    fn default() -> Self {
        Self { tasks: None, events: None, logs: None, audit: None, code: Duration::from_secs(30 * 24 * 3600) }
    }
}

/// Runs until it is dropped, or returns at once if everything is kept for ever.
pub async fn run(control: &Controller) {
    let RetentionSettings { tasks, events, logs, audit, .. } = control.retention;
    let Some(shortest) = [tasks, events, logs, audit].into_iter().flatten().min() else { return };
    loop {
        let has_more = remove_expired_batch(control)
            .await
            .inspect_err(|error| tracing::warn!(%error, "cannot remove expired records"));
        if has_more != Ok(true) {
            sleep(MAX_EXPIRY_INTERVAL.min(shortest / 4)).await;
        }
    }
}

/// Removes one batch each of expired tasks, logs, events and audit records. Returns whether more may be left.
async fn remove_expired_batch(Controller { store, retention, .. }: &Controller) -> Result<bool> {
    let cutoff_for = |period: Option<Duration>| clock::now().checked_sub(period?).ok();
    let mut has_more = false;
    if let Some(cutoff) = cutoff_for(retention.tasks) {
        has_more |= store.expire_tasks(cutoff).await?;
    }
    if let Some(cutoff) = cutoff_for(retention.logs) {
        has_more |= store.expire_logs(cutoff).await?;
    }
    if let Some(cutoff) = cutoff_for(retention.events.or(retention.tasks)) {
        has_more |= store.expire_events(cutoff).await?;
    }
    if let Some(cutoff) = cutoff_for(retention.audit) {
        has_more |= store.expire_audit_records(cutoff).await?;
    }
    Ok(has_more)
}
