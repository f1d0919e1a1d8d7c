//! `yard secret`.

use std::process::ExitCode;

use super::{
    Client, Common, Failure, Result, Subcommand, all_pages, login,
    print::{FULL_TIME, clock, table},
};
use crate::proto::*;

#[derive(clap::Subcommand)]
pub enum Secrets {
    /// Set a secret to what standard input holds, or to what you type; a spec names it in `secret_env`
    Set {
        name: String,
        /// Catches a value, so that no error message repeats it.
        #[arg(hide = true)]
        stray: Vec<String>,
    },
    /// List your secrets, without their values
    List,
    /// Delete a secret
    Delete { name: String },
}

fn secrets<'a>(secrets: impl IntoIterator<Item = &'a Secret>) -> String {
    table(
        ["NAME", "UPDATED"],
        secrets.into_iter().map(|secret| [secret.name.clone(), clock(secret.update_time, FULL_TIME)]),
    )
}

impl Subcommand for Secrets {
    async fn execute(self, client: &Client, common: &Common) -> Result<ExitCode> {
        let mut identity = client.identity();
        match self {
            Self::Set { name, stray } if !stray.is_empty() || name.contains('=') => Err(Failure::Input(
                "give only the name, and the value on standard input: others can see a command line".into(),
            )),
            Self::Set { name, .. } => {
                let reply = identity.set_secret(SetSecretRequest { name, value: login::read_hidden("Value")? }).await;
                common.show(&client.reply(reply)?, |reply| secrets(&reply.secret))
            }
            Self::List => {
                let all = all_pages!(client, identity.list_secrets(ListSecretsRequest {}), secrets);
                common.show(&all, |all| secrets(&all.secrets))
            }
            Self::Delete { name } => {
                let reply = identity.delete_secret(DeleteSecretRequest { name: name.clone() }).await;
                common.deleted(&client.reply(reply)?, "secret", &name)
            }
        }
    }
}
