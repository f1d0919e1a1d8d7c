//! A replica's output on its way from the keeper to the server: numbered files of frames, each a time in Unix
//! milliseconds (8 bytes), a length (4 bytes) and that many bytes. Numbers are little-endian. An empty frame stands
//! for output that the disk had no room for.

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
        local::replica_folder::{ReplicaFolder, none_if_not_found},
    },
    notify::Subscription,
};

const FRAME_HEADER_BYTES: usize = 12;
const MAX_FRAME_DATA_BYTES: usize = 64 << 10;
const SEGMENT_BYTES: usize = 8 << 20;
/// What may wait on disk for the server. Past it the oldest goes: a job is never slowed by its log.
const MAX_SEGMENTS: u64 = 128;

pub struct OutputRecorder {
    folder: ReplicaFolder,
    segment: u64,
    file: Option<File>,
    segment_size: usize,
}

impl OutputRecorder {
    pub fn new(folder: ReplicaFolder) -> Self {
        Self { folder, segment: 0, file: None, segment_size: 0 }
    }

    pub fn record_until_eof(mut self, mut output: impl Read, grew: impl Fn()) {
        let mut frame = vec![0; FRAME_HEADER_BYTES + MAX_FRAME_DATA_BYTES];
        let mut lost = false;
        while let Ok(length @ 1..) = output.read(&mut frame[FRAME_HEADER_BYTES..]) {
            let mut header = &mut frame[..FRAME_HEADER_BYTES];
            header.put_i64_le(jiff::Timestamp::now().as_millisecond());
            header.put_u32_le(length as u32);
            lost = self.write_frame(&frame[..FRAME_HEADER_BYTES + length], lost).is_err();
            grew();
        }
        let _ = self.write_frame(&[], lost);
        let _ = self.file.map(|file| file.sync_data());
    }

    /// Whole or not at all.
    fn write_frame(&mut self, frame: &[u8], after_gap: bool) -> io::Result<()> {
        if self.segment_size >= SEGMENT_BYTES {
            (self.segment, self.file, self.segment_size) = (self.segment + 1, None, 0);
            if let Some(oldest) = self.segment.checked_sub(MAX_SEGMENTS) {
                none_if_not_found(fs::remove_file(self.folder.segment_path(oldest)))?;
            }
        }
        let file = match &mut self.file {
            Some(file) => file,
            none => {
                none.insert(File::options().append(true).create(true).open(self.folder.segment_path(self.segment))?)
            }
        };
        let bytes = if after_gap { &[&[0; FRAME_HEADER_BYTES], frame].concat() } else { frame };
        file.write_all(bytes).inspect_err(|_| _ = file.set_len(self.segment_size as u64))?;
        self.segment_size += bytes.len();
        Ok(())
    }
}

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

pub fn follow_output(
    folder: ReplicaFolder,
    mut position: SegmentPosition,
    mut bell: Subscription<ReplicaHandle>,
    is_alive: impl Fn() -> bool + Send,
) -> impl Stream<Item = ReplicaOutput> + Send {
    async_stream::stream! {
        loop {
            // Asked before reading, so that a keeper's last words are not missed.
            let alive = is_alive();
            let folder = folder.clone();
            match tokio::task::spawn_blocking(move || read_frames(&folder, position)).await.unwrap_or_else(|error| Err(error.into())) {
                Ok(Some(output)) => {
                    position = output.position.as_slice().into();
                    yield output;
                }
                Ok(None) if alive => bell.notified().await,
                Ok(None) => break,
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    let gap = Some("the rest of this log is missing: its folder was removed");
                    yield ReplicaOutput { gap_message: gap, position: position.encode(), ..ReplicaOutput::default() };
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

/// `None` if nothing follows `from` yet.
fn read_frames(folder: &ReplicaFolder, from: SegmentPosition) -> io::Result<Option<ReplicaOutput>> {
    // Looked for first: once a later file exists, this one has stopped growing.
    let next = folder.segment_numbers()?.into_iter().filter(|segment| *segment > from.segment).min();
    let mut bytes = Vec::new();
    let file = none_if_not_found(File::open(folder.segment_path(from.segment)))?;
    if let Some(mut file) = file.as_ref() {
        file.seek(SeekFrom::Start(from.offset))?;
        file.take(MAX_OUTPUT_BYTES as u64).read_to_end(&mut bytes)?;
    }
    let (mut output, mut to) = (ReplicaOutput::default(), from);
    let mut rest = bytes.as_slice();
    while let (Ok(time), Ok(length)) = (rest.try_get_i64_le(), rest.try_get_u32_le())
        && let Some((data, more)) = rest.split_at_checked(length as usize)
    {
        if data.is_empty() && to != from {
            break;
        } else if data.is_empty() {
            output.gap_message = Some("output is missing here: the disk was full");
        }
        output.text.push(time, data);
        to.offset += (FRAME_HEADER_BYTES + data.len()) as u64;
        rest = more;
    }
    if to == from {
        let Some(next) = next else { return Ok(None) };
        let whole = file.is_some() && bytes.is_empty() && next == from.segment + 1;
        output.gap_message = (!whole).then_some("output is missing here: the server fell too far behind");
        to = SegmentPosition { segment: next, offset: 0 };
    }
    Ok(Some(ReplicaOutput { position: to.encode(), ..output }))
}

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

    fn read_all(folder: &ReplicaFolder) -> (Vec<u8>, usize) {
        let (mut data, mut gaps, mut position) = (Vec::new(), 0, SegmentPosition::default());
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
        let (tries, pieces) = (std::cell::Cell::new(0), Read::chain(&b"lost"[..], &b"lost"[..]).chain(&b"kept"[..]));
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
