//! Who is calling, and which task they mean.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{Stream, StreamExt};
use jiff::Timestamp;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

pub use crate::domain::token::token_id;
use crate::{
    bell::lock,
    domain::{
        Error, Result,
        access::{Caller, Permit, TaskHead},
        directory::Directory,
        error::AtField,
        id::{IdPrefix, TaskId},
        time,
        token::TOKEN_PREFIX,
    },
    proto::TaskKind,
    store::{Source, Store, TRUST},
};

const TURNS_PER_USER: usize = 4;

fn bearer(authorization: Option<&str>) -> Result<&str> {
    let bearer = authorization
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    bearer.map(|(_, token)| token.trim()).ok_or(Error::Unauthenticated("send the header `authorization: Bearer TOKEN`"))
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
    streams_per_user: u64,
    slots: Mutex<HashMap<String, Arc<Semaphore>>>,
    turns: Mutex<HashMap<String, Arc<Semaphore>>>,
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
    pub fn new(store: Store, streams_per_user: u64) -> Self {
        Self {
            store,
            calls: watch::Sender::default(),
            streams_per_user,
            slots: Mutex::default(),
            turns: Mutex::default(),
        }
    }

    /// Room for one more stream of the user's, or one more request to an endpoint.
    pub fn slot(&self, user: &str) -> Result<OwnedSemaphorePermit> {
        let limit = self.streams_per_user;
        let slots =
            lock(&self.slots).entry(user.to_owned()).or_insert_with(|| Semaphore::new(limit as usize).into()).clone();
        let full = |_| Error::Exhausted(format!("you have {limit} open streams, which is the limit; close some"));
        slots.try_acquire_owned().map_err(full)
    }

    /// Waits for the user's turn at something that takes disk or a pod: an upload, a download, or a sweep.
    pub async fn turn(&self, user: &str) -> Result<OwnedSemaphorePermit> {
        let turns =
            lock(&self.turns).entry(user.to_owned()).or_insert_with(|| Semaphore::new(TURNS_PER_USER).into()).clone();
        turns.acquire_owned().await.map_err(Error::internal)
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
        Caller::with_token(self.store.directory().await?, &token_id(token), Timestamp::now())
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

    /// Follows the caller through the directory's changes, for as long as their call lasts.
    pub fn follow(&self, caller: &Caller) -> Following {
        let counted = self.calls.subscribe();
        self.calls.send_replace(());
        Following { caller: caller.clone(), directories: self.store.watch_directory(), _counted: counted }
    }

    /// Never returns. While any call is open, it keeps another process's edits from going unnoticed.
    pub async fn keep_current(&self) {
        loop {
            if self.calls.is_closed() {
                // Our own receiver is dropped before the next look.
                let mut opened = self.calls.subscribe();
                if self.calls.receiver_count() == 1 {
                    let _ = opened.changed().await;
                }
            }
            tokio::time::sleep(TRUST).await;
            if let Err(error) = self.store.directory().await {
                tracing::debug!(%error, "cannot look for changes to the directory");
            }
        }
    }
}

#[derive(Clone)]
pub struct Following {
    caller: Caller,
    directories: watch::Receiver<Arc<Directory>>,
    _counted: watch::Receiver<()>,
}

impl Following {
    /// The caller as they stand now.
    pub fn caller(&mut self) -> Result<&Caller> {
        let (directory, now) = (self.directories.borrow_and_update().clone(), Timestamp::now());
        if directory.revision() > self.caller.directory().revision()
            || self.caller.expiry().is_some_and(|end| end <= now)
        {
            self.caller = self.caller.renewed(directory, now)?;
        }
        Ok(&self.caller)
    }

    /// The caller as they stand now, if that may differ from the last answer.
    pub fn news(&mut self) -> Result<Option<&Caller>> {
        let before = self.caller.directory().revision();
        Ok(Some(self.caller()?).filter(|caller| caller.directory().revision() != before))
    }

    /// Passes `messages` on for as long as the caller's credentials last, and `may_stay` holds.
    pub fn guard<T: Send + 'static>(
        mut self,
        may_stay: impl Fn(&Caller) -> Result<()> + Send + 'static,
        messages: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> impl Stream<Item = Result<T>> + Send {
        let mut messages = messages.boxed();
        async_stream::try_stream! {
            loop {
                let next = tokio::select! { next = messages.next() => Some(next), () = self.changed() => None };
                self.news()?.map_or(Ok(()), &may_stay)?;
                match next {
                    Some(Some(message)) => yield message?,
                    Some(None) => break,
                    None => {}
                }
            }
        }
    }

    /// Returns once their credentials have stopped working, or `may_stay` fails.
    pub async fn lost(mut self, may_stay: impl Fn(&Caller) -> Result<()>) -> Error {
        loop {
            if let Err(error) = self.news().and_then(|caller| caller.map_or(Ok(()), &may_stay)) {
                return error;
            }
            self.changed().await;
        }
    }

    /// Returns once `caller` may give another answer. Safe to cancel.
    pub async fn changed(&mut self) {
        let left = self.caller.expiry().map_or(Duration::MAX, |end| time::until(end, Timestamp::now()));
        // The store that sends outlives every call.
        let _ = tokio::time::timeout(left, self.directories.changed()).await;
    }
}
