//! Serves a log a page at a time: from its start, from a cursor, or from its last lines.

use std::collections::HashMap;

use prost::Message;
use sea_orm::{
    ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, QueryTrait, Select,
    sea_query::{Expr, Func},
};

use super::{bucket::LogObjectKey, queries::end_offsets_query};
use crate::{
    domain::{
        Error, Result,
        artifacts::log_text::LogText,
        base::{
            id::{AttemptId, TaskId},
            quantity::format_bytes,
        },
        tenancy::access::Permit,
    },
    notify::Subscription,
    store::{
        Store, SystemStore,
        db::entities::{LogChunkKind, log_chunk, log_chunk::Column},
    },
};

const CHUNKS_PER_PAGE: u64 = 256;
/// Bounds what a reader holds in memory, give or take one chunk.
const BYTES_PER_PAGE: i64 = 1 << 20;

/// `last_output` reads this many chunks, and decodes them until it has this many bytes.
const LAST_OUTPUT_CHUNKS: u64 = 32;
const LAST_OUTPUT_BYTES: usize = 64 << 10;

/// Selects a part of a task's log. A field that is `None` selects everything.
#[derive(Debug, Clone, Default)]
pub struct LogFilter {
    pub attempt: Option<i32>,
    pub replica: Option<String>,
    /// Leaves out what was written before this time, in Unix milliseconds.
    pub since: Option<i64>,
}

/// A position in a task's log, in bytes. It counts all attempts and replicas, and also the output that was dropped.
pub type LogOffset = i64;

/// A piece of one replica's output, ready to send to a client.
#[derive(Debug, Clone, PartialEq)]
pub struct DecodedLogChunk {
    pub data: Vec<u8>,
    pub attempt: i32,
    pub replica: String,
    /// The cursor from which to continue reading after this chunk.
    pub end_offset: LogOffset,
    /// Whether `data` is a note about missing output, and not the replica's own output.
    pub is_gap: bool,
    /// When the parts of `data` were written, in Unix milliseconds, each with the part's length in bytes.
    pub times: Vec<(usize, i64)>,
}

impl DecodedLogChunk {
    /// Removes the output after the offset `end`. Returns `false` if the whole chunk comes after that offset. A note
    /// about missing output is never cut, and is dropped if it ends after that offset.
    pub fn cut_at(&mut self, end: LogOffset) -> bool {
        let Ok(excess @ 1..) = usize::try_from(self.end_offset - end) else { return true };
        if self.is_gap || excess >= self.data.len() {
            return false;
        }
        self.data.truncate(self.data.len() - excess);
        self.end_offset = end;
        true
    }
}

impl Store {
    /// Returns a subscription that is notified when the task's log may have grown.
    pub fn subscribe_to_log(&self, permit: &Permit<TaskId>) -> Subscription<TaskId> {
        self.inner.notifications.log_appends.subscribe(*permit.subject())
    }

    /// Returns the offset at which the stored log ends, or 0 if the log is empty.
    pub async fn log_end_offset(&self, permit: &Permit<TaskId>) -> Result<LogOffset> {
        let last = end_offsets_query(*permit.subject()).order_by_desc(Column::EndOffset).into_tuple();
        Ok(last.one(&self.inner.logs.pools.readers).await?.unwrap_or(0))
    }

    /// Returns an offset from which a reader gets all output since `time` (Unix milliseconds), or `None` if there is no
    /// such output. The query reads no older chunks.
    pub async fn log_offset_since(&self, permit: &Permit<TaskId>, time: i64) -> Result<Option<LogOffset>> {
        let start = Func::min(sea_orm::ExprTrait::sub(Expr::col(Column::EndOffset), Expr::col(Column::Size)));
        let since =
            log_chunk::Entity::find().filter(Column::TaskId.eq(permit.subject().0)).filter(Column::LastTime.gte(time));
        let start = since.select_only().expr(start).into_tuple::<Option<i64>>();
        Ok(start.one(&self.inner.logs.pools.readers).await?.flatten())
    }

    /// Reads one page of the chunks that follow `after`. The page is empty at the end of what is stored. A chunk from
    /// before the filter's `since` is returned with no data.
    pub async fn read_log(
        &self,
        permit: &Permit<TaskId>,
        filter: &LogFilter,
        after: LogOffset,
    ) -> Result<Vec<DecodedLogChunk>> {
        let readers = &self.inner.logs.pools.readers;
        let following =
            filtered_chunks_query(permit, filter).filter(Column::EndOffset.gt(after)).order_by_asc(Column::EndOffset);
        loop {
            let sizes =
                following.clone().select_only().columns([Column::EndOffset, Column::Size]).limit(CHUNKS_PER_PAGE);
            let mut bytes = 0;
            let starts_within_page = |(_, size): &(i64, i64)| {
                let bytes_before = bytes;
                bytes += size;
                bytes_before < BYTES_PER_PAGE
            };
            let Some((last, _)) =
                sizes.into_tuple().all(readers).await?.into_iter().take_while(starts_within_page).last()
            else {
                return Ok(Vec::new());
            };

            let mut rows = following.clone().filter(Column::EndOffset.lte(last)).all(readers).await?;
            // `rows` is empty only if the chunks were dropped between the two queries, because the log passed its size
            // limit. The loop then tries again.
            if !rows.is_empty() {
                let since = filter.since;
                let is_wanted = |row: &&mut log_chunk::Model| since.is_none_or(|since| row.last_time >= since);
                self.fetch_moved_bodies(rows.iter_mut().filter(is_wanted).collect()).await?;
                let decode = move || rows.into_iter().map(|row| decode_chunk(row, after, since)).collect();
                return tokio::task::spawn_blocking(decode).await.map_err(Error::internal);
            }
        }
    }

    /// Returns the offset at which the last `lines` lines before the offset `before` begin. A last line with no line
    /// feed counts as a line.
    pub async fn log_tail_offset(
        &self,
        permit: &Permit<TaskId>,
        filter: &LogFilter,
        lines: i64,
        before: LogOffset,
    ) -> Result<LogOffset> {
        let readers = &self.inner.logs.pools.readers;
        let kept_chunks = filtered_chunks_query(permit, filter).filter(Column::Kind.ne(LogChunkKind::Dropped));
        let up_to = |end: i64| kept_chunks.clone().filter(Column::EndOffset.lte(end)).order_by_desc(Column::EndOffset);
        let following = kept_chunks.clone().filter(Column::EndOffset.gt(before)).order_by_asc(Column::EndOffset);
        let last = match following.one(readers).await?.filter(|row| row.end_offset - row.size < before) {
            Some(cut_chunk) => Some(cut_chunk),
            None => up_to(before).one(readers).await?,
        };
        let Some(last) = last else { return Ok(0) };
        if lines == 0 {
            return Ok(last.end_offset.min(before));
        }

        // The tail begins after this many line feeds, counted back from the end of the last chunk.
        let last_text = self.chunk_text_or_empty(Some(last.clone())).await?;
        let excess = usize::try_from(last.end_offset - before).unwrap_or(0);
        let (wanted, unwanted) = last_text.data().split_at(last_text.data().len().saturating_sub(excess));
        let unwanted_feeds = memchr::memchr_iter(b'\n', unwanted).count() as i64;
        let mut feeds_to_pass = lines.saturating_add(unwanted_feeds + i64::from(wanted.ends_with(b"\n")));
        let mut end = last.end_offset;
        loop {
            let page = up_to(end).select_only().columns([Column::EndOffset, Column::Lines]).limit(CHUNKS_PER_PAGE);
            let page: Vec<(i64, i64)> = page.into_tuple().all(readers).await?;
            let Some(&(oldest, _)) = page.last() else { return Ok(0) };
            for (chunk_end, feeds) in page {
                if feeds >= feeds_to_pass {
                    let row = up_to(chunk_end).one(readers).await?.filter(|row| row.end_offset == chunk_end);
                    let text = self.chunk_text_or_empty(row).await?;
                    let mut feeds_from_end = (0..).zip(text.data().iter().rev()).filter(|(_, byte)| **byte == b'\n');
                    let tail_bytes =
                        feeds_from_end.nth(feeds_to_pass as usize - 1).map_or(1, |(bytes_after, _)| bytes_after);
                    return Ok(chunk_end - tail_bytes);
                }
                feeds_to_pass -= feeds;
            }
            end = oldest - 1;
        }
    }

    /// Returns a chunk's text, which is empty if there is no chunk or the chunk is damaged.
    async fn chunk_text_or_empty(&self, mut row: Option<log_chunk::Model>) -> Result<LogText> {
        self.fetch_moved_bodies(row.iter_mut().collect()).await?;
        Ok(row.as_ref().and_then(decompress_chunk).unwrap_or_default())
    }

    /// Fills in the body of each chunk that has moved to the bucket. A body stays empty if its object does not exist.
    async fn fetch_moved_bodies(&self, rows: Vec<&mut log_chunk::Model>) -> Result<()> {
        let mut rows_by_object = HashMap::<_, Vec<_>>::new();
        for row in rows {
            if let Some(object) = row.object_id {
                rows_by_object.entry(LogObjectKey { task: row.task_id, object }).or_default().push(row);
            }
        }
        for (key, rows) in rows_by_object {
            let not_configured = || Error::BucketUnavailable("the configuration has no log_bucket".into());
            let bucket = self.inner.logs.bucket.get().ok_or_else(not_configured)?;
            let ranges = Vec::from_iter(rows.iter().map(|row| row.object_start as u64..row.object_end as u64));
            for (row, body) in rows.into_iter().zip(bucket.get_ranges(key, &ranges).await?.unwrap_or_default()) {
                row.body = body.into();
            }
        }
        Ok(())
    }
}

impl SystemStore {
    /// Returns at least the last few lines that an attempt has written, or that one `replica` of the attempt has.
    pub async fn last_output(&self, id: AttemptId, replica: Option<&str>) -> Result<Vec<u8>> {
        let newest_first = log_chunk::Entity::find()
            .filter(Column::TaskId.eq(id.task.0))
            .filter(Column::Attempt.eq(id.number))
            .filter(Column::Kind.eq(LogChunkKind::Output))
            .apply_if(replica, |query, replica| query.filter(Column::Replica.eq(replica)))
            .order_by_desc(Column::EndOffset);
        let mut output = Vec::new();
        for row in newest_first.limit(LAST_OUTPUT_CHUNKS).all(self.store.inner.logs.readers()).await? {
            if output.len() < LAST_OUTPUT_BYTES {
                output = [self.store.chunk_text_or_empty(Some(row)).await?.data(), &output].concat();
            }
        }
        Ok(output)
    }
}

fn filtered_chunks_query(permit: &Permit<TaskId>, filter: &LogFilter) -> Select<log_chunk::Entity> {
    log_chunk::Entity::find()
        .filter(Column::TaskId.eq(permit.subject().0))
        .apply_if(filter.attempt, |query, attempt| query.filter(Column::Attempt.eq(attempt)))
        .apply_if(filter.replica.as_ref(), |query, replica| query.filter(Column::Replica.eq(replica)))
}

fn decompress_chunk(row: &log_chunk::Model) -> Option<LogText> {
    LogText::decode(zstd::decode_all(row.body.as_slice()).ok()?.as_slice()).ok()
}

/// Decodes the part of a chunk that comes after the offset `after` and was not written before the time `since`.
/// Dropped, expired, missing and damaged output becomes a note.
fn decode_chunk(row: log_chunk::Model, after: LogOffset, since: Option<i64>) -> DecodedLogChunk {
    let size = format_bytes(row.size.unsigned_abs());
    let note = |message: String| (LogText::gap_notice(row.last_time, &message).data().to_vec(), true);
    let mut times = Vec::new();
    let (data, is_gap) = if since.is_some_and(|since| row.last_time < since) {
        (Vec::new(), false)
    } else if row.kind == LogChunkKind::Dropped {
        note(format!("{size} of output were dropped here, since the log passed its size limit"))
    } else if row.kind == LogChunkKind::Expired {
        note("this output has expired, and was removed".into())
    } else if row.object_id.is_some() && row.body.is_empty() {
        note(format!("{size} of output are missing from the bucket for logs"))
    } else if let Some(text) = decompress_chunk(&row) {
        let already_read = usize::try_from(after - (row.end_offset - row.size)).unwrap_or(0);
        let skip = already_read.max(since.map_or(0, |since| text.bytes_before(since)));
        let ends = text.times().map(|(start, _)| start).skip(1).chain([text.data().len()]);
        let parts = text.times().zip(ends).filter(|(_, end)| *end > skip);
        times.extend(parts.map(|((start, time), end)| (end - start.max(skip), time)));
        (text.data().get(skip..).unwrap_or_default().to_vec(), row.kind == LogChunkKind::Gap)
    } else {
        note(format!("{size} of stored output are damaged"))
    };
    if times.is_empty() {
        times.push((data.len(), row.last_time));
    }
    DecodedLogChunk { data, attempt: row.attempt, replica: row.replica, end_offset: row.end_offset, is_gap, times }
}
