//! Puts a Host block into the user's `~/.ssh/config`.
//!
//! When an option is set twice OpenSSH takes the first value, so the block goes to the top of the file. The block is
//! followed by `Host *`, so that options at the start of the user's own text still apply to every host.

use std::{fs, io, path::PathBuf};

use memchr::memmem;

use super::keys::file_error;
use crate::{
    cli::{CliError, Result},
    private_file,
};

/// Installs `block`, replacing an earlier block for the same `hosts`. Returns the path of the configuration file.
pub fn install_host_block(hosts: &str, block: &str) -> Result<PathBuf> {
    let home = std::env::home_dir().ok_or_else(|| CliError::Message("there is no home folder; set HOME".into()))?;
    let file = home.join(".ssh/config");
    // The file may be a symbolic link into a repository of dotfiles, so the link's target is what gets replaced.
    let target = file.canonicalize().unwrap_or(file.clone());
    let contents = match fs::read(&target) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        read => read.map_err(file_error(&file))?,
    };

    let earlier_permissions = fs::metadata(&target).map(|metadata| metadata.permissions());
    private_file::write(&target, with_host_block(contents, hosts, block)).map_err(file_error(&file))?;
    if let Ok(permissions) = earlier_permissions {
        fs::set_permissions(&target, permissions).map_err(file_error(&file))?;
    }
    Ok(file)
}

/// Returns `contents` with `block` at the top between marker comments, and without any earlier block for `hosts`.
fn with_host_block(mut contents: Vec<u8>, hosts: &str, block: &str) -> Vec<u8> {
    let first_line = format!("# Start of what `yard ssh-config --install` wrote for {hosts}");
    let last_line = format!("# End of what `yard ssh-config --install` wrote for {hosts}");
    if let Some(start) = memmem::find(&contents, first_line.as_bytes())
        && let Some(length) = memmem::find(&contents[start..], last_line.as_bytes())
    {
        let line_feed = memchr::memchr(b'\n', &contents[start + length..]);
        contents.drain(start..line_feed.map_or(contents.len(), |offset| start + length + offset + 1));
    }
    [format!("{first_line}\n{block}\nHost *\n{last_line}\n").into_bytes(), contents].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_install_replaces_the_first_and_keeps_the_users_bytes() {
        let user_config = b"User \xe9ve\r\nHost *\n  ProxyCommand false".to_vec();
        let twice = with_host_block(with_host_block(user_config.clone(), "*.yard", "old"), "*.yard", "new");
        assert_eq!(twice, with_host_block(user_config.clone(), "*.yard", "new"));
        assert!(twice.ends_with(&user_config));
    }
}
