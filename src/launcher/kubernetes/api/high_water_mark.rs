//! Keeps the database's high-water mark in a Secret in the server's namespace, where a restore of the database does not
//! roll it back. The mark records how far the database has advanced, so a database that is behind the saved mark has
//! been restored from a backup.

use k8s_openapi::ByteString;
use kube::api::{Patch, PatchParams};

use super::ClusterClient;
use crate::{domain::base::high_water_mark::HighWaterMark, launcher::LaunchError};

/// The key in the Secret whose value is the mark, as JSON.
const MARK_KEY: &str = "mark";

/// Turns a 403 into the default value. A server that may not use Secrets runs without a mark, and `yard doctor` names
/// the missing permission.
fn default_if_forbidden<T: Default>(outcome: Result<T, kube::Error>) -> Result<T, LaunchError> {
    match outcome {
        Err(kube::Error::Api(status)) if status.code == 403 => Ok(T::default()),
        outcome => Ok(outcome?),
    }
}

impl ClusterClient {
    fn high_water_mark_secret_name(&self) -> String {
        format!("yard-high-water-mark-{}", self.installation())
    }

    /// Reads the mark. A missing or damaged Secret gives the lowest mark.
    pub async fn load_high_water_mark(&self, namespace: &str) -> Result<HighWaterMark, LaunchError> {
        let name = self.high_water_mark_secret_name();
        let secret = default_if_forbidden(self.call_with_timeout(self.secret_api(namespace).get_opt(&name)).await)?;
        let json = secret.and_then(|secret| secret.data?.remove(MARK_KEY));
        Ok(json.and_then(|json| serde_json::from_slice(&json.0).ok()).unwrap_or_default())
    }

    /// Writes the mark, and creates its Secret if that is missing.
    pub async fn save_high_water_mark(&self, namespace: &str, mark: HighWaterMark) -> Result<(), LaunchError> {
        let name = self.high_water_mark_secret_name();
        let json = ByteString(serde_json::json!(mark).to_string().into_bytes());
        let patch = Patch::Apply(self.build_secret(name.clone(), [(MARK_KEY.to_owned(), json)].into()));
        let options = PatchParams::apply("marshalyard").force();

        let saved = self.call_with_timeout(self.secret_api(namespace).patch(&name, &options, &patch)).await;
        default_if_forbidden(saved.map(drop))
    }
}
