//! Who is calling, and which task they mean.

mod caller_watch;
mod identity_sources;
mod oidc;
mod open_files;
mod output_budget;
mod service_accounts;
mod task_lookup;
mod user_limiter;

pub use caller_watch::CallerWatch;
use http::HeaderMap;
pub use identity_sources::{ConnectionPeer, IdentitySettings, IdentitySources};
use jiff::Timestamp;
pub use open_files::OpenFileBudget;
pub use output_budget::{MAX_FRAME_BYTES, OutputAccount, OutputBudget, ReplyReset};
pub use task_lookup::IdMatches;
use tokio::sync::watch;
pub use user_limiter::UserLimiter;

pub use crate::domain::tenancy::token::token_id;
use crate::{
    domain::{
        Error, Result,
        base::limits::Limits,
        tenancy::{access::Caller, external_identity::ExternalIdentity, token::TOKEN_PREFIX},
    },
    store::{ReplicaLogId, Store},
};

fn parse_bearer_token(authorization: Option<&str>) -> Result<&str> {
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
pub fn crypto_provider() -> rustls::crypto::CryptoProvider {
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

pub struct AccessControl {
    store: Store,
    /// Has a receiver for each open call.
    open_calls: watch::Sender<()>,
    pub identity_sources: IdentitySources,
    pub user_limiter: UserLimiter,
}

impl AccessControl {
    pub fn new(store: Store, sources: IdentitySources, limits: &Limits) -> Self {
        Self {
            store,
            open_calls: watch::Sender::default(),
            identity_sources: sources,
            user_limiter: UserLimiter::new(limits),
        }
    }

    /// The replica that the value of that header speaks for. Its attempt may have ended.
    pub fn authenticate_replica(&self, authorization: Option<&str>) -> Result<ReplicaLogId> {
        let unknown = Error::Unauthenticated("this call takes only a job's own token, from YARD_REPORT_TOKEN");
        self.store.keys().verify_report_token(parse_bearer_token(authorization)?).ok_or(unknown)
    }

    /// `authorization` is the value of that header.
    pub async fn authenticate_token(&self, authorization: Option<&str>) -> Result<Caller> {
        let token = parse_bearer_token(authorization)?;
        if self.store.keys().verify_report_token(token).is_some() {
            return Err(Error::Unauthenticated("a job's token is good only for ReportProgress"));
        }
        if let Some(claimed) = self.identity_sources.verify_external_token(token).await? {
            return self.enrol_external_caller(claimed).await;
        }
        let (id, mut directory) = (token_id(token), self.store.directory().await?);
        // Another server may have made it a moment ago.
        if !directory.has_token(&id) {
            directory = self.store.newest_directory().await?;
        }
        Caller::from_token(directory, &id, Timestamp::now())
    }

    /// A token comes first, so that a service can act for someone through a connection that has a name of its own.
    pub async fn authenticate_request(
        &self,
        authorization: Option<&str>,
        headers: &HeaderMap,
        peer: &ConnectionPeer,
    ) -> Result<Caller> {
        match authorization.is_none().then(|| self.identity_sources.connection_identity(headers, peer)).flatten() {
            Some(claimed) => self.enrol_external_caller(claimed?).await,
            None => self.authenticate_token(authorization).await,
        }
    }

    async fn enrol_external_caller(&self, claimed: ExternalIdentity) -> Result<Caller> {
        let claimed = &claimed.with_session_lifetime(self.identity_sources.session_lifetime);
        Caller::from_external_identity(self.store.enrol_external_user(claimed).await?, claimed, Timestamp::now())
    }

    /// Whether an endpoint could use the header's value to call us, or another server like us.
    pub fn is_credential(&self, authorization: &str) -> bool {
        authorization.contains(TOKEN_PREFIX)
            || parse_bearer_token(Some(authorization))
                .is_ok_and(|token| self.identity_sources.has_trusted_issuer(token))
    }
}
