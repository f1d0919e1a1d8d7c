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

use super::folder::{Folder, unless_missing};
use crate::{
    bell::Bell,
    launcher::{Handle, MAX_OUTPUT_BYTES, Output},
};

const HEADER: usize = 12;
const MAX_FRAME: usize = 64 << 10;
const SEGMENT_BYTES: usize = 8 << 20;
/// What may wait on disk for the server. Past it the oldest goes: a job is never slowed by its log.
const MAX_SEGMENTS: u64 = 128;

pub struct Recorder {
    folder: Folder,
    segment: u64,
    file: Option<File>,
    written: usize,
}

impl Recorder {
    pub fn new(folder: Folder) -> Self {
        Self { folder, segment: 0, file: None, written: 0 }
    }

    pub fn record(mut self, mut output: impl Read, grew: impl Fn()) {
        let mut frame = vec![0; HEADER + MAX_FRAME];
        let mut lost = false;
        while let Ok(length @ 1..) = output.read(&mut frame[HEADER..]) {
            let mut header = &mut frame[..HEADER];
            header.put_i64_le(jiff::Timestamp::now().as_millisecond());
            header.put_u32_le(length as u32);
            lost = self.write(&frame[..HEADER + length], lost).is_err();
            grew();
        }
        let _ = self.write(&[], lost);
        let _ = self.file.map(|file| file.sync_data());
    }

    /// Whole or not at all.
    fn write(&mut self, frame: &[u8], after_gap: bool) -> io::Result<()> {
        if self.written >= SEGMENT_BYTES {
            (self.segment, self.file, self.written) = (self.segment + 1, None, 0);
            if let Some(oldest) = self.segment.checked_sub(MAX_SEGMENTS) {
                unless_missing(fs::remove_file(self.folder.segment(oldest)))?;
            }
        }
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(File::options().append(true).create(true).open(self.folder.segment(self.segment))?),
        };
        let bytes = if after_gap { &[&[0; HEADER], frame].concat() } else { frame };
        file.write_all(bytes).inspect_err(|_| _ = file.set_len(self.written as u64))?;
        self.written += bytes.len();
        Ok(())
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Position {
    segment: u64,
    offset: u64,
}

impl From<&[u8]> for Position {
    fn from(mut bytes: &[u8]) -> Self {
        Self { segment: bytes.try_get_u64_le().unwrap_or(0), offset: bytes.try_get_u64_le().unwrap_or(0) }
    }
}

impl Position {
    fn encode(self) -> Vec<u8> {
        [self.segment.to_le_bytes(), self.offset.to_le_bytes()].concat()
    }
}

pub fn follow(
    folder: Folder,
    mut position: Position,
    mut bell: Bell<Handle>,
    is_alive: impl Fn() -> bool + Send,
) -> impl Stream<Item = Output> + Send {
    async_stream::stream! {
        loop {
            // Asked before reading, so that a keeper's last words are not missed.
            let alive = is_alive();
            let folder = folder.clone();
            match tokio::task::spawn_blocking(move || read(&folder, position)).await.unwrap_or_else(|error| Err(error.into())) {
                Ok(Some(output)) => {
                    position = output.position.as_slice().into();
                    yield output;
                }
                Ok(None) if alive => bell.rung().await,
                Ok(None) => break,
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    let gap = Some("the rest of this log is missing: its folder was removed");
                    yield Output { gap, position: position.encode(), ..Output::default() };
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
fn read(folder: &Folder, from: Position) -> io::Result<Option<Output>> {
    // Looked for first: once a later file exists, this one has stopped growing.
    let next = folder.segments()?.into_iter().filter(|segment| *segment > from.segment).min();
    let mut bytes = Vec::new();
    let file = unless_missing(File::open(folder.segment(from.segment)))?;
    if let Some(mut file) = file.as_ref() {
        file.seek(SeekFrom::Start(from.offset))?;
        file.take(MAX_OUTPUT_BYTES as u64).read_to_end(&mut bytes)?;
    }
    let (mut output, mut to) = (Output::default(), from);
    let mut rest = bytes.as_slice();
    while let (Ok(time), Ok(length)) = (rest.try_get_i64_le(), rest.try_get_u32_le())
        && let Some((data, more)) = rest.split_at_checked(length as usize)
    {
        if data.is_empty() && to != from {
            break;
        } else if data.is_empty() {
            output.gap = Some("output is missing here: the disk was full");
        }
        output.text.push(time, data);
        to.offset += (HEADER + data.len()) as u64;
        rest = more;
    }
    if to == from {
        let Some(next) = next else { return Ok(None) };
        let whole = file.is_some() && bytes.is_empty() && next == from.segment + 1;
        output.gap = (!whole).then_some("output is missing here: the server fell too far behind");
        to = Position { segment: next, offset: 0 };
    }
    Ok(Some(Output { position: to.encode(), ..output }))
}

pub async fn discard_before(folder: &Folder, position: Position) {
    for segment in (0..position.segment).rev() {
        if tokio::fs::remove_file(folder.segment(segment)).await.is_err() {
            break;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_all(folder: &Folder) -> (Vec<u8>, usize) {
        let (mut data, mut gaps, mut position) = (Vec::new(), 0, Position::default());
        while let Some(output) = read(folder, position).unwrap() {
            data.extend(output.text.data());
            gaps += usize::from(output.gap.is_some());
            position = output.position.as_slice().into();
        }
        (data, gaps)
    }

    #[test]
    fn what_could_not_be_written_is_one_gap() {
        let temporary = tempfile::tempdir().unwrap();
        let folder = Folder(temporary.path().join("not yet"));
        let (tries, pieces) = (std::cell::Cell::new(0), Read::chain(&b"lost"[..], &b"lost"[..]).chain(&b"kept"[..]));
        Recorder::new(folder.clone()).record(pieces, || {
            if tries.replace(tries.get() + 1) == 1 {
                fs::create_dir(&folder.0).unwrap();
            }
        });
        assert_eq!((read_all(&folder), folder.segments().unwrap()), ((b"kept".to_vec(), 1), vec![0]));
    }

    #[test]
    fn output_is_whole_across_files_and_a_missing_file_is_a_gap() {
        let temporary = tempfile::tempdir().unwrap();
        let folder = Folder(temporary.path().into());
        let written = b"0123456789\xff\0\n".repeat(SEGMENT_BYTES / 6);
        Recorder::new(folder.clone()).record(written.as_slice(), || {});
        assert!(read_all(&folder) == (written.clone(), 0));

        fs::remove_file(folder.segment(1)).unwrap();
        let (data, gaps) = read_all(&folder);
        assert_eq!((written.len() - data.len(), gaps), (SEGMENT_BYTES, 1));
    }
}
