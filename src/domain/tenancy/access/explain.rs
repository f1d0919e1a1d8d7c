//! Explains which level a user has on the cluster, a virtual cluster or a task, and which access-control entry decided
//! the level.

use super::{Caller, TaskIdentity};
use crate::{
    domain::{Error, Result},
    proto::{Ace, CheckAccessResponse, Level},
};

impl Caller {
    /// Answers whether `user` has the level `wanted` on a scope, and why. An empty `user` means the caller, and only an
    /// admin of the scope may ask about someone else.
    ///
    /// The scope is `task` if there is one, else the virtual cluster `vc`, or the whole cluster if `vc` is empty.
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
            // A user of the whole cluster has a level on every virtual cluster's name, even an unknown one, so check
            // that the virtual cluster exists.
            self.resolve_vc(vc)?;
        }
        let Ok(checked_user) = Self::from_user_name(self.directory.clone(), user) else {
            return Ok(CheckAccessResponse { message: format!("{user} is disabled."), ..Default::default() });
        };

        let (level, deciding_ace, as_owner) = match task.map(|task| checked_user.rights_on_task(task)) {
            Some(rights) if rights.is_owner && Level::from_ace(rights.vc_grant) < Level::Admin => {
                (rights.level(), rights.vc_grant, true)
            }
            Some(rights) => {
                let highest = rights.task_share.into_iter().chain(rights.vc_grant).max_by_key(|ace| ace.level);
                (rights.level(), highest, false)
            }
            None => (checked_user.level_on(vc), checked_user.directory.highest_grant(user, vc), false),
        };

        // Owning a task gives no right to read the entries on its virtual cluster.
        let may_read_grants =
            task.is_none_or(|task| Level::from_ace(self.rights_on_task(task).vc_grant) == Level::Admin);
        let shown_ace = deciding_ace.filter(|ace| may_read_grants || user == self.user || !ace.task_id().is_empty());
        let message = match shown_ace.map(Ace::describe) {
            None if deciding_ace.is_some() => {
                format!(
                    "{user} has the level {} by an entry on the task's virtual cluster or on the cluster.",
                    level.as_str()
                )
            }
            None => format!("No entry gives {user} any level there."),
            Some(entry) if as_owner => format!("{user} owns the task, which counts while this entry lasts: {entry}."),
            Some(entry) => format!("{user} has access through this entry: {entry}."),
        };

        // By default, ask for the lowest level that allows anything on the scope.
        let required = match wanted {
            Level::Unspecified if task.is_some() => Level::Collaborator,
            Level::Unspecified => Level::User,
            wanted => wanted,
        };
        let allowed = level >= required;
        Ok(CheckAccessResponse { allowed, level: level.into(), decided_by: shown_ace.cloned(), as_owner, message })
    }

    /// Fails unless the caller may see and edit the entries on a scope, which is given as for [`Self::explain_access`].
    /// `action` is the verb for the error message, such as "list the entries on".
    pub(in crate::domain) fn require_scope_admin(
        &self,
        vc: &str,
        task: Option<&TaskIdentity>,
        action: &str,
    ) -> Result<()> {
        match (task, vc) {
            (Some(task), _) => self.require_owner_or_admin(task, &format!("{action} it")),
            (None, "") => self.require_cluster_admin(&format!("{action} the cluster")),
            (None, vc) => self.require_vc_admin(vc, &format!("{action} it")).map(drop),
        }
    }
}
