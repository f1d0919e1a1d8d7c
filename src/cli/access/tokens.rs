//! `yard token`.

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

#[derive(clap::Subcommand)]
pub enum TokenCommand {
    /// Print a new token, and nothing else; it cannot be shown again
    Create {
        /// Whose [default: yours]
        #[arg(long)]
        user: Option<String>,
        /// How long it works, such as 12h or 90d [default: until it is revoked]
        #[arg(long, value_name = "DURATION")]
        lifetime: Option<String>,
        /// What it is for
        #[arg(long)]
        note: Option<String>,
    },
    /// List a user's tokens
    List {
        /// Whose [default: yours]
        #[arg(long)]
        user: Option<String>,
    },
    /// Accept again the tokens that are refused since the database was restored
    Confirm {
        /// Only list the tokens, so that you can first revoke any that were revoked after the backup
        #[arg(long)]
        dry_run: bool,
    },
    /// End a token, and the streams that were opened with it
    Revoke {
        /// Its id in `yard token list`, or the token itself
        id: String,
    },
}

fn tokens_table(tokens: &[Token]) -> String {
    let row = |token: &Token| {
        let [made, ends] = [token.create_time, token.expire_time].map(|time| format_local_time(time, FULL_TIME_FORMAT));
        [short_token_id(&token.id).to_owned(), token.user.clone(), made, ends, token.note.clone()]
    };
    format_table(["ID", "USER", "MADE", "EXPIRES", "NOTE"], tokens.iter().map(row))
}

impl ExecutableSubcommand for TokenCommand {
    async fn execute(self, client: &ApiClient, common: &GlobalFlags) -> Result<ExitCode> {
        let mut identity = client.identity();
        match self {
            Self::Create { user, lifetime, note } => {
                let [user, lifetime, note] = [user, lifetime, note].map(Option::unwrap_or_default);
                let wanted = time::parse_duration(&lifetime).ok();
                let reply =
                    client.check_reply(identity.create_token(CreateTokenRequest { user, lifetime, note }).await)?;
                let Token { create_time, expire_time, .. } = reply.token.clone().unwrap_or_default();
                if time::from_proto(expire_time)
                    .zip(time::from_proto(create_time))
                    .map(|(end, start)| time::duration_until(end, start))
                    != wanted
                {
                    print::stderr_line(format_args!(
                        "It expires at {}, as does the token that made it.",
                        format_local_time(expire_time, FULL_TIME_FORMAT)
                    ));
                }
                common.print_reply(&reply, |reply| reply.secret.clone())
            }
            Self::List { user } => {
                let all = all_pages!(
                    client,
                    identity.list_tokens(ListTokensRequest { user: user.unwrap_or_default() }),
                    tokens
                );
                common.print_reply(&all, |all| tokens_table(&all.tokens))
            }
            Self::Confirm { dry_run } => {
                let reply = client
                    .check_reply(identity.confirm_tokens(ConfirmTokensRequest { validate_only: dry_run }).await)?;
                let count = format_count(reply.count.unsigned_abs().into(), "token");
                common.print_reply(&reply, |reply| match (reply.count, dry_run) {
                    (0, _) => "No token needs to be confirmed.".into(),
                    (_, true) => {
                        format!("{}\n\nWithout --dry-run, {count} would be confirmed.", tokens_table(&reply.tokens))
                    }
                    (_, false) => format!("Confirmed {count}."),
                })
            }
            Self::Revoke { id } => {
                let id = if id.starts_with(TOKEN_PREFIX) { token_id(id.trim()) } else { id };
                common.print_reply(
                    &client.check_reply(identity.revoke_token(RevokeTokenRequest { id }).await)?,
                    |reply| {
                        let token = reply.token.clone().unwrap_or_default();
                        print::sanitize_for_terminal(&format!(
                            "Revoked token {} of {}.",
                            short_token_id(&token.id),
                            token.user
                        ))
                    },
                )
            }
        }
    }
}
