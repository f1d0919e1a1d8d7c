//! Packs the folder given to `--code` into an archive, and uploads the archive unless the server already has it.

use std::{
    fs::File,
    io::{self, BufWriter, Read, Seek},
    path::{Path, PathBuf},
    time::Duration,
};

use flate2::{Compression, write::GzEncoder};
use futures::{StreamExt, future::ready, stream};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use sha2::{Digest, Sha256};
use tokio_util::io::ReaderStream;
use tonic::{Code, Response, Status};
use tonic_types::StatusExt;

use super::code_files::{YARDIGNORE_HINT, entries_to_upload};
use crate::{
    cli::{
        ApiClient, CliError, Result,
        client::{is_connect_error, is_retryable, rate_limit_retry::retry_if_rate_limited},
        output::print,
    },
    domain::{
        artifacts::{code, code::CODE_ID_PREFIX},
        base::{amount::format_count, time::backoff},
    },
    proto::{UploadCodeRequest, UploadCodeResponse},
};

const CHUNK_BYTES: usize = 256 << 10;
const MAX_UPLOAD_TRIES: u32 = 5;

/// Returns whether a spec's `code` is the id of an uploaded archive, and not the path of a folder.
pub fn is_code_id(code: &str) -> bool {
    code.starts_with(CODE_ID_PREFIX)
}

/// Creates a progress bar that counts bytes. It is drawn only on a terminal.
fn byte_progress_bar(label: &'static str, total_bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {binary_bytes}/{binary_total_bytes}")
        .expect("the template is valid");
    ProgressBar::new(total_bytes).with_style(style).with_message(label).with_finish(ProgressFinish::AndClear)
}

/// A file, folder or symlink to upload.
struct UploadEntry {
    /// The entry's path on this machine.
    source: PathBuf,
    /// The entry's path in the archive.
    path: PathBuf,
    size: u64,
}

/// Lists what is uploaded from the folder `given_path`.
fn list_entries(given_path: &Path) -> io::Result<Vec<UploadEntry>> {
    let folder = given_path.canonicalize()?;
    let entries = entries_to_upload(&folder)?.into_iter();
    Ok(entries.map(|(path, size)| UploadEntry { source: folder.join(&path), path, size }).collect())
}

/// Packs `entries` into a temporary `.tar.gz` file, and returns the file and its code id, which is its hash.
///
/// The same files always give the same archive, whoever owns them and whenever they were last changed.
fn pack_archive(entries: &[UploadEntry]) -> io::Result<(File, String)> {
    let progress = byte_progress_bar("Packing", entries.iter().map(|entry| entry.size).sum());
    let mut archive = tar::Builder::new(GzEncoder::new(BufWriter::new(tempfile::tempfile()?), Compression::new(3)));
    archive.mode(tar::HeaderMode::Deterministic);
    archive.follow_symlinks(false);
    for UploadEntry { source, path, .. } in entries {
        let mut append_entry = || {
            let metadata = source.symlink_metadata()?;
            if !metadata.is_file() {
                return archive.append_path_with_name(source, path);
            }
            let mut header = tar::Header::new_gnu();
            header.set_metadata_in_mode(&metadata, tar::HeaderMode::Deterministic);
            let mut contents = File::open(source)?.take(metadata.len());
            archive.append_data(&mut header, path, progress.wrap_read(&mut contents))?;
            if contents.limit() > 0 {
                Err(io::Error::other("the file shrank while it was being packed"))
            } else {
                Ok(())
            }
        };
        append_entry().map_err(|error| io::Error::other(format!("{}: {error}", path.display())))?;
    }

    let mut file = archive.into_inner()?.finish()?.into_inner()?;
    let mut hash = Sha256::new();
    file.rewind()?;
    let mut buffer = vec![0; CHUNK_BYTES];
    while let count @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok((file, code::code_id_from_hash(&hash.finalize())))
}

async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Uploads the files of one or more folders as one archive, and returns its code id, the hash by which a spec names the
/// archive. With `dry_run`, the server checks the size but receives no files. Messages name only the first folder.
pub async fn upload_folders(client: &ApiClient, folders: &[PathBuf], dry_run: bool) -> Result<String> {
    let error_in = |folder: &Path, error: io::Error| CliError::Message(format!("code: {}: {error}", folder.display()));
    let mut entries = Vec::new();
    for folder in folders {
        let listed = folder.clone();
        entries.extend(run_blocking(move || list_entries(&listed)).await.map_err(|error| error_in(folder, error))?);
    }
    let given_path = &folders[0];
    let folder_error = |error| error_in(given_path, error);
    if entries.is_empty() {
        print::stderr_line(format_args!(
            "{} has nothing to upload: it is empty, or all its files are ignored.",
            given_path.display()
        ));
    }

    if dry_run && !entries.is_empty() {
        print_upload_list(given_path, &entries);
    }

    let largest_file =
        entries.iter().max_by_key(|entry| entry.size).map(|entry| entry.path.display().to_string()).unwrap_or_default();
    let upload_error = |status: Status| {
        let details = status.get_details_bad_request();
        match details.and_then(|details| details.field_violations.into_iter().next()) {
            Some(violation) => {
                let problem =
                    format!("{}. {YARDIGNORE_HINT}; the largest file is {largest_file}", violation.description);
                folder_error(io::Error::other(problem))
            }
            None => client.rpc_error(status),
        }
    };

    // The server checks the size first, so that no time is spent on packing a folder that is too large.
    let send_without_data = async |request| client.tasks().upload_code(stream::iter([request])).await;
    let unpacked_size = entries.iter().map(|entry| entry.size as i64).sum();
    let check_size =
        async || send_without_data(UploadCodeRequest { unpacked_size, ..UploadCodeRequest::default() }).await;
    retry_if_rate_limited(check_size).await.map_err(upload_error)?;

    let (mut file, id) = run_blocking(move || pack_archive(&entries)).await.map_err(folder_error)?;
    let header = UploadCodeRequest {
        id: id.clone(),
        size: file.metadata().map_err(folder_error)?.len() as i64,
        ..UploadCodeRequest::default()
    };

    for tries in 1.. {
        // A header with no data asks whether the server has the archive. NOT_FOUND means that it does not.
        let outcome = match send_without_data(header.clone()).await {
            Err(status) if status.code() == Code::NotFound && dry_run => break,
            Err(status) if status.code() == Code::NotFound => {
                file.rewind().map_err(folder_error)?;
                let file = file.try_clone().map_err(folder_error)?;
                send_archive(client, &header, file, given_path).await
            }
            outcome => outcome,
        };
        match outcome {
            Ok(_) => break,
            Err(status) if is_retryable(&status) && !is_connect_error(&status) && tries < MAX_UPLOAD_TRIES => {}
            Err(status) => return Err(upload_error(status)),
        }
        tokio::time::sleep(backoff(Duration::from_millis(200), Duration::from_secs(3), tries)).await;
    }
    Ok(id)
}

/// Lists on stderr the files among the `entries` of the folder `given_path`.
fn print_upload_list(given_path: &Path, entries: &[UploadEntry]) {
    let files = Vec::from_iter(entries.iter().filter(|entry| entry.source.is_symlink() || !entry.source.is_dir()));
    let count = format_count(files.len() as u64, "file");
    let total_size = HumanBytes(files.iter().map(|file| file.size).sum());
    print::stderr_line(format_args!("The upload of {} would have {count} ({total_size}):", given_path.display()));
    for UploadEntry { path, size, .. } in files {
        let path = print::sanitize_for_terminal(&path.to_string_lossy());
        print::stderr_line(format_args!("{:>12}  {path}", HumanBytes(*size).to_string()));
    }
}

/// Sends `header` and then the archive in `file`, with a progress bar. `folder` is used only in the printed message.
async fn send_archive(
    client: &ApiClient,
    header: &UploadCodeRequest,
    file: File,
    folder: &Path,
) -> std::result::Result<Response<UploadCodeResponse>, Status> {
    let size = header.size as u64;
    let progress = byte_progress_bar("Uploading", size);
    // A failed read can be ignored here, because the server refuses an archive whose hash does not match its id.
    let chunks = ReaderStream::with_capacity(tokio::fs::File::from_std(file), CHUNK_BYTES)
        .filter_map(|chunk| ready(chunk.ok()))
        .map(move |data| {
            progress.inc(data.len() as u64);
            UploadCodeRequest { data: data.into(), ..UploadCodeRequest::default() }
        });

    let reply = client.tasks_without_timeout().upload_code(stream::iter([header.clone()]).chain(chunks)).await?;
    print::stderr_line(format_args!("Uploaded the folder {} ({}).", folder.display(), HumanBytes(size)));
    Ok(reply)
}
