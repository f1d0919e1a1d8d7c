//! Takes the credentials and the access of a user who is leaving, and hands the user's unfinished tasks to a successor.
//!
//! A task cannot change its owner, because it runs with the owner's uid, home folder and secrets. So the successor
//! becomes an admin of each task instead.

use super::{DirectoryEditor, aces::MAX_SHARES_PER_PRINCIPAL};
use crate::{
    domain::{
        Error, Result,
        base::error::{AtField, require},
        quoted,
        tenancy::{
            access::{Caller, TaskIdentity},
            directory::Directory,
            task_inputs::require_owner_in_vc,
            token::short_token_id,
        },
    },
    proto::{Ace, Group, Level, Principal, Scope, TaskState, TemplateScope, Token, User, UserObjects},
};

const MAX_LISTED_NAMES: usize = 100;

/// A task of a leaving user that has not ended.
pub struct UnfinishedTask {
    pub identity: TaskIdentity,
    pub name: String,
    pub virtual_cluster: String,
    pub state: TaskState,
}

impl UnfinishedTask {
    /// Whether the task has no live attempt. Such a task can never start once its owner is disabled.
    pub fn is_waiting(&self) -> bool {
        !self.state.is_live()
    }

    fn describe(&self) -> String {
        let Self { identity, name, virtual_cluster, state } = self;
        format!("{} {} {}, {} in {virtual_cluster}", identity.kind.as_str(), identity.id, quoted(name), state.as_str())
    }
}

impl Directory {
    /// The stored groups that `user` is a member of.
    fn stored_groups_of(&self, user: &str) -> impl Iterator<Item = &Group> + use<'_> {
        self.groups_of(user).filter_map(|name| self.groups.get(&[name]))
    }

    /// Lists what `user` has, by kind. `tasks` are the user's unfinished tasks.
    fn objects_of(&self, user: &str, tasks: &[UnfinishedTask]) -> Vec<UserObjects> {
        let (waiting, running): (Vec<_>, Vec<_>) = tasks.iter().partition(|task| task.is_waiting());
        let (sessions, tokens): (Vec<_>, Vec<_>) =
            self.tokens_by_user.values_under(&[user]).partition(|token| token.session.is_some());
        let token_id = |token: &Token| short_token_id(&token.id).to_owned();
        let describe_entry = |ace: &Ace| format!("{} on {}", ace.level().as_str(), ace.describe_scope());
        let templates = self.templates.values_under(&[TemplateScope::User.as_str(), user]);

        let names_by_kind: [(&str, Vec<String>); 11] = [
            ("running tasks", running.into_iter().map(UnfinishedTask::describe).collect()),
            ("waiting tasks", waiting.into_iter().map(UnfinishedTask::describe).collect()),
            ("tokens", tokens.into_iter().map(token_id).collect()),
            ("sessions", sessions.into_iter().map(token_id).collect()),
            ("SSH keys", self.ssh_keys.values_under(&[user]).map(|key| key.fingerprint.clone()).collect()),
            ("secrets", self.secret_names_of(user)),
            ("channels", self.channels.values_under(&["", user]).map(|channel| channel.name.clone()).collect()),
            ("templates", templates.map(|template| template.name.clone()).collect()),
            ("groups", self.groups_of(user).map(str::to_owned).collect()),
            ("grants", self.grants_to_principal([user, ""]).map(describe_entry).collect()),
            ("shares", self.shares_with_principal([user, ""]).map(describe_entry).collect()),
        ];
        let to_message = |(kind, names): (&str, Vec<String>)| UserObjects {
            kind: kind.to_owned(),
            count: names.len() as i32,
            names: names.into_iter().take(MAX_LISTED_NAMES).collect(),
        };
        names_by_kind.into_iter().filter(|(_, names)| !names.is_empty()).map(to_message).collect()
    }

    pub fn secret_names_of(&self, user: &str) -> Vec<String> {
        self.secrets.values_under(&[user]).map(|secret| secret.name.clone()).collect()
    }
}

impl Caller {
    /// Finds the user `name`, and checks that the caller may off-board that user.
    pub fn find_user_to_offboard(&self, name: &str) -> Result<&User> {
        self.require_cluster_admin("off-board users")?;
        require(name != self.user(), || "you cannot off-board yourself; ask another cluster admin".into())
            .at_field("name")?;
        self.directory().user(name).ok_or_else(|| Error::user_not_found(name))
    }
}

impl DirectoryEditor<'_> {
    /// Disables the user `name`, deletes what the user has in the directory, and returns what the user had. Unless
    /// `successor` is empty, that user becomes an admin of `tasks`.
    ///
    /// The names of the user's secrets stay until the launcher has deleted the values; see `forget_secrets_of`.
    pub fn offboard_user(&mut self, name: &str, successor: &str, tasks: &[UnfinishedTask]) -> Result<Vec<UserObjects>> {
        let directory = self.directory;
        let User { uid, gid, home, .. } = self.caller.find_user_to_offboard(name)?.clone();
        if !successor.is_empty() {
            self.hand_over_tasks(name, successor, tasks)?;
        }

        self.edit.put(User { name: name.to_owned(), uid, gid, home, disabled: true, ..User::default() });
        self.edit.remove_tokens(directory.tokens_by_user.values_under(&[name]));
        self.edit.remove(directory.ssh_keys.values_under(&[name]));
        self.edit.remove(directory.channels.values_under(&["", name]));
        self.edit.remove(directory.channel_secrets.values_under(&["", name]));
        self.edit.remove(directory.templates.values_under(&[TemplateScope::User.as_str(), name]));
        self.edit.remove(directory.grants_to_principal([name, ""]));
        self.edit.remove(directory.shares_with_principal([name, ""]));
        for mut group in directory.stored_groups_of(name).cloned() {
            group.members.retain(|member| member != name);
            self.edit.put(group);
        }
        Ok(directory.objects_of(name, tasks))
    }

    fn hand_over_tasks(&mut self, owner: &str, successor: &str, tasks: &[UnfinishedTask]) -> Result<()> {
        let user = self.directory.user(successor).ok_or_else(|| Error::user_not_found(successor))?;
        require(!user.disabled && successor != owner, || {
            "tasks can be handed over only to another enabled user".into()
        })
        .at_field("successor")?;

        for UnfinishedTask { identity: task, virtual_cluster, .. } in tasks {
            require(require_owner_in_vc(self.directory, virtual_cluster, successor).is_ok(), || {
                format!(
                    "{successor} is not a user of {virtual_cluster}, where {owner} has tasks; grant that access first"
                )
            })
            .at_field("successor")?;
            self.edit.put(Ace {
                principal: Some(Principal { user: successor.to_owned(), group: String::new() }),
                scope: Some(Scope { task_id: task.id.to_string(), ..Scope::default() }),
                level: Level::Admin.into(),
                // The owner is recorded as the author. The caller may be the successor, and a share whose author is
                // its recipient gives no access.
                updated_by: owner.to_owned(),
                update_time: self.edit.timestamp(),
            });
        }
        let shares = self.edit.resulting_directory()?.shares_with_principal([successor, ""]).count();
        require(shares <= MAX_SHARES_PER_PRINCIPAL, || {
            format!("at most {MAX_SHARES_PER_PRINCIPAL} tasks can be shared with one user; kill some of them first")
        })
        .map_err(Error::ResourceExhausted)
    }

    /// Deletes the names of an off-boarded user's secrets, after the launcher has deleted the values.
    pub fn forget_secrets_of(&mut self, name: &str) -> Result<()> {
        self.caller.find_user_to_offboard(name)?;
        self.edit.remove(self.directory.secrets.values_under(&[name]));
        Ok(())
    }
}
