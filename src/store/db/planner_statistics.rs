//! Keeps PostgreSQL's plans fit for tables that grow fast. A connection keeps the plan that it made for an empty table
//! until that is analyzed, and autovacuum comes by only once a minute.

use sea_orm::ConnectionTrait;

use super::pool::DatabasePool;
use crate::store::notifications::StoreNotifications;

/// Up to so many events, any plan will do.
const MIN_EVENTS_TO_ANALYZE: i64 = 256;
/// A sweep so large may dwarf what retention has left of the tasks.
const LARGE_COMMIT_EVENTS: i64 = 10_000;

/// Of a commit that took the number of the last event from `before` to `after`.
pub fn is_analyze_due(before: i64, after: i64) -> bool {
    after.max(MIN_EVENTS_TO_ANALYZE).ilog2() > before.max(MIN_EVENTS_TO_ANALYZE).ilog2()
        || after - before >= LARGE_COMMIT_EVENTS
}

pub async fn analyze_on_request(feed: &StoreNotifications, connection: &DatabasePool) {
    loop {
        feed.analyze_requests.notified().await;
        if let Err(error) = connection.execute_unprepared("ANALYZE (SKIP_LOCKED) tasks, events").await {
            tracing::warn!(%error, "cannot analyze the tables, so that is left to autovacuum");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_due_when_the_events_double_and_after_a_large_sweep() {
        assert_eq!(Vec::from_iter((1..5000).filter(|last| is_analyze_due(last - 1, *last))), [512, 1024, 2048, 4096]);
        assert!(is_analyze_due(5_000_000, 5_010_000) && !is_analyze_due(5_000_000, 5_009_999));
    }
}
