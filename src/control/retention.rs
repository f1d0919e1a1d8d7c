//! Has the store forget ended tasks, events and logs once they are as old as the configuration says.

use std::time::Duration;

use jiff::Timestamp;
use serde::Deserialize;
use tokio::time::sleep;

use super::Controller;
use crate::domain::{Result, base::yaml};

const MAX_EXPIRY_INTERVAL: Duration = Duration::from_secs(60);

/// The `retention` section of the configuration. All but `code` count from a task's end, and `None` is for ever.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RetentionSettings {
    #[serde(deserialize_with = "yaml::some_duration")]
    tasks: Option<Duration>,
    /// By default as for tasks.
    #[serde(deserialize_with = "yaml::some_duration")]
    events: Option<Duration>,
    #[serde(deserialize_with = "yaml::some_duration")]
    logs: Option<Duration>,
    /// For an upload that no task uses.
    #[serde(deserialize_with = "yaml::duration")]
    pub(super) code: Duration,
}

impl Default for RetentionSettings {
    fn default() -> Self {
        Self { tasks: None, events: None, logs: None, code: Duration::from_secs(24 * 3600) }
    }
}

pub async fn run(control: &Controller) {
    let RetentionSettings { tasks, events, logs, .. } = control.retention;
    let Some(shortest) = [tasks, events, logs].into_iter().flatten().min() else { return };
    loop {
        let has_more = remove_expired_batch(control)
            .await
            .inspect_err(|error| tracing::warn!(%error, "cannot remove what has expired"));
        if has_more != Ok(true) {
            sleep(MAX_EXPIRY_INTERVAL.min(shortest / 4)).await;
        }
    }
}

async fn remove_expired_batch(Controller { store, retention, .. }: &Controller) -> Result<bool> {
    let (horizon, mut has_more) = (|age: Option<Duration>| Timestamp::now().checked_sub(age?).ok(), false);
    if let Some(horizon) = horizon(retention.tasks) {
        has_more |= store.expire_tasks(horizon).await?;
    }
    if let Some(horizon) = horizon(retention.logs) {
        has_more |= store.expire_logs(horizon).await?;
    }
    if let Some(horizon) = horizon(retention.events.or(retention.tasks)) {
        has_more |= store.expire_events(horizon).await?;
    }
    Ok(has_more)
}
