//! WatchEvents.

use std::sync::Arc;

use futures::Stream;

use super::HeartbeatTimer;
use crate::{
    api::Api,
    auth::OutputAccount,
    domain::{
        Error, Result,
        base::{error::AtField, id::parse_cursor},
        tenancy::access::{Caller, TaskIdentity},
    },
    proto::{WatchEventsRequest, WatchEventsResponse},
    store::{EventPage, EventScope},
};

/// Ends the cursor of one who began with none, while they are among events of which some have expired.
const GAPS_ALLOWED_CURSOR_SUFFIX: &str = "r";

pub async fn watch_events(
    api: Arc<Api>,
    caller: &Caller,
    output: OutputAccount,
    task: Option<&TaskIdentity>,
    request: WatchEventsRequest,
) -> Result<impl Stream<Item = Result<WatchEventsResponse>> + use<>> {
    let marked = request.cursor.strip_suffix(GAPS_ALLOWED_CURSOR_SUFFIX).filter(|rest| rest.parse::<u64>().is_ok());
    let given = parse_cursor(marked.unwrap_or(&request.cursor)).at_field("cursor")?;
    let permit = task.map(|task| caller.authorize_read(task)).transpose()?;
    let mut subject = match &permit {
        None => EventScope::AllVisible(caller.authorize_search()),
        Some(permit) => api.store.task_event_scope(permit).await?,
    };
    let mut following = api.access.watch_caller(caller);
    let last = api.store.last_event_seq().await?;
    // Whoever has no cursor gets what is left.
    let mut takes_gaps = marked.is_some() || (given.is_none() && !request.skip_history);
    let mut cursor = given.unwrap_or(if request.skip_history { last } else { 0 });
    if cursor > last {
        return Err(Error::OutOfRange(format!(
            "cursor {cursor} is not in this server's event log; start again without one"
        )));
    }
    // Asked after the cursor is fixed: a task that has not ended now has its last event still ahead.
    let mut done = request.replay_only;
    if let Some(permit) = &permit {
        done |= api.store.get_task(permit).await?.state().has_ended();
    }

    Ok(async_stream::try_stream! {
        let (mut bell, mut pulse) = (api.store.subscribe_to_events(&subject), HeartbeatTimer::new(api.heartbeat_interval));
        if given.is_none() && request.skip_history {
            // Gives the client a cursor to come back with.
            yield WatchEventsResponse { event: None, cursor: cursor.to_string(), heartbeat: true };
        }
        // It runs ahead of the cursor over events that the client must not learn of.
        let mut scanned = cursor;
        'pages: loop {
            let EventPage { events, next_cursor: reached, has_more: more, expired_up_to: pruned } = api.store.read_events(&subject, scanned).await?;
            takes_gaps &= scanned < pruned;
            if scanned < pruned && !takes_gaps {
                Err(Error::OutOfRange(format!("events after cursor {cursor} have expired; start again without one")))?;
            }
            let mark = |cursor: i64| if takes_gaps && cursor < pruned { GAPS_ALLOWED_CURSOR_SUFFIX } else { "" };
            let written = |cursor: i64| format!("{cursor}{}", mark(cursor));
            let page_charge = output.charge(events.iter().map(|(_, event)| size_of_val(event) + event.message.len()).sum());
            for event in events.into_iter().map(Some).chain([None]) {
                // What the caller can see may have changed while the page was read, or while they did not read.
                if let (Some(caller), EventScope::AllVisible(visible)) = (following.caller_if_changed()?, &mut subject) {
                    let before = std::mem::replace(visible, caller.authorize_search());
                    if before.subject() != visible.subject() {
                        continue 'pages;
                    }
                }
                let Some((seq, event)) = event else { break };
                done |= matches!(subject, EventScope::Task(_)) && event.state().has_ended();
                (cursor, scanned) = (seq, seq);
                yield WatchEventsResponse { event: Some(event), cursor: written(cursor), heartbeat: false };
                pulse.reset();
            }
            drop(page_charge);
            scanned = reached;
            if pruned > 0 && cursor <= pruned {
                // Or the cursor of one who has seen nothing for long would expire, although they have missed nothing.
                cursor = scanned;
            }
            if more {
                continue;
            } else if done {
                break;
            } else if pulse.wait_or_heartbeat(bell.notified()).await {
                yield WatchEventsResponse { event: None, cursor: written(cursor), heartbeat: true };
            }
        }
    })
}
