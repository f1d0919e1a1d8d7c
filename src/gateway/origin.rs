//! The origin that each endpoint has to itself: `NAME-TASK.DOMAIN`.

use std::time::Duration;

use http::{Request, header::HOST, uri::Authority};
use serde::Deserialize;

use super::Gateway;
use crate::domain::{
    Result,
    base::{
        error::{AtField, require},
        id::TaskId,
        yaml,
    },
    spec::check_dns_name,
};

/// The `gateway` section of the configuration.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GatewaySettings {
    /// A port for endpoints alone, beside the one that they share with gRPC.
    pub listen: Option<String>,
    pub apps_domain: String,
    /// Whether browsers use TLS: ours, or that of a proxy.
    pub https: bool,
    /// The port that browsers use; 0 until the server has settled it.
    #[serde(deserialize_with = "yaml::count")]
    pub public_port: u16,
    #[serde(deserialize_with = "yaml::duration")]
    pub link_lifetime: Duration,
    #[serde(deserialize_with = "yaml::duration")]
    pub cookie_lifetime: Duration,
}

impl Default for GatewaySettings {
    fn default() -> Self {
        Self {
            listen: None,
            apps_domain: "localhost".into(),
            https: false,
            public_port: 0,
            link_lifetime: Duration::from_secs(2 * 60),
            cookie_lifetime: Duration::from_secs(7 * 24 * 3600),
        }
    }
}

impl GatewaySettings {
    /// Also takes the domain as DNS records and certificates write it.
    pub fn normalize_and_validate(&mut self) -> Result<()> {
        self.apps_domain = self.apps_domain.trim_start_matches("*.").trim_matches('.').to_ascii_lowercase();
        let is_name = self.apps_domain.parse::<std::net::IpAddr>().is_err();
        require(is_name, || "must be a name, since each endpoint gets a host below it".into())
            .at_field("apps_domain")?;
        check_dns_name(&self.apps_domain).at_field("apps_domain")
    }

    pub fn with_default_public_port(self, port: u16, has_tls: bool) -> Self {
        let usual = if self.https && !has_tls { 443 } else { port };
        Self { public_port: if self.public_port == 0 { usual } else { self.public_port }, ..self }
    }

    pub(super) fn scheme(&self) -> &'static str {
        if self.https { "https" } else { "http" }
    }
}

/// Where a request is for.
#[derive(Debug, Clone)]
pub struct EndpointOrigin {
    pub(super) task: TaskId,
    pub(super) endpoint: String,
    /// As the browser has it.
    pub(super) authority: Authority,
}

impl Gateway {
    /// `None` if its host is no endpoint's.
    pub fn endpoint_origin<B>(&self, request: &Request<B>) -> Option<EndpointOrigin> {
        let named = || Authority::try_from(request.headers().get(HOST)?.as_bytes()).ok();
        let authority = request.uri().authority().cloned().or_else(named)?;
        let host = authority.host().trim_end_matches('.').to_ascii_lowercase();
        let (label, domain) = host.split_once('.')?;
        let (endpoint, task) = label.split_at_checked(label.len().checked_sub(uuid::fmt::Hyphenated::LENGTH)?)?;
        let endpoint =
            endpoint.strip_suffix('-').filter(|name| !name.is_empty() && domain == self.settings.apps_domain)?;
        Some(EndpointOrigin { task: task.parse().ok()?, endpoint: endpoint.to_owned(), authority })
    }

    /// It ends with a slash.
    pub fn endpoint_url(&self, task: &str, endpoint: &str) -> String {
        let GatewaySettings { apps_domain, https, public_port, .. } = &self.settings;
        let port =
            if *public_port == if *https { 443 } else { 80 } { String::new() } else { format!(":{public_port}") };
        format!("{}://{endpoint}-{task}.{apps_domain}{port}/", self.settings.scheme())
    }
}
