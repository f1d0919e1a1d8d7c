//! What derives from the installation's secret key, and so is the same after a restart.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::{domain::base::id::AttemptId, store::ReplicaLogId};

const REPORT_TOKEN_PREFIX: &str = "yardreport_";

#[derive(Clone)]
pub struct InstallationKeys(pub(crate) Vec<u8>);

impl InstallationKeys {
    fn mac(&self, purpose: &str) -> Hmac<Sha256> {
        Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes a key of any length").chain_update(purpose)
    }

    fn derive_secret(&self, purpose: &str) -> [u8; 32] {
        self.mac(purpose).finalize().into_bytes().into()
    }

    /// What a replica shows to ReportProgress.
    pub fn report_token(&self, ReplicaLogId { attempt: AttemptId { task, number }, replica }: &ReplicaLogId) -> String {
        let claim = format!("{REPORT_TOKEN_PREFIX}{task}_{number}_{replica}");
        format!("{claim}_{}", hex::encode(self.derive_secret(&claim)))
    }

    /// The replica that `token` was made for.
    pub fn verify_report_token(&self, token: &str) -> Option<ReplicaLogId> {
        let (claim, proof) = token.rsplit_once('_')?;
        self.mac(claim).verify_slice(&hex::decode(proof).ok()?).ok()?;
        let mut parts = claim.strip_prefix(REPORT_TOKEN_PREFIX)?.split('_');
        let attempt = AttemptId { task: parts.next()?.parse().ok()?, number: parts.next()?.parse().ok()? };
        Some(ReplicaLogId { attempt, replica: parts.next()?.to_owned() })
    }

    /// What a notebook asks of every request.
    pub fn notebook_token(&self, AttemptId { task, number }: AttemptId) -> String {
        hex::encode(self.derive_secret(&format!("notebook {task} {number}")))
    }

    pub fn ssh_host_seed(&self) -> [u8; 32] {
        self.derive_secret("ssh host")
    }
}
