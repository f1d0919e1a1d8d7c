//! Fetches an OpenID Connect provider's signing keys, and verifies the provider's tokens with them.

mod sign_in_client;
mod sign_in_settings;

use std::{
    net::IpAddr,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use jsonwebtoken::{
    AlgorithmFamily, DecodingKey, Header, Validation,
    errors::ErrorKind,
    jwk::{Jwk, PublicKeyUse},
};
use parking_lot::Mutex;
use reqwest::{Certificate, Url};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

pub use self::sign_in_client::{FlowOutcome, SignInClient, SignInFlow};
use self::sign_in_settings::SignInSettings;
use crate::domain::{
    Error, Result,
    base::{
        error::{AtField, require},
        time, yaml,
    },
    quoted,
    spec::check_dns_label,
    tenancy::external_identity::{CLOCK_SKEW_LEEWAY, ClaimNames, ExternalIdentity, timestamp_claim},
};

/// The shortest time between two fetches of the keys. Anyone can cause a fetch, by sending a token that names an
/// unknown key.
const MIN_KEY_FETCH_INTERVAL: Duration = Duration::from_secs(2);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_DOCUMENT_BYTES: usize = 1 << 20;
const UNKNOWN_SIGNER_MESSAGE: &str = "none of its issuer's keys has signed that token";

/// One entry of `identity.oidc` in the configuration.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OidcSettings {
    name: String,
    issuer: String,
    audience: String,
    user_claim: String,
    groups_claim: String,
    #[serde(deserialize_with = "yaml::some_path")]
    ca_file: Option<PathBuf>,
    /// How long fetched keys are cached, and so how long a key can work after the provider has withdrawn it.
    #[serde(deserialize_with = "yaml::duration")]
    key_lifetime: Duration,
    /// Set if people can sign in with this provider, and not only present its tokens.
    #[serde(deserialize_with = "SignInSettings::deserialize_present")]
    sign_in: Option<SignInSettings>,
}

impl Default for OidcSettings {
    fn default() -> Self {
        Self {
            name: String::new(),
            issuer: String::new(),
            audience: String::new(),
            user_claim: "sub".into(),
            groups_claim: "groups".into(),
            ca_file: None,
            key_lifetime: Duration::from_secs(600),
            sign_in: None,
        }
    }
}

/// Parses a URL that uses HTTPS or stays on this machine. Whoever could replace the keys in transit could log in as any
/// user.
fn parse_secure_url(text: &str) -> Result<Url, String> {
    let is_loopback = |host: &str| {
        host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    };
    let is_secure =
        |url: &Url| url.scheme() == "https" || (url.scheme() == "http" && url.host_str().is_some_and(is_loopback));
    text.parse().ok().filter(is_secure).ok_or_else(|| format!("{} is not an https URL", quoted(text)))
}

impl OidcSettings {
    /// The paths in the settings, which are relative to the configuration file.
    pub fn file_paths_mut(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        self.ca_file.iter_mut().chain(self.sign_in.iter_mut().flat_map(|sign_in| &mut sign_in.client_secret_file))
    }

    fn client_id(&self) -> &str {
        self.sign_in.as_ref().and_then(|sign_in| sign_in.client_id.as_deref()).unwrap_or(&self.audience)
    }

    /// Checks the settings, and that no provider in `earlier` has the same name or issuer.
    pub fn validate(&self, earlier: &[Self]) -> Result<()> {
        check_dns_label(&self.name).at_field("name")?;
        parse_secure_url(&self.issuer).at_field("issuer")?;
        require(!self.audience.is_empty(), || "give the client id that tokens are issued for".into())
            .at_field("audience")?;

        self.sign_in.iter().try_for_each(SignInSettings::validate).map_err(|error| error.under_field("sign_in"))?;

        let duplicate = || "is already used by an earlier provider".into();
        require(earlier.iter().all(|other| other.name != self.name), duplicate).at_field("name")?;
        require(earlier.iter().all(|other| other.issuer != self.issuer), duplicate).at_field("issuer")
    }
}

/// The parts of a provider's discovery document that the server uses. A provider that only issues tokens to programs
/// may name no endpoint but `jwks_uri`.
#[derive(Deserialize)]
struct DiscoveryDocument {
    issuer: String,
    jwks_uri: String,
    #[serde(default)]
    authorization_endpoint: String,
    #[serde(default)]
    token_endpoint: String,
    device_authorization_endpoint: Option<String>,
}

/// A provider's signing keys, and the outcome of the last attempt to fetch them.
#[derive(Default)]
struct SigningKeyCache {
    /// The keys with their ids. They are kept when a later fetch fails.
    signing_keys: Vec<(Option<String>, DecodingKey)>,
    /// The document that pointed to the keys.
    discovery: Option<Arc<DiscoveryDocument>>,
    /// When the last fetch ended, whether or not it succeeded.
    last_fetch_at: Option<Instant>,
    last_fetch_error: Option<Error>,
}

impl SigningKeyCache {
    fn is_older_than(&self, age: Duration) -> bool {
        self.last_fetch_at.is_none_or(|fetched_at| fetched_at.elapsed() >= age)
    }
}

/// A trusted provider and its cached signing keys.
pub struct OidcProvider {
    settings: OidcSettings,
    http_client: reqwest::Client,
    key_cache: Mutex<Arc<SigningKeyCache>>,
    /// Held during a fetch, so that only one fetch runs at a time.
    fetch_lock: Arc<tokio::sync::Mutex<()>>,
}

impl OidcProvider {
    pub fn new(settings: OidcSettings) -> Result<Self> {
        crate::tls_provider::install_default();

        let mut builder =
            reqwest::Client::builder().timeout(FETCH_TIMEOUT).https_only(settings.issuer.starts_with("https"));
        if let Some(file) = &settings.ca_file {
            let pem = crate::text_file::read(file).at_field("ca_file")?;
            let roots = Certificate::from_pem_bundle(pem.as_bytes()).ok().filter(|roots| !roots.is_empty());
            let roots = roots.ok_or_else(|| format!("{} holds no certificate", file.display())).at_field("ca_file")?;
            builder = builder.tls_certs_only(roots);
        }
        let http_client = builder.build().map_err(|error| format_error_chain(&error)).at_field("issuer")?;
        Ok(Self { settings, http_client, key_cache: Mutex::default(), fetch_lock: Default::default() })
    }

    pub fn name(&self) -> &String {
        &self.settings.name
    }

    pub fn issuer(&self) -> &str {
        &self.settings.issuer
    }

    /// Verifies a token and returns its identity.
    pub async fn verify(self: &Arc<Self>, token: &str) -> Result<ExternalIdentity> {
        self.identity_from_claims(&self.verify_claims(token).await?)
    }

    /// Verifies a token and returns its claims. The keys are fetched again if they are old, or if none of them signed
    /// the token.
    async fn verify_claims(self: &Arc<Self>, token: &str) -> Result<Value> {
        let header = jsonwebtoken::decode_header(token).map_err(|_| Error::Unauthenticated(UNKNOWN_SIGNER_MESSAGE))?;

        let keys = self.current_keys().await?;
        if let Some(claims) = self.decode_verified_claims(token, &header, &keys) {
            return claims;
        }
        let keys = self.refresh_keys().await?;
        let failure = keys.last_fetch_error.clone().unwrap_or(Error::Unauthenticated(UNKNOWN_SIGNER_MESSAGE));
        self.decode_verified_claims(token, &header, &keys).ok_or(failure)?
    }

    fn identity_from_claims(&self, claims: &Value) -> Result<ExternalIdentity> {
        let OidcSettings { name, user_claim, groups_claim, .. } = &self.settings;
        let expiry = timestamp_claim(claims, "exp").map(|expiry| time::saturating_add(expiry, CLOCK_SKEW_LEEWAY));
        let claim_names = ClaimNames { user: user_claim, groups: groups_claim };
        Ok(ExternalIdentity::from_oidc_claims(name, claims, claim_names)?.with_expiry(expiry))
    }

    /// Returns the cached keys, after fetching them again if they are old. While one call fetches the keys, other calls
    /// use the cached keys and do not wait.
    async fn current_keys(self: &Arc<Self>) -> Result<Arc<SigningKeyCache>> {
        let keys = self.key_cache.lock().clone();
        let is_due = keys.is_older_than(self.settings.key_lifetime) && self.fetch_lock.try_lock().is_ok();
        if is_due || keys.discovery.is_none() { self.refresh_keys().await } else { Ok(keys) }
    }

    async fn discovery_document(self: &Arc<Self>) -> Result<Arc<DiscoveryDocument>> {
        let keys = self.current_keys().await?;
        let failure = || keys.last_fetch_error.clone().unwrap_or_else(|| Error::internal("no discovery document"));
        keys.discovery.clone().ok_or_else(failure)
    }

    /// Checks a token's signature and claims. Returns `None` if none of `keys` signed the token.
    fn decode_verified_claims(&self, token: &str, header: &Header, keys: &SigningKeyCache) -> Option<Result<Value>> {
        let mut validation = Validation::new(header.alg);
        validation.leeway = CLOCK_SKEW_LEEWAY.as_secs();
        validation.validate_nbf = true;
        validation.set_issuer(&[&self.settings.issuer]);
        validation.set_audience(&[self.settings.audience.as_str(), self.settings.client_id()]);
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);

        let candidate_keys = keys.signing_keys.iter().filter(|(id, _)| header.kid.is_none() || *id == header.kid);
        candidate_keys.filter(|(_, key)| key.family() == header.alg.family()).find_map(|(_, key)| {
            let why = match jsonwebtoken::decode(token, key, &validation).map_err(|error| error.into_kind()) {
                Ok(token) => return Some(Ok(token.claims)),
                Err(ErrorKind::ExpiredSignature) => "that token has expired; get a new one",
                Err(ErrorKind::ImmatureSignature) => "that token is not valid yet",
                Err(ErrorKind::InvalidAudience) => {
                    "that token is for another audience than this server's, in identity.oidc"
                }
                Err(ErrorKind::MissingRequiredClaim(_) | ErrorKind::InvalidClaimFormat(_)) => {
                    "that token lacks a usable expiry or audience"
                }
                Err(_) => return None,
            };
            Some(Err(Error::Unauthenticated(why)))
        })
    }

    /// Refreshes the keys in a separate Tokio task, so that a failure is recorded even if the caller's deadline comes
    /// before the fetch times out.
    async fn refresh_keys(self: &Arc<Self>) -> Result<Arc<SigningKeyCache>> {
        let fetch_guard = self.fetch_lock.clone().lock_owned().await;
        tokio::spawn(self.clone().refresh_keys_under_lock(fetch_guard)).await.map_err(Error::internal)
    }

    /// Fetches and caches the keys, unless the last fetch ended less than `MIN_KEY_FETCH_INTERVAL` ago.
    async fn refresh_keys_under_lock(
        self: Arc<Self>,
        _fetch_guard: tokio::sync::OwnedMutexGuard<()>,
    ) -> Arc<SigningKeyCache> {
        let cached = self.key_cache.lock().clone();
        if !cached.is_older_than(MIN_KEY_FETCH_INTERVAL) {
            return cached;
        }

        let keys = Arc::new(self.fetch_signing_keys().await.unwrap_or_else(|why| {
            tracing::warn!(issuer = self.issuer(), why, "cannot fetch an identity provider's keys");
            SigningKeyCache {
                signing_keys: cached.signing_keys.clone(),
                discovery: cached.discovery.clone(),
                last_fetch_at: Some(Instant::now()),
                last_fetch_error: Some(Error::IssuerUnavailable(why)),
            }
        }));
        *self.key_cache.lock() = keys.clone();
        keys
    }

    /// Fetches the provider's discovery document, and the keys that the document points to.
    async fn fetch_signing_keys(&self) -> Result<SigningKeyCache, String> {
        #[derive(Deserialize)]
        struct JsonWebKeySet {
            keys: Vec<Value>,
        }

        let discovery_url = format!("{}/.well-known/openid-configuration", self.issuer().trim_end_matches('/'));
        let discovery: DiscoveryDocument = self.get_json(&discovery_url).await?;
        require(discovery.issuer == self.issuer(), || {
            format!("the provider calls itself {:?}; use that as `issuer`", discovery.issuer)
        })?;

        let keys = self.get_json::<JsonWebKeySet>(&discovery.jwks_uri).await?.keys.into_iter();
        let keys = keys.filter_map(|key| serde_json::from_value::<Jwk>(key).ok());
        let signing = keys.filter(|key| key.common.public_key_use != Some(PublicKeyUse::Encryption));
        let usable = signing.filter_map(|key| Some((key.common.key_id.clone(), DecodingKey::from_jwk(&key).ok()?)));
        // An HMAC key is a shared secret. Once it is published, anyone can sign with it.
        let signing_keys = usable.filter(|(_, key)| key.family() != AlgorithmFamily::Hmac).collect();
        Ok(SigningKeyCache {
            signing_keys,
            discovery: Some(discovery.into()),
            last_fetch_at: Some(Instant::now()),
            last_fetch_error: None,
        })
    }

    async fn get_json<T: DeserializeOwned>(&self, url: &str) -> Result<T, String> {
        let response = self.http_client.get(parse_secure_url(url)?).send().await;
        let response =
            response.and_then(reqwest::Response::error_for_status).map_err(|error| format_error_chain(&error))?;
        serde_json::from_slice(&read_limited_body(response).await?).map_err(|error| format!("{url}: {error}"))
    }
}

/// Reads the body of a provider's reply, up to `MAX_DOCUMENT_BYTES`.
async fn read_limited_body(mut response: reqwest::Response) -> Result<Vec<u8>, String> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|error| format_error_chain(&error))? {
        body.extend(chunk);
        require(body.len() <= MAX_DOCUMENT_BYTES, || format!("{} is larger than the limit of 1Mi", response.url()))?;
    }
    Ok(body)
}

/// Joins the messages of an error and of all its causes.
fn format_error_chain(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    Vec::from_iter(chain.map(ToString::to_string)).join(": ")
}
