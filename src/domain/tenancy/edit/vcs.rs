//! Creates, changes and deletes virtual clusters, and refuses any edit that would make a virtual cluster unusable.
//!
//! A virtual cluster's settings refer to its storages, and its defaults go into every task. So one bad edit, such as
//! deleting a storage that the defaults mount, would make every submission fail. Such an edit is refused instead.

use std::collections::BTreeSet;

use prost_types::FieldMask;

use super::{DirectoryEditor, check_etag, check_name_is_free};
use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            overlay,
        },
        spec::{ParsedSpec, extended_resources::MAX_ALLOWED_BY_VCS},
        tenancy::{directory::Directory, storage::StorageLocation, task_inputs::TaskInputs, vc::Vc},
    },
    proto::{Storage, TaskKind, TaskSpec, TemplateScope, User, VirtualCluster},
};

impl DirectoryEditor<'_> {
    pub fn create_vc(&mut self, vc: VirtualCluster) -> Result<VirtualCluster> {
        self.caller.require_cluster_admin("create virtual clusters")?;
        check_name_is_free(self.directory.vc(&vc.name), "virtual cluster", &vc.name)?;
        let uid = self.edit.new_vc_uid();
        self.put_vc(VirtualCluster { uid, ..vc })
    }

    pub fn update_vc(&mut self, update: &VirtualCluster, mask: Option<FieldMask>) -> Result<VirtualCluster> {
        let stored = self.find_vc_as_cluster_admin(&update.name, "change virtual clusters")?.message().clone();
        let vc = self.put_vc(VirtualCluster { uid: stored.uid, ..overlay::apply_update(&stored, update, mask)? })?;
        check_etag(&update.etag, &stored.etag, &vc.etag, format_args!("virtual cluster {}", vc.name))?;
        Ok(vc)
    }

    /// Deletes a virtual cluster with its access-control entries, storages, templates and notification channels.
    pub fn delete_vc(&mut self, name: &str) -> Result<()> {
        let vc = self.find_vc_as_cluster_admin(name, "delete virtual clusters")?.clone();
        self.edit.deleted_vcs.push(vc.id());
        self.edit.remove([vc.message()]);
        self.edit.remove(self.directory.aces.values_under(&[name]));
        self.edit.remove(self.directory.storages.values_under(&[name]));
        self.edit.remove(self.directory.channels.values_under(&[name]));
        self.edit.remove(self.directory.channel_secrets.values_under(&[name]));
        self.edit.remove(self.directory.templates.values_under(&[TemplateScope::VirtualCluster.as_str(), name]));
        Ok(())
    }

    fn find_vc_as_cluster_admin(&self, name: &str, action: &str) -> Result<&Vc> {
        self.caller.require_cluster_admin(action)?;
        self.directory.vc(name).ok_or_else(|| Error::vc_not_found(name))
    }

    /// Validates and stores a virtual cluster's settings, and marks its home storage as holding homes.
    fn put_vc(&mut self, message: VirtualCluster) -> Result<VirtualCluster> {
        let in_request = |error: Error| error.under_field("virtual_cluster");
        // `caller_level` belongs to a reply, and is never stored.
        let parsed = Vc::parse(VirtualCluster { caller_level: 0, ..message }).map_err(in_request)?;
        let vc = self.edit.put(parsed.message().clone());
        if let Some(home_storage) = self.directory.storages.get(&[&vc.name, &vc.home_storage])
            && !home_storage.holds_homes
        {
            self.edit.put(Storage { holds_homes: true, ..home_storage.clone() });
        }

        let after = self.edit.resulting_directory()?;
        check_extended_resource_count(&after).map_err(in_request)?;
        if let Some(edited) = after.vc(&vc.name) {
            edited.check_usable_in(&after).map_err(in_request)?;
        }
        self.check_vcs_stay_usable(after.all_vcs().filter(|other| other.name() != vc.name), &after)?;
        Ok(vc)
    }

    /// Refuses an edit after which some virtual cluster would refuse every task.
    pub(super) fn check_edit_breaks_no_vc(&self) -> Result<()> {
        let after = self.edit.resulting_directory()?;
        self.check_vcs_stay_usable(after.all_vcs(), &after)
    }

    /// Fails if one of `vcs` is usable now and is not usable in `after`, the directory after the edit. A virtual
    /// cluster that is broken already, for example by a damaged row, blocks no edit.
    fn check_vcs_stay_usable<'a>(&self, vcs: impl Iterator<Item = &'a Vc>, after: &Directory) -> Result<()> {
        let was_usable =
            |vc: &Vc| self.directory.vc(vc.name()).is_none_or(|before| before.check_usable_in(self.directory).is_ok());
        for vc in vcs {
            if let Err(error) = vc.check_usable_in(after)
                && was_usable(vc)
            {
                return Err(Error::refused(format!(
                    "this change would break virtual cluster {}, so change its settings first. The error would be: \
                     {error}",
                    vc.name()
                )));
            }
        }
        Ok(())
    }
}

pub(super) fn check_extended_resource_count(directory: &Directory) -> Result<()> {
    let names = BTreeSet::from_iter(directory.all_vcs().flat_map(|vc| &vc.message().allowed_extended_resources));
    require(names.len() <= MAX_ALLOWED_BY_VCS, || {
        format!("all virtual clusters together may allow at most {MAX_ALLOWED_BY_VCS} different names")
    })
    .at_field("allowed_extended_resources")
}

impl Vc {
    /// Checks that a task which asks for nothing of its own could have the storages and defaults that these settings
    /// give it.
    pub(super) fn check_usable_in(&self, directory: &Directory) -> Result<()> {
        // Virtual clusters may keep their users' home folders in the same place. But if one home storage lay inside
        // another, its homes would be in some user's folder.
        if let Some(location) = self.folder_storage_location(directory, "home_storage", &self.message().home_storage)?
            && directory
                .home_locations()
                .any(|(other_vc, homes)| location != *homes && self.locations_overlap(&location, other_vc, homes))
        {
            return Err(Error::invalid(
                "home_storage",
                "the storage lies inside or around another storage that holds homes",
            ));
        }
        if let Some(location) = self.folder_storage_location(directory, "data_storage", &self.message().data_storage)?
            && directory.home_locations().any(|(other_vc, homes)| self.locations_overlap(&location, other_vc, homes))
        {
            return Err(Error::invalid(
                "data_storage",
                "the storage overlaps users' homes; give it a place of its own",
            ));
        }

        for kind in TaskKind::ALL {
            let Some(defaults) = self.defaults(kind) else { continue };
            let field = format!("defaults.{}", kind.as_str());
            self.check_defaults(directory, kind, defaults.clone()).map_err(|error| match error {
                Error::PermissionDenied(problem) => Error::invalid(field, problem),
                other => other.under_field(&field),
            })?;
        }
        Ok(())
    }

    /// Returns the location of the storage `name`, after checking that it can serve as the setting `field`, which is
    /// `home_storage` or `data_storage`. Returns `None` if `name` is empty.
    fn folder_storage_location(
        &self,
        directory: &Directory,
        field: &str,
        name: &str,
    ) -> Result<Option<StorageLocation>> {
        if name.is_empty() {
            return Ok(None);
        }
        let invalid = |problem: String| Err(Error::invalid(field, problem));
        let Some(storage) = directory.storages.get(&[self.name(), name]) else {
            return invalid(Error::not_found_in_vc("storage", name, self.name()).to_string());
        };

        let location = StorageLocation::from_storage(storage)?;
        if location.is_bucket() {
            return invalid(format!("{name} is a bucket, and only folders can be mounted"));
        }
        if field == "home_storage" && storage.read_only {
            return invalid(format!("{name} is read-only"));
        }
        if field == "home_storage" && !storage.holds_homes {
            return invalid(format!("{name} must be marked as holding homes for as long as it is the home storage"));
        }
        match self.check_volume(name, &location) {
            Ok(()) => Ok(Some(location)),
            Err(denial) => invalid(denial.to_string()),
        }
    }

    /// Checks the defaults for one kind of task as if they were the whole spec of a submitted task.
    fn check_defaults(&self, directory: &Directory, kind: TaskKind, mut defaults: TaskSpec) -> Result<()> {
        for (field, is_set) in [
            ("command", kind == TaskKind::Job && !defaults.command.is_empty()),
            ("args", !defaults.args.is_empty()),
            ("script", defaults.script.is_some()),
            ("template", defaults.template.is_some()),
            ("virtual_cluster", defaults.virtual_cluster.is_some()),
        ] {
            require(!is_set, || "cannot have a default".into()).at_field(field)?;
        }
        kind.check_no_unused_fields(&defaults)?;
        defaults.check_reusable_as_template()?;
        ParsedSpec::parse_partial(defaults.clone())?;

        // Keep only the Kubernetes Secrets, written `SECRET/KEY`. Whether a personal secret exists depends on the user.
        defaults.secret_env.retain(|_, source| source.contains('/'));
        self.apply_quota_resource_defaults(kind, &mut defaults);
        let spec = ParsedSpec::parse_partial(defaults)?;
        self.check_maximums(&spec)?;
        self.check_quota_resources_nonzero(kind, &spec)?;
        TaskInputs::resolve(directory, self, &User::default(), &spec).map(drop)
    }
}
