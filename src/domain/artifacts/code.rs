//! Uploaded code: its ids, where a task has its copy, and which archives are safe to unpack.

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
    proto::TaskSpec,
};

pub const CODE_ID_PREFIX: &str = "sha256:";
pub const CODE_DIR_VARIABLE: &str = "YARD_CODE_DIR";
/// A file in a copy that says that it is whole. No later attempt unpacks over it.
pub const UNPACKED_MARKER_FILE: &str = ".yard-unpacked";
pub const MAX_ARCHIVE_ENTRIES: usize = 200_000;
const MAX_TOTAL_NAME_BYTES: usize = 32 << 20;
/// What may stand between two files' contents: headers, long names, and the padding at the end.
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

/// In the job folder if there is one, so that what the task writes there lasts. `spec` has its paths filled in.
pub fn code_folder(spec: &TaskSpec, task_id: &str) -> Option<String> {
    spec.code.as_ref().map(|_| match &spec.job_path {
        None => CODE_DIR.to_owned(),
        Some(own) if own.contains(task_id) => format!("{JOB_DIR}/code"),
        Some(_) => format!("{JOB_DIR}/code-{}", task_id.get(..8).unwrap_or(task_id)),
    })
}

/// Fails rather than give more than is `left`.
struct ByteLimitedReader<'a, R> {
    inner: R,
    remaining_bytes: &'a Cell<u64>,
}

impl<R: Read> Read for ByteLimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        let left = self.remaining_bytes.get().checked_sub(count as u64);
        self.remaining_bytes.set(left.ok_or_else(|| io::Error::other("it has more than 1Mi that belongs to no file"))?);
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

fn contained_path(path: &Path) -> Option<PathBuf> {
    let names = path.components().filter(|part| *part != Component::CurDir);
    names.map(|part| matches!(part, Component::Normal(_)).then_some(part)).collect()
}

/// `..` may only lead a target. After a name it could follow another link, and go anywhere.
pub fn check_symlink(path: &Path, target: &Path) -> Result<(), String> {
    let mut parts = target.components().skip_while(|part| *part == Component::CurDir).peekable();
    let ups = std::iter::from_fn(|| parts.next_if_eq(&Component::ParentDir)).count();
    let stays = ups < path.components().count() && parts.all(|part| matches!(part, Component::Normal(_)));
    require(stays && target != Path::new(""), || {
        format!("the link {} leads to {}, which may be outside the folder", quoted_path(path), quoted_path(target))
    })
}

fn unreadable_archive_message(error: io::Error) -> String {
    format!("it is not a whole tar archive that is compressed with gzip: {error}")
}

fn check_entry_kind(
    entry: &Entry<impl Read>,
    path: &Path,
    earlier: &BTreeMap<PathBuf, ArchiveEntryKind>,
) -> Result<ArchiveEntryKind, String> {
    let target = entry.link_name().map_err(unreadable_archive_message)?.unwrap_or_default();
    match entry.header().entry_type() {
        EntryType::Regular => Ok(ArchiveEntryKind::File),
        // Programs disagree on whether such an entry's size counts, and so on where the next one is.
        _ if entry.size() > 0 => Err(format!("{} has contents, but is no plain file", quoted_path(path))),
        EntryType::Directory => Ok(ArchiveEntryKind::Folder),
        EntryType::Symlink => check_symlink(path, &target).map(|()| ArchiveEntryKind::Symlink),
        EntryType::Link
            if contained_path(&target).is_some_and(|target| earlier.get(&target) == Some(&ArchiveEntryKind::File)) =>
        {
            Ok(ArchiveEntryKind::File)
        }
        EntryType::Link => Err(format!(
            "the link {} leads to {}, which is no file of the folder",
            quoted_path(path),
            quoted_path(&target)
        )),
        _ => Err(format!("{} is not a file, a folder or a link", quoted_path(path))),
    }
}

/// Reads all of it, and writes nothing.
pub fn check_archive(packed: impl Read, most_unpacked: u64) -> Result<(), String> {
    let left = Cell::new(MAX_HEADER_BYTES);
    let mut archive = Archive::new(ByteLimitedReader { inner: MultiGzDecoder::new(packed), remaining_bytes: &left });
    let (mut kinds, mut unpacked, mut names) = (BTreeMap::new(), 0u64, 0);
    for (number, entry) in archive.entries().map_err(unreadable_archive_message)?.enumerate() {
        let entry = entry.map_err(unreadable_archive_message)?;
        let headers = entry.raw_file_position().saturating_sub(unpacked);
        unpacked = unpacked.saturating_add(entry.size());
        require(unpacked <= most_unpacked && headers <= MAX_ARCHIVE_ENTRIES as u64 * 4096, || {
            format!("unpacked, it is larger than the limit of {}", format_bytes(most_unpacked))
        })?;
        left.set(entry.size().saturating_add(MAX_HEADER_BYTES));
        let given = entry.path().map_err(unreadable_archive_message)?;
        names += given.as_os_str().len();
        require(number < MAX_ARCHIVE_ENTRIES && names <= MAX_TOTAL_NAME_BYTES, || {
            format!("it has more than the limit of {MAX_ARCHIVE_ENTRIES} files, or of 32Mi in their names")
        })?;
        // `git archive` starts with one, which names the commit.
        if entry.header().entry_type() == EntryType::XGlobalHeader && number == 0 {
            continue;
        }
        let path =
            contained_path(&given).ok_or_else(|| format!("the path {} leaves the folder", quoted_path(&given)))?;
        let kind = check_entry_kind(&entry, &path, &kinds)?;
        let is_taken = kinds.get(&path).copied().or((path == Path::new("")).then_some(ArchiveEntryKind::Folder));
        require(is_taken.is_none_or(|other| [other, kind] == [ArchiveEntryKind::Folder; 2]), || {
            format!("it has {} twice", quoted_path(&given))
        })?;
        kinds.insert(path, kind);
    }
    // The checksum is at the very end.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(unreadable_archive_message)?;
    // In this order, what lies below a path follows it at once.
    let mut neighbours = kinds.iter().zip(kinds.keys().skip(1));
    match neighbours.find(|((path, kind), next)| **kind != ArchiveEntryKind::Folder && next.starts_with(path)) {
        Some(((path, _), next)) => {
            Err(format!("the path {} leads through {}, which is no folder", quoted_path(next), quoted_path(path)))
        }
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use EntryType::*;
    use flate2::write::GzEncoder;

    use super::*;

    /// Each entry is a type, a path, and a target or the contents.
    fn pack_archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Default::default()));
        for &(kind, path, rest) in entries {
            let (mut header, is_link) = (tar::Header::new_gnu(), matches!(kind, Symlink | Link));
            let (target, contents) = if is_link { (rest, "") } else { ("", rest) };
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
    fn what_tar_makes_of_a_folder_passes() {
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
    fn whatever_could_leave_the_folder_or_pass_a_limit_is_refused() {
        let long = "x".repeat(2 << 20);
        let cases: [(&[_], &str); 14] = [
            (&[(Regular, "../a", "")], "leaves the folder"),
            (&[(Regular, "a/../../b", "")], "leaves the folder"),
            (&[(Regular, "/a", "")], "leaves the folder"),
            (&[(Symlink, "a", "/etc")], "outside the folder"),
            (&[(Symlink, "a/b", "../..")], "outside the folder"),
            (&[(Symlink, "a", "."), (Symlink, "b", "a/..")], "outside the folder"),
            (&[(Symlink, "a", "."), (Regular, "a-b", ""), (Symlink, "a/b", "..")], "leads through"),
            (&[(Symlink, "a/b", ".."), (Link, "c", "a/b")], "no file of the folder"),
            (&[(Symlink, "a", "b"), (Regular, "a", "")], "twice"),
            (&[(Symlink, ".", "b")], "outside the folder"),
            (&[(Char, "a", "")], "not a file"),
            (&[(Directory, "a", "hidden")], "no plain file"),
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
