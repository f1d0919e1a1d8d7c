//! WatchEvents.

use std::sync::Arc;

use futures::Stream;

use super::{Api, streams::Pulse};
use crate::{
    auth::OutputAccount,
    domain::{
        Error, Result,
        access::{Caller, TaskHead},
        error::AtField,
        id::position,
    },
    proto::{WatchEventsRequest, WatchEventsResponse},
    store::{Events, Subject},
};

/// Ends the cursor of one who began with none, while they are among events of which some have expired.
const AMONG_GAPS: &str = "r";

pub async fn watch(
    api: Arc<Api>,
    caller: &Caller,
    output: OutputAccount,
    task: Option<&TaskHead>,
    request: WatchEventsRequest,
) -> Result<impl Stream<Item = Result<WatchEventsResponse>> + use<>> {
    let marked = request.cursor.strip_suffix(AMONG_GAPS).filter(|rest| rest.parse::<u64>().is_ok());
    let given = position(marked.unwrap_or(&request.cursor)).at("cursor")?;
    let permit = task.map(|task| caller.may_read(task)).transpose()?;
    let mut subject = match &permit {
        None => Subject::All(caller.may_search()),
        Some(permit) => api.store.subject(permit).await?,
    };
    let mut following = api.access.follow(caller);
    let last = api.store.last_event().await?;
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
        done |= api.store.task(permit).await?.state().has_ended();
    }

    Ok(async_stream::try_stream! {
        let (mut bell, mut pulse) = (api.store.listen(&subject), Pulse::new(api.heartbeat));
        if given.is_none() && request.skip_history {
            // Gives the client a cursor to come back with.
            yield WatchEventsResponse { event: None, cursor: cursor.to_string(), heartbeat: true };
        }
        // It runs ahead of the cursor over events that the client must not learn of.
        let mut scanned = cursor;
        'pages: loop {
            let Events { events, reached, more, pruned } = api.store.events(&subject, scanned).await?;
            takes_gaps &= scanned < pruned;
            if scanned < pruned && !takes_gaps {
                Err(Error::OutOfRange(format!("events after cursor {cursor} have expired; start again without one")))?;
            }
            let mark = |cursor: i64| if takes_gaps && cursor < pruned { AMONG_GAPS } else { "" };
            let written = |cursor: i64| format!("{cursor}{}", mark(cursor));
            let page_charge = output.charge(events.iter().map(|(_, event)| size_of_val(event) + event.message.len()).sum());
            for event in events.into_iter().map(Some).chain([None]) {
                // What the caller can see may have changed while the page was read, or while they did not read.
                if let (Some(caller), Subject::All(visible)) = (following.news()?, &mut subject) {
                    let before = std::mem::replace(visible, caller.may_search());
                    if before.subject() != visible.subject() {
                        continue 'pages;
                    }
                }
                let Some((seq, event)) = event else { break };
                done |= matches!(subject, Subject::Task(_)) && event.state().has_ended();
                (cursor, scanned) = (seq, seq);
                yield WatchEventsResponse { event: Some(event), cursor: written(cursor), heartbeat: false };
                pulse.sent();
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
            } else if pulse.wait(bell.rung()).await {
                yield WatchEventsResponse { event: None, cursor: written(cursor), heartbeat: true };
            }
        }
    })
}
