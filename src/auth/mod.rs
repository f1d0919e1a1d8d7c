//! Who is calling, and which task they mean.

mod accounts;
mod following;
mod oidc;
mod shares;
mod sources;

pub use following::Following;
use http::HeaderMap;
use jiff::Timestamp;
pub use shares::Shares;
pub use sources::{Peer, Settings, Sources};
use tokio::sync::watch;

pub use crate::domain::token::token_id;
use crate::{
    domain::{
        Error, Result,
        access::{Caller, Permit, TaskHead},
        error::AtField,
        external::Claimed,
        id::{IdPrefix, TaskId},
        limits::Limits,
        token::TOKEN_PREFIX,
    },
    proto::TaskKind,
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
    sources: Sources,
    pub shares: Shares,
}

/// The tasks that an id in a request could mean, whoever may see them.
pub struct Candidates {
    /// Such as `task` or `sweep`.
    what: &'static str,
    field: String,
    prefix: IdPrefix,
    heads: Vec<TaskHead>,
}

impl Candidates {
    /// The one that the caller can see. The answer does not depend on any other.
    pub fn pick(&self, caller: &Caller) -> Result<&TaskHead> {
        let (mut visible, prefix) = (self.heads.iter().filter(|task| caller.may_read(task).is_ok()), &self.prefix);
        match (visible.next(), visible.next()) {
            (Some(only), None) => Ok(only),
            (None, _) => Err(Error::NotFound(format!("there is no {} {prefix}", self.what))),
            _ => Err(Error::invalid(
                &self.field,
                format!("several {}s start with {prefix}; give more of the id", self.what),
            )),
        }
    }

    /// The one that the call was about, for the audit log: also if the caller cannot see it.
    pub fn meant(&self, caller: &Caller) -> Option<&TaskHead> {
        self.pick(caller).ok().or(self.heads.first().filter(|_| self.heads.len() == 1))
    }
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
            return self.vouched_for(&claimed).await;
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
            Some(claimed) => self.vouched_for(&claimed?).await,
            None => self.authenticate(authorization).await,
        }
    }

    async fn vouched_for(&self, claimed: &Claimed) -> Result<Caller> {
        Caller::vouched_for(self.store.enrol(claimed).await?, claimed, Timestamp::now())
    }

    /// Whether an endpoint could use the header's value to call us, or another server like us.
    pub fn is_credential(&self, authorization: &str) -> bool {
        authorization.contains(TOKEN_PREFIX) || bearer(Some(authorization)).is_ok_and(|token| self.sources.knows(token))
    }

    /// `id` is the request's `field`.
    pub async fn candidates(&self, kind: Option<TaskKind>, field: &str, id: &str) -> Result<Candidates> {
        let prefix: IdPrefix = id.parse().at(field)?;
        Ok(Candidates { what: "task", heads: self.store.heads(&prefix, kind).await?, field: field.to_owned(), prefix })
    }

    /// As `candidates`.
    pub async fn sweeps(&self, field: &str, id: &str) -> Result<Candidates> {
        let prefix: IdPrefix = id.parse().at(field)?;
        Ok(Candidates { what: "sweep", heads: self.store.sweep_heads(&prefix).await?, field: field.to_owned(), prefix })
    }

    pub async fn readable_sweep(&self, caller: &Caller, field: &str, id: &str) -> Result<Permit<TaskId>> {
        caller.may_read(self.sweeps(field, id).await?.pick(caller)?)
    }

    pub async fn job_or_sweep(&self, caller: &Caller, field: &str, id: &str) -> Result<TaskHead> {
        let mut both = Candidates { what: "job or sweep", ..self.sweeps(field, id).await? };
        both.heads.extend(self.store.heads(&both.prefix, Some(TaskKind::Job)).await?);
        both.pick(caller).cloned()
    }

    /// The task that `id` stands for among those of `kind` that the caller can see.
    pub async fn task(&self, caller: &Caller, kind: Option<TaskKind>, field: &str, id: &str) -> Result<TaskHead> {
        self.candidates(kind, field, id).await?.pick(caller).cloned()
    }

    pub async fn readable(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        field: &str,
        id: &str,
    ) -> Result<Permit<TaskId>> {
        caller.may_read(&self.task(caller, kind, field, id).await?)
    }
}
