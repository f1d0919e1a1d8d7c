//! Keeps the database's high-water mark in a Secret in the server's namespace, where it outlives a restore.

use k8s_openapi::ByteString;
use kube::api::{Patch, PatchParams};

use super::ClusterClient;
use crate::{domain::base::high_water_mark::HighWaterMark, launcher::LaunchError};

const MARK_KEY: &str = "mark";

/// A server that lacks the right to Secrets runs without a mark, and `yard doctor` names the missing right.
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

    pub async fn load_high_water_mark(&self, namespace: &str) -> Result<HighWaterMark, LaunchError> {
        let secret = default_if_forbidden(
            self.call_with_timeout(self.secret_api(namespace).get_opt(&self.high_water_mark_secret_name())).await,
        )?;
        let json = secret.and_then(|secret| secret.data?.remove(MARK_KEY));
        Ok(json.and_then(|json| serde_json::from_slice(&json.0).ok()).unwrap_or_default())
    }

    pub async fn save_high_water_mark(&self, namespace: &str, mark: HighWaterMark) -> Result<(), LaunchError> {
        let json = ByteString(serde_json::json!(mark).to_string().into_bytes());
        let secret =
            Patch::Apply(self.build_secret(self.high_water_mark_secret_name(), [(MARK_KEY.to_owned(), json)].into()));
        let parameters = PatchParams::apply("marshalyard").force();
        default_if_forbidden(
            self.call_with_timeout(self.secret_api(namespace).patch(
                &self.high_water_mark_secret_name(),
                &parameters,
                &secret,
            ))
            .await
            .map(drop),
        )
    }
}
