//! Users and groups.

use std::{collections::BTreeSet, time::Duration};

use prost_types::FieldMask;

use super::{Edit, Editor, OPERATOR, unless_taken};
use crate::{
    domain::{
        Error, Result,
        error::{AtField, require},
        external::{Claimed, is_external},
        overlay, path, quoted,
        spec::check_line,
    },
    proto::{Group, User},
};

const MAX_MEMBERS: usize = 10_000;

pub(super) fn check_name(name: &str) -> Result<()> {
    require(!name.is_empty(), || "is empty".into()).at("name")?;
    require(name.trim() == name, || format!("{} starts or ends with a space", quoted(name))).at("name")?;
    require(name != OPERATOR, || "stands for whoever has the database".into()).at("name")?;
    check_line(name, 256).at("name")
}

/// With its home filled in.
pub(super) fn checked(user: User) -> Result<User> {
    check_name(&user.name)?;
    for (field, id) in [("uid", user.uid), ("gid", user.gid)] {
        let fits = id.is_none_or(|id| (0..=i32::MAX.into()).contains(&id));
        require(fits, || format!("must be from 0 to {}", i32::MAX)).at(field)?;
    }
    Ok(User { home: path::home_of(&user.name), ..user })
}

/// `user` with those fields of `stored` that only verified credentials can set.
fn with_claims_of(stored: &User, user: User) -> User {
    let User { claimed_groups, claim_time, session_expire_time, groups_expire_time, .. } = stored.clone();
    User { claimed_groups, claim_time, session_expire_time, groups_expire_time, ..user }
}

impl Edit {
    /// For the server, which has verified the claim.
    pub fn enrol(&mut self, claimed: &Claimed) -> Result<()> {
        if let Some(user) = claimed.updated_user(&self.directory, self.now) {
            self.put(checked(user)?);
        }
        Ok(())
    }

    /// For the server: takes from a user the groups that no token has listed for too long.
    pub fn lapse_groups(&mut self, name: &str, session_lifetime: Duration) -> Result<()> {
        let has_lapsed = |user: &&User| user.groups_lapse_time(session_lifetime).is_some_and(|end| end <= self.now);
        if let Some(user) = self.directory.user(name).filter(has_lapsed).cloned() {
            // Without a `claim_time`, any valid token brings its groups back.
            self.put(User { claimed_groups: Vec::new(), claim_time: None, groups_expire_time: None, ..user });
        }
        Ok(())
    }
}

impl Editor<'_> {
    pub fn create_user(&mut self, user: User) -> Result<User> {
        self.caller.be_cluster_admin("create users")?;
        let user = checked(with_claims_of(&User::default(), user)).map_err(|error| error.within("user"))?;
        unless_taken(self.directory.user(&user.name), "user", &user.name)?;
        Ok(self.edit.put(user))
    }

    pub fn update_user(&mut self, given: &User, mask: Option<FieldMask>) -> Result<User> {
        self.caller.be_cluster_admin("change users")?;
        let stored = self.directory.user(&given.name).ok_or_else(|| Error::no_user(&given.name))?;
        let user = with_claims_of(stored, overlay::update(stored, given, mask)?);
        Ok(self.edit.put(checked(user).map_err(|error| error.within("user"))?))
    }

    pub fn create_group(&mut self, Group { name, members }: Group) -> Result<Group> {
        self.caller.be_cluster_admin("create groups")?;
        check_name(&name).map_err(|error| error.within("group"))?;
        let theirs = || "starts like a group from another system, and those need not be created".into();
        require(!is_external(&name), theirs).at("group.name")?;
        unless_taken(self.directory.groups.get(&[&name]), "group", &name)?;
        self.put_members(&Group { name, members: Vec::new() }, &members, &[])
    }

    pub fn change_members(&mut self, group: &str, add: &[String], remove: &[String]) -> Result<Group> {
        self.put_members(self.caller.group(group)?, add, remove)
    }

    fn put_members(&mut self, group: &Group, add: &[String], remove: &[String]) -> Result<Group> {
        // A mistyped name must not look like a removal that worked.
        if let Some(unknown) = add.iter().chain(remove).find(|user| self.directory.user(user).is_none()) {
            return Err(Error::no_user(unknown));
        }
        let members: BTreeSet<_> = group.members.iter().chain(add).collect();
        let members: Vec<_> = members.difference(&remove.iter().collect()).map(|&user| user.clone()).collect();
        if members.len() > MAX_MEMBERS {
            return Err(Error::Exhausted(format!("a group has at most {MAX_MEMBERS} members")));
        }
        Ok(self.edit.put(Group { name: group.name.clone(), members }))
    }

    /// Its entries go too, or a new group of that name would inherit them.
    pub fn delete_group(&mut self, name: &str) -> Result<()> {
        self.edit.remove([self.caller.group(name)?]);
        self.edit.remove(self.directory.grants_to(["", name]).chain(self.directory.shares_with(["", name])));
        Ok(())
    }
}
