//! This module issues TLS certificates from a certificate authority that lasts for one test.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SanType};

/// A self-signed certificate authority with a newly generated key.
pub struct CertificateAuthority(CertifiedIssuer<'static, KeyPair>);

impl CertificateAuthority {
    /// Creates an authority whose common name is `name`.
    pub fn named(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// Returns the authority's own certificate as PEM.
    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// Returns the authority's own certificate followed by its private key, as PEM.
    pub fn certificate_and_key_pem(&self) -> String {
        self.pem() + &self.0.key().serialize_pem()
    }

    /// Issues a certificate that has expired, and returns it followed by its key, as PEM.
    pub fn issue_expired(&self) -> String {
        let mut params = CertificateParams::default();
        params.not_after = rcgen::date_time_ymd(2001, 1, 1);
        self.sign(params)
    }

    /// Signs a certificate for a new key, and returns the certificate followed by that key, as PEM.
    fn sign(&self, params: CertificateParams) -> String {
        let key = KeyPair::generate().unwrap();
        params.signed_by(&key, &self.0).unwrap().pem() + &key.serialize_pem()
    }

    /// Issues a certificate, and returns it followed by its key, as PEM. Each of `names` becomes a subject alternative
    /// name, and is a URI, an IP address or a host name.
    pub fn issue(&self, common_name: &str, names: &[&str]) -> String {
        let (uris, hosts): (Vec<_>, Vec<_>) =
            names.iter().map(|name| name.to_string()).partition(|name| name.contains("://"));
        let mut params = CertificateParams::new(hosts).unwrap();
        params.subject_alt_names.extend(uris.into_iter().map(|uri| SanType::URI(uri.try_into().unwrap())));
        params.distinguished_name.push(DnType::CommonName, common_name);
        self.sign(params)
    }
}
