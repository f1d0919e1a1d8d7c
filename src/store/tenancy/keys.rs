//! Derives tokens and keys from the installation's secret key, so that they are the same on every server and after a
//! restart.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::{domain::base::id::AttemptId, store::artifacts::replica_log_id::ReplicaLogId};

const REPORT_TOKEN_PREFIX: &str = "yardreport_";

/// The installation's secret key, and the secrets that derive from it.
#[derive(Clone)]
pub struct InstallationKeys {
    pub(in crate::store) secret_key: Vec<u8>,
}

impl InstallationKeys {
    /// Starts an HMAC of `purpose` under the secret key. Each purpose gives a different secret.
    fn mac(&self, purpose: &str) -> Hmac<Sha256> {
        Hmac::<Sha256>::new_from_slice(&self.secret_key).expect("HMAC takes a key of any length").chain_update(purpose)
    }

    fn derive_secret(&self, purpose: &str) -> [u8; 32] {
        self.mac(purpose).finalize().into_bytes().into()
    }

    /// Returns the token with which a replica authenticates its ReportProgress calls.
    pub fn report_token(&self, ReplicaLogId { attempt: AttemptId { task, number }, replica }: &ReplicaLogId) -> String {
        let claim = format!("{REPORT_TOKEN_PREFIX}{task}_{number}_{replica}");
        format!("{claim}_{}", hex::encode(self.derive_secret(&claim)))
    }

    /// Returns the replica that `token` was made for, or `None` if the token is not genuine.
    pub fn verify_report_token(&self, token: &str) -> Option<ReplicaLogId> {
        let (claim, proof) = token.rsplit_once('_')?;
        let mut parts = claim.strip_prefix(REPORT_TOKEN_PREFIX)?.split('_');
        self.mac(claim).verify_slice(&hex::decode(proof).ok()?).ok()?;
        let attempt = AttemptId { task: parts.next()?.parse().ok()?, number: parts.next()?.parse().ok()? };
        Some(ReplicaLogId { attempt, replica: parts.next()?.to_owned() })
    }

    /// Returns the token that this attempt's notebook server requires on every request.
    pub fn notebook_token(&self, AttemptId { task, number }: AttemptId) -> String {
        hex::encode(self.derive_secret(&format!("notebook {task} {number}")))
    }

    /// Returns the secret with which the replicas of one attempt recognise each other.
    pub fn peer_token(&self, AttemptId { task, number }: AttemptId) -> String {
        hex::encode(self.derive_secret(&format!("peers {task} {number}")))
    }

    /// Returns the seed of the SSH gateway's host key.
    pub fn ssh_host_seed(&self) -> [u8; 32] {
        self.derive_secret("ssh host")
    }
}
