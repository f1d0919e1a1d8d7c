//! These tests call the store, which is the layer over the database, without a server. They check how it keeps logs.

use marshalyard::{
    domain::{
        artifacts::log_text::LogText,
        base::id::{AttemptId, TaskId},
        tenancy::access::Permit,
    },
    store::{DecodedLogChunk, LogAppend, LogFilter, ReplicaLogId, ReplicaLogWriter, Store},
};

use crate::{site::Site, support::*};

const TASK: TaskId = TaskId(uuid::Uuid::from_u128(7));

/// The stored log of the task `TASK`, which keeps up to `size_limit` bytes.
struct TestLog {
    store: Store,
    permit: Permit<TaskId>,
    size_limit: u64,
}

/// Identifies the log of `replica` in the attempt `number`.
fn source(number: i32, replica: &str) -> ReplicaLogId {
    ReplicaLogId { attempt: AttemptId { task: TASK, number }, replica: replica.into() }
}

impl TestLog {
    async fn new(site: &Site, size_limit: u64) -> Self {
        let store = site.store().await;
        Self { permit: read_permit(&store, TASK).await, store, size_limit }
    }

    async fn open(&self, source: &ReplicaLogId) -> ReplicaLogWriter {
        self.store.system().open_replica_log(source, self.size_limit).await.unwrap()
    }

    /// Appends one chunk, made of pieces of text with their timestamps.
    async fn append(&self, source: &ReplicaLogId, pieces: &[(i64, &str)]) {
        let mut text = LogText::default();
        pieces.iter().for_each(|(time, piece)| text.push(*time, piece.as_bytes()));
        let append = LogAppend { resume_position: text.data().to_vec(), text, ..LogAppend::default() };
        self.open(source).await.append(append).await.unwrap();
    }

    /// Reads every chunk that follows `after_offset`.
    async fn chunks(&self, filter: &LogFilter, mut after_offset: i64) -> Vec<DecodedLogChunk> {
        let mut chunks = Vec::new();
        while let page @ [.., last] = self.store.read_log(&self.permit, filter, after_offset).await.unwrap().as_slice()
        {
            after_offset = last.end_offset;
            chunks.extend_from_slice(page);
        }
        chunks
    }

    async fn text(&self, filter: &LogFilter, after_offset: i64) -> String {
        String::from_utf8(self.chunks(filter, after_offset).await.into_iter().flat_map(|chunk| chunk.data).collect())
            .unwrap()
    }
}

#[tokio::test]
async fn a_log_is_read_by_attempt_replica_time_and_cursor() {
    let site = Site::new_without_pods().await;
    let log = TestLog::new(&site, 1 << 30).await;
    log.append(&source(1, "main-0"), &[(10, "a\n"), (20, "b\n")]).await;
    log.append(&source(1, "main-1"), &[(30, "c\n")]).await;
    log.append(&source(2, "main-0"), &[(40, "d\n")]).await;

    let no_filter = LogFilter::default();
    assert_eq!(log.text(&no_filter, 0).await, "a\nb\nc\nd\n");
    assert_eq!(log.text(&LogFilter { attempt: Some(1), ..no_filter.clone() }, 0).await, "a\nb\nc\n");
    assert_eq!(log.text(&LogFilter { replica: Some("main-0".into()), ..no_filter.clone() }, 0).await, "a\nb\nd\n");
    assert_eq!(log.text(&LogFilter { since: Some(11), ..no_filter.clone() }, 0).await, "b\nc\nd\n");
    assert_eq!(
        (log.store.log_offset_since(&log.permit, 21).await, log.store.log_offset_since(&log.permit, 41).await),
        (Ok(Some(4)), Ok(None))
    );
    assert_eq!(log.text(&no_filter, log.chunks(&no_filter, 0).await[0].end_offset).await, "c\nd\n");
    assert_eq!(log.open(&source(1, "main-1")).await.resume_position(), b"c\n");

    log.store.system().purge_deleted_tasks(&[TASK]).await.unwrap();
    assert_eq!(log.text(&no_filter, 0).await, "");
    assert_eq!(log.open(&source(1, "main-1")).await.resume_position(), b"");
}

#[tokio::test]
async fn a_tail_counts_lines_wherever_chunks_end() {
    let site = Site::new_without_pods().await;
    let log = TestLog::new(&site, 1 << 30).await;
    let no_filter = LogFilter::default();
    let mut written = String::new();
    for piece in ["one\ntw", "o", "\n", "\nfour\nfive\n", "six"] {
        log.append(&source(1, "main-0"), &[(1, piece)]).await;
        written += piece;
        let lines: Vec<_> = written.split_inclusive('\n').collect();
        for count in 0..8 {
            let start = log.store.log_tail_offset(&log.permit, &no_filter, count as i64, i64::MAX).await.unwrap();
            assert_eq!(
                log.text(&no_filter, start).await,
                lines[lines.len().saturating_sub(count)..].concat(),
                "{count} of {written:?}"
            );
        }
    }
}

#[tokio::test]
async fn past_its_limit_a_log_keeps_its_head_and_its_newest_part_with_a_marker_between() {
    let site = Site::new_without_pods().await;
    let log = TestLog::new(&site, 80).await;
    let no_filter = LogFilter::default();
    let lines = |numbers: std::ops::Range<i32>| numbers.map(|number| format!("{number:09}\n")).collect::<String>();
    for number in 0..30 {
        log.append(&source(1, "main-0"), &[(1, &lines(number..number + 1))]).await;
    }

    let marker = "\n[yard: 220 bytes of output were dropped here, since the log passed its size limit]\n";
    assert_eq!(log.text(&no_filter, 0).await, [&lines(0..2), marker, &lines(24..30)].concat());

    // A reader whose offset lies in the dropped part gets the marker too.
    assert_eq!(log.text(&no_filter, 100).await, [marker, &lines(24..30)].concat());
    assert_eq!(log.chunks(&no_filter, 0).await.iter().filter(|chunk| chunk.is_gap).count(), 1);
}

#[tokio::test]
async fn appends_that_share_a_commit_are_all_stored_and_output_that_two_collectors_send_is_stored_once() {
    let site = Site::new().await;
    let log = TestLog::new(&site, 1 << 20).await;
    let line = |number: usize| {
        let mut text = LogText::default();
        text.push(1, format!("{number:03}\n").as_bytes());
        LogAppend { text, resume_position: vec![4], ..LogAppend::default() }
    };

    // Each of 150 replicas has two collectors, which both start from the beginning of its output.
    let mut writers = Vec::new();
    for number in (0..150).chain(0..150) {
        writers.push((number, log.open(&source(1, &format!("main-{number}"))).await));
    }
    let appends = writers.iter_mut().map(|(number, writer)| writer.append(line(*number)));
    assert_eq!(futures::future::join_all(appends).await.iter().flatten().count(), 150);

    let chunks = log.chunks(&LogFilter::default(), 0).await;
    assert!(chunks.iter().map(|chunk| chunk.end_offset).eq((1..=150).map(|count| 4 * count)));
    let mut lines = Vec::from_iter(chunks.into_iter().map(|chunk| chunk.data));
    lines.sort();
    assert!(lines.into_iter().eq((0..150).map(|number| line(number).text.data().to_vec())));
}
