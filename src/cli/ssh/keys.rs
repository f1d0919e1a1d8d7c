//! Manages this machine's SSH key pair, and implements `yard ssh-key`. The private key never leaves this machine.

use std::{
    fs, io,
    path::{Path, PathBuf},
    process::ExitCode,
};

use getrandom::SysRng;
use ssh_key::PrivateKey;

use crate::{
    cli::{
        ApiClient, CliError, ExecutableSubcommand, GlobalFlags, Result,
        input::secret_input::read_secret_input,
        output::{
            print,
            print::{FULL_TIME_FORMAT, format_local_time, format_table},
        },
    },
    domain::tenancy::ssh,
    private_file,
    proto::*,
};

/// Returns the folder for the client's own SSH files, which is separate from `~/.ssh`.
pub fn ssh_folder() -> Result<PathBuf> {
    let config =
        dirs::config_dir().ok_or_else(|| CliError::Message("there is no home folder for an SSH key".into()))?;
    Ok(config.join("marshalyard/ssh"))
}

pub fn private_key_path() -> Result<PathBuf> {
    Ok(ssh_folder()?.join("id_ed25519"))
}

/// Returns a function that turns an I/O error into a message that names `path`.
pub fn file_error(path: &Path) -> impl Fn(io::Error) -> CliError {
    move |error| CliError::Message(format!("{}: {error}", path.display()))
}

/// The `--passphrase` flag of the commands that may create this machine's key.
#[derive(Default, clap::Args)]
pub struct PassphraseFlag {
    /// Encrypt this machine's SSH key with a passphrase, which is read from a prompt or from standard input
    #[arg(long)]
    passphrase: bool,
}

impl PassphraseFlag {
    /// Returns this machine's public key, and creates the key pair if there is none. With `--passphrase`, a private key
    /// that is not yet encrypted is encrypted.
    pub fn ensure_local_key(&self) -> Result<String> {
        let folder = ssh_folder()?;
        let file = private_key_path()?;
        let passphrase = self.passphrase.then(|| read_secret_input("Passphrase")).transpose()?;
        if passphrase.as_deref() == Some("") {
            return Err(CliError::Message("the passphrase is empty; leave --passphrase out for none".into()));
        }

        // The folder is locked so that two commands that start at once do not create two keys.
        private_file::make_folder(&folder).map_err(file_error(&folder))?;
        let _lock =
            fs::File::open(&folder).and_then(|handle| handle.lock().map(|()| handle)).map_err(file_error(&folder))?;
        let stored = file.exists().then(|| fs::read(&file)).transpose().map_err(file_error(&file))?;
        let stored = stored.map(PrivateKey::from_openssh).transpose().map_err(|error| {
            CliError::Message(format!("{} is not an OpenSSH key: {error}; delete it to get a new one", file.display()))
        })?;
        let key = match &stored {
            Some(key) => key.clone(),
            None => ssh::generate_key(&mut SysRng).map_err(CliError::Message)?,
        };

        if key.is_encrypted() && passphrase.is_some() {
            print::stderr_line(format_args!(
                "{} keeps its current passphrase; change the passphrase with `ssh-keygen -p`.",
                file.display()
            ));
        } else if stored.is_none() || passphrase.is_some() {
            let text = ssh::format_private_key(&key, &passphrase.unwrap_or_default(), &mut SysRng)
                .map_err(CliError::Message)?;
            private_file::write(&file, text).map_err(file_error(&file))?;
        }
        Ok(ssh::format_public_key(key.public_key()))
    }
}

/// The subcommands of `yard ssh-key`.
#[derive(clap::Subcommand)]
pub enum SshKeyCommand {
    /// Add a public key that you can log in to tasks with. `yard ssh` adds its own key automatically
    Add {
        /// The file of the public key, such as ~/.ssh/id_ed25519.pub
        file: PathBuf,
    },
    /// List your public keys
    List,
    /// Remove a public key, so that it can no longer log in
    Delete {
        /// The key's fingerprint, from `yard ssh-key list`
        fingerprint: String,
    },
}

fn ssh_keys_table<'a>(keys: impl IntoIterator<Item = &'a SshKey>) -> String {
    let row = |key: &SshKey| {
        let comment = key.public_key.splitn(3, ' ').nth(2).unwrap_or_default().to_owned();
        [key.fingerprint.clone(), format_local_time(key.create_time, FULL_TIME_FORMAT), comment]
    };
    format_table(["FINGERPRINT", "ADDED", "COMMENT"], keys.into_iter().map(row))
}

impl ExecutableSubcommand for SshKeyCommand {
    async fn execute(self, client: &ApiClient, global_flags: &GlobalFlags) -> Result<ExitCode> {
        let mut identity = client.identity();
        match self {
            Self::Add { file } => {
                let text =
                    fs::File::open(&file).and_then(|opened| crate::text_file::decode(io::Read::take(opened, 1 << 20)));
                // The client parses the key, so that a private key given by mistake is never sent.
                let key = ssh::parse_public_key(&text.map_err(file_error(&file))?);
                let key = key.map_err(|problem| CliError::Message(format!("{} {problem}", file.display())))?;
                let reply = identity.add_ssh_key(AddSshKeyRequest { public_key: ssh::format_public_key(&key) }).await;
                global_flags.print_reply(&client.check_reply(reply)?, |reply| ssh_keys_table(&reply.ssh_key))
            }
            Self::List => {
                let reply = client.check_reply(identity.list_ssh_keys(ListSshKeysRequest {}).await)?;
                global_flags.print_reply(&reply, |reply| ssh_keys_table(&reply.ssh_keys))
            }
            Self::Delete { fingerprint } => {
                let reply = identity.delete_ssh_key(DeleteSshKeyRequest { fingerprint: fingerprint.clone() }).await;
                global_flags.print_deleted(&client.check_reply(reply)?, "SSH key", &fingerprint)
            }
        }
    }
}
