//! This channel carries queries about why tasks wait from the API to the admission loop.
//!
//! The scheduler answers them in its next scheduling cycle, and no answer is stored.

use tokio::sync::{mpsc, oneshot};

use crate::scheduler::{ExplainAnswer, ExplainQuery};

/// How many queries one scheduling cycle answers. The rest wait, so that they cannot hold up the scheduler's own work.
const MAX_QUERIES_PER_CYCLE: usize = 8;

type ExplainAnswers = Vec<Option<ExplainAnswer>>;
/// A query, and the sender through which its caller gets the answers.
type PendingExplainQuery = (ExplainQuery, oneshot::Sender<ExplainAnswers>);

/// The API's end of the channel.
#[derive(Clone)]
pub struct ExplainQuerySender(mpsc::Sender<PendingExplainQuery>);

/// The admission loop's end of the channel.
pub struct ExplainQueryReceiver {
    incoming: mpsc::Receiver<PendingExplainQuery>,
    /// The queries that the next cycle will answer.
    received: Vec<PendingExplainQuery>,
}

impl ExplainQuerySender {
    pub fn new() -> (Self, ExplainQueryReceiver) {
        let (sender, incoming) = mpsc::channel(MAX_QUERIES_PER_CYCLE);
        (Self(sender), ExplainQueryReceiver { incoming, received: Vec::new() })
    }

    /// Returns one entry for each task that the query asks about. An entry is `None` if the scheduler does not have
    /// that task as waiting. The whole result is `None` while the scheduler does not know the nodes yet.
    pub async fn explain(&self, query: ExplainQuery) -> Option<ExplainAnswers> {
        let (reply, answers) = oneshot::channel();
        self.0.send((query, reply)).await.ok()?;
        answers.await.ok()
    }
}

impl ExplainQueryReceiver {
    /// Waits for one query, and keeps it for the next cycle. No query is lost if the future is dropped.
    pub(super) async fn wait_for_query(&mut self) {
        match self.incoming.recv().await {
            Some(query) => self.received.push(query),
            None => std::future::pending().await,
        }
    }

    /// Keeps for the next cycle the queries that have arrived already, up to the limit for one cycle.
    pub(super) fn receive_waiting_queries(&mut self) {
        let remaining_capacity = MAX_QUERIES_PER_CYCLE.saturating_sub(self.received.len());
        self.received.extend(std::iter::from_fn(|| self.incoming.try_recv().ok()).take(remaining_capacity));
    }

    /// Takes the received queries whose callers still wait, with the senders for their answers.
    pub(super) fn take_queries(&mut self) -> (Vec<ExplainQuery>, Vec<oneshot::Sender<ExplainAnswers>>) {
        self.received.drain(..).filter(|(_, reply)| !reply.is_closed()).unzip()
    }
}
