//! Virtual clusters, and what they need of their storages.

use prost_types::FieldMask;

use super::{DirectoryEditor, check_name_is_free};
use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            overlay,
        },
        spec::ParsedSpec,
        submit::task_inputs::TaskInputs,
        tenancy::{directory::Directory, storage::StorageLocation, vc::Vc},
    },
    proto::{Storage, TaskKind, TaskSpec, TemplateScope, User, VirtualCluster},
};

impl DirectoryEditor<'_> {
    pub fn create_vc(&mut self, vc: VirtualCluster) -> Result<VirtualCluster> {
        self.caller.require_cluster_admin("create virtual clusters")?;
        check_name_is_free(self.directory.vc(&vc.name), "virtual cluster", &vc.name)?;
        self.put_vc(VirtualCluster { uid: self.directory.revision() + 1, ..vc })
    }

    pub fn update_vc(&mut self, given: &VirtualCluster, mask: Option<FieldMask>) -> Result<VirtualCluster> {
        let stored = self.find_vc_as_cluster_admin(&given.name, "change virtual clusters")?.message().clone();
        self.put_vc(VirtualCluster { uid: stored.uid, ..overlay::apply_update(&stored, given, mask)? })
    }

    pub fn delete_vc(&mut self, name: &str) -> Result<()> {
        let vc = self.find_vc_as_cluster_admin(name, "delete virtual clusters")?.clone();
        self.edit.deleted_vc = Some(vc.id());
        self.edit.remove([vc.message()]);
        self.edit.remove(self.directory.aces.values_under(&[name]));
        self.edit.remove(self.directory.storages.values_under(&[name]));
        self.edit.remove(self.directory.templates.values_under(&[TemplateScope::VirtualCluster.as_str(), name]));
        Ok(())
    }

    fn find_vc_as_cluster_admin(&self, name: &str, to: &str) -> Result<&Vc> {
        self.caller.require_cluster_admin(to)?;
        self.directory.vc(name).ok_or_else(|| Error::not_found("virtual cluster", name))
    }

    fn put_vc(&mut self, message: VirtualCluster) -> Result<VirtualCluster> {
        let in_request = |error: Error| error.under_field("virtual_cluster");
        let message = VirtualCluster { caller_level: 0, ..message };
        let vc = self.edit.put(Vc::parse(message).map_err(in_request)?.message().clone());
        if let Some(homes) =
            self.directory.storages.get(&[&vc.name, &vc.home_storage]).filter(|homes| !homes.holds_homes)
        {
            self.edit.put(Storage { holds_homes: true, ..homes.clone() });
        }
        let after = self.edit.resulting_directory()?;
        after.vc(&vc.name).map_or(Ok(()), |vc| vc.check_usable_in(&after)).map_err(in_request)?;
        self.check_vcs_stay_usable(after.all_vcs().filter(|other| other.name() != vc.name), &after)?;
        Ok(vc)
    }

    /// Refuses an edit after which some virtual cluster would refuse every task.
    pub(super) fn check_edit_breaks_no_vc(&self) -> Result<()> {
        let after = self.edit.resulting_directory()?;
        self.check_vcs_stay_usable(after.all_vcs(), &after)
    }

    /// One that is spoilt already, as by a damaged row, holds up no edit.
    fn check_vcs_stay_usable<'a>(&self, vcs: impl Iterator<Item = &'a Vc>, after: &Directory) -> Result<()> {
        let was_sound =
            |vc: &Vc| self.directory.vc(vc.name()).is_none_or(|vc| vc.check_usable_in(self.directory).is_ok());
        vcs.into_iter().try_for_each(|vc| {
            let spoilt = |error| {
                Error::refused(format!(
                    "that would break virtual cluster {}, so change its settings first. The fault would be: {error}",
                    vc.name()
                ))
            };
            vc.check_usable_in(after).or_else(|error| if was_sound(vc) { Err(spoilt(error)) } else { Ok(()) })
        })
    }
}

impl Vc {
    /// Whether a task that asks for nothing of its own gets what these settings give it.
    fn check_usable_in(&self, directory: &Directory) -> Result<()> {
        let find = |field: &str, name: &str| {
            let problem = match directory.storages.get(&[self.name(), name]) {
                _ if name.is_empty() => return Ok(None),
                None => Error::not_found_in_vc("storage", name, self.name()).to_string(),
                Some(storage) => match StorageLocation::from_storage(storage)? {
                    StorageLocation::Bucket { .. } => format!("{name} is a bucket, and only folders can be mounted"),
                    _ if field == "home_storage" && storage.read_only => format!("{name} is read-only"),
                    _ if field == "home_storage" && !storage.holds_homes => {
                        format!("{name} must be marked as holding homes")
                    }
                    location => match self.check_volume(name, &location) {
                        Ok(()) => return Ok(Some(location)),
                        Err(denial) => denial.to_string(),
                    },
                },
            };
            Err(Error::invalid(field, problem))
        };
        let overlapping = |ours: Option<StorageLocation>, wrong: fn(&StorageLocation, &StorageLocation) -> bool| {
            let ours = ours?;
            directory
                .home_locations()
                .find(|(other, homes)| wrong(&ours, homes) && self.locations_overlap(&ours, other, homes))
        };
        // Teams may share one set of homes, but one set inside another would be somebody's folder.
        if overlapping(find("home_storage", &self.message().home_storage)?, StorageLocation::ne).is_some() {
            return Err(Error::invalid("home_storage", "it lies inside or around another storage that holds homes"));
        }
        if overlapping(find("data_storage", &self.message().data_storage)?, |_, _| true).is_some() {
            return Err(Error::invalid("data_storage", "it would lead into users' homes; give it a place of its own"));
        }
        TaskKind::ALL.into_iter().try_for_each(|kind| {
            let field = format!("defaults.{}", kind.as_str());
            let checked = self.defaults(kind).map(|defaults| self.check_defaults(directory, kind, defaults.clone()));
            checked.unwrap_or(Ok(())).map_err(|error| match error {
                Error::PermissionDenied(problem) => Error::invalid(field, problem),
                other => other.under_field(&field),
            })
        })
    }

    fn check_defaults(&self, directory: &Directory, kind: TaskKind, mut defaults: TaskSpec) -> Result<()> {
        for (field, given) in [
            ("command", kind == TaskKind::Job && !defaults.command.is_empty()),
            ("script", defaults.script.is_some()),
            ("template", defaults.template.is_some()),
            ("virtual_cluster", defaults.virtual_cluster.is_some()),
        ] {
            require(!given, || "cannot have a default".into()).at_field(field)?;
        }
        kind.check_no_unused_fields(&defaults).and(defaults.check_reusable_as_template())?;
        ParsedSpec::parse_partial(defaults.clone())?;
        // Whether a user has a personal secret is their own affair.
        defaults.secret_env.retain(|_, source| source.contains('/'));
        self.apply_quota_resource_defaults(kind, &mut defaults);
        let spec = ParsedSpec::parse_partial(defaults)?;
        self.check_maximums(&spec)?;
        self.check_quota_resources_nonzero(kind, &spec)?;
        TaskInputs::resolve(directory, self, &User::default(), &spec).map(drop)
    }
}
