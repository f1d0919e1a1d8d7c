//! Authenticates callers, finds the task that a request names, and limits each user's share of the server.

mod caller_watch;
mod client_address;
mod identity_sources;
mod last_seen;
mod oidc;
mod open_files;
mod output_budget;
mod service_accounts;
mod sessions;
mod task_lookup;
mod user_limiter;

use std::{collections::HashMap, time::Instant};

pub use caller_watch::CallerWatch;
pub use client_address::ClientAddress;
use http::HeaderMap;
pub use identity_sources::{ConnectionPeer, IdentitySettings, IdentitySources};
use jiff::Timestamp;
pub use open_files::OpenFileBudget;
pub use output_budget::{MAX_FRAME_BYTES, OutputAccount, OutputBudget, ReplyReset};
pub use task_lookup::{LookupMatches, LookupTarget, SelectMatch};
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

/// Extracts the token from the value of an `authorization` header.
fn parse_bearer_token(authorization: Option<&str>) -> Result<&str> {
    let bearer = authorization
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    bearer.map(|(_, token)| token.trim()).ok_or(Error::Unauthenticated("send the header `authorization: Bearer TOKEN`"))
}

/// Generates an API token: a fixed prefix and a random secret.
pub fn new_token() -> Result<String> {
    Ok(format!("{TOKEN_PREFIX}{}", new_secret()?))
}

/// Generates 256 random bits, written in hexadecimal.
pub fn new_secret() -> Result<String> {
    let mut secret = [0; 32];
    getrandom::fill(&mut secret).map_err(Error::internal)?;
    Ok(hex::encode(secret))
}

/// Authenticates and limits callers. The gRPC API and the HTTP gateway to tasks' endpoints share one instance.
pub struct AccessControl {
    store: Store,
    /// Counts the open calls: each `CallerWatch` holds a receiver of this channel. A value is sent whenever a call
    /// opens.
    open_calls: watch::Sender<()>,
    /// When this server last stored that it had seen each user.
    last_seen_writes: parking_lot::Mutex<HashMap<String, Instant>>,
    pub identity_sources: IdentitySources,
    pub user_limiter: UserLimiter,
}

impl AccessControl {
    pub fn new(store: Store, identity_sources: IdentitySources, limits: &Limits) -> Self {
        Self {
            store,
            open_calls: watch::Sender::default(),
            last_seen_writes: Default::default(),
            identity_sources,
            user_limiter: UserLimiter::new(limits),
        }
    }

    /// Returns the replica whose report token is in the `authorization` header. A report token is what a job's replica
    /// uses to call ReportProgress. This does not check that the replica is still running.
    pub fn authenticate_replica(&self, authorization: Option<&str>) -> Result<ReplicaLogId> {
        let unknown_token = Error::Unauthenticated("this call takes only a job's own token, from YARD_REPORT_TOKEN");
        self.store.keys().verify_report_token(parse_bearer_token(authorization)?).ok_or(unknown_token)
    }

    /// Authenticates the bearer token in an `authorization` header, whether this server or a trusted external system
    /// issued it.
    pub async fn authenticate_token(&self, authorization: Option<&str>) -> Result<Caller> {
        let token = parse_bearer_token(authorization)?;
        if self.store.keys().verify_report_token(token).is_some() {
            return Err(Error::Unauthenticated("a job's token is good only for ReportProgress"));
        }
        if let Some(identity) = self.identity_sources.verify_external_token(token).await? {
            return self.enrol_external_caller(identity).await;
        }

        let id = token_id(token);
        let mut directory = self.store.directory_for_call().await?;
        // Another process, which need not be a server, may have created the token a moment ago.
        if !directory.has_token(&id) {
            directory = self.store.newest_directory().await?;
        }
        Caller::from_token(directory, &id, Timestamp::now())
    }

    /// Authenticates a gRPC request by its token or its browser session or, if it has neither, by its mesh header or
    /// client certificate.
    ///
    /// The token takes precedence, so that a service can act for a user over a connection that has the service's own
    /// identity.
    pub async fn authenticate_request(
        &self,
        authorization: Option<&str>,
        headers: &HeaderMap,
        peer: &ConnectionPeer,
    ) -> Result<Caller> {
        if authorization.is_none()
            && let Some(identity) = self.identity_sources.connection_identity(headers, peer)
        {
            return self.enrol_external_caller(identity?).await;
        }
        match authorization.and_then(|value| value.strip_prefix("Session ")) {
            Some(page_key) => self.authenticate_browser(page_key, headers).await,
            None => self.authenticate_token(authorization).await,
        }
    }

    /// Stores an externally verified user, or updates the stored user, and returns that user as a caller.
    async fn enrol_external_caller(&self, identity: ExternalIdentity) -> Result<Caller> {
        let identity = &identity.with_session_lifetime(self.identity_sources.session_lifetime);
        let directory = self.store.enrol_external_user(identity).await?;
        Caller::from_external_identity(directory, identity, Timestamp::now())
    }

    /// Returns whether an `authorization` header looks like a credential for this or another Marshalyard server. The
    /// gateway must not pass such a header on to a task's endpoint.
    pub fn is_credential(&self, authorization: &str) -> bool {
        authorization.contains(TOKEN_PREFIX)
            || parse_bearer_token(Some(authorization))
                .is_ok_and(|token| self.identity_sources.has_trusted_issuer(token))
    }
}
