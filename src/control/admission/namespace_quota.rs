//! This loop holds back a task that its namespace's ResourceQuota has refused, until a dry run shows that the task
//! would fit.
//!
//! A ResourceQuota may stay full for weeks, and a real try every minute would add an attempt and its events each time.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use crate::{
    clock,
    control::Controller,
    domain::{
        Result,
        base::{id::TaskId, time, time::backoff},
        lifecycle::{Cause, TaskChange},
    },
    launcher::LaunchError,
    plan,
    proto::{Assignment, Reason, TaskState},
};

const INITIAL_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);

/// Repeats the dry run with a growing delay. Runs until it is dropped, which happens once the task no longer waits for
/// the quota.
pub async fn wait_for_namespace_quota(control: Arc<Controller>, id: TaskId) {
    for checks in 1..=u32::MAX {
        if let Err(error) = requeue_if_quota_allows(&control, id).await {
            tracing::debug!(task = %id, %error, "cannot check a namespace's quota");
        }
        sleep(backoff(INITIAL_BACKOFF, MAX_BACKOFF, checks)).await;
    }
}

/// Returns the task to the scheduler, unless a dry run shows that the ResourceQuota would still refuse the task's pods.
async fn requeue_if_quota_allows(control: &Controller, id: TaskId) -> Result<()> {
    let task = control.store.get_task(id).await?;
    if task.state() != TaskState::Queued || !task.reason().waits_for_namespace_quota() {
        return Ok(());
    }

    // The ResourceQuota counts the pods of the last attempt for a moment after they are gone.
    let retry_time = time::from_proto(task.retry_time);
    sleep(retry_time.map_or(Duration::ZERO, |retry_time| time::duration_until(retry_time, clock::now()))).await;

    let dry_run = match plan::plan_next_attempt(&task, &control.store.directory().await?, &Assignment::default()) {
        Ok(plan) => control.launcher.dry_run(&plan).await,
        Err(_) => Ok(()),
    };
    let new_cause = match dry_run {
        Err(LaunchError::Permanent(cause)) if cause.reason == Reason::ExceedsCapacity => {
            Some(Cause::new(Reason::ExceedsNamespaceQuota, format!("Its pod {}.", cause.message)))
        }
        // The ResourceQuota is still full.
        Err(LaunchError::Permanent(cause)) if cause.reason == task.reason() => return Ok(()),
        // Any other problem comes to light once the scheduler has the task again.
        _ => None,
    };
    if new_cause.as_ref().is_some_and(|cause| cause.message == task.message) {
        return Ok(());
    }
    control.store.apply_change(id, TaskChange::SetWaitReason(new_cause)).await.map(drop)
}
