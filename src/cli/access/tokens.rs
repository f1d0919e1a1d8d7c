//! Implements `yard token`, which manages the tokens that users authenticate with.

use std::process::ExitCode;

use crate::{
    cli::{
        ApiClient, ExecutableSubcommand, GlobalFlags, Result, all_pages,
        output::{
            print,
            print::{FULL_TIME_FORMAT, format_local_time, format_table},
        },
    },
    domain::{
        base::{amount::format_count, time},
        tenancy::token::{TOKEN_PREFIX, short_token_id, token_id},
    },
    proto::*,
};

/// The subcommands of `yard token`.
#[derive(clap::Subcommand)]
pub enum TokenCommand {
    /// Create a token and print it. The token cannot be shown again
    Create {
        /// The user to create the token for [default: you]
        #[arg(long)]
        user: Option<String>,
        /// How long the token is valid, such as 12h or 90d [default: until it is revoked]
        #[arg(long, value_name = "DURATION")]
        lifetime: Option<String>,
        /// A note on what the token is for
        #[arg(long)]
        note: Option<String>,
    },
    /// List a user's tokens
    List {
        /// The user whose tokens to list [default: you]
        #[arg(long)]
        user: Option<String>,
    },
    /// After the database was restored from a backup, accept its tokens again. They are refused until then
    Confirm {
        /// Only list the tokens, so that you can first revoke any that were revoked after the backup
        #[arg(long)]
        dry_run: bool,
    },
    /// Revoke a token, and end the streams that were opened with it
    Revoke {
        /// The token's id from `yard token list`, or the token itself
        id: String,
    },
}

fn tokens_table(tokens: &[Token]) -> String {
    let row = |token: &Token| {
        let [created, expires] =
            [token.create_time, token.expire_time].map(|time| format_local_time(time, FULL_TIME_FORMAT));
        [short_token_id(&token.id).to_owned(), token.user.clone(), created, expires, token.note.clone()]
    };
    format_table(["ID", "USER", "MADE", "EXPIRES", "NOTE"], tokens.iter().map(row))
}

impl ExecutableSubcommand for TokenCommand {
    async fn execute(self, client: &ApiClient, global_flags: &GlobalFlags) -> Result<ExitCode> {
        let mut identity = client.identity();
        match self {
            Self::Create { user, lifetime, note } => {
                let [user, lifetime, note] = [user, lifetime, note].map(Option::unwrap_or_default);
                let requested_lifetime = time::parse_duration(&lifetime).ok();
                let reply =
                    client.check_reply(identity.create_token(CreateTokenRequest { user, lifetime, note }).await)?;

                // The server shortens the lifetime if the caller's own token expires sooner.
                let Token { create_time, expire_time, .. } = reply.token.clone().unwrap_or_default();
                let granted_lifetime = time::from_proto(expire_time)
                    .zip(time::from_proto(create_time))
                    .map(|(end, start)| time::duration_until(end, start));
                if granted_lifetime != requested_lifetime {
                    print::stderr_line(format_args!(
                        "The new token expires at {}, as does the token that made it.",
                        format_local_time(expire_time, FULL_TIME_FORMAT)
                    ));
                }
                global_flags.print_reply(&reply, |reply| reply.secret.clone())
            }
            Self::List { user } => {
                let reply = all_pages!(
                    client,
                    identity.list_tokens(ListTokensRequest { user: user.unwrap_or_default() }),
                    tokens
                );
                global_flags.print_reply(&reply, |reply| tokens_table(&reply.tokens))
            }
            Self::Confirm { dry_run } => {
                let reply = client
                    .check_reply(identity.confirm_tokens(ConfirmTokensRequest { validate_only: dry_run }).await)?;
                let count = format_count(reply.count.unsigned_abs().into(), "token");
                global_flags.print_reply(&reply, |reply| match (reply.count, dry_run) {
                    (0, _) => "No token needs to be confirmed.".into(),
                    (_, true) => {
                        format!("{}\n\nWithout --dry-run, {count} would be confirmed.", tokens_table(&reply.tokens))
                    }
                    (_, false) => format!("Confirmed {count}."),
                })
            }
            Self::Revoke { id } => {
                // If the user gave the token itself, its id is computed here, so that the token is not sent.
                let id = if id.starts_with(TOKEN_PREFIX) { token_id(id.trim()) } else { id };
                let reply = client.check_reply(identity.revoke_token(RevokeTokenRequest { id }).await)?;
                global_flags.print_reply(&reply, |reply| {
                    let token = reply.token.clone().unwrap_or_default();
                    let message = format!("Revoked token {} of {}.", short_token_id(&token.id), token.user);
                    print::sanitize_for_terminal(&message)
                })
            }
        }
    }
}
