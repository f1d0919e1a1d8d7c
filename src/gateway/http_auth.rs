//! Who is behind an HTTP request: a program with a bearer token, or a browser with the cookie that a link gave it.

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

/// The one path of an origin that is ours.
pub const LOGIN_LINK_PATH: &str = "/.yard/open";
const SESSION_COOKIE_NAME: &str = "yard-pass";
/// A sibling host can set cookies of our name for the whole domain, which then come beside the real one.
const MAX_COOKIES_TRIED: usize = 8;

const LOGIN_REQUIRED_MESSAGE: &str =
    "this page needs a login: run `yard open ID`, or send the header `authorization: Bearer TOKEN`";

/// The pairs of `Cookie` headers, of which HTTP/2 may send several.
fn cookie_pairs(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let pairs = headers.get_all(COOKIE).into_iter().flat_map(|header| header.as_bytes().split(|byte| *byte == b';'));
    pairs.map(<[u8]>::trim_ascii).filter(|pair| !pair.is_empty())
}

fn cookie_pair_name(pair: &[u8]) -> &[u8] {
    pair.split(|byte| *byte == b'=').next().unwrap_or_default().trim_ascii()
}

fn is_session_cookie(pair: &[u8]) -> bool {
    cookie_pair_name(pair).ends_with(SESSION_COOKIE_NAME.as_bytes())
}

/// Keeps an endpoint from setting our cookie, and from setting any for its siblings.
pub fn sanitize_response_cookies(headers: &mut HeaderMap) {
    let set: Vec<_> =
        headers.get_all(SET_COOKIE).iter().filter(|cookie| !is_session_cookie(cookie.as_bytes())).cloned().collect();
    headers.remove(SET_COOKIE);
    for cookie in set {
        let parts = cookie.as_bytes().split(|byte| *byte == b';').enumerate();
        let kept = parts.filter(|(place, part)| *place == 0 || !cookie_pair_name(part).eq_ignore_ascii_case(b"domain"));
        let kept = Vec::from_iter(kept.map(|(_, part)| part)).join(&b';');
        HeaderValue::from_bytes(&kept).into_iter().for_each(|cookie| _ = headers.append(SET_COOKIE, cookie));
    }
    headers.remove("clear-site-data");
}

impl EndpointOrigin {
    fn browser_session_key(&self, secret: &str) -> BrowserSessionKey<'_> {
        BrowserSessionKey { secret_hash: token_id(secret), task: self.task, endpoint: &self.endpoint }
    }
}

impl Gateway {
    pub async fn create_login_link(
        &self,
        caller: &Caller,
        permit: &Permit<EndpointAccess>,
        endpoint: &str,
    ) -> Result<CreateOpenLinkResponse> {
        let task = self.store.get_task(&permit.reading()).await?;
        if !task.ready {
            return Err(wrong_state_error(
                &task,
                &format!("this {} is not ready. {}", task.kind().as_str(), task.message),
            ));
        }
        let (port, secret) = (task.find_port(endpoint)?, new_secret()?);
        let until = time::saturating_add(Timestamp::now(), self.settings.link_lifetime);
        self.store.add_browser_link(caller, permit, port.name(), token_id(&secret), until).await?;
        let url =
            format!("{}{LOGIN_LINK_PATH}?{secret}", self.endpoint_url(&task.id, port.name()).trim_end_matches('/'));
        Ok(CreateOpenLinkResponse { url, expire_time: Some(time::to_proto(until)) })
    }

    /// With the prefix, a browser takes it from no other host.
    fn session_cookie_name(&self) -> String {
        format!("{}{SESSION_COOKIE_NAME}", if self.settings.https { "__Host-" } else { "" })
    }

    /// The `Set-Cookie` header that a link's `secret` is good for.
    pub(super) async fn redeem_login_link(&self, origin: &EndpointOrigin, secret: &str) -> Result<String> {
        let (cookie, lifetime) = (new_secret()?, self.settings.cookie_lifetime);
        let until = time::saturating_add(Timestamp::now(), lifetime);
        if !self.store.exchange_link_for_cookie(&origin.browser_session_key(secret), token_id(&cookie), until).await? {
            return Err(Error::Unauthenticated("this link was used already, or has expired; run `yard open ID` again"));
        }
        let (name, secure) = (self.session_cookie_name(), if self.settings.https { "; Secure" } else { "" });
        Ok(format!("{name}={cookie}; Path=/; Max-Age={}; HttpOnly; SameSite=Lax{secure}", lifetime.as_secs()))
    }

    /// Takes all of our credentials out of `request`, and leaves those that are the endpoint's own.
    pub(super) async fn authenticate_request(&self, origin: &EndpointOrigin, request: &mut Parts) -> Result<Caller> {
        let holder = self.find_browser_session(origin, &request.headers).await?;
        let others =
            Vec::from_iter(cookie_pairs(&request.headers).filter(|pair| !is_session_cookie(pair))).join(&b"; "[..]);
        request.headers.remove(COOKIE);
        request
            .headers
            .extend(HeaderValue::from_bytes(&others).ok().filter(|rest| !rest.is_empty()).map(|rest| (COOKIE, rest)));

        let authorization = request.headers.remove(AUTHORIZATION);
        let text = authorization.as_ref().and_then(|header| header.to_str().ok());
        let Some(holder) = (match self.access.authenticate_token(text).await {
            Err(Error::Unauthenticated(_)) if !text.is_some_and(|text| self.access.is_credential(text)) => holder,
            caller => return caller,
        }) else {
            return Err(Error::Unauthenticated(LOGIN_REQUIRED_MESSAGE));
        };
        self.check_cross_origin_request(origin, request)?;
        request.headers.extend(authorization.map(|theirs| (AUTHORIZATION, theirs)));
        let directory = self.store.directory().await?;
        match holder.token_id.as_str() {
            "" => Caller::from_browser_session(directory, &holder.user, Timestamp::now()),
            token => Caller::from_token(directory, token, Timestamp::now()),
        }
    }

    async fn find_browser_session(
        &self,
        origin: &EndpointOrigin,
        headers: &HeaderMap,
    ) -> Result<Option<BrowserSessionOwner>> {
        let start = self.session_cookie_name() + "=";
        let secrets =
            cookie_pairs(headers).filter_map(|pair| str::from_utf8(pair.strip_prefix(start.as_bytes())?).ok());
        for pass in Vec::from_iter(secrets.take(MAX_COOKIES_TRIED).map(|secret| origin.browser_session_key(secret))) {
            if let Some(holder) = self.store.browser_session_owner(&pass).await? {
                return Ok(Some(holder));
            }
        }
        Ok(None)
    }

    /// Browsers send the cookie for pages of sibling hosts too. All that another page may do is link here.
    fn check_cross_origin_request(&self, origin: &EndpointOrigin, request: &Parts) -> Result<()> {
        let header = |name: &str| request.headers.get(name).map(|value| value.to_str().unwrap_or_default());
        let is_own = |url: &str| {
            let url: Uri = url.splitn(4, '/').take(3).collect::<Vec<_>>().join("/").parse().unwrap_or_default();
            url.scheme_str() == Some(self.settings.scheme()) && url.authority() == Some(&origin.authority)
        };
        let reads = [Method::GET, Method::HEAD].contains(&request.method);
        let allowed = match (header(ORIGIN.as_str()), header("sec-fetch-site")) {
            // A form of the page's own has the origin `null` if the page sends no referrer.
            (Some("null") | None, Some("same-origin" | "none")) => true,
            (Some(sender), _) => is_own(sender),
            (None, Some(_)) => reads && header("sec-fetch-dest") == Some("document"),
            // Without TLS a browser says no more than this, except to `localhost`.
            (None, None) => {
                let wants_page = reads && header("upgrade-insecure-requests").is_some();
                wants_page || header(REFERER.as_str()).is_none_or(is_own)
            }
        };
        if allowed {
            Ok(())
        } else {
            Err(Error::PermissionDenied("a page of another origin cannot use this login".into()))
        }
    }
}
