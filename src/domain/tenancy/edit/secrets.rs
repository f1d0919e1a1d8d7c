//! The names of personal secrets.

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
    /// The launcher has the value by now.
    pub fn record_secret_name(&mut self, name: &str) -> Result<Secret> {
        self.caller.check_secret(name, "-")?;
        let (name, user) = (name.to_owned(), self.caller.user().to_owned());
        Ok(self.edit.put(Secret { name, user, update_time: self.edit.timestamp() }))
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

    /// No message quotes the value.
    pub fn check_secret(&self, name: &str, value: &str) -> Result<()> {
        check_simple_name(name).at_field("name")?;
        require(!value.is_empty(), || "is empty".into()).at_field("value")?;
        require(value.len() <= MAX_SECRET_BYTES, || "is longer than the limit of 64Ki".into()).at_field("value")?;
        check_argument(value, 0).at_field("value")?;
        check_below_limit(
            self.list_secrets().filter(|secret| secret.name != name).count(),
            MAX_SECRETS_PER_USER,
            "personal secrets",
        )
    }
}
