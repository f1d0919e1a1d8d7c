//! WatchEvents.

use std::sync::Arc;

use futures::Stream;

use super::{Api, streams::Pulse};
use crate::{
    domain::{Error, Result, access::Caller, error::AtField, id::position},
    proto::{WatchEventsRequest, WatchEventsResponse},
    store::Subject,
};

pub async fn watch(
    api: Arc<Api>,
    caller: &Caller,
    request: WatchEventsRequest,
) -> Result<impl Stream<Item = Result<WatchEventsResponse>> + use<>> {
    let given = position(&request.cursor).at("cursor")?;
    let subject = match request.task_id.as_str() {
        "" => Subject::All(caller.may_see()),
        id => Subject::Task(api.access.task(caller, None, "task_id", id).await?),
    };
    let last = api.store.last_event().await?;
    let mut cursor = given.unwrap_or(if request.skip_history { last } else { 0 });
    if cursor > last {
        return Err(Error::OutOfRange(format!(
            "cursor {cursor} is not in this server's event log; start again without one"
        )));
    }
    // Asked after the cursor is fixed: a task that has not ended now has its last event still ahead.
    let mut done = request.replay_only;
    if let Subject::Task(permit) = &subject {
        done |= api.store.task(permit).await?.state().has_ended();
    }

    Ok(async_stream::try_stream! {
        let (mut bell, mut pulse) = (api.store.listen(&subject), Pulse::new(api.heartbeat));
        let heartbeat = |cursor: i64| WatchEventsResponse { event: None, cursor: cursor.to_string(), heartbeat: true };
        if given.is_none() && request.skip_history {
            // Gives the client a cursor to come back with.
            yield heartbeat(cursor);
        }
        loop {
            let (events, more) = api.store.events(&subject, cursor).await?;
            for (seq, event) in events {
                done |= matches!(subject, Subject::Task(_)) && event.state().has_ended();
                cursor = seq;
                yield WatchEventsResponse { event: Some(event), cursor: cursor.to_string(), heartbeat: false };
                pulse.sent();
            }
            if more {
                continue;
            } else if done {
                break;
            } else if pulse.wait(bell.rung()).await {
                yield heartbeat(cursor);
            }
        }
    })
}
