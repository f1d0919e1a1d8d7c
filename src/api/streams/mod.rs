//! What all streams share: a limit per user, an end on shutdown or when access is lost, and the pace of heartbeats.
//!
//! The transport stops polling a reply while its client does not read. A query that was begun inside the reply would
//! then keep its database connection until the client came back. So a task of its own produces each stream's messages,
//! and waits for the client only between two messages, where it holds nothing that others need.

pub(crate) mod code_upload;
pub(crate) mod events;
pub(crate) mod exec_and_tunnel;
pub(crate) mod file_download;
pub(crate) mod logs;
pub(crate) mod readiness;

use std::{sync::Arc, time::Duration};

use futures::{Stream, StreamExt, stream::BoxStream};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::{Instant, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::Api;
use crate::{
    auth::OutputAccount,
    domain::{
        Error, Result,
        tenancy::access::{Caller, TaskIdentity},
    },
};

pub type ResponseStream<T> = BoxStream<'static, Result<T, Status>>;

/// How far a stream's task may run ahead of the transport. Small messages share a frame up to this size.
const MAX_QUEUED_BYTES: usize = 32 << 10;
/// What a queued message takes beside its encoded bytes.
const MESSAGE_OVERHEAD_BYTES: usize = 256;

impl Api {
    /// Opens a stream about `task`, or about whatever the caller can see.
    pub(super) fn open_read_stream<T: prost::Message + 'static>(
        &self,
        caller: &Caller,
        output: OutputAccount,
        task: Option<TaskIdentity>,
        messages: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> Result<ResponseStream<T>> {
        let may_stay = move |caller: &Caller| task.iter().try_for_each(|task| caller.authorize_read(task).map(drop));
        Ok(self.guarded_response_stream(
            self.access.user_limiter.acquire_stream_slot(caller.user())?,
            caller,
            output,
            may_stay,
            messages,
        ))
    }

    /// Sends `messages` until they end, `may_stay` fails, or the server shuts down.
    pub(super) fn guarded_response_stream<T: prost::Message + 'static>(
        &self,
        slot: OwnedSemaphorePermit,
        caller: &Caller,
        output: OutputAccount,
        may_stay: impl Fn(&Caller) -> Result<()> + Send + 'static,
        messages: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> ResponseStream<T> {
        let messages = self.access.watch_caller(caller).forward_while_authorized(may_stay, messages).boxed();
        let mut messages = spawn_stream_producer(messages, output)
            .boxed()
            .take_until(Box::pin(self.shutdown.clone().cancelled_owned()));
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

/// Polls `messages` in a task of its own, which ends when the result is dropped.
fn spawn_stream_producer<T: prost::Message + 'static>(
    mut messages: BoxStream<'static, Result<T>>,
    output: OutputAccount,
) -> impl Stream<Item = Result<T>> {
    let (sender, mut queue) = mpsc::unbounded_channel();
    let produce = async move {
        let queue_capacity = Arc::new(Semaphore::new(MAX_QUEUED_BYTES));
        while let Some(message) = messages.next().await.transpose()? {
            let size = message.encoded_len() + MESSAGE_OVERHEAD_BYTES;
            let charge = output.charge(size);
            let permit = queue_capacity.clone().acquire_many_owned(size.min(MAX_QUEUED_BYTES) as u32).await;
            // The queue holds a box, since it allocates places for many entries at once.
            let _ = sender.send(Box::new((message, charge, permit)));
        }
        Ok::<_, Error>(())
    };
    let producer = AbortOnDropHandle::new(tokio::spawn(produce));
    async_stream::try_stream! {
        while let Some(message) = queue.recv().await.map(|queued| queued.0) {
            yield message;
        }
        producer.await.map_err(Error::internal)??;
    }
}

/// Tells a stream when it has been silent for too long.
pub struct HeartbeatTimer {
    interval: Duration,
    next_heartbeat_at: Instant,
}

impl HeartbeatTimer {
    /// Each stream's wait is cut short by chance, so that those which were opened together do not all read together.
    pub fn new(interval: Duration) -> Self {
        let share = f64::from(uuid::Uuid::new_v4().as_fields().0) / f64::from(u32::MAX);
        let interval = interval.mul_f64(0.6 + 0.4 * share);
        Self { interval, next_heartbeat_at: Instant::now() + interval }
    }

    pub fn reset(&mut self) {
        self.next_heartbeat_at = Instant::now() + self.interval;
    }

    /// Waits for `news` or the next heartbeat, and returns whether that is due. Read the store after either:
    /// then a missed wake-up costs only time.
    pub async fn wait_or_heartbeat(&mut self, news: impl Future) -> bool {
        let due = timeout_at(self.next_heartbeat_at, news).await.is_err() || self.next_heartbeat_at <= Instant::now();
        if due {
            self.reset();
        }
        due
    }
}
