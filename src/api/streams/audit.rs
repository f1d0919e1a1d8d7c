//! Implements WatchAuditRecords, with which the audit log is exported.
//!
//! Audit records are numbered under the store's write lock, as events are, so a cursor is the number of a record, and
//! the stream has no gaps. No notification announces a new record, because such streams are few. The stream polls.

use std::{sync::Arc, time::Duration};

use super::{HeartbeatTimer, ResponseStream};
use crate::{
    api::Api,
    auth::OutputAccount,
    domain::{
        Error, Result,
        base::{error::AtField, id::parse_cursor},
        tenancy::access::Caller,
    },
    proto::{WatchAuditRecordsRequest, WatchAuditRecordsResponse},
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Validates the request, and returns its stream of records and heartbeats.
pub async fn watch_audit_records(
    api: &Arc<Api>,
    caller: &Caller,
    output: OutputAccount,
    request: WatchAuditRecordsRequest,
) -> Result<ResponseStream<WatchAuditRecordsResponse>> {
    let WatchAuditRecordsRequest { virtual_cluster, cursor, replay_only } = request;
    let permit = caller.authorize_audit_log(&virtual_cluster)?;
    let mut cursor = parse_cursor(&cursor).at_field("cursor")?;

    let scope = permit.subject().clone();
    let check_access = move |caller: &Caller| match caller.authorize_audit_log(&virtual_cluster)?.subject() {
        current if *current == scope => Ok(()),
        _ => Err(Error::PermissionDenied("your access to the audit log has changed; open the stream again".into())),
    };

    let store = api.store.clone();
    let mut heartbeat_timer = HeartbeatTimer::new(api.heartbeat_interval);
    let records = async_stream::try_stream! {
        loop {
            let page = store.read_audit_records(&permit, cursor).await?;
            cursor = Some(page.next_cursor);
            for (seq, record) in page.records {
                yield WatchAuditRecordsResponse { record: Some(record), cursor: seq.to_string(), heartbeat: false };
                heartbeat_timer.reset();
            }

            if page.has_more {
                continue;
            } else if replay_only {
                break;
            } else if heartbeat_timer.wait_or_heartbeat(tokio::time::sleep(POLL_INTERVAL)).await {
                yield WatchAuditRecordsResponse { record: None, cursor: page.next_cursor.to_string(), heartbeat: true };
            }
        }
    };
    let slot = api.access.user_limiter.acquire_stream_slot(caller.user())?;
    Ok(api.guarded_response_stream(slot, caller, output, check_access, records))
}
