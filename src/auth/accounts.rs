//! Kubernetes service accounts. The API server judges each token, and its answer is kept for a while.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use serde::Deserialize;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::token_id;
use crate::{
    bell::lock,
    domain::{
        Error, Result,
        external::{Claimed, claimed_time},
    },
    launcher::kubernetes::Reviewer,
};

/// So long can a token work after its pod or account was deleted.
const FRESH: Duration = Duration::from_secs(30);
/// The same while the API server gives no answer.
const STALE: Duration = Duration::from_secs(3600);
const MAX_KEPT: usize = 10_000;
const REVIEWS_AT_ONCE: usize = 16;
/// Of calls whose token has not passed yet, since anyone can send what looks like one.
const MAX_WAITING: usize = 128;

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    audiences: Vec<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { audiences: vec!["marshalyard".into()] }
    }
}

struct Review {
    account: String,
    answered: Instant,
    asked: Instant,
}

impl Review {
    fn is_fresh(&self) -> bool {
        self.asked.elapsed() < FRESH
    }
}

pub struct Accounts {
    reviewer: Reviewer,
    audiences: Vec<String>,
    turns: Arc<Semaphore>,
    waiting: Semaphore,
    /// Of tokens that passed, by their hashes.
    passed: Mutex<HashMap<String, Arc<Review>>>,
}

impl Accounts {
    pub async fn connect(Settings { audiences }: Settings) -> Result<Self> {
        let (turns, waiting) = (Semaphore::new(REVIEWS_AT_ONCE).into(), Semaphore::new(MAX_WAITING));
        Ok(Self { reviewer: Reviewer::connect().await?, audiences, turns, waiting, passed: Mutex::default() })
    }

    /// `claims` are the token's own, and so hold if it does.
    pub async fn verify(self: &Arc<Self>, token: &str, claims: &Value) -> Result<Claimed> {
        let refused = "Kubernetes does not accept that token, or it is not for this server's audience";
        let account = self.account(token).await?.ok_or(Error::Unauthenticated(refused))?;
        Ok(Claimed::by_kubernetes(&account)?.until(claimed_time(claims, "exp")))
    }

    fn kept(&self, id: &str) -> Option<Arc<Review>> {
        lock(&self.passed).get(id).filter(|review| review.answered.elapsed() < STALE).cloned()
    }

    async fn account(self: &Arc<Self>, token: &str) -> Result<Option<String>> {
        // Apart from the caller, whose deadline may come before the API server's silence has been noted.
        let review = |turn| tokio::spawn(self.clone().review(token.to_owned(), turn));
        let _place = match self.kept(&token_id(token)) {
            Some(last) if last.is_fresh() => return Ok(Some(last.account.clone())),
            Some(unanswered) if unanswered.asked > unanswered.answered => {
                drop(self.turns.clone().try_acquire_owned().map(review));
                return Ok(Some(unanswered.account.clone()));
            }
            Some(_) => None,
            None => Some(self.waiting.try_acquire().map_err(|_| Error::Overloaded)?),
        };
        review(self.turns.clone().acquire_owned().await.map_err(Error::internal)?).await.map_err(Error::internal)?
    }

    async fn review(self: Arc<Self>, token: String, _turn: OwnedSemaphorePermit) -> Result<Option<String>> {
        let id = token_id(&token);
        let last = self.kept(&id);
        if let Some(last) = last.as_ref().filter(|last| last.is_fresh()) {
            return Ok(Some(last.account.clone()));
        }
        let (answer, asked) = (self.reviewer.account(&token, &self.audiences).await, Instant::now());
        let review = match (answer, last) {
            (Ok(account), _) => account.map(|account| Review { account, answered: asked, asked }),
            (Err(_), Some(last)) => Some(Review { account: last.account.clone(), answered: last.answered, asked }),
            (Err(error), None) => return Err(error),
        };
        let mut passed = lock(&self.passed);
        let Some(review) = review else { return Ok(passed.remove(&id).and(None)) };
        if passed.len() >= MAX_KEPT {
            let mut times = Vec::from_iter(passed.values().map(|review| review.asked));
            let median = *times.select_nth_unstable(MAX_KEPT / 2).1;
            passed.retain(|_, review| review.asked > median);
        }
        let account = review.account.clone();
        passed.insert(id, review.into());
        Ok(Some(account))
    }
}
