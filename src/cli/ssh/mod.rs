//! Implements `yard ssh` and `yard ssh-config`, and the ProxyCommand that carries OpenSSH's connection to the server.
//!
//! A task runs as one or more replicas, each a pod or a process, and an SSH login goes to one replica.

mod config_file;
mod keys;
mod openssh_login;

use std::{path::PathBuf, process::ExitCode};

pub use keys::{PassphraseFlag, SshKeyCommand};
pub use openssh_login::{OpenSshLogin, delete_saved_ssh_token};

use self::openssh_login::{HOST_SUFFIX, ssh_host_name};
use super::{
    ApiClient, CliError, ConnectionSettings, GlobalFlags, Result,
    client::{relay::run_tunnel, trimmed_non_empty},
    input::replica_args::ReplicaArgs,
    output::{print, print::abbreviate_id},
};
use crate::{domain::lifecycle::wrong_state_error, proto::*};

/// The options that the generated Host block sets explicitly, because the login depends on them. OpenSSH's defaults
/// would work too, but a user's own `Host *` block could override the defaults.
const PINNED_OPENSSH_OPTIONS: [&str; 7] = [
    "CanonicalizeHostname no",
    "HostKeyAlgorithms ssh-ed25519",
    "PubkeyAcceptedKeyTypes +ssh-ed25519",
    "PubkeyAuthentication yes",
    "PreferredAuthentications publickey",
    "RemoteCommand none",
    "RequestTTY auto",
];

/// The arguments of `yard ssh`.
#[derive(clap::Args)]
pub struct SshArgs {
    #[command(flatten)]
    pub target: ReplicaArgs,
    /// Print the ssh command instead of running it
    #[arg(long)]
    show_command: bool,
    #[command(flatten)]
    passphrase: PassphraseFlag,
    /// Options for ssh, and a command to run in the task instead of a shell
    #[arg(last = true, value_name = "SSH ARGS")]
    arguments: Vec<String>,
}

impl SshArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let task = client.get_task(&self.target.id).await?;
        let replica = &self.target.replica;
        let found_replica = task.replica(replica).map_err(|error| CliError::Message(error.to_string()))?;
        let is_running =
            task.state().is_live() && found_replica.is_some_and(|replica| replica.state() == ReplicaState::Running);
        if task.state().has_ended() || !(is_running || self.show_command) {
            return Err(CliError::Message(
                wrong_state_error(&task, "only a replica that runs can be entered").to_string(),
            ));
        }

        let login = OpenSshLogin::prepare(client, &self.passphrase).await?;
        if !self.show_command {
            return login.run_ssh(&task.id, replica, &self.arguments).await;
        }
        let words = login.persist_env_token()?.ssh_arguments(&task.id, replica, &self.arguments)?;
        print::stdout_line(format_args!("ssh {}", openssh_login::join_shell_words(&words)?))?;
        Ok(ExitCode::SUCCESS)
    }
}

/// The arguments of `yard ssh-config`.
#[derive(clap::Args)]
pub struct SshConfigArgs {
    /// Configure only this task, for editors that list hosts by name [default: all tasks, as ID.yard or
    /// REPLICA.ID.yard]
    id: Option<String>,
    /// Write the Host block to the top of ~/.ssh/config, replacing an earlier one, instead of printing it
    #[arg(long)]
    install: bool,
    #[command(flatten)]
    passphrase: PassphraseFlag,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

impl SshConfigArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let (hosts, host_name) = match &self.id {
            Some(id) => {
                let task = client.get_task(id).await?;
                (ssh_host_name(abbreviate_id(&task.id), ""), ssh_host_name(&task.id, ""))
            }
            None => (format!("*{HOST_SUFFIX}"), "%h".into()),
        };

        let options = OpenSshLogin::prepare(client, &self.passphrase).await?.persist_env_token()?.ssh_options()?;
        let options = String::from_iter(options.iter().map(|(name, value)| format!("\n  {name} {value}")));
        let block = format!("Host {hosts}\n  HostName {host_name}{options}\n  {}", PINNED_OPENSSH_OPTIONS.join("\n  "));

        if self.install {
            let file = config_file::install_host_block(&hosts, &block)?;
            print::stderr_line(format_args!("Installed the Host block for {hosts} in {}.", file.display()));
        } else {
            // The block starts on a new line, because the user may append it to a file that lacks its last line feed.
            print::stdout_line(format_args!("\n{block}"))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// The arguments of `yard ssh-proxy`, the hidden command that OpenSSH runs as its ProxyCommand.
#[derive(clap::Args)]
pub struct SshProxyArgs {
    /// The host to connect to, as ID.yard or REPLICA.ID.yard
    host: String,
    /// A file that holds the token. It takes precedence over YARD_TOKEN, which may be for another server
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

impl SshProxyArgs {
    /// Relays standard input and output to the SSH server of the task that `host` names, until the connection ends.
    pub async fn execute(&self, mut connection: ConnectionSettings) -> Result<ExitCode> {
        let saved_token =
            self.token_file.as_ref().and_then(|file| trimmed_non_empty(crate::text_file::read(file).ok()));
        connection.token = saved_token.or(connection.token);

        let name = self.host.strip_suffix(HOST_SUFFIX).unwrap_or(&self.host);
        let (replica, id) = name.split_once('.').unwrap_or(("", name));
        let first_request =
            TunnelRequest { task_id: id.into(), replica: replica.into(), ssh: true, ..TunnelRequest::default() };
        run_tunnel(&ApiClient::new(&connection)?, first_request, tokio::io::stdin(), tokio::io::stdout()).await?;
        Ok(ExitCode::SUCCESS)
    }
}
