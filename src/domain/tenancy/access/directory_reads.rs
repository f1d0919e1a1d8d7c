//! What a caller may read of the directory and of the audit log.

use super::{Caller, Permit, TaskIdentity};
use crate::{
    domain::{
        Error, Result,
        base::time,
        tenancy::vc::{Vc, VcId},
    },
    proto::{Ace, Group, Level, Scope, Secret, Storage, Template, TemplateScope, Token, User, WhoAmIResponse},
};

/// The subject of a permit to read audit records: those of one virtual cluster, or all.
#[derive(Debug, Clone)]
pub struct AuditLogAccess(pub Option<VcId>);

/// The subject of a permit to examine the whole installation.
pub struct DiagnosisAccess;

impl Caller {
    pub fn who_am_i(&self) -> WhoAmIResponse {
        WhoAmIResponse {
            user: self.directory.user(&self.user).cloned(),
            groups: self.directory.groups_of(&self.user).map(str::to_owned).collect(),
            aces: self.directory.grants_for_user(&self.user).cloned().collect(),
            token: self.token.clone(),
            expire_time: self.expiry.map(time::to_proto),
        }
    }

    pub fn find_user(&self, name: &str) -> Result<&User> {
        let name = self.require_self_or_admin(name, "see other users")?;
        self.directory.user(name).ok_or_else(|| Error::user_not_found(name))
    }

    pub fn list_users(&self) -> Result<impl Iterator<Item = &User>> {
        self.require_cluster_admin("list users")?;
        Ok(self.directory.users.values_under(&[]))
    }

    pub fn find_group(&self, name: &str) -> Result<&Group> {
        self.require_cluster_admin("see or change groups")?;
        self.directory.groups.get(&[name]).ok_or_else(|| Error::not_found("group", name))
    }

    pub fn list_groups(&self) -> Result<impl Iterator<Item = &Group>> {
        self.require_cluster_admin("list groups")?;
        Ok(self.directory.groups.values_under(&[]))
    }

    pub fn list_tokens<'a>(&'a self, user: &'a str) -> Result<impl Iterator<Item = &'a Token>> {
        let user = self.require_self_or_admin(user, "list others' tokens")?;
        Ok(self.directory.tokens_by_user.values_under(&[user]))
    }

    pub fn list_secrets(&self) -> impl Iterator<Item = &Secret> {
        self.directory.secrets.values_under(&[&self.user])
    }

    /// Those on `scope`, which names `task`. With an empty one, those on the cluster and the virtual clusters that the
    /// caller runs.
    pub fn list_aces(&self, scope: &Scope, task: Option<&TaskIdentity>) -> Result<Vec<&Ace>> {
        let (aces, vc) = (&self.directory.aces, scope.virtual_cluster.as_str());
        if *scope != Scope::default() {
            self.require_scope_admin(vc, task, "list the entries on")?;
            return Ok(aces.values_under(&[vc, &task.map(|task| task.id.to_string()).unwrap_or_default()]).collect());
        }
        let mut scopes: Vec<_> = [""].into_iter().chain(self.usable_vcs().into_iter().map(Vc::name)).collect();
        scopes.retain(|scope| self.level_on(scope) == Level::Admin);
        if scopes.is_empty() {
            return Err(Error::PermissionDenied("only an admin may list entries; `yard whoami` shows your own".into()));
        }
        Ok(scopes.into_iter().flat_map(|scope| aces.values_under(&[scope, ""])).collect())
    }

    pub fn authorize_diagnosis(&self) -> Result<Permit<DiagnosisAccess>> {
        self.require_cluster_admin("diagnose the installation").map(|()| self.issue_permit(DiagnosisAccess))
    }

    pub fn authorize_audit_log(&self, vc: &str) -> Result<Permit<AuditLogAccess>> {
        if vc.is_empty() && self.level_on("") == Level::Admin {
            return Ok(self.issue_permit(AuditLogAccess(None)));
        }
        let run: Vec<_> = self.usable_vcs().into_iter().filter(|vc| self.level_on(vc.name()) == Level::Admin).collect();
        let vc = match (vc, run.as_slice()) {
            ("", []) => return Err(Error::PermissionDenied("only an admin may read the audit log".into())),
            ("", [only]) => only,
            ("", _) => return Err(Error::invalid("virtual_cluster", "name one (--vc); you are an admin of several")),
            (vc, _) => self.require_vc_admin(vc, "read its audit log")?,
        };
        Ok(self.issue_permit(AuditLogAccess(Some(vc.id()))))
    }

    /// The one that is named, or with `""` all that the caller may use.
    pub fn named_or_usable_vcs(&self, name: &str) -> Result<Vec<&Vc>> {
        if name.is_empty() { Ok(self.usable_vcs()) } else { Ok(vec![self.resolve_vc(name)?]) }
    }

    /// A permit to count what a virtual cluster uses.
    pub fn authorize_vc_usage(&self, vc: &Vc) -> Result<Permit<VcId>> {
        Ok(self.issue_permit(self.resolve_vc(vc.name())?.id()))
    }

    /// To sum up what was used in the virtual cluster that is named, or with `""` in all that the caller may use.
    pub fn authorize_usage_report(&self, vc: &str) -> Result<Permit<Vec<VcId>>> {
        if vc.is_empty() && self.level_on("") >= Level::User {
            return Ok(self.issue_permit(vec![VcId::ANY]));
        } else if vc.is_empty() {
            self.require_user_of_any_vc()?;
        }
        Ok(self.issue_permit(self.named_or_usable_vcs(vc)?.into_iter().map(Vc::id).collect()))
    }

    pub fn authorize_list_nodes(&self) -> Result<Vec<Permit<VcId>>> {
        self.require_user_of_any_vc()?;
        Ok(self.usable_vcs().into_iter().map(|vc| self.issue_permit(vc.id())).collect())
    }

    pub fn find_storage(&self, vc: &str, name: &str) -> Result<&Storage> {
        let vc = self.resolve_vc(vc)?.name();
        self.directory.storages.get(&[vc, name]).ok_or_else(|| Error::not_found_in_vc("storage", name, vc))
    }

    pub fn list_storages(&self, vc: &str) -> Result<impl Iterator<Item = &Storage>> {
        Ok(self.named_or_usable_vcs(vc)?.into_iter().flat_map(|vc| self.directory.storages.values_under(&[vc.name()])))
    }

    /// With no scope, the first of the caller's own, the virtual cluster's and the cluster's.
    pub fn find_template(&self, scope: TemplateScope, vc: &str, name: &str) -> Result<&Template> {
        let find = |scope: TemplateScope| {
            let holder = match scope {
                TemplateScope::User => &self.user,
                TemplateScope::VirtualCluster => self.resolve_vc(vc)?.name(),
                _ => self.require_user_of_any_vc().map(|()| "")?,
            };
            Ok(self.directory.templates.get(&[scope.as_str(), holder, name]))
        };
        let all = [TemplateScope::User, TemplateScope::VirtualCluster, TemplateScope::Cluster];
        let mut found = all.into_iter().filter(|each| [TemplateScope::Unspecified, *each].contains(&scope)).map(find);
        found.find_map(Result::transpose).unwrap_or_else(|| {
            let place = if scope == TemplateScope::Unspecified {
                String::new()
            } else {
                format!(" in the {} scope; `yard template list` shows each one's", scope.as_str())
            };
            Err(Error::NotFound(format!("{}{place}", Error::not_found("template", name))))
        })
    }

    pub fn list_templates(&self, vc: &str) -> Result<impl Iterator<Item = &Template>> {
        let cluster = self.require_user_of_any_vc().ok().map(|()| (TemplateScope::Cluster, ""));
        let vcs = self.named_or_usable_vcs(vc)?.into_iter().map(|vc| (TemplateScope::VirtualCluster, vc.name()));
        let holders = cluster.into_iter().chain([(TemplateScope::User, self.user.as_str())]).chain(vcs);
        Ok(holders.flat_map(|(scope, holder)| self.directory.templates.values_under(&[scope.as_str(), holder])))
    }
}
