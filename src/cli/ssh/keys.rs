//! The client's own key pair, of which only the public half ever leaves, and `yard ssh-key`.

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
        access::login::read_secret_input,
        output::{
            print,
            print::{FULL_TIME_FORMAT, format_local_time, format_table},
        },
    },
    domain::tenancy::ssh,
    private_file,
    proto::*,
};

pub fn ssh_folder() -> Result<PathBuf> {
    let config =
        dirs::config_dir().ok_or_else(|| CliError::Message("there is no home folder for an SSH key".into()))?;
    Ok(config.join("marshalyard/ssh"))
}

pub fn private_key_path() -> Result<PathBuf> {
    Ok(ssh_folder()?.join("id_ed25519"))
}

pub fn file_error(path: &Path) -> impl Fn(io::Error) -> CliError {
    move |error| CliError::Message(format!("{}: {error}", path.display()))
}

#[derive(Default, clap::Args)]
pub struct PassphraseFlag {
    /// Encrypt this machine's key with a passphrase, which is asked for or read from standard input
    #[arg(long)]
    passphrase: bool,
}

impl PassphraseFlag {
    /// The public half of our key, which is made if there is none.
    pub fn ensure_local_key(&self) -> Result<String> {
        let (folder, file) = (ssh_folder()?, private_key_path()?);
        let passphrase = self.passphrase.then(|| read_secret_input("Passphrase")).transpose()?;
        if passphrase.as_deref() == Some("") {
            return Err(CliError::Message("the passphrase is empty; leave --passphrase out for none".into()));
        }
        // Two first uses at once must not make two keys.
        private_file::make_folder(&folder).map_err(file_error(&folder))?;
        let _turn = fs::File::open(&folder).and_then(|turn| turn.lock().map(|()| turn)).map_err(file_error(&folder))?;
        let stored = file.exists().then(|| fs::read(&file)).transpose().map_err(file_error(&file))?;
        let stored = stored.map(PrivateKey::from_openssh).transpose().map_err(|error| {
            CliError::Message(format!("{} is not an OpenSSH key: {error}; delete it to get a new one", file.display()))
        })?;
        let key = stored.clone().map_or_else(|| ssh::generate_key(&mut SysRng), Ok).map_err(CliError::Message)?;
        if key.is_encrypted() && passphrase.is_some() {
            print::stderr_line(format_args!(
                "{} keeps the passphrase that it has; `ssh-keygen -p` changes that.",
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

#[derive(clap::Subcommand)]
pub enum SshKeyCommand {
    /// Let another key of yours log in; `yard ssh` adds its own by itself
    Add {
        /// A public key's file, such as ~/.ssh/id_ed25519.pub
        file: PathBuf,
    },
    /// List your keys
    List,
    /// Forget a key
    Delete { fingerprint: String },
}

fn ssh_keys_table<'a>(keys: impl IntoIterator<Item = &'a SshKey>) -> String {
    let row = |key: &SshKey| {
        let comment = key.public_key.splitn(3, ' ').nth(2).unwrap_or_default().to_owned();
        [key.fingerprint.clone(), format_local_time(key.create_time, FULL_TIME_FORMAT), comment]
    };
    format_table(["FINGERPRINT", "ADDED", "COMMENT"], keys.into_iter().map(row))
}

impl ExecutableSubcommand for SshKeyCommand {
    async fn execute(self, client: &ApiClient, common: &GlobalFlags) -> Result<ExitCode> {
        let mut identity = client.identity();
        match self {
            Self::Add { file } => {
                let text =
                    fs::File::open(&file).and_then(|opened| crate::text_file::decode(io::Read::take(opened, 1 << 20)));
                // Checked here, so that a private key is not sent.
                let key = ssh::parse_public_key(&text.map_err(file_error(&file))?);
                let key = key.map_err(|problem| CliError::Message(format!("{} {problem}", file.display())))?;
                let reply = identity.add_ssh_key(AddSshKeyRequest { public_key: ssh::format_public_key(&key) }).await;
                common.print_reply(&client.check_reply(reply)?, |reply| ssh_keys_table(&reply.ssh_key))
            }
            Self::List => common
                .print_reply(&client.check_reply(identity.list_ssh_keys(ListSshKeysRequest {}).await)?, |all| {
                    ssh_keys_table(&all.ssh_keys)
                }),
            Self::Delete { fingerprint } => {
                let reply = identity.delete_ssh_key(DeleteSshKeyRequest { fingerprint: fingerprint.clone() }).await;
                common.print_deleted(&client.check_reply(reply)?, "SSH key", &fingerprint)
            }
        }
    }
}
