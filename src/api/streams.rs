//! What all streams share: a limit per user, an end on shutdown or when access is lost, and the pace of heartbeats.
//! A stream reads the store only when its client takes a message, so one that never reads costs nobody anything.

use std::time::Duration;

use futures::{Stream, StreamExt, stream::BoxStream};
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, timeout_at},
};
use tonic::Status;

use super::Api;
use crate::domain::{
    Error, Result,
    access::{Caller, TaskHead},
};

pub type Outgoing<T> = BoxStream<'static, Result<T, Status>>;

impl Api {
    /// A stream about `task`, or about whatever the caller can see.
    pub(super) fn open<T: Send + 'static>(
        &self,
        caller: &Caller,
        task: Option<TaskHead>,
        messages: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> Result<Outgoing<T>> {
        let may_stay = move |caller: &Caller| task.iter().try_for_each(|task| caller.may_read(task).map(drop));
        Ok(self.send(self.access.shares.slot(caller.user())?, caller, may_stay, messages))
    }

    pub(super) fn send<T: Send + 'static>(
        &self,
        slot: OwnedSemaphorePermit,
        caller: &Caller,
        may_stay: impl Fn(&Caller) -> Result<()> + Send + 'static,
        messages: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> Outgoing<T> {
        let messages = self.access.follow(caller).guard(may_stay, messages).boxed();
        let mut messages = messages.take_until(Box::pin(self.shutdown.clone().cancelled_owned()));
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

/// Tells a stream when it has been silent for too long.
pub struct Pulse {
    interval: Duration,
    due: Instant,
}

impl Pulse {
    /// Each stream's wait is cut short by chance, so that those which were opened together do not all read together.
    pub fn new(interval: Duration) -> Self {
        let share = f64::from(uuid::Uuid::new_v4().as_fields().0) / f64::from(u32::MAX);
        let interval = interval.mul_f64(0.6 + 0.4 * share);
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
