//! Which level a user has somewhere, and which entry decided that.

use super::{Caller, TaskIdentity};
use crate::{
    domain::{Error, Result},
    proto::{Ace, CheckAccessResponse, Level},
};

impl Caller {
    /// About `task` if there is one, else about the virtual cluster `vc`, or with `""` about the cluster.
    pub fn explain_access(
        &self,
        user: &str,
        vc: &str,
        task: Option<&TaskIdentity>,
        wanted: Level,
    ) -> Result<CheckAccessResponse> {
        let user = if user.is_empty() { &self.user } else { user };
        if user != self.user {
            self.require_scope_admin(vc, task, "check others' access to")?;
            self.directory.user(user).ok_or_else(|| Error::user_not_found(user))?;
        } else if !vc.is_empty() && self.level_on(vc) >= Level::User {
            self.resolve_vc(vc)?;
        }
        let Ok(them) = Self::from_user_name(self.directory.clone(), user) else {
            return Ok(CheckAccessResponse { message: format!("{user} is disabled."), ..Default::default() });
        };
        let (level, entry, as_owner) = match task.map(|task| them.rights_on_task(task)) {
            Some(on) if on.is_owner && Level::from_ace(on.vc_grant) < Level::Admin => (on.level(), on.vc_grant, true),
            Some(on) => (on.level(), on.task_share.into_iter().chain(on.vc_grant).max_by_key(|ace| ace.level), false),
            None => (them.level_on(vc), them.directory.highest_grant(user, vc), false),
        };
        // Owning a task is no right to read the entries of its virtual cluster.
        let is_admin = task.is_none_or(|task| Level::from_ace(self.rights_on_task(task).vc_grant) == Level::Admin);
        let shown = entry.filter(|entry| is_admin || user == self.user || !entry.vc_and_task()[1].is_empty());
        let message = match shown.map(Ace::describe) {
            None if entry.is_some() => format!("{user} has the level {} by an entry above the task.", level.as_str()),
            None => format!("No entry gives {user} any level there."),
            Some(entry) if as_owner => format!("{user} owns the task, which counts while this entry lasts: {entry}."),
            Some(entry) => format!("{user} has the level {} by this entry: {entry}.", level.as_str()),
        };
        let least = if task.is_some() { Level::Collaborator } else { Level::User };
        let allowed = level >= if wanted == Level::Unspecified { least } else { wanted };
        Ok(CheckAccessResponse { allowed, level: level.into(), decided_by: shown.cloned(), as_owner, message })
    }

    /// The right to edit the entries on a scope, given as for `explain`. `to` lacks only its object.
    pub(in crate::domain) fn require_scope_admin(&self, vc: &str, task: Option<&TaskIdentity>, to: &str) -> Result<()> {
        match (task, vc) {
            (Some(task), _) => self.require_owner_or_admin(task, &format!("{to} it")),
            (None, "") => self.require_cluster_admin(&format!("{to} the cluster")),
            (None, vc) => self.require_vc_admin(vc, &format!("{to} it")).map(drop),
        }
    }
}
