//! `yard user`, `group`, `token` and `secret`.

use std::process::ExitCode;

use super::{
    Client, Common, Failure, Result, Subcommand, all_pages, login, mask,
    print::{self, FULL_TIME, clock, or_blank, table},
};
use crate::{
    domain::{
        time,
        token::{TOKEN_PREFIX, short_id, token_id},
    },
    proto::*,
};

#[derive(clap::Subcommand)]
pub enum Users {
    /// Add a user; then give them a level with `yard acl grant`, and a token
    Create {
        name: String,
        #[command(flatten)]
        ids: Ids,
    },
    /// List users
    List,
    /// Show one user
    Get { name: String },
    /// Change the uid and gid that a user's tasks run as
    Update {
        name: String,
        #[command(flatten)]
        ids: Ids,
        /// Go back to the image's
        #[arg(long, value_name = "ID", value_parser = ["uid", "gid"])]
        unset: Vec<String>,
    },
    /// Refuse a user's tokens, and start none of their tasks; those that run go on
    Disable { name: String },
    #[command(hide = true)]
    Delete { name: String },
    /// Undo `disable`
    Enable { name: String },
}

#[derive(clap::Args)]
pub struct Ids {
    /// The uid that their pods run as [default: the image's]
    #[arg(long)]
    uid: Option<u32>,
    /// The gid that they run as [default: the uid]
    #[arg(long)]
    gid: Option<u32>,
}

fn user(name: String, Ids { uid, gid }: Ids) -> User {
    User { name, uid: uid.map(Into::into), gid: gid.map(Into::into), ..User::default() }
}

fn users<'a>(users: impl IntoIterator<Item = &'a User>) -> String {
    let row = |user: &User| {
        let state = if user.disabled { "disabled" } else { "enabled" };
        [user.name.clone(), state.into(), or_blank(user.uid), or_blank(user.gid), user.home.clone()]
    };
    table(["NAME", "STATE", "UID", "GID", "HOME"], users.into_iter().map(row))
}

impl Subcommand for Users {
    async fn execute(self, client: &Client, common: &Common) -> Result<ExitCode> {
        let mut identity = client.identity();
        let (user, paths) = match self {
            Self::Create { name, ids } => {
                let reply = identity.create_user(CreateUserRequest { user: Some(user(name, ids)) }).await;
                return common.show(&client.reply(reply)?, |reply| users(&reply.user));
            }
            Self::List => {
                let all = all_pages!(client, identity.list_users(ListUsersRequest {}), users);
                return common.show(&all, |all| users(&all.users));
            }
            Self::Get { name } => {
                let reply = identity.get_user(GetUserRequest { name }).await;
                return common.show(&client.reply(reply)?, |reply| users(&reply.user));
            }
            Self::Update { name, ids, mut unset } => {
                unset.extend([ids.uid.map(|_| "uid".into()), ids.gid.map(|_| "gid".into())].into_iter().flatten());
                (user(name, ids), unset)
            }
            Self::Delete { name } => {
                return Err(Failure::Input(format!(
                    "users are kept, so that nobody inherits a home; run `yard user disable {name}`"
                )));
            }
            Self::Disable { name } => (User { name, disabled: true, ..User::default() }, vec!["disabled".into()]),
            Self::Enable { name } => (User { name, ..User::default() }, vec!["disabled".into()]),
        };
        let reply = identity.update_user(UpdateUserRequest { user: Some(user), update_mask: mask(paths)? }).await;
        common.show(&client.reply(reply)?, |reply| users(&reply.user))
    }
}

#[derive(clap::Subcommand)]
pub enum Groups {
    /// Add a group, with any first members
    Create { name: String, users: Vec<String> },
    /// List groups
    List,
    /// Show one group
    Get { name: String },
    /// Add users to a group
    Add(Members),
    /// Take users out of a group
    Remove(Members),
    /// Delete a group, and the access that it was granted
    Delete { name: String },
}

#[derive(clap::Args)]
pub struct Members {
    group: String,
    #[arg(required = true)]
    users: Vec<String>,
}

fn groups<'a>(groups: impl IntoIterator<Item = &'a Group>) -> String {
    table(["NAME", "MEMBERS"], groups.into_iter().map(|group| [group.name.clone(), group.members.join(", ")]))
}

impl Subcommand for Groups {
    async fn execute(self, client: &Client, common: &Common) -> Result<ExitCode> {
        let mut identity = client.identity();
        let request = match self {
            Self::Create { name, users } => {
                let reply =
                    identity.create_group(CreateGroupRequest { group: Some(Group { name, members: users }) }).await;
                return common.show(&client.reply(reply)?, |reply| groups(&reply.group));
            }
            Self::List => {
                let all = all_pages!(client, identity.list_groups(ListGroupsRequest {}), groups);
                return common.show(&all, |all| groups(&all.groups));
            }
            Self::Get { name } => {
                let reply = identity.get_group(GetGroupRequest { name }).await;
                return common.show(&client.reply(reply)?, |reply| groups(&reply.group));
            }
            Self::Delete { name } => {
                let reply = identity.delete_group(DeleteGroupRequest { name: name.clone() }).await;
                return common.deleted(&client.reply(reply)?, "group", &name);
            }
            Self::Add(Members { group, users }) => {
                ChangeGroupMembersRequest { name: group, add: users, remove: vec![] }
            }
            Self::Remove(Members { group, users }) => {
                ChangeGroupMembersRequest { name: group, add: vec![], remove: users }
            }
        };
        common.show(&client.reply(identity.change_group_members(request).await)?, |reply| groups(&reply.group))
    }
}

#[derive(clap::Subcommand)]
pub enum Tokens {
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
    /// End a token, and the streams that were opened with it
    Revoke {
        /// Its id in `yard token list`, or the token itself
        id: String,
    },
}

impl Subcommand for Tokens {
    async fn execute(self, client: &Client, common: &Common) -> Result<ExitCode> {
        let mut identity = client.identity();
        match self {
            Self::Create { user, lifetime, note } => {
                let [user, lifetime, note] = [user, lifetime, note].map(Option::unwrap_or_default);
                let wanted = time::duration(&lifetime).ok();
                let reply = client.reply(identity.create_token(CreateTokenRequest { user, lifetime, note }).await)?;
                let Token { create_time, expire_time, .. } = reply.token.clone().unwrap_or_default();
                if time::from_proto(expire_time)
                    .zip(time::from_proto(create_time))
                    .map(|(end, start)| time::until(end, start))
                    != wanted
                {
                    print::note(format_args!(
                        "It expires at {}, as does the token that made it.",
                        clock(expire_time, FULL_TIME)
                    ));
                }
                common.show(&reply, |reply| reply.secret.clone())
            }
            Self::List { user } => {
                let all = all_pages!(
                    client,
                    identity.list_tokens(ListTokensRequest { user: user.unwrap_or_default() }),
                    tokens
                );
                let row = |token: &Token| {
                    let [made, ends] = [token.create_time, token.expire_time].map(|time| clock(time, FULL_TIME));
                    [short_id(&token.id).to_owned(), token.user.clone(), made, ends, token.note.clone()]
                };
                common.show(&all, |all| table(["ID", "USER", "MADE", "EXPIRES", "NOTE"], all.tokens.iter().map(row)))
            }
            Self::Revoke { id } => {
                let id = if id.starts_with(TOKEN_PREFIX) { token_id(id.trim()) } else { id };
                common.show(&client.reply(identity.revoke_token(RevokeTokenRequest { id }).await)?, |reply| {
                    let token = reply.token.clone().unwrap_or_default();
                    print::plain(&format!("Revoked token {} of {}.", short_id(&token.id), token.user))
                })
            }
        }
    }
}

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
        ["NAME", "SET"],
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
