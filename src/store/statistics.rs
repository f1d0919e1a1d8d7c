//! Keeps PostgreSQL's plans fit for tables that grow fast. A connection keeps the plan that it made for an empty table
//! until that is analyzed, and autovacuum comes by only once a minute.

use sea_orm::ConnectionTrait;

use super::{feed::Feed, pool::Pool};

/// Up to so many events, any plan will do.
const FEW: i64 = 256;
/// A sweep so large may dwarf what retention has left of the tasks.
const MANY: i64 = 10_000;

/// Of a commit that took the number of the last event from `before` to `after`.
pub fn is_due(before: i64, after: i64) -> bool {
    after.max(FEW).ilog2() > before.max(FEW).ilog2() || after - before >= MANY
}

pub async fn keep_up(feed: &Feed, connection: &Pool) {
    loop {
        feed.growth.notified().await;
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
        assert_eq!(Vec::from_iter((1..5000).filter(|last| is_due(last - 1, *last))), [512, 1024, 2048, 4096]);
        assert!(is_due(5_000_000, 5_010_000) && !is_due(5_000_000, 5_009_999));
    }
}
