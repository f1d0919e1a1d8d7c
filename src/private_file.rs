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

/// Writes the file as `write` does, but does not wait for the disk.
pub fn write_without_sync(path: &Path, contents: impl AsRef<[u8]>) -> io::Result<()> {
    make_folder(parent_folder(path))?;
    replace_without_sync(path, contents)
}

/// Creates a folder and its missing parents, for their owner only.
pub fn make_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Writes the file as `write` does, but fails if the parent folder is missing.
pub fn replace(path: &Path, contents: impl AsRef<[u8]>) -> io::Result<()> {
    let file = write_temporary_file_beside(path, contents.as_ref())?;
    file.as_file().sync_data()?;
    file.persist(path)?;
    File::open(parent_folder(path))?.sync_all()
}

/// Writes the file as `replace` does, but does not wait for the disk. After a power cut, the file may be empty or old.
pub fn replace_without_sync(path: &Path, contents: impl AsRef<[u8]>) -> io::Result<()> {
    write_temporary_file_beside(path, contents.as_ref())?.persist(path)?;
    Ok(())
}

fn write_temporary_file_beside(path: &Path, contents: &[u8]) -> io::Result<NamedTempFile> {
    let mut file = NamedTempFile::new_in(parent_folder(path))?;
    file.write_all(contents)?;
    Ok(file)
}

fn parent_folder(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
