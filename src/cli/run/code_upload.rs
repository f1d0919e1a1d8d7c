//! Packing a folder and uploading it, unless the server has it.

use std::{
    fs::File,
    io::{self, BufWriter, Read, Seek},
    path::{Path, PathBuf},
    time::Duration,
};

use flate2::{Compression, write::GzEncoder};
use futures::{StreamExt, future::ready, stream};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use sha2::{Digest, Sha256};
use tokio_util::io::ReaderStream;
use tonic::{Code, Status};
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
        base::time::backoff,
    },
    proto::UploadCodeRequest,
};

const CHUNK_BYTES: usize = 256 << 10;
const MAX_UPLOAD_TRIES: u32 = 5;

pub fn is_code_id(code: &str) -> bool {
    code.starts_with(CODE_ID_PREFIX)
}

/// It shows only on a terminal.
fn byte_progress_bar(what: &'static str, bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {binary_bytes}/{binary_total_bytes}")
        .expect("the template is valid");
    ProgressBar::new(bytes).with_style(style).with_message(what).with_finish(ProgressFinish::AndClear)
}

/// The same files give the same bytes, whoever owns them and whenever they were changed. Returns their id too.
fn pack_archive(folder: &Path, entries: &[(PathBuf, u64)]) -> io::Result<(File, String)> {
    let progress = byte_progress_bar("Packing", entries.iter().map(|(_, size)| size).sum());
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
    Ok((file, code::code_id_from_hash(&hash.finalize())))
}

async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Returns the id. With `only_check`, nothing is sent.
pub async fn upload_folder(client: &ApiClient, named: &Path, only_check: bool) -> Result<String> {
    let failed = |error: io::Error| CliError::Message(format!("code: {}: {error}", named.display()));
    let folder = named.canonicalize().map_err(failed)?;
    let (folder, entries) =
        run_blocking(move || entries_to_upload(&folder).map(|entries| (folder, entries))).await.map_err(failed)?;
    if entries.is_empty() {
        print::stderr_line(format_args!("{} has nothing that is not ignored.", named.display()));
    }
    let largest =
        entries.iter().max_by_key(|(_, size)| *size).map(|(path, _)| path.display().to_string()).unwrap_or_default();
    let refused = |status: Status| match status
        .get_details_bad_request()
        .and_then(|details| details.field_violations.into_iter().next())
    {
        Some(fault) => {
            failed(io::Error::other(format!("{}. {YARDIGNORE_HINT}; the largest file is {largest}", fault.description)))
        }
        None => client.rpc_error(status),
    };
    let ask = async |request| client.tasks().upload_code(stream::iter([request])).await;
    let unpacked_size = entries.iter().map(|(_, size)| *size as i64).sum();
    retry_if_rate_limited(async || ask(UploadCodeRequest { unpacked_size, ..UploadCodeRequest::default() }).await)
        .await
        .map_err(refused)?;

    let (mut file, id) = run_blocking(move || pack_archive(&folder, &entries)).await.map_err(failed)?;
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
                let (progress, file) = (
                    byte_progress_bar("Uploading", first.size as u64),
                    tokio::fs::File::from_std(file.try_clone().map_err(failed)?),
                );
                // What a failed read leaves out fails the server's check of the id.
                let chunks = ReaderStream::with_capacity(file, CHUNK_BYTES).filter_map(|chunk| ready(chunk.ok())).map(
                    move |data| {
                        progress.inc(data.len() as u64);
                        UploadCodeRequest { data: data.into(), ..UploadCodeRequest::default() }
                    },
                );
                let sent =
                    client.tasks_without_timeout().upload_code(stream::iter([first.clone()]).chain(chunks)).await;
                sent.inspect(|_| {
                    print::stderr_line(format_args!(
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
            Err(status) if is_retryable(&status) && !is_connect_error(&status) && tries < MAX_UPLOAD_TRIES => {}
            Err(status) => return Err(refused(status)),
        }
        tokio::time::sleep(backoff(Duration::from_millis(200), Duration::from_secs(3), tries)).await;
    }
    Ok(id)
}
