//! Implements WatchEvents: the events of one task, or of all tasks that the caller can see.
//!
//! Events are numbered in one total order, and a cursor is such a number. The stream reads pages from the store, and
//! waits for a notification when it has caught up. A client that reconnects with its last cursor misses no event and
//! gets no event twice. `store/tasks/events.rs` explains why.
//!
//! Old events expire. If events after a client's cursor may have expired, the stream fails with OUT_OF_RANGE, so that
//! the gap is not hidden. A client that starts without a cursor asks only for the events that remain, so gaps are no
//! error for that client. For example, if events up to 100 may have expired and event 40 remains, such a client gets
//! event 40 with the cursor `40r`. The client can resume from `40r`, whereas resuming from `40` would fail.

use std::sync::Arc;

use futures::Stream;

use super::HeartbeatTimer;
use crate::{
    api::Api,
    auth::{CallerWatch, OutputAccount},
    domain::{
        Error, Result,
        base::{error::AtField, id::parse_cursor},
        tenancy::access::{Caller, TaskIdentity},
    },
    proto::{WatchEventsRequest, WatchEventsResponse},
    store::{EventPage, EventScope},
};

/// The suffix of a cursor from which a client may resume although later events may have expired. Only a client that
/// started without a cursor gets such cursors.
const GAPS_ALLOWED_CURSOR_SUFFIX: &str = "r";

/// Brings `scope` up to date with the caller's rights, and returns whether the set of visible tasks has changed.
fn update_scope(scope: &mut EventScope, caller_watch: &mut CallerWatch) -> Result<bool> {
    let (Some(caller), EventScope::AllVisible(permit)) = (caller_watch.caller_if_changed()?, scope) else {
        return Ok(false);
    };
    let previous_permit = std::mem::replace(permit, caller.authorize_search());
    Ok(previous_permit.subject() != permit.subject())
}

/// Validates the request, and returns its stream of events and heartbeats.
pub async fn watch_events(
    api: Arc<Api>,
    caller: &Caller,
    output: OutputAccount,
    task: Option<&TaskIdentity>,
    request: WatchEventsRequest,
) -> Result<impl Stream<Item = Result<WatchEventsResponse>> + use<>> {
    let cursor_without_suffix =
        request.cursor.strip_suffix(GAPS_ALLOWED_CURSOR_SUFFIX).filter(|rest| rest.parse::<u64>().is_ok());
    let requested_cursor = parse_cursor(cursor_without_suffix.unwrap_or(&request.cursor)).at_field("cursor")?;

    let permit = task.map(|task| caller.authorize_read(task)).transpose()?;
    let mut scope = match &permit {
        None => EventScope::AllVisible(caller.authorize_search()),
        Some(permit) => api.store.task_event_scope(permit).await?,
    };
    let mut caller_watch = api.access.watch_caller(caller);

    let last_seq = api.store.last_event_seq().await?;
    // A client without a cursor gets whatever has not expired.
    let mut allows_gaps = cursor_without_suffix.is_some() || (requested_cursor.is_none() && !request.skip_history);
    let mut cursor = requested_cursor.unwrap_or(if request.skip_history { last_seq } else { 0 });
    if cursor > last_seq {
        return Err(Error::OutOfRange(format!(
            "cursor {cursor} is not in this server's event log; start again without a cursor"
        )));
    }

    // The task's state is read after the cursor is chosen. So if the task has not ended yet, its last event is certain
    // to come after the cursor.
    let mut ends_when_caught_up = request.replay_only;
    if let Some(permit) = &permit {
        ends_when_caught_up |= api.store.get_task(permit).await?.state().has_ended();
    }

    Ok(async_stream::try_stream! {
        let mut new_events = api.store.subscribe_to_events(&scope);
        let mut heartbeat_timer = HeartbeatTimer::new(api.heartbeat_interval);
        if requested_cursor.is_none() && request.skip_history {
            // This heartbeat gives the client a cursor to reconnect with.
            yield WatchEventsResponse { event: None, cursor: cursor.to_string(), heartbeat: true };
        }

        // `cursor` is the position that the client is told, and `scanned` is how far the store has been read. `scanned`
        // also moves past events that the client must not learn about.
        let mut scanned = cursor;
        'pages: loop {
            let page = api.store.read_events(&scope, scanned).await?;
            let EventPage { events, next_cursor, has_more, expired_up_to } = page;
            let may_have_gap = scanned < expired_up_to;
            allows_gaps &= may_have_gap;
            if may_have_gap && !allows_gaps {
                Err(Error::OutOfRange(format!("events after cursor {cursor} have expired; retry without a cursor")))?;
            }
            let format_cursor = |cursor: i64| {
                let suffix = if allows_gaps && cursor < expired_up_to { GAPS_ALLOWED_CURSOR_SUFFIX } else { "" };
                format!("{cursor}{suffix}")
            };

            let page_bytes = events.iter().map(|(_, event)| size_of_val(event) + event.message.len()).sum();
            let page_charge = output.charge(page_bytes);
            // The final `None` triggers one more check of the caller's rights, before `scanned` moves past the events
            // that the page left out.
            for event in events.into_iter().map(Some).chain([None]) {
                // The caller's rights may have changed while the page was read, or while the client was stalled.
                if update_scope(&mut scope, &mut caller_watch)? {
                    continue 'pages;
                }
                let Some((seq, event)) = event else { break };
                ends_when_caught_up |= matches!(scope, EventScope::Task(_)) && event.state().has_ended();
                cursor = seq;
                scanned = seq;
                yield WatchEventsResponse { event: Some(event), cursor: format_cursor(cursor), heartbeat: false };
                heartbeat_timer.reset();
            }
            drop(page_charge);

            scanned = next_cursor;
            if expired_up_to > 0 && cursor <= expired_up_to {
                // Expiry has reached the cursor, so move the cursor on. Otherwise a client that has had no events for a
                // long time could not reconnect, although it has missed no event.
                cursor = scanned;
            }

            if has_more {
                continue;
            } else if ends_when_caught_up {
                break;
            } else if heartbeat_timer.wait_or_heartbeat(new_events.notified()).await {
                yield WatchEventsResponse { event: None, cursor: format_cursor(cursor), heartbeat: true };
            }
        }
    })
}
