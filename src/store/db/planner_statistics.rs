//! Runs `ANALYZE`, so that PostgreSQL's query plans keep up with tables that grow fast. A connection keeps the plan
//! that it made for an empty table until the table is analyzed, and autovacuum runs only once a minute.

use sea_orm::ConnectionTrait;

use super::pool::DatabasePool;
use crate::store::notifications::StoreNotifications;

/// Up to this many events, any plan is fast enough.
const MIN_EVENTS_TO_ANALYZE: i64 = 256;
/// A commit with this many events is the submission of a large sweep (a set of jobs). Retention deletes old rows, so
/// the tables may be small although event numbers are high. Such a commit may then multiply the tables' size without
/// doubling the number of the last event.
const LARGE_COMMIT_EVENTS: i64 = 10_000;

/// Returns whether to analyze after a commit that raised the number of the last event from `before` to `after`.
/// Analyzing is due whenever the number passes a power of two, and after a large commit.
pub fn is_analyze_due(before: i64, after: i64) -> bool {
    after.max(MIN_EVENTS_TO_ANALYZE).ilog2() > before.max(MIN_EVENTS_TO_ANALYZE).ilog2()
        || after - before >= LARGE_COMMIT_EVENTS
}

/// Analyzes `tasks` and `events` whenever the task writer asks. Never returns.
pub async fn analyze_on_request(notifications: &StoreNotifications, connection: &DatabasePool) {
    loop {
        notifications.analyze_requests.notified().await;
        if let Err(error) = connection.execute_unprepared("ANALYZE (SKIP_LOCKED) tasks, events").await {
            tracing::warn!(%error, "cannot update the tables' statistics; autovacuum will update them later");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn analyzing_is_due_when_the_events_double_and_after_a_large_sweep() {
        assert_eq!(Vec::from_iter((1..5000).filter(|last| is_analyze_due(last - 1, *last))), [512, 1024, 2048, 4096]);
        assert!(is_analyze_due(5_000_000, 5_010_000) && !is_analyze_due(5_000_000, 5_009_999));
    }
}
