//! `yard ssh`, `ssh-config` and `ssh-key`, and the ProxyCommand that carries OpenSSH's connection to the server.

mod config_file;
mod keys;
mod login;

use std::{path::PathBuf, process::ExitCode};

pub use keys::{Keys, Passphrase};
pub use login::{Login, forget_token};

use self::login::{SUFFIX, host};
use super::{
    Client, Common, Endpoint, Failure, Result,
    client::given,
    exec::Which,
    forward::carry,
    print::{self, short},
};
use crate::{domain::lifecycle::refusal, proto::*};

/// OpenSSH's defaults for what a user's own `Host *` block may change in a way that would break the login.
const OVERRIDES: [&str; 7] = [
    "CanonicalizeHostname no",
    "HostKeyAlgorithms ssh-ed25519",
    "PubkeyAcceptedKeyTypes +ssh-ed25519",
    "PubkeyAuthentication yes",
    "PreferredAuthentications publickey",
    "RemoteCommand none",
    "RequestTTY auto",
];

#[derive(clap::Args)]
pub struct Ssh {
    #[command(flatten)]
    pub which: Which,
    /// Print the ssh command instead of running it
    #[arg(long)]
    show_command: bool,
    #[command(flatten)]
    passphrase: Passphrase,
    /// Options and a command for ssh
    #[arg(last = true, value_name = "SSH ARGS")]
    arguments: Vec<String>,
}

impl Ssh {
    pub async fn execute(&self, client: &Client) -> Result<ExitCode> {
        let (task, replica) = (client.task(&self.which.id).await?, &self.which.replica);
        let found = task.replica(replica).map_err(|missing| Failure::Input(missing.to_string()))?;
        let runs = task.state().is_live() && found.is_some_and(|replica| replica.state() == ReplicaState::Running);
        if task.state().has_ended() || !(runs || self.show_command) {
            return Err(Failure::Input(refusal(&task, "only a replica that runs can be entered").to_string()));
        }
        let login = Login::prepare(client, &self.passphrase).await?;
        if !self.show_command {
            return login.run(&task.id, replica, &self.arguments).await;
        }
        let words = login.lasting()?.arguments(&task.id, replica, &self.arguments)?;
        print::line(format_args!("ssh {}", login::shell_words(&words)?))?;
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(clap::Args)]
pub struct Config {
    /// A task to name, for editors that list hosts [default: any, as ID.yard or REPLICA.ID.yard]
    id: Option<String>,
    /// Put the block at the top of ~/.ssh/config, in place of an earlier one, instead of printing it
    #[arg(long)]
    install: bool,
    #[command(flatten)]
    passphrase: Passphrase,
    #[command(flatten)]
    pub common: Common,
}

impl Config {
    pub async fn execute(&self, client: &Client) -> Result<ExitCode> {
        let (hosts, host_name) = match &self.id {
            Some(id) => client.task(id).await.map(|task| (host(short(&task.id), ""), host(&task.id, "")))?,
            None => (format!("*{SUFFIX}"), "%h".into()),
        };
        let options = Login::prepare(client, &self.passphrase).await?.lasting()?.options()?;
        let options = String::from_iter(options.iter().map(|(name, value)| format!("\n  {name} {value}")));
        let block = format!("Host {hosts}\n  HostName {host_name}{options}\n  {}", OVERRIDES.join("\n  "));
        if self.install {
            let file = config_file::install(&hosts, &block)?;
            print::note(format_args!("Installed the block for {hosts} in {}.", file.display()));
        } else {
            // The file that this is appended to may lack its last line feed.
            print::line(format_args!("\n{block}"))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(clap::Args)]
pub struct Proxy {
    /// ID.yard or REPLICA.ID.yard
    host: String,
    /// Holds the token; YARD_TOKEN may be for another server, and counts only without it
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    #[command(flatten)]
    pub common: Common,
}

impl Proxy {
    pub async fn execute(&self, mut endpoint: Endpoint) -> Result<ExitCode> {
        let saved = self.token_file.as_ref().and_then(|file| given(crate::text_file::read(file).ok()));
        endpoint.token = saved.or(endpoint.token);
        let name = self.host.strip_suffix(SUFFIX).unwrap_or(&self.host);
        let (replica, id) = name.split_once('.').unwrap_or(("", name));
        let first =
            TunnelRequest { task_id: id.into(), replica: replica.into(), ssh: true, ..TunnelRequest::default() };
        carry(&Client::new(&endpoint)?, first, tokio::io::stdin(), tokio::io::stdout()).await?;
        Ok(ExitCode::SUCCESS)
    }
}
