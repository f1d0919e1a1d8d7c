//! This module has the rules for uploaded code: its ids, where a task's copy of the code is, and which archives are
//! safe to unpack.

use std::{
    cell::Cell,
    collections::BTreeMap,
    io::{self, Read},
    path::{Component, Path, PathBuf},
};

use flate2::read::MultiGzDecoder;
use tar::{Archive, Entry, EntryType};

use crate::{
    domain::{
        base::{
            error::require,
            path::{CODE_DIR, JOB_DIR},
            quantity::format_bytes,
        },
        quoted,
    },
    proto::{Task, TaskSpec},
};

pub const CODE_ID_PREFIX: &str = "sha256:";
pub const CODE_DIR_VARIABLE: &str = "YARD_CODE_DIR";
/// The file that marks a task's copy of its code as complete. No later attempt unpacks over a copy that has this file.
pub const UNPACKED_MARKER_FILE: &str = ".yard-unpacked";
pub const MAX_ARCHIVE_ENTRIES: usize = 200_000;
const MAX_TOTAL_NAME_BYTES: usize = 32 << 20;
/// The most bytes between the contents of two files in an archive: headers, long names, and the padding at the end.
const MAX_HEADER_BYTES: u64 = 1 << 20;

pub fn code_id_from_hash(sha256: &[u8]) -> String {
    format!("{CODE_ID_PREFIX}{}", hex::encode(sha256))
}

pub fn check_code_id(id: &str) -> Result<(), String> {
    let is_hash = |hash: &str| hash.len() == 64 && hash.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'));
    require(id.strip_prefix(CODE_ID_PREFIX).is_some_and(is_hash), || {
        format!("{} is not an id from UploadCode, which is {CODE_ID_PREFIX} and 64 hex digits", quoted(id))
    })
}

/// Returns the folder in which a task has its copy of the uploaded code, or `None` if the spec has no code.
///
/// The copy is in the task's job folder (`job_path`) if there is one, so that files written into the copy outlast the
/// task. A job folder that is not named after the task may be shared with other tasks, so in such a folder the copy's
/// name includes the start of the task's id. The default paths in `spec` must already be filled in.
pub fn code_folder(spec: &TaskSpec, task_id: &str) -> Option<String> {
    spec.code.as_ref().map(|_| match &spec.job_path {
        None => CODE_DIR.to_owned(),
        Some(job_path) if job_path.contains(task_id) => format!("{JOB_DIR}/code"),
        Some(_) => format!("{JOB_DIR}/code-{}", task_id.get(..8).unwrap_or(task_id)),
    })
}

impl Task {
    /// Returns the folder of the task's copy of its uploaded code, or `None` if the task has no code.
    pub fn code_folder(&self) -> Option<String> {
        let own_folder = code_folder(self.spec.as_ref()?, &self.id)?;
        Some(if self.inherited_code_folder.is_empty() { own_folder } else { self.inherited_code_folder.clone() })
    }
}

/// A reader that fails once it has read more than `remaining_bytes`. The limit is in a `Cell`, so that it can be raised
/// while the archive owns the reader.
struct ByteLimitedReader<'a, R> {
    inner: R,
    remaining_bytes: &'a Cell<u64>,
}

impl<R: Read> Read for ByteLimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        let remaining = self.remaining_bytes.get().checked_sub(count as u64);
        self.remaining_bytes
            .set(remaining.ok_or_else(|| io::Error::other("the archive has more than 1Mi that belongs to no file"))?);
        Ok(count)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum ArchiveEntryKind {
    Folder,
    File,
    Symlink,
}

fn quoted_path(path: &Path) -> String {
    quoted(&path.to_string_lossy())
}

/// Returns `path` without `.` components, or `None` if it is absolute or has `..` and so could leave the folder that
/// the archive is unpacked in.
fn contained_path(path: &Path) -> Option<PathBuf> {
    let names = path.components().filter(|part| *part != Component::CurDir);
    names.map(|part| matches!(part, Component::Normal(_)).then_some(part)).collect()
}

/// Checks that a symlink at `path` to `target` stays inside the folder that the archive is unpacked in.
///
/// `..` may only come at the start of the target. After a name, which may be another link, `..` could lead anywhere.
pub fn check_symlink(path: &Path, target: &Path) -> Result<(), String> {
    let mut parts = target.components().skip_while(|part| *part == Component::CurDir).peekable();
    let levels_up = std::iter::from_fn(|| parts.next_if_eq(&Component::ParentDir)).count();
    let stays_inside = levels_up < path.components().count() && parts.all(|part| matches!(part, Component::Normal(_)));
    require(stays_inside && target != Path::new(""), || {
        format!("the link {} leads to {}, which may be outside the folder", quoted_path(path), quoted_path(target))
    })
}

fn unreadable_archive_message(error: io::Error) -> String {
    format!("the upload is not a whole tar archive that is compressed with gzip: {error}")
}

/// Returns the kind of an archive's entry, or refuses an entry that is not safe to unpack. A hard link must lead to a
/// file among the `earlier_entries`.
fn check_entry_kind(
    entry: &Entry<impl Read>,
    path: &Path,
    earlier_entries: &BTreeMap<PathBuf, ArchiveEntryKind>,
) -> Result<ArchiveEntryKind, String> {
    let target = entry.link_name().map_err(unreadable_archive_message)?.unwrap_or_default();
    match entry.header().entry_type() {
        EntryType::Regular => Ok(ArchiveEntryKind::File),
        // If an entry that is not a regular file has a size, tar programs disagree about where the next entry starts.
        // The program that unpacks the archive could then see entries that were never checked.
        _ if entry.size() > 0 => Err(format!("{} has contents, but is not a regular file", quoted_path(path))),
        EntryType::Directory => Ok(ArchiveEntryKind::Folder),
        EntryType::Symlink => check_symlink(path, &target).map(|()| ArchiveEntryKind::Symlink),
        EntryType::Link => match contained_path(&target).and_then(|target| earlier_entries.get(&target)) {
            Some(ArchiveEntryKind::File) => Ok(ArchiveEntryKind::File),
            _ => Err(format!(
                "the link {} leads to {}, which is not a file in the archive",
                quoted_path(path),
                quoted_path(&target)
            )),
        },
        _ => Err(format!("{} is not a file, a folder or a link", quoted_path(path))),
    }
}

/// Checks that a gzipped tar archive is complete, within the limits, and cannot write outside the folder that it is
/// unpacked in. The check reads the whole archive and writes nothing.
pub fn check_archive(packed: impl Read, max_unpacked_bytes: u64) -> Result<(), String> {
    let remaining_bytes = Cell::new(MAX_HEADER_BYTES);
    let mut archive =
        Archive::new(ByteLimitedReader { inner: MultiGzDecoder::new(packed), remaining_bytes: &remaining_bytes });
    let mut kinds_by_path = BTreeMap::new();
    let mut unpacked_bytes = 0u64;
    let mut name_bytes = 0;

    for (index, entry) in archive.entries().map_err(unreadable_archive_message)?.enumerate() {
        let entry = entry.map_err(unreadable_archive_message)?;
        // Everything before this entry's contents that is not the contents of a file is headers and padding.
        let header_bytes = entry.raw_file_position().saturating_sub(unpacked_bytes);
        unpacked_bytes = unpacked_bytes.saturating_add(entry.size());
        require(unpacked_bytes <= max_unpacked_bytes && header_bytes <= MAX_ARCHIVE_ENTRIES as u64 * 4096, || {
            format!("unpacked, it is larger than the limit of {}", format_bytes(max_unpacked_bytes))
        })?;
        remaining_bytes.set(entry.size().saturating_add(MAX_HEADER_BYTES));

        let raw_path = entry.path().map_err(unreadable_archive_message)?;
        name_bytes += raw_path.as_os_str().len();
        require(index < MAX_ARCHIVE_ENTRIES && name_bytes <= MAX_TOTAL_NAME_BYTES, || {
            format!("the archive has more than the limit of {MAX_ARCHIVE_ENTRIES} files, or over 32Mi of file names")
        })?;

        // `git archive` starts with a global header, which names the commit.
        if entry.header().entry_type() == EntryType::XGlobalHeader && index == 0 {
            continue;
        }
        let path = contained_path(&raw_path)
            .ok_or_else(|| format!("the path {} leaves the folder", quoted_path(&raw_path)))?;
        let kind = check_entry_kind(&entry, &path, &kinds_by_path)?;
        // Only a folder may appear twice. The empty path is the top folder, which always exists.
        let existing_kind =
            kinds_by_path.get(&path).copied().or((path == Path::new("")).then_some(ArchiveEntryKind::Folder));
        let is_repeated_folder = existing_kind == Some(ArchiveEntryKind::Folder) && kind == ArchiveEntryKind::Folder;
        require(existing_kind.is_none() || is_repeated_folder, || {
            format!("the archive has {} twice", quoted_path(&raw_path))
        })?;
        kinds_by_path.insert(path, kind);
    }

    // The gzip checksum is at the very end, so the rest must be read too.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(unreadable_archive_message)?;

    // No entry may lie below a file or a symlink. Paths sort by component, so whatever lies below a path comes
    // directly after that path.
    let mut neighbours = kinds_by_path.iter().zip(kinds_by_path.keys().skip(1));
    match neighbours.find(|((path, kind), next)| **kind != ArchiveEntryKind::Folder && next.starts_with(path)) {
        Some(((path, _), next)) => {
            Err(format!("the path {} leads through {}, which is not a folder", quoted_path(next), quoted_path(path)))
        }
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use EntryType::*;
    use flate2::write::GzEncoder;

    use super::*;

    /// Builds a gzipped archive. Each entry is a type, a path, and either a link's target or a file's contents.
    fn pack_archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Default::default()));
        for &(kind, path, payload) in entries {
            let mut header = tar::Header::new_gnu();
            let is_link = matches!(kind, Symlink | Link);
            let (target, contents) = if is_link { (payload, "") } else { ("", payload) };
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
            header.set_entry_type(kind);
            header.set_size(contents.len() as u64);
            header.set_cksum();
            archive.append(&header, contents.as_bytes()).unwrap();
        }
        archive.into_inner().unwrap().finish().unwrap()
    }

    #[test]
    fn an_archive_that_tar_makes_of_a_folder_is_accepted() {
        let entries = [
            (Directory, "./", ""),
            (Regular, "./a/b..c", "1"),
            (Directory, "./a/", ""),
            (Symlink, "./a/up", "../a/b..c"),
            (Link, "./same", "./a/b..c"),
            (Symlink, "here", "."),
        ];
        assert_eq!(check_archive(pack_archive(&entries).as_slice(), 1), Ok(()));
    }

    #[test]
    fn an_archive_that_could_leave_the_folder_or_exceed_a_limit_is_refused() {
        let long = "x".repeat(2 << 20);
        let cases: [(&[_], &str); 14] = [
            (&[(Regular, "../a", "")], "leaves the folder"),
            (&[(Regular, "a/../../b", "")], "leaves the folder"),
            (&[(Regular, "/a", "")], "leaves the folder"),
            (&[(Symlink, "a", "/etc")], "outside the folder"),
            (&[(Symlink, "a/b", "../..")], "outside the folder"),
            (&[(Symlink, "a", "."), (Symlink, "b", "a/..")], "outside the folder"),
            (&[(Symlink, "a", "."), (Regular, "a-b", ""), (Symlink, "a/b", "..")], "leads through"),
            (&[(Symlink, "a/b", ".."), (Link, "c", "a/b")], "not a file in the archive"),
            (&[(Symlink, "a", "b"), (Regular, "a", "")], "twice"),
            (&[(Symlink, ".", "b")], "outside the folder"),
            (&[(Char, "a", "")], "not a file"),
            (&[(Directory, "a", "hidden")], "not a regular file"),
            (&[(Regular, "a", "123456"), (Regular, "b", "123456")], "larger than the limit"),
            (&[(GNULongName, "././@LongLink", &long), (Regular, "a", "")], "belongs to no file"),
        ];
        for (entries, expected) in cases {
            let refusal = check_archive(pack_archive(entries).as_slice(), 10).unwrap_err();
            assert!(refusal.contains(expected), "{refusal}");
        }
        let whole = pack_archive(&[(Regular, "a", "1")]);
        for damaged in [&whole[..whole.len() - 3], b"PK\x03\x04 a zip file"] {
            assert!(check_archive(damaged, 10).unwrap_err().contains("not a whole tar archive"));
        }
    }
}
