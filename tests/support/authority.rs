//! A certificate authority that lasts for one test.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SanType};

pub struct CertificateAuthority(CertifiedIssuer<'static, KeyPair>);

impl CertificateAuthority {
    pub fn named(name: &str) -> Self {
        let mut fields = CertificateParams::default();
        fields.distinguished_name.push(DnType::CommonName, name);
        fields.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(fields, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// Its own certificate and key.
    pub fn certificate_and_key_pem(&self) -> String {
        self.pem() + &self.0.key().serialize_pem()
    }

    pub fn issue_expired(&self) -> String {
        let mut fields = CertificateParams::default();
        fields.not_after = rcgen::date_time_ymd(2001, 1, 1);
        self.sign(fields)
    }

    fn sign(&self, fields: CertificateParams) -> String {
        let key = KeyPair::generate().unwrap();
        fields.signed_by(&key, &self.0).unwrap().pem() + &key.serialize_pem()
    }

    /// A certificate and its key, in one text of PEM. Each of `names` is a URI, an address or a host.
    pub fn issue(&self, common_name: &str, names: &[&str]) -> String {
        let (uris, hosts): (Vec<_>, Vec<_>) =
            names.iter().map(|name| name.to_string()).partition(|name| name.contains("://"));
        let mut fields = CertificateParams::new(hosts).unwrap();
        fields.subject_alt_names.extend(uris.into_iter().map(|uri| SanType::URI(uri.try_into().unwrap())));
        fields.distinguished_name.push(DnType::CommonName, common_name);
        self.sign(fields)
    }
}
