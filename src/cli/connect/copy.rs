//! Implements `yard cp`, which downloads a file or a folder from a task as a tar archive and unpacks it.

use std::{
    fs,
    io::{self, BufReader, Read},
    path::{Path, PathBuf},
    process::ExitCode,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use futures::TryStreamExt;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::{
    cli::{
        ApiClient, CliError, GlobalFlags, Result,
        output::print::abbreviate_id,
        report_error,
        tasks::sweep::{TaskOrSweep, find_task_or_sweep, list_jobs},
    },
    proto::DownloadFilesRequest,
};

/// The arguments of `yard cp`.
#[derive(clap::Args)]
pub struct CopyArgs {
    /// The task's name or id, and the path to copy. The path is absolute, or relative to the folder that the task
    /// starts in. It may be a pattern with * or ?, in quotes. For a sweep, each job's copy goes into a folder that is
    /// named after the job's id
    #[arg(value_name = "ID:PATH")]
    source: String,
    /// Where to put the copy. If this is an existing folder, the copy goes into it under its own name
    #[arg(default_value = ".")]
    destination: PathBuf,
    /// The replica (one pod or process of the task) to copy from, such as worker-1 [default: the first]
    #[arg(long, value_name = "NAME")]
    replica: Option<String>,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

/// Walks `from` and `to` together, and calls `place` with the source and the destination of each file, and of each
/// folder that `to` lacks. Symbolic links are never followed, not even links that already exist under `to`.
fn merge_folders(from: &Path, to: &Path, place: fn(&Path, &Path) -> io::Result<()>) -> io::Result<()> {
    match [from, to].map(|path| path.symlink_metadata().ok().map(|metadata| metadata.is_dir())) {
        [Some(true), Some(true)] => fs::read_dir(from)?.try_for_each(|entry| {
            entry.and_then(|entry| merge_folders(&entry.path(), &to.join(entry.file_name()), place))
        }),
        [Some(from_is_folder), Some(to_is_folder)] if from_is_folder != to_is_folder => Err(io::Error::other(format!(
            "{} is a folder on one side of the copy and a file on the other",
            to.display()
        ))),
        _ => place(from, to),
    }
}

/// Splits a path before its first part that has a wildcard, into a folder and a pattern. The pattern is empty if the
/// path has no wildcard.
fn split_off_pattern(path: &str) -> (&str, &str) {
    let Some(wildcard) = path.find(['*', '?']) else { return (path, "") };
    match path[..wildcard].rfind('/') {
        Some(slash) => (&path[..slash.max(1)], &path[slash + 1..]),
        None => (".", path),
    }
}

/// Unpacks an archive that holds one file or one folder, and puts that file or folder at the path `to`. If the archive
/// `holds_matches` of a pattern, they go into the folder `to`.
///
/// The task wrote the archive, so it cannot be trusted. It is first unpacked into a temporary folder, where it can
/// overwrite nothing, and `to` changes only after the whole archive has arrived.
fn unpack_archive(archive: impl Read, to: &Path, holds_matches: bool) -> io::Result<()> {
    let staging_parent =
        if to.is_dir() { to } else { to.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new(".")) };
    let staging = tempfile::Builder::new().prefix(".yard-cp-").tempdir_in(staging_parent)?;
    let unpacked = staging.path().join("all");

    let mut archive = BufReader::new(archive);
    let mut first_header = [0; 512];
    archive.read_exact(&mut first_header)?;
    let is_folder = holds_matches || tar::Header::from_byte_slice(&first_header).entry_type().is_dir();
    let mut archive = tar::Archive::new(first_header.as_slice().chain(archive));
    archive.unpack(&unpacked)?;
    // The stream is read to its end, because only its end says whether the download succeeded.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;

    if is_folder {
        // The first pass moves nothing, so that a conflict is found before `to` changes.
        merge_folders(&unpacked, to, |_, _| Ok(()))?;
        return merge_folders(&unpacked, to, |from, to| fs::rename(from, to));
    }
    let file = fs::read_dir(&unpacked)?.next().ok_or_else(|| io::Error::other("the server sent no file"))??;
    fs::rename(file.path(), to)
}

impl CopyArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let malformed_source = || {
            CliError::Message(
                "write ID:PATH first. To copy into a task, use --code, or scp with `yard ssh-config`".into(),
            )
        };
        let (id, path) = self.source.split_once(':').ok_or_else(malformed_source)?;
        if self.destination == Path::new("-") {
            return Err(CliError::Message(
                "name a file or a folder to copy to; for standard output, use `yard exec ID -- cat`".into(),
            ));
        }

        let path = if path.is_empty() { "." } else { path };
        let sweep = match find_task_or_sweep(client, id).await? {
            TaskOrSweep::Task(task) => {
                let is_folder =
                    self.destination.is_dir() || self.destination.as_os_str().as_encoded_bytes().ends_with(b"/");
                return self.copy_from_task(client, &task.id, path, &self.destination, is_folder).await;
            }
            TaskOrSweep::Sweep(sweep) => sweep,
        };

        let mut jobs = list_jobs(client, &sweep).await?;
        jobs.retain(|job| job.start_time.is_some());
        if jobs.is_empty() {
            return Err(CliError::Message(format!("no job of sweep {id} has run, so it has no files")));
        }
        let mut code = ExitCode::SUCCESS;
        for job in jobs.iter().rev() {
            let short_id = abbreviate_id(&job.id);
            // A path that has no name of its own is copied under the job's id in any case.
            let has_name = Path::new(path).file_name().is_some();
            let folder = if has_name { self.destination.join(short_id) } else { self.destination.clone() };
            if let Err(error) = self.copy_from_task(client, &job.id, path, &folder, true).await {
                code = report_error(&CliError::Message(format!("{short_id}: {error}")));
            }
        }
        Ok(code)
    }

    /// Copies a task's `path` to `destination`, or with `copies_into_folder` into that folder under the path's name.
    /// The matches of a pattern always go into `destination`.
    async fn copy_from_task(
        &self,
        client: &ApiClient,
        task_id: &str,
        path: &str,
        destination: &Path,
        copies_into_folder: bool,
    ) -> Result<ExitCode> {
        let name = Path::new(path).file_name().map_or(abbreviate_id(task_id).into(), PathBuf::from);
        let (path, pattern) = split_off_pattern(path);
        let is_pattern = !pattern.is_empty();
        let to = if copies_into_folder && !is_pattern { destination.join(name) } else { destination.to_owned() };

        let request = DownloadFilesRequest {
            task_id: task_id.to_owned(),
            path: path.to_owned(),
            pattern: pattern.to_owned(),
            replica: self.replica.clone().unwrap_or_default(),
        };
        let messages = client.check_reply(client.tasks().download_files(request).await)?;

        // The unpacker sees only I/O errors, so the status of a failed stream is kept for the error message.
        let stream_error = Arc::new(OnceLock::new());
        let error_slot = stream_error.clone();
        let bytes = messages
            .map_ok(|message| Bytes::from(message.data))
            .map_err(move |status| io::Error::other(error_slot.get_or_init(|| status).clone()));
        let style = ProgressStyle::with_template("Copying {binary_bytes}").expect("the template is valid");
        let progress = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
        let archive = progress.wrap_read(SyncIoBridge::new(StreamReader::new(bytes)));

        let target = to.clone();
        let unpacking = tokio::task::spawn_blocking(move || {
            if copies_into_folder && let Some(parent) = target.parent() {
                fs::create_dir_all(parent)?;
            }
            unpack_archive(archive, &target, is_pattern)
        });
        match (unpacking.await.map_err(io::Error::from)?, stream_error.get()) {
            (_, Some(status)) => Err(client.rpc_error(status.clone())),
            (Err(error), None) => Err(CliError::Message(format!("{}: {error}", to.display()))),
            (Ok(()), None) => Ok(ExitCode::SUCCESS),
        }
    }
}
