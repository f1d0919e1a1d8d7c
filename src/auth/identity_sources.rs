//! The other systems that may vouch for a caller, and which of them a request relies on.

use std::{net::IpAddr, sync::Arc, time::Duration};

use http::HeaderMap;
use ipnet::IpNet;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;
use x509_parser::{extensions::GeneralName, parse_x509_certificate};

use super::{oidc, service_accounts};
use crate::domain::{
    Error, Result,
    base::{
        error::{AtField, require},
        yaml,
    },
    quoted,
    tenancy::external_identity::{DEFAULT_SESSION_LIFETIME, ExternalIdentity, MeshHeader, check_oidc_provider},
};

/// The `identity` section of the configuration.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct IdentitySettings {
    pub oidc: Vec<oidc::OidcSettings>,
    service_accounts: Option<service_accounts::ServiceAccountSettings>,
    mesh: Option<MeshSettings>,
    /// How long browser sessions and a provider's groups outlast a user's last valid credentials.
    #[serde(deserialize_with = "yaml::duration")]
    pub session_lifetime: Duration,
}

impl Default for IdentitySettings {
    fn default() -> Self {
        Self { oidc: Vec::new(), service_accounts: None, mesh: None, session_lifetime: DEFAULT_SESSION_LIFETIME }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct MeshSettings {
    header: MeshHeader,
    peers: Vec<MeshProxyAddress>,
}

/// Where a mesh's proxy connects from.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
enum MeshProxyAddress {
    Network(IpNet),
    /// The address that it connects to, as a sidecar does. Never loopback, which a port-forward comes from too.
    Beside,
}

impl TryFrom<String> for MeshProxyAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
            Ok(network) => Ok(Self::Network(network)),
            Err(_) if text == "self" => Ok(Self::Beside),
            Err(_) => Err(format!("{} is not an address, a network such as 10.0.0.0/24, or `self`", quoted(&text))),
        }
    }
}

impl IdentitySettings {
    /// `is_open_tls`: the server speaks TLS, also with those who have no certificate.
    pub fn validate(&self, is_open_tls: bool) -> Result<()> {
        let why = "a sidecar passes TLS through, and with it a forged header; leave `tls` out, and the mesh \
                   encrypts, or set tls.require_client_cert";
        require(self.mesh.is_none() || !is_open_tls, || why.into()).at_field("mesh")?;
        for (index, provider) in self.oidc.iter().enumerate() {
            provider.validate(&self.oidc[..index]).map_err(|error| error.under_field(&format!("oidc[{index}]")))?;
        }
        let has_peers = self.mesh.iter().all(|mesh| !mesh.peers.is_empty());
        require(has_peers, || "name the addresses that the mesh's proxy connects from".into()).at_field("mesh.peers")
    }
}

/// The other end of a connection.
#[derive(Debug, Clone)]
pub struct ConnectionPeer {
    pub address: IpAddr,
    local_address: IpAddr,
    certificate_identity: Option<Result<ExternalIdentity>>,
}

impl ConnectionPeer {
    /// `certificate` is in DER, and TLS has verified it.
    pub fn new(address: IpAddr, reached: IpAddr, certificate: Option<&[u8]>) -> Self {
        Self {
            address: address.to_canonical(),
            local_address: reached.to_canonical(),
            certificate_identity: certificate.map(identity_from_certificate),
        }
    }

    fn matches_proxy(&self, proxy: &MeshProxyAddress) -> bool {
        match proxy {
            MeshProxyAddress::Network(network) => network.contains(&self.address),
            MeshProxyAddress::Beside => self.address == self.local_address && !self.address.is_loopback(),
        }
    }
}

/// Its first URI, else its first DNS name, else its common name.
fn identity_from_certificate(der: &[u8]) -> Result<ExternalIdentity> {
    let (_, certificate) =
        parse_x509_certificate(der).map_err(|_| Error::Unauthenticated("cannot read that certificate"))?;
    let alternatives = certificate.subject_alternative_name().ok().flatten();
    let names = || alternatives.iter().flat_map(|names| &names.value.general_names);
    let uri = names().find_map(|name| if let GeneralName::URI(uri) = name { Some(*uri) } else { None });
    let host = names().find_map(|name| if let GeneralName::DNSName(host) = name { Some(*host) } else { None });
    let common = certificate.subject().iter_common_name().find_map(|name| name.as_str().ok());
    let expiry = Timestamp::from_second(certificate.validity().not_after.timestamp()).ok();
    Ok(ExternalIdentity::from_certificate(uri.or(host).or(common).unwrap_or_default())?.with_expiry(expiry))
}

pub struct IdentitySources {
    pub session_lifetime: Duration,
    oidc_providers: Vec<Arc<oidc::OidcProvider>>,
    service_account_verifier: Option<Arc<service_accounts::ServiceAccountVerifier>>,
    mesh: Option<MeshSettings>,
}

/// Who must check a token, going by what it says of itself.
enum TokenIssuer<'a> {
    Oidc(&'a Arc<oidc::OidcProvider>),
    Kubernetes(&'a Arc<service_accounts::ServiceAccountVerifier>),
    Unknown,
}

impl IdentitySources {
    pub async fn new(
        IdentitySettings { oidc, service_accounts, mesh, session_lifetime }: IdentitySettings,
    ) -> Result<Self> {
        let provider = |(index, settings)| {
            oidc::OidcProvider::new(settings)
                .map(Arc::new)
                .map_err(|error: Error| error.under_field(&format!("identity.oidc[{index}]")))
        };
        let providers = oidc.into_iter().enumerate().map(provider).collect::<Result<_>>()?;
        let accounts = futures::future::OptionFuture::from(
            service_accounts.map(service_accounts::ServiceAccountVerifier::connect),
        )
        .await;
        let accounts = accounts.transpose().map_err(|error| error.to_string()).at_field("identity.service_accounts")?;
        Ok(Self { session_lifetime, oidc_providers: providers, service_account_verifier: accounts.map(Arc::new), mesh })
    }

    pub fn check_provider_name(&self, name: &str) -> Result<(), String> {
        check_oidc_provider(name, &Vec::from_iter(self.oidc_providers.iter().map(|provider| provider.name())))
    }

    /// `None` if it is no JSON Web Token.
    fn find_token_issuer(&self, token: &str) -> Option<(TokenIssuer<'_>, Value)> {
        let claims: Value = jsonwebtoken::dangerous::insecure_decode_claims(token).ok()?;
        let provider = self.oidc_providers.iter().find(|provider| claims["iss"] == provider.issuer());
        let is_account = claims["sub"].as_str().is_some_and(|subject| subject.starts_with("system:serviceaccount:"));
        let accounts = self.service_account_verifier.as_ref().filter(|_| is_account);
        Some((
            provider.map(TokenIssuer::Oidc).or(accounts.map(TokenIssuer::Kubernetes)).unwrap_or(TokenIssuer::Unknown),
            claims,
        ))
    }

    pub fn has_trusted_issuer(&self, token: &str) -> bool {
        !matches!(self.find_token_issuer(token), None | Some((TokenIssuer::Unknown, _)))
    }

    /// `None` if it does not look like another system's token.
    pub async fn verify_external_token(&self, token: &str) -> Result<Option<ExternalIdentity>> {
        match self.find_token_issuer(token) {
            None => Ok(None),
            Some((TokenIssuer::Oidc(provider), _)) => provider.verify(token).await.map(Some),
            Some((TokenIssuer::Kubernetes(accounts), claims)) => accounts.verify(token, &claims).await.map(Some),
            Some((TokenIssuer::Unknown, _)) => Err(Error::Unauthenticated(
                "this server does not trust that token's issuer; see `identity` in its configuration",
            )),
        }
    }

    /// Whom the mesh names, or else the connection's certificate.
    pub fn connection_identity(&self, headers: &HeaderMap, peer: &ConnectionPeer) -> Option<Result<ExternalIdentity>> {
        let Some(mesh) = self.mesh.as_ref().filter(|mesh| mesh.peers.iter().any(|proxy| peer.matches_proxy(proxy)))
        else {
            return peer.certificate_identity.clone();
        };
        // The proxy's own certificate is not that of whoever it carries.
        let values = headers.get_all(mesh.header.name()).iter().map(|value| value.to_str().unwrap_or_default());
        let values = Vec::from_iter(values);
        (!values.is_empty()).then(|| ExternalIdentity::from_mesh_header(mesh.header, &values))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn self_is_a_sidecar_and_not_a_port_forward() {
        let is_beside = |from: &str, to: &str| {
            ConnectionPeer::new(from.parse().unwrap(), to.parse().unwrap(), None)
                .matches_proxy(&MeshProxyAddress::Beside)
        };
        assert!(is_beside("10.0.0.7", "10.0.0.7") && is_beside("::ffff:10.0.0.7", "10.0.0.7"));
        assert!(!is_beside("10.0.0.8", "10.0.0.7") && !is_beside("127.0.0.1", "127.0.0.1"));
    }
}
