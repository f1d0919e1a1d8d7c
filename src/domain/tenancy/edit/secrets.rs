//! Keeps the names of users' personal secrets. The values are held by the launcher, the component that starts tasks,
//! and are never stored with the names.

use super::{DirectoryEditor, check_below_limit};
use crate::{
    domain::{
        Error, Result,
        base::error::{AtField, require},
        quoted,
        spec::{check_argument, check_simple_name},
        tenancy::access::Caller,
    },
    proto::Secret,
};

const MAX_SECRETS_PER_USER: usize = 100;
const MAX_SECRET_BYTES: usize = 64 << 10;

impl DirectoryEditor<'_> {
    /// Records that the caller has a secret with this name, after the launcher has stored its value.
    pub fn record_secret_name(&mut self, name: &str) -> Result<Secret> {
        // Only the name and the number of secrets are checked again, so any valid value will do.
        self.caller.check_secret(name, "-")?;
        let user = self.caller.user().to_owned();
        Ok(self.edit.put(Secret { name: name.to_owned(), user, update_time: self.edit.timestamp() }))
    }

    pub fn delete_secret(&mut self, name: &str) -> Result<()> {
        self.edit.remove([self.caller.find_secret(name)?]);
        Ok(())
    }
}

impl Caller {
    pub fn find_secret(&self, name: &str) -> Result<&Secret> {
        let missing = || Error::NotFound(format!("you have no secret {}", quoted(name)));
        self.directory().secrets.get(&[self.user(), name]).ok_or_else(missing)
    }

    /// Checks that the caller may store a personal secret with this name and value. No message quotes the value.
    pub fn check_secret(&self, name: &str, value: &str) -> Result<()> {
        check_simple_name(name).at_field("name")?;
        require(!value.is_empty(), || "is empty".into()).at_field("value")?;
        require(value.len() <= MAX_SECRET_BYTES, || "is longer than the limit of 64Ki".into()).at_field("value")?;
        check_argument(value, 0).at_field("value")?;

        let other_count = self.list_secrets().filter(|secret| secret.name != name).count();
        check_below_limit(other_count, MAX_SECRETS_PER_USER, "personal secrets")
    }
}
