//! Finds the address that a call comes from, which behind a proxy is not the address of the connection.

use std::net::{IpAddr, SocketAddr};

use http::HeaderMap;

use super::{ConnectionPeer, identity_sources::ProxyAddress};

/// The address of the client that made a request. The middleware adds it to the request's extensions.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ClientAddress(pub IpAddr);

impl ClientAddress {
    /// Finds the client's address. Each proxy appends the address of its own client to `X-Forwarded-For`, and a client
    /// can forge the first entries. So the list is read from its end, for as long as `trusted_proxies` wrote it.
    pub(super) fn find(headers: &HeaderMap, peer: &ConnectionPeer, trusted_proxies: &[ProxyAddress]) -> Self {
        let values = headers.get_all("x-forwarded-for").iter().map(|value| value.to_str().unwrap_or_default());
        let mut entries = values.flat_map(|value| value.split(',')).map(str::trim).rev();
        let parse = |entry: &str| entry.parse().or_else(|_| entry.parse().map(|socket: SocketAddr| socket.ip())).ok();

        let mut address = peer.address;
        while trusted_proxies.iter().any(|proxy| proxy.matches(address, peer))
            && let Some(forwarded_for) = entries.next().and_then(parse)
        {
            address = forwarded_for.to_canonical();
        }
        Self(address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_entries_that_trusted_proxies_wrote_are_believed() {
        let trusted_proxies = [ProxyAddress::try_from("10.0.0.0/8".to_owned()).unwrap()];
        for (connection, forwarded_for, expected) in [
            ("192.0.2.1", "198.51.100.1", "192.0.2.1"),
            ("10.0.0.1", "", "10.0.0.1"),
            ("10.0.0.1", "198.51.100.1, 192.0.2.1", "192.0.2.1"),
            ("10.0.0.1", "198.51.100.1, 192.0.2.1:4711,10.0.0.2", "192.0.2.1"),
            ("10.0.0.1", "2001:db8::1", "2001:db8::1"),
            ("10.0.0.1", "192.0.2.1, unknown", "10.0.0.1"),
        ] {
            let peer = ConnectionPeer::new(connection.parse().unwrap(), [10, 9, 9, 9].into(), None);
            let headers = HeaderMap::from_iter([("x-forwarded-for".parse().unwrap(), forwarded_for.parse().unwrap())]);
            assert_eq!(
                ClientAddress::find(&headers, &peer, &trusted_proxies).0.to_string(),
                expected,
                "{forwarded_for}"
            );
        }
    }
}
