//! Which level a user has somewhere, and which entry decided that.

use super::{Caller, TaskHead};
use crate::{
    domain::{Error, Result},
    proto::{Ace, CheckAccessResponse, Level},
};

impl Caller {
    /// About `task` if there is one, else about the virtual cluster `vc`, or with `""` about the cluster.
    pub fn explain(&self, user: &str, vc: &str, task: Option<&TaskHead>, wanted: Level) -> Result<CheckAccessResponse> {
        let user = if user.is_empty() { &self.user } else { user };
        if user != self.user {
            self.administer(vc, task, "check others' access to")?;
            self.directory.user(user).ok_or_else(|| Error::no_user(user))?;
        } else if !vc.is_empty() && self.level(vc) >= Level::User {
            self.vc(vc)?;
        }
        let Ok(them) = Self::named(self.directory.clone(), user) else {
            return Ok(CheckAccessResponse { message: format!("{user} is disabled."), ..Default::default() });
        };
        let (level, entry, as_owner) = match task.map(|task| them.standing(task)) {
            Some(on) if on.owns && Level::of(on.grant) < Level::Admin => (on.level(), on.grant, true),
            Some(on) => (on.level(), on.share.into_iter().chain(on.grant).max_by_key(|ace| ace.level), false),
            None => (them.level(vc), them.directory.grant(user, vc), false),
        };
        // Owning a task is no right to read the entries of its virtual cluster.
        let is_admin = task.is_none_or(|task| Level::of(self.standing(task).grant) == Level::Admin);
        let shown = entry.filter(|entry| is_admin || user == self.user || !entry.on()[1].is_empty());
        let message = match shown.map(Ace::words) {
            None if entry.is_some() => format!("{user} has the level {} by an entry above the task.", level.word()),
            None => format!("No entry gives {user} any level there."),
            Some(entry) if as_owner => format!("{user} owns the task, which counts while this entry lasts: {entry}."),
            Some(entry) => format!("{user} has the level {} by this entry: {entry}.", level.word()),
        };
        let least = if task.is_some() { Level::Collaborator } else { Level::User };
        let allowed = level >= if wanted == Level::Unspecified { least } else { wanted };
        Ok(CheckAccessResponse { allowed, level: level.into(), decided_by: shown.cloned(), as_owner, message })
    }

    /// The right to edit the entries on a scope, given as for `explain`. `to` lacks only its object.
    pub(in crate::domain) fn administer(&self, vc: &str, task: Option<&TaskHead>, to: &str) -> Result<()> {
        match (task, vc) {
            (Some(task), _) => self.manage(task, &format!("{to} it")),
            (None, "") => self.be_cluster_admin(&format!("{to} the cluster")),
            (None, vc) => self.administered_vc(vc, &format!("{to} it")).map(drop),
        }
    }
}
