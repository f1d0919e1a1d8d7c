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
        Client, Common, Failure, Result, Subcommand,
        login::read_hidden,
        print::{self, FULL_TIME, clock, table},
    },
    domain::ssh,
    private_file,
    proto::*,
};

pub fn folder() -> Result<PathBuf> {
    let config = dirs::config_dir().ok_or_else(|| Failure::Input("there is no home folder for an SSH key".into()))?;
    Ok(config.join("marshalyard/ssh"))
}

pub fn key_file() -> Result<PathBuf> {
    Ok(folder()?.join("id_ed25519"))
}

pub fn failed(path: &Path) -> impl Fn(io::Error) -> Failure {
    move |error| Failure::Input(format!("{}: {error}", path.display()))
}

#[derive(Default, clap::Args)]
pub struct Passphrase {
    /// Encrypt this machine's key with a passphrase, which is asked for or read from standard input
    #[arg(long)]
    passphrase: bool,
}

impl Passphrase {
    /// The public half of our key, which is made if there is none.
    pub fn own_key(&self) -> Result<String> {
        let (folder, file) = (folder()?, key_file()?);
        let passphrase = self.passphrase.then(|| read_hidden("Passphrase")).transpose()?;
        if passphrase.as_deref() == Some("") {
            return Err(Failure::Input("the passphrase is empty; leave --passphrase out for none".into()));
        }
        // Two first uses at once must not make two keys.
        private_file::make_folder(&folder).map_err(failed(&folder))?;
        let _turn = fs::File::open(&folder).and_then(|turn| turn.lock().map(|()| turn)).map_err(failed(&folder))?;
        let stored = file.exists().then(|| fs::read(&file)).transpose().map_err(failed(&file))?;
        let stored = stored.map(PrivateKey::from_openssh).transpose().map_err(|error| {
            Failure::Input(format!("{} is not an OpenSSH key: {error}; delete it to get a new one", file.display()))
        })?;
        let key = stored.clone().map_or_else(|| ssh::new_key(&mut SysRng), Ok).map_err(Failure::Input)?;
        if key.is_encrypted() && passphrase.is_some() {
            print::note(format_args!(
                "{} keeps the passphrase that it has; `ssh-keygen -p` changes that.",
                file.display()
            ));
        } else if stored.is_none() || passphrase.is_some() {
            let text = ssh::private_text(&key, &passphrase.unwrap_or_default(), &mut SysRng).map_err(Failure::Input)?;
            private_file::write(&file, text).map_err(failed(&file))?;
        }
        Ok(ssh::public_text(key.public_key()))
    }
}

#[derive(clap::Subcommand)]
pub enum Keys {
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

fn keys<'a>(keys: impl IntoIterator<Item = &'a SshKey>) -> String {
    let row = |key: &SshKey| {
        let comment = key.public_key.splitn(3, ' ').nth(2).unwrap_or_default().to_owned();
        [key.fingerprint.clone(), clock(key.create_time, FULL_TIME), comment]
    };
    table(["FINGERPRINT", "ADDED", "COMMENT"], keys.into_iter().map(row))
}

impl Subcommand for Keys {
    async fn execute(self, client: &Client, common: &Common) -> Result<ExitCode> {
        let mut identity = client.identity();
        match self {
            Self::Add { file } => {
                let text =
                    fs::File::open(&file).and_then(|opened| crate::text_file::decode(io::Read::take(opened, 1 << 20)));
                // Checked here, so that a private key is not sent.
                let key = ssh::public_key(&text.map_err(failed(&file))?);
                let key = key.map_err(|problem| Failure::Input(format!("{} {problem}", file.display())))?;
                let reply = identity.add_ssh_key(AddSshKeyRequest { public_key: ssh::public_text(&key) }).await;
                common.show(&client.reply(reply)?, |reply| keys(&reply.ssh_key))
            }
            Self::List => common
                .show(&client.reply(identity.list_ssh_keys(ListSshKeysRequest {}).await)?, |all| keys(&all.ssh_keys)),
            Self::Delete { fingerprint } => {
                let reply = identity.delete_ssh_key(DeleteSshKeyRequest { fingerprint: fingerprint.clone() }).await;
                common.deleted(&client.reply(reply)?, "SSH key", &fingerprint)
            }
        }
    }
}
