//! `yard cp`.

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
    cli::{ApiClient, CliError, GlobalFlags, Result, output::print::abbreviate_id},
    proto::DownloadFilesRequest,
};

#[derive(clap::Args)]
pub struct CopyArgs {
    /// A task and a path in it: absolute, or from the folder that it starts in
    #[arg(value_name = "ID:PATH")]
    source: String,
    /// Where to put it. In a folder that exists, it keeps its name
    #[arg(default_value = ".")]
    destination: PathBuf,
    /// The replica, such as worker-1 [default: the first]
    #[arg(long, value_name = "NAME")]
    replica: Option<String>,
    #[command(flatten)]
    pub common: GlobalFlags,
}

/// Calls `put` for each file or new folder of `from`, with its place in `to`. No link that is there already is
/// followed.
fn merge_folders(from: &Path, to: &Path, put: fn(&Path, &Path) -> io::Result<()>) -> io::Result<()> {
    match [from, to].map(|path| path.symlink_metadata().ok().map(|about| about.is_dir())) {
        [Some(true), Some(true)] => fs::read_dir(from)?.try_for_each(|entry| {
            entry.and_then(|entry| merge_folders(&entry.path(), &to.join(entry.file_name()), put))
        }),
        [Some(theirs), Some(ours)] if theirs != ours => {
            Err(io::Error::other(format!("{} is a folder on one side only", to.display())))
        }
        _ => put(from, to),
    }
}

/// The task wrote the archive, so it is unpacked apart, where it can reach nothing. `to` changes only if all came.
fn unpack_archive(archive: impl Read, to: &Path) -> io::Result<()> {
    let near =
        if to.is_dir() { to } else { to.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new(".")) };
    let (apart, mut archive) =
        (tempfile::Builder::new().prefix(".yard-cp-").tempdir_in(near)?, BufReader::new(archive));
    let (all, mut head) = (apart.path().join("all"), [0; 512]);
    archive.read_exact(&mut head)?;
    let is_folder = tar::Header::from_byte_slice(&head).entry_type().is_dir();
    let mut archive = tar::Archive::new(head.as_slice().chain(archive));
    archive.unpack(&all)?;
    // Whether all went well is told last.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    if is_folder {
        return merge_folders(&all, to, |_, _| Ok(()))
            .and_then(|()| merge_folders(&all, to, |from, to| fs::rename(from, to)));
    }
    fs::rename(fs::read_dir(&all)?.next().ok_or_else(|| io::Error::other("nothing came"))??.path(), to)
}

impl CopyArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let unusable = || {
            CliError::Message(
                "write ID:PATH first. To copy into a task, use --code, or scp with `yard ssh-config`".into(),
            )
        };
        let (id, path) = self.source.split_once(':').ok_or_else(unusable)?;
        if self.destination == Path::new("-") {
            return Err(CliError::Message(
                "name a file or a folder to copy to; for standard output, use `yard exec ID -- cat`".into(),
            ));
        }
        let (task, path) = (client.get_task(id).await?, if path.is_empty() { "." } else { path });
        let name = Path::new(path).file_name().map_or(abbreviate_id(&task.id).into(), PathBuf::from);
        let is_folder = self.destination.is_dir() || self.destination.as_os_str().as_encoded_bytes().ends_with(b"/");
        let to = if is_folder { self.destination.join(name) } else { self.destination.clone() };

        let request = DownloadFilesRequest {
            task_id: task.id,
            path: path.to_owned(),
            replica: self.replica.clone().unwrap_or_default(),
        };
        let (messages, ending) =
            (client.check_reply(client.tasks().download_files(request).await)?, Arc::new(OnceLock::new()));
        let (noted, style) =
            (ending.clone(), ProgressStyle::with_template("Copying {binary_bytes}").expect("the template is valid"));
        let bytes = messages
            .map_ok(|message| Bytes::from(message.data))
            .map_err(move |status| io::Error::other(noted.get_or_init(|| status).clone()));
        let progress = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
        let (archive, target) = (progress.wrap_read(SyncIoBridge::new(StreamReader::new(bytes))), to.clone());
        let unpacked = tokio::task::spawn_blocking(move || {
            target.parent().filter(|_| is_folder).map_or(Ok(()), fs::create_dir_all)?;
            unpack_archive(archive, &target)
        });
        match (unpacked.await.map_err(io::Error::from)?, ending.get()) {
            (_, Some(status)) => Err(client.rpc_error(status.clone())),
            (Err(error), None) => Err(CliError::Message(format!("{}: {error}", to.display()))),
            (Ok(()), None) => Ok(ExitCode::SUCCESS),
        }
    }
}
