//! Decides which URLs the server may call for its users.
//!
//! The server can reach addresses that users cannot, such as a cloud's metadata service. So a URL's host must be on the
//! admin's list, and every address that the host resolves to must be public or in a network on that list. Whoever
//! controls the DNS of an allowed name can then still not point that name at the inside of the cluster.

use std::sync::LazyLock;

use core::net::IpAddr;
use ipnet::IpNet;
use serde::Deserialize;

use crate::domain::{base::error::require, quoted, spec::check_dns_name};

/// The ranges that IANA's registries of special-purpose addresses do not mark as globally reachable, and the IPv6
/// ranges that carry an IPv4 address.
static SPECIAL_NETWORKS: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    let networks = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 \
        192.0.2.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 \
        ::/3 2001::/23 2001:db8::/32 2002::/16 3fff::/20 4000::/2 8000::/1";
    networks.split(' ').map(|network| network.parse().expect("the list has only valid networks")).collect()
});

/// One entry of `notifications.allowed_hosts`.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub enum AllowedHost {
    Name(String),
    /// Every name that ends with this suffix, which starts with a dot. It is written `*.example.com`.
    Subdomains(String),
    Network(IpNet),
}

impl TryFrom<String> for AllowedHost {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if let Some(network) = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from)) {
            return Ok(Self::Network(network));
        }
        let name = text.trim_end_matches('.').to_ascii_lowercase();
        check_dns_name(name.strip_prefix("*.").unwrap_or(&name)).map_err(|_| {
            format!("{} is not a host; write it like hooks.slack.com, *.example.com or 10.1.0.0/16", quoted(&text))
        })?;
        Ok(name.strip_prefix('*').map_or_else(|| Self::Name(name.clone()), |suffix| Self::Subdomains(suffix.into())))
    }
}

/// The setting `notifications.allowed_hosts`.
#[derive(Debug, Clone, Default, Deserialize)]
pub struct AllowedHosts(Vec<AllowedHost>);

impl AllowedHosts {
    fn lists_address(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        self.0.iter().any(|allowed| matches!(allowed, AllowedHost::Network(network) if network.contains(&address)))
    }

    /// Checks a URL's host, which is a name in lower case or an IP address, before the host is resolved.
    pub fn check_host(&self, host: &str) -> Result<(), String> {
        let name = host.trim_end_matches('.');
        let is_allowed = match host.parse() {
            Ok(address) => self.lists_address(address),
            Err(_) => self.0.iter().any(|allowed| match allowed {
                AllowedHost::Name(allowed) => name == allowed,
                AllowedHost::Subdomains(suffix) => name.ends_with(suffix),
                AllowedHost::Network(_) => false,
            }),
        };
        require(is_allowed, || format!("the host {host} is not in notifications.allowed_hosts; ask an admin"))
    }

    /// Checks one of the addresses that an allowed `host` has resolved to. A secret URL may go without TLS only to a
    /// network that the admin has listed.
    pub fn check_address(&self, host: &str, address: IpAddr, has_tls: bool) -> Result<(), String> {
        if self.lists_address(address) {
            return Ok(());
        }
        let is_public = !SPECIAL_NETWORKS.iter().any(|network| network.contains(&address.to_canonical()));
        require(is_public, || {
            format!("the host {host} has a private address that is not in notifications.allowed_hosts; ask an admin")
        })?;
        require(has_tls, || format!("the host {host} is public, so its URL must start with https://"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowed_hosts() -> AllowedHosts {
        let entries = ["Hooks.Slack.com.", "*.example.com", "10.1.0.0/16", "fd00::1"];
        AllowedHosts(entries.map(|entry| entry.to_owned().try_into().unwrap()).into())
    }

    #[test]
    fn a_host_must_be_listed_by_name_by_domain_or_by_network() {
        for host in ["hooks.slack.com", "hooks.slack.com.", "a.b.example.com", "10.1.2.3", "::ffff:10.1.2.3", "fd00::1"]
        {
            assert_eq!(allowed_hosts().check_host(host), Ok(()), "{host}");
        }
        for host in ["slack.com", "hooks.slack.com.evil.test", "example.com", "notexample.com", "10.2.0.1", "8.8.8.8"] {
            assert!(allowed_hosts().check_host(host).is_err(), "{host}");
        }
        assert!(AllowedHost::try_from("https://hooks.slack.com".to_owned()).is_err());
    }

    #[test]
    fn an_allowed_name_may_resolve_only_to_public_or_listed_addresses() {
        let check = |address: &str, has_tls| allowed_hosts().check_address("host", address.parse().unwrap(), has_tls);
        for address in ["93.184.216.34", "2606:2800:220:1::1", "10.1.0.9"] {
            assert_eq!(check(address, true), Ok(()), "{address}");
        }
        let private = "127.0.0.1 0.0.0.0 169.254.169.254 10.2.0.1 100.100.100.200 ::1 ::ffff:127.0.0.1 fe80::1 fd00::2 \
                       64:ff9b::a00:1 2002:a00:1:: 255.255.255.255";
        for address in private.split(' ') {
            assert!(check(address, true).unwrap_err().contains("private"), "{address}");
        }
        assert_eq!(check("10.1.0.9", false), Ok(()));
        assert!(check("93.184.216.34", false).unwrap_err().contains("https://"));
    }
}
