//! Posts JSON to a URL that a user has given, and nowhere else.
//!
//! The host is resolved once, and the request goes to exactly the addresses that were checked, so that a second lookup
//! cannot give another answer. No redirect is followed and no proxy is used. The reply's body is never read, so that a
//! user cannot use the server to fetch pages.

use std::time::{Duration, SystemTime};

use http::{StatusCode, header};
use reqwest::{Url, redirect};

use crate::domain::{
    base::error::require,
    notification::{allowed_hosts::AllowedHosts, delivery::SendError},
};

const MAX_URL_BYTES: usize = 4096;

/// Parses an HTTP or HTTPS URL. An error does not quote the URL, which may be a secret.
pub fn parse_url(text: &str) -> Result<Url, String> {
    require(text.len() <= MAX_URL_BYTES, || format!("is longer than the limit of {MAX_URL_BYTES} bytes"))?;
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| "is not a URL that starts with https:// or http://".into())
}

/// The URL's host, without the brackets of an IPv6 address.
pub fn host_of(url: &Url) -> &str {
    url.host_str().unwrap_or_default().trim_matches(['[', ']'])
}

pub async fn post_json(
    allowed_hosts: &AllowedHosts,
    url: &str,
    headers: Vec<(&str, String)>,
    body: String,
) -> Result<(), SendError> {
    let url = parse_url(url).map_err(SendError::Permanent)?;
    let host = host_of(&url);
    allowed_hosts.check_host(host).map_err(SendError::Permanent)?;
    let lookup = tokio::net::lookup_host((host, url.port_or_known_default().unwrap_or_default())).await;
    let addresses =
        Vec::from_iter(lookup.map_err(|error| SendError::transient(format!("cannot resolve {host}: {error}")))?);
    for address in &addresses {
        allowed_hosts.check_address(host, address.ip(), url.scheme() == "https").map_err(SendError::Permanent)?;
    }

    let unreachable = |error: reqwest::Error| {
        let error = error.without_url();
        let root_cause = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source()).last();
        SendError::transient(format!("cannot reach {host}: {}", root_cause.unwrap_or(&error)))
    };
    let client = reqwest::Client::builder().no_proxy().redirect(redirect::Policy::none());
    let client = client.resolve_to_addrs(host, &addresses).user_agent("Marshalyard").build().map_err(unreachable)?;
    let mut request = client.post(url.clone()).header(header::CONTENT_TYPE, "application/json").body(body);
    for (name, value) in headers {
        request = request.header(name, value);
    }
    let reply = request.send().await.map_err(unreachable)?;

    let status = reply.status();
    let message = format!("{host} answered {status}");
    if status.is_success() {
        Ok(())
    } else if status.is_redirection() {
        Err(SendError::Permanent(format!("{message}, and redirects are not followed; give the channel the final URL")))
    } else if status.is_server_error() || matches!(status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS)
    {
        let retry_after = reply.headers().get(header::RETRY_AFTER).and_then(|value| value.to_str().ok());
        Err(SendError::Transient { message, retry_after: retry_after.and_then(parse_retry_after) })
    } else {
        Err(SendError::Permanent(message))
    }
}

/// Parses the header `Retry-After`, which has a number of seconds or a date.
fn parse_retry_after(text: &str) -> Option<Duration> {
    let until_date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        assert_eq!(parse_retry_after("120"), Some(Duration::from_secs(120)));
        let in_an_hour = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(3600));
        assert!(parse_retry_after(&in_an_hour).is_some_and(|wait| (3000..=3600).contains(&wait.as_secs())));
        assert_eq!(["Sun, 06 Nov 1994 08:49:37 GMT", "soon", "-1"].map(parse_retry_after), [None; 3]);
    }
}
