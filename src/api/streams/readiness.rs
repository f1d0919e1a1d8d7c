//! Implements WatchReadiness, which reports a task's progress until the task is ready.

use std::sync::Arc;

use futures::Stream;

use super::HeartbeatTimer;
use crate::{
    api::Api,
    domain::{
        Result,
        base::id::TaskId,
        lifecycle::{LifecycleState, NextState, wrong_state_error},
        tenancy::access::Permit,
    },
    proto::WatchReadinessResponse,
};

/// Yields the task's status whenever it changes. The stream ends when the task is ready, and fails if the task has
/// ended or is stopping for good.
pub fn watch_readiness(api: Arc<Api>, permit: Permit<TaskId>) -> impl Stream<Item = Result<WatchReadinessResponse>> {
    async_stream::try_stream! {
        let mut task_changes = api.store.subscribe_to_task(&permit);
        let mut heartbeat_timer = HeartbeatTimer::new(api.heartbeat_interval);
        let mut last_sent = None;
        let mut heartbeat_due = false;
        loop {
            let task = api.store.get_task(&permit).await?;
            let status = WatchReadinessResponse {
                ready: task.ready,
                state: task.state,
                reason: task.reason,
                message: task.message.clone(),
                heartbeat: false,
            };
            if last_sent.as_ref() != Some(&status) {
                yield last_sent.insert(status).clone();
                heartbeat_timer.reset();
            } else if heartbeat_due {
                yield WatchReadinessResponse { heartbeat: true, ..status };
            }

            if task.ready {
                break;
            }
            let state = LifecycleState::from_task(&task);
            if let LifecycleState::Ended(_) | LifecycleState::Stopping(NextState::End(_)) = state {
                Err(wrong_state_error(&task, &format!("it will not be ready: {}", task.message)))?;
            }
            heartbeat_due = heartbeat_timer.wait_or_heartbeat(task_changes.notified()).await;
        }
    }
}
