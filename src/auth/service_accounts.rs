//! Verifies the tokens of Kubernetes service accounts. The Kubernetes API server checks each token in a TokenReview,
//! and accepted tokens are cached.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::token_id;
use crate::{
    domain::{
        Error, Result,
        tenancy::external_identity::{ExternalIdentity, timestamp_claim},
    },
    launcher::kubernetes::TokenReviewer,
};

/// How long a review is cached, and so how long a token can work after its pod or account was deleted.
const REVIEW_LIFETIME: Duration = Duration::from_secs(30);
/// How long a review stays in use while the API server does not answer.
const REVIEW_LIFETIME_IN_OUTAGE: Duration = Duration::from_secs(3600);
const MAX_CACHED_REVIEWS: usize = 10_000;
const MAX_CONCURRENT_REVIEWS: usize = 16;
/// The most calls that may wait for the first review of their token. These calls need a limit because anyone can send
/// something that looks like a token.
const MAX_UNVERIFIED_CALLS: usize = 128;

/// The `identity.service_accounts` section of the configuration.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ServiceAccountSettings {
    audiences: Vec<String>,
}

impl Default for ServiceAccountSettings {
    fn default() -> Self {
        Self { audiences: vec!["marshalyard".into()] }
    }
}

/// A review in which the API server accepted a token.
struct CachedTokenReview {
    account: String,
    /// When the API server last answered a request to review this token.
    last_answered_at: Instant,
    /// When the last request for a review ended. It is later than `last_answered_at` if that request failed.
    last_asked_at: Instant,
}

impl CachedTokenReview {
    fn is_fresh(&self) -> bool {
        self.last_asked_at.elapsed() < REVIEW_LIFETIME
    }
}

/// Verifies tokens with the TokenReview API, and bounds the load that this puts on the API server.
pub struct ServiceAccountVerifier {
    reviewer: TokenReviewer,
    audiences: Vec<String>,
    /// Limits the reviews that are in progress to `MAX_CONCURRENT_REVIEWS`.
    review_slots: Arc<Semaphore>,
    /// Limits the calls whose token has no cached review to `MAX_UNVERIFIED_CALLS`.
    unverified_call_slots: Semaphore,
    /// The reviews of accepted tokens, by the token's hash.
    review_cache: Mutex<HashMap<String, Arc<CachedTokenReview>>>,
}

impl ServiceAccountVerifier {
    pub async fn connect(ServiceAccountSettings { audiences }: ServiceAccountSettings) -> Result<Self> {
        Ok(Self {
            reviewer: TokenReviewer::connect().await?,
            audiences,
            review_slots: Semaphore::new(MAX_CONCURRENT_REVIEWS).into(),
            unverified_call_slots: Semaphore::new(MAX_UNVERIFIED_CALLS),
            review_cache: Mutex::default(),
        })
    }

    /// Verifies a token and returns its identity. `claims` were read from the token without verification, and can be
    /// trusted once the API server has accepted the token.
    pub async fn verify(self: &Arc<Self>, token: &str, claims: &Value) -> Result<ExternalIdentity> {
        let refusal = "Kubernetes does not accept that token, or it is not for this server's audience";
        let account = self.account_for_token(token).await?.ok_or(Error::Unauthenticated(refusal))?;
        Ok(ExternalIdentity::from_service_account(&account)?.with_expiry(timestamp_claim(claims, "exp")))
    }

    /// The cached review of the token with this hash, unless it is too old to use even during an outage.
    fn cached_review(&self, id: &str) -> Option<Arc<CachedTokenReview>> {
        self.review_cache
            .lock()
            .get(id)
            .filter(|review| review.last_answered_at.elapsed() < REVIEW_LIFETIME_IN_OUTAGE)
            .cloned()
    }

    /// Returns the token's service account, or `None` if the API server rejects the token.
    async fn account_for_token(self: &Arc<Self>, token: &str) -> Result<Option<String>> {
        // A review runs in a Tokio task of its own, so that its outcome is recorded even if the caller's deadline comes
        // before the review times out.
        let spawn_review = |slot| tokio::spawn(self.clone().review_and_cache(token.to_owned(), slot));
        let _unverified_call_slot = match self.cached_review(&token_id(token)) {
            Some(cached) if cached.is_fresh() => return Ok(Some(cached.account.clone())),
            Some(unanswered) if unanswered.last_asked_at > unanswered.last_answered_at => {
                // The API server did not answer last time, so ask again in the background and do not wait.
                if let Ok(slot) = self.review_slots.clone().try_acquire_owned() {
                    spawn_review(slot);
                }
                return Ok(Some(unanswered.account.clone()));
            }
            Some(_) => None,
            None => Some(self.unverified_call_slots.try_acquire().map_err(|_| Error::Overloaded)?),
        };

        let slot = self.review_slots.clone().acquire_owned().await.map_err(Error::internal)?;
        spawn_review(slot).await.map_err(Error::internal)?
    }

    /// Asks the API server for the token's service account, and caches the answer. If the request fails, an earlier
    /// review of the token stays in use.
    async fn review_and_cache(self: Arc<Self>, token: String, _slot: OwnedSemaphorePermit) -> Result<Option<String>> {
        let id = token_id(&token);
        let cached = self.cached_review(&id);
        if let Some(cached) = cached.as_ref().filter(|cached| cached.is_fresh()) {
            return Ok(Some(cached.account.clone()));
        }

        let answer = self.reviewer.service_account_for_token(&token, &self.audiences).await;
        let now = Instant::now();
        let review = match (answer, cached) {
            (Ok(account), _) => {
                account.map(|account| CachedTokenReview { account, last_answered_at: now, last_asked_at: now })
            }
            (Err(_), Some(cached)) => Some(CachedTokenReview {
                account: cached.account.clone(),
                last_answered_at: cached.last_answered_at,
                last_asked_at: now,
            }),
            (Err(error), None) => return Err(error),
        };

        let mut cache = self.review_cache.lock();
        let Some(review) = review else {
            cache.remove(&id);
            return Ok(None);
        };
        if cache.len() >= MAX_CACHED_REVIEWS {
            // Make room by dropping the older half.
            let mut times = Vec::from_iter(cache.values().map(|review| review.last_asked_at));
            let median = *times.select_nth_unstable(MAX_CACHED_REVIEWS / 2).1;
            cache.retain(|_, review| review.last_asked_at > median);
        }
        let account = review.account.clone();
        cache.insert(id, review.into());
        Ok(Some(account))
    }
}
