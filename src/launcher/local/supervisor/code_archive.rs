//! Receives a task's uploaded code into a replica's folder, and unpacks it from there into the task's code folder.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

use flate2::read::MultiGzDecoder;
use futures::StreamExt;
use tokio::io::AsyncWriteExt;

use crate::{
    domain::artifacts::code::UNPACKED_MARKER_FILE,
    launcher::{
        local::{missing_file::none_if_not_found, replica_folder::ReplicaFolder},
        session::{SessionInput, SessionInputStream},
    },
};

/// Writes the archive into the replica's folder. The file gets its final name only if exactly `size` bytes arrived.
pub async fn receive_archive(folder: &ReplicaFolder, size: u64, mut bytes: SessionInputStream) -> io::Result<()> {
    let partial_path = folder.code_archive_path().with_extension("part");
    let mut file = tokio::fs::File::create(&partial_path).await?;
    while let Some(SessionInput::Data(data)) = bytes.next().await {
        file.write_all(&data).await?;
    }
    file.flush().await?;

    if file.metadata().await?.len() != size {
        return Err(io::Error::other("the code archive arrived incomplete"));
    }
    tokio::fs::rename(partial_path, folder.code_archive_path()).await
}

/// Whether the code has been unpacked completely into `code_folder`.
pub fn is_unpacked(code_folder: &Path) -> bool {
    code_folder.join(UNPACKED_MARKER_FILE).exists()
}

/// Unpacks the replica's archive into `code_folder`, and deletes the archive.
///
/// The task's replicas share one code folder, so the archive is unpacked into a temporary folder beside the code
/// folder, and then renamed. If the code folder exists already without the code, the archive is unpacked directly into
/// it.
pub fn unpack_archive(folder: &ReplicaFolder, code_folder: &Path) -> io::Result<()> {
    let untar = |into: &Path| {
        tar::Archive::new(MultiGzDecoder::new(File::open(folder.code_archive_path())?)).unpack(into)?;
        fs::write(into.join(UNPACKED_MARKER_FILE), "")
    };

    if !code_folder.exists() {
        let staging = tempfile::tempdir_in(code_folder.parent().unwrap_or(code_folder))?;
        untar(&staging.path().join("code"))?;
        // Another replica may have been quicker.
        let _ = fs::rename(staging.path().join("code"), code_folder);
    }
    if !is_unpacked(code_folder) {
        untar(code_folder)?;
    }
    none_if_not_found(fs::remove_file(folder.code_archive_path())).map(drop)
}
