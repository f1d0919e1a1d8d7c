//! TLS from files that may be replaced at any time. A connection keeps what it began with.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use serde::Deserialize;
use tokio_rustls::TlsAcceptor;
use x509_parser::{parse_x509_certificate, x509::X509Version};

use crate::{
    auth::cryptography,
    bell::lock,
    domain::{
        Error, Result,
        error::{AtField, require},
        yaml,
    },
    text_file,
};

/// Between two looks at the files.
const PAUSE: Duration = Duration::from_secs(1);

/// The `tls` section of the configuration.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "yaml::path")]
    cert_file: PathBuf,
    #[serde(deserialize_with = "yaml::path")]
    key_file: PathBuf,
    #[serde(default, deserialize_with = "yaml::some_path")]
    client_ca_file: Option<PathBuf>,
    #[serde(default)]
    pub require_client_cert: bool,
}

#[derive(PartialEq)]
struct Contents {
    chain: String,
    key: String,
    client_roots: Option<String>,
}

fn certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let all = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>();
    all.ok().filter(|all| !all.is_empty()).ok_or_else(|| "the file holds no certificates in PEM".into())
}

/// One that has expired does not stop a start: tasks need the loops, whether or not anyone can call.
fn check_own(der: &[u8]) -> Result<(), String> {
    let (_, own) = parse_x509_certificate(der).map_err(|error| format!("its first certificate is damaged: {error}"))?;
    let validity = own.validity();
    if !validity.is_valid() {
        let (from, until) = (validity.not_before, validity.not_after);
        tracing::warn!(%from, %until, "tls.cert_file is not valid now, so clients will refuse it; renew it");
    }
    let advice = "its first certificate is not X.509 version 3; issue it with a subjectAltName";
    require(own.version() == X509Version::V3, || advice.into())
}

impl Settings {
    pub fn files(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        [&mut self.cert_file, &mut self.key_file].into_iter().chain(&mut self.client_ca_file)
    }

    /// For the gateway's own port: it takes no certificate, and a browser would ask its user for one.
    pub fn for_browsers(&self) -> Self {
        Self { client_ca_file: None, require_client_cert: false, ..self.clone() }
    }

    fn read(&self) -> Result<Contents> {
        let read = text_file::read;
        Ok(Contents {
            chain: read(&self.cert_file).at("tls.cert_file")?,
            key: read(&self.key_file).at("tls.key_file")?,
            client_roots: self.client_ca_file.as_deref().map(read).transpose().at("tls.client_ca_file")?,
        })
    }

    fn acceptor(&self, Contents { chain, key, client_roots }: &Contents) -> Result<TlsAcceptor> {
        let can_check = client_roots.is_some() || !self.require_client_cert;
        require(can_check, || "needs tls.client_ca_file".into()).at("tls.require_client_cert")?;
        let verifier = match client_roots {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(pem) => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(certificates(pem).at("tls.client_ca_file")?);
                let strict = WebPkiClientVerifier::builder_with_provider(roots.into(), cryptography().into());
                let verifier = if self.require_client_cert { strict } else { strict.allow_unauthenticated() };
                verifier.build().map_err(|error| error.to_string()).at("tls.client_ca_file")?
            }
        };
        let chain = certificates(chain).at("tls.cert_file")?;
        check_own(&chain[0]).at("tls.cert_file")?;
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes());
        let key =
            key.map_err(|_| Error::invalid("tls.key_file", "the file holds no unencrypted private key in PEM"))?;
        let config = ServerConfig::builder_with_provider(cryptography().into()).with_safe_default_protocol_versions();
        let config = config.map_err(Error::internal)?.with_client_cert_verifier(verifier).with_single_cert(chain, key);
        let mut config =
            config.map_err(|error| format!("it does not go with tls.cert_file: {error}")).at("tls.key_file")?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Arc::new(config).into())
    }
}

struct Loaded {
    acceptor: TlsAcceptor,
    /// What the files held at the last look, usable or not.
    seen: Result<Contents>,
    looked: Instant,
}

pub struct Tls {
    settings: Settings,
    loaded: Mutex<Loaded>,
}

impl Tls {
    pub fn load(settings: Settings) -> Result<Self> {
        let contents = settings.read()?;
        let loaded = Loaded { acceptor: settings.acceptor(&contents)?, seen: Ok(contents), looked: Instant::now() };
        Ok(Self { settings, loaded: loaded.into() })
    }

    /// From the files as they are; while those are unusable, such as between two renames, as they last were.
    pub fn acceptor(&self) -> TlsAcceptor {
        let mut loaded = lock(&self.loaded);
        if loaded.looked.elapsed() >= PAUSE {
            let contents = self.settings.read();
            if contents != loaded.seen {
                match contents.as_ref().map_err(Error::clone).and_then(|contents| self.settings.acceptor(contents)) {
                    Ok(acceptor) => {
                        tracing::info!("the TLS files have changed, and are in use");
                        loaded.acceptor = acceptor;
                    }
                    Err(error) => tracing::warn!(%error, "the TLS files are unusable; going on with the earlier ones"),
                }
            }
            (loaded.seen, loaded.looked) = (contents, Instant::now());
        }
        loaded.acceptor.clone()
    }
}
