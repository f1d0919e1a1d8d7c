//! Defines how the server signs people in at an OpenID Connect provider.

use std::{collections::BTreeMap, path::PathBuf};

use reqwest::Url;
use serde::{Deserialize, Deserializer};

use crate::domain::{
    Result,
    base::{
        error::{AtField, require},
        yaml,
    },
};

/// The `sign_in` section of one entry of `identity.oidc`.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SignInSettings {
    /// The client id at the provider, if it differs from the provider's `audience`.
    pub client_id: Option<String>,
    /// The file that holds the client's secret. Without it, the server acts as a public client.
    #[serde(deserialize_with = "yaml::some_path")]
    pub client_secret_file: Option<PathBuf>,
    /// The scopes to ask for, in addition to `openid`.
    pub scopes: Vec<String>,
    /// Further query parameters for the provider's authorization page.
    pub parameters: BTreeMap<String, String>,
    /// Where the provider sends the browser in `yard login`. The port is fixed by default, because some providers
    /// compare the whole URI with the registered one.
    pub loopback_redirect_uri: String,
}

impl Default for SignInSettings {
    fn default() -> Self {
        Self {
            client_id: None,
            client_secret_file: None,
            scopes: ["profile", "email", "offline_access"].map(String::from).into(),
            parameters: BTreeMap::new(),
            loopback_redirect_uri: "http://localhost:50052/sign-in".into(),
        }
    }
}

impl SignInSettings {
    /// Reads the value of a `sign_in` key. A key with no value stands for the default settings.
    pub fn deserialize_present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Self>, D::Error> {
        Ok(Some(Option::deserialize(deserializer)?.unwrap_or_default()))
    }

    pub fn validate(&self) -> Result<()> {
        let is_loopback =
            |url: Url| url.scheme() == "http" && matches!(url.host_str(), Some("localhost" | "127.0.0.1"));
        require(self.loopback_redirect_uri.parse().is_ok_and(is_loopback), || {
            "must start with http://localhost or http://127.0.0.1".into()
        })
        .at_field("loopback_redirect_uri")
    }
}
