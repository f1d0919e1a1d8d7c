//! Picks the external system that vouches for a caller: an OIDC provider, Kubernetes, a service mesh, or the issuer of
//! a client certificate.

use std::{net::IpAddr, sync::Arc, time::Duration};

use http::HeaderMap;
use ipnet::IpNet;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;
use x509_parser::{extensions::GeneralName, parse_x509_certificate};

use super::{ClientAddress, oidc, service_accounts};
use crate::domain::{
    Error, Result,
    base::{
        error::{AtField, require},
        yaml,
    },
    quoted,
    tenancy::external_identity::{DEFAULT_SESSION_LIFETIME, ExternalIdentity, MeshHeader, check_oidc_provider},
};

use crate::proto::SignInProvider;

const DEFAULT_SIGN_IN_LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// The `identity` section of the configuration.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct IdentitySettings {
    pub oidc: Vec<oidc::OidcSettings>,
    service_accounts: Option<service_accounts::ServiceAccountSettings>,
    mesh: Option<MeshSettings>,
    /// The proxies whose `X-Forwarded-For` header is believed.
    trusted_proxies: Vec<ProxyAddress>,
    /// How long a user's cookies for tasks' endpoints, and the groups from an OIDC provider, stay valid after the user
    /// last presented valid credentials.
    #[serde(deserialize_with = "yaml::duration")]
    pub session_lifetime: Duration,
    /// How long a session of `yard login` or of the dashboard lasts at most.
    #[serde(deserialize_with = "yaml::duration")]
    sign_in_lifetime: Duration,
}

impl Default for IdentitySettings {
    fn default() -> Self {
        Self {
            oidc: Vec::new(),
            service_accounts: None,
            mesh: None,
            trusted_proxies: Vec::new(),
            session_lifetime: DEFAULT_SESSION_LIFETIME,
            sign_in_lifetime: DEFAULT_SIGN_IN_LIFETIME,
        }
    }
}

/// The header in which a service mesh names the caller, and the addresses from which that header is trusted.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct MeshSettings {
    header: MeshHeader,
    peers: Vec<ProxyAddress>,
}

/// An address that a proxy connects from.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub(super) enum ProxyAddress {
    Network(IpNet),
    /// A sidecar in the server's own pod, written `self`. Its connections have the same address at both ends. Loopback
    /// never matches, because a port-forward comes from loopback too.
    Sidecar,
}

impl TryFrom<String> for ProxyAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
            Ok(network) => Ok(Self::Network(network)),
            Err(_) if text == "self" => Ok(Self::Sidecar),
            Err(_) => Err(format!("{} is not an address, a network such as 10.0.0.0/24, or `self`", quoted(&text))),
        }
    }
}

impl ProxyAddress {
    /// Whether `address` is this proxy's, on the connection from `peer`.
    pub(super) fn matches(&self, address: IpAddr, peer: &ConnectionPeer) -> bool {
        match self {
            Self::Network(network) => network.contains(&address),
            Self::Sidecar => address == peer.local_address && !address.is_loopback(),
        }
    }
}

impl IdentitySettings {
    /// Checks the settings. `has_tls_without_client_cert` says that the server speaks TLS and accepts clients that have
    /// no certificate.
    pub fn validate(&self, has_tls_without_client_cert: bool) -> Result<()> {
        let problem = "a sidecar passes TLS through, so a client could forge the identity header; leave `tls` \
                   out and let the mesh encrypt, or set tls.require_client_cert";
        require(self.mesh.is_none() || !has_tls_without_client_cert, || problem.into()).at_field("mesh")?;

        for (index, provider) in self.oidc.iter().enumerate() {
            provider.validate(&self.oidc[..index]).map_err(|error| error.under_field(&format!("oidc[{index}]")))?;
        }

        let has_peers = self.mesh.iter().all(|mesh| !mesh.peers.is_empty());
        require(has_peers, || "name the addresses that the mesh's proxy connects from".into()).at_field("mesh.peers")
    }
}

/// The client's end of a connection.
#[derive(Debug, Clone)]
pub struct ConnectionPeer {
    pub address: IpAddr,
    /// The address of this server that the client connected to.
    local_address: IpAddr,
    /// The identity in the client's certificate, if the client presented one.
    certificate_identity: Option<Result<ExternalIdentity>>,
}

impl ConnectionPeer {
    /// Describes a peer. `certificate` is the client's certificate in DER, which TLS must already have verified.
    pub fn new(address: IpAddr, local_address: IpAddr, certificate: Option<&[u8]>) -> Self {
        Self {
            address: address.to_canonical(),
            local_address: local_address.to_canonical(),
            certificate_identity: certificate.map(identity_from_certificate),
        }
    }
}

/// Takes a client's name from its certificate: the first URI, or else the first DNS name, or else the common name.
fn identity_from_certificate(der: &[u8]) -> Result<ExternalIdentity> {
    let (_, certificate) =
        parse_x509_certificate(der).map_err(|_| Error::Unauthenticated("cannot read the client certificate"))?;

    let alternative_names = certificate.subject_alternative_name().ok().flatten();
    let names = || alternative_names.iter().flat_map(|names| &names.value.general_names);
    let uri = names().find_map(|name| if let GeneralName::URI(uri) = name { Some(*uri) } else { None });
    let dns_name =
        names().find_map(|name| if let GeneralName::DNSName(dns_name) = name { Some(*dns_name) } else { None });
    let common_name = certificate.subject().iter_common_name().find_map(|name| name.as_str().ok());
    let name = uri.or(dns_name).or(common_name).unwrap_or_default();

    let expiry = Timestamp::from_second(certificate.validity().not_after.timestamp()).ok();
    Ok(ExternalIdentity::from_certificate(name)?.with_expiry(expiry))
}

/// The external systems that this server trusts to identify callers.
pub struct IdentitySources {
    pub session_lifetime: Duration,
    pub sign_in_lifetime: Duration,
    oidc_providers: Vec<Arc<oidc::OidcProvider>>,
    sign_in_clients: Vec<oidc::SignInClient>,
    service_account_verifier: Option<Arc<service_accounts::ServiceAccountVerifier>>,
    mesh: Option<MeshSettings>,
    trusted_proxies: Vec<ProxyAddress>,
}

/// The system that must verify a token, according to the token's unverified claims.
enum TokenIssuer<'a> {
    Oidc(&'a Arc<oidc::OidcProvider>),
    Kubernetes(&'a Arc<service_accounts::ServiceAccountVerifier>),
    Unknown,
}

impl IdentitySources {
    pub async fn new(settings: IdentitySettings) -> Result<Self> {
        let IdentitySettings { oidc, service_accounts, mesh, trusted_proxies, session_lifetime, sign_in_lifetime } =
            settings;

        let mut oidc_providers = Vec::new();
        let mut sign_in_clients = Vec::new();
        for (index, provider_settings) in oidc.into_iter().enumerate() {
            let under_provider = |error: Error| error.under_field(&format!("identity.oidc[{index}]"));
            let provider = Arc::new(oidc::OidcProvider::new(provider_settings).map_err(under_provider)?);
            sign_in_clients.extend(oidc::SignInClient::new(&provider).map_err(under_provider)?);
            oidc_providers.push(provider);
        }

        let service_account_verifier = match service_accounts {
            Some(account_settings) => {
                let verifier = service_accounts::ServiceAccountVerifier::connect(account_settings).await;
                Some(Arc::new(verifier.map_err(|error| error.to_string()).at_field("identity.service_accounts")?))
            }
            None => None,
        };
        Ok(Self {
            session_lifetime,
            sign_in_lifetime,
            oidc_providers,
            sign_in_clients,
            service_account_verifier,
            mesh,
            trusted_proxies,
        })
    }

    pub fn client_address(&self, headers: &HeaderMap, peer: &ConnectionPeer) -> ClientAddress {
        ClientAddress::find(headers, peer, &self.trusted_proxies)
    }

    pub fn sign_in_providers(&self) -> Vec<SignInProvider> {
        self.sign_in_clients.iter().map(oidc::SignInClient::describe).collect()
    }

    /// Returns the client for the provider called `name`, or for the first provider if `name` is empty.
    pub(super) fn sign_in_client(&self, name: &str) -> Result<&oidc::SignInClient> {
        let client = self.sign_in_clients.iter().find(|client| name.is_empty() || client.name() == name);
        client
            .ok_or_else(|| Error::NotFound("the server has no such provider with `sign_in` in `identity.oidc`".into()))
    }

    /// Checks that a user or group name does not refer to an OIDC provider that is not configured.
    pub fn check_provider_name(&self, name: &str) -> Result<(), String> {
        check_oidc_provider(name, &Vec::from_iter(self.oidc_providers.iter().map(|provider| provider.name())))
    }

    /// Returns a token's issuer and its unverified claims, or `None` if the token is not a JSON Web Token.
    fn find_token_issuer(&self, token: &str) -> Option<(TokenIssuer<'_>, Value)> {
        let claims: Value = jsonwebtoken::dangerous::insecure_decode_claims(token).ok()?;
        let provider = self.oidc_providers.iter().find(|provider| claims["iss"] == provider.issuer());
        let is_service_account =
            claims["sub"].as_str().is_some_and(|subject| subject.starts_with("system:serviceaccount:"));
        let issuer = match (provider, &self.service_account_verifier) {
            (Some(provider), _) => TokenIssuer::Oidc(provider),
            (None, Some(verifier)) if is_service_account => TokenIssuer::Kubernetes(verifier),
            (None, _) => TokenIssuer::Unknown,
        };
        Some((issuer, claims))
    }

    /// Returns whether the token claims to come from a trusted issuer. It does not verify the token.
    pub fn has_trusted_issuer(&self, token: &str) -> bool {
        !matches!(self.find_token_issuer(token), None | Some((TokenIssuer::Unknown, _)))
    }

    /// Verifies a token with its issuer. Returns `None` if the token is not a JSON Web Token, and so not external.
    pub async fn verify_external_token(&self, token: &str) -> Result<Option<ExternalIdentity>> {
        match self.find_token_issuer(token) {
            None => Ok(None),
            Some((TokenIssuer::Oidc(provider), _)) => provider.verify(token).await.map(Some),
            Some((TokenIssuer::Kubernetes(verifier), claims)) => verifier.verify(token, &claims).await.map(Some),
            Some((TokenIssuer::Unknown, _)) => Err(Error::Unauthenticated(
                "this server does not trust that token's issuer; see `identity` in its configuration",
            )),
        }
    }

    /// Returns the identity in the mesh's header if the peer is the mesh's proxy, and otherwise the identity in the
    /// peer's certificate.
    pub fn connection_identity(&self, headers: &HeaderMap, peer: &ConnectionPeer) -> Option<Result<ExternalIdentity>> {
        let Some(mesh) =
            self.mesh.as_ref().filter(|mesh| mesh.peers.iter().any(|proxy| proxy.matches(peer.address, peer)))
        else {
            return peer.certificate_identity.clone();
        };
        // The proxy's own certificate is ignored, because it does not identify the caller behind the proxy.
        let values = headers.get_all(mesh.header.name()).iter().map(|value| value.to_str().unwrap_or_default());
        let values = Vec::from_iter(values);
        (!values.is_empty()).then(|| ExternalIdentity::from_mesh_header(mesh.header, &values))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peer_self_matches_a_sidecar_but_not_a_port_forward() {
        let is_sidecar = |from: &str, to: &str| {
            let peer = ConnectionPeer::new(from.parse().unwrap(), to.parse().unwrap(), None);
            ProxyAddress::Sidecar.matches(peer.address, &peer)
        };
        assert!(is_sidecar("10.0.0.7", "10.0.0.7") && is_sidecar("::ffff:10.0.0.7", "10.0.0.7"));
        assert!(!is_sidecar("10.0.0.8", "10.0.0.7") && !is_sidecar("127.0.0.1", "127.0.0.1"));
    }
}
