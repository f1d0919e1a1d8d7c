//! What derives from the installation's secret key, and so is the same after a restart.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::Source;
use crate::domain::id::AttemptId;

const REPORT_PREFIX: &str = "yardreport_";

#[derive(Clone)]
pub struct Keys(pub(super) Vec<u8>);

impl Keys {
    fn mac(&self, purpose: &str) -> Hmac<Sha256> {
        Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes a key of any length").chain_update(purpose)
    }

    fn derive(&self, purpose: &str) -> [u8; 32] {
        self.mac(purpose).finalize().into_bytes().into()
    }

    /// What a replica shows to ReportProgress.
    pub fn report_token(&self, Source { attempt: AttemptId { task, number }, replica }: &Source) -> String {
        let claim = format!("{REPORT_PREFIX}{task}_{number}_{replica}");
        format!("{claim}_{}", hex::encode(self.derive(&claim)))
    }

    /// The replica that `token` was made for.
    pub fn reporter(&self, token: &str) -> Option<Source> {
        let (claim, proof) = token.rsplit_once('_')?;
        self.mac(claim).verify_slice(&hex::decode(proof).ok()?).ok()?;
        let mut parts = claim.strip_prefix(REPORT_PREFIX)?.split('_');
        let attempt = AttemptId { task: parts.next()?.parse().ok()?, number: parts.next()?.parse().ok()? };
        Some(Source { attempt, replica: parts.next()?.to_owned() })
    }

    /// What a notebook asks of every request.
    pub fn notebook_token(&self, AttemptId { task, number }: AttemptId) -> String {
        hex::encode(self.derive(&format!("notebook {task} {number}")))
    }

    pub fn ssh_host_seed(&self) -> [u8; 32] {
        self.derive("ssh host")
    }
}
