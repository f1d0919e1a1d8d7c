//! Starts sessions, which are the tokens that people get by signing in, and authenticates browsers by their sessions.
//!
//! An ID token from an OpenID Connect provider may last only a minute, and a stream or an SSH connection cannot change
//! its credentials while it is open. So clients never hold the provider's tokens. They get a token from this server,
//! and the server keeps the refresh token, with which the leader renews the session in time (`renewal.rs`). Every
//! client, and every open stream, then goes on working without doing anything.

mod cookie;
mod renewal;

use http::{HeaderMap, header::ORIGIN};
use jiff::Timestamp;

use self::cookie::SessionCookie;
use super::{
    AccessControl, new_token,
    oidc::{FlowOutcome, SignInFlow},
    token_id,
};
use crate::{
    domain::{
        Error, Result,
        base::error::AtField,
        tenancy::{access::Caller, edit::NewSession},
    },
    proto::{FinishSignInRequest, FinishSignInResponse, SessionKind, StartSignInRequest, StartSignInResponse},
};

/// The reply of FinishSignIn, and the `Set-Cookie` header that goes with it if the session is a browser's.
pub struct FinishedSignIn {
    pub reply: FinishSignInResponse,
    pub set_cookie: Option<String>,
}

impl AccessControl {
    pub async fn start_sign_in(&self, request: StartSignInRequest) -> Result<StartSignInResponse> {
        let client = self.identity_sources.sign_in_client(&request.provider)?;
        if request.redirect_uri.is_empty() {
            client.start_device_flow().await
        } else {
            client.start_authorization_code_flow(request.redirect_uri).await
        }
    }

    /// Implements FinishSignIn. `headers` are the request's headers, which say what page is calling.
    pub async fn finish_sign_in(
        &self,
        request: FinishSignInRequest,
        headers: &HeaderMap,
        address: Option<std::net::IpAddr>,
    ) -> Result<FinishedSignIn> {
        let FinishSignInRequest { flow, code, link_secret, page_key, replace_other_user } = request;
        // The page's origin has the right scheme even if a proxy has terminated TLS.
        let is_https = headers.get(ORIGIN).is_some_and(|origin| origin.as_bytes().starts_with(b"https:"));
        let is_browser = !page_key.is_empty() || !link_secret.is_empty();
        let cookie = is_browser.then(|| SessionCookie::generate(&page_key)).transpose()?;
        let secret = if is_browser { String::new() } else { new_token()? };
        let lifetime = self.identity_sources.sign_in_lifetime;
        let session = match &cookie {
            Some(cookie) => NewSession { id: cookie.token_id.clone(), kind: SessionKind::Browser, lifetime, address },
            None => NewSession { id: token_id(&secret), kind: SessionKind::Program, lifetime, address },
        };

        let mut reply = FinishSignInResponse::default();
        let token = if link_secret.is_empty() {
            let flow = serde_json::from_str::<SignInFlow>(&flow).map_err(|_| "is not from StartSignIn".to_owned());
            let flow = flow.at_field("flow")?;
            match self.identity_sources.sign_in_client(&flow.provider)?.finish_flow(flow, code).await? {
                FlowOutcome::Pending(delay) => {
                    reply.poll_interval = delay.try_into().ok();
                    return Ok(FinishedSignIn { reply, set_cookie: None });
                }
                FlowOutcome::Granted { grant, notices } => {
                    reply.notices = notices;
                    let grant = grant.with_session_lifetime(self.identity_sources.session_lifetime);
                    self.store.start_provider_session(grant, session).await?
                }
            }
        } else {
            let link_id = token_id(&link_secret);
            if !replace_other_user && let Ok(current) = self.authenticate_browser(&page_key, headers).await {
                let link = current.directory().find_sign_in_link(&link_id, Timestamp::now())?;
                if link.user != current.user() {
                    return Err(Error::refused(format!(
                        "this browser is signed in as {}, and the link is for {}",
                        current.user(),
                        link.user
                    )));
                }
            }
            self.store.redeem_sign_in_link(link_id, session).await?
        };

        Ok(FinishedSignIn {
            reply: FinishSignInResponse { token: Some(token), secret, ..reply },
            set_cookie: cookie.map(|cookie| cookie.into_header(lifetime, is_https)).transpose()?,
        })
    }

    /// Authenticates a request from the dashboard, by its page key and its cookie.
    pub(super) async fn authenticate_browser(&self, page_key: &str, headers: &HeaderMap) -> Result<Caller> {
        let directory = self.store.directory_for_call().await?;
        let id = cookie::candidate_token_ids(headers, page_key).into_iter().find(|id| directory.has_token(id));
        let id = id.ok_or(Error::Unauthenticated("this browser has no session; sign in"))?;
        Caller::from_token(directory, &id, Timestamp::now())
    }
}
