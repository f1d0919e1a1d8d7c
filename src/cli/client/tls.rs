//! The files that a client needs for a server with a private authority, and for a certificate of its own.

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
    /// As whole paths, which a login can keep.
    pub fn from_env() -> Self {
        let [ca_file, cert_file, key_file] = ["YARD_CA_FILE", "YARD_CERT_FILE", "YARD_KEY_FILE"]
            .map(|name| std::path::absolute(trimmed_non_empty(std::env::var(name).ok())?).ok());
        Self { ca_file, cert_file, key_file }
    }

    pub fn has_certificate(&self) -> bool {
        self.cert_file.is_some()
    }

    pub fn with_fallback(self, saved: Self) -> Self {
        let ca_file = self.ca_file.clone().or(saved.ca_file.clone());
        Self { ca_file, ..if self.has_certificate() { self } else { saved } }
    }

    pub fn configure_endpoint(&self, endpoint: Endpoint) -> Result<Endpoint> {
        let read = |file: &Path| text_file::read(file).map_err(CliError::Message);
        let mut config = match &self.ca_file {
            Some(file) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(file)?)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some(certificate) = &self.cert_file {
            // One file may hold both.
            config = config
                .identity(Identity::from_pem(read(certificate)?, read(self.key_file.as_ref().unwrap_or(certificate))?));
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
