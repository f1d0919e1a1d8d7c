//! Reads the record of GPU time for the scheduler's fair share. The record has one row, called a span, for each ended
//! attempt that held resources. A span is kept even after its task is deleted.

use jiff::Timestamp;
use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect};

use crate::{
    domain::{Result, base::id::VcId},
    scheduler::GpuUsageSpan,
    store::{SystemStore, db::entities::usage_span},
};

const SPANS_PER_PAGE: u64 = 5000;

impl SystemStore {
    /// Returns a cursor for `read_gpu_usage` that skips only spans which ended before `horizon`. If every span ended
    /// before `horizon`, the cursor is `last_event`, which must be the number of a committed event.
    pub async fn gpu_usage_cursor_at(&self, horizon: Timestamp, last_event: i64) -> Result<i64> {
        let later = usage_span::Entity::find().filter(usage_span::Column::EndTime.gte(horizon.as_millisecond()));
        let first = later
            .order_by_asc(usage_span::Column::EndTime)
            .order_by_asc(usage_span::Column::Seq)
            .one(&self.store.inner.readers)
            .await?;
        Ok(first.map_or(last_event, |row| row.seq - 1))
    }

    /// Reads one page of the spans after `cursor`, and moves `cursor` past that page. Also returns whether more spans
    /// may follow.
    pub async fn read_gpu_usage(&self, cursor: &mut i64) -> Result<(Vec<GpuUsageSpan>, bool)> {
        let query = usage_span::Entity::find()
            .filter(usage_span::Column::Seq.gt(*cursor))
            .order_by_asc(usage_span::Column::Seq);
        let rows = query.limit(SPANS_PER_PAGE).all(&self.store.inner.readers).await?;
        *cursor = rows.last().map_or(*cursor, |row| row.seq);

        let has_more = rows.len() as u64 == SPANS_PER_PAGE;
        let to_timestamp = |millis| Timestamp::from_millisecond(millis).unwrap_or_default();
        let span = |row: usage_span::Model| GpuUsageSpan {
            vc: VcId(row.vc),
            owner: row.owner,
            gpus: row.gpus.unsigned_abs(),
            start: to_timestamp(row.start_time),
            end: to_timestamp(row.end_time),
        };
        Ok((rows.into_iter().filter(|row| row.gpus > 0).map(span).collect(), has_more))
    }
}
