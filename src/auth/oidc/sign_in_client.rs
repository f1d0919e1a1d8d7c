//! Acts as the client of an OpenID Connect provider: runs the authorization code flow and the device flow, and uses
//! refresh tokens.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use jiff::Timestamp;
use openidconnect::{
    AsyncHttpClient, AuthUrl, AuthorizationCode, ClientId, ClientSecret, CsrfToken, DeviceAuthorizationUrl,
    EndpointNotSet, EndpointSet, ErrorResponse, HttpRequest, HttpResponse, IssuerUrl, JsonWebKeySet, Nonce,
    OAuth2TokenResponse, PkceCodeChallenge, PkceCodeVerifier, RedirectUrl, RefreshToken, RequestTokenError, Scope,
    TokenResponse, TokenUrl,
    core::{CoreAuthenticationFlow, CoreClient, CoreDeviceAuthorizationResponse, CoreTokenResponse},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{OidcProvider, format_error_chain, parse_secure_url, read_limited_body, sign_in_settings::SignInSettings};
use crate::{
    domain::{
        Error, Result,
        base::{error::AtField, time},
        excerpt,
        tenancy::{edit::ProviderGrant, external_identity::timestamp_claim},
    },
    proto::{SignInProvider, StartSignInResponse},
};

/// How long a renewal is trusted if the provider gives neither an ID token nor a lifetime.
const FALLBACK_GRANT_LIFETIME: Duration = Duration::from_secs(300);

/// The errors with which a provider says that a user must sign in again, or may no longer sign in.
const USER_REFUSALS: [&str; 5] =
    ["invalid_grant", "access_denied", "login_required", "interaction_required", "consent_required"];

/// The library's client, with an authorization endpoint and a token endpoint.
type LibraryClient =
    CoreClient<EndpointSet, EndpointNotSet, EndpointNotSet, EndpointNotSet, EndpointSet, EndpointNotSet>;

/// What a client keeps between StartSignIn and FinishSignIn. The value is not signed, because changing it can only
/// make that client's own sign-in fail.
#[derive(Serialize, Deserialize)]
pub struct SignInFlow {
    pub provider: String,
    secrets: FlowSecrets,
}

#[derive(Serialize, Deserialize)]
enum FlowSecrets {
    AuthorizationCode { redirect_uri: RedirectUrl, pkce_verifier: PkceCodeVerifier, nonce: String },
    Device(Box<CoreDeviceAuthorizationResponse>),
}

/// The provider's answer to an attempt to finish a flow.
pub enum FlowOutcome {
    Granted {
        grant: Box<ProviderGrant>,
        notices: Vec<String>,
    },
    /// The person has not finished the device flow. The client asks again after this delay.
    Pending(Duration),
}

/// Sends the library's requests with the provider's HTTP client.
struct HttpAdapter(reqwest::Client);

impl<'a> AsyncHttpClient<'a> for HttpAdapter {
    type Error = std::io::Error;
    type Future = BoxFuture<'a, std::io::Result<HttpResponse>>;

    fn call(&'a self, request: HttpRequest) -> Self::Future {
        Box::pin(async move { self.send(request).await.map_err(std::io::Error::other) })
    }
}

impl HttpAdapter {
    async fn send(&self, request: HttpRequest) -> Result<HttpResponse, String> {
        let request = request.try_into().map_err(|error| format_error_chain(&error))?;
        let reply = self.0.execute(request).await.map_err(|error| format_error_chain(&error))?;
        // The library would take the body of such a reply for a refusal, which ends a session.
        if reply.status().is_server_error() || reply.status() == http::StatusCode::TOO_MANY_REQUESTS {
            return Err(format!("{} answered with HTTP {}", reply.url(), reply.status()));
        }

        let mut response = HttpResponse::default();
        *response.status_mut() = reply.status();
        *response.headers_mut() = reply.headers().clone();
        *response.body_mut() = read_limited_body(reply).await?;
        Ok(response)
    }
}

/// Converts the failure of a request to the provider. Only an answer from the provider is a refusal.
fn convert_request_error<T: ErrorResponse>(error: RequestTokenError<std::io::Error, T>) -> Error {
    match error {
        RequestTokenError::ServerResponse(answer) => {
            let why = excerpt(&answer.to_string(), 400).to_string();
            if !USER_REFUSALS.iter().chain(&["expired_token"]).any(|refusal| why.starts_with(refusal)) {
                tracing::warn!(why, "an identity provider refused this server's client");
                let advice = "Ask an admin to check the client's id, its secret and its grant types";
                return Error::refused(format!("the identity provider refused this server: {why}. {advice}"));
            }
            Error::refused(format!("the identity provider refused: {why}"))
        }
        error => {
            let why = format_error_chain(&error);
            tracing::warn!(why, "cannot reach an identity provider");
            Error::IssuerUnavailable(why)
        }
    }
}

/// Signs people in at one provider.
pub struct SignInClient {
    provider: Arc<OidcProvider>,
    settings: SignInSettings,
    client_secret: Option<ClientSecret>,
    http: HttpAdapter,
}

impl SignInClient {
    /// Returns the client for `provider`, or `None` if the provider's settings have no `sign_in`.
    pub fn new(provider: &Arc<OidcProvider>) -> Result<Option<Self>> {
        let Some(settings) = provider.settings.sign_in.clone() else { return Ok(None) };
        let secret = settings.client_secret_file.as_deref().map(crate::text_file::read).transpose();
        let client_secret = secret.at_field("sign_in.client_secret_file")?;
        Ok(Some(Self {
            provider: provider.clone(),
            settings,
            client_secret: client_secret.map(|text| ClientSecret::new(text.trim().to_owned())),
            http: HttpAdapter(provider.http_client.clone()),
        }))
    }

    pub fn name(&self) -> &str {
        self.provider.name()
    }

    pub fn describe(&self) -> SignInProvider {
        SignInProvider { name: self.name().into(), loopback_redirect_uri: self.settings.loopback_redirect_uri.clone() }
    }

    async fn library_client(&self) -> Result<LibraryClient> {
        let discovery = self.provider.discovery_document().await?;
        let secure_url = |text: &str| parse_secure_url(text).map_err(Error::IssuerUnavailable);
        let client_id = ClientId::new(self.provider.settings.client_id().into());
        let issuer = IssuerUrl::from_url(secure_url(self.provider.issuer())?);

        // The library gets no keys, because `OidcProvider` verifies ID tokens with the keys that it has cached.
        let client = CoreClient::new(client_id, issuer, JsonWebKeySet::default())
            .set_auth_uri(AuthUrl::from_url(secure_url(&discovery.authorization_endpoint)?))
            .set_token_uri(TokenUrl::from_url(secure_url(&discovery.token_endpoint)?));
        Ok(match self.client_secret.clone() {
            Some(secret) => client.set_client_secret(secret),
            None => client,
        })
    }

    fn scopes(&self) -> Vec<Scope> {
        self.settings.scopes.iter().filter(|scope| *scope != "openid").cloned().map(Scope::new).collect()
    }

    fn encode_flow(&self, secrets: FlowSecrets) -> String {
        serde_json::json!(SignInFlow { provider: self.name().into(), secrets }).to_string()
    }

    pub async fn start_authorization_code_flow(&self, redirect_uri: String) -> Result<StartSignInResponse> {
        let redirect_uri =
            RedirectUrl::new(redirect_uri).map_err(|error| error.to_string()).at_field("redirect_uri")?;
        let client = self.library_client().await?.set_redirect_uri(redirect_uri.clone());
        let (pkce_challenge, pkce_verifier) = PkceCodeChallenge::new_random_sha256();

        let mut request = client
            .authorize_url(CoreAuthenticationFlow::AuthorizationCode, CsrfToken::new_random, Nonce::new_random)
            .add_scopes(self.scopes())
            .set_pkce_challenge(pkce_challenge);
        for (name, value) in &self.settings.parameters {
            request = request.add_extra_param(name, value);
        }
        let (url, state, nonce) = request.url();

        let nonce = nonce.secret().clone();
        Ok(StartSignInResponse {
            url: url.into(),
            flow: self.encode_flow(FlowSecrets::AuthorizationCode { redirect_uri, pkce_verifier, nonce }),
            state: state.into_secret(),
            ..StartSignInResponse::default()
        })
    }

    pub async fn start_device_flow(&self) -> Result<StartSignInResponse> {
        let discovery = self.provider.discovery_document().await?;
        let endpoint = discovery.device_authorization_endpoint.as_deref().ok_or_else(|| {
            Error::refused("the identity provider has no device flow; sign in with `yard login --browser`")
        })?;
        let endpoint = DeviceAuthorizationUrl::from_url(parse_secure_url(endpoint).map_err(Error::IssuerUnavailable)?);
        let client = self.library_client().await?.set_device_authorization_url(endpoint);
        let request = client.exchange_device_code().add_scopes(self.scopes());
        let details: CoreDeviceAuthorizationResponse =
            request.request_async(&self.http).await.map_err(convert_request_error)?;

        let url_with_code = details.verification_uri_complete().map(|url| url.secret().clone());
        Ok(StartSignInResponse {
            url: url_with_code.unwrap_or_else(|| details.verification_uri().to_string()),
            user_code: details.user_code().secret().clone(),
            poll_interval: details.interval().try_into().ok(),
            flow: self.encode_flow(FlowSecrets::Device(details.into())),
            state: String::new(),
        })
    }

    /// Asks the provider for the tokens of a flow. `code` is the authorization code, which the device flow lacks.
    pub async fn finish_flow(&self, flow: SignInFlow, code: String) -> Result<FlowOutcome> {
        let client = self.library_client().await?;
        let (reply, expected_nonce) = match flow.secrets {
            FlowSecrets::AuthorizationCode { redirect_uri, pkce_verifier, nonce } => {
                let client = client.set_redirect_uri(redirect_uri);
                let request = client.exchange_code(AuthorizationCode::new(code)).set_pkce_verifier(pkce_verifier);
                (request.request_async(&self.http).await.map_err(convert_request_error)?, Some(nonce))
            }
            FlowSecrets::Device(details) => {
                // The library polls until the person has finished. When the library asks to sleep, this call returns
                // `Pending` instead, so that the client does the polling.
                let (delay_sender, mut delays) = tokio::sync::mpsc::unbounded_channel();
                let report_delay = move |delay| {
                    let _ = delay_sender.send(delay);
                    std::future::pending::<()>()
                };
                let request = client.exchange_device_access_token(&details);
                tokio::select! {
                    reply = request.request_async(&self.http, report_delay, None) => {
                        (reply.map_err(convert_request_error)?, None)
                    }
                    Some(delay) = delays.recv() => return Ok(FlowOutcome::Pending(delay)),
                }
            }
        };

        let claims = self.verify_id_token(&reply).await?;
        let claims = claims.ok_or_else(|| Error::refused("the identity provider gave no ID token"))?;
        if expected_nonce.is_some_and(|nonce| claims["nonce"] != nonce) {
            return Err(Error::refused("the ID token belongs to another sign-in; start again"));
        }
        let grant = self.build_grant(&reply, Some(&claims))?;
        Ok(FlowOutcome::Granted { notices: self.notices_for(&grant, &claims), grant: grant.into() })
    }

    /// Uses a refresh token. The error is a refusal only if the session must end.
    pub async fn refresh(&self, refresh_token: String) -> Result<ProviderGrant> {
        let client = self.library_client().await?;
        let refresh_token = RefreshToken::new(refresh_token);
        let reply = match client.exchange_refresh_token(&refresh_token).request_async(&self.http).await {
            // Any other error, such as a wrong client secret, says nothing about the user, and an admin can put it
            // right.
            Err(RequestTokenError::ServerResponse(answer)) if !USER_REFUSALS.contains(&answer.error().as_ref()) => {
                return Err(Error::IssuerUnavailable(answer.to_string()));
            }
            outcome => outcome.map_err(convert_request_error)?,
        };

        // The old refresh token may be spent, so the new one must be kept even if the provider's keys cannot be
        // fetched. The reply itself came from the provider, and so counts as a renewal without an ID token.
        let claims = self.verify_id_token(&reply).await.unwrap_or_else(|error| {
            tracing::warn!(%error, provider = self.name(), "ignoring the ID token of a renewal");
            None
        });
        self.build_grant(&reply, claims.as_ref())
    }

    /// Returns the verified claims of the reply's ID token, if the reply has one.
    async fn verify_id_token(&self, reply: &CoreTokenResponse) -> Result<Option<Value>> {
        let Some(id_token) = reply.id_token().map(ToString::to_string) else { return Ok(None) };
        self.provider.verify_claims(&id_token).await.map(Some)
    }

    fn build_grant(&self, reply: &CoreTokenResponse, claims: Option<&Value>) -> Result<ProviderGrant> {
        let access_token_expiry =
            time::saturating_add(Timestamp::now(), reply.expires_in().unwrap_or(FALLBACK_GRANT_LIFETIME));
        Ok(ProviderGrant {
            provider: self.name().into(),
            identity: claims.map(|claims| self.provider.identity_from_claims(claims)).transpose()?,
            expiry: claims.and_then(|claims| timestamp_claim(claims, "exp")).unwrap_or(access_token_expiry),
            refresh_token: reply.refresh_token().map(|token| token.secret().clone()),
        })
    }

    /// Returns what the person should know about a new session.
    fn notices_for(&self, grant: &ProviderGrant, claims: &Value) -> Vec<String> {
        let mut notices = Vec::new();
        if grant.refresh_token.is_none() {
            tracing::warn!(provider = self.name(), "a sign-in gave no refresh token; check `scopes` and `parameters`");
            let lifetime = Duration::from_secs(time::duration_until(grant.expiry, Timestamp::now()).as_secs() + 1);
            notices.push(format!(
                "The identity provider gave no refresh token, so this session ends in {}. Ask an admin to check the \
                 `scopes` and `parameters` under `sign_in` in the server's configuration.",
                time::format_duration(lifetime)
            ));
        }
        // For a user in more than 200 groups, Microsoft Entra ID sends one of these claims instead of the groups.
        if claims["_claim_names"].get(&self.provider.settings.groups_claim).is_some() || claims["hasgroups"] == true {
            notices.push(
                "You have too many groups for the identity provider to list, so your groups give you no access. Ask an \
                 admin to have the provider list only the groups that are assigned to Marshalyard."
                    .into(),
            );
        }
        notices
    }
}
