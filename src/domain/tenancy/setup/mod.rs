//! Describes the set-up, which is the part of the directory that admins keep in files: users, groups, virtual clusters,
//! storages, grants and shared templates. This file exports it, `difference.rs` compares two versions of it, and
//! `edit/setup.rs` applies it.

mod difference;

use std::collections::{BTreeMap, BTreeSet};

pub use difference::{describe_kept_settings, describe_setup_changes, format_for_audit_log};

use super::{access::Caller, directory::Directory, external_identity::is_external_name};
use crate::{
    domain::Result,
    proto::{Ace, Setup, Storage, Template, TemplateScope, User, VirtualCluster},
};

impl User {
    /// Returns the user with only the fields that an admin sets.
    pub(super) fn settings(&self) -> Self {
        let Self { name, uid, gid, disabled, acts_for_groups, .. } = self.clone();
        Self { name, uid, gid, disabled, acts_for_groups, ..Self::default() }
    }
}

impl Directory {
    /// The access-control entries on the cluster and on virtual clusters.
    pub(super) fn all_grants(&self) -> impl Iterator<Item = &Ace> {
        self.aces.values_under(&[]).filter(|ace| ace.task_id().is_empty())
    }

    /// The templates of the cluster and of virtual clusters.
    pub(super) fn shared_templates(&self) -> impl Iterator<Item = &Template> {
        let scopes = [TemplateScope::Cluster, TemplateScope::VirtualCluster];
        scopes.into_iter().flat_map(|scope| self.templates.values_under(&[scope.as_str()]))
    }

    /// Returns every object of the set-up, without the fields that only the server sets.
    pub(super) fn whole_setup(&self) -> Setup {
        let vc_settings = |vc: &VirtualCluster| VirtualCluster { uid: 0, etag: String::new(), ..vc.clone() };
        let storage_settings = |storage: &Storage| Storage { r#type: 0, etag: String::new(), ..storage.clone() };
        let grant_settings = |ace: &Ace| Ace { updated_by: String::new(), update_time: None, ..ace.clone() };
        let template_settings = |template: &Template| {
            let Template { name, virtual_cluster, spec, .. } = template.clone();
            Template { name, virtual_cluster, spec, ..Template::default() }
        };
        Setup {
            users: self.all_users().map(User::settings).collect(),
            groups: self.groups.values_under(&[]).cloned().collect(),
            virtual_clusters: self.all_vcs().map(|vc| vc_settings(vc.message())).collect(),
            storages: self.all_storages().map(storage_settings).collect(),
            access: self.all_grants().map(grant_settings).collect(),
            templates: self.shared_templates().map(template_settings).collect(),
        }
    }
}

impl Setup {
    /// Returns each virtual cluster with its storages, its access entries and its templates, by its name.
    pub(super) fn parts_by_vc(&self) -> BTreeMap<&str, Self> {
        let mut parts = BTreeMap::<&str, Self>::new();
        for vc in &self.virtual_clusters {
            parts.entry(&vc.name).or_default().virtual_clusters.push(vc.clone());
        }
        for storage in &self.storages {
            parts.entry(&storage.virtual_cluster).and_modify(|part| part.storages.push(storage.clone()));
        }
        for ace in &self.access {
            parts.entry(ace.vc_name()).and_modify(|part| part.access.push(ace.clone()));
        }
        for template in &self.templates {
            parts.entry(&template.virtual_cluster).and_modify(|part| part.templates.push(template.clone()));
        }
        parts
    }
}

impl Caller {
    /// Returns the set-up as it is written to files. The result leaves out drains, which are temporary, and the
    /// users who exist only because they have signed in through another identity system.
    pub fn export_setup(&self) -> Result<Setup> {
        self.require_cluster_admin("export the set-up")?;
        let mut setup = self.directory().whole_setup();
        let members = BTreeSet::from_iter(setup.groups.iter().flat_map(|group| &group.members));
        let has_settings = |user: &User| *user != User { name: user.name.clone(), ..User::default() };
        setup.users.retain(|user| !is_external_name(&user.name) || has_settings(user) || members.contains(&user.name));
        setup.virtual_clusters.iter_mut().for_each(|vc| vc.drained = false);
        Ok(setup)
    }
}
