//! Who is calling, and which task they mean.

mod accounts;
mod candidates;
mod following;
mod oidc;
mod open_files;
mod output_budget;
mod shares;
mod sources;

pub use candidates::Candidates;
pub use following::Following;
use http::HeaderMap;
use jiff::Timestamp;
pub use open_files::OpenFileBudget;
pub use output_budget::{MAX_FRAME_BYTES, OutputAccount, OutputBudget, ReplyReset};
pub use shares::Shares;
pub use sources::{Peer, Settings, Sources};
use tokio::sync::watch;

pub use crate::domain::token::token_id;
use crate::{
    domain::{Error, Result, access::Caller, external::Claimed, limits::Limits, token::TOKEN_PREFIX},
    store::{Source, Store},
};

fn bearer(authorization: Option<&str>) -> Result<&str> {
    let bearer = authorization
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    bearer.map(|(_, token)| token.trim()).ok_or(Error::Unauthenticated("send the header `authorization: Bearer TOKEN`"))
}

/// What TLS is made of, here as in the clients for Kubernetes and PostgreSQL.
#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but a second library would double the C to build"
)]
pub fn cryptography() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

pub fn new_token() -> Result<String> {
    Ok(format!("{TOKEN_PREFIX}{}", new_secret()?))
}

pub fn new_secret() -> Result<String> {
    let mut secret = [0; 32];
    getrandom::fill(&mut secret).map_err(Error::internal)?;
    Ok(hex::encode(secret))
}

pub struct Access {
    store: Store,
    /// Has a receiver for each open call.
    calls: watch::Sender<()>,
    pub sources: Sources,
    pub shares: Shares,
}

impl Access {
    pub fn new(store: Store, sources: Sources, limits: &Limits) -> Self {
        Self { store, calls: watch::Sender::default(), sources, shares: Shares::new(limits) }
    }

    /// The replica that the value of that header speaks for. Its attempt may have ended.
    pub fn reporter(&self, authorization: Option<&str>) -> Result<Source> {
        let unknown = Error::Unauthenticated("this call takes only a job's own token, from YARD_REPORT_TOKEN");
        self.store.keys().reporter(bearer(authorization)?).ok_or(unknown)
    }

    /// `authorization` is the value of that header.
    pub async fn authenticate(&self, authorization: Option<&str>) -> Result<Caller> {
        let token = bearer(authorization)?;
        if self.store.keys().reporter(token).is_some() {
            return Err(Error::Unauthenticated("a job's token is good only for ReportProgress"));
        }
        if let Some(claimed) = self.sources.verify(token).await? {
            return self.vouched_for(claimed).await;
        }
        let (id, mut directory) = (token_id(token), self.store.directory().await?);
        // Another server may have made it a moment ago.
        if !directory.has_token(&id) {
            directory = self.store.newest_directory().await?;
        }
        Caller::with_token(directory, &id, Timestamp::now())
    }

    /// A token comes first, so that a service can act for someone through a connection that has a name of its own.
    pub async fn identify(&self, authorization: Option<&str>, headers: &HeaderMap, peer: &Peer) -> Result<Caller> {
        match authorization.is_none().then(|| self.sources.vouch(headers, peer)).flatten() {
            Some(claimed) => self.vouched_for(claimed?).await,
            None => self.authenticate(authorization).await,
        }
    }

    async fn vouched_for(&self, claimed: Claimed) -> Result<Caller> {
        let claimed = &claimed.with_session_lifetime(self.sources.session_lifetime);
        Caller::vouched_for(self.store.enrol(claimed).await?, claimed, Timestamp::now())
    }

    /// Whether an endpoint could use the header's value to call us, or another server like us.
    pub fn is_credential(&self, authorization: &str) -> bool {
        authorization.contains(TOKEN_PREFIX) || bearer(Some(authorization)).is_ok_and(|token| self.sources.knows(token))
    }
}
