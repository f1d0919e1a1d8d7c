//! Uploaded code on its way into a replica's folder, and from there into the task's.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

use flate2::read::MultiGzDecoder;
use futures::StreamExt;
use tokio::io::AsyncWriteExt;

use super::folder::Folder;
use crate::{
    domain::code::MARK,
    launcher::session::{Inflow, Inflows},
};

pub async fn receive(folder: &Folder, size: u64, mut bytes: Inflows) -> io::Result<()> {
    let part = folder.code().with_extension("part");
    let mut file = tokio::fs::File::create(&part).await?;
    while let Some(Inflow::Data(data)) = bytes.next().await {
        file.write_all(&data).await?;
    }
    file.flush().await?;
    if file.metadata().await?.len() != size {
        return Err(io::Error::other("not all of it could be read"));
    }
    tokio::fs::rename(part, folder.code()).await
}

pub fn is_unpacked(copy: &Path) -> bool {
    copy.join(MARK).exists()
}

/// The task's replicas share one `copy`, which appears whole. Only a folder that something else has made is filled in
/// place.
pub fn unpack(folder: &Folder, copy: &Path) -> io::Result<()> {
    let untar = |into: &Path| {
        tar::Archive::new(MultiGzDecoder::new(File::open(folder.code())?)).unpack(into)?;
        fs::write(into.join(MARK), "")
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
    super::folder::unless_missing(fs::remove_file(folder.code())).map(drop)
}
