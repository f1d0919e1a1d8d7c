//! Files that only their owner may read, and that are there whole or not at all.

use std::{
    fs::{DirBuilder, File},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::Path,
};

use tempfile::NamedTempFile;

/// Returns once it is on disk. A missing folder is made, as private as the file.
pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> io::Result<()> {
    make_folder(parent_folder(path))?;
    replace(path, contents)
}

pub fn make_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// As `write`, but only in a folder that exists.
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
