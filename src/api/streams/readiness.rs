//! WatchReadiness.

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

pub fn watch_readiness(api: Arc<Api>, permit: Permit<TaskId>) -> impl Stream<Item = Result<WatchReadinessResponse>> {
    async_stream::try_stream! {
        let (mut bell, mut pulse) = (api.store.subscribe_to_task(&permit), HeartbeatTimer::new(api.heartbeat_interval));
        let (mut told, mut heartbeat_due) = (None, false);
        loop {
            let task = api.store.get_task(&permit).await?;
            let (ready, state, reason, message) = (task.ready, task.state, task.reason, task.message.clone());
            let status = WatchReadinessResponse { ready, state, reason, message, heartbeat: false };
            if told.as_ref() != Some(&status) {
                yield told.insert(status).clone();
                pulse.reset();
            } else if heartbeat_due {
                yield WatchReadinessResponse { heartbeat: true, ..status };
            }
            if ready {
                break;
            }
            if let LifecycleState::Ended(_) | LifecycleState::Stopping(NextState::End(_)) = LifecycleState::from_task(&task) {
                Err(wrong_state_error(&task, &format!("it will not be ready: {}", task.message)))?;
            }
            heartbeat_due = pulse.wait_or_heartbeat(bell.notified()).await;
        }
    }
}
