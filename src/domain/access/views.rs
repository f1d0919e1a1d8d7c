//! What a caller may read of the directory and of the audit log.

use super::{Caller, Permit, TaskHead};
use crate::{
    domain::{
        Error, Result, time,
        vc::{Vc, VcId},
    },
    proto::{Ace, Group, Level, Scope, Secret, Storage, Template, TemplateScope, Token, User, WhoAmIResponse},
};

/// The subject of a permit to read audit records: those of one virtual cluster, or all.
#[derive(Debug, Clone)]
pub struct AuditLog(pub Option<VcId>);

/// The subject of a permit to examine the whole installation.
pub struct Diagnosis;

impl Caller {
    pub fn introduce(&self) -> WhoAmIResponse {
        WhoAmIResponse {
            user: self.directory.user(&self.user).cloned(),
            groups: self.directory.groups_of(&self.user).map(str::to_owned).collect(),
            aces: self.directory.grants_of(&self.user).cloned().collect(),
            token: self.token.clone(),
            expire_time: self.expiry.map(time::to_proto),
        }
    }

    pub fn find_user(&self, name: &str) -> Result<&User> {
        let name = self.self_or_admin(name, "see other users")?;
        self.directory.user(name).ok_or_else(|| Error::no_user(name))
    }

    pub fn users(&self) -> Result<impl Iterator<Item = &User>> {
        self.be_cluster_admin("list users")?;
        Ok(self.directory.users.under(&[]))
    }

    pub fn group(&self, name: &str) -> Result<&Group> {
        self.be_cluster_admin("see or change groups")?;
        self.directory.groups.get(&[name]).ok_or_else(|| Error::missing("group", name))
    }

    pub fn groups(&self) -> Result<impl Iterator<Item = &Group>> {
        self.be_cluster_admin("list groups")?;
        Ok(self.directory.groups.under(&[]))
    }

    pub fn tokens<'a>(&'a self, user: &'a str) -> Result<impl Iterator<Item = &'a Token>> {
        let user = self.self_or_admin(user, "list others' tokens")?;
        Ok(self.directory.held_tokens.under(&[user]))
    }

    pub fn secrets(&self) -> impl Iterator<Item = &Secret> {
        self.directory.secrets.under(&[&self.user])
    }

    /// Those on `scope`, which names `task`. With an empty one, those on the cluster and the virtual clusters that the
    /// caller runs.
    pub fn aces(&self, scope: &Scope, task: Option<&TaskHead>) -> Result<Vec<&Ace>> {
        let (aces, vc) = (&self.directory.aces, scope.virtual_cluster.as_str());
        if *scope != Scope::default() {
            self.administer(vc, task, "list the entries on")?;
            return Ok(aces.under(&[vc, &task.map(|task| task.id.to_string()).unwrap_or_default()]).collect());
        }
        let mut scopes: Vec<_> = [""].into_iter().chain(self.vcs().into_iter().map(Vc::name)).collect();
        scopes.retain(|scope| self.level(scope) == Level::Admin);
        if scopes.is_empty() {
            return Err(Error::Denied("only an admin may list entries; `yard whoami` shows your own".into()));
        }
        Ok(scopes.into_iter().flat_map(|scope| aces.under(&[scope, ""])).collect())
    }

    pub fn may_diagnose(&self) -> Result<Permit<Diagnosis>> {
        self.be_cluster_admin("diagnose the installation").map(|()| self.permit(Diagnosis))
    }

    pub fn may_audit(&self, vc: &str) -> Result<Permit<AuditLog>> {
        if vc.is_empty() && self.level("") == Level::Admin {
            return Ok(self.permit(AuditLog(None)));
        }
        let run: Vec<_> = self.vcs().into_iter().filter(|vc| self.level(vc.name()) == Level::Admin).collect();
        let vc = match (vc, run.as_slice()) {
            ("", []) => return Err(Error::Denied("only an admin may read the audit log".into())),
            ("", [only]) => only,
            ("", _) => return Err(Error::invalid("virtual_cluster", "name one (--vc); you are an admin of several")),
            (vc, _) => self.administered_vc(vc, "read its audit log")?,
        };
        Ok(self.permit(AuditLog(Some(vc.id()))))
    }

    /// The one that is named, or with `""` all that the caller may use.
    pub fn vcs_among(&self, name: &str) -> Result<Vec<&Vc>> {
        if name.is_empty() { Ok(self.vcs()) } else { Ok(vec![self.vc(name)?]) }
    }

    /// A permit to count what a virtual cluster uses.
    pub fn may_count(&self, vc: &Vc) -> Result<Permit<VcId>> {
        Ok(self.permit(self.vc(vc.name())?.id()))
    }

    /// To sum up what was used in the virtual cluster that is named, or with `""` in all that the caller may use.
    pub fn may_account(&self, vc: &str) -> Result<Permit<Vec<VcId>>> {
        if vc.is_empty() && self.level("") >= Level::User {
            return Ok(self.permit(vec![VcId::ANY]));
        } else if vc.is_empty() {
            self.be_a_user_somewhere()?;
        }
        Ok(self.permit(self.vcs_among(vc)?.into_iter().map(Vc::id).collect()))
    }

    pub fn may_see_nodes(&self) -> Result<Vec<Permit<VcId>>> {
        self.be_a_user_somewhere()?;
        Ok(self.vcs().into_iter().map(|vc| self.permit(vc.id())).collect())
    }

    pub fn storage(&self, vc: &str, name: &str) -> Result<&Storage> {
        let vc = self.vc(vc)?.name();
        self.directory.storages.get(&[vc, name]).ok_or_else(|| Error::missing_in("storage", name, vc))
    }

    pub fn storages(&self, vc: &str) -> Result<impl Iterator<Item = &Storage>> {
        Ok(self.vcs_among(vc)?.into_iter().flat_map(|vc| self.directory.storages.under(&[vc.name()])))
    }

    /// With no scope, the first of the caller's own, the virtual cluster's and the cluster's.
    pub fn template(&self, scope: TemplateScope, vc: &str, name: &str) -> Result<&Template> {
        let find = |scope: TemplateScope| {
            let holder = match scope {
                TemplateScope::User => &self.user,
                TemplateScope::VirtualCluster => self.vc(vc)?.name(),
                _ => self.be_a_user_somewhere().map(|()| "")?,
            };
            Ok(self.directory.templates.get(&[scope.word(), holder, name]))
        };
        let all = [TemplateScope::User, TemplateScope::VirtualCluster, TemplateScope::Cluster];
        let mut found = all.into_iter().filter(|each| [TemplateScope::Unspecified, *each].contains(&scope)).map(find);
        found.find_map(Result::transpose).unwrap_or_else(|| {
            let place = if scope == TemplateScope::Unspecified {
                String::new()
            } else {
                format!(" in the {} scope; `yard template list` shows each one's", scope.word())
            };
            Err(Error::NotFound(format!("{}{place}", Error::missing("template", name))))
        })
    }

    pub fn templates(&self, vc: &str) -> Result<impl Iterator<Item = &Template>> {
        let cluster = self.be_a_user_somewhere().ok().map(|()| (TemplateScope::Cluster, ""));
        let vcs = self.vcs_among(vc)?.into_iter().map(|vc| (TemplateScope::VirtualCluster, vc.name()));
        let holders = cluster.into_iter().chain([(TemplateScope::User, self.user.as_str())]).chain(vcs);
        Ok(holders.flat_map(|(scope, holder)| self.directory.templates.under(&[scope.word(), holder])))
    }
}
