//! Creates and changes users and groups, and deletes groups. A user can be disabled, but never deleted.

use std::{collections::BTreeSet, time::Duration};

use prost_types::FieldMask;

use super::{DirectoryEdit, DirectoryEditor, OPERATOR_USER, check_etag, check_name_is_free};
use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            overlay, path,
            text::check_single_line,
        },
        quoted,
        tenancy::{
            directory::Directory,
            external_identity::{ExternalIdentity, is_external_name},
        },
    },
    proto::{Group, User},
};

const MAX_GROUP_MEMBERS: usize = 10_000;
const MAX_GROUPS_TO_ACT_FOR: usize = 100;

/// Checks the name of a user or a group.
fn check_principal_name(name: &str) -> Result<()> {
    require(!name.is_empty(), || "is empty".into()).at_field("name")?;
    require(name.trim() == name, || format!("{} starts or ends with a space", quoted(name))).at_field("name")?;
    require(name != OPERATOR_USER, || "is reserved for the operator who works directly on the database".into())
        .at_field("name")?;
    check_single_line(name, 256).at_field("name")
}

/// Checks that `principal`, which is `[user, ""]` or `["", group]`, can be given access.
pub(super) fn check_principal_exists(directory: &Directory, principal: [&str; 2]) -> Result<()> {
    match principal {
        // Users and groups from another identity system need not exist yet. No admin creates them, and they must be
        // given access before their first call.
        [name, ""] | ["", name] if is_external_name(name) => check_principal_name(name),
        ["", group] => directory.groups.get(&[group]).map(drop).ok_or_else(|| Error::not_found("group", group)),
        [user, _] => directory.user(user).map(drop).ok_or_else(|| Error::user_not_found(user)),
    }
}

pub(super) fn check_group_name(name: &str) -> Result<()> {
    check_principal_name(name)?;
    let problem = || "has the prefix of a group from another system; such groups need not be created".into();
    require(!is_external_name(name), problem).at_field("name")
}

pub(super) fn check_group_size(members: &[String]) -> Result<()> {
    require(members.len() <= MAX_GROUP_MEMBERS, || format!("a group has at most {MAX_GROUP_MEMBERS} members"))
        .map_err(Error::ResourceExhausted)
}

/// Checks a user's settings, and returns the user with the name of their home folder filled in.
pub(super) fn validate_user(user: User) -> Result<User> {
    check_principal_name(&user.name)?;
    for (field, id) in [("uid", user.uid), ("gid", user.gid)] {
        let is_in_range = id.is_none_or(|id| (0..=i32::MAX.into()).contains(&id));
        require(is_in_range, || format!("must be from 0 to {}", i32::MAX)).at_field(field)?;
    }
    let problem = || format!("there are more than the limit of {MAX_GROUPS_TO_ACT_FOR} groups");
    require(user.acts_for_groups.len() <= MAX_GROUPS_TO_ACT_FOR, problem).at_field("acts_for_groups")?;
    Ok(User { home: path::home_folder_name(&user.name), last_seen_time: None, ..user })
}

/// Returns `user` with the claims of `stored`. The claims are the groups and times that come from another identity
/// system's credentials. No request may set them.
pub(super) fn with_claims_of(stored: &User, user: User) -> User {
    let User { claimed_groups, claim_time, session_expire_time, groups_expire_time, .. } = stored.clone();
    User { claimed_groups, claim_time, session_expire_time, groups_expire_time, ..user }
}

impl DirectoryEdit {
    /// Stores what verified credentials say about a user from another identity system, and creates the user if need be.
    /// This checks no rights, and is only for the server itself.
    pub fn enrol_external_user(&mut self, identity: &ExternalIdentity) -> Result<()> {
        if let Some(user) = identity.updated_user(&self.directory, self.now) {
            self.put(validate_user(user)?);
        }
        Ok(())
    }

    /// Takes a deleted group out of every user's `acts_for_groups`, so that nobody acts for a later group of that name.
    pub(super) fn stop_acting_for_group(&mut self, group: &str) -> Result<()> {
        let directory = self.resulting_directory()?;
        for mut user in
            directory.all_users().filter(|user| user.acts_for_groups.iter().any(|name| name == group)).cloned()
        {
            user.acts_for_groups.retain(|name| name != group);
            self.put(user);
        }
        Ok(())
    }

    /// Removes the groups that a user has from an OpenID Connect provider, if the groups have expired because no recent
    /// token has listed them. This checks no rights, and is only for the server itself.
    pub fn expire_provider_groups(&mut self, name: &str, session_lifetime: Duration) -> Result<()> {
        let has_lapsed =
            |user: &&User| user.provider_groups_expiry(session_lifetime).is_some_and(|expiry| expiry <= self.now);
        if let Some(user) = self.directory.user(name).filter(has_lapsed).cloned() {
            // Credentials older than `claim_time` cannot change the groups. With that time cleared, the next valid
            // token brings the groups back, however long ago it was issued.
            self.put(User { claimed_groups: Vec::new(), claim_time: None, groups_expire_time: None, ..user });
        }
        Ok(())
    }
}

impl DirectoryEditor<'_> {
    pub fn create_user(&mut self, user: User) -> Result<User> {
        self.caller.require_cluster_admin("create users")?;
        check_name_is_free(self.directory.user(&user.name), "user", &user.name)?;
        self.put_user(with_claims_of(&User::default(), user))
    }

    pub fn update_user(&mut self, update: &User, mask: Option<FieldMask>) -> Result<User> {
        self.caller.require_cluster_admin("change users")?;
        let stored = self.directory.user(&update.name).ok_or_else(|| Error::user_not_found(&update.name))?;
        let user = self.put_user(with_claims_of(stored, overlay::apply_update(stored, update, mask)?))?;
        check_etag(&update.etag, &stored.etag, &user.etag, format_args!("user {}", user.name))?;
        Ok(user)
    }

    fn put_user(&mut self, user: User) -> Result<User> {
        let user = validate_user(user).map_err(|error| error.under_field("user"))?;
        for group in &user.acts_for_groups {
            check_principal_exists(self.directory, ["", group])
                .map_err(|error| error.under_field("user.acts_for_groups"))?;
        }
        Ok(self.edit.put(user))
    }

    pub fn create_group(&mut self, Group { name, members }: Group) -> Result<Group> {
        self.caller.require_cluster_admin("create groups")?;
        check_group_name(&name).map_err(|error| error.under_field("group"))?;
        check_name_is_free(self.directory.groups.get(&[&name]), "group", &name)?;
        self.store_group_with_members(&Group { name, members: Vec::new() }, &members, &[])
    }

    pub fn change_members(&mut self, group: &str, add: &[String], remove: &[String]) -> Result<Group> {
        self.store_group_with_members(self.caller.find_group(group)?, add, remove)
    }

    /// Stores `group` with the users in `add` added, and those in `remove` removed.
    fn store_group_with_members(&mut self, group: &Group, add: &[String], remove: &[String]) -> Result<Group> {
        // A mistyped name must not look like a removal that worked.
        if let Some(unknown) = add.iter().chain(remove).find(|user| self.directory.user(user).is_none()) {
            return Err(Error::user_not_found(unknown));
        }

        let members: BTreeSet<_> = group.members.iter().chain(add).collect();
        let members: Vec<_> = members.difference(&remove.iter().collect()).map(|&user| user.clone()).collect();
        check_group_size(&members)?;
        Ok(self.edit.put(Group { name: group.name.clone(), members }))
    }

    /// Deletes a group and its access-control entries, which a new group of the same name would otherwise inherit.
    pub fn delete_group(&mut self, name: &str) -> Result<()> {
        self.edit.remove([self.caller.find_group(name)?]);
        let principal = ["", name];
        self.edit.remove(self.directory.grants_to_principal(principal));
        self.edit.remove(self.directory.shares_with_principal(principal));
        self.edit.stop_acting_for_group(name)
    }
}
