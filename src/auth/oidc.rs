//! One OpenID Connect provider: finding its keys, and checking its tokens with them.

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

use crate::domain::{
    Error, Result,
    base::{
        error::{AtField, require},
        time, yaml,
    },
    quoted,
    spec::check_dns_label,
    tenancy::external_identity::{ClaimNames, ExternalIdentity, timestamp_claim},
};

/// For clocks that differ.
const CLOCK_SKEW_LEEWAY: Duration = Duration::from_secs(30);
/// Between two fetches, since anyone can send a token that names an unknown key.
const MIN_KEY_FETCH_INTERVAL: Duration = Duration::from_secs(2);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_DOCUMENT_BYTES: usize = 1 << 20;
const UNKNOWN_SIGNER_MESSAGE: &str = "none of its issuer's keys has signed that token";

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OidcSettings {
    name: String,
    issuer: String,
    audience: String,
    user_claim: String,
    groups_claim: String,
    #[serde(deserialize_with = "yaml::some_path")]
    pub ca_file: Option<PathBuf>,
    /// So long can a key work after the provider has withdrawn it.
    #[serde(deserialize_with = "yaml::duration")]
    key_lifetime: Duration,
}

impl Default for OidcSettings {
    fn default() -> Self {
        let (name, issuer, audience, ca_file) = Default::default();
        let (user_claim, groups_claim, key_lifetime) = ("sub".into(), "groups".into(), Duration::from_secs(600));
        Self { name, issuer, audience, user_claim, groups_claim, ca_file, key_lifetime }
    }
}

/// Keys that anyone on the way could replace would let anyone in.
fn parse_secure_url(text: &str) -> Result<Url, String> {
    let is_here = |host: &str| {
        host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    };
    let is_safe =
        |url: &Url| url.scheme() == "https" || (url.scheme() == "http" && url.host_str().is_some_and(is_here));
    text.parse().ok().filter(is_safe).ok_or_else(|| format!("{} is not an https URL", quoted(text)))
}

impl OidcSettings {
    pub fn validate(&self, earlier: &[Self]) -> Result<()> {
        check_dns_label(&self.name).at_field("name")?;
        parse_secure_url(&self.issuer).at_field("issuer")?;
        require(!self.audience.is_empty(), || "give the client id that tokens are issued for".into())
            .at_field("audience")?;
        let twice = || "is that of an earlier provider".into();
        require(earlier.iter().all(|other| other.name != self.name), twice).at_field("name")?;
        require(earlier.iter().all(|other| other.issuer != self.issuer), twice).at_field("issuer")
    }
}

#[derive(Default)]
struct SigningKeyCache {
    /// With their ids. They stay when a later fetch fails.
    signing_keys: Vec<(Option<String>, DecodingKey)>,
    last_fetch_at: Option<Instant>,
    last_fetch_error: Option<Error>,
}

impl SigningKeyCache {
    fn is_older_than(&self, age: Duration) -> bool {
        self.last_fetch_at.is_none_or(|tried| tried.elapsed() >= age)
    }
}

pub struct OidcProvider {
    settings: OidcSettings,
    http_client: reqwest::Client,
    key_cache: Mutex<Arc<SigningKeyCache>>,
    fetch_lock: Arc<tokio::sync::Mutex<()>>,
}

impl OidcProvider {
    pub fn new(settings: OidcSettings) -> Result<Self> {
        let _ = super::crypto_provider().install_default();
        let mut http =
            reqwest::Client::builder().timeout(FETCH_TIMEOUT).https_only(settings.issuer.starts_with("https"));
        if let Some(file) = &settings.ca_file {
            let pem = crate::text_file::read(file).at_field("ca_file")?;
            let roots = Certificate::from_pem_bundle(pem.as_bytes()).ok().filter(|roots| !roots.is_empty());
            http = http.tls_certs_only(
                roots.ok_or_else(|| format!("{} holds no certificate", file.display())).at_field("ca_file")?,
            );
        }
        let http = http.build().map_err(|error| format_error_chain(&error)).at_field("issuer")?;
        Ok(Self { settings, http_client: http, key_cache: Mutex::default(), fetch_lock: Default::default() })
    }

    pub fn name(&self) -> &String {
        &self.settings.name
    }

    pub fn issuer(&self) -> &str {
        &self.settings.issuer
    }

    pub async fn verify(self: &Arc<Self>, token: &str) -> Result<ExternalIdentity> {
        let OidcSettings { name, user_claim, groups_claim, key_lifetime, .. } = &self.settings;
        let header = jsonwebtoken::decode_header(token).map_err(|_| Error::Unauthenticated(UNKNOWN_SIGNER_MESSAGE))?;
        let mut keys = self.key_cache.lock().clone();
        // While one call renews keys that still work, the others need not wait for it.
        if keys.is_older_than(*key_lifetime) && (keys.signing_keys.is_empty() || self.fetch_lock.try_lock().is_ok()) {
            keys = self.refresh_keys().await?;
        }
        let claims = match self.decode_verified_claims(token, &header, &keys) {
            Some(claims) => claims?,
            None => {
                let keys = self.refresh_keys().await?;
                let unknown = keys.last_fetch_error.clone().unwrap_or(Error::Unauthenticated(UNKNOWN_SIGNER_MESSAGE));
                self.decode_verified_claims(token, &header, &keys).ok_or(unknown)??
            }
        };
        let expiry = timestamp_claim(&claims, "exp").map(|end| time::saturating_add(end, CLOCK_SKEW_LEEWAY));
        Ok(ExternalIdentity::from_oidc_claims(name, &claims, ClaimNames { user: user_claim, groups: groups_claim })?
            .with_expiry(expiry))
    }

    /// `None` if none of `keys` has signed it.
    fn decode_verified_claims(&self, token: &str, header: &Header, keys: &SigningKeyCache) -> Option<Result<Value>> {
        let mut rules = Validation::new(header.alg);
        (rules.leeway, rules.validate_nbf) = (CLOCK_SKEW_LEEWAY.as_secs(), true);
        rules.set_issuer(&[&self.settings.issuer]);
        rules.set_audience(&[&self.settings.audience]);
        rules.set_required_spec_claims(&["exp", "iss", "aud"]);
        let named = keys.signing_keys.iter().filter(|(id, _)| header.kid.is_none() || *id == header.kid);
        named.filter(|(_, key)| key.family() == header.alg.family()).find_map(|(_, key)| {
            let why = match jsonwebtoken::decode(token, key, &rules).map_err(|error| error.into_kind()) {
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

    /// Apart from the caller, whose deadline may come before the provider's silence has been noted.
    async fn refresh_keys(self: &Arc<Self>) -> Result<Arc<SigningKeyCache>> {
        tokio::spawn(self.clone().refresh_keys_under_lock(self.fetch_lock.clone().lock_owned().await))
            .await
            .map_err(Error::internal)
    }

    async fn refresh_keys_under_lock(self: Arc<Self>, _turn: tokio::sync::OwnedMutexGuard<()>) -> Arc<SigningKeyCache> {
        let known = self.key_cache.lock().clone();
        if !known.is_older_than(MIN_KEY_FETCH_INTERVAL) {
            return known;
        }
        let (all, failure) = match self.fetch_signing_keys().await {
            Ok(all) => (all, None),
            Err(why) => {
                tracing::warn!(issuer = self.issuer(), why, "cannot fetch an identity provider's keys");
                (known.signing_keys.clone(), Some(Error::IssuerUnavailable(why)))
            }
        };
        let keys = Arc::new(SigningKeyCache {
            signing_keys: all,
            last_fetch_at: Some(Instant::now()),
            last_fetch_error: failure,
        });
        *self.key_cache.lock() = keys.clone();
        keys
    }

    async fn fetch_signing_keys(&self) -> Result<Vec<(Option<String>, DecodingKey)>, String> {
        #[derive(Deserialize)]
        struct DiscoveryDocument {
            issuer: String,
            jwks_uri: String,
        }
        #[derive(Deserialize)]
        struct JsonWebKeySet {
            keys: Vec<Value>,
        }
        let found: DiscoveryDocument =
            self.get_json(&format!("{}/.well-known/openid-configuration", self.issuer().trim_end_matches('/'))).await?;
        require(found.issuer == self.issuer(), || format!("it calls itself {:?}; use that as `issuer`", found.issuer))?;
        let keys = self.get_json::<JsonWebKeySet>(&found.jwks_uri).await?.keys.into_iter();
        let keys = keys.filter_map(|key| serde_json::from_value::<Jwk>(key).ok());
        let signing = keys.filter(|key| key.common.public_key_use != Some(PublicKeyUse::Encryption));
        let usable = signing.filter_map(|key| Some((key.common.key_id.clone(), DecodingKey::from_jwk(&key).ok()?)));
        // A shared secret that is published is everybody's.
        Ok(usable.filter(|(_, key)| key.family() != AlgorithmFamily::Hmac).collect())
    }

    async fn get_json<T: DeserializeOwned>(&self, url: &str) -> Result<T, String> {
        let failed = |error: reqwest::Error| format_error_chain(&error);
        let sent =
            self.http_client.get(parse_secure_url(url)?).send().await.and_then(reqwest::Response::error_for_status);
        let (mut response, mut body) = (sent.map_err(failed)?, Vec::new());
        while let Some(chunk) = response.chunk().await.map_err(failed)? {
            body.extend(chunk);
            require(body.len() <= MAX_DOCUMENT_BYTES, || format!("{url} is larger than the limit of 1Mi"))?;
        }
        serde_json::from_slice(&body).map_err(|error| format!("{url}: {error}"))
    }
}

fn format_error_chain(error: &dyn std::error::Error) -> String {
    Vec::from_iter(std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string)).join(": ")
}
