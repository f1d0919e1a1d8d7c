//! Uploaded code on its way into a replica's folder, and from there into the task's.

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
        local::replica_folder::ReplicaFolder,
        session::{SessionInput, SessionInputStream},
    },
};

pub async fn receive_archive(folder: &ReplicaFolder, size: u64, mut bytes: SessionInputStream) -> io::Result<()> {
    let part = folder.code_archive_path().with_extension("part");
    let mut file = tokio::fs::File::create(&part).await?;
    while let Some(SessionInput::Data(data)) = bytes.next().await {
        file.write_all(&data).await?;
    }
    file.flush().await?;
    if file.metadata().await?.len() != size {
        return Err(io::Error::other("not all of it could be read"));
    }
    tokio::fs::rename(part, folder.code_archive_path()).await
}

pub fn is_unpacked(copy: &Path) -> bool {
    copy.join(UNPACKED_MARKER_FILE).exists()
}

/// The task's replicas share one `copy`, which appears whole. Only a folder that something else has made is filled in
/// place.
pub fn unpack_archive(folder: &ReplicaFolder, copy: &Path) -> io::Result<()> {
    let untar = |into: &Path| {
        tar::Archive::new(MultiGzDecoder::new(File::open(folder.code_archive_path())?)).unpack(into)?;
        fs::write(into.join(UNPACKED_MARKER_FILE), "")
    };
    if !copy.exists() {
        let beside = tempfile::tempdir_in(copy.parent().unwrap_or(copy))?;
        untar(&beside.path().join("code"))?;
        // Another replica may have been quicker.
        let _ = fs::rename(beside.path().join("code"), copy);
    }
    if !is_unpacked(copy) {
        untar(copy)?;
    }
    crate::launcher::local::replica_folder::none_if_not_found(fs::remove_file(folder.code_archive_path())).map(drop)
}
