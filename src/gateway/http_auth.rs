//! Authenticates HTTP requests to endpoints, which are the named ports of tasks. A program sends a bearer token, and a
//! browser sends a session cookie.
//!
//! A browser cannot add a token to its requests. So `yard open ID` asks the API for a login link, such as
//! `http://NAME-TASK.DOMAIN/.yard/open?SECRET`. The link works once, and the gateway exchanges it for a cookie that is
//! valid only at that endpoint's origin. The store keeps only hashes of the link's secret and the cookie's secret.
//!
//! An endpoint runs its owner's code, so it is not trusted. The gateway removes Marshalyard's credentials from every
//! request, and keeps the endpoint from setting the session cookie. All endpoints share a domain, so browsers send the
//! cookie even when another endpoint's page makes the request. The gateway therefore also checks which origin sent a
//! request that relies on the cookie.
//!
//! An endpoint's own cookies are handled as bytes. They need not be UTF-8, and must pass through unchanged.

use cookie::{Cookie, SameSite};
use http::{
    HeaderMap, HeaderValue, Method, Uri,
    header::{AUTHORIZATION, COOKIE, ORIGIN, REFERER, SET_COOKIE},
    request::Parts,
};
use jiff::Timestamp;

use super::{EndpointOrigin, Gateway};
use crate::{
    auth::{new_secret, token_id},
    domain::{
        Error, Result,
        base::time,
        lifecycle::wrong_state_error,
        tenancy::access::{Caller, EndpointAccess, Permit},
    },
    proto::CreateOpenLinkResponse,
    store::{BrowserSessionKey, BrowserSessionOwner},
};

/// The only path of an endpoint's origin that the gateway answers itself.
pub const LOGIN_LINK_PATH: &str = "/.yard/open";
const SESSION_COOKIE_NAME: &str = "yard-pass";
/// How many of one request's session cookies are looked up. A sibling host, which is another endpoint under the same
/// domain, can set cookies of the same name for the whole domain, and those arrive beside the real session cookie.
const MAX_COOKIES_TRIED: usize = 8;

const LOGIN_REQUIRED_MESSAGE: &str =
    "this page needs a login: run `yard open ID`, or send the header `authorization: Bearer TOKEN`";

/// Returns the `name=value` pairs of all `Cookie` headers. HTTP/2 may send several such headers.
fn cookie_pairs(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let pairs = headers.get_all(COOKIE).into_iter().flat_map(|header| header.as_bytes().split(|byte| *byte == b';'));
    pairs.map(<[u8]>::trim_ascii).filter(|pair| !pair.is_empty())
}

fn cookie_pair_name(pair: &[u8]) -> &[u8] {
    pair.split(|byte| *byte == b'=').next().unwrap_or_default().trim_ascii()
}

/// Returns whether a pair is the session cookie, with or without a prefix such as `__Host-`.
fn is_session_cookie(pair: &[u8]) -> bool {
    cookie_pair_name(pair).ends_with(SESSION_COOKIE_NAME.as_bytes())
}

/// Keeps an endpoint's response from setting the session cookie, and from setting or clearing cookies of sibling hosts.
pub fn sanitize_response_cookies(headers: &mut HeaderMap) {
    let cookies: Vec<_> = headers.get_all(SET_COOKIE).iter().cloned().collect();
    headers.remove(SET_COOKIE);
    for cookie in cookies.iter().map(HeaderValue::as_bytes).filter(|cookie| !is_session_cookie(cookie)) {
        if let Ok(cookie) = HeaderValue::from_bytes(&without_domain_attribute(cookie)) {
            headers.append(SET_COOKIE, cookie);
        }
    }
    headers.remove("clear-site-data");
}

/// Removes `Domain` from the value of a `Set-Cookie` header, so that the cookie applies only to the host that set it.
fn without_domain_attribute(set_cookie: &[u8]) -> Vec<u8> {
    let mut parts = set_cookie.split(|byte| *byte == b';');
    let name_and_value = parts.next();
    let attributes = parts.filter(|attribute| !cookie_pair_name(attribute).eq_ignore_ascii_case(b"domain"));
    Vec::from_iter(name_and_value.into_iter().chain(attributes)).join(&b';')
}

/// Removes the session cookies from a request, and joins the endpoint's own cookies into one header.
fn remove_session_cookies(headers: &mut HeaderMap) {
    let other_cookies = Vec::from_iter(cookie_pairs(headers).filter(|pair| !is_session_cookie(pair))).join(&b"; "[..]);
    headers.remove(COOKIE);
    if !other_cookies.is_empty()
        && let Ok(header) = HeaderValue::from_bytes(&other_cookies)
    {
        headers.insert(COOKIE, header);
    }
}

impl EndpointOrigin {
    /// The key under which the store keeps the login link or the cookie that has `secret`, for this endpoint.
    fn browser_session_key(&self, secret: &str) -> BrowserSessionKey<'_> {
        BrowserSessionKey { secret_hash: token_id(secret), task: self.task, endpoint: &self.endpoint }
    }
}

impl Gateway {
    /// Creates a link that logs a browser in to one endpoint as `caller`. The link works once.
    pub async fn create_login_link(
        &self,
        caller: &Caller,
        permit: &Permit<EndpointAccess>,
        endpoint: &str,
    ) -> Result<CreateOpenLinkResponse> {
        let task = self.store.get_task(&permit.to_read_permit()).await?;
        if !task.ready {
            let problem = format!("this {} is not ready. {}", task.kind().as_str(), task.message);
            return Err(wrong_state_error(&task, &problem));
        }
        let port = task.find_port(endpoint)?;

        let secret = new_secret()?;
        let expiry = time::saturating_add(Timestamp::now(), self.settings.link_lifetime);
        self.store.add_browser_link(caller, permit, port.name(), token_id(&secret), expiry).await?;

        let endpoint_url = self.endpoint_url(&task.id, port.name());
        let url = format!("{}{LOGIN_LINK_PATH}?{secret}", endpoint_url.trim_end_matches('/'));
        Ok(CreateOpenLinkResponse { url, expire_time: Some(time::to_proto(expiry)) })
    }

    /// Returns the session cookie's name. Under HTTPS the name has the prefix `__Host-`, so that a browser lets no
    /// other host set the cookie.
    fn session_cookie_name(&self) -> String {
        format!("{}{SESSION_COOKIE_NAME}", if self.settings.https { "__Host-" } else { "" })
    }

    /// Uses up the login link that has `secret`, and returns the `Set-Cookie` value for a new browser session.
    pub(super) async fn redeem_login_link(&self, origin: &EndpointOrigin, secret: &str) -> Result<String> {
        let cookie_secret = new_secret()?;
        let lifetime = self.settings.cookie_lifetime;
        let expiry = time::saturating_add(Timestamp::now(), lifetime);
        let link_key = origin.browser_session_key(secret);
        if !self.store.exchange_link_for_cookie(&link_key, token_id(&cookie_secret), expiry).await? {
            return Err(Error::Unauthenticated("this link was used already, or has expired; run `yard open ID` again"));
        }

        let cookie = Cookie::build((self.session_cookie_name(), cookie_secret))
            .path("/")
            .max_age(lifetime.try_into().map_err(Error::internal)?)
            .http_only(true)
            .same_site(SameSite::Lax)
            .secure(self.settings.https);
        Ok(cookie.to_string())
    }

    /// Authenticates a request by its token or, failing that, by its session cookie.
    ///
    /// It removes Marshalyard's credentials from `request`, and leaves the endpoint's own credentials in place.
    pub(super) async fn authenticate_request(&self, origin: &EndpointOrigin, request: &mut Parts) -> Result<Caller> {
        let session_owner = self.find_browser_session(origin, &request.headers).await?;
        remove_session_cookies(&mut request.headers);

        let authorization = request.headers.remove(AUTHORIZATION);
        let authorization_text = authorization.as_ref().and_then(|header| header.to_str().ok());
        match self.access.authenticate_token(authorization_text).await {
            // The header is missing or is meant for the endpoint, so the cookie decides.
            Err(Error::Unauthenticated(_))
                if !authorization_text.is_some_and(|text| self.access.is_credential(text)) => {}
            result => return result,
        }

        let session_owner = session_owner.ok_or(Error::Unauthenticated(LOGIN_REQUIRED_MESSAGE))?;
        self.check_cross_origin_request(origin, request)?;
        if let Some(endpoint_credentials) = authorization {
            request.headers.insert(AUTHORIZATION, endpoint_credentials);
        }

        // A session that was opened with an API token works only for as long as that token does.
        let directory = self.store.directory().await?;
        match session_owner.token_id.as_str() {
            "" => Caller::from_browser_session(directory, &session_owner.user, Timestamp::now()),
            token => Caller::from_token(directory, token, Timestamp::now()),
        }
    }

    /// Returns the owner of the first session cookie in `headers` that is valid at `origin`.
    async fn find_browser_session(
        &self,
        origin: &EndpointOrigin,
        headers: &HeaderMap,
    ) -> Result<Option<BrowserSessionOwner>> {
        let cookie_name = self.session_cookie_name();
        let session_keys: Vec<_> = cookie_pairs(headers)
            .filter_map(|pair| Cookie::parse(str::from_utf8(pair).ok()?).ok())
            .filter(|cookie| cookie.name() == cookie_name)
            .take(MAX_COOKIES_TRIED)
            .map(|cookie| origin.browser_session_key(cookie.value()))
            .collect();

        for session_key in session_keys {
            if let Some(session_owner) = self.store.browser_session_owner(&session_key).await? {
                return Ok(Some(session_owner));
            }
        }
        Ok(None)
    }

    /// Refuses a request that a page of another origin made, unless the request only navigates to this origin. The
    /// check is needed because browsers also send the session cookie with requests from pages of sibling hosts.
    fn check_cross_origin_request(&self, origin: &EndpointOrigin, request: &Parts) -> Result<()> {
        let header = |name: &str| request.headers.get(name).map(|value| value.to_str().unwrap_or_default());
        let is_same_origin = |url: &str| {
            let scheme_and_host = url.splitn(4, '/').take(3).collect::<Vec<_>>().join("/");
            let url: Uri = scheme_and_host.parse().unwrap_or_default();
            url.scheme_str() == Some(self.settings.scheme()) && url.authority() == Some(&origin.authority)
        };
        let is_read = [Method::GET, Method::HEAD].contains(&request.method);

        let is_allowed = match (header(ORIGIN.as_str()), header("sec-fetch-site")) {
            // A form on the endpoint's own page is sent with the origin `null` if that page sends no referrer.
            (Some("null") | None, Some("same-origin" | "none")) => true,
            (Some(sender_origin), _) => is_same_origin(sender_origin),
            (None, Some(_)) => is_read && header("sec-fetch-dest") == Some("document"),
            // Without TLS a browser sends no `Sec-Fetch-*` headers, except to `localhost`, so the decision rests on
            // less reliable headers.
            (None, None) => {
                let is_navigation = is_read && header("upgrade-insecure-requests").is_some();
                is_navigation || header(REFERER.as_str()).is_none_or(is_same_origin)
            }
        };
        if is_allowed {
            Ok(())
        } else {
            Err(Error::PermissionDenied("a page of another origin cannot use this login".into()))
        }
    }
}
