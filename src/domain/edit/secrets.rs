//! The names of personal secrets.

use super::{Editor, within_limit};
use crate::{
    domain::{
        Error, Result,
        access::Caller,
        error::{AtField, require},
        quoted,
        spec::{check_argument, check_word},
    },
    proto::Secret,
};

const MAX_SECRETS: usize = 100;
const MAX_SECRET_BYTES: usize = 64 << 10;

impl Editor<'_> {
    /// The launcher has the value by now.
    pub fn name_secret(&mut self, name: &str) -> Result<Secret> {
        self.caller.check_secret(name, "-")?;
        let (name, user) = (name.to_owned(), self.caller.user().to_owned());
        Ok(self.edit.put(Secret { name, user, update_time: self.edit.timestamp() }))
    }

    pub fn delete_secret(&mut self, name: &str) -> Result<()> {
        self.edit.remove([self.caller.secret(name)?]);
        Ok(())
    }
}

impl Caller {
    pub fn secret(&self, name: &str) -> Result<&Secret> {
        let missing = || Error::NotFound(format!("you have no secret {}", quoted(name)));
        self.directory().secrets.get(&[self.user(), name]).ok_or_else(missing)
    }

    /// No message quotes the value.
    pub fn check_secret(&self, name: &str, value: &str) -> Result<()> {
        check_word(name).at("name")?;
        require(!value.is_empty(), || "is empty".into()).at("value")?;
        require(value.len() <= MAX_SECRET_BYTES, || "is longer than the limit of 64Ki".into()).at("value")?;
        check_argument(value, 0).at("value")?;
        within_limit(self.secrets().filter(|secret| secret.name != name).count(), MAX_SECRETS, "personal secrets")
    }
}
