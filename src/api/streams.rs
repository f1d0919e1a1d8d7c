//! What all streams share: a limit per user, an end on shutdown or when access is lost, and the pace of heartbeats.
//! A stream reads the store only when its client takes a message, so one that never reads costs nobody anything.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{Stream, StreamExt, stream::BoxStream};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::Api;
use crate::{
    auth::Following,
    bell::lock,
    domain::{
        Error, Result,
        access::{Caller, TaskHead},
    },
};

pub type Outgoing<T> = BoxStream<'static, Result<T, Status>>;

pub struct Streams {
    per_user: u64,
    slots: Mutex<HashMap<String, Arc<Semaphore>>>,
    shutdown: CancellationToken,
}

impl Streams {
    pub fn new(per_user: u64, shutdown: CancellationToken) -> Self {
        Self { per_user, slots: Mutex::default(), shutdown }
    }

    pub(super) fn slot(&self, user: &str) -> Result<OwnedSemaphorePermit> {
        let limit = self.per_user;
        let slots =
            lock(&self.slots).entry(user.to_owned()).or_insert_with(|| Semaphore::new(limit as usize).into()).clone();
        let full = |_| Error::Exhausted(format!("you have {limit} open streams, which is the limit; close some"));
        slots.try_acquire_owned().map_err(full)
    }
}

impl Api {
    /// A stream about `task`, or about whatever the caller can see.
    pub(super) fn open<T: Send + 'static>(
        &self,
        caller: &Caller,
        task: Option<TaskHead>,
        messages: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> Result<Outgoing<T>> {
        let may_stay = move |caller: &Caller| task.iter().try_for_each(|task| caller.may_read(task).map(drop));
        Ok(self.send(self.streams.slot(caller.user())?, caller, may_stay, messages))
    }

    pub(super) fn send<T: Send + 'static>(
        &self,
        slot: OwnedSemaphorePermit,
        caller: &Caller,
        may_stay: impl Fn(&Caller) -> Result<()> + Send + 'static,
        messages: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> Outgoing<T> {
        let messages = guarded(self.access.follow(caller), may_stay, messages).boxed();
        let mut messages = messages.take_until(Box::pin(self.streams.shutdown.clone().cancelled_owned()));
        Box::pin(async_stream::try_stream! {
            let _slot = slot;
            while let Some(message) = messages.next().await {
                yield message?;
            }
            if messages.take_result().is_some() {
                Err(Error::ShuttingDown)?;
            }
        })
    }
}

/// Passes `messages` on for as long as the caller's credentials last, and `may_stay` holds.
pub fn guarded<T: Send + 'static>(
    mut following: Following,
    may_stay: impl Fn(&Caller) -> Result<()> + Send + 'static,
    messages: impl Stream<Item = Result<T>> + Send + 'static,
) -> impl Stream<Item = Result<T>> + Send {
    let mut messages = messages.boxed();
    async_stream::try_stream! {
        loop {
            let next = tokio::select! { next = messages.next() => Some(next), () = following.changed() => None };
            following.news()?.map_or(Ok(()), &may_stay)?;
            match next {
                Some(Some(message)) => yield message?,
                Some(None) => break,
                None => {}
            }
        }
    }
}

/// Tells a stream when it has been silent for too long.
pub struct Pulse {
    interval: Duration,
    due: Instant,
}

impl Pulse {
    pub fn new(interval: Duration) -> Self {
        Self { interval, due: Instant::now() + interval }
    }

    pub fn sent(&mut self) {
        self.due = Instant::now() + self.interval;
    }

    /// Waits for `news` or the next heartbeat, and returns whether that is due. Read the store after either:
    /// then a missed wake-up costs only time.
    pub async fn wait(&mut self, news: impl Future) -> bool {
        let due = timeout_at(self.due, news).await.is_err() || self.due <= Instant::now();
        if due {
            self.sent();
        }
        due
    }
}
