//! Sets up the client's TLS, with a private certificate authority and a client certificate if the user has them.

use std::{
    error::Error,
    path::{Path, PathBuf},
};

use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

use super::trimmed_non_empty;
use crate::{
    cli::{CliError, Result},
    text_file,
};

/// The paths of the client's optional TLS files.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct ClientTlsFiles {
    #[serde(skip_serializing_if = "Option::is_none")]
    ca_file: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cert_file: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key_file: Option<PathBuf>,
}

impl ClientTlsFiles {
    /// Reads the paths from the environment. They are made absolute, so that a saved login works from any folder.
    pub fn from_env() -> Self {
        let [ca_file, cert_file, key_file] = ["YARD_CA_FILE", "YARD_CERT_FILE", "YARD_KEY_FILE"]
            .map(|name| std::path::absolute(trimmed_non_empty(std::env::var(name).ok())?).ok());
        Self { ca_file, cert_file, key_file }
    }

    pub fn has_certificate(&self) -> bool {
        self.cert_file.is_some()
    }

    /// Fills in the paths that `self` lacks from `saved`. A certificate and its key always come from the same source.
    pub fn with_fallback(self, saved: Self) -> Self {
        let ca_file = self.ca_file.clone().or(saved.ca_file.clone());
        let certificate_source = if self.has_certificate() { self } else { saved };
        Self { ca_file, ..certificate_source }
    }

    /// Enables TLS on `endpoint`. Without a CA file, the system's root certificates are trusted.
    pub fn configure_endpoint(&self, endpoint: Endpoint) -> Result<Endpoint> {
        let read = |file: &Path| text_file::read(file).map_err(CliError::Message);
        let mut config = match &self.ca_file {
            Some(file) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(file)?)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some(cert_file) = &self.cert_file {
            // One file may hold both the certificate and its key.
            let key_file = self.key_file.as_ref().unwrap_or(cert_file);
            config = config.identity(Identity::from_pem(read(cert_file)?, read(key_file)?));
        }

        endpoint.tls_config(config).map_err(|error| {
            let cause = error.source().map_or(error.to_string(), ToString::to_string);
            let cause = cause.trim_end_matches('.');
            CliError::Message(format!(
                "cannot set up TLS: {cause}. Check YARD_CA_FILE, YARD_CERT_FILE and YARD_KEY_FILE"
            ))
        })
    }
}
