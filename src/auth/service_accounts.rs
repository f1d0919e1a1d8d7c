//! Kubernetes service accounts. The API server judges each token, and its answer is kept for a while.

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

/// So long can a token work after its pod or account was deleted.
const REVIEW_LIFETIME: Duration = Duration::from_secs(30);
/// The same while the API server gives no answer.
const REVIEW_LIFETIME_IN_OUTAGE: Duration = Duration::from_secs(3600);
const MAX_CACHED_REVIEWS: usize = 10_000;
const MAX_CONCURRENT_REVIEWS: usize = 16;
/// Of calls whose token has not passed yet, since anyone can send what looks like one.
const MAX_UNVERIFIED_CALLS: usize = 128;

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

struct CachedTokenReview {
    account: String,
    last_answered_at: Instant,
    last_asked_at: Instant,
}

impl CachedTokenReview {
    fn is_fresh(&self) -> bool {
        self.last_asked_at.elapsed() < REVIEW_LIFETIME
    }
}

pub struct ServiceAccountVerifier {
    reviewer: TokenReviewer,
    audiences: Vec<String>,
    review_slots: Arc<Semaphore>,
    unverified_call_slots: Semaphore,
    /// Of tokens that passed, by their hashes.
    review_cache: Mutex<HashMap<String, Arc<CachedTokenReview>>>,
}

impl ServiceAccountVerifier {
    pub async fn connect(ServiceAccountSettings { audiences }: ServiceAccountSettings) -> Result<Self> {
        let (turns, waiting) = (Semaphore::new(MAX_CONCURRENT_REVIEWS).into(), Semaphore::new(MAX_UNVERIFIED_CALLS));
        Ok(Self {
            reviewer: TokenReviewer::connect().await?,
            audiences,
            review_slots: turns,
            unverified_call_slots: waiting,
            review_cache: Mutex::default(),
        })
    }

    /// `claims` are the token's own, and so hold if it does.
    pub async fn verify(self: &Arc<Self>, token: &str, claims: &Value) -> Result<ExternalIdentity> {
        let refused = "Kubernetes does not accept that token, or it is not for this server's audience";
        let account = self.account_for_token(token).await?.ok_or(Error::Unauthenticated(refused))?;
        Ok(ExternalIdentity::from_service_account(&account)?.with_expiry(timestamp_claim(claims, "exp")))
    }

    fn cached_review(&self, id: &str) -> Option<Arc<CachedTokenReview>> {
        self.review_cache
            .lock()
            .get(id)
            .filter(|review| review.last_answered_at.elapsed() < REVIEW_LIFETIME_IN_OUTAGE)
            .cloned()
    }

    async fn account_for_token(self: &Arc<Self>, token: &str) -> Result<Option<String>> {
        // Apart from the caller, whose deadline may come before the API server's silence has been noted.
        let review = |turn| tokio::spawn(self.clone().review_and_cache(token.to_owned(), turn));
        let _place = match self.cached_review(&token_id(token)) {
            Some(last) if last.is_fresh() => return Ok(Some(last.account.clone())),
            Some(unanswered) if unanswered.last_asked_at > unanswered.last_answered_at => {
                drop(self.review_slots.clone().try_acquire_owned().map(review));
                return Ok(Some(unanswered.account.clone()));
            }
            Some(_) => None,
            None => Some(self.unverified_call_slots.try_acquire().map_err(|_| Error::Overloaded)?),
        };
        review(self.review_slots.clone().acquire_owned().await.map_err(Error::internal)?)
            .await
            .map_err(Error::internal)?
    }

    async fn review_and_cache(self: Arc<Self>, token: String, _turn: OwnedSemaphorePermit) -> Result<Option<String>> {
        let id = token_id(&token);
        let last = self.cached_review(&id);
        if let Some(last) = last.as_ref().filter(|last| last.is_fresh()) {
            return Ok(Some(last.account.clone()));
        }
        let (answer, asked) = (self.reviewer.service_account_for_token(&token, &self.audiences).await, Instant::now());
        let review = match (answer, last) {
            (Ok(account), _) => {
                account.map(|account| CachedTokenReview { account, last_answered_at: asked, last_asked_at: asked })
            }
            (Err(_), Some(last)) => Some(CachedTokenReview {
                account: last.account.clone(),
                last_answered_at: last.last_answered_at,
                last_asked_at: asked,
            }),
            (Err(error), None) => return Err(error),
        };
        let mut passed = self.review_cache.lock();
        let Some(review) = review else { return Ok(passed.remove(&id).and(None)) };
        if passed.len() >= MAX_CACHED_REVIEWS {
            let mut times = Vec::from_iter(passed.values().map(|review| review.last_asked_at));
            let median = *times.select_nth_unstable(MAX_CACHED_REVIEWS / 2).1;
            passed.retain(|_, review| review.last_asked_at > median);
        }
        let account = review.account.clone();
        passed.insert(id, review.into());
        Ok(Some(account))
    }
}
