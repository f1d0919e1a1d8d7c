//! The options that make OpenSSH log in through the server, with its host key pinned.

use std::{
    fs, io,
    path::{Path, PathBuf},
    process::ExitCode,
};

use super::keys::{Passphrase, failed, folder, key_file};
use crate::{
    cli::{
        Client, Failure, Result,
        client::{canonical, given},
        print,
    },
    domain::{
        ssh,
        token::{short_id, token_id},
    },
    private_file,
    proto::{AddSshKeyRequest, ListSshKeysRequest},
};

/// Ends the name of each of our hosts.
pub const SUFFIX: &str = ".yard";
/// What the host key is filed under, whichever task it is.
const ALIAS: &str = "marshalyard";
const TOKEN_FILE: &str = "token";

pub fn host(id: &str, replica: &str) -> String {
    format!("{replica}.{id}{SUFFIX}").trim_start_matches('.').to_owned()
}

pub fn shell_words(words: &[impl AsRef<str>]) -> Result<String> {
    shlex::try_join(words.iter().map(AsRef::as_ref)).map_err(|error| Failure::Input(error.to_string()))
}

/// OpenSSH expands `%`.
fn literal(text: &str) -> String {
    text.replace('%', "%%")
}

fn file_option(path: &Path) -> String {
    format!("\"{}\"", literal(&path.to_string_lossy()).replace('\\', r"\\").replace('"', "\\\""))
}

/// For the files that are about one server.
fn folder_of(address: &str) -> Result<PathBuf> {
    Ok(folder()?.join(short_id(&token_id(&canonical(address)))))
}

/// The one that `Login::lasting` saved would come before a later login, and outlast a logout.
pub fn forget_token(address: &str) -> Result<()> {
    let file = folder_of(address)?.join(TOKEN_FILE);
    file.exists().then(|| fs::remove_file(&file)).transpose().map(drop).map_err(failed(&file))
}

pub struct Login {
    address: String,

    folder: PathBuf,
    token_file: Option<PathBuf>,
}

impl Login {
    /// Sees to it that we have a key, that the server knows it, and that we know the server's.
    pub async fn prepare(client: &Client, passphrase: &Passphrase) -> Result<Self> {
        let (public_key, address) = (passphrase.own_key()?, client.address().to_owned());
        let known = client.reply(client.identity().list_ssh_keys(ListSshKeysRequest {}).await)?;
        let fingerprint = ssh::fingerprint(&ssh::public_key(&public_key).map_err(Failure::Input)?);
        if !known.ssh_keys.iter().any(|key| key.fingerprint == fingerprint) {
            client.reply(client.identity().add_ssh_key(AddSshKeyRequest { public_key }).await)?;
        }
        let login = Self { folder: folder_of(&address)?, address, token_file: None };
        let host_key =
            ssh::public_key(&known.host_key).map_err(|problem| Failure::Input(format!("the host key {problem}")))?;
        let (file, line) = (login.known_hosts(), format!("{ALIAS} {}\n", ssh::public_text(&host_key)));
        match fs::read_to_string(&file) {
            Ok(pinned) if pinned == line => {}
            Ok(_) => {
                return Err(Failure::Input(format!(
                    "{} has another SSH host key than before. If you know that it has a new database, delete {}",
                    login.address,
                    file.display()
                )));
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                private_file::write(&file, line).map_err(failed(&file))?
            }
            Err(error) => return Err(failed(&file)(error)),
        }
        Ok(login)
    }

    fn known_hosts(&self) -> PathBuf {
        self.folder.join("known_hosts")
    }

    /// For options that are used later, where our environment is not.
    pub fn lasting(self) -> Result<Self> {
        let Some(token) = given(std::env::var("YARD_TOKEN").ok()) else { return Ok(self) };
        let file = self.folder.join(TOKEN_FILE);
        private_file::write(&file, token).map_err(failed(&file))?;
        print::note(format_args!("Saved YARD_TOKEN in {}, for ssh to use.", file.display()));
        Ok(Self { token_file: Some(file), ..self })
    }

    pub fn options(&self) -> Result<[(&'static str, String); 8]> {
        let yard =
            std::env::current_exe().map_err(|error| Failure::Input(format!("cannot find this program: {error}")))?;
        let mut proxy =
            vec![yard.to_string_lossy(), "ssh-proxy".into(), "--address".into(), self.address.as_str().into()];
        proxy.extend(self.token_file.iter().flat_map(|file| ["--token-file".into(), file.to_string_lossy()]));
        Ok([
            ("ProxyCommand", format!("{} -- '%h'", literal(&shell_words(&proxy)?))),
            ("IdentityFile", file_option(&key_file()?)),
            ("IdentitiesOnly", "yes".into()),
            ("HostKeyAlias", ALIAS.into()),
            ("UserKnownHostsFile", file_option(&self.known_hosts())),
            ("StrictHostKeyChecking", "yes".into()),
            ("CheckHostIP", "no".into()),
            ("UpdateHostKeys", "no".into()),
        ])
    }

    /// No configuration file is read, so that none of the user's settings can get in the way.
    /// Our options come before `theirs`, since of two values for an option OpenSSH takes the first.
    pub fn arguments(&self, id: &str, replica: &str, theirs: &[String]) -> Result<Vec<String>> {
        let ours = self.options()?.into_iter().flat_map(|(name, value)| ["-o".to_owned(), format!("{name}={value}")]);
        let no_file = ["-F", "/dev/null"].map(str::to_owned).into_iter();
        Ok(no_file.chain(ours).chain([host(id, replica)]).chain(theirs.iter().cloned()).collect())
    }

    pub async fn run(&self, id: &str, replica: &str, theirs: &[String]) -> Result<ExitCode> {
        let status = tokio::process::Command::new("ssh").args(self.arguments(id, replica, theirs)?).status().await;
        let status = status.map_err(|error| Failure::Input(format!("cannot run ssh: {error}; install OpenSSH")))?;
        Ok(status.code().and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
    }
}
