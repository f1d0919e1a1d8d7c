//! Asking the scheduler why tasks wait. It answers in its next round, and nothing is stored.

use tokio::sync::{mpsc, oneshot};

use crate::scheduler::{ExplainAnswer, ExplainQuery};

/// So many share a round. Then the scheduler's own work goes on.
const MAX_QUERIES_PER_CYCLE: usize = 8;

type ExplainAnswers = Vec<Option<ExplainAnswer>>;
type PendingExplainQuery = (ExplainQuery, oneshot::Sender<ExplainAnswers>);

#[derive(Clone)]
pub struct ExplainQuerySender(mpsc::Sender<PendingExplainQuery>);

pub struct ExplainQueryReceiver {
    incoming: mpsc::Receiver<PendingExplainQuery>,
    received: Vec<PendingExplainQuery>,
}

impl ExplainQuerySender {
    pub fn new() -> (Self, ExplainQueryReceiver) {
        let (sender, incoming) = mpsc::channel(MAX_QUERIES_PER_CYCLE);
        (Self(sender), ExplainQueryReceiver { incoming, received: Vec::new() })
    }

    /// An answer for each subject that is in a line. `None` while the scheduler knows of no nodes.
    pub async fn explain(&self, question: ExplainQuery) -> Option<ExplainAnswers> {
        let (reply, answers) = oneshot::channel();
        self.0.send((question, reply)).await.ok()?;
        answers.await.ok()
    }
}

impl ExplainQueryReceiver {
    /// Safe to cancel.
    pub(super) async fn wait_for_query(&mut self) {
        match self.incoming.recv().await {
            Some(question) => self.received.push(question),
            None => std::future::pending().await,
        }
    }

    pub(super) fn receive_waiting_queries(&mut self) {
        let room = MAX_QUERIES_PER_CYCLE.saturating_sub(self.received.len());
        self.received.extend(std::iter::from_fn(|| self.incoming.try_recv().ok()).take(room));
    }

    /// Those whose askers still wait, and where their answers go.
    pub(super) fn take_queries(&mut self) -> (Vec<ExplainQuery>, Vec<oneshot::Sender<ExplainAnswers>>) {
        self.received.drain(..).filter(|(_, reply)| !reply.is_closed()).unzip()
    }
}
