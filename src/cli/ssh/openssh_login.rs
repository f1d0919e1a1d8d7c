//! Builds the options that make OpenSSH log in to a task through the server, with the server's host key pinned.

use std::{
    fs, io,
    path::{Path, PathBuf},
    process::ExitCode,
};

use super::keys::{PassphraseFlag, file_error, private_key_path, ssh_folder};
use crate::{
    cli::{
        ApiClient, CliError, Result,
        client::{canonical_address, trimmed_non_empty},
        output::print,
    },
    domain::tenancy::{
        ssh,
        token::{short_token_id, token_id},
    },
    private_file,
    proto::{AddSshKeyRequest, ListSshKeysRequest},
};

/// The suffix of the SSH host name of every task.
pub const HOST_SUFFIX: &str = ".yard";
/// The name of the server's host key in `known_hosts`, which is the same for every task.
const HOST_KEY_ALIAS: &str = "marshalyard";
/// The name of the file in which [`OpenSshLogin::persist_env_token`] saves the token.
const SSH_TOKEN_FILE: &str = "token";

/// Returns `REPLICA.ID.yard`, or `ID.yard` if `replica` is empty.
pub fn ssh_host_name(id: &str, replica: &str) -> String {
    format!("{replica}.{id}{HOST_SUFFIX}").trim_start_matches('.').to_owned()
}

/// Joins `words` into one command line, quoted for a shell.
pub fn join_shell_words(words: &[impl AsRef<str>]) -> Result<String> {
    shlex::try_join(words.iter().map(AsRef::as_ref)).map_err(|error| CliError::Message(error.to_string()))
}

/// Escapes `%`, which OpenSSH would otherwise expand in an option's value.
fn escape_percent(text: &str) -> String {
    text.replace('%', "%%")
}

/// Quotes and escapes a path, so that it can be the value of an OpenSSH option.
fn quote_path_option(path: &Path) -> String {
    format!("\"{}\"", escape_percent(&path.to_string_lossy()).replace('\\', r"\\").replace('"', "\\\""))
}

/// Returns the folder for one server's pinned host key and saved token. Its name is a hash of the address.
fn server_folder(address: &str) -> Result<PathBuf> {
    Ok(ssh_folder()?.join(short_token_id(&token_id(&canonical_address(address)))))
}

/// Deletes the token that [`OpenSshLogin::persist_env_token`] saved. Otherwise SSH would keep using that token after
/// a later `yard login` or `yard logout`.
pub fn delete_saved_ssh_token(address: &str) -> Result<()> {
    let file = server_folder(address)?.join(SSH_TOKEN_FILE);
    if file.exists() {
        fs::remove_file(&file).map_err(file_error(&file))?;
    }
    Ok(())
}

/// What OpenSSH needs in order to log in to the tasks of one server.
pub struct OpenSshLogin {
    server_address: String,
    server_folder: PathBuf,
    /// The file that the ProxyCommand reads its token from, if `YARD_TOKEN` was saved.
    token_file: Option<PathBuf>,
}

impl OpenSshLogin {
    /// Makes sure that this machine has a key, that the server knows the key, and that the server's host key is pinned.
    /// Fails if the host key differs from the one that was pinned earlier.
    pub async fn prepare(client: &ApiClient, passphrase: &PassphraseFlag) -> Result<Self> {
        let public_key = passphrase.ensure_local_key()?;
        let server_address = client.address().to_owned();
        let registered = client.check_reply(client.identity().list_ssh_keys(ListSshKeysRequest {}).await)?;
        let fingerprint = ssh::fingerprint(&ssh::parse_public_key(&public_key).map_err(CliError::Message)?);
        if !registered.ssh_keys.iter().any(|key| key.fingerprint == fingerprint) {
            client.check_reply(client.identity().add_ssh_key(AddSshKeyRequest { public_key }).await)?;
        }

        let login = Self { server_folder: server_folder(&server_address)?, server_address, token_file: None };
        let host_key = ssh::parse_public_key(&registered.host_key)
            .map_err(|problem| CliError::Message(format!("the host key {problem}")))?;
        let file = login.known_hosts_path();
        let line = format!("{HOST_KEY_ALIAS} {}\n", ssh::format_public_key(&host_key));
        match fs::read_to_string(&file) {
            Ok(pinned) if pinned == line => {}
            Ok(_) => {
                return Err(CliError::Message(format!(
                    "{} has another SSH host key than before. If you know that its database is new, delete {}",
                    login.server_address,
                    file.display()
                )));
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                private_file::write(&file, line).map_err(file_error(&file))?
            }
            Err(error) => return Err(file_error(&file)(error)),
        }
        Ok(login)
    }

    fn known_hosts_path(&self) -> PathBuf {
        self.server_folder.join("known_hosts")
    }

    /// Saves `YARD_TOKEN`, if it is set, in a file for the ProxyCommand to read. That is needed when the options will
    /// be used later by a program, such as an editor, that lacks this process's environment.
    pub fn persist_env_token(self) -> Result<Self> {
        let Some(token) = trimmed_non_empty(std::env::var("YARD_TOKEN").ok()) else { return Ok(self) };
        let file = self.server_folder.join(SSH_TOKEN_FILE);
        private_file::write(&file, token).map_err(file_error(&file))?;
        print::stderr_line(format_args!("Saved YARD_TOKEN in {}, for ssh to use.", file.display()));
        Ok(Self { token_file: Some(file), ..self })
    }

    /// Returns the names and values of the OpenSSH options for the login.
    pub fn ssh_options(&self) -> Result<[(&'static str, String); 8]> {
        let yard =
            std::env::current_exe().map_err(|error| CliError::Message(format!("cannot find this program: {error}")))?;
        let mut proxy =
            vec![yard.to_string_lossy(), "ssh-proxy".into(), "--address".into(), self.server_address.as_str().into()];
        proxy.extend(self.token_file.iter().flat_map(|file| ["--token-file".into(), file.to_string_lossy()]));
        Ok([
            ("ProxyCommand", format!("{} -- '%h'", escape_percent(&join_shell_words(&proxy)?))),
            ("IdentityFile", quote_path_option(&private_key_path()?)),
            ("IdentitiesOnly", "yes".into()),
            ("HostKeyAlias", HOST_KEY_ALIAS.into()),
            ("UserKnownHostsFile", quote_path_option(&self.known_hosts_path())),
            ("StrictHostKeyChecking", "yes".into()),
            ("CheckHostIP", "no".into()),
            ("UpdateHostKeys", "no".into()),
        ])
    }

    /// Returns the arguments for `ssh`.
    ///
    /// No configuration file is read, so that the user's settings cannot interfere. The login's options come before
    /// `user_arguments`, because OpenSSH takes the first value when an option is set twice.
    pub fn ssh_arguments(&self, id: &str, replica: &str, user_arguments: &[String]) -> Result<Vec<String>> {
        let options =
            self.ssh_options()?.into_iter().flat_map(|(name, value)| ["-o".to_owned(), format!("{name}={value}")]);
        let no_config_file = ["-F", "/dev/null"].map(str::to_owned).into_iter();
        Ok(no_config_file
            .chain(options)
            .chain([ssh_host_name(id, replica)])
            .chain(user_arguments.iter().cloned())
            .collect())
    }

    /// Runs `ssh` to log in to a replica (one pod or process) of the task `id`, and returns the exit code of `ssh`. An
    /// empty `replica` means the first replica.
    pub async fn run_ssh(&self, id: &str, replica: &str, user_arguments: &[String]) -> Result<ExitCode> {
        let status =
            tokio::process::Command::new("ssh").args(self.ssh_arguments(id, replica, user_arguments)?).status().await;
        let status = status.map_err(|error| CliError::Message(format!("cannot run ssh: {error}; install OpenSSH")))?;
        Ok(status.code().and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
    }
}
