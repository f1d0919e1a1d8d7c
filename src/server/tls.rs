//! Serves TLS from certificate files that may be replaced at any time. An open connection keeps the certificate that it
//! started with.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use serde::Deserialize;
use tokio_rustls::TlsAcceptor;
use x509_parser::{parse_x509_certificate, x509::X509Version};

use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            yaml,
        },
    },
    text_file,
    tls_provider::crypto_provider,
};

/// The shortest time between two reads of the files.
const RELOAD_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The `tls` section of the configuration.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServerTlsSettings {
    #[serde(deserialize_with = "yaml::path")]
    cert_file: PathBuf,
    #[serde(deserialize_with = "yaml::path")]
    key_file: PathBuf,
    #[serde(default, deserialize_with = "yaml::some_path")]
    client_ca_file: Option<PathBuf>,
    #[serde(default)]
    pub require_client_cert: bool,
}

/// The PEM text of the TLS files, which is compared between reads to notice a change.
#[derive(PartialEq)]
struct TlsFileContents {
    certificate_chain: String,
    private_key: String,
    client_ca_certificates: Option<String>,
}

fn parse_certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let certificates = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>();
    certificates
        .ok()
        .filter(|certificates| !certificates.is_empty())
        .ok_or_else(|| "the file holds no certificates in PEM".into())
}

/// Checks the server's own certificate. An expired certificate causes only a warning, because the server must keep
/// scheduling and watching tasks even while no client can connect.
fn check_server_certificate(der: &[u8]) -> Result<(), String> {
    let (_, certificate) =
        parse_x509_certificate(der).map_err(|error| format!("the file's first certificate is damaged: {error}"))?;
    let validity = certificate.validity();
    if !validity.is_valid() {
        let from = validity.not_before;
        let until = validity.not_after;
        tracing::warn!(%from, %until, "tls.cert_file is not valid now, so clients will refuse it; renew it");
    }
    let advice = "the file's first certificate is not X.509 version 3; issue it with a subjectAltName";
    require(certificate.version() == X509Version::V3, || advice.into())
}

impl ServerTlsSettings {
    pub fn file_paths_mut(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        [&mut self.cert_file, &mut self.key_file].into_iter().chain(&mut self.client_ca_file)
    }

    /// Returns the settings for the separate port of the gateway, the HTTP proxy to tasks' web pages. The gateway does
    /// not use client certificates, and a browser would prompt its user if the port asked for one.
    pub fn without_client_certificates(&self) -> Self {
        Self { client_ca_file: None, require_client_cert: false, ..self.clone() }
    }

    fn read_files(&self) -> Result<TlsFileContents> {
        let read = text_file::read;
        Ok(TlsFileContents {
            certificate_chain: read(&self.cert_file).at_field("tls.cert_file")?,
            private_key: read(&self.key_file).at_field("tls.key_file")?,
            client_ca_certificates: self
                .client_ca_file
                .as_deref()
                .map(read)
                .transpose()
                .at_field("tls.client_ca_file")?,
        })
    }

    fn build_acceptor(&self, contents: &TlsFileContents) -> Result<TlsAcceptor> {
        let TlsFileContents { certificate_chain, private_key, client_ca_certificates } = contents;

        let can_verify_clients = client_ca_certificates.is_some() || !self.require_client_cert;
        require(can_verify_clients, || "needs tls.client_ca_file".into()).at_field("tls.require_client_cert")?;
        let verifier = match client_ca_certificates {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(pem) => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(parse_certificates(pem).at_field("tls.client_ca_file")?);
                let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), crypto_provider().into());
                let verifier = if self.require_client_cert { builder } else { builder.allow_unauthenticated() };
                verifier.build().map_err(|error| error.to_string()).at_field("tls.client_ca_file")?
            }
        };

        let chain = parse_certificates(certificate_chain).at_field("tls.cert_file")?;
        check_server_certificate(&chain[0]).at_field("tls.cert_file")?;
        let key = PrivateKeyDer::from_pem_slice(private_key.as_bytes());
        let key =
            key.map_err(|_| Error::invalid("tls.key_file", "the file holds no unencrypted private key in PEM"))?;

        let config =
            ServerConfig::builder_with_provider(crypto_provider().into()).with_safe_default_protocol_versions();
        let config = config.map_err(Error::internal)?.with_client_cert_verifier(verifier).with_single_cert(chain, key);
        let mut config = config
            .map_err(|error| format!("the key does not go with tls.cert_file: {error}"))
            .at_field("tls.key_file")?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Arc::new(config).into())
    }
}

/// The last acceptor that could be built, and the result of the latest check of the files.
struct LoadedTlsState {
    acceptor: TlsAcceptor,
    /// The result of reading the files at the last check, even if the read failed or the contents were unusable.
    last_contents: Result<TlsFileContents>,
    last_checked_at: Instant,
}

/// A TLS acceptor that picks up changes of its files.
pub struct ReloadingTlsAcceptor {
    settings: ServerTlsSettings,
    loaded: Mutex<LoadedTlsState>,
}

impl ReloadingTlsAcceptor {
    pub fn load(settings: ServerTlsSettings) -> Result<Self> {
        let contents = settings.read_files()?;
        let loaded = LoadedTlsState {
            acceptor: settings.build_acceptor(&contents)?,
            last_contents: Ok(contents),
            last_checked_at: Instant::now(),
        };
        Ok(Self { settings, loaded: loaded.into() })
    }

    /// Returns an acceptor for the current files. While the files are unusable, as when the certificate has been
    /// replaced and its key has not, the last good acceptor is returned.
    pub fn current_acceptor(&self) -> TlsAcceptor {
        let mut loaded = self.loaded.lock();
        if loaded.last_checked_at.elapsed() >= RELOAD_CHECK_INTERVAL {
            let contents = self.settings.read_files();
            if contents != loaded.last_contents {
                let reloaded =
                    contents.as_ref().map_err(Error::clone).and_then(|contents| self.settings.build_acceptor(contents));
                match reloaded {
                    Ok(acceptor) => {
                        tracing::info!("the TLS files have changed, and the new files are in use");
                        loaded.acceptor = acceptor;
                    }
                    Err(error) => tracing::warn!(%error, "the TLS files are unusable; still using the earlier ones"),
                }
            }
            loaded.last_contents = contents;
            loaded.last_checked_at = Instant::now();
        }
        loaded.acceptor.clone()
    }
}
