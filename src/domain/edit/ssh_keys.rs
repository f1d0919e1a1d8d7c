//! Users' public keys for SSH.

use super::{Editor, within_limit};
use crate::{
    domain::{Error, Result, access::Caller, error::AtField, ssh},
    proto::SshKey,
};

const MAX_KEYS: usize = 100;

impl Editor<'_> {
    pub fn add_ssh_key(&mut self, text: &str) -> Result<SshKey> {
        let key = ssh::public_key(text).at("public_key")?;
        let fingerprint = ssh::fingerprint(&key);
        self.edit.target = Some(format!("SSH key {fingerprint}"));
        if let Some(known) = self.caller.ssh_key(&fingerprint) {
            return Ok(known.clone());
        }
        within_limit(self.caller.ssh_keys().count(), MAX_KEYS, "SSH keys")?;
        let (user, public_key) = (self.caller.user().to_owned(), ssh::public_text(&key));
        Ok(self.edit.put(SshKey { fingerprint, user, public_key, create_time: self.edit.timestamp() }))
    }

    pub fn delete_ssh_key(&mut self, fingerprint: &str) -> Result<()> {
        let missing = || Error::NotFound("you have no such SSH key; `yard ssh-key list` shows the fingerprints".into());
        let key = self.caller.ssh_key(fingerprint.trim()).ok_or_else(missing)?;
        self.edit.target = Some(format!("SSH key {}", key.fingerprint));
        self.edit.remove([key]);
        Ok(())
    }
}

impl Caller {
    pub fn ssh_key(&self, fingerprint: &str) -> Option<&SshKey> {
        self.directory().ssh_keys.get(&[self.user(), fingerprint])
    }

    pub fn ssh_keys(&self) -> impl Iterator<Item = &SshKey> {
        self.directory().ssh_keys.under(&[self.user()])
    }
}
