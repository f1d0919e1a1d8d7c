//! Splits the token of a browser's session between a cookie and a key that only the dashboard's page knows.
//!
//! A cookie alone would be unsafe here, because tasks serve their owners' pages on sibling hosts, and sometimes on
//! other ports of the dashboard's own host. A browser sends a cookie to every port of a host, and with the requests
//! that a sibling's page makes. Without TLS, a sibling can also set a cookie for the dashboard's host. So half of the
//! token is the page key, which the dashboard keeps in its origin's local storage, and sends in a header. The other
//! half is an HttpOnly cookie, which no script can read. Neither half is of any use without the other.

use std::time::Duration;

use cookie::{Cookie, SameSite};
use http::{HeaderMap, header::COOKIE};

use crate::{
    auth::{new_secret, token_id},
    domain::{
        Error, Result,
        base::error::{AtField, require},
    },
};

/// The prefix with which a browser accepts a cookie only over TLS, and only from the cookie's own host.
const SECURE_NAME_PREFIX: &str = "__Host-";

/// Returns the cookie's name, which depends on the page key so that servers on one host do not share a cookie.
fn cookie_name(page_key: &str) -> String {
    format!("yard-session-{}", &token_id(page_key)[..16])
}

fn session_token_id(cookie_value: &str, page_key: &str) -> String {
    token_id(&format!("{cookie_value} {page_key}"))
}

/// The cookie of a new session, and the id of the token that the cookie makes together with its page key.
pub struct SessionCookie {
    pub token_id: String,
    name: String,
    value: String,
}

impl SessionCookie {
    pub fn generate(page_key: &str) -> Result<Self> {
        let is_valid = page_key.len() == 64 && page_key.bytes().all(|byte| byte.is_ascii_hexdigit());
        require(is_valid, || "must be 64 hexadecimal digits".into()).at_field("page_key")?;
        let value = new_secret()?;
        Ok(Self { token_id: session_token_id(&value, page_key), name: cookie_name(page_key), value })
    }

    /// Returns the value of the `Set-Cookie` header.
    pub fn into_header(self, lifetime: Duration, is_https: bool) -> Result<String> {
        let prefix = if is_https { SECURE_NAME_PREFIX } else { "" };
        let cookie = Cookie::build((format!("{prefix}{}", self.name), self.value))
            .path("/")
            .max_age(lifetime.try_into().map_err(Error::internal)?)
            .http_only(true)
            .same_site(SameSite::Strict)
            .secure(is_https);
        Ok(cookie.to_string())
    }
}

/// Returns one token id for each of the request's cookies whose name matches `page_key`. There can be several such
/// cookies, because a sibling host may have set one too.
pub fn candidate_token_ids(headers: &HeaderMap, page_key: &str) -> Vec<String> {
    let name = cookie_name(page_key);
    let mut ids = Vec::new();
    for header in headers.get_all(COOKIE) {
        let cookies = Cookie::split_parse(String::from_utf8_lossy(header.as_bytes())).flatten();
        let named = cookies.filter(|cookie| cookie.name().trim_start_matches(SECURE_NAME_PREFIX) == name);
        ids.extend(named.map(|cookie| session_token_id(cookie.value(), page_key)));
    }
    ids
}
