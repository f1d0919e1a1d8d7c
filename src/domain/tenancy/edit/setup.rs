//! Applies a whole set-up in one edit.
//!
//! The rules for single objects cannot simply run one after another, because objects refer to each other in circles: a
//! storage belongs to a virtual cluster, and the virtual cluster names that storage as its `home_storage`. So this rule
//! first checks each object by itself and writes it, then prunes, and only then checks the references, in the directory
//! that results.

use std::collections::BTreeSet;

use super::{
    DirectoryEditor,
    aces::check_single_principal,
    templates::{MAX_TEMPLATES_PER_OWNER, validate_template},
    users_and_groups::{check_group_name, check_group_size, check_principal_exists, validate_user, with_claims_of},
    vcs::check_extended_resource_count,
};
use crate::{
    domain::{
        Error, Result,
        base::error::{AtField, require},
        excerpt,
        tenancy::{
            directory::{Directory, KeyedMessage},
            setup::{describe_setup_changes, format_for_audit_log},
            storage::validate_storage,
            vc::Vc,
        },
    },
    proto::{Ace, Group, Level, Scope, Setup, SetupChange, Storage, Template, TemplateScope, User, VirtualCluster},
};

/// Puts the position of an object in the request in front of the path of an invalid field.
fn under_item(list: &str, index: usize) -> impl Fn(Error) -> Error {
    move |error| error.under_field(&format!("setup.{list}[{index}]"))
}

/// Turns every object of one list into the form in which it is stored. Refuses an object that is listed twice.
fn prepare_list<E: KeyedMessage>(
    list: &str,
    objects: Vec<E>,
    mut prepare: impl FnMut(E) -> Result<E>,
) -> Result<Vec<E>> {
    let mut keys = BTreeSet::new();
    let prepare_item = |(index, object)| {
        let object = prepare(object).map_err(under_item(list, index))?;
        require(keys.insert(object.key()), || "is given twice, in this file or in another".into())
            .at_field(format_args!("setup.{list}[{index}]"))?;
        Ok(object)
    };
    objects.into_iter().enumerate().map(prepare_item).collect()
}

/// Runs `check` on every object of one list.
fn check_list<E>(list: &str, objects: &[E], check: impl Fn(&E) -> Result<()>) -> Result<()> {
    objects.iter().enumerate().try_for_each(|(index, object)| check(object).map_err(under_item(list, index)))
}

/// Returns the `stored` objects that are not among the `listed` ones.
fn unlisted<'a, E: KeyedMessage>(stored: impl Iterator<Item = &'a E>, listed: &[E]) -> Vec<&'a E> {
    let keys = BTreeSet::from_iter(listed.iter().map(E::key));
    stored.filter(|object| !keys.contains(&object.key())).collect()
}

impl DirectoryEditor<'_> {
    /// Makes the directory match `setup`, and returns what has changed. With `prune`, the objects that `setup` lacks
    /// are deleted. The store checks that no unfinished task uses a deleted virtual cluster or storage.
    pub fn apply_setup(&mut self, setup: Setup, prune: bool) -> Result<Vec<SetupChange>> {
        self.caller.require_cluster_admin("apply a set-up")?;
        let setup = self.prepare_setup(setup)?;
        self.write_setup(&setup);
        if prune {
            self.prune(&setup)?;
        }

        let after = self.edit.resulting_directory()?;
        check_references(&setup, &after)?;
        self.check_edit_breaks_no_vc()?;
        if !after.is_cluster_admin(self.caller.user())
            || after.user(self.caller.user()).is_none_or(|user| user.disabled)
        {
            return Err(Error::refused(format!(
                "this set-up would lock you ({}) out; keep your user enabled and a cluster admin",
                self.caller.user()
            )));
        }
        self.record_changes(&after)
    }

    /// Returns the changes that lead to `after`, and describes them for the audit log.
    fn record_changes(&mut self, after: &Directory) -> Result<Vec<SetupChange>> {
        let old_setup = self.directory.whole_setup();
        let new_setup = after.whole_setup();
        let mut old_parts = old_setup.parts_by_vc();
        for (name, new_part) in new_setup.parts_by_vc() {
            let changes = describe_setup_changes(&old_parts.remove(name).unwrap_or_default(), &new_part)?;
            if !changes.is_empty() {
                self.edit.audit_details_by_vc.push((name.to_owned(), format_for_audit_log(&changes)));
            }
        }

        let changes = describe_setup_changes(&old_setup, &new_setup)?;
        self.edit.audit_detail = Some(format_for_audit_log(&changes));
        Ok(changes)
    }

    /// Checks each object by itself, and fills in what the server sets.
    fn prepare_setup(&mut self, setup: Setup) -> Result<Setup> {
        let virtual_clusters = prepare_list("virtual_clusters", setup.virtual_clusters, |vc| self.prepare_vc(vc))?;
        Ok(Setup {
            users: prepare_list("users", setup.users, |user| self.prepare_user(user))?,
            groups: prepare_list("groups", setup.groups, prepare_group)?,
            storages: prepare_list("storages", setup.storages, |storage| {
                self.prepare_storage(storage, &virtual_clusters)
            })?,
            access: prepare_list("access", setup.access, |ace| self.prepare_grant(ace))?,
            templates: prepare_list("templates", setup.templates, |template| self.prepare_template(template))?,
            virtual_clusters,
        })
    }

    /// Validates a user. A disabled user stays disabled, since the file may be older than that change.
    fn prepare_user(&self, user: User) -> Result<User> {
        let stored = self.directory.user(&user.name).cloned().unwrap_or_default();
        let user = User { disabled: user.disabled || stored.disabled, ..user.settings() };
        validate_user(with_claims_of(&stored, user))
    }

    /// Validates a virtual cluster and gives it its uid. A drain stays, since the file may be older than the drain.
    fn prepare_vc(&mut self, vc: VirtualCluster) -> Result<VirtualCluster> {
        let stored = self.directory.vc(&vc.name).map(Vc::message);
        let uid = stored.map_or_else(|| self.edit.new_vc_uid(), |stored| stored.uid);
        let drained = vc.drained || stored.is_some_and(|stored| stored.drained);
        Ok(Vc::parse(VirtualCluster { uid, drained, caller_level: 0, ..vc })?.message().clone())
    }

    /// Validates a storage. It keeps `holds_homes`, since clearing the flag would let any task mount the users' homes.
    fn prepare_storage(&self, storage: Storage, vcs: &[VirtualCluster]) -> Result<Storage> {
        require(!storage.virtual_cluster.is_empty(), || "is missing".into()).at_field("virtual_cluster")?;
        let stored = self.directory.storages.get(&[&storage.virtual_cluster, &storage.name]);
        let is_home_storage =
            vcs.iter().any(|vc| vc.name == storage.virtual_cluster && vc.home_storage == storage.name);
        let holds_homes = storage.holds_homes || is_home_storage || stored.is_some_and(|stored| stored.holds_homes);
        validate_storage(Storage { holds_homes, ..storage })
    }

    fn prepare_grant(&self, ace: Ace) -> Result<Ace> {
        check_single_principal(&ace)?;
        let Scope { virtual_cluster, task_id, cluster } = ace.scope.clone().unwrap_or_default();
        require(task_id.is_empty() && cluster == virtual_cluster.is_empty(), || {
            "set either `cluster: true` or `virtual_cluster`".into()
        })
        .at_field("scope")?;
        require(ace.level() != Level::Unspecified, || "give user, collaborator or admin".into()).at_field("level")?;

        let unchanged = self.directory.aces.get_by_key(&ace.key()).filter(|stored| stored.level == ace.level);
        let changed = || Ace { updated_by: self.caller.user().to_owned(), update_time: self.edit.timestamp(), ..ace };
        Ok(unchanged.cloned().unwrap_or_else(changed))
    }

    fn prepare_template(&self, mut template: Template) -> Result<Template> {
        let names_vc = !template.virtual_cluster.is_empty();
        let scope = if names_vc { TemplateScope::VirtualCluster } else { TemplateScope::Cluster };
        require([0, scope.into()].contains(&template.scope), || {
            "leave this out; a template belongs to its `virtual_cluster`, or else to the cluster".into()
        })
        .at_field("scope")?;
        template.set_scope(scope);
        validate_template(&template)?;

        let unchanged = self.directory.templates.get_by_key(&template.key()).filter(|old| old.spec == template.spec);
        let changed =
            || Template { updated_by: self.caller.user().to_owned(), update_time: self.edit.timestamp(), ..template };
        Ok(unchanged.cloned().unwrap_or_else(changed))
    }

    /// Writes the objects that differ from the stored ones.
    fn write_setup(&mut self, setup: &Setup) {
        let directory = self.directory;
        self.edit.put_changed(&setup.users, |key| directory.users.get_by_key(key));
        self.edit.put_changed(&setup.groups, |key| directory.groups.get_by_key(key));
        self.edit.put_changed(&setup.virtual_clusters, |key| directory.vcs.get_by_key(key).map(Vc::message));
        self.edit.put_changed(&setup.storages, |key| directory.storages.get_by_key(key));
        self.edit.put_changed(&setup.access, |key| directory.aces.get_by_key(key));
        self.edit.put_changed(&setup.templates, |key| directory.templates.get_by_key(key));

        let stored_homes =
            setup.virtual_clusters.iter().filter_map(|vc| directory.storages.get(&[&vc.name, &vc.home_storage]));
        for storage in unlisted(stored_homes.filter(|storage| !storage.holds_homes), &setup.storages) {
            self.edit.put(Storage { holds_homes: true, ..storage.clone() });
        }
    }

    /// Deletes the objects that `setup` lacks. Fails if a group or a storage among them is in use.
    fn prune(&mut self, setup: &Setup) -> Result<()> {
        let directory = self.directory;
        for vc in unlisted(directory.all_vcs().map(Vc::message), &setup.virtual_clusters) {
            self.delete_vc(&vc.name)?;
        }
        self.edit.remove(unlisted(directory.all_grants(), &setup.access));
        self.edit.remove(unlisted(directory.shared_templates(), &setup.templates));

        for group in unlisted(directory.groups.values_under(&[]), &setup.groups) {
            if let Some(share) = directory.shares_with_principal(["", &group.name]).next() {
                let task = share.describe_scope();
                return Err(Error::refused(format!("group {} is in use, since {task} is shared with it", group.name)));
            }
            self.edit.remove([group]);
            self.edit.stop_acting_for_group(&group.name)?;
        }

        for storage in unlisted(directory.all_storages(), &setup.storages) {
            let mounts_storage = |template: &&Template| {
                template.virtual_cluster == storage.virtual_cluster
                    && template.spec.iter().flat_map(|spec| &spec.mounts).any(|mount| mount.storage() == storage.name)
            };
            if let Some(template) = setup.templates.iter().find(mounts_storage) {
                let storage = storage.describe();
                return Err(Error::refused(format!("{storage} is in use, since template {} mounts it", template.name)));
            }
            self.edit.remove([storage]);
            self.edit.pruned_storages.push(storage.clone());
        }
        Ok(())
    }
}

fn prepare_group(Group { name, members }: Group) -> Result<Group> {
    check_group_name(&name)?;
    let members = Vec::from_iter(BTreeSet::from_iter(members));
    check_group_size(&members)?;
    Ok(Group { name, members })
}

/// Checks that everything which the objects of `setup` name exists in `after`, the directory after the edit.
fn check_references(setup: &Setup, after: &Directory) -> Result<()> {
    let check_vc_exists = |field: &str, vc: &str| {
        let problem = || format!("the set-up has no virtual cluster {vc}");
        require(vc.is_empty() || after.vc(vc).is_some(), problem).at_field(field)
    };
    let check_principal = |field: &str, principal: [&str; 2]| {
        check_principal_exists(after, principal).map_err(|error| match (error, principal) {
            (Error::NotFound(_), ["", group]) => {
                Error::invalid(field, format!("there is no group {}; list the group in `groups`", excerpt(group, 100)))
            }
            (Error::NotFound(_), [user, _]) => {
                Error::invalid(field, format!("there is no user {}; list the user in `users`", excerpt(user, 100)))
            }
            (error, _) => Error::invalid(field, error.to_string()),
        })
    };

    check_list("users", &setup.users, |user| {
        user.acts_for_groups.iter().try_for_each(|group| check_principal("acts_for_groups", ["", group]))
    })?;
    check_list("groups", &setup.groups, |group| match group.members.iter().find(|user| after.user(user).is_none()) {
        Some(unknown) => {
            Err(Error::invalid("members", format!("there is no user {unknown}; list the user in `users`")))
        }
        None => Ok(()),
    })?;
    check_list("storages", &setup.storages, |storage| check_vc_exists("virtual_cluster", &storage.virtual_cluster))?;
    check_list("virtual_clusters", &setup.virtual_clusters, |vc| {
        check_extended_resource_count(after)?;
        after.vc(&vc.name).map_or(Ok(()), |vc| vc.check_usable_in(after))
    })?;
    check_list("access", &setup.access, |ace| {
        check_principal("principal", ace.user_and_group())?;
        check_vc_exists("scope.virtual_cluster", ace.vc_name())
    })?;
    check_list("templates", &setup.templates, |template| {
        check_vc_exists("virtual_cluster", &template.virtual_cluster)?;
        let count = after.templates.values_under(&[template.scope().as_str(), template.owner_name()]).count();
        let problem = || format!("its owner has more than the limit of {MAX_TEMPLATES_PER_OWNER} templates");
        require(count <= MAX_TEMPLATES_PER_OWNER, problem).at_field("name")
    })
}
