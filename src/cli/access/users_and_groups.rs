//! Implements `yard user` and `yard group`, which manage users and the groups that they belong to.

use std::process::ExitCode;

use super::offboard::OffboardArgs;
use crate::{
    cli::{
        ApiClient, CliError, ExecutableSubcommand, GlobalFlags, Result, all_pages, non_empty_field_mask,
        output::{
            print,
            print::{display_or_blank, format_local_time, format_table, format_table_without_empty_columns},
        },
    },
    proto::*,
};

/// The subcommands of `yard user`.
#[derive(clap::Subcommand)]
pub enum UserCommand {
    /// Create a user. Afterwards, give them access with `yard acl grant` and a token with `yard token create`
    Create {
        /// A name for the user
        name: String,
        #[command(flatten)]
        settings: UserSettingsFlags,
    },
    /// List users, with when each last made a call
    List,
    /// Show one user
    Get {
        /// The user's name
        name: String,
    },
    /// Change the uid and gid that a user's tasks run as, or whom the user may act for
    Update {
        /// The user's name
        name: String,
        #[command(flatten)]
        settings: UserSettingsFlags,
        /// Clear a setting, so that the default applies again
        #[arg(long, value_name = "SETTING", value_parser = ["uid", "gid", "acts_for_groups"])]
        unset: Vec<String>,
    },
    /// Lock a user out: refuse their tokens, pause their notebooks, and end their shells and TensorBoards. Their
    /// running jobs continue, but no others start
    Disable {
        /// The user's name
        name: String,
    },
    /// Show what a user who is leaving has. Then disable them, kill or hand over their tasks, and delete their tokens,
    /// sessions, keys, secrets and access
    Offboard(OffboardArgs),
    // Users cannot be deleted. This command exists only to say so.
    #[command(hide = true)]
    Delete { name: String },
    /// Let a disabled user use the cluster again
    Enable {
        /// The user's name
        name: String,
    },
}

/// The flags that set a user's settings, for `create` and `update`.
#[derive(clap::Args)]
pub struct UserSettingsFlags {
    /// The uid that the user's pods run as [default: the image's uid]
    #[arg(long)]
    uid: Option<u32>,
    /// The gid that the user's pods run as [default: the same number as the uid]
    #[arg(long)]
    gid: Option<u32>,
    /// Let the user, such as a portal, submit tasks on behalf of the members of this group. Repeat the flag for several
    #[arg(long, value_name = "GROUP")]
    acts_for: Vec<String>,
}

fn user_with_settings(name: String, UserSettingsFlags { uid, gid, acts_for }: UserSettingsFlags) -> User {
    User { name, uid: uid.map(Into::into), gid: gid.map(Into::into), acts_for_groups: acts_for, ..User::default() }
}

fn users_table<'a>(users: impl IntoIterator<Item = &'a User>) -> String {
    let row = |user: &User| {
        vec![
            user.name.clone(),
            if user.disabled { "disabled" } else { "enabled" }.into(),
            display_or_blank(user.uid),
            display_or_blank(user.gid),
            user.home.clone(),
            format_local_time(user.last_seen_time, "%F %R %Z"),
            user.acts_for_groups.join(", "),
        ]
    };
    let header = ["NAME", "STATE", "UID", "GID", "HOME", "LAST SEEN", "ACTS FOR"];
    format_table_without_empty_columns(&header, users.into_iter().map(row).collect(), 5)
}

/// Warns an admin about the jobs that keep running although a change has removed their owners' access.
pub fn warn_about_running_jobs(jobs: &[RunningJob]) {
    if let Some(RunningJob { owner, virtual_cluster, .. }) = jobs.first() {
        let row = |job: &RunningJob| {
            [print::abbreviate_id(&job.id).to_owned(), job.owner.clone(), job.virtual_cluster.clone()]
        };
        let table = format_table(["ID", "OWNER", "VC"], jobs.iter().map(row));
        let command = print::sanitize_for_terminal(&format!("yard kill --owner {owner} --vc {virtual_cluster}"));
        print::stderr_line(format_args!(
            "These jobs keep running. End them with a command such as `{command}`:\n{table}"
        ));
    }
}

impl ExecutableSubcommand for UserCommand {
    async fn execute(self, client: &ApiClient, global_flags: &GlobalFlags) -> Result<ExitCode> {
        let mut identity = client.identity();
        // The commands that update a user share the call at the end. The other commands return early.
        let (user, paths) = match self {
            Self::Create { name, settings } => {
                let reply =
                    identity.create_user(CreateUserRequest { user: Some(user_with_settings(name, settings)) }).await;
                return global_flags.print_reply(&client.check_reply(reply)?, |reply| users_table(&reply.user));
            }
            Self::List => {
                let reply = all_pages!(client, identity.list_users(ListUsersRequest {}), users);
                return global_flags.print_reply(&reply, |reply| users_table(&reply.users));
            }
            Self::Get { name } => {
                let reply = identity.get_user(GetUserRequest { name }).await;
                return global_flags.print_reply(&client.check_reply(reply)?, |reply| users_table(&reply.user));
            }
            Self::Update { name, settings, unset } => {
                let mut paths = unset;
                paths.extend(settings.uid.map(|_| "uid".into()));
                paths.extend(settings.gid.map(|_| "gid".into()));
                paths.extend(settings.acts_for.first().map(|_| "acts_for_groups".into()));
                (user_with_settings(name, settings), paths)
            }
            Self::Offboard(offboard) => return offboard.execute(client, global_flags).await,
            Self::Delete { name } => {
                return Err(CliError::Message(format!(
                    "users are kept, so that nobody inherits another user's home folder; \
                     run `yard user disable {name}`, or `yard user offboard {name}`"
                )));
            }
            Self::Disable { name } => (User { name, disabled: true, ..User::default() }, vec!["disabled".into()]),
            Self::Enable { name } => (User { name, ..User::default() }, vec!["disabled".into()]),
        };

        let request = UpdateUserRequest { user: Some(user), update_mask: non_empty_field_mask(paths)? };
        let reply = client.check_reply(identity.update_user(request).await)?;
        warn_about_running_jobs(&reply.running_jobs);
        global_flags.print_reply(&reply, |reply| users_table(&reply.user))
    }
}

/// The subcommands of `yard group`.
#[derive(clap::Subcommand)]
pub enum GroupCommand {
    /// Create a group, optionally with its first members
    Create {
        /// A name for the group
        name: String,
        /// The users to put in the group
        users: Vec<String>,
    },
    /// List groups
    List,
    /// Show a group's members
    Get {
        /// The group's name
        name: String,
    },
    /// Add users to a group
    Add(GroupMembersArgs),
    /// Remove users from a group
    Remove(GroupMembersArgs),
    /// Delete a group, and the access that it was granted
    Delete {
        /// The group's name
        name: String,
    },
}

/// The arguments of `yard group add` and `yard group remove`.
#[derive(clap::Args)]
pub struct GroupMembersArgs {
    /// The group's name
    group: String,
    /// The names of the users
    #[arg(required = true)]
    users: Vec<String>,
}

fn groups_table<'a>(groups: impl IntoIterator<Item = &'a Group>) -> String {
    format_table(["NAME", "MEMBERS"], groups.into_iter().map(|group| [group.name.clone(), group.members.join(", ")]))
}

impl ExecutableSubcommand for GroupCommand {
    async fn execute(self, client: &ApiClient, global_flags: &GlobalFlags) -> Result<ExitCode> {
        let mut identity = client.identity();
        // `add` and `remove` share the call at the end. The other commands return early.
        let request = match self {
            Self::Create { name, users } => {
                let reply =
                    identity.create_group(CreateGroupRequest { group: Some(Group { name, members: users }) }).await;
                return global_flags.print_reply(&client.check_reply(reply)?, |reply| groups_table(&reply.group));
            }
            Self::List => {
                let reply = all_pages!(client, identity.list_groups(ListGroupsRequest {}), groups);
                return global_flags.print_reply(&reply, |reply| groups_table(&reply.groups));
            }
            Self::Get { name } => {
                let reply = identity.get_group(GetGroupRequest { name }).await;
                return global_flags.print_reply(&client.check_reply(reply)?, |reply| groups_table(&reply.group));
            }
            Self::Delete { name } => {
                let reply = identity.delete_group(DeleteGroupRequest { name: name.clone() }).await;
                let reply = client.check_reply(reply)?;
                warn_about_running_jobs(&reply.running_jobs);
                return global_flags.print_deleted(&reply, "group", &name);
            }
            Self::Add(GroupMembersArgs { group, users }) => {
                ChangeGroupMembersRequest { name: group, add: users, remove: vec![] }
            }
            Self::Remove(GroupMembersArgs { group, users }) => {
                ChangeGroupMembersRequest { name: group, add: vec![], remove: users }
            }
        };

        let reply = client.check_reply(identity.change_group_members(request).await)?;
        warn_about_running_jobs(&reply.running_jobs);
        global_flags.print_reply(&reply, |reply| groups_table(&reply.group))
    }
}
