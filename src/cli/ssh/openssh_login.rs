//! The options that make OpenSSH log in through the server, with its host key pinned.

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

/// Ends the name of each of our hosts.
pub const HOST_SUFFIX: &str = ".yard";
/// What the host key is filed under, whichever task it is.
const HOST_KEY_ALIAS: &str = "marshalyard";
const SSH_TOKEN_FILE: &str = "token";

pub fn ssh_host_name(id: &str, replica: &str) -> String {
    format!("{replica}.{id}{HOST_SUFFIX}").trim_start_matches('.').to_owned()
}

pub fn join_shell_words(words: &[impl AsRef<str>]) -> Result<String> {
    shlex::try_join(words.iter().map(AsRef::as_ref)).map_err(|error| CliError::Message(error.to_string()))
}

/// OpenSSH expands `%`.
fn escape_percent(text: &str) -> String {
    text.replace('%', "%%")
}

fn quote_path_option(path: &Path) -> String {
    format!("\"{}\"", escape_percent(&path.to_string_lossy()).replace('\\', r"\\").replace('"', "\\\""))
}

/// For the files that are about one server.
fn server_folder(address: &str) -> Result<PathBuf> {
    Ok(ssh_folder()?.join(short_token_id(&token_id(&canonical_address(address)))))
}

/// The one that `Login::lasting` saved would come before a later login, and outlast a logout.
pub fn delete_saved_ssh_token(address: &str) -> Result<()> {
    let file = server_folder(address)?.join(SSH_TOKEN_FILE);
    file.exists().then(|| fs::remove_file(&file)).transpose().map(drop).map_err(file_error(&file))
}

pub struct OpenSshLogin {
    server_address: String,

    server_folder: PathBuf,
    token_file: Option<PathBuf>,
}

impl OpenSshLogin {
    /// Sees to it that we have a key, that the server knows it, and that we know the server's.
    pub async fn prepare(client: &ApiClient, passphrase: &PassphraseFlag) -> Result<Self> {
        let (public_key, address) = (passphrase.ensure_local_key()?, client.address().to_owned());
        let known = client.check_reply(client.identity().list_ssh_keys(ListSshKeysRequest {}).await)?;
        let fingerprint = ssh::fingerprint(&ssh::parse_public_key(&public_key).map_err(CliError::Message)?);
        if !known.ssh_keys.iter().any(|key| key.fingerprint == fingerprint) {
            client.check_reply(client.identity().add_ssh_key(AddSshKeyRequest { public_key }).await)?;
        }
        let login = Self { server_folder: server_folder(&address)?, server_address: address, token_file: None };
        let host_key = ssh::parse_public_key(&known.host_key)
            .map_err(|problem| CliError::Message(format!("the host key {problem}")))?;
        let (file, line) =
            (login.known_hosts_path(), format!("{HOST_KEY_ALIAS} {}\n", ssh::format_public_key(&host_key)));
        match fs::read_to_string(&file) {
            Ok(pinned) if pinned == line => {}
            Ok(_) => {
                return Err(CliError::Message(format!(
                    "{} has another SSH host key than before. If you know that it has a new database, delete {}",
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

    /// For options that are used later, where our environment is not.
    pub fn persist_env_token(self) -> Result<Self> {
        let Some(token) = trimmed_non_empty(std::env::var("YARD_TOKEN").ok()) else { return Ok(self) };
        let file = self.server_folder.join(SSH_TOKEN_FILE);
        private_file::write(&file, token).map_err(file_error(&file))?;
        print::stderr_line(format_args!("Saved YARD_TOKEN in {}, for ssh to use.", file.display()));
        Ok(Self { token_file: Some(file), ..self })
    }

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

    /// No configuration file is read, so that none of the user's settings can get in the way.
    /// Our options come before `theirs`, since of two values for an option OpenSSH takes the first.
    pub fn ssh_arguments(&self, id: &str, replica: &str, theirs: &[String]) -> Result<Vec<String>> {
        let ours =
            self.ssh_options()?.into_iter().flat_map(|(name, value)| ["-o".to_owned(), format!("{name}={value}")]);
        let no_file = ["-F", "/dev/null"].map(str::to_owned).into_iter();
        Ok(no_file.chain(ours).chain([ssh_host_name(id, replica)]).chain(theirs.iter().cloned()).collect())
    }

    pub async fn run_ssh(&self, id: &str, replica: &str, theirs: &[String]) -> Result<ExitCode> {
        let status = tokio::process::Command::new("ssh").args(self.ssh_arguments(id, replica, theirs)?).status().await;
        let status = status.map_err(|error| CliError::Message(format!("cannot run ssh: {error}; install OpenSSH")))?;
        Ok(status.code().and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
    }
}
