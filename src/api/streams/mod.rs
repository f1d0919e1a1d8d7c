//! Holds what all response streams share. Each stream counts towards its user's limit of open streams, sends
//! heartbeats, and ends when the server shuts down or the caller loses access.
//!
//! The transport stops polling a reply while its client does not read. If the reply itself ran a database query, a
//! stalled client would tie up that query's connection until the client read again. So a separate Tokio task, the
//! producer, makes each stream's messages. The producer waits for the client only between two messages, when it holds
//! nothing that other calls need.

pub(crate) mod audit;
pub(crate) mod code_upload;
pub(crate) mod events;
pub(crate) mod exec_and_tunnel;
pub(crate) mod files;
pub(crate) mod log_search;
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

/// The reply of a streaming call.
pub type ResponseStream<T> = BoxStream<'static, Result<T, Status>>;

/// How many bytes a stream's producer may queue ahead of the transport. The queue lets several small messages go out in
/// one HTTP/2 frame.
const MAX_QUEUED_BYTES: usize = 32 << 10;
/// The memory that a queued message takes in addition to its encoded bytes.
const MESSAGE_OVERHEAD_BYTES: usize = 256;

impl Api {
    /// Counts the stream towards the user's limit of open streams, and sends `messages` for as long as the caller may
    /// read `task`. Without a task, only the caller's credentials must stay valid.
    pub(super) fn open_read_stream<T: prost::Message + 'static>(
        &self,
        caller: &Caller,
        output: OutputAccount,
        task: Option<TaskIdentity>,
        messages: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> Result<ResponseStream<T>> {
        let check_access =
            move |caller: &Caller| task.iter().try_for_each(|task| caller.authorize_read(task).map(drop));
        let slot = self.access.user_limiter.acquire_stream_slot(caller.user())?;
        Ok(self.guarded_response_stream(slot, caller, output, check_access, messages))
    }

    /// Sends `messages` until they end, the caller's credentials stop working, `check_access` fails, or the server
    /// shuts down. `slot` counts the stream towards the user's limit of open streams, and is held until the stream
    /// ends.
    pub(super) fn guarded_response_stream<T: prost::Message + 'static>(
        &self,
        slot: OwnedSemaphorePermit,
        caller: &Caller,
        output: OutputAccount,
        check_access: impl Fn(&Caller) -> Result<()> + Send + 'static,
        messages: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> ResponseStream<T> {
        let messages = self.access.watch_caller(caller).forward_while_authorized(check_access, messages).boxed();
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

/// Polls `messages` in a separate Tokio task, which is aborted when the returned stream is dropped. While a message is
/// queued, `output` counts its size towards the server's `limits.buffered_output`.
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
            // The message is boxed, because the channel allocates space for many entries at once.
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

/// Tells a stream when it has been silent for so long that it must send a heartbeat.
pub struct HeartbeatTimer {
    interval: Duration,
    next_heartbeat_at: Instant,
}

impl HeartbeatTimer {
    /// Starts a timer. The interval is shortened by a random 0 to 40%, so that streams which were opened together do
    /// not all read the store at the same moment.
    pub fn new(interval: Duration) -> Self {
        let interval = interval.mul_f64(0.6 + 0.4 * fastrand::f64());
        Self { interval, next_heartbeat_at: Instant::now() + interval }
    }

    /// Starts the interval again. Call it after sending a message.
    pub fn reset(&mut self) {
        self.next_heartbeat_at = Instant::now() + self.interval;
    }

    /// Waits for `notification` or the next heartbeat, and returns whether a heartbeat is due. The caller should read
    /// the store in either case, so that a lost notification causes only a delay.
    pub async fn wait_or_heartbeat(&mut self, notification: impl Future) -> bool {
        let is_due =
            timeout_at(self.next_heartbeat_at, notification).await.is_err() || self.next_heartbeat_at <= Instant::now();
        if is_due {
            self.reset();
        }
        is_due
    }
}
