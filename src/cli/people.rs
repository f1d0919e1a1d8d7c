//! `yard user` and `yard group`.

use std::process::ExitCode;

use super::{
    Client, Common, Failure, Result, Subcommand, all_pages, mask,
    print::{self, or_blank, table},
};
use crate::proto::*;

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
    /// Refuse a user's tokens, pause their notebooks, and end their shells and TensorBoards; their running jobs
    /// continue, and no others start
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

/// Tells an admin of the jobs that keep running although a change has taken their owners' access.
pub fn note_running_jobs(jobs: &[RunningJob]) {
    if let Some(RunningJob { owner, virtual_cluster, .. }) = jobs.first() {
        let row = |job: &RunningJob| [print::short(&job.id).to_owned(), job.owner.clone(), job.virtual_cluster.clone()];
        let listed = table(["ID", "OWNER", "VC"], jobs.iter().map(row));
        let command = print::plain(&format!("yard kill --owner {owner} --vc {virtual_cluster}"));
        print::note(format_args!("These jobs keep running. End them with a command such as `{command}`:\n{listed}"));
    }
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
        let reply = client.reply(reply)?;
        note_running_jobs(&reply.running_jobs);
        common.show(&reply, |reply| users(&reply.user))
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
                let reply = client.reply(reply)?;
                note_running_jobs(&reply.running_jobs);
                return common.deleted(&reply, "group", &name);
            }
            Self::Add(Members { group, users }) => {
                ChangeGroupMembersRequest { name: group, add: users, remove: vec![] }
            }
            Self::Remove(Members { group, users }) => {
                ChangeGroupMembersRequest { name: group, add: vec![], remove: users }
            }
        };
        let reply = client.reply(identity.change_group_members(request).await)?;
        note_running_jobs(&reply.running_jobs);
        common.show(&reply, |reply| groups(&reply.group))
    }
}
