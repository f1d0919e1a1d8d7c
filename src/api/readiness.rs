//! WatchReadiness.

use std::sync::Arc;

use futures::Stream;

use super::{Api, streams::Pulse};
use crate::{
    domain::{
        Result,
        access::Permit,
        id::TaskId,
        lifecycle::{State, Then, refusal},
    },
    proto::WatchReadinessResponse,
};

pub fn watch(api: Arc<Api>, permit: Permit<TaskId>) -> impl Stream<Item = Result<WatchReadinessResponse>> {
    async_stream::try_stream! {
        let (mut bell, mut pulse) = (api.store.listen_to_task(&permit), Pulse::new(api.heartbeat));
        let (mut told, mut heartbeat_due) = (None, false);
        loop {
            let task = api.store.task(&permit).await?;
            let (ready, state, reason, message) = (task.ready, task.state, task.reason, task.message.clone());
            let status = WatchReadinessResponse { ready, state, reason, message, heartbeat: false };
            if told.as_ref() != Some(&status) {
                yield told.insert(status).clone();
                pulse.sent();
            } else if heartbeat_due {
                yield WatchReadinessResponse { heartbeat: true, ..status };
            }
            if ready {
                break;
            }
            if let State::Ended(_) | State::Stopping(Then::End(_)) = State::of(&task) {
                Err(refusal(&task, &format!("it will not be ready: {}", task.message)))?;
            }
            heartbeat_due = pulse.wait(bell.rung()).await;
        }
    }
}
