//! Maps endpoints, which are the named ports of tasks, to web origins and back. Each endpoint has its own host,
//! `NAME-TASK.DOMAIN`, so that browsers isolate endpoints from each other.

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
    /// The address of a port that serves only endpoints. The main port serves endpoints too, together with gRPC.
    pub listen: Option<String>,
    /// The domain under which each endpoint gets its host.
    pub apps_domain: String,
    /// Whether browsers use TLS, either to this server or to a proxy in front of it.
    pub https: bool,
    /// The port that browsers connect to. If the configuration does not set it, it is 0 until
    /// `with_default_public_port` fills it in.
    #[serde(deserialize_with = "yaml::count")]
    pub public_port: u16,
    /// How long a login link to an endpoint can be used after it is created.
    #[serde(deserialize_with = "yaml::duration")]
    pub link_lifetime: Duration,
    /// How long a browser stays logged in to an endpoint.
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
    /// Checks `apps_domain`. It accepts the spellings that DNS records and certificates use, `example.com.` and
    /// `*.example.com`, and changes both to `example.com`.
    pub fn normalize_and_validate(&mut self) -> Result<()> {
        self.apps_domain = self.apps_domain.trim_start_matches("*.").trim_matches('.').to_ascii_lowercase();
        let is_name = self.apps_domain.parse::<std::net::IpAddr>().is_err();
        require(is_name, || "must be a name, not an IP address, since each endpoint gets a subdomain".into())
            .at_field("apps_domain")?;
        check_dns_name(&self.apps_domain).at_field("apps_domain")
    }

    /// Fills in `public_port` if it is not set: 443 if a proxy terminates TLS, and otherwise the `port` that the server
    /// listens on. `has_tls` says whether the server itself serves TLS.
    pub fn with_default_public_port(self, port: u16, has_tls: bool) -> Self {
        let default_port = if self.https && !has_tls { 443 } else { port };
        Self { public_port: if self.public_port == 0 { default_port } else { self.public_port }, ..self }
    }

    pub(super) fn scheme(&self) -> &'static str {
        if self.https { "https" } else { "http" }
    }
}

/// The endpoint that an HTTP request is addressed to.
#[derive(Debug, Clone)]
pub struct EndpointOrigin {
    pub(super) task: TaskId,
    pub(super) endpoint: String,
    /// The host and port as the client sent them.
    pub(super) authority: Authority,
}

impl Gateway {
    /// Returns the endpoint that the request's host names, or `None` if the host does not have the form
    /// `NAME-TASK.DOMAIN`.
    pub fn endpoint_origin<B>(&self, request: &Request<B>) -> Option<EndpointOrigin> {
        let host_header = || Authority::try_from(request.headers().get(HOST)?.as_bytes()).ok();
        let authority = request.uri().authority().cloned().or_else(host_header)?;
        let host = authority.host().trim_end_matches('.').to_ascii_lowercase();

        let (label, domain) = host.split_once('.')?;
        if domain != self.settings.apps_domain {
            return None;
        }
        let task_id_start = label.len().checked_sub(uuid::fmt::Hyphenated::LENGTH)?;
        let (endpoint, task) = label.split_at_checked(task_id_start)?;
        let endpoint = endpoint.strip_suffix('-').filter(|name| !name.is_empty())?;
        Some(EndpointOrigin { task: task.parse().ok()?, endpoint: endpoint.to_owned(), authority })
    }

    /// Returns the URL of an endpoint, which ends with a slash.
    pub fn endpoint_url(&self, task: &str, endpoint: &str) -> String {
        let GatewaySettings { apps_domain, https, public_port, .. } = &self.settings;
        let default_port = if *https { 443 } else { 80 };
        let port = if *public_port == default_port { String::new() } else { format!(":{public_port}") };
        format!("{}://{endpoint}-{task}.{apps_domain}{port}/", self.settings.scheme())
    }
}
