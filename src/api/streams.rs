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

    fn slot(&self, user: &str) -> Result<OwnedSemaphorePermit> {
        let limit = self.per_user;
        let slots =
            lock(&self.slots).entry(user.to_owned()).or_insert_with(|| Semaphore::new(limit as usize).into()).clone();
        let full = |_| Error::Exhausted(format!("you have {limit} open streams, which is the limit; close some"));
        slots.try_acquire_owned().map_err(full)
    }
}

impl Api {
    /// Passes `messages` on for as long as the caller's credentials last, and their right to read `task`.
    pub(super) fn open<T: Send + 'static>(
        &self,
        caller: &Caller,
        task: Option<TaskHead>,
        messages: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> Result<Outgoing<T>> {
        let (slot, mut following) = (self.streams.slot(caller.user())?, self.access.follow(caller));
        let mut messages = messages.boxed().take_until(Box::pin(self.streams.shutdown.clone().cancelled_owned()));

        Ok(Box::pin(async_stream::try_stream! {
            let _slot = slot;
            loop {
                let next = tokio::select! { next = messages.next() => Some(next), () = following.changed() => None };
                if let (Some(caller), Some(task)) = (following.news()?, &task) {
                    caller.may_read(task)?;
                }
                match next {
                    Some(Some(message)) => yield message?,
                    Some(None) => break,
                    None => {}
                }
            }
            if messages.take_result().is_some() {
                Err(Error::ShuttingDown)?;
            }
        }))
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
