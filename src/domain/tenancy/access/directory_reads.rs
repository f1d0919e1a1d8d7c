//! Decides what a caller may read apart from tasks: users, groups, tokens, access-control entries, storages, templates,
//! usage and the audit log.
//!
//! The `authorize_*` methods return a [`Permit`], the proof of access that the store asks for. A permit's subject says
//! what is allowed. `level_on("")` is the caller's level on the whole cluster.

use super::{Caller, Permit, TaskIdentity};
use crate::{
    domain::{
        Error, Result,
        base::{id::VcId, time},
        tenancy::vc::Vc,
    },
    proto::{
        Ace, Group, Level, NodeRestriction, Scope, Secret, Storage, Template, TemplateScope, Token, User,
        WhoAmIResponse,
    },
};

/// The subject of a permit to read the audit records of one virtual cluster, or with `None` all audit records.
#[derive(Debug, Clone, PartialEq)]
pub struct AuditLogAccess(pub Option<VcId>);

/// The subject of a permit to examine the whole installation.
pub struct DiagnosisAccess;

impl Caller {
    /// Describes the caller: their user, groups, access-control entries and credentials.
    pub fn who_am_i(&self) -> WhoAmIResponse {
        WhoAmIResponse {
            user: self.directory.user(&self.user).cloned(),
            groups: self.directory.groups_of(&self.user).map(str::to_owned).collect(),
            aces: self.directory.grants_for_user(&self.user).cloned().collect(),
            token: self.token.clone(),
            // A session's `expiry` is only the deadline for its next renewal.
            expire_time: self.token.as_ref().map_or(self.expiry.map(time::to_proto), |token| token.expire_time),
        }
    }

    /// Finds a user, or the caller if `name` is empty. Only a cluster admin may look up another user.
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

    /// Lists the tokens of `user`, or of the caller if `user` is empty. Only a cluster admin may name another user.
    pub fn list_tokens<'a>(&'a self, user: &'a str) -> Result<impl Iterator<Item = &'a Token>> {
        let user = self.require_self_or_admin(user, "list others' tokens")?;
        Ok(self.directory.tokens_by_user.values_under(&[user]))
    }

    /// Lists the names of the caller's personal secrets.
    pub fn list_secrets(&self) -> impl Iterator<Item = &Secret> {
        self.directory.secrets.values_under(&[&self.user])
    }

    /// Lists the access-control entries on `scope`, for an admin of the scope. `task` is the task that `scope` names,
    /// if any. An empty scope means every scope that the caller is an admin of, among the cluster and the virtual
    /// clusters.
    pub fn list_aces(&self, scope: &Scope, task: Option<&TaskIdentity>) -> Result<Vec<&Ace>> {
        let aces = &self.directory.aces;
        if *scope != Scope::default() {
            self.require_scope_admin(&scope.virtual_cluster, task, "list the entries on")?;
            let task_id = task.map(|task| task.id.to_string()).unwrap_or_default();
            return Ok(aces.values_under(&[&scope.virtual_cluster, &task_id]).collect());
        }

        // The empty name stands for the whole cluster.
        let mut scopes: Vec<_> = [""].into_iter().chain(self.usable_vcs().into_iter().map(Vc::name)).collect();
        scopes.retain(|scope| self.level_on(scope) == Level::Admin);
        if scopes.is_empty() {
            return Err(Error::PermissionDenied(
                "only an admin may list access entries; `yard whoami` shows your own".into(),
            ));
        }
        Ok(scopes.into_iter().flat_map(|scope| aces.values_under(&[scope, ""])).collect())
    }

    pub fn authorize_diagnosis(&self) -> Result<Permit<DiagnosisAccess>> {
        self.require_cluster_admin("diagnose the installation")?;
        Ok(self.issue_permit(DiagnosisAccess))
    }

    /// Lets an admin of `vc` read its audit log. An empty `vc` means the whole log for a cluster admin, and for anyone
    /// else the only virtual cluster that they are an admin of.
    pub fn authorize_audit_log(&self, vc: &str) -> Result<Permit<AuditLogAccess>> {
        if vc.is_empty() && self.level_on("") == Level::Admin {
            return Ok(self.issue_permit(AuditLogAccess(None)));
        }

        let administered_vcs: Vec<_> =
            self.usable_vcs().into_iter().filter(|vc| self.level_on(vc.name()) == Level::Admin).collect();
        let vc = match (vc, administered_vcs.as_slice()) {
            ("", []) => return Err(Error::PermissionDenied("only an admin may read the audit log".into())),
            ("", [only]) => only,
            ("", _) => {
                return Err(Error::invalid(
                    "virtual_cluster",
                    "name a virtual cluster (--vc); you are an admin of several",
                ));
            }
            (vc, _) => self.require_vc_admin(vc, "read its audit log")?,
        };
        Ok(self.issue_permit(AuditLogAccess(Some(vc.id()))))
    }

    /// The virtual cluster with this name, or every virtual cluster that the caller may use if `name` is empty.
    pub fn named_or_usable_vcs(&self, name: &str) -> Result<Vec<&Vc>> {
        if name.is_empty() { Ok(self.usable_vcs()) } else { Ok(vec![self.resolve_vc(name)?]) }
    }

    /// Lets a user of the virtual cluster see which resources its tasks hold now.
    pub fn authorize_vc_usage(&self, vc: &Vc) -> Result<Permit<VcId>> {
        Ok(self.issue_permit(self.resolve_vc(vc.name())?.id()))
    }

    /// Lets the caller sum up the past usage of `vc`, or of every virtual cluster that they may use if `vc` is empty.
    pub fn authorize_usage_report(&self, vc: &str) -> Result<Permit<Vec<VcId>>> {
        if vc.is_empty() && self.level_on("") >= Level::User {
            return Ok(self.issue_permit(vec![VcId::ANY]));
        }
        if vc.is_empty() {
            self.require_user_of_any_vc()?;
        }
        Ok(self.issue_permit(self.named_or_usable_vcs(vc)?.into_iter().map(Vc::id).collect()))
    }

    /// Lets a user of any virtual cluster list the nodes. Returns a permit to see the usage of each virtual cluster
    /// that the caller may use.
    pub fn authorize_list_nodes(&self) -> Result<Vec<Permit<VcId>>> {
        self.require_user_of_any_vc()?;
        Ok(self.usable_vcs().into_iter().map(|vc| self.issue_permit(vc.id())).collect())
    }

    /// Lets a user of any virtual cluster learn how many of each node's GPUs are free. The permits cover every virtual
    /// cluster, so nothing but those counts may be shown.
    pub fn authorize_free_gpu_count(&self) -> Result<Vec<Permit<VcId>>> {
        self.require_user_of_any_vc()?;
        Ok(self.directory.all_vcs().map(|vc| self.issue_permit(vc.id())).collect())
    }

    /// Returns why a node is cordoned or quarantined. The reason may name other teams' jobs, so only a cluster admin
    /// gets it.
    pub fn find_node_restriction(&self, node: &str) -> Option<&NodeRestriction> {
        self.directory.node_restrictions.get(&[node]).filter(|_| self.level_on("") == Level::Admin)
    }

    pub fn find_storage(&self, vc: &str, name: &str) -> Result<&Storage> {
        let vc = self.resolve_vc(vc)?.name();
        self.directory.storages.get(&[vc, name]).ok_or_else(|| Error::not_found_in_vc("storage", name, vc))
    }

    /// Lists the storages of `vc`, or of every virtual cluster that the caller may use if `vc` is empty.
    pub fn list_storages(&self, vc: &str) -> Result<impl Iterator<Item = &Storage>> {
        Ok(self.named_or_usable_vcs(vc)?.into_iter().flat_map(|vc| self.directory.storages.values_under(&[vc.name()])))
    }

    /// Finds the template with this name in `scope`. Without a scope, looks first among the caller's own templates,
    /// then among those of `vc`, and then among the cluster's.
    pub fn find_template(&self, scope: TemplateScope, vc: &str, name: &str) -> Result<&Template> {
        for candidate_scope in [TemplateScope::User, TemplateScope::VirtualCluster, TemplateScope::Cluster] {
            if scope != TemplateScope::Unspecified && scope != candidate_scope {
                continue;
            }
            let owner = match candidate_scope {
                TemplateScope::User => &self.user,
                TemplateScope::VirtualCluster => self.resolve_vc(vc)?.name(),
                _ => self.require_user_of_any_vc().map(|()| "")?,
            };
            if let Some(template) = self.directory.templates.get(&[candidate_scope.as_str(), owner, name]) {
                return Ok(template);
            }
        }

        let scope_hint = if scope == TemplateScope::Unspecified {
            String::new()
        } else {
            format!(" in the {} scope; `yard template list` shows each template's scope", scope.as_str())
        };
        Err(Error::NotFound(format!("{}{scope_hint}", Error::not_found("template", name))))
    }

    /// Lists the cluster's templates, the caller's own, and those of `vc`. An empty `vc` means every virtual cluster
    /// that the caller may use.
    pub fn list_templates(&self, vc: &str) -> Result<impl Iterator<Item = &Template>> {
        let cluster = self.require_user_of_any_vc().ok().map(|()| (TemplateScope::Cluster, ""));
        let vcs = self.named_or_usable_vcs(vc)?.into_iter().map(|vc| (TemplateScope::VirtualCluster, vc.name()));
        let owners = cluster.into_iter().chain([(TemplateScope::User, self.user.as_str())]).chain(vcs);
        Ok(owners.flat_map(|(scope, owner)| self.directory.templates.values_under(&[scope.as_str(), owner])))
    }
}
