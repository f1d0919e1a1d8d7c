//! Reads and writes the file in which `yard login` saves a server's address and the credentials for it.

use std::{fs, io, path::PathBuf};

use super::ConnectionSettings;
use crate::{
    cli::{CliError, Result},
    private_file,
};

/// Returns where the login is saved, or `None` if the user has no home folder.
pub fn login_file_path() -> Option<PathBuf> {
    Some(dirs::config_dir()?.join("marshalyard/login.json"))
}

/// Reads the login that `yard login` saved, if there is one.
pub fn load_saved_login() -> Result<Option<ConnectionSettings>> {
    let Some(file) = login_file_path().filter(|file| file.exists()) else { return Ok(None) };
    let login = fs::read(&file).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
    login.map_err(|error| CliError::Message(format!("{}: {error}; `yard logout` removes this file", file.display())))
}

/// Saves a login in a file that only the user can read, and returns the file's path.
pub fn save_login(login: &ConnectionSettings) -> io::Result<PathBuf> {
    let file = login_file_path().ok_or_else(|| io::Error::other("there is no home folder"))?;
    private_file::write(&file, serde_json::to_string(login)? + "\n").map(|()| file)
}
