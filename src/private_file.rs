//! Writes files that only their owner can read. Each write is atomic.

use std::{
    fs::{DirBuilder, File},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::Path,
};

use tempfile::NamedTempFile;

/// Writes the file, and returns once it is on disk. A missing parent folder is created, for its owner only.
pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> io::Result<()> {
    make_folder(parent_folder(path))?;
    replace(path, contents)
}

/// Creates a folder and its missing parents, for their owner only.
pub fn make_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Writes the file as `write` does, but fails if the parent folder is missing.
pub fn replace(path: &Path, contents: impl AsRef<[u8]>) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(parent_folder(path))?;
    file.write_all(contents.as_ref())?;
    file.as_file().sync_data()?;
    file.persist(path)?;
    File::open(parent_folder(path))?.sync_all()
}

fn parent_folder(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
