//! The other systems that may vouch for a caller, and which of them a request relies on.

use std::{net::IpAddr, sync::Arc, time::Duration};

use http::HeaderMap;
use ipnet::IpNet;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;
use x509_parser::{extensions::GeneralName, parse_x509_certificate};

use super::{accounts, oidc};
use crate::domain::{
    Error, Result,
    error::{AtField, require},
    external::{Claimed, DEFAULT_SESSION_LIFETIME, MeshHeader, check_provider},
    quoted, yaml,
};

/// The `identity` section of the configuration.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub oidc: Vec<oidc::Settings>,
    service_accounts: Option<accounts::Settings>,
    mesh: Option<Mesh>,
    /// How long browser sessions and a provider's groups outlast a user's last valid credentials.
    #[serde(deserialize_with = "yaml::duration")]
    pub session_lifetime: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self { oidc: Vec::new(), service_accounts: None, mesh: None, session_lifetime: DEFAULT_SESSION_LIFETIME }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Mesh {
    header: MeshHeader,
    peers: Vec<Proxy>,
}

/// Where a mesh's proxy connects from.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
enum Proxy {
    Network(IpNet),
    /// The address that it connects to, as a sidecar does. Never loopback, which a port-forward comes from too.
    Beside,
}

impl TryFrom<String> for Proxy {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
            Ok(network) => Ok(Self::Network(network)),
            Err(_) if text == "self" => Ok(Self::Beside),
            Err(_) => Err(format!("{} is not an address, a network such as 10.0.0.0/24, or `self`", quoted(&text))),
        }
    }
}

impl Settings {
    /// `is_open_tls`: the server speaks TLS, also with those who have no certificate.
    pub fn check(&self, is_open_tls: bool) -> Result<()> {
        let why = "a sidecar passes TLS through, and with it a forged header; leave `tls` out, and the mesh \
                   encrypts, or set tls.require_client_cert";
        require(self.mesh.is_none() || !is_open_tls, || why.into()).at("mesh")?;
        for (index, provider) in self.oidc.iter().enumerate() {
            provider.check(&self.oidc[..index]).map_err(|error| error.within(&format!("oidc[{index}]")))?;
        }
        let has_peers = self.mesh.iter().all(|mesh| !mesh.peers.is_empty());
        require(has_peers, || "name the addresses that the mesh's proxy connects from".into()).at("mesh.peers")
    }
}

/// The other end of a connection.
#[derive(Debug, Clone)]
pub struct Peer {
    pub address: IpAddr,
    reached: IpAddr,
    certificate: Option<Result<Claimed>>,
}

impl Peer {
    /// `certificate` is in DER, and TLS has verified it.
    pub fn new(address: IpAddr, reached: IpAddr, certificate: Option<&[u8]>) -> Self {
        Self { address: address.to_canonical(), reached: reached.to_canonical(), certificate: certificate.map(subject) }
    }

    fn is(&self, proxy: &Proxy) -> bool {
        match proxy {
            Proxy::Network(network) => network.contains(&self.address),
            Proxy::Beside => self.address == self.reached && !self.address.is_loopback(),
        }
    }
}

/// Its first URI, else its first DNS name, else its common name.
fn subject(der: &[u8]) -> Result<Claimed> {
    let (_, certificate) =
        parse_x509_certificate(der).map_err(|_| Error::Unauthenticated("cannot read that certificate"))?;
    let alternatives = certificate.subject_alternative_name().ok().flatten();
    let names = || alternatives.iter().flat_map(|names| &names.value.general_names);
    let uri = names().find_map(|name| if let GeneralName::URI(uri) = name { Some(*uri) } else { None });
    let host = names().find_map(|name| if let GeneralName::DNSName(host) = name { Some(*host) } else { None });
    let common = certificate.subject().iter_common_name().find_map(|name| name.as_str().ok());
    let expiry = Timestamp::from_second(certificate.validity().not_after.timestamp()).ok();
    Ok(Claimed::by_certificate(uri.or(host).or(common).unwrap_or_default())?.until(expiry))
}

pub struct Sources {
    pub session_lifetime: Duration,
    providers: Vec<Arc<oidc::Provider>>,
    accounts: Option<Arc<accounts::Accounts>>,
    mesh: Option<Mesh>,
}

/// Who must check a token, going by what it says of itself.
enum Issuer<'a> {
    Provider(&'a Arc<oidc::Provider>),
    Kubernetes(&'a Arc<accounts::Accounts>),
    Unknown,
}

impl Sources {
    pub async fn new(Settings { oidc, service_accounts, mesh, session_lifetime }: Settings) -> Result<Self> {
        let provider = |(index, settings)| {
            oidc::Provider::new(settings)
                .map(Arc::new)
                .map_err(|error: Error| error.within(&format!("identity.oidc[{index}]")))
        };
        let providers = oidc.into_iter().enumerate().map(provider).collect::<Result<_>>()?;
        let accounts = futures::future::OptionFuture::from(service_accounts.map(accounts::Accounts::connect)).await;
        let accounts = accounts.transpose().map_err(|error| error.to_string()).at("identity.service_accounts")?;
        Ok(Self { session_lifetime, providers, accounts: accounts.map(Arc::new), mesh })
    }

    pub fn check_provider(&self, name: &str) -> Result<(), String> {
        check_provider(name, &Vec::from_iter(self.providers.iter().map(|provider| provider.name())))
    }

    /// `None` if it is no JSON Web Token.
    fn issuer(&self, token: &str) -> Option<(Issuer<'_>, Value)> {
        let claims: Value = jsonwebtoken::dangerous::insecure_decode_claims(token).ok()?;
        let provider = self.providers.iter().find(|provider| claims["iss"] == provider.issuer());
        let is_account = claims["sub"].as_str().is_some_and(|subject| subject.starts_with("system:serviceaccount:"));
        let accounts = self.accounts.as_ref().filter(|_| is_account);
        Some((provider.map(Issuer::Provider).or(accounts.map(Issuer::Kubernetes)).unwrap_or(Issuer::Unknown), claims))
    }

    pub fn knows(&self, token: &str) -> bool {
        !matches!(self.issuer(token), None | Some((Issuer::Unknown, _)))
    }

    /// `None` if it does not look like another system's token.
    pub async fn verify(&self, token: &str) -> Result<Option<Claimed>> {
        match self.issuer(token) {
            None => Ok(None),
            Some((Issuer::Provider(provider), _)) => provider.verify(token).await.map(Some),
            Some((Issuer::Kubernetes(accounts), claims)) => accounts.verify(token, &claims).await.map(Some),
            Some((Issuer::Unknown, _)) => Err(Error::Unauthenticated(
                "this server does not trust that token's issuer; see `identity` in its configuration",
            )),
        }
    }

    /// Whom the mesh names, or else the connection's certificate.
    pub fn vouch(&self, headers: &HeaderMap, peer: &Peer) -> Option<Result<Claimed>> {
        let Some(mesh) = self.mesh.as_ref().filter(|mesh| mesh.peers.iter().any(|proxy| peer.is(proxy))) else {
            return peer.certificate.clone();
        };
        // The proxy's own certificate is not that of whoever it carries.
        let values = headers.get_all(mesh.header.name()).iter().map(|value| value.to_str().unwrap_or_default());
        let values = Vec::from_iter(values);
        (!values.is_empty()).then(|| Claimed::by_mesh(mesh.header, &values))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn self_is_a_sidecar_and_not_a_port_forward() {
        let is_beside =
            |from: &str, to: &str| Peer::new(from.parse().unwrap(), to.parse().unwrap(), None).is(&Proxy::Beside);
        assert!(is_beside("10.0.0.7", "10.0.0.7") && is_beside("::ffff:10.0.0.7", "10.0.0.7"));
        assert!(!is_beside("10.0.0.8", "10.0.0.7") && !is_beside("127.0.0.1", "127.0.0.1"));
    }
}
