//! Prepares the appends of one replica's output to its task's log. `group_commit.rs` commits them.

use prost::Message;
use sea_orm::EntityTrait;

use super::group_commit::PreparedAppend;
use crate::{
    domain::{
        Error, Result,
        artifacts::{log_text::LogText, report},
    },
    store::{
        SystemStore,
        artifacts::replica_log_id::ReplicaLogId,
        db::entities::{LogChunkKind, log_chunk, log_source},
    },
};

/// Up to this much text is compressed on the calling thread, since handing it to another thread would take longer.
const MAX_BYTES_COMPRESSED_IN_PLACE: usize = 16 << 10;

/// A piece of one replica's output, and how far the replica's output has been collected with it.
#[derive(Default)]
pub struct LogAppend {
    /// A note about output that is missing before `text`. It may be empty.
    pub gap_notice: LogText,
    pub text: LogText,
    /// Where collection resumes after `text`, in a form that only the launcher can read.
    pub resume_position: Vec<u8>,
    /// Whether `text` is the end of the replica's output.
    pub is_complete: bool,
}

/// Appends one replica's output to its task's log.
pub struct ReplicaLogWriter {
    store: SystemStore,
    source: ReplicaLogId,
    /// The size in bytes that the task's log is kept within.
    size_limit: u64,
    /// The replica's row, as it was last read or written.
    source_row: log_source::Model,
}

impl SystemStore {
    /// Reads how far a replica's output has been stored, and returns a writer that continues from there.
    pub async fn open_replica_log(&self, source: &ReplicaLogId, size_limit: u64) -> Result<ReplicaLogWriter> {
        let stored = log_source::Entity::find_by_id(source.primary_key()).one(self.store.inner.logs.readers()).await?;
        let source_row = stored.unwrap_or_else(|| log_source::Model {
            task_id: source.attempt.task.0,
            attempt: source.attempt.number,
            replica: source.replica.clone(),
            ..Default::default()
        });
        Ok(ReplicaLogWriter { store: self.clone(), source: source.clone(), size_limit, source_row })
    }
}

impl ReplicaLogWriter {
    /// Where collection resumes, in a form that only the launcher can read.
    pub fn resume_position(&self) -> &[u8] {
        &self.source_row.position
    }

    /// Whether all of the replica's output has been stored.
    pub fn is_complete(&self) -> bool {
        self.source_row.complete
    }

    /// Stores the output, its new position and the reports in it, all in one transaction. Returns the reason for each
    /// report that was refused.
    ///
    /// The append fails if the stored position is no longer this writer's, so no output is stored twice. After any
    /// failure, open the log again.
    pub async fn append(&mut self, append: LogAppend) -> Result<Vec<String>> {
        let LogAppend { gap_notice, text, resume_position, is_complete } = append;
        // A report may have begun in the previous text, but cannot continue across a gap.
        let mut pending = if gap_notice.data().is_empty() { self.source_row.pending.clone() } else { Vec::new() };
        let reports = report::scan_for_reports(&mut pending, text.data(), is_complete);
        let new_source_row = log_source::Model {
            complete: is_complete,
            position: resume_position,
            pending,
            output_time: text.last_time().or(self.source_row.output_time),
            is_in_bucket: false,
            ..self.source_row.clone()
        };

        let append = PreparedAppend {
            chunks: compress_chunks(self.source.clone(), gap_notice, text).await?,
            source: self.source.clone(),
            expected_position: self.source_row.position.clone(),
            source_row: new_source_row.clone(),
            reports,
            size_limit: self.size_limit as i64,
            term: self.store.term,
        };
        let refusals = self.store.store.inner.logs.committer.commit(append).await?;
        self.source_row = new_source_row;
        Ok(refusals)
    }
}

/// Builds the rows for a gap notice and for the text after it, leaving out whichever is empty.
async fn compress_chunks(source: ReplicaLogId, gap_notice: LogText, text: LogText) -> Result<Vec<log_chunk::Model>> {
    let is_small = text.data().len() <= MAX_BYTES_COMPRESSED_IN_PLACE;
    let compress = move || {
        let parts = [(LogChunkKind::Gap, gap_notice), (LogChunkKind::Output, text)].into_iter();
        let parts = parts.filter(|(_, text)| !text.data().is_empty());
        parts.map(|(kind, text)| compress_chunk(&source, kind, &text)).collect()
    };
    if is_small { compress() } else { tokio::task::spawn_blocking(compress).await.map_err(Error::internal)? }
}

/// Builds a chunk's row. Its `end_offset` is set when the chunk is committed.
fn compress_chunk(source: &ReplicaLogId, kind: LogChunkKind, text: &LogText) -> Result<log_chunk::Model> {
    Ok(log_chunk::Model {
        task_id: source.attempt.task.0,
        attempt: source.attempt.number,
        replica: source.replica.clone(),
        kind,
        size: text.data().len() as i64,
        lines: memchr::memchr_iter(b'\n', text.data()).count() as i64,
        last_time: text.last_time().unwrap_or_default(),
        body: zstd::bulk::compress(&text.encode_to_vec(), 1).map_err(Error::internal)?,
        ..Default::default()
    })
}
