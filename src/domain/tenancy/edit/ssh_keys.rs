//! Adds, finds and deletes a caller's public SSH keys.

use super::{DirectoryEditor, check_below_limit};
use crate::{
    domain::{
        Error, Result,
        base::error::AtField,
        tenancy::{access::Caller, ssh},
    },
    proto::SshKey,
};

const MAX_SSH_KEYS_PER_USER: usize = 100;

impl DirectoryEditor<'_> {
    /// Adds the key in `text`, which is the line of a `.pub` file. If the caller already has the key, nothing changes.
    pub fn add_ssh_key(&mut self, text: &str) -> Result<SshKey> {
        let key = ssh::parse_public_key(text).at_field("public_key")?;
        let fingerprint = ssh::fingerprint(&key);
        self.edit.audit_target = Some(format!("SSH key {fingerprint}"));
        if let Some(stored) = self.caller.find_ssh_key(&fingerprint) {
            return Ok(stored.clone());
        }

        check_below_limit(self.caller.list_ssh_keys().count(), MAX_SSH_KEYS_PER_USER, "SSH keys")?;
        let user = self.caller.user().to_owned();
        let public_key = ssh::format_public_key(&key);
        Ok(self.edit.put(SshKey { fingerprint, user, public_key, create_time: self.edit.timestamp() }))
    }

    pub fn delete_ssh_key(&mut self, fingerprint: &str) -> Result<()> {
        let missing = || Error::NotFound("you have no such SSH key; `yard ssh-key list` shows the fingerprints".into());
        let key = self.caller.find_ssh_key(fingerprint.trim()).ok_or_else(missing)?;
        self.edit.audit_target = Some(format!("SSH key {}", key.fingerprint));
        self.edit.remove([key]);
        Ok(())
    }
}

impl Caller {
    pub fn find_ssh_key(&self, fingerprint: &str) -> Option<&SshKey> {
        self.directory().ssh_keys.get(&[self.user(), fingerprint])
    }

    pub fn list_ssh_keys(&self) -> impl Iterator<Item = &SshKey> {
        self.directory().ssh_keys.values_under(&[self.user()])
    }
}
