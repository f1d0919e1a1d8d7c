//! Carries a local replica's output from its supervisor process to the server, through files in the replica's folder.
//!
//! The supervisor appends frames to numbered files, which are called segments. The server reads them, and deletes the
//! segments that it has stored. A frame is a time in Unix milliseconds (8 bytes), a length (4 bytes) and that many
//! bytes of output. Numbers are little-endian. An empty frame stands for output that the disk had no room for.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    time::Duration,
};

use bytes::{Buf, BufMut};
use futures::Stream;

use crate::{
    launcher::{
        MAX_OUTPUT_BYTES, ReplicaHandle, ReplicaOutput,
        local::{missing_file::none_if_not_found, replica_folder::ReplicaFolder},
    },
    notify::Subscription,
};

const FRAME_HEADER_BYTES: usize = 12;
const MAX_FRAME_DATA_BYTES: usize = 64 << 10;
/// The size at which a segment is closed and the next is begun.
const SEGMENT_BYTES: usize = 8 << 20;
/// How many segments may wait on disk for the server. Beyond this number the oldest segment is deleted, so that a job
/// is never slowed by its log.
const MAX_SEGMENTS: u64 = 128;

/// Writes a program's output into segments. It runs in the supervisor.
pub struct OutputRecorder {
    folder: ReplicaFolder,
    /// The number of the segment that is being written.
    segment: u64,
    /// That segment's file, which is opened at the first write.
    file: Option<File>,
    segment_size: usize,
}

impl OutputRecorder {
    pub fn new(folder: ReplicaFolder) -> Self {
        Self { folder, segment: 0, file: None, segment_size: 0 }
    }

    /// Records `output` until it ends, and calls `on_output` after each read. Output that cannot be written is dropped.
    pub fn record_until_eof(mut self, mut output: impl Read, on_output: impl Fn()) {
        let mut frame = vec![0; FRAME_HEADER_BYTES + MAX_FRAME_DATA_BYTES];
        let mut has_lost_output = false;
        while let Ok(length @ 1..) = output.read(&mut frame[FRAME_HEADER_BYTES..]) {
            let mut header = &mut frame[..FRAME_HEADER_BYTES];
            header.put_i64_le(jiff::Timestamp::now().as_millisecond());
            header.put_u32_le(length as u32);
            has_lost_output = self.write_frame(&frame[..FRAME_HEADER_BYTES + length], has_lost_output).is_err();
            on_output();
        }

        // If the last output was lost, this writes the empty frame that marks the gap.
        let _ = self.write_frame(&[], has_lost_output);
        let _ = self.file.map(|file| file.sync_data());
    }

    /// Appends `frame` whole or not at all. With `is_after_gap`, an empty frame is written first, to mark lost output.
    fn write_frame(&mut self, frame: &[u8], is_after_gap: bool) -> io::Result<()> {
        if self.segment_size >= SEGMENT_BYTES {
            self.segment += 1;
            self.file = None;
            self.segment_size = 0;
            if let Some(oldest) = self.segment.checked_sub(MAX_SEGMENTS) {
                none_if_not_found(fs::remove_file(self.folder.segment_path(oldest)))?;
            }
        }

        let file = match &mut self.file {
            Some(file) => file,
            unopened => {
                unopened.insert(File::options().append(true).create(true).open(self.folder.segment_path(self.segment))?)
            }
        };
        let bytes = if is_after_gap { &[&[0; FRAME_HEADER_BYTES], frame].concat() } else { frame };
        if let Err(error) = file.write_all(bytes) {
            let _ = file.set_len(self.segment_size as u64);
            return Err(error);
        }
        self.segment_size += bytes.len();
        Ok(())
    }
}

/// How far the server has read: a segment's number, and the offset of the next frame in that segment.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct SegmentPosition {
    segment: u64,
    offset: u64,
}

impl From<&[u8]> for SegmentPosition {
    fn from(mut bytes: &[u8]) -> Self {
        Self { segment: bytes.try_get_u64_le().unwrap_or(0), offset: bytes.try_get_u64_le().unwrap_or(0) }
    }
}

impl SegmentPosition {
    fn encode(self) -> Vec<u8> {
        [self.segment.to_le_bytes(), self.offset.to_le_bytes()].concat()
    }
}

/// Streams the replica's output from `position`, until the supervisor is gone and everything has been read.
pub fn follow_output(
    folder: ReplicaFolder,
    mut position: SegmentPosition,
    mut output_changed: Subscription<ReplicaHandle>,
    is_supervisor_alive: impl Fn() -> bool + Send,
) -> impl Stream<Item = ReplicaOutput> + Send {
    async_stream::stream! {
        loop {
            // Liveness is checked before the read, so that the last output of a supervisor that exits is not missed.
            let was_alive = is_supervisor_alive();
            let folder = folder.clone();
            let read = tokio::task::spawn_blocking(move || read_frames(&folder, position)).await;
            match read.unwrap_or_else(|error| Err(error.into())) {
                Ok(Some(output)) => {
                    position = output.position.as_slice().into();
                    yield output;
                }
                Ok(None) if was_alive => output_changed.notified().await,
                Ok(None) => break,
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    let gap_message = Some("the rest of this log is missing: the replica's folder was removed");
                    yield ReplicaOutput { gap_message, position: position.encode(), ..ReplicaOutput::default() };
                    break;
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot read a replica's output");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }
}

/// Reads the whole frames that follow `start` in its segment, or moves on to the next segment if there are none.
/// Returns `None` if nothing follows `start` yet.
fn read_frames(folder: &ReplicaFolder, start: SegmentPosition) -> io::Result<Option<ReplicaOutput>> {
    // The next segment is looked for before the read: once a later segment exists, this segment has stopped growing.
    let next_segment = folder.segment_numbers()?.into_iter().filter(|segment| *segment > start.segment).min();
    let mut bytes = Vec::new();
    let file = none_if_not_found(File::open(folder.segment_path(start.segment)))?;
    if let Some(mut file) = file.as_ref() {
        file.seek(SeekFrom::Start(start.offset))?;
        file.take(MAX_OUTPUT_BYTES as u64).read_to_end(&mut bytes)?;
    }

    let mut output = ReplicaOutput::default();
    let mut end = start;
    let mut rest = bytes.as_slice();
    while let (Ok(time), Ok(length)) = (rest.try_get_i64_le(), rest.try_get_u32_le())
        && let Some((data, more)) = rest.split_at_checked(length as usize)
    {
        if data.is_empty() {
            // A read can report a gap only before its text, so a gap that follows some text is left for the next read.
            if end != start {
                break;
            }
            output.gap_message = Some("output is missing here: the disk was full");
        }
        output.text.push(time, data);
        end.offset += (FRAME_HEADER_BYTES + data.len()) as u64;
        rest = more;
    }

    if end == start {
        let Some(next_segment) = next_segment else { return Ok(None) };
        let is_contiguous = file.is_some() && bytes.is_empty() && next_segment == start.segment + 1;
        output.gap_message = (!is_contiguous).then_some("output is missing here: the server fell too far behind");
        end = SegmentPosition { segment: next_segment, offset: 0 };
    }
    Ok(Some(ReplicaOutput { position: end.encode(), ..output }))
}

/// Deletes the segments that lie wholly before `position`.
pub async fn remove_segments_before(folder: &ReplicaFolder, position: SegmentPosition) {
    for segment in (0..position.segment).rev() {
        if tokio::fs::remove_file(folder.segment_path(segment)).await.is_err() {
            break;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns all of the recorded output, and the number of gaps in it.
    fn read_all(folder: &ReplicaFolder) -> (Vec<u8>, usize) {
        let mut data = Vec::new();
        let mut gaps = 0;
        let mut position = SegmentPosition::default();
        while let Some(output) = read_frames(folder, position).unwrap() {
            data.extend(output.text.data());
            gaps += usize::from(output.gap_message.is_some());
            position = output.position.as_slice().into();
        }
        (data, gaps)
    }

    #[test]
    fn what_could_not_be_written_is_one_gap() {
        let temporary = tempfile::tempdir().unwrap();
        let folder = ReplicaFolder(temporary.path().join("not yet"));
        let tries = std::cell::Cell::new(0);
        let pieces = Read::chain(&b"lost"[..], &b"lost"[..]).chain(&b"kept"[..]);
        OutputRecorder::new(folder.clone()).record_until_eof(pieces, || {
            if tries.replace(tries.get() + 1) == 1 {
                fs::create_dir(&folder.0).unwrap();
            }
        });
        assert_eq!((read_all(&folder), folder.segment_numbers().unwrap()), ((b"kept".to_vec(), 1), vec![0]));
    }

    #[test]
    fn output_is_whole_across_files_and_a_missing_file_is_a_gap() {
        let temporary = tempfile::tempdir().unwrap();
        let folder = ReplicaFolder(temporary.path().into());
        let written = b"0123456789\xff\0\n".repeat(SEGMENT_BYTES / 6);
        OutputRecorder::new(folder.clone()).record_until_eof(written.as_slice(), || {});
        assert!(read_all(&folder) == (written.clone(), 0));

        fs::remove_file(folder.segment_path(1)).unwrap();
        let (data, gaps) = read_all(&folder);
        assert_eq!((written.len() - data.len(), gaps), (SEGMENT_BYTES, 1));
    }
}
