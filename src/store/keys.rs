//! What derives from the installation's secret key, and so is the same after a restart.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::domain::id::AttemptId;

#[derive(Clone)]
pub struct Keys(pub(super) Vec<u8>);

impl Keys {
    fn derive(&self, purpose: &str) -> [u8; 32] {
        let mac = Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        mac.chain_update(purpose).finalize().into_bytes().into()
    }

    /// What a notebook asks of every request.
    pub fn notebook_token(&self, AttemptId { task, number }: AttemptId) -> String {
        hex::encode(self.derive(&format!("notebook {task} {number}")))
    }

    pub fn ssh_host_seed(&self) -> [u8; 32] {
        self.derive("ssh host")
    }
}
