//! Asking the scheduler why tasks wait. It answers in its next round, and nothing is stored.

use tokio::sync::{mpsc, oneshot};

use crate::scheduler::{Answer, Question};

/// So many share a round. Then the scheduler's own work goes on.
const PER_ROUND: usize = 8;

type Answers = Vec<Option<Answer>>;
type Asked = (Question, oneshot::Sender<Answers>);

#[derive(Clone)]
pub struct Oracle(mpsc::Sender<Asked>);

pub struct Questions {
    incoming: mpsc::Receiver<Asked>,
    taken: Vec<Asked>,
}

impl Oracle {
    pub fn new() -> (Self, Questions) {
        let (sender, incoming) = mpsc::channel(PER_ROUND);
        (Self(sender), Questions { incoming, taken: Vec::new() })
    }

    /// An answer for each subject that is in a line. `None` while the scheduler knows of no nodes.
    pub async fn ask(&self, question: Question) -> Option<Answers> {
        let (reply, answers) = oneshot::channel();
        self.0.send((question, reply)).await.ok()?;
        answers.await.ok()
    }
}

impl Questions {
    /// Safe to cancel.
    pub(super) async fn arrive(&mut self) {
        match self.incoming.recv().await {
            Some(question) => self.taken.push(question),
            None => std::future::pending().await,
        }
    }

    pub(super) fn collect(&mut self) {
        let room = PER_ROUND.saturating_sub(self.taken.len());
        self.taken.extend(std::iter::from_fn(|| self.incoming.try_recv().ok()).take(room));
    }

    /// Those whose askers still wait, and where their answers go.
    pub(super) fn take(&mut self) -> (Vec<Question>, Vec<oneshot::Sender<Answers>>) {
        self.taken.drain(..).filter(|(_, reply)| !reply.is_closed()).unzip()
    }
}
