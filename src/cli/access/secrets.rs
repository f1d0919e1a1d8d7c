//! Implements `yard secret`, which manages a user's personal secrets.

use std::process::ExitCode;

use crate::{
    cli::{
        ApiClient, CliError, ExecutableSubcommand, GlobalFlags, Result, all_pages,
        input::secret_input::read_secret_input,
        output::print::{FULL_TIME_FORMAT, format_local_time, format_table},
    },
    proto::*,
};

/// The subcommands of `yard secret`.
#[derive(clap::Subcommand)]
pub enum SecretCommand {
    /// Store a secret, whose value is read from standard input or a prompt. A spec uses it by name in `secret_env`
    Set {
        /// The secret's name
        name: String,
        /// Catches a value given on the command line, so that no error message repeats it
        #[arg(hide = true)]
        stray: Vec<String>,
    },
    /// List your secrets, without their values
    List,
    /// Delete a secret
    Delete {
        /// The secret's name
        name: String,
    },
}

fn secrets_table<'a>(secrets: impl IntoIterator<Item = &'a Secret>) -> String {
    let row = |secret: &Secret| [secret.name.clone(), format_local_time(secret.update_time, FULL_TIME_FORMAT)];
    format_table(["NAME", "UPDATED"], secrets.into_iter().map(row))
}

impl ExecutableSubcommand for SecretCommand {
    async fn execute(self, client: &ApiClient, global_flags: &GlobalFlags) -> Result<ExitCode> {
        let mut identity = client.identity();
        match self {
            Self::Set { name, stray } if !stray.is_empty() || name.contains('=') => Err(CliError::Message(
                "give only the name, and pass the value on standard input: others can see a command line".into(),
            )),
            Self::Set { name, .. } => {
                let reply = identity.set_secret(SetSecretRequest { name, value: read_secret_input("Value")? }).await;
                global_flags.print_reply(&client.check_reply(reply)?, |reply| secrets_table(&reply.secret))
            }
            Self::List => {
                let reply = all_pages!(client, identity.list_secrets(ListSecretsRequest {}), secrets);
                global_flags.print_reply(&reply, |reply| secrets_table(&reply.secrets))
            }
            Self::Delete { name } => {
                let reply = identity.delete_secret(DeleteSecretRequest { name: name.clone() }).await;
                global_flags.print_deleted(&client.check_reply(reply)?, "secret", &name)
            }
        }
    }
}
