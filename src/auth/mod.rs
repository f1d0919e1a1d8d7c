//! Who is calling, and which task they mean and may use.

use std::{
    collections::HashMap,
    sync::Mutex,
    time::{Duration, Instant},
};

use sha2::{Digest, Sha256};

use crate::{
    bell::lock,
    domain::{
        Error, Result,
        access::{Caller, Permit},
        error::AtField,
        id::{IdPrefix, TaskId},
    },
    proto::TaskKind,
    store::Store,
};

/// How long a token that was found is believed without asking the store again.
const TRUST: Duration = Duration::from_secs(1);

type Hash = [u8; 32];

pub fn new_token() -> Result<String> {
    let mut secret = [0; 32];
    getrandom::fill(&mut secret).map_err(Error::internal)?;
    Ok(format!("yard_{}", hex::encode(secret)))
}

/// Tokens are random and long, so a fast hash without salt is enough.
pub fn hash(token: &str) -> Hash {
    Sha256::digest(token).into()
}

pub struct Access {
    store: Store,
    /// Holds only real tokens, so callers cannot make it grow.
    trusted: Mutex<HashMap<Hash, (Caller, Instant)>>,
}

impl Access {
    pub fn new(store: Store) -> Self {
        Self { store, trusted: Mutex::default() }
    }

    /// `authorization` is the value of that header.
    pub async fn authenticate(&self, authorization: Option<&str>) -> Result<Caller> {
        let bearer = authorization
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let (_, token) = bearer.ok_or(Error::Unauthenticated("send the header `authorization: Bearer TOKEN`"))?;
        let hash = hash(token.trim());
        if let Some((caller, _)) = lock(&self.trusted).get(&hash).filter(|(_, since)| since.elapsed() < TRUST) {
            return Ok(caller.clone());
        }
        let caller = self
            .store
            .token_holder(&hash)
            .await?
            .ok_or(Error::Unauthenticated("this server does not know that token"))?;
        lock(&self.trusted).insert(hash, (caller.clone(), Instant::now()));
        Ok(caller)
    }

    /// The task that `id`, the request's `field`, stands for among those of `kind` that the caller can see.
    pub async fn task(&self, caller: &Caller, kind: Option<TaskKind>, field: &str, id: &str) -> Result<Permit<TaskId>> {
        let prefix: IdPrefix = id.parse().at(field)?;
        let several = || Error::invalid(field, format!("several tasks start with {prefix}; give more of the id"));
        let (id, owner) = self.store.find(&caller.may_see(), &prefix, kind).await?.ok_or_else(several)?;
        caller.may_use(id, &owner)
    }
}
