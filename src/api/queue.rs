//! Implements ListQueue, which shows a virtual cluster's queue in the scheduler's order.

use super::Api;
use crate::{
    domain::{Error, Result, tenancy::access::Caller},
    proto::{ListQueueResponse, QueuedTask, Task},
    scheduler::{ExplainDepth, ExplainQuery, ExplainSubject},
};

/// The most tasks in one reply.
const MAX_LISTED_TASKS: usize = 25;

impl Api {
    pub(super) async fn list_queue(&self, caller: &Caller, vc: &str) -> Result<ListQueueResponse> {
        let subjects = vec![ExplainSubject::Queue(caller.resolve_vc(vc)?.id())];
        let answers = self.explainer.explain(ExplainQuery { subjects, depth: ExplainDepth::Brief }).await;
        let no_nodes = || Error::refused("the server has not received the list of the cluster's nodes yet");
        let answer = answers.and_then(|mut answers| answers.pop()?).ok_or_else(no_nodes)?;

        let permits = (1..).zip(&answer.blockers).filter_map(|(position, (identity, _))| {
            caller.authorize_read(identity).ok().map(|permit| (position, permit))
        });
        let mut positions = Vec::new();
        let mut tasks = Vec::new();
        for (position, permit) in Vec::from_iter(permits.take(MAX_LISTED_TASKS)) {
            match self.store.get_task(&permit).await {
                // The task may have been killed and deleted since the scheduler answered.
                Err(Error::NotFound(_)) => continue,
                task => tasks.push(task?),
            }
            positions.push(position);
        }
        self.add_brief_explanations(&mut tasks).await;

        let describe = |(position, task): (i64, Task)| QueuedTask {
            position,
            gpus: task.spec.as_ref().map_or(0, |spec| spec.total_requested().gpus as i64),
            summary: task.explanation.map_or(task.message, |explanation| explanation.summary),
            id: task.id,
            name: task.name,
            owner: task.owner,
            priority: task.priority,
            create_time: task.create_time,
        };
        let tasks = positions.into_iter().zip(tasks).map(describe).collect();
        Ok(ListQueueResponse { tasks, length: answer.explanation.queue_length })
    }
}
