//! Packing a folder and uploading it, unless the server has it.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Read, Seek},
    path::{Path, PathBuf},
    time::Duration,
};

use flate2::{Compression, write::GzEncoder};
use futures::{StreamExt, future::ready, stream};
use ignore::WalkBuilder;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use sha2::{Digest, Sha256};
use tokio_util::io::ReaderStream;
use tonic::{Code, Status};
use tonic_types::StatusExt;

use super::{
    Client, Failure, Result,
    client::{may_pass, never_connected},
    paced::patiently,
    print,
};
use crate::{
    domain::{
        code::{self, ID_PREFIX, MARK, MAX_ENTRIES},
        time::backoff,
    },
    proto::UploadCodeRequest,
};

const CHUNK_BYTES: usize = 256 << 10;
const TRIES: u32 = 5;
const REMEDY: &str = "Name what to leave out in .yardignore";

pub fn is_id(code: &str) -> bool {
    code.starts_with(ID_PREFIX)
}

/// The walk would pass over such a file in silence, and send what it names.
fn check_ignore_files(folder: &Path) -> io::Result<()> {
    let is_unreadable = |file: &PathBuf| fs::read(file).is_ok_and(|bytes| str::from_utf8(&bytes).is_err());
    let found = [".gitignore", ".yardignore"].map(|name| folder.join(name)).into_iter().find(is_unreadable);
    found.map_or(Ok(()), |file| Err(io::Error::other(format!("{} is not UTF-8 text; save it as that", file.display()))))
}

/// From the folder, in the order of their names, each with its size.
fn entries(folder: &Path) -> io::Result<Vec<(PathBuf, u64)>> {
    fs::read_dir(folder)?;
    let in_repository = folder.ancestors().any(|folder| folder.join(".git").exists());
    let mut walk = WalkBuilder::new(folder);
    walk.hidden(false)
        .ignore(false)
        .require_git(in_repository)
        .parents(in_repository)
        .add_custom_ignore_filename(".yardignore");
    walk.sort_by_file_name(Ord::cmp).filter_entry(|entry| entry.file_name() != ".git" && entry.file_name() != MARK);
    let mut entries = Vec::new();
    check_ignore_files(folder)?;
    for entry in walk.build().skip(1) {
        let entry = entry.map_err(io::Error::other)?;
        let (path, about) =
            (entry.path().strip_prefix(folder).map_err(io::Error::other)?, entry.metadata().map_err(io::Error::other)?);
        if about.is_dir() {
            check_ignore_files(entry.path())?;
        } else if about.is_symlink() {
            code::check_symlink(path, &fs::read_link(entry.path())?)
                .map_err(|why| io::Error::other(format!("{why}. {REMEDY}")))?;
        }
        if about.is_file() || about.is_dir() || about.is_symlink() {
            entries.push((path.to_owned(), if about.is_file() { about.len() } else { 0 }));
        }
        if entries.len() > MAX_ENTRIES {
            return Err(io::Error::other(format!("it has more than the limit of {MAX_ENTRIES} files. {REMEDY}")));
        }
    }
    Ok(entries)
}

/// It shows only on a terminal.
fn bar(what: &'static str, bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {binary_bytes}/{binary_total_bytes}")
        .expect("the template is valid");
    ProgressBar::new(bytes).with_style(style).with_message(what).with_finish(ProgressFinish::AndClear)
}

/// The same files give the same bytes, whoever owns them and whenever they were changed. Returns their id too.
fn pack(folder: &Path, entries: &[(PathBuf, u64)]) -> io::Result<(File, String)> {
    let progress = bar("Packing", entries.iter().map(|(_, size)| size).sum());
    let mut archive = tar::Builder::new(GzEncoder::new(BufWriter::new(tempfile::tempfile()?), Compression::new(3)));
    archive.mode(tar::HeaderMode::Deterministic);
    archive.follow_symlinks(false);
    for (path, _) in entries {
        let mut add = || {
            let (source, mut header) = (folder.join(path), tar::Header::new_gnu());
            let about = source.symlink_metadata()?;
            if !about.is_file() {
                return archive.append_path_with_name(source, path);
            }
            header.set_metadata_in_mode(&about, tar::HeaderMode::Deterministic);
            let mut contents = File::open(source)?.take(about.len());
            archive.append_data(&mut header, path, progress.wrap_read(&mut contents))?;
            if contents.limit() > 0 { Err(io::Error::other("it shrank while it was being packed")) } else { Ok(()) }
        };
        add().map_err(|error| io::Error::other(format!("{}: {error}", path.display())))?;
    }
    let (mut file, mut hash) = (archive.into_inner()?.finish()?.into_inner()?, Sha256::new());
    file.rewind()?;
    let mut buffer = vec![0; CHUNK_BYTES];
    while let count @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok((file, code::id_of(&hash.finalize())))
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Returns the id. With `only_check`, nothing is sent.
pub async fn upload(client: &Client, named: &Path, only_check: bool) -> Result<String> {
    let failed = |error: io::Error| Failure::Input(format!("code: {}: {error}", named.display()));
    let folder = named.canonicalize().map_err(failed)?;
    let (folder, entries) =
        blocking(move || entries(&folder).map(|entries| (folder, entries))).await.map_err(failed)?;
    if entries.is_empty() {
        print::note(format_args!("{} has nothing that is not ignored.", named.display()));
    }
    let largest =
        entries.iter().max_by_key(|(_, size)| *size).map(|(path, _)| path.display().to_string()).unwrap_or_default();
    let refused = |status: Status| match status
        .get_details_bad_request()
        .and_then(|details| details.field_violations.into_iter().next())
    {
        Some(fault) => {
            failed(io::Error::other(format!("{}. {REMEDY}; the largest file is {largest}", fault.description)))
        }
        None => client.failure(status),
    };
    let ask = async |request| client.tasks().upload_code(stream::iter([request])).await;
    let unpacked_size = entries.iter().map(|(_, size)| *size as i64).sum();
    patiently(async || ask(UploadCodeRequest { unpacked_size, ..UploadCodeRequest::default() }).await)
        .await
        .map_err(refused)?;

    let (mut file, id) = blocking(move || pack(&folder, &entries)).await.map_err(failed)?;
    let first = UploadCodeRequest {
        id: id.clone(),
        size: file.metadata().map_err(failed)?.len() as i64,
        ..UploadCodeRequest::default()
    };
    for tries in 1.. {
        let sent = match ask(first.clone()).await {
            Err(status) if status.code() == Code::NotFound && only_check => break,
            Err(status) if status.code() == Code::NotFound => {
                file.rewind().map_err(failed)?;
                let (progress, file) =
                    (bar("Uploading", first.size as u64), tokio::fs::File::from_std(file.try_clone().map_err(failed)?));
                // What a failed read leaves out fails the server's check of the id.
                let chunks = ReaderStream::with_capacity(file, CHUNK_BYTES).filter_map(|chunk| ready(chunk.ok())).map(
                    move |data| {
                        progress.inc(data.len() as u64);
                        UploadCodeRequest { data: data.into(), ..UploadCodeRequest::default() }
                    },
                );
                let sent = client.uploads().upload_code(stream::iter([first.clone()]).chain(chunks)).await;
                sent.inspect(|_| {
                    print::note(format_args!(
                        "Uploaded {}, {}.",
                        named.display(),
                        indicatif::HumanBytes(first.size as u64)
                    ))
                })
            }
            known => known,
        };
        match sent {
            Ok(_) => break,
            Err(status) if may_pass(&status) && !never_connected(&status) && tries < TRIES => {}
            Err(status) => return Err(refused(status)),
        }
        tokio::time::sleep(backoff(Duration::from_millis(200), Duration::from_secs(3), tries)).await;
    }
    Ok(id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ignore_file_that_cannot_be_read_is_refused_by_name() {
        for name in [".yardignore", "sub/.gitignore"] {
            let folder = tempfile::tempdir().unwrap();
            fs::create_dir(folder.path().join("sub")).unwrap();
            fs::write(folder.path().join(name), b"\xff\xfek\0e\0y\0").unwrap();
            assert!(entries(folder.path()).unwrap_err().to_string().contains(&format!("{name} is not UTF-8")));
        }
    }
}
